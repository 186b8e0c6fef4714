"""`vkattn.KVCache`: a store for each layer, one set of lengths, and the checks of what is written and asked."""

from functools import partial
from typing import Any

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import MOST_TOKENS, check_size, head_major, integer, item_integers
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    DeviceLike,
    as_array,
    common_device,
    deliver,
    refuse_host_result_in_capture,
    resident,
    upload,
)
from vkattn.core.host_calls import HostCall
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import forward_only, gradient_stand_in, need_no_guards, torch_guarded
from vkattn.dtypes import DEVICE_FLOATS, INT32, QUANTIZED, DType, HostArray, as_dtype, device_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention.shapes import check_head_dim
from vkattn.ops.cache.lengths import CacheLengths
from vkattn.ops.cache.read import attend_cached, own_options
from vkattn.ops.cache.rotary import LayerWriter, Turning
from vkattn.ops.cache.steps import Step, Steps
from vkattn.ops.cache.storage import REFERENCE_SAMPLES, Store, reorder, storage_dtype
from vkattn.ops.cache.write import extend, write

_FIRST_CAPACITY = 256
_MOST_LAYERS = 4096
_APPEND = partial(write, extended=False)


class KVCache:
    """Keys and values that stay on the device, with one length per item.

    Args:
        batch, kv_heads, head_dim: k is [batch, kv_heads, tokens, head_dim].
        value_dim: v's last axis; `head_dim` by default.
        dtype: How tokens are stored: "float32", "float16", "bfloat16", "q8_0" or "q4_0".
        capacity: The most tokens per item. Without it the cache doubles as needed, except in a replayed graph.
        layers: The number of stores, which share the lengths. More than one are filled by `extend` and `write`.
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
        layers: int = 1,
    ) -> None:
        self.batch = integer("batch", batch, high=None)
        self.kv_heads = integer("kv_heads", kv_heads, high=None)
        self.head_dim = integer("head_dim", head_dim, high=None)
        self.value_dim = self.head_dim if value_dim is None else integer("value_dim", value_dim, high=None)
        self.layers = integer("layers", layers, high=_MOST_LAYERS)
        check_head_dim(self.head_dim, "head_dim")
        check_head_dim(self.value_dim, "value_dim")
        stored = storage_dtype(dtype)
        self.dtype = QUANTIZED.get(stored, stored.name)
        self._grows = capacity is None
        capacity = _FIRST_CAPACITY if capacity is None else integer("capacity", capacity, high=None)
        self.device = common_device(device, {})
        self._last_kinds: object = None
        self._trained: object = None  # stands for the tokens that required grad
        self._steps, self._writer = Steps(), LayerWriter(self.device, self.head_dim, self.value_dim)
        self._forget_host_calls()
        sizes = (self.batch, self.kv_heads, capacity, self.head_dim, self.value_dim)
        with self.device.unobserved():
            self._stores = [Store.empty(self.device, *sizes, stored) for _ in range(self.layers)]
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
        if need_no_guards(k, v, counts):
            self._append(k, v, counts, layout)
        else:
            forward_only("KVCache.append", lambda: self._append(k, v, counts, layout), k, v, counts)
            if self._trained is None:
                self._trained = gradient_stand_in(k, v)

    def _append(self, k: ArrayLike, v: ArrayLike, counts: ArrayLike, layout: str) -> None:
        if self.layers > 1:
            raise InvalidArgumentError(
                f"append fills one layer, and this cache has {self.layers}; call extend, and then write for each layer"
            )
        k, v = self._new_tokens(k, v, layout)
        tokens = k.shape[2]
        if counts is not None:
            counts = self._checked_counts(counts, tokens)
        if tokens:  # It is not submitted: only a later call can tell, and one submission costs less than two.
            self.device.operate(False, self._append_checked, k, v, counts, tokens)

    def _append_checked(self, k: Array, v: Array, counts: Array | None, tokens: int) -> None:
        device, lengths = self.device, self._lengths
        added, on_device = self._make_room(tokens, counts, "k")
        store = self._written(0) if self._steps.in_use else self._stores[0]
        if store.first_keys is not None and lengths.all_reach(REFERENCE_SAMPLES):
            store = store._replace(first_keys=None)

        def append(k: Tensor, v: Tensor) -> None:
            prepared.call(device, _APPEND, k, v, *store, lengths.state, on_device)

        host, key = self._host_append, store.first_keys is None  # all else that `append` binds stays until `_grow`
        if type(k) is np.ndarray and type(v) is np.ndarray and counts is None and host.stage(key, (k, v)):
            run = partial(host.run, append)
        else:
            run = partial(append, resident(k, device, "k"), resident(v, device, "v"))
        lengths.follow_append(run, added, exact=not isinstance(counts, Tensor))
        if self._steps.in_use and device.capturing is None:
            self._steps.end()

    @torch_guarded
    def extend(self, tokens: int, counts: ArrayLike = None) -> Tensor:
        """Lengthen each item by `tokens`, or by `counts` of them, and return the old lengths as int32 [B].

        Each layer's `write` then fills the new slots. If they do not fit, this raises and the cache stays as it was.
        """
        device, lengths = self.device, self._lengths
        tokens = integer("tokens", tokens, 0, MOST_TOKENS)
        if counts is not None:
            counts = self._checked_counts(counts, tokens)
        with device.operation(submit=False):
            added, on_device = self._make_room(tokens, counts, "tokens")
            step = Step(tokens, frozenset(range(self.layers if tokens else 0)), lengths.all_reach(REFERENCE_SAMPLES))
            positions = lengths.follow_append(
                lambda: prepared.call(device, extend, lengths.state, on_device, self.batch, tokens, lengths.capacity),
                added,
                exact=not isinstance(counts, Tensor),
            )
            self._steps.begin(device.capturing, step)
        return positions

    def write(
        self,
        k: ArrayLike,
        v: ArrayLike,
        *,
        layer: int = 0,
        layout: str = "bhsd",
        q: ArrayLike = None,
        frequencies: ArrayLike = None,
        interleaved: bool = False,
        q_dtype: Any = None,
        q_norm: ArrayLike = None,
        k_norm: ArrayLike = None,
        eps: float = 1e-6,
    ) -> ArrayLike:
        """Store a layer's k [B,Hk,S,D] and v [B,Hk,S,Dv] in the slots of the last `extend`, which was by S tokens.

        With `frequencies`, which with `interleaved` are as `rope` takes them, k is turned by its position on the way.
        q [B,H,S,D] is turned likewise and returned, as `q_dtype` if that is given. `layout` applies to all of them.
        `q_norm` and `k_norm`, [D], are the weights of an `rms_norm` of each head ahead of that.
        """
        call = (k, v, layer, layout, q, q_dtype, Turning(frequencies, interleaved, q_norm, k_norm, eps))
        inputs = (q, k, v, frequencies, q_norm, k_norm)
        if need_no_guards(*inputs):
            return self._write(*call)
        result = forward_only("KVCache.write", lambda: self._write(*call), *inputs)
        if self._trained is None:
            self._trained = gradient_stand_in(k, v, k_norm)
        return result

    def _write(
        self, k: ArrayLike, v: ArrayLike, layer: int, layout: str, like: ArrayLike, q_dtype: Any, turning: Turning
    ) -> ArrayLike:
        device, layer = self.device, self._checked_layer(layer)
        k, v = self._new_tokens(k, v, layout)
        q, dtype = self._new_queries(like, q_dtype, k, layout)
        with device.operation(submit=False):
            graph, tokens = device.capturing, k.shape[2]
            step = self._steps.current(graph)
            if step.tokens is None and graph is None:
                raise InvalidArgumentError("write fills the slots that extend makes room for; call extend first")
            if step.tokens not in (None, tokens):
                raise InvalidArgumentError(f"k has {tokens:,} tokens, but the last extend was by {step.tokens:,}")
            store = self._stores[layer]
            if step.has_reference and store.first_keys is not None:
                store = store._replace(first_keys=None)
            k, v, q = (
                resident(k, device, "k"),
                resident(v, device, "v"),
                None if q is None else resident(q, device, "q"),
            )
            turned = self._writer.write(k, v, store, self._lengths.state, q, device_dtype(dtype), layout, turning)
            step.written.add(layer)
            if graph is not None:
                self._lengths.join(graph)
            return None if turned is None else deliver(turned, like, dtype)

    def attend(
        self,
        q: ArrayLike,
        layer: int = 0,
        *,
        causal: bool = True,
        layout: str = "bhsd",
        return_lse: bool = False,
        out: ArrayLike = None,
        kernel: str = "auto",
        **options: Any,
    ) -> Any:
        """`attention` of q, in any float dtype, over a layer's tokens. By default q's last token is the newest.

        `options` are those of `attention`, but for `kv_lens` and `block_table`. `layout` applies to q and the result.
        The last axis of a mask or bias is at least the longest length; inside `capture()`, the capacity.
        """
        if need_no_guards(q, out, *options.values()):
            own = own_options(options, self._lengths) if options else options
            return self.device.operate(True, self._attend, layer, q, out, causal, layout, return_lse, kernel, own)

        def compute() -> Any:
            own = own_options(options, self._lengths)
            return self.device.operate(True, self._attend, layer, q, out, causal, layout, return_lse, kernel, own)

        return forward_only("KVCache.attend", compute, q, out, self._trained, *options.values(), readable=True)

    def _attend(self, layer: int, *call: Any) -> Any:
        sizes = (self.head_dim, self.value_dim)
        return attend_cached(self._written(layer), layer, self._lengths, sizes, self._host_attend, *call)

    def read(self, start: int = 0, stop: int | None = None, *, layer: int = 0) -> tuple[Tensor, Tensor]:
        """Copies of a layer's keys and values from token `start` up to `stop`, by default the longest length.

        They have the cache's dtype. Past the length of a shorter item, they may hold anything.
        """
        self._refuse_in_capture("read")
        if self.dtype in QUANTIZED.values():
            raise UnsupportedError(
                f'the tokens of a "{self.dtype}" cache cannot be read back or copied; use a float dtype'
            )
        with self.device.operation():
            self._lengths.raise_if_overflowed()
            longest = int(self._lengths.read().max())
            stop = longest if stop is None else integer("stop", stop, 0, longest)
            return self._written(layer).read(integer("start", start, 0, stop), stop, self.head_dim, self.value_dim)

    @torch_guarded
    def truncate(self, length: ArrayLike) -> None:
        """Drop the tokens from `length` on: an int, or one per item. An item that is shorter stays as it is."""
        self._refuse_in_capture("truncate")
        limit = _on_host(item_integers("length", length, self.batch, 0, MOST_TOKENS))
        with self.device.operation():
            lengths = np.broadcast_to(limit.clip(0).astype(np.int64), self.batch)
            if lengths.any():  # or else the present ones do not matter, and reading them may wait for the device
                lengths = np.minimum(self._lengths.read(), lengths)
            self._lengths.write(lengths)
            self._steps.end()
            if not lengths.any():
                for store in self._stores:
                    store.clear()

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
            reorder([self._written(layer) for layer in range(self.layers)], order, lengths)
            self._lengths.write(lengths[order])
            self._steps.end()

    def __repr__(self) -> str:
        sizes = f"batch={self.batch}, kv_heads={self.kv_heads}, head_dim={self.head_dim}, value_dim={self.value_dim}"
        layers = f", layers={self.layers}" if self.layers > 1 else ""
        return f"KVCache({sizes}, dtype={self.dtype!r}, capacity={self.capacity}{layers})"

    def _checked_layer(self, layer: int) -> int:
        return layer if type(layer) is int and 0 <= layer < self.layers else integer("layer", layer, 0, self.layers - 1)

    def _written(self, layer: int) -> Store:
        layer = self._checked_layer(layer)
        if self._steps.in_use and self._steps.current(self.device.capturing).lacks(layer):
            raise InvalidArgumentError(f"layer {layer} has not been written since extend; call write first")
        return self._stores[layer]

    def _checked_counts(self, counts: ArrayLike, tokens: int) -> Array:
        checked = item_integers("counts", counts, self.batch, 0, tokens)
        common_device(self.device, {"counts": checked})
        return checked

    def _new_queries(self, like: ArrayLike, q_dtype: Any, k: Array, layout: str) -> tuple[Array | None, DType]:
        """q, checked and in "bhsd" order, and the dtype to return it in."""
        if like is None:
            if q_dtype is not None:
                raise InvalidArgumentError("q_dtype is given without q; pass both, or neither")
            return None, k.dtype
        q = head_major(like, "q", layout)
        batch, heads, tokens, head_dim = q.shape
        if (batch, self.kv_heads, tokens, head_dim) != k.shape or heads % self.kv_heads or not heads:
            raise InvalidArgumentError(
                f"q has {batch} items, {tokens} tokens and {heads} heads of size {head_dim}; k needs {self.batch} "
                f"items, {k.shape[2]} tokens and a multiple of {self.kv_heads} heads of size {self.head_dim}"
            )
        check_size("q", q, common_device(self.device, {"q": q}))
        refuse_host_result_in_capture(self.device, "q", q)
        dtype = q.dtype if q_dtype is None else as_dtype("q_dtype", q_dtype)
        if q_dtype is not None and dtype not in DEVICE_FLOATS:
            raise InvalidArgumentError(f'q_dtype is {q_dtype!r}; use "float32", "float16" or "bfloat16"')
        return q, dtype

    def _new_tokens(self, k: ArrayLike, v: ArrayLike, layout: str) -> tuple[Array, Array]:
        """k and v, checked and in "bhsd" order. Arrays like the last ones that passed need no second look."""
        kinds: object = None
        if type(k) is Tensor and type(v) is Tensor and type(layout) is str:
            kinds = (k.shape, k.dtype, k.device, v.shape, v.dtype, v.device, layout)
            if kinds == self._last_kinds:
                return (k, v) if layout == "bhsd" else (k.permute(0, 2, 1, 3), v.permute(0, 2, 1, 3))
        elif type(k) is np.ndarray and type(v) is np.ndarray and type(layout) is str:
            kinds = (k.shape, k.dtype, v.shape, v.dtype, layout) if k.dtype.isnative and v.dtype.isnative else None
            if kinds is not None and kinds == self._last_kinds:
                return (k, v) if layout == "bhsd" else (k.swapaxes(1, 2), v.swapaxes(1, 2))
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

    def _make_room(self, tokens: int, counts: Array | None, name: str) -> tuple[int | HostArray, Tensor | None]:
        """Returns the most that each item gains, and `counts` on the device. `name` is the argument to blame."""
        lengths = self._lengths
        added = counts.astype(np.int64) if isinstance(counts, np.ndarray) else tokens
        if lengths.longest_after(added) > lengths.capacity:
            only_a_replay_can_tell = isinstance(counts, Tensor) and self.device.capturing is not None
            if self._grows or not only_a_replay_can_tell:
                self._grow(lengths.needed_for(added, counts), name)
        return added, upload(counts.astype(INT32), self.device, "counts") if isinstance(counts, np.ndarray) else counts

    def _grow(self, needed: int, name: str) -> None:
        if needed <= self.capacity:
            return
        if not self._grows:
            raise InvalidArgumentError(
                f"{name} would bring the cache to {needed:,} tokens, past its capacity of {self.capacity:,}; "
                "truncate it, or make one with a larger capacity or none"
            )
        capacity = self.capacity
        while capacity < needed:
            capacity *= 2
        self._forget_host_calls()
        with self.device.unobserved():
            self._stores = [store.grown(capacity, self._lengths.longest_bound) for store in self._stores]
        self._lengths.capacity = capacity

    def _forget_host_calls(self) -> None:
        """Their repeated commands bind the stores, so they must not outlast those."""
        self._host_append, self._host_attend = HostCall(self.device, "append"), HostCall(self.device, "attend")

    def _refuse_in_capture(self, method: str) -> None:
        if self.device.capturing is not None:
            raise InvalidArgumentError(f"{method} cannot be captured; call it between replays")


def _on_host(array: Array) -> HostArray:
    return array.numpy() if isinstance(array, Tensor) else array
