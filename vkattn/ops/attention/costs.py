"""What a fused call costs, and how much of its keys and rows a device can take at a time."""

import dataclasses
import operator
from typing import NamedTuple

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div, spans
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.cutting import HEADS, ITEMS, QUERIES
from vkattn.ops.attention.mask_tiles import tile_layout
from vkattn.ops.attention.plan.splits import (
    blocks_in_full_waves,
    dealt_splits,
    key_splits,
    keys_per_dispatch,
    splits_in_waves,
)
from vkattn.ops.attention.plan.tiling import AttentionTiling

_MOST_SCRATCH_BYTES = 64 << 20  # of partial results, and again of a mask's bits
_SLOWER_WITHOUT_MATRICES = 8
_WORK_PER_STEP = 16  # of a score_mod, which the matrix units do not help with
_LOOPS_TO_SKIP_TILES = 4


def with_options(tiling: AttentionTiling, call: AttentionCall) -> AttentionTiling:
    if call.mask is None and call.mask_mod is None:
        return tiling
    return dataclasses.replace(tiling, loops_per_tile=tiling.loops_per_tile + _LOOPS_TO_SKIP_TILES)


def work_per_score(call: AttentionCall, tiling: AttentionTiling) -> int:
    slices = ceil_div(call.out.shape[3], tiling.columns)
    work = 2 * (call.q.shape[3] + tiling.columns + 16)
    has_matrices = "cooperative_matrix" in call.device.capabilities.features
    work *= _SLOWER_WITHOUT_MATRICES if has_matrices and not tiling.uses_matrix_units else 1
    return slices * (work + (0 if call.score_mod is None else _WORK_PER_STEP * len(call.score_mod.program.steps)))


def keys_in_reach(call: AttentionCall, tiling: AttentionTiling, keys: int) -> int:
    """How many of `keys` one block of rows may see."""
    left, right = call.bounds
    return keys if left is None or right is None else min(keys, left + right + tiling.rows)


def _keys_known_seen(call: AttentionCall) -> int:
    """From the first key that a query sees to the last, or 0 if only the device can tell."""
    if isinstance(call.q_offset, Tensor) and call.bounds != (None, None):
        return 0
    if any(term is not None for term in (call.mask, call.mask_mod, call.kv_lens)):
        return 0
    left, right = call.bounds
    start = 0 if left is None else max(call.position - left, 0)
    end = call.keys if right is None else min(call.position + call.q.shape[2] + right, call.keys)
    return max(end - start, 0)


def queries_in_full_waves(call: AttentionCall, tiling: AttentionTiling) -> int:
    """All of them, unless the rest are better run apart, with their keys split so that they fill the device too."""
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    if call.bounds != (None, None) or not _keys_known_seen(call):
        return queries  # blocks of unequal lengths make no waves
    per_block = items * kv_heads * ceil_div(call.out.shape[3], tiling.columns)
    blocks = ceil_div(queries * heads // kv_heads, tiling.rows)
    kept = blocks_in_full_waves(call.device.capabilities, tiling, blocks, per_block, call.keys)
    return min(kept * tiling.rows * kv_heads // heads, queries)


def _workgroups_per_split(call: AttentionCall, tiling: AttentionTiling) -> int:
    """Of one item."""
    _, heads, queries, value_dim = call.out.shape
    kv_heads = call.k.shape[1]
    return kv_heads * ceil_div(queries * heads // kv_heads, tiling.rows) * ceil_div(value_dim, tiling.columns)


def deal(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> tuple[int, list[KeyPiece]]:
    """How many splits to deal out by length, and the pieces with the splits that every item then has."""
    if call.kv_lens is None:
        return 0, pieces
    items, per_split = call.q.shape[0], _workgroups_per_split(call, tiling)
    dealt = dealt_splits(call.device.capabilities, tiling, items, per_split, keys_in_reach(call, tiling, call.keys))
    return dealt, [piece._replace(splits=1) for piece in pieces] if dealt else pieces


def key_pieces(call: AttentionCall, tiling: AttentionTiling) -> list[KeyPiece]:
    capabilities = call.device.capabilities
    k, v, keys = call.k, call.v, call.keys
    pools = [(0, 0)]
    key_bytes = 4  # of a mask
    if call.block_table is None:
        key_bytes = max(key_bytes, max(k.strides[2], v.strides[2]) * k.dtype.itemsize)
    else:
        page_bytes = max(k.strides[0], v.strides[0], 1) * k.dtype.itemsize
        step = max(1, capabilities.limits.binding_reach // page_bytes)
        pools = list(spans(k.shape[0], step))
    step = keys_per_dispatch(capabilities.limits, tiling, key_bytes, tiling.rows * work_per_score(call, tiling))
    workgroups = call.q.shape[0] * _workgroups_per_split(call, tiling)
    seen, pieces = _keys_known_seen(call), []
    for first in range(0, max(keys, 1), step):
        count = min(step, keys - first)
        reach = keys_in_reach(call, tiling, count)
        splits = key_splits(capabilities, tiling, workgroups, reach)
        splits = splits_in_waves(capabilities, tiling, workgroups, min(reach, seen), splits)
        pieces += [KeyPiece(first, count, splits, *pool) for pool in pools]
    return pieces


class Demand(NamedTuple):
    """What a part of a call asks of the device, in its fused dispatches and their merge."""

    grid: tuple[int, int, int]  # the most workgroups along each axis
    partial_bytes: int
    work: int  # of one dispatch
    blocks: int  # of rows, in one KV head


def axis_over_limit(call: AttentionCall, tiling: AttentionTiling, keys: int, demand: Demand) -> int | None:
    """The axis to cut if the call has too many workgroups, needs too much scratch memory or runs too long."""
    limits = call.device.capabilities.limits
    most_scratch_bytes = min(_MOST_SCRATCH_BYTES, limits.binding_reach)
    items, heads, queries, _ = call.q.shape

    def outer_axis(items: int, heads: int) -> int:
        return ITEMS if items > 1 else HEADS if heads > 1 or queries == 1 else QUERIES

    too_wide, too_high, too_deep = map(operator.gt, demand.grid, limits.workgroup_count)
    if too_deep:
        return ITEMS
    if too_high:
        return HEADS
    if too_wide:
        return QUERIES if queries > 1 else HEADS
    if demand.partial_bytes > most_scratch_bytes:
        return outer_axis(items, heads)
    if demand.work > limits.submission_work and items * call.k.shape[1] * demand.blocks > 1:
        return outer_axis(items, call.k.shape[1])
    layout = tile_layout(call, tiling, keys, demand.blocks)
    if 4 * layout.words > most_scratch_bytes:
        return outer_axis(layout.items, layout.kv_heads)
    return None
