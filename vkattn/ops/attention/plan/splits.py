"""How the keys of a fused call are divided: among workgroups, and among dispatches."""

from typing import NamedTuple

from vkattn.integers import ceil_div, next_power_of_two
from vkattn.ops.attention.plan.tiling import AttentionTiling
from vkattn.runtime.capabilities import Capabilities, Limits

_FIXED_LOOPS = 2048  # set aside for loading Q and storing results
FEWEST_SPLIT_KEYS = 256  # fewer do not pay for the merge
_FEWEST_BUSY_SPLIT_KEYS = 2560  # the same, where nearly all matrix units have a workgroup without splitting
_FEWEST_DECODE_SPLIT_KEYS = 64  # a few rows have small partial results, so once there is a merge, more splits are cheap
_SPLITS_IN_FLIGHT = 16  # but only as many as merge_by_last.glsl reads at once
_MOST_DECODE_ROWS = 16
_FEWEST_PIECE_KEYS = 1024
_FEWEST_TILES_TO_DEAL = 16  # of an even split: a workgroup is through with fewer before dealing would pay
_KEYS_PER_LENGTH = 8  # every workgroup reads every item's length, which is cheap beside so many keys
_MOST_WAVES = 6  # with more, an idle part of the last does not pay for a merge
_SPLIT_WAVES = (2, 3)  # that splits may fill, where one would be partly idle; more gain little, and take more memory
_SPLIT_COST_KEYS = 512  # a split's start, its partial result and their merge take as long as so many keys


def loops_of(tiling: AttentionTiling, keys: int, splits: int) -> int:
    """A bound on one invocation's loop iterations. A window may start inside a tile, hence one more."""
    return _FIXED_LOOPS + ceil_div(ceil_div(keys, tiling.keys) + 1, splits) * tiling.loops_per_tile


def workgroups_per_wave(capabilities: Capabilities, tiling: AttentionTiling) -> int:
    """As many as the device runs at once."""
    return max(capabilities.compute_units * tiling.resident, 1)


def key_splits(capabilities: Capabilities, tiling: AttentionTiling, workgroups: int, keys: int) -> int:
    """Among how many workgroups to share `keys`, when `workgroups` cover the rows.

    Enough to fill the device once, and to stay under its loop limit.
    """
    is_busy = tiling.uses_matrix_units and 8 * workgroups >= 7 * capabilities.compute_units
    fewest_keys = _FEWEST_BUSY_SPLIT_KEYS if is_busy else FEWEST_SPLIT_KEYS
    if tiling.uses_matrix_units and tiling.rows <= _MOST_DECODE_ROWS and keys >= 2 * fewest_keys and not is_busy:
        fewest_keys = max(_FEWEST_DECODE_SPLIT_KEYS, tiling.keys)
    to_fill = min(workgroups_per_wave(capabilities, tiling) // workgroups, keys // fewest_keys)
    if tiling.merges_splits and to_fill > 1:
        to_fill = min(to_fill, max(_SPLITS_IN_FLIGHT, keys // FEWEST_SPLIT_KEYS))
        tiles = ceil_div(keys, tiling.keys)
        to_fill = ceil_div(tiles, ceil_div(tiles, to_fill))  # more would not make the longest split shorter
    limits = capabilities.limits
    return max(min(to_fill, most_splits(limits)), fewest_splits(limits, tiling, keys))


def splits_in_waves(
    capabilities: Capabilities, tiling: AttentionTiling, workgroups: int, keys: int, splits: int
) -> int:
    """`splits`, or more if a few full waves beat a partly idle one, for workgroups that really see `keys`."""
    wave = workgroups_per_wave(capabilities, tiling)
    is_bound_by_products = tiling.uses_matrix_units and not tiling.deals_splits  # decode waits for memory instead
    # With room to spare on every compute unit, a workgroup runs faster than in a full wave, so little is lost.
    has_room_on_every_unit = workgroups * splits <= wave - capabilities.compute_units
    if not is_bound_by_products or has_room_on_every_unit or workgroups >= wave:
        return splits

    def duration(count: int) -> float:
        return ceil_div(workgroups * count, wave) * (keys / count + (_SPLIT_COST_KEYS if count > 1 else 0))

    more = (min(waves * wave // workgroups, most_splits(capabilities.limits)) for waves in _SPLIT_WAVES)
    return min([splits, *(count for count in more if count > splits)], key=duration)


def dealt_splits(capabilities: Capabilities, tiling: AttentionTiling, items: int, per_split: int, keys: int) -> int:
    """How many splits to deal out by length among items of up to `keys` keys, or 0 to split all items alike.

    Each split takes `per_split` workgroups. See shaders/ops/attention/dealing.glsl.
    """
    limits, tiles = capabilities.limits, ceil_div(keys, tiling.keys)
    splits = workgroups_per_wave(capabilities, tiling) // per_split
    if not tiling.deals_splits or items == 1 or splits < 4:
        return 0
    even_share = keys // key_splits(capabilities, tiling, items * per_split, keys)
    pays = even_share >= max(_FEWEST_TILES_TO_DEAL * tiling.keys, 2 * FEWEST_SPLIT_KEYS, _KEYS_PER_LENGTH * items)
    fits = loops_of(tiling, keys, 1) + items <= limits.loop_iterations and items * (tiles + 1) * splits < 2**32
    return splits if pays and fits else 0


def blocks_in_full_waves(
    capabilities: Capabilities, tiling: AttentionTiling, blocks: int, per_block: int, keys: int
) -> int:
    """How many of a head's `blocks` to run unsplit, where each such block makes `per_block` equal workgroups in all.

    The others would be a partly idle last wave, which ends sooner with its keys split.
    """
    wave = workgroups_per_wave(capabilities, tiling)
    waves = blocks * per_block // wave
    kept = waves * wave // per_block
    may_pay = tiling.uses_matrix_units and waves <= _MOST_WAVES and keys >= _FEWEST_BUSY_SPLIT_KEYS
    if not (may_pay and 0 < kept < blocks):
        return blocks

    def is_split(share: int) -> bool:
        call = (capabilities, tiling, share * per_block, keys)
        return splits_in_waves(*call, key_splits(*call)) > 1

    return kept if is_split(blocks - kept) and not is_split(kept) else blocks


def fewest_splits(limits: Limits, tiling: AttentionTiling, keys: int) -> int:
    """That keep an invocation under the device's loop limit."""
    return ceil_div(ceil_div(keys, tiling.keys) + 1, _most_tiles(limits, tiling))


def _most_tiles(limits: Limits, tiling: AttentionTiling) -> int:
    return max(1, (limits.loop_iterations - _FIXED_LOOPS) // tiling.loops_per_tile)


def most_splits(limits: Limits) -> int:
    return max(1, min(256, limits.workgroup_count[0] // 16))  # the same axis also counts slices of V


def keys_per_dispatch(limits: Limits, tiling: AttentionTiling, bytes_per_key: int, work_per_key: int) -> int:
    """The most keys that can be bound, and that one block of rows gets through in a submission."""
    most = min(
        limits.binding_reach // max(bytes_per_key, 1),
        max(limits.submission_work // work_per_key, _FEWEST_PIECE_KEYS),
        (most_splits(limits) * _most_tiles(limits, tiling) - 1) * tiling.keys,
    )
    return most // tiling.keys * tiling.keys or max(most, 1)


class MergeShape(NamedTuple):
    """A workgroup of the merge: `threads_per_quad` invocations share each of `quads` × 4 columns."""

    threads_per_quad: int
    quads: int
    partials_in_flight: int


def merge_shape(limits: Limits, partial_count: int, value_dim: int, dealt: int = 0) -> MergeShape:
    """With `dealt` splits, a row may have so many times `partial_count`, though many have no more than that."""
    partial_count *= max(dealt, 1)
    threads, quads = min(128, limits.threads), ceil_div(value_dim, 4)
    if partial_count <= 8:
        return MergeShape(1, min(next_power_of_two(quads), 32, threads), 4)
    if dealt and partial_count <= 128:
        return MergeShape(4, min(next_power_of_two(quads), threads // 4), 8)
    return MergeShape(threads // 8, 8, 5)
