"""Runs an attention call on a fused kernel, in as many dispatches as the device's limits ask for."""

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import ceil_div, round_up, spans
from vkattn.ops.attention import launchers
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.cutting import HEADS, ITEMS, QUERIES, cut
from vkattn.ops.attention.plan.splits import key_splits, keys_per_dispatch, loops_of, merge_shape
from vkattn.ops.attention.plan.tiling import AttentionTiling

_MOST_PARTIAL_BYTES = 64 << 20  # keeps scratch memory bounded, however the keys are split
_SLOWER_WITHOUT_MATRICES = 8


def run_fused(call: AttentionCall, tiling: AttentionTiling) -> None:
    queries = call.q.shape[2]
    if isinstance(call.q_offset, int):
        call.position = call.q_offset
    elif call.q_offset is None:
        call.position = call.keys - queries if call.kv_lens is None else -queries
    pieces = _pieces(call, tiling)
    for part in cut(
        call, pieces[0].keys, pieces[0].pages, tiling.rows, lambda part: _axis_over_limit(part, tiling, pieces)
    ):
        _run_part(part, tiling, pieces)


def _work_per_score(call: AttentionCall, tiling: AttentionTiling) -> int:
    slices = ceil_div(call.out.shape[3], tiling.columns)
    work = 2 * slices * (call.q.shape[3] + tiling.columns + 16)
    has_matrices = "cooperative_matrix" in call.device.capabilities.features
    return work * (_SLOWER_WITHOUT_MATRICES if has_matrices and not tiling.uses_matrix_units else 1)


def _keys_in_reach(call: AttentionCall, tiling: AttentionTiling, keys: int) -> int:
    """How many of `keys` one block of rows may see."""
    left, right = call.bounds
    return keys if left is None or right is None else min(keys, left + right + tiling.rows)


def _pieces(call: AttentionCall, tiling: AttentionTiling) -> list[KeyPiece]:
    capabilities = call.device.capabilities
    k, v, keys = call.k, call.v, call.keys
    items, heads, queries, _ = call.q.shape
    pools = [(0, 0)]
    key_bytes = 4  # of a mask
    if call.block_table is None:
        key_bytes = max(key_bytes, max(k.strides[2], v.strides[2]) * k.dtype.itemsize)
    else:
        page_bytes = max(k.strides[0], v.strides[0], 1) * k.dtype.itemsize
        step = max(1, capabilities.limits.binding_reach // page_bytes)
        pools = list(spans(k.shape[0], step))
    step = keys_per_dispatch(capabilities.limits, tiling, key_bytes, tiling.rows * _work_per_score(call, tiling))
    blocks = ceil_div(queries * heads // k.shape[1], tiling.rows) * ceil_div(call.out.shape[3], tiling.columns)
    pieces = []
    for first in range(0, max(keys, 1), step):
        count = min(step, keys - first)
        splits = key_splits(capabilities, tiling, items * k.shape[1] * blocks, _keys_in_reach(call, tiling, count))
        pieces += [KeyPiece(first, count, splits, *pool) for pool in pools]
    return pieces


def _work_per_key(call: AttentionCall, tiling: AttentionTiling) -> int:
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    return items * kv_heads * round_up(queries * heads // kv_heads, tiling.rows) * _work_per_score(call, tiling)


def _axis_over_limit(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> int | None:
    """The axis to cut if the call has too many workgroups, needs too much scratch memory or runs too long."""
    limits = call.device.capabilities.limits
    items, heads, queries, value_dim = call.out.shape
    group = heads // call.k.shape[1]
    parts = sum(piece.splits for piece in pieces)
    blocks = ceil_div(queries * group, tiling.rows)
    across = blocks * ceil_div(value_dim, tiling.columns) * max(piece.splits for piece in pieces)
    if parts > 1:
        across = max(across, queries * ceil_div(value_dim, 4 * merge_shape(limits, parts, value_dim).quads))
    scratch_bytes = (parts > 1) * items * heads * queries * parts * launchers.record_floats(value_dim) * 4
    work = _work_per_key(call, tiling) * _keys_in_reach(call, tiling, pieces[0].keys)
    if items > limits.workgroup_count[2]:
        return ITEMS
    if (heads if parts > 1 else heads // group) > limits.workgroup_count[1]:
        return HEADS
    if across > limits.workgroup_count[0]:
        return QUERIES if queries > 1 else HEADS
    if scratch_bytes > min(_MOST_PARTIAL_BYTES, limits.binding_reach):
        return ITEMS if items > 1 else HEADS if heads > 1 else QUERIES
    if work > limits.submission_work and items * call.k.shape[1] * blocks > 1:
        return ITEMS if items > 1 else HEADS if heads > group else QUERIES
    return None


def _run_part(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> None:
    items, heads, queries, value_dim = call.out.shape
    parts = sum(piece.splits for piece in pieces)
    record = launchers.record_floats(value_dim)
    work_per_key = _work_per_key(call, tiling)
    partials = Tensor.empty(call.device, (items, heads, queries, parts * record), FLOAT32) if parts > 1 else None
    first = 0
    for piece in pieces:
        reach = _keys_in_reach(call, tiling, piece.keys)
        launchers.launch_fused(
            call,
            tiling,
            piece,
            None if partials is None else partials.narrow(3, first * record, piece.splits * record),
            loops=loops_of(tiling, reach, piece.splits),
            work=work_per_key * reach,
        )
        first += piece.splits
    if partials is not None:
        merging = merge_shape(call.device.capabilities.limits, parts, value_dim)
        launchers.launch_merge(partials, call.out, call.lse, merging, sinks=call.sinks)
