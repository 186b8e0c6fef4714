"""`vkattn.KVCache`: one storage and one set of lengths, and the checks of what is written to them and asked of them."""

from typing import Any

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import MOST_TOKENS, check_size, head_major, integer, item_integers
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, as_array, common_device, resident, upload
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import forward_only, gradient_stand_in, torch_guarded
from vkattn.dtypes import INT32, Q8_0, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention.api import check_head_dim
from vkattn.ops.cache.lengths import CacheLengths
from vkattn.ops.cache.read import attend_cached
from vkattn.ops.cache.storage import CacheStorage, storage_dtype
from vkattn.ops.cache.write import append

_FIRST_CAPACITY = 256


class KVCache:
    """Keys and values that stay on the device, with one length per item.

    Args:
        batch, kv_heads, head_dim: k is [batch, kv_heads, tokens, head_dim].
        value_dim: v's last axis; `head_dim` by default.
        dtype: How tokens are stored: "float32", "float16", "bfloat16" or "q8_0".
        capacity: The most tokens per item. Without it the cache doubles as needed, except in a replayed graph.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: Any = "float16",
        capacity: int | None = None,
        device: DeviceLike | None = None,
    ) -> None:
        self.batch = integer("batch", batch, high=None)
        self.kv_heads = integer("kv_heads", kv_heads, high=None)
        self.head_dim = integer("head_dim", head_dim, high=None)
        self.value_dim = self.head_dim if value_dim is None else integer("value_dim", value_dim, high=None)
        check_head_dim(self.head_dim, "head_dim")
        check_head_dim(self.value_dim, "value_dim")
        stored = storage_dtype(dtype)
        self.dtype = "q8_0" if stored == Q8_0 else stored.name
        self._grows = capacity is None
        capacity = _FIRST_CAPACITY if capacity is None else integer("capacity", capacity, high=None)
        self.device = common_device(device, {})
        self._last_kinds: object = None
        self._trained: object = None  # stands for the tokens that required grad
        with self.device.unobserved():
            self._storage = CacheStorage(
                self.device, self.batch, self.kv_heads, capacity, self.head_dim, self.value_dim, stored
            )
            self._lengths = CacheLengths(self.device, self.batch, capacity)

    @property
    def capacity(self) -> int:
        """The tokens per item that there is room for now."""
        return self._lengths.capacity

    @property
    def lengths(self) -> HostArray:
        """Each item's number of tokens."""
        with self.device.operation():
            return self._lengths.read()

    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike = None, *, layout: str = "bhsd") -> None:
        """Add k [B,Hk,S,D] and v [B,Hk,S,Dv]. `counts` says how many of the S tokens are real, per item: the first.

        With `layout="bshd"` they are [B,S,Hk,·]. If they do not fit, this raises and the cache stays as it was.
        """
        if type(k) is Tensor and type(v) is Tensor and counts is None:  # a decode step pays nothing for the guards
            self._append(k, v, counts, layout)
        else:
            forward_only("KVCache.append", lambda: self._append(k, v, counts, layout), k, v, counts)
            if self._trained is None:
                self._trained = gradient_stand_in(k, v)

    def _append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike, layout: str) -> None:
        device, storage, lengths = self.device, self._storage, self._lengths
        k, v = self._new_tokens(k, v, layout)
        tokens = k.shape[2]
        if counts is not None:
            counts = item_integers("counts", counts, self.batch, 0, tokens)
            common_device(device, {"counts": counts})
        if tokens == 0:
            return
        with device.operation(submit=False):  # only a later call can tell, and one submission costs less than two
            added = counts.astype(np.int64) if isinstance(counts, np.ndarray) else tokens
            if lengths.longest_after(added) > lengths.capacity:
                self._make_room(lengths.needed_for(added, counts))
            on_device = upload(counts.astype(INT32), device, "counts") if isinstance(counts, np.ndarray) else counts
            k, v = resident(k, device, "k"), resident(v, device, "v")
            stored = (storage.k, storage.v, storage.key_reference, storage.first_keys)
            lengths.follow_append(
                lambda: prepared.call(device, append, k, v, *stored, lengths.with_flag, on_device),
                added,
                exact=not isinstance(counts, Tensor),
            )

    def attend(
        self,
        q: ArrayLike,
        *,
        causal: bool = True,
        layout: str = "bhsd",
        return_lse: bool = False,
        out: ArrayLike = None,
        kernel: str = "auto",
        **options: Any,
    ) -> Any:
        """`attention` of q, in any float dtype, over each item's tokens. By default q's last token is the newest.

        `options` are those of `attention`, but for `kv_lens` and `block_table`. `layout` applies to q and the result.
        The last axis of a mask or bias is at least the longest length; inside `capture()`, the capacity.
        """
        sizes = (self.head_dim, self.value_dim)
        call = (self._storage, self._lengths, sizes, q, out, causal, layout, return_lse, kernel, options)
        if type(q) is Tensor and not options and (out is None or type(out) is Tensor):
            return attend_cached(*call)
        inputs = (q, out, self._trained, *options.values())
        return forward_only("KVCache.attend", lambda: attend_cached(*call), *inputs, readable=True)

    def read(self, start: int = 0, stop: int | None = None) -> tuple[Tensor, Tensor]:
        """Copies of the keys and the values from token `start` up to `stop`, by default the longest length.

        They have the cache's dtype. Past the length of a shorter item, they may hold anything.
        """
        self._refuse_in_capture("read")
        if self.dtype == "q8_0":
            raise UnsupportedError('the tokens of a "q8_0" cache cannot be read back or copied; use a float dtype')
        with self.device.operation():
            self._lengths.raise_if_overflowed()
            longest = int(self._lengths.read().max())
            stop = longest if stop is None else integer("stop", stop, 0, longest)
            return self._storage.read(integer("start", start, 0, stop), stop, self.head_dim, self.value_dim)

    @torch_guarded
    def truncate(self, length: ArrayLike) -> None:
        """Drop the tokens from `length` on: an int, or one per item. An item that is shorter stays as it is."""
        self._refuse_in_capture("truncate")
        limit = _on_host(item_integers("length", length, self.batch, 0, MOST_TOKENS))
        with self.device.operation():
            lengths = np.minimum(self._lengths.read(), limit.clip(0).astype(np.int64))
            self._lengths.write(lengths)
            if not lengths.any():
                self._storage.clear()

    def reset(self) -> None:
        """Drop all tokens, and keep the memory."""
        self.truncate(0)
        self._trained = None

    @torch_guarded
    def reorder(self, indices: ArrayLike) -> None:
        """Make item i a copy of item `indices[i]`, as beam search does. Captured graphs stay valid."""
        self._refuse_in_capture("reorder")
        indices = as_array(indices, "indices")
        if indices.ndim != 1:
            raise InvalidArgumentError(f"indices has shape {indices.shape}; pass one for each of {self.batch} items")
        order = _on_host(item_integers("indices", _on_host(indices), self.batch, 0, self.batch - 1))
        with self.device.operation():
            self._lengths.raise_if_overflowed()
            lengths = self._lengths.read()
            self._storage.reorder(order, lengths)
            self._lengths.write(lengths[order])

    def __repr__(self) -> str:
        sizes = f"batch={self.batch}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, value_dim={self.value_dim}"
        return f"KVCache({sizes}, dtype={self.dtype!r}, capacity={self.capacity})"

    def _new_tokens(self, k: ArrayLike, v: ArrayLike, layout: str) -> tuple[Array, Array]:
        """k and v, checked and in "bhsd" order. Tensors like the last ones that passed need no second look."""
        kinds = None
        if isinstance(k, Tensor) and isinstance(v, Tensor) and type(layout) is str:
            kinds = (k.shape, k.dtype, k.device, v.shape, v.dtype, v.device, layout)
            if kinds == self._last_kinds:
                return (k, v) if layout == "bhsd" else (k.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3))
        k, v = head_major(k, "k", layout), head_major(v, "v", layout)
        tokens = k.shape[2]
        for name, array, size in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            if array.shape != (self.batch, self.kv_heads, tokens, size):
                sizes = (self.batch, self.kv_heads, "tokens" if name == "k" else tokens, size)
                axes = ["bhsd".index(axis) for axis in layout]
                shape, wanted = (", ".join(str(each[axis]) for axis in axes) for each in (array.shape, sizes))
                raise InvalidArgumentError(f"{name} has shape ({shape}); this cache takes ({wanted})")
            check_size(name, array, self.device)
        if k.dtype != v.dtype:
            raise InvalidArgumentError(f"v is {v.dtype} and k is {k.dtype}; convert them to one dtype")
        common_device(self.device, {"k": k, "v": v})
        self._last_kinds = kinds
        return k, v

    def _make_room(self, needed: int) -> None:
        if needed <= self.capacity:
            return
        if not self._grows:
            raise InvalidArgumentError(
                f"k would bring the cache to {needed:,} tokens, past its capacity of {self.capacity:,}; "
                "truncate it, or make one with a larger capacity or none"
            )
        capacity = self.capacity
        while capacity < needed:
            capacity *= 2
        with self.device.unobserved():
            self._storage.grow(capacity, self._lengths.longest_bound)
        self._lengths.capacity = capacity

    def _refuse_in_capture(self, method: str) -> None:
        if self.device.capturing is not None:
            raise InvalidArgumentError(f"{method} cannot be captured; call it between replays")


def _on_host(array: Array) -> HostArray:
    return array.numpy() if isinstance(array, Tensor) else array
