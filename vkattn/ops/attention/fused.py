"""Runs an attention call on a fused kernel, in as many dispatches as the device's limits ask for."""

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ops.attention import costs, launchers
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.cutting import HEADS, ITEMS, QUERIES, cut, cut_queries
from vkattn.ops.attention.exchange import exchange_for
from vkattn.ops.attention.plan.splits import loops_of, merge_shape
from vkattn.ops.attention.plan.tiling import AttentionTiling


def run_fused(call: AttentionCall, tiling: AttentionTiling) -> None:
    queries = call.q.shape[2]
    if isinstance(call.q_offset, int):
        call.position = call.q_offset
    elif call.q_offset is None:
        call.position = call.keys - queries if call.kv_lens is None else -queries
    tiling = costs.with_options(tiling, call)
    for share in cut_queries(call, costs.queries_in_full_waves(call, tiling)):
        _run_share(share, tiling)


def _run_share(call: AttentionCall, tiling: AttentionTiling) -> None:
    pieces = costs.key_pieces(call, tiling)
    for part in cut(
        call, pieces[0].keys, pieces[0].pages, tiling.rows, lambda part: _axis_over_limit(part, tiling, pieces)
    ):
        _run_part(part, tiling, pieces)


def _work_per_key(call: AttentionCall, tiling: AttentionTiling) -> int:
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    return items * kv_heads * round_up(queries * heads // kv_heads, tiling.rows) * costs.work_per_score(call, tiling)


def _axis_over_limit(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> int | None:
    """The axis to cut if the call has too many workgroups, needs too much scratch memory or runs too long."""
    limits = call.device.capabilities.limits
    items, heads, queries, value_dim = call.out.shape
    group = heads // call.k.shape[1]
    partial_count = sum(piece.splits for piece in pieces)
    blocks = ceil_div(queries * group, tiling.rows)
    across = blocks * ceil_div(value_dim, tiling.columns) * max(piece.splits for piece in pieces)
    if partial_count > 1:
        across = max(across, queries * ceil_div(value_dim, 4 * merge_shape(limits, partial_count, value_dim).quads))
    scratch_bytes = (
        (partial_count > 1) * items * heads * queries * partial_count * launchers.record_floats(value_dim) * 4
    )
    work = _work_per_key(call, tiling) * costs.keys_in_reach(call, tiling, pieces[0].keys)
    if items > limits.workgroup_count[2]:
        return ITEMS
    if (heads if partial_count > 1 else heads // group) > limits.workgroup_count[1]:
        return HEADS
    if across > limits.workgroup_count[0]:
        return QUERIES if queries > 1 else HEADS
    if scratch_bytes > costs.most_scratch_bytes(call):
        return ITEMS if items > 1 else HEADS if heads > 1 else QUERIES
    if work > limits.submission_work and items * call.k.shape[1] * blocks > 1:
        return ITEMS if items > 1 else HEADS if heads > group else QUERIES
    return costs.axis_over_mask_limit(call, tiling, pieces[0].keys, blocks)


def _run_part(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> None:
    items, heads, queries, value_dim = call.out.shape
    partial_count = sum(piece.splits for piece in pieces)
    record = launchers.record_floats(value_dim)
    work_per_key = _work_per_key(call, tiling)
    exchange, partials = exchange_for(call, tiling, pieces), None
    if partial_count > 1 and exchange is None:
        partials = Tensor.empty(call.device, (items, heads, queries, partial_count * record), FLOAT32)
    first = 0
    for piece in pieces:
        reach = costs.keys_in_reach(call, tiling, piece.keys)
        launchers.launch_fused(
            call,
            tiling,
            piece,
            None if partials is None else partials.narrow(3, first * record, piece.splits * record),
            loops=loops_of(tiling, reach, piece.splits),
            work=work_per_key * reach,
            exchange=exchange,
        )
        first += piece.splits
    if partials is not None:
        merging = merge_shape(call.device.capabilities.limits, partial_count, value_dim)
        launchers.launch_merge(partials, call.out, call.lse, merging, sinks=call.sinks)
