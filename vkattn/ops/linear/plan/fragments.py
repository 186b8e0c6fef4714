"""Whether lanes can decode weights straight into A operands, and the constants that tell them how."""

from collections.abc import Mapping
from typing import NamedTuple

from vkattn.core.matrices import FragmentLayout, FragmentLayouts
from vkattn.runtime.capabilities import MatrixShape

_MOST_ELEMENTS = 256  # of a matrix: a layout is eight nibbles, one for each bit of the flat index
_MOST_PER_LANE = 8  # rows, or columns, of an A fragment


class FragmentConstants(NamedTuple):
    """The constants of shaders/ops/linear/fragments.glsl that have these names."""

    a_layout: int
    b_layout: int
    acc_layout: int
    lane_rows: int
    lane_depth: int


def fragment_constants(shape: MatrixShape, layouts: FragmentLayouts) -> FragmentConstants | None:
    """The driver's layouts, renumbered so that a lane's rows, columns and tokens are consecutive; None if unusable.

    A product is unchanged if an axis is permuted alike in both matrices that have it. `row`, `column` and `token` are
    those permutations, as maps from the old to the new position of each bit of an index.
    """
    a, b, acc = layouts.a, layouts.b, layouts.acc
    if not (a and b and acc) or max(shape.m * shape.k, shape.k * shape.n, shape.m * shape.n) > _MOST_ELEMENTS:
        return None
    k_bits, n_bits = shape.k.bit_length() - 1, shape.n.bit_length() - 1
    a_bits = a.element_bits + a.lane_bits
    column = {old: new for new, old in enumerate(bit for bit in a_bits if bit < k_bits)}
    row = {old: new for new, old in enumerate(bit - k_bits for bit in a_bits if bit >= k_bits)}
    lane_depth = 1 << sum(bit < k_bits for bit in a.element_bits)
    lane_rows = (1 << len(a.element_bits)) // lane_depth

    acc_has_the_rows_of_a = _lane_row_bits(a, k_bits) == _lane_row_bits(acc, n_bits)
    b_lanes_pick_whole_groups = set(_lane_row_bits(b, n_bits).values()) <= set(a.lane_bits)
    if not (acc_has_the_rows_of_a and b_lanes_pick_whole_groups) or max(lane_rows, lane_depth) > _MOST_PER_LANE:
        return None
    token = {old: new for new, old in enumerate(bit for bit in acc.element_bits + acc.lane_bits if bit < n_bits)}
    renumbered = _nibbles(a, row, column), _nibbles(b, column, token), _nibbles(acc, row, token)
    return FragmentConstants(*renumbered, lane_rows, lane_depth)


def _lane_row_bits(layout: FragmentLayout, column_bits: int) -> dict[int, int]:
    """Maps each bit of the lane's index that selects a row to that bit of the row."""
    return {source: bit - column_bits for source, bit in enumerate(layout.lane_bits) if bit >= column_bits}


def _nibbles(layout: FragmentLayout, row: Mapping[int, int], column: Mapping[int, int]) -> int:
    """`layout`, with its rows and columns renumbered, as the shader takes it."""
    flat_bits = (
        column[bit] if bit < len(column) else len(column) + row[bit - len(column)]
        for bit in layout.element_bits + layout.lane_bits
    )
    return sum(bit << 4 * source for source, bit in enumerate(flat_bits))
