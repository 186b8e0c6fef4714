"""`vkattn.KVCache`."""

import weakref
from typing import Any

import numpy as np

from vkattn.core import prepared
from vkattn.core.arrays import Array, ArrayLike, as_array, common_device, resident, upload
from vkattn.core.copy import copy
from vkattn.core.tensor import Tensor, dense_strides
from vkattn.dtypes import DEVICE_FLOATS, INT32, Q8_0, UINT32, DType, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integers import round_up
from vkattn.ops.attention.api import check_head_dim, check_size, head_major, is_fused, run_checked
from vkattn.ops.attention.arguments import MOST_TOKENS, check_integers, check_options, is_integer
from vkattn.ops.cache.lengths import CacheLengths
from vkattn.ops.cache.write import append, row_size
from vkattn.runtime.device import Device
from vkattn.runtime.graph import Graph

_FIRST_CAPACITY = 256
_KEY_STEP = 256  # plans are made for lengths rounded up to this, and so serve many steps
_OPTIONS = ("mask", "bias", "scale", "q_offset", "window", "softcap", "sinks", "alibi_slopes")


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
        device: Device | None = None,
    ) -> None:
        self.batch = _positive(batch, "batch")
        self.kv_heads = _positive(kv_heads, "kv_heads")
        self.head_dim = _positive(head_dim, "head_dim")
        self.value_dim = self.head_dim if value_dim is None else _positive(value_dim, "value_dim")
        check_head_dim(self.head_dim, "head_dim")
        check_head_dim(self.value_dim, "value_dim")
        self._stored = _storage_dtype(dtype)
        self.dtype = "q8_0" if self._stored == Q8_0 else self._stored.name
        self._grows = capacity is None
        capacity = _FIRST_CAPACITY if capacity is None else _positive(capacity, "capacity")
        self.device = common_device(device, {})
        self._last_kinds: object = None
        with self.device.unobserved():
            self._k, self._v = self._allocate(capacity)
            self._lengths = CacheLengths(self.device, self.batch, capacity)

    @property
    def capacity(self) -> int:
        """The tokens per item that there is room for now."""
        return self._k.shape[2]

    @property
    def lengths(self) -> HostArray:
        """Each item's number of tokens."""
        with self.device.operation():
            return self._lengths.read()

    def append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike = None) -> None:
        """Add k [B,Hk,S,D] and v [B,Hk,S,Dv]. `counts` says how many of the S tokens are real, per item: the first.

        If they do not fit, this raises and the cache stays as it was.
        """
        device, lengths = self.device, self._lengths
        k, v = self._new_tokens(k, v)
        tokens = k.shape[2]
        if counts is not None:
            counts = check_integers(counts, "counts", self.batch, 0, tokens)
            common_device(device, {"counts": counts})
        if tokens == 0:
            return
        with device.operation(submit=False):  # only a later call can tell, and one submission costs less than two
            graph = device.capturing
            added = counts.astype(np.int64) if isinstance(counts, np.ndarray) else tokens
            self._make_room(added, counts if graph is None else None)
            on_device = upload(counts.astype(INT32), device, "counts") if isinstance(counts, np.ndarray) else counts
            new_k, new_v = resident(k, device, "k"), resident(v, device, "v")
            exact = not isinstance(counts, Tensor)
            try:
                prepared.call(device, append, new_k, new_v, self._k, self._v, lengths.with_flag, on_device)
                if graph is None:
                    lengths.advance(added, exact=exact)
            except BaseException:
                lengths.advance(added, exact=False)  # an interrupt may come before or after the device has it
                raise
            if graph is not None:
                self._join(graph)
                graph.before_replay(lambda: lengths.advance(added, exact=exact))
                graph.after_failed_replay(lambda: lengths.advance(added, exact=False))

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
        fused, device = is_fused(kernel), self.device
        if options:
            options = self._own_options(options)
        with device.operation():
            graph = device.capturing
            # The ported kernels take no lengths, so they serve a cache whose items are equally long.
            uniform = not fused and graph is None and np.ptp(self._lengths.read()) == 0
            keys = self._lengths.longest_bound if uniform else self._keys_covered()
            if options:
                keys = self._fit_terms(options, keys)
            lengths = None if uniform else self._lengths.on_device
            stored = (self._k, self._v, lengths, keys, self.head_dim, self.value_dim)
            call = (q, out, causal, layout, return_lse, kernel)
            if fused:
                result = prepared.call(device, _attend_stored, *stored, *call, **options)
            else:
                result = _attend_stored(*stored, *call, **options)
            if graph is not None:
                self._join(graph)
            return result

    def truncate(self, length: ArrayLike) -> None:
        """Drop the tokens from `length` on: an int, or one per item. An item that is shorter stays as it is."""
        self._refuse_in_capture("truncate")
        limit = _on_host(check_integers(length, "length", self.batch, 0, MOST_TOKENS))
        with self.device.operation():
            self._lengths.write(np.minimum(self._lengths.read(), limit.clip(0).astype(np.int64)))

    def reset(self) -> None:
        """Drop all tokens, and keep the memory."""
        self.truncate(0)

    def reorder(self, indices: ArrayLike) -> None:
        """Make item i a copy of item `indices[i]`, as beam search does. Captured graphs stay valid."""
        self._refuse_in_capture("reorder")
        indices = as_array(indices, "indices")
        if indices.ndim != 1:
            raise InvalidArgumentError(f"indices has shape {indices.shape}; pass one for each of {self.batch} items")
        order = _on_host(check_integers(_on_host(indices), "indices", self.batch, 0, self.batch - 1))
        with self.device.operation():
            self._lengths.raise_if_overflowed()
            lengths = self._lengths.read()
            moves = [(target, int(source)) for target, source in enumerate(order) if target != source]
            overwritten = {target for target, _ in moves} & {source for _, source in moves}

            def rows(storage: Tensor, item: int, like: int) -> Tensor:
                return _words(storage).narrow(0, item, 1).narrow(2, 0, int(lengths[like]))

            # Every allocation comes before the first write, so that running out of memory changes nothing.
            storages = (self._k, self._v)
            saved = [{item: _copy_of(rows(storage, item, item)) for item in overwritten} for storage in storages]
            for storage, kept in zip(storages, saved, strict=True):
                for target, source in moves:
                    copy(kept.get(source) or rows(storage, source, source), rows(storage, target, source))
            self._lengths.write(lengths[order])

    def __repr__(self) -> str:
        sizes = f"batch={self.batch}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, value_dim={self.value_dim}"
        return f"KVCache({sizes}, dtype={self.dtype!r}, capacity={self.capacity})"

    def _allocate(self, capacity: int) -> tuple[Tensor, Tensor]:
        if capacity > MOST_TOKENS:
            raise UnsupportedError(f"a capacity of {capacity:,} tokens is needed; the most is {MOST_TOKENS:,}")
        k, v = (
            Tensor.empty(self.device, (self.batch, self.kv_heads, capacity, row_size(size, self._stored)), self._stored)
            for size in (self.head_dim, self.value_dim)
        )
        return k, v

    def _new_tokens(self, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array]:
        """k and v, checked. Tensors like the last ones that passed need no second look."""
        kinds = None
        if isinstance(k, Tensor) and isinstance(v, Tensor):
            kinds = (k.shape, k.dtype, k.device, v.shape, v.dtype, v.device)
            if kinds == self._last_kinds:
                return k, v
        k, v = head_major(k, "k", "bhsd"), head_major(v, "v", "bhsd")
        tokens = k.shape[2]
        for name, array, size in (("k", k, self.head_dim), ("v", v, self.value_dim)):
            if array.shape != (self.batch, self.kv_heads, tokens, size):
                wanted = f"({self.batch}, {self.kv_heads}, {'tokens' if name == 'k' else tokens}, {size})"
                raise InvalidArgumentError(f"{name} has shape {array.shape}; this cache takes {wanted}")
            check_size(array, name, self.device)
        if k.dtype != v.dtype:
            raise InvalidArgumentError(f"v is {v.dtype} and k is {k.dtype}; convert them to one dtype")
        common_device(self.device, {"k": k, "v": v})
        self._last_kinds = kinds
        return k, v

    def _make_room(self, added: int | HostArray, counts: Array | None) -> None:
        lengths = self._lengths
        if lengths.longest_after(added) <= self.capacity:
            return
        needed = int((lengths.read() + (counts.numpy().clip(0, added) if isinstance(counts, Tensor) else added)).max())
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
            grown = self._allocate(capacity)
            for old, new in zip((self._k, self._v), grown, strict=True):
                copy(*(_words(storage).narrow(2, 0, lengths.longest_bound) for storage in (old, new)))
        self._k, self._v, lengths.capacity = *grown, capacity

    def _own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those that are set, once it is certain that a cache takes them."""
        for name, value in options.items():
            if name == "device":
                common_device(value, {"the cache": self._k})
            elif name in ("kv_lens", "block_table"):
                if value is not None:
                    raise InvalidArgumentError(f"{name} is given, but a KVCache knows its own tokens; leave it out")
            elif name not in _OPTIONS:
                raise InvalidArgumentError(f"{name} is not an option of attend; its others are {', '.join(_OPTIONS)}")
        return {name: value for name, value in options.items() if name in _OPTIONS and value is not None}

    def _keys_covered(self) -> int:
        if self.device.capturing is not None:
            return self.capacity
        return min(self.capacity, round_up(self._lengths.longest_bound, _KEY_STEP))

    def _fit_terms(self, options: dict[str, Any], keys: int) -> int:
        """Bring `keys`, and the mask and bias among `options`, to the width of the narrowest, and return it."""
        terms = {name: as_array(options[name], name) for name in ("mask", "bias") if name in options}
        for name, term in terms.items():
            if term.ndim and term.shape[-1] != 1 and term.shape[-1] < keys:
                keys = term.shape[-1]
                least = self.capacity if self.device.capturing else int(self._lengths.read().max())
                if keys < least:
                    raise InvalidArgumentError(f"{name} covers {keys:,} keys; this cache needs at least {least:,}")
        for name, term in terms.items():
            options[name] = _first_keys(term, keys)
        return keys

    def _join(self, graph: Graph) -> None:
        """A graph is tied to the memory that the cache has now, and must tell when that ran out."""
        cache, capacity = weakref.ref(self), self.capacity

        def refuse_if_grown() -> None:
            if (current := cache()) is not None and current.capacity != capacity:
                raise InvalidArgumentError("the KVCache has grown since this graph was captured; capture it again")

        graph.before_replay(refuse_if_grown)
        graph.guard_results(self._lengths.raise_if_overflowed)

    def _refuse_in_capture(self, method: str) -> None:
        if self.device.capturing is not None:
            raise InvalidArgumentError(f"{method} cannot be captured; call it between replays")


def _attend_stored(
    k: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    keys: int,
    head_dim: int,
    value_dim: int,
    like: ArrayLike,
    out: ArrayLike,
    causal: bool,
    layout: str,
    return_lse: bool,
    kernel: str,
    **options: Any,
) -> Any:
    """The part of `KVCache.attend` that depends on its arguments alone. It covers the first `keys` slots."""
    q = head_major(like, "q", layout)
    batch, heads, queries, _ = q.shape
    if batch != k.shape[0] or heads % k.shape[1] or q.shape[3] != head_dim:
        raise InvalidArgumentError(
            f"q has {batch} items and {heads} heads of size {q.shape[3]}; this cache needs {k.shape[0]} items and "
            f"a multiple of {k.shape[1]} heads of size {head_dim}"
        )
    checked = check_options((batch, heads, queries, keys), head_dim, causal=causal, **options)
    checked.kv_lens = lengths
    common_device(None, {"the cache": k, "q": q, "out": out, **checked.arrays()})
    k, v = k.narrow(2, 0, keys), v.narrow(2, 0, keys)
    if k.dtype != Q8_0:
        k, v = k.narrow(3, 0, head_dim), v.narrow(3, 0, value_dim)
    return run_checked(like, q, k, v, value_dim, keys, checked, layout, return_lse, out, kernel, k.device)


def stored_tokens(cache: KVCache, tokens: int) -> tuple[Tensor, Tensor]:
    """Views of the first `tokens` slots of the keys and the values, for the integrations."""
    if cache._stored == Q8_0:
        raise UnsupportedError('the tokens of a "q8_0" cache cannot be read back or copied; use a float dtype')
    k, v = cache._k.narrow(2, 0, tokens), cache._v.narrow(2, 0, tokens)
    return k.narrow(3, 0, cache.head_dim), v.narrow(3, 0, cache.value_dim)


def _positive(value: Any, name: str) -> int:
    if not is_integer(value) or value < 1:
        raise InvalidArgumentError(f"{name} is {value!r}; pass a positive integer")
    return int(value)


def _storage_dtype(dtype: Any) -> DType:
    try:
        name = str(dtype).removeprefix("torch.") if not isinstance(dtype, type) else np.dtype(dtype).name
    except TypeError:
        name = ""
    for stored in (*DEVICE_FLOATS, Q8_0):
        if name.lower() == ("q8_0" if stored == Q8_0 else stored.name):
            return stored
    raise InvalidArgumentError(f'dtype is {dtype!r}; use "float32", "float16", "bfloat16" or "q8_0"')


def _on_host(array: Array) -> HostArray:
    return array.numpy() if isinstance(array, Tensor) else array


def _first_keys(term: Array, keys: int) -> Array:
    if not term.ndim or term.shape[-1] in (1, keys):
        return term
    return term.narrow(term.ndim - 1, 0, keys) if isinstance(term, Tensor) else term[..., :keys]


def _words(storage: Tensor) -> Tensor:
    shape = (*storage.shape[:3], storage.shape[3] * storage.dtype.itemsize // 4)
    return Tensor(storage.device, storage.buffer, UINT32, shape, dense_strides(shape), 0)


def _copy_of(tensor: Tensor) -> Tensor:
    result = Tensor.empty(tensor.device, tensor.shape, tensor.dtype)
    copy(tensor, result)
    return result
