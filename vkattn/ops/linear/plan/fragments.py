"""Whether lanes can decode weights straight into a driver's matrices, and the constants that tell them how."""

from collections.abc import Mapping
from typing import NamedTuple

from vkattn.core.matrices import FragmentLayout, FragmentLayouts
from vkattn.runtime.capabilities import MatrixShape

_MOST_PLACES = 256  # an order is eight nibbles
_MOST_PER_LANE = 8  # rows, or columns, of one weight matrix


class FragmentConstants(NamedTuple):
    """The constants of shaders/ops/linear/lanes.glsl that have these names."""

    weight_order: int
    token_order: int
    sum_order: int
    lane_rows: int
    lane_depth: int


def fragment_constants(shape: MatrixShape, order: FragmentLayouts) -> FragmentConstants | None:
    """Rows, columns and tokens are renumbered, alike in all three matrices, so that a lane has consecutive ones."""
    weights, tokens, sums = order.a, order.b, order.acc
    if not (weights and tokens and sums) or max(shape.m * shape.k, shape.k * shape.n, shape.m * shape.n) > _MOST_PLACES:
        return None
    k_bits, n_bits = shape.k.bit_length() - 1, shape.n.bit_length() - 1
    weight_bits = weights.element_bits + weights.lane_bits
    column = {old: new for new, old in enumerate(bit for bit in weight_bits if bit < k_bits)}
    row = {old: new for new, old in enumerate(bit - k_bits for bit in weight_bits if bit >= k_bits)}
    lane_depth = 1 << sum(bit < k_bits for bit in weights.element_bits)
    lane_rows = (1 << len(weights.element_bits)) // lane_depth

    sums_stay_in_lane = _lane_rows(weights, k_bits) == _lane_rows(sums, n_bits)
    lanes_pick_whole_groups = set(_lane_rows(tokens, n_bits).values()) <= set(weights.lane_bits)
    if not (sums_stay_in_lane and lanes_pick_whole_groups) or max(lane_rows, lane_depth) > _MOST_PER_LANE:
        return None
    token = {old: new for new, old in enumerate(bit for bit in sums.element_bits + sums.lane_bits if bit < n_bits)}
    orders = _nibbles(weights, row, column), _nibbles(tokens, column, token), _nibbles(sums, row, token)
    return FragmentConstants(*orders, lane_rows, lane_depth)


def _lane_rows(order: FragmentLayout, column_bits: int) -> dict[int, int]:
    """The bits of the lane that are bits of the matrix's row, and which."""
    return {source: bit - column_bits for source, bit in enumerate(order.lane_bits) if bit >= column_bits}


def _nibbles(order: FragmentLayout, row: Mapping[int, int], column: Mapping[int, int]) -> int:
    places = (
        column[bit] if bit < len(column) else len(column) + row[bit - len(column)]
        for bit in order.element_bits + order.lane_bits
    )
    return sum(place << 4 * source for source, place in enumerate(places))
