"""Checks the shapes of q, k and v, and the tables of pages, in "bhsd" order."""

from typing import Any

import numpy as np

from vkattn.core.arguments import integer_array
from vkattn.core.arrays import Array, ArrayLike
from vkattn.core.tensor import Shape
from vkattn.errors import InvalidArgumentError, UnsupportedError

MOST_HEAD_DIM = 576


def check_head_dim(size: int, name: str) -> None:
    if size < 1:
        raise InvalidArgumentError(f"{name} has a head size of {size}; it must be at least 1")
    if size > MOST_HEAD_DIM:
        raise UnsupportedError(f"{name} has a head size of {size:,}; the most is {MOST_HEAD_DIM}")


def check_qkv(q: Array, k: Array, v: Array, shown: str, *, paged: bool) -> None:
    """`shown` gives their shapes as the user has them. Pools may be of another dtype than q."""
    first, other = ("k", k) if paged else ("q", q)
    for name, array in (("k", k), ("v", v)):
        if array.dtype != other.dtype:
            raise InvalidArgumentError(
                f"{name} is {array.dtype} and {first} is {other.dtype}; convert them to one dtype"
            )
    problem = None
    if k.shape[3] != q.shape[3]:
        problem = "k and q need the same head size"
    elif v.shape[:3] != k.shape[:3]:
        problem = "v and k must agree on all but the last axis"
    elif not paged and k.shape[0] != q.shape[0]:
        problem = "k and q need the same batch size"
    elif q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        problem = f"k's {k.shape[1]} heads must divide q's {q.shape[1]}"
    if problem:
        raise InvalidArgumentError(f"{problem}: {shown}")
    check_head_dim(q.shape[3], "q")
    check_head_dim(v.shape[3], "v")


def check_table(block_table: ArrayLike, batch: int, pool: Shape, kv_lens: ArrayLike) -> Array:
    table = integer_array("block_table", block_table)
    pages, _, page_size, _ = pool
    if table.ndim != 2 or table.shape[0] != batch:
        raise InvalidArgumentError(f"block_table has shape {table.shape}; it needs one row for each of {batch} items")
    if kv_lens is None:
        raise InvalidArgumentError("kv_lens is missing; with block_table, pass each item's number of keys")
    if page_size == 0:
        raise InvalidArgumentError("k has pages of 0 tokens; with block_table they need at least one")
    if pages == 0:
        raise InvalidArgumentError("k is a pool of no pages; with block_table it needs at least one")
    return table


def check_pages(table: Any, kv_lens: Array | None, pool: Shape) -> None:
    """Entries past an item's length are never read, so they may be padding such as −1."""
    pages, _, page_size, _ = pool
    if table.size > 2**31:
        raise UnsupportedError(f"block_table has {table.size:,} entries; the most is {2**31:,}")
    wrong = (table < 0) | (table >= pages)
    if wrong.any() and kv_lens is not None:
        if isinstance(kv_lens, np.ndarray):
            wrong &= np.arange(table.shape[1]) * page_size < kv_lens[:, None]
        elif kv_lens.device.capturing is None:
            wrong &= np.arange(table.shape[1]) * page_size < kv_lens.numpy()[:, None]
    if wrong.any():
        item, entry = np.argwhere(wrong)[0]
        raise InvalidArgumentError(
            f"block_table[{item}, {entry}] is {table[item, entry]}; the pool has the pages 0 to {pages - 1}"
        )
