"""Runs packed sequences whose lengths only the device knows on a fused kernel, by way of a work list that it writes."""

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, INT32
from vkattn.integers import ceil_div
from vkattn.ops.attention import costs, launchers
from vkattn.ops.attention.call import AttentionCall, KeyPiece, WorkList
from vkattn.ops.attention.cutting import QUERIES, cut
from vkattn.ops.attention.plan.splits import FEWEST_SPLIT_KEYS, MergeShape, loops_of, merge_shape
from vkattn.ops.attention.plan.tiling import AttentionTiling
from vkattn.ops.attention.plan.work_list import Batch, ListShape, list_shape

_THREADS = 128  # as in work_list.comp


def run_listed(call: AttentionCall, tiling: AttentionTiling, lengths: range) -> None:
    """Writes the results of the sequences whose numbers of queries are among `lengths`, and no others."""
    tiling = costs.with_options(tiling, call)
    pieces = costs.key_pieces(call, tiling)

    def axis_over_limit(part: AttentionCall) -> int | None:
        return costs.axis_over_limit(part, tiling, pieces[0].keys, _Part(part, tiling, pieces, lengths).demand)

    for part in cut(call, pieces[0].keys, pieces[0].pages, tiling.rows, axis_over_limit):
        _Part(part, tiling, pieces, lengths).run()


class _Part:
    def __init__(self, call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece], lengths: range) -> None:
        assert call.packing is not None
        self.call, self.packing, self.tiling, self.pieces, self.lengths = call, call.packing, tiling, pieces, lengths
        _, self.heads, self.queries, self.value_dim = call.out.shape
        self.kv_heads = call.k.shape[1]
        self.slices = ceil_div(self.value_dim, tiling.columns)
        self.reach = costs.keys_in_reach(call, tiling, pieces[0].keys)
        likely_keys = costs.keys_in_reach(call, tiling, self.packing.likely_keys)
        group = self.heads // self.kv_heads
        sizes = (group, self.kv_heads * self.slices, self.reach, likely_keys, call.keys)
        self.shape = list_shape(
            call.device.capabilities, tiling, Batch(self.packing.sequences, self.queries, lengths, *sizes)
        )
        self.merges = self.shape.most_splits * len(pieces) > 1
        scores = self.kv_heads * self.shape.blocks * tiling.rows * min(self.reach, likely_keys)
        self.work = scores * costs.work_per_score(call, tiling)

    @property
    def merging(self) -> MergeShape:
        usual_partials = ceil_div(self.shape.records, self.shape.queries) * len(self.pieces)
        return merge_shape(self.call.device.capabilities.limits, usual_partials, self.value_dim)

    @property
    def partial_floats(self) -> int:
        """Of one query's split in all pieces."""
        return len(self.pieces) * launchers.record_floats(self.value_dim)

    @property
    def demand(self) -> costs.Demand:
        shape = self.shape
        across = shape.block_entries * self.slices
        if not self.merges:
            return costs.Demand((across, self.kv_heads, 1), 0, self.work, shape.blocks)
        across = max(across, shape.queries * ceil_div(self.value_dim, 4 * self.merging.quads))
        partial_bytes = self.heads * shape.records * self.partial_floats * 4
        return costs.Demand((across, self.heads, 1), partial_bytes, self.work, shape.blocks)

    def run(self) -> None:
        call, shape = self.call, self.shape
        work_list = WorkList(
            self._write_list(), shape, self.lengths[-1] * self.heads // self.kv_heads <= self.tiling.rows
        )
        record = launchers.record_floats(self.value_dim)
        partials = None
        if self.merges:
            partials = Tensor.empty(call.device, (1, self.heads, shape.records, self.partial_floats), FLOAT32)
        loops = loops_of(self.tiling, self.reach, shape.fewest_splits)
        for number, piece in enumerate(self.pieces):
            own = None if partials is None else partials.narrow(3, number * record, record)
            launchers.launch_fused(call, self.tiling, piece, own, loops=loops, work=self.work, work_list=work_list)
        if partials is not None:
            launchers.launch_merge(partials, call.out, call.lse, self.merging, sinks=call.sinks, work_list=work_list)

    def _write_list(self) -> Tensor:
        call, shape, tiling, packing = self.call, self.shape, self.tiling, self.packing
        merge_entries = shape.queries * self.merges
        entries = shape.block_entries + merge_entries
        words = Tensor.empty(call.device, (2 * entries + shape.sequence_words,), INT32)
        q_offsets = call.q_offset if isinstance(call.q_offset, Tensor) else None
        position = call.q_offset if isinstance(call.q_offset, int) else None
        tables = {"key_starts": packing.key_starts, "kv_lens": call.kv_lens, "q_offsets": q_offsets}
        push = launchers.window_bounds(call) | {
            "given": sum((given is not None) << bit for bit, given in enumerate((*tables.values(), position))),
            "items": self.packing.sequences,
            "all_queries": packing.queries,
            "all_keys": call.keys,
            "first_query": call.origin[QUERIES],
            "queries": self.queries,
            "shortest": self.lengths[0],
            "longest": self.lengths[-1],
            "position": position or 0,
            "group": self.heads // self.kv_heads,
            "block_rows": tiling.rows,
            "tile_keys": tiling.keys,
            "fewest_splits": shape.fewest_splits,
            "workgroups": shape.workgroups,
            "fewest_tiles": ceil_div(FEWEST_SPLIT_KEYS, tiling.keys),
            "block_entries": shape.block_entries,
            "merge_entries": merge_entries,
        }
        launch(
            call.device,
            specialize("work_list", {}),
            (1, 1, 1),
            {"list": words, "q_starts": packing.q_starts, **tables},
            push,
            loops=_list_loops(shape, self.packing.sequences + 2, merge_entries),
            work=64 * words.size,
        )
        return words


def _list_loops(shape: ListShape, sequences: int, merge_entries: int) -> int:
    searches = 2 * ceil_div(shape.block_entries, _THREADS) + ceil_div(merge_entries, _THREADS)
    return 64 + 4 * ceil_div(sequences, _THREADS) + searches * (sequences.bit_length() + 2)
