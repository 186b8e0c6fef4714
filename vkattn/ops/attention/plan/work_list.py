"""How large a work list must be (shaders/ops/attention/work_list.glsl), whatever lengths the device then finds."""

from typing import NamedTuple

from vkattn.integers import ceil_div
from vkattn.ops.attention.plan.splits import FEWEST_SPLIT_KEYS, fewest_splits, most_splits, workgroups_per_wave
from vkattn.ops.attention.plan.tiling import AttentionTiling
from vkattn.runtime.capabilities import Capabilities

_SEQUENCE_WORDS = 12
# With this many keys to a query, partial results cost little, and a few rows could hold up a device that is full.
_KEYS_PER_QUERY = 16


class Batch(NamedTuple):
    sequences: int
    queries: int  # of all sequences
    lengths: range  # a sequence is listed if its number of queries is among these
    group: int
    workgroups_per_entry: int
    keys: int  # the most that a block can see in one dispatch
    likely_keys: int  # the most that it is expected to see in all
    all_keys: int


class ListShape(NamedTuple):
    """All but the first two are bounds."""

    fewest_splits: int
    workgroups: int  # of one KV head and slice, that the work is shared out among; 0 splits no more than it must
    blocks: int
    block_entries: int
    queries: int
    records: int  # the partial results of one head
    sequence_words: int

    @property
    def most_splits(self) -> int:
        return max(self.fewest_splits, self.workgroups)


def list_shape(capabilities: Capabilities, tiling: AttentionTiling, batch: Batch) -> ListShape:
    """The shader adds at most `workgroups` entries to those that the fewest splits make."""
    queries, rows = batch.queries, batch.queries * batch.group
    longest = min(batch.lengths[-1], queries)
    # There may be a sequence of spare queries at either end, and a part may hold only some of its outer sequences.
    listed = min(batch.sequences + 2, queries // batch.lengths[0] + 2, queries)
    blocks = min(listed * ceil_div(longest * batch.group, tiling.rows), rows // tiling.rows + listed)
    fewest = fewest_splits(capabilities.limits, tiling, batch.keys)

    workgroups = workgroups_per_wave(capabilities, tiling) // batch.workgroups_per_entry
    workgroups = min(workgroups, most_splits(capabilities.limits))
    could_idle = (
        batch.lengths[-1] * batch.group <= max(tiling.rows, batch.group)
        or 2 * ceil_div(rows, tiling.rows) <= workgroups
    )
    pays = batch.likely_keys >= max(2 * FEWEST_SPLIT_KEYS, 0 if could_idle else _KEYS_PER_QUERY * queries)
    sum_fits = blocks * ceil_div(batch.all_keys, tiling.keys) < 2**31
    if not (workgroups > 1 and pays and sum_fits):
        workgroups = 0
    listed_queries = min(queries, listed * longest)
    records = listed_queries * fewest + workgroups * min(longest, ceil_div(tiling.rows, batch.group))
    words = (batch.sequences + 2) * _SEQUENCE_WORDS
    return ListShape(fewest, workgroups, blocks, blocks * fewest + workgroups, listed_queries, records, words)
