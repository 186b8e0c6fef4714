"""Runs an attention call on a fused kernel, in as many dispatches as the device's limits ask for."""

from typing import NamedTuple

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ops.attention import costs, launchers
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.cutting import cut, cut_queries
from vkattn.ops.attention.exchange import exchange_for
from vkattn.ops.attention.plan.splits import MergeShape, loops_of, merge_shape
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

    def axis_over_limit(part: AttentionCall) -> int | None:
        return costs.axis_over_limit(part, tiling, pieces[0].keys, _demand(part, tiling, pieces))

    for part in cut(call, pieces[0].keys, pieces[0].pages, tiling.rows, axis_over_limit):
        _run_part(part, tiling, pieces)


def _work_per_key(call: AttentionCall, tiling: AttentionTiling) -> int:
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    return items * kv_heads * round_up(queries * heads // kv_heads, tiling.rows) * costs.work_per_score(call, tiling)


class _Partials(NamedTuple):
    """The partial results of a call, as an array [entries, heads, queries, records]."""

    entries: int  # the items, and behind them any splits that are dealt out
    splits: list[int]  # of each piece, in one entry
    merging: MergeShape

    @property
    def records(self) -> int:
        return sum(self.splits)


def _partials(call: AttentionCall, pieces: list[KeyPiece], dealt: int) -> _Partials:
    items, _, _, value_dim = call.out.shape
    splits = [1 if dealt else piece.splits for piece in pieces]
    merging = merge_shape(call.device.capabilities.limits, sum(splits) * max(dealt, 1), value_dim, is_dealt=dealt > 0)
    return _Partials(items + dealt, splits, merging)


def _demand(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> costs.Demand:
    items, heads, queries, value_dim = call.out.shape
    kv_heads, partials = call.k.shape[1], _partials(call, pieces, costs.splits_to_deal(call, tiling))
    blocks = ceil_div(queries * heads // kv_heads, tiling.rows)
    across = blocks * ceil_div(value_dim, tiling.columns) * max(partials.splits)
    work = _work_per_key(call, tiling) * costs.keys_in_reach(call, tiling, pieces[0].keys)
    if partials.entries * partials.records == items:
        return costs.Demand((across, kv_heads, items), 0, work, blocks)
    across = max(across, queries * ceil_div(value_dim, 4 * partials.merging.quads))
    partial_bytes = partials.entries * heads * queries * partials.records * launchers.record_floats(value_dim) * 4
    return costs.Demand((across, heads, partials.entries), partial_bytes, work, blocks)


def _run_part(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> None:
    items, heads, queries, value_dim = call.out.shape
    dealt = costs.splits_to_deal(call, tiling)
    layout, record = _partials(call, pieces, dealt), launchers.record_floats(value_dim)
    work_per_key = _work_per_key(call, tiling)
    exchange, partials = None if dealt else exchange_for(call, tiling, pieces), None
    if layout.entries * layout.records > items and exchange is None:
        partials = Tensor.empty(call.device, (layout.entries, heads, queries, layout.records * record), FLOAT32)
    first = 0
    for piece, splits in zip(pieces, layout.splits, strict=True):
        reach = costs.keys_in_reach(call, tiling, piece.keys)
        launchers.launch_fused(
            call,
            tiling,
            piece,
            None if partials is None else partials.narrow(3, first * record, splits * record),
            loops=loops_of(tiling, reach, splits) + (items if dealt else 0),
            work=work_per_key * reach,
            exchange=exchange,
            dealt_splits=dealt,
        )
        first += splits
    if partials is not None:
        launchers.launch_merge(partials, call.out, call.lse, layout.merging, sinks=call.sinks, dealt_splits=dealt)
