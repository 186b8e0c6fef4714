"""Writes tokens into the page pools that attention reads through a `block_table`."""

from vkattn.compiler.module import Scalar
from vkattn.core.arguments import check_size, float_array, head_major
from vkattn.core.arrays import Array, ArrayLike, common_device, has_dense_rows, is_broadcast, resident
from vkattn.core.copy import copy
from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.prepared import remembered
from vkattn.core.splitting import Axes, Part, split
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FORMATS
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ops.layers.call import bounded_integers, integer_rows
from vkattn.ops.layers.plan import most_invocations, workgroup_threads
from vkattn.ops.layers.rows import width_for

# The work is [tokens, heads, pages, places]. Only the device knows where a token lands, so each meets all slots.
_NEW, _POOLED = (0, 1), (2, 1, 3)
_WORK_PER_VECTOR = 64


def write_pages(
    k_pool: Tensor, v_pool: Tensor, k: ArrayLike, v: ArrayLike, slots: ArrayLike, *, layout: str = "bhsd"
) -> None:
    """Put token t of k [tokens,Hk,D] and v [tokens,Hk,Dv] in slot `slots[t]` of the pools, in their dtype.

    The pools are `Tensor`s [pages,Hk,page_size,·], or [pages,page_size,Hk,·] with `layout="bshd"`. A slot is
    page × page_size + place, and −1 is skipped. Any other slot outside the pools raises if it is on the host, and is
    skipped if it is in a `Tensor`. A slot that is named twice holds anything.
    """
    remembered(_guarded_write, k_pool, v_pool, k, v, slots, layout)


def _write(k_pool: Tensor, v_pool: Tensor, k: ArrayLike, v: ArrayLike, slots: ArrayLike, layout: str) -> None:
    pools = _pool("k_pool", k_pool, layout), _pool("v_pool", v_pool, layout)
    if pools[0].shape[:3] != pools[1].shape[:3] or pools[0].dtype != pools[1].dtype:
        raise InvalidArgumentError(
            f"v_pool is {v_pool.dtype} {v_pool.shape} and k_pool is {k_pool.dtype} {k_pool.shape}; "
            "they may differ only in their last axes"
        )
    pages, _, page_size, _ = pools[0].shape
    indices = bounded_integers("slots", slots, -1, min(pages * page_size, 2**31) - 1)
    if indices.ndim != 1:
        raise InvalidArgumentError(f"slots has shape {indices.shape}; pass one integer for each token")
    keys, values = _tokens("k", k, len(indices), pools[0]), _tokens("v", v, len(indices), pools[1])
    arrays = {"k_pool": pools[0], "v_pool": pools[1], "k": keys, "v": values, "slots": indices}
    device = common_device(None, arrays)
    for name, array in arrays.items():
        check_size(name, array, device)
        for pool_name, pool in zip(("k_pool", "v_pool"), pools, strict=True):
            if name != pool_name and isinstance(array, Tensor) and pool.overlaps(array):
                raise InvalidArgumentError(f"{name} overlaps {pool_name}; pass an array of its own")
    if not (len(indices) and pools[0].size + pools[1].size):
        return
    with device.operation():
        key_pool, value_pool = (pool if has_dense_rows(pool) else pool.copy() for pool in pools)
        new = resident(keys, device, "k"), resident(values, device, "v")
        _launch(key_pool, value_pool, *new, integer_rows(indices, device, "slots"))
        for written, pool in zip((key_pool, value_pool), pools, strict=True):
            if written is not pool:
                copy(written, pool)


_guarded_write = torch_guarded(_write, "write_pages")


def _pool(name: str, value: object, layout: str) -> Tensor:
    """As [pages,Hk,page_size,·]."""
    pool = head_major(value, name, layout)
    if not isinstance(pool, Tensor):
        raise InvalidArgumentError(f"{name} is a host array; pass a Tensor, from vkattn.zeros or vkattn.to_device")
    if pool.size and is_broadcast(pool):
        raise InvalidArgumentError(f"{name} is broadcast; pass a Tensor that can be written")
    return pool


def _tokens(name: str, value: ArrayLike, tokens: int, pool: Tensor) -> Array:
    array, wanted = float_array(name, value), (tokens, pool.shape[1], pool.shape[3])
    if array.shape != wanted:
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}, but slots, {name}_pool and layout call for [tokens, heads, size] {wanted}"
        )
    return array


def _launch(k_pool: Tensor, v_pool: Tensor, k: Tensor, v: Tensor, slots: Tensor) -> None:
    device, limits = k.device, k.device.capabilities.limits
    threads, width = workgroup_threads(limits), width_for(k_pool.dtype.itemsize, (k_pool, v_pool, k, v))
    sizes = {"THREADS": threads, "WIDTH": width, "KEY_VECTORS": k.shape[2] // width}
    sizes["VALUE_VECTORS"] = v.shape[2] // width
    formats = {"KEY_FORMAT": FORMATS[k.dtype], "VALUE_FORMAT": FORMATS[v.dtype], "POOL_FORMAT": FORMATS[k_pool.dtype]}
    kernel, vectors = specialize("write_pages", sizes | formats), (k.shape[2] + v.shape[2]) // width
    most_rows = min(most_invocations(limits, threads), limits.submission_work // _WORK_PER_VECTOR) // vectors

    def axis_over_limit(part: Part) -> int | None:
        tokens, heads = part.shape[:2]
        return None if tokens * heads <= most_rows else 0 if tokens > 1 else 1

    whole: dict[str, tuple[Tensor, Axes]] = {"key": (k, _NEW), "value": (v, _NEW), "slots": (slots, (0,))}
    whole |= {"key_pool": (k_pool, _POOLED), "value_pool": (v_pool, _POOLED)}
    all_pages, _, page_size, _ = k_pool.shape
    for part in split((*k.shape[:2], all_pages, page_size), list(whole.values()), axis_over_limit):
        tokens, heads, pages, places = part.shape
        arrays = {name: part.of(*array) for name, array in whole.items()}
        push: dict[str, Scalar] = {"tokens": tokens, "heads": heads, "pages": pages, "places": places}
        push |= {"page_size": page_size, "first_page": part.origin[2], "first_place": part.origin[3]}
        push["slots_stride"] = slots.strides[0] * (tokens > 1)
        for name in ("key", "value", "key_pool", "value_pool"):
            push |= row_strides(name, arrays[name])
        invocations = tokens * heads * vectors
        groups = ceil_div(invocations, threads)
        height = ceil_div(groups, limits.workgroup_count[0])
        grid = (ceil_div(groups, height), height, 1)
        launch(device, kernel, grid, arrays, push, loops=0, work=invocations * _WORK_PER_VECTOR)
