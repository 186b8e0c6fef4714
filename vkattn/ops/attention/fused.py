"""Runs an attention call on a fused kernel, in as many dispatches as the device's limits ask for."""

from collections.abc import Iterable

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ops.attention import costs, launchers
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.cutting import cut, cut_queries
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
    kept = costs.queries_in_full_waves(call, tiling)
    if kept < queries and _is_past_a_limit(call, tiling):
        kept = queries  # its parts will have waves of their own
    for share in cut_queries(call, kept):
        _run_share(share, tiling)


def _is_past_a_limit(call: AttentionCall, tiling: AttentionTiling) -> bool:
    pieces = costs.key_pieces(call, tiling)
    return len(pieces) > 1 or len(list(_parts(call, tiling, pieces))) > 1


def _run_share(call: AttentionCall, tiling: AttentionTiling) -> None:
    pieces = costs.key_pieces(call, tiling)
    for part in _parts(call, tiling, pieces):
        _run_part(part, tiling, pieces)


def _parts(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> Iterable[AttentionCall]:
    def axis_over_limit(part: AttentionCall) -> int | None:
        return costs.axis_over_limit(part, tiling, pieces[0].keys, _demand(part, tiling, pieces))

    return cut(call, pieces[0].keys, pieces[0].pages, tiling.rows, axis_over_limit)


def _work_per_key(call: AttentionCall, tiling: AttentionTiling) -> int:
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    return items * kv_heads * round_up(queries * heads // kv_heads, tiling.rows) * costs.work_per_score(call, tiling)


def _demand(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> costs.Demand:
    items, heads, queries, value_dim = call.out.shape
    dealt, pieces = costs.deal(call, tiling, pieces)
    kv_heads, partial_count = call.k.shape[1], sum(piece.splits for piece in pieces)
    blocks = ceil_div(queries * heads // kv_heads, tiling.rows)
    across = blocks * ceil_div(value_dim, tiling.columns) * max(piece.splits for piece in pieces)
    work = _work_per_key(call, tiling) * costs.keys_in_reach(call, tiling, pieces[0].keys)
    if partial_count == 1 and not dealt:
        return costs.Demand((across, kv_heads, items), 0, work, blocks)
    merging = merge_shape(call.device.capabilities.limits, partial_count, value_dim, dealt)
    across = max(across, queries * ceil_div(value_dim, 4 * merging.quads))
    partial_bytes = (items + dealt) * heads * queries * partial_count * launchers.record_floats(value_dim) * 4
    return costs.Demand((across, heads, items + dealt), partial_bytes, work, blocks)


def _run_part(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> None:
    items, heads, queries, value_dim = call.out.shape
    dealt, pieces = costs.deal(call, tiling, pieces)
    partial_count = sum(piece.splits for piece in pieces)
    record = launchers.record_floats(value_dim)
    work_per_key = _work_per_key(call, tiling)
    exchange, partials = exchange_for(call, tiling, pieces), None
    if (partial_count > 1 or dealt) and exchange is None:
        partials = Tensor.empty(call.device, (items + dealt, heads, queries, partial_count * record), FLOAT32)
    first = 0
    for piece in pieces:
        reach = costs.keys_in_reach(call, tiling, piece.keys)
        launchers.launch_fused(
            call,
            tiling,
            piece,
            None if partials is None else partials.narrow(3, first * record, piece.splits * record),
            loops=loops_of(tiling, reach, piece.splits) + (items if dealt else 0),
            work=work_per_key * reach,
            exchange=exchange,
            dealt_splits=dealt,
        )
        first += piece.splits
    if partials is not None:
        merging = merge_shape(call.device.capabilities.limits, partial_count, value_dim, dealt)
        launchers.launch_merge(partials, call.out, call.lse, merging, sinks=call.sinks, dealt_splits=dealt)
