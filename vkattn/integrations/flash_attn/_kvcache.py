"""`flash_attn_with_kvcache`. A cache with no `block_table` is a pool with one page for each item."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vkattn import (
    Device,
    InvalidArgumentError,
    Tensor,
    UnsupportedError,
    attention,
    elementwise,
    embedding,
    empty,
    to_device,
    write_pages,
)
from vkattn.core.arguments import flag, integer, integer_array, item_integers
from vkattn.core.arrays import Array, ArrayLike, common_device, deliver, refuse_host_result_in_capture
from vkattn.core.host_arrays import write
from vkattn.core.torch_calls import forward_only
from vkattn.integrations.flash_attn._conventions import flash_lse, options_of, with_axes

_MOST_PAGES = 2**24  # `embedding` looks them up as fp32


def flash_attn_with_kvcache(
    q: ArrayLike,
    k_cache: ArrayLike,
    v_cache: ArrayLike,
    k: ArrayLike = None,
    v: ArrayLike = None,
    rotary_cos: ArrayLike = None,
    rotary_sin: ArrayLike = None,
    cache_seqlens: ArrayLike = None,
    cache_batch_idx: ArrayLike = None,
    cache_leftpad: ArrayLike = None,
    block_table: ArrayLike = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: ArrayLike = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v [B,new,Hk,D] into the caches at `cache_seqlens`, in place, and attend q [B,Lq,H,D] over them.

    The caches are [items,slots,Hk,D], or with `block_table` [pages,page_size,Hk,D]. One on the host is uploaded whole
    on every call, so keep them in `Tensor`s. `num_splits` changes nothing.

    Args:
        rotary_cos, rotary_sin: [positions, pairs]. k is turned by its slots. q is turned likewise if `causal` or with
            a window, and else all of it by `cache_seqlens`.
        cache_seqlens: The slots in use before this call, left padding included. It is not advanced.
        cache_batch_idx: For each item of q, its item of the caches.
        cache_leftpad: Each item's first slot in use.
    """
    arrays = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "alibi_slopes": alibi_slopes}
    arrays |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "cache_seqlens": cache_seqlens}
    arrays |= {"cache_batch_idx": cache_batch_idx, "cache_leftpad": cache_leftpad, "block_table": block_table}

    def compute() -> Any:
        options = options_of(softmax_scale, causal, window_size, softcap, alibi_slopes)
        integer("num_splits", num_splits, -(2**31))
        interleaved = flag("rotary_interleaved", rotary_interleaved)
        options["return_lse"] = flag("return_softmax_lse", return_softmax_lse)
        _check_companions(arrays)
        device = common_device(None, arrays)
        refuse_host_result_in_capture(device, "q", q)
        queries = with_axes("q", q, "batch", "queries", "heads", "head size")
        cache = _Cache(device, k_cache, v_cache, len(queries), block_table, cache_batch_idx)
        new = [] if k is None else cache.new_tokens(k, v)
        count = new[0].shape[1] if new else 0
        lengths = cache.lengths(cache_seqlens, count)
        keys = cache.keys(lengths, count, cache_leftpad)

        query = to_device(queries, device)
        if new:
            with_axes("q", query, "batch", "queries", "heads", new[0].shape[3])
            attention(query[:, :0], **keys(), **options)  # runs nothing, but raises before the caches are written
            positions = lengths[:, None] + np.arange(count)
            if rotary_cos is not None:
                rotary = _Rotary(device, rotary_cos, rotary_sin, interleaved, cache.capacity)
                steps = query.shape[1] if options["causal"] or options["window"] else 1
                query = rotary.turned(query, positions if steps == count else lengths[:, None] + np.arange(steps))
                new[0] = rotary.turned(new[0], positions)
            slots = cache.slots(positions)
            write_pages(*cache.pools, _flattened(new[0]), _flattened(new[1]), slots, layout="bshd")
        result = attention(query, **keys(), **options)
        if new:
            cache.update_host(new, slots)
        if options["return_lse"]:
            return deliver(result[0], q, queries.dtype), deliver(flash_lse(result[1]), q)
        return deliver(result, q, queries.dtype)

    return forward_only("flash_attn_with_kvcache", compute, *arrays.values())


def _check_companions(arrays: dict[str, ArrayLike]) -> None:
    given = {name for name, value in arrays.items() if value is not None}
    needs = (("k", "v"), ("v", "k"), ("k", "cache_seqlens"), ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos"))
    for name, needed in (*needs, ("rotary_cos", "k")):
        if name in given and needed not in given:
            raise InvalidArgumentError(f"{name} is given without {needed}; pass both")
    for name in ("cache_batch_idx", "cache_leftpad"):
        if {name, "block_table"} <= given:
            raise InvalidArgumentError(f"{name} is given with block_table; pass one of them")


def _flattened(tokens: Tensor) -> Tensor:
    return tokens.reshape(tokens.shape[0] * tokens.shape[1], *tokens.shape[2:])


def _indices(function: Callable[..., Any], *operands: Any) -> Any:
    """Indices that come from the host stay there, where they are checked."""
    on_device = any(isinstance(operand, Tensor) for operand in operands)
    return (elementwise(function) if on_device else function)(*operands)


def _item_integers(name: str, value: ArrayLike, batch: int, most: int) -> Array:
    array = item_integers(name, value, batch, 0, most)
    return array if isinstance(array, Tensor) else array.astype(np.int64)


def _slot(page: Any, position: Any, pages: Any, page_size: Any, capacity: Any) -> Any:
    inside = (page >= 0) & (page < pages) & (position >= 0) & (position < capacity)
    return np.where(inside, page.astype(np.int32) * page_size + position % page_size, -1)


class _Cache:
    """The caller's two arrays, and which of their slots belong to each item of q."""

    def __init__(
        self, device: Device, k_cache: ArrayLike, v_cache: ArrayLike, batch: int, table: ArrayLike, items: ArrayLike
    ) -> None:
        k = with_axes("k_cache", k_cache, "items or pages", "slots", "heads", "head size")
        self._arrays = k, with_axes("v_cache", v_cache, *k.shape[:3], "head size")
        self._given, self._device, self._batch = (k_cache, v_cache), device, batch
        self._pages, self._page_size = int(k.shape[0]), int(k.shape[1])
        self._in_order, self._paged = table is None and items is None, table is not None
        if self._paged:
            self._table = integer_array("block_table", table)
            if self._table.ndim != 2 or len(self._table) != batch:
                raise InvalidArgumentError(f"block_table has shape {self._table.shape}; pass [{batch}, pages per item]")
        elif items is not None:
            self._table = _item_integers("cache_batch_idx", items, batch, self._pages - 1)[:, None]
        elif self._pages < batch:
            raise InvalidArgumentError(f"k_cache has {self._pages} items and q has {batch}; pass cache_batch_idx")
        else:
            self._table = np.arange(batch)[:, None]
        self.capacity = self._table.shape[1] * self._page_size
        self.pools = to_device(self._arrays[0], device), to_device(self._arrays[1], device)

    def new_tokens(self, k: ArrayLike, v: ArrayLike) -> list[Tensor]:
        keys = with_axes("k", k, self._batch, "new tokens", *self._arrays[0].shape[2:])
        values = with_axes("v", v, *keys.shape[:2], *self._arrays[1].shape[2:])
        for name, array in zip(("k_cache", "v_cache"), self._arrays, strict=True):
            refuse_host_result_in_capture(self._device, name, array)
            if isinstance(array, np.ndarray) and array.size:
                repeats = any(size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True))
                if repeats or not array.flags.writeable:
                    raise InvalidArgumentError(f"{name} is read-only or broadcast; with k and v, pass a writable array")
        return [to_device(array, self._device) for array in (keys, values)]

    def lengths(self, cache_seqlens: ArrayLike, new: int) -> Array:
        if new > self.capacity:
            raise InvalidArgumentError(f"k has {new:,} tokens, but an item of the cache holds {self.capacity:,}")
        given = self.capacity if cache_seqlens is None else cache_seqlens
        return _item_integers("cache_seqlens", given, self._batch, self.capacity - new)

    def keys(self, lengths: Array, new: int, cache_leftpad: ArrayLike) -> Callable[[], dict[str, Any]]:
        """Gives the arguments of `attention`, once the pools are written: a view of them may have to be a copy."""
        (k, v), ends = self.pools, lengths + new if new else lengths
        if cache_leftpad is None:
            if self._in_order:
                return lambda: {"k": k[: self._batch], "v": v[: self._batch], "kv_lens": ends}
            return lambda: {"k": k, "v": v, "kv_lens": ends, "block_table": self._table}
        # With pages of one slot, the padding is never read.
        starts = _item_integers("cache_leftpad", cache_leftpad, self._batch, self.capacity)
        counts = ends - starts
        if isinstance(counts, np.ndarray) and (counts < new).any():
            raise InvalidArgumentError("cache_leftpad is past cache_seqlens, which counts the padding too")
        table = _indices(
            lambda item, start, key, size: item * size + np.minimum(start + key, size - 1),
            *(self._table, starts[:, None], np.arange(self.capacity), self.capacity),
        )
        return lambda: dict(k=_flattened(k)[:, None], v=_flattened(v)[:, None], kv_lens=counts, block_table=table)

    def slots(self, positions: Array) -> Array:
        """For `write_pages`. They are −1 where lengths or pages in a `Tensor` lead outside the cache."""
        pages = self._pages_at(positions) if self._paged and positions.size else self._table[:, :1]
        slots: Array = _indices(_slot, pages, positions, self._pages, max(self._page_size, 1), self.capacity)
        return slots.reshape(slots.size)

    def _pages_at(self, positions: Array) -> Any:
        table, firsts = self._table, np.arange(self._batch)[:, None] * self._table.shape[1]
        entries = _indices(lambda first, position, size: first + position // size, firsts, positions, self._page_size)
        if isinstance(table, np.ndarray) and isinstance(entries, np.ndarray):
            return table.reshape(-1)[entries]
        if self._pages > _MOST_PAGES:
            raise UnsupportedError(f"k_cache has {self._pages:,} pages; with k and v, the most is {_MOST_PAGES:,}")
        return embedding(to_device(entries, self._device), table.astype(np.float32).reshape(-1, 1))[..., 0]

    def update_host(self, new: list[Tensor], slots: Array) -> None:
        """Copy the new tokens into caches that are on the host."""
        for given, array, pool, tokens in zip(self._given, self._arrays, self.pools, new, strict=True):
            if isinstance(array, np.ndarray):
                written = np.asarray(slots) >= 0
                rounded = _flattened(tokens).astype(pool.dtype, copy=False).numpy()
                array[np.divmod(np.asarray(slots)[written], self._page_size)] = rounded[written]
                write(given[:0], array[:0])  # tells autograd


class _Rotary:
    """RoPE from tables of cosines and sines, which need not come from any frequencies."""

    def __init__(self, device: Device, cos: ArrayLike, sin: ArrayLike, interleaved: bool, capacity: int) -> None:
        cosines = with_axes("rotary_cos", cos, "positions", "pairs")
        self._tables = [to_device(table, device) for table in (cosines, with_axes("rotary_sin", sin, *cosines.shape))]
        self._interleaved, self._capacity = interleaved, capacity

    def turned(self, x: Tensor, positions: Array) -> Tensor:
        """`x` is [B,L,H,D], and `positions` are [B,L] or [B,1]."""
        rows, pairs = self._tables[0].shape
        if 2 * pairs > x.shape[3]:
            raise InvalidArgumentError(f"rotary_cos turns {2 * pairs} channels, but a head has {x.shape[3]}")
        needed = self._capacity if isinstance(positions, Tensor) else positions.max(initial=-1) + 1
        if rows < needed:
            raise InvalidArgumentError(f"rotary_cos has {rows:,} positions; this cache needs {needed:,}")
        if not (x.size and pairs):
            return x
        result = x.copy() if 2 * pairs < x.shape[3] else empty(x.shape, x.dtype, x.device)

        def in_pairs(array: Tensor) -> Tensor:  # [B,L,H,2,pairs]
            turning, rest = array[..., : 2 * pairs], array.shape[:3]
            return (
                turning.reshape(*rest, pairs, 2).swapaxes(3, 4) if self._interleaved else turning.reshape(*rest, 2, -1)
            )

        ids = to_device(positions, x.device)
        cos, sin = (embedding(ids, table)[:, :, None, None] for table in self._tables)
        turn = elementwise(lambda own, other, cos, sin, sign: (own * cos + sign * other * sin).astype(x.dtype))
        source = in_pairs(x)
        turn(source, source[..., ::-1, :], cos, sin, np.array([[-1], [1]], np.float32), out=in_pairs(result))
        return result
