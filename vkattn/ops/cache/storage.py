"""The memory of a KV cache. It has slots, and knows nothing of how many are in use."""

from typing import Any, NamedTuple

import numpy as np

from vkattn.core.arguments import MOST_TOKENS
from vkattn.core.copy import copy
from vkattn.core.tensor import Tensor, dense_strides
from vkattn.dtypes import DEVICE_FLOATS, FLOAT32, Q4_0, Q8_0, QUANTIZED, UINT32, DType, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integers import ceil_div, round_up
from vkattn.runtime.device import Device

REFERENCE_SAMPLES = 16
_BLOCK_BYTES = {Q8_0: 32 + 4, Q4_0: 16 + 4}  # the codes of 32 elements, and their scale


def storage_dtype(dtype: Any) -> DType:
    try:
        name = str(dtype).removeprefix("torch.") if not isinstance(dtype, type) else np.dtype(dtype).name
    except TypeError:
        name = ""
    for stored in (*DEVICE_FLOATS, *QUANTIZED):
        if name.lower() == QUANTIZED.get(stored, stored.name):
            return stored
    raise InvalidArgumentError(f'dtype is {dtype!r}; use "float32", "float16", "bfloat16", "q8_0" or "q4_0"')


def row_size(head_dim: int, dtype: DType) -> int:
    """The elements of one cached row, padded for wide reads. A quantized row is bytes: its codes, then fp32 scales."""
    return round_up(ceil_div(head_dim, 32) * _BLOCK_BYTES[dtype] if dtype in QUANTIZED else head_dim, 8)


def first_slots(rows: Tensor, slots: int, head_dim: int) -> Tensor:
    """The first `slots` of stored keys or values as attention takes them: without padding, or whole if quantized."""
    rows = rows.narrow(2, 0, slots)
    return rows if rows.dtype in QUANTIZED else rows.narrow(3, 0, head_dim)


class Store(NamedTuple):
    """One layer's memory. `k` and `v` are [items, kv_heads, slots, `row_size`].

    A quantized cache stores its keys less `key_reference`, fp32 [items, kv_heads, 1, head_dim], which is chosen from
    the exact `first_keys` (shaders/ops/cache/key_reference.comp).
    """

    k: Tensor
    v: Tensor
    key_reference: Tensor | None
    first_keys: Tensor | None

    @staticmethod
    def empty(
        device: Device, items: int, kv_heads: int, slots: int, head_dim: int, value_dim: int, dtype: DType
    ) -> "Store":
        k, v = (
            _allocate(device, items, kv_heads, slots, row_size(size, dtype), dtype) for size in (head_dim, value_dim)
        )
        key_reference, first_keys = (
            Tensor.empty(device, (items, kv_heads, keys, head_dim), FLOAT32) if dtype in QUANTIZED else None
            for keys in (1, REFERENCE_SAMPLES)
        )
        return Store(k, v, key_reference, first_keys)

    def clear(self) -> None:
        """No slot is in use any more, so it no longer matters where their tokens came from."""
        for tensor in self:
            if tensor is not None:
                tensor.buffer.taints = ()

    def grown(self, slots: int, used: int) -> "Store":
        """New memory of `slots` slots, with the first `used` of each item."""
        old = (self.k, self.v)
        k, v = (_allocate(rows.device, rows.shape[0], rows.shape[1], slots, rows.shape[3], rows.dtype) for rows in old)
        for source, target in zip(old, (k, v), strict=True):
            copy(_words(source).narrow(2, 0, used), _words(target).narrow(2, 0, used))
        return self._replace(k=k, v=v)

    def read(self, start: int, stop: int, head_dim: int, value_dim: int) -> tuple[Tensor, Tensor]:
        """Copies of those slots of float keys and values, without padding."""
        k, v = (rows.narrow(2, start, stop - start) for rows in (self.k, self.v))
        return _copy_of(k.narrow(3, 0, head_dim)), _copy_of(v.narrow(3, 0, value_dim))


def reorder(stores: list[Store], order: HostArray, used: HostArray) -> None:
    """Make item i a copy of item `order[i]`, in place. `used` is each item's number of slots in use."""
    moves = [(target, int(source)) for target, source in enumerate(order) if target != source]
    overwritten = {target for target, _ in moves} & {source for _, source in moves}
    with_slots = {rows.buffer for store in stores for rows in (store.k, store.v)}

    def part(rows: Tensor, item: int, like: int) -> Tensor:
        slots = int(used[like]) if rows.buffer in with_slots else rows.shape[2]
        return _words(rows).narrow(0, item, 1).narrow(2, 0, slots)

    # Every allocation comes before the first write, so that running out of memory changes nothing.
    arrays = [rows for store in stores for rows in store if rows is not None]
    saved = [{item: _copy_of(part(rows, item, item)) for item in overwritten} for rows in arrays]
    for rows, kept in zip(arrays, saved, strict=True):
        for target, source in moves:
            copy(kept[source] if source in kept else part(rows, source, source), part(rows, target, source))


def _allocate(device: Device, items: int, kv_heads: int, slots: int, row: int, dtype: DType) -> Tensor:
    if slots > MOST_TOKENS:
        raise UnsupportedError(f"a capacity of {slots:,} tokens is needed; the most is {MOST_TOKENS:,}")
    return Tensor.empty(device, (items, kv_heads, slots, row), dtype, lasting=True)


def _words(rows: Tensor) -> Tensor:
    shape = (*rows.shape[:3], rows.shape[3] * rows.dtype.itemsize // 4)
    return Tensor(rows.device, rows.buffer, UINT32, shape, dense_strides(shape), 0)


def _copy_of(tensor: Tensor) -> Tensor:
    result = Tensor.empty(tensor.device, tensor.shape, tensor.dtype)
    copy(tensor, result)
    return result
