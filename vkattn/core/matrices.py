"""Which cooperative matrices to use, and how a driver spreads their elements over a subgroup."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkattn.runtime.capabilities import Capabilities, MatrixShape

_NEEDED = frozenset({"cooperative_matrix", "subgroup_basic", "subgroup_vote", "subgroup_shuffle"})
_NEEDED_FOR = {"float16": {"fp16_arithmetic"}, "bfloat16": {"bf16_matrix", "int16_arithmetic"}}


@dataclass(frozen=True)
class BitOrder:
    """An order in which each bit of the lane and of the element index is one bit of row × columns + column."""

    lane_bits: tuple[int, ...]  # bit i of the lane is this bit of the place
    element_bits: tuple[int, ...]


@dataclass(frozen=True)
class MatrixOrder:
    """None stands for an order that `BitOrder` cannot describe, such as one that holds elements twice."""

    a: BitOrder | None
    b: BitOrder | None
    sums: BitOrder | None


def bit_order(places: Sequence[Sequence[int]], size: int) -> BitOrder | None:
    """The order behind `places[lane][element]`, for a matrix of `size` elements."""
    if sorted(place for lane in places for place in lane) != list(range(size)) or size & (size - 1):
        return None
    lanes, elements = len(places), len(places[0])
    if lanes * elements != size:
        return None
    order = BitOrder(
        tuple(places[1 << bit][0].bit_length() - 1 for bit in range(lanes.bit_length() - 1)),
        tuple(places[0][1 << bit].bit_length() - 1 for bit in range(elements.bit_length() - 1)),
    )
    if -1 in order.lane_bits + order.element_bits:
        return None
    expected = [
        [_spread(lane, order.lane_bits) | _spread(element, order.element_bits) for element in range(elements)]
        for lane in range(lanes)
    ]
    return order if expected == [list(lane) for lane in places] else None


def _spread(value: int, bits: Sequence[int]) -> int:
    return sum((value >> source & 1) << target for source, target in enumerate(bits))


def matrix_subgroup_size(capabilities: Capabilities) -> int:
    """The subgroup size of matrix kernels: the narrowest, which is the matrix units' own on AMD and Intel."""
    if "subgroup_size_control" in capabilities.features:
        return capabilities.subgroup_size_range[0]
    return capabilities.subgroup_size


def required_subgroup_size(capabilities: Capabilities) -> int | None:
    """What to pass to `specialize` for a matrix kernel."""
    return matrix_subgroup_size(capabilities) if "subgroup_size_control" in capabilities.features else None


def matrix_shape(capabilities: Capabilities, dtype: str) -> MatrixShape | None:
    """The best shape for operands of `dtype`, if the device has one that the kernels can tile."""
    if dtype not in _NEEDED_FOR or not (_NEEDED | _NEEDED_FOR[dtype]) <= capabilities.features:
        return None
    smallest, largest = capabilities.subgroup_size_range
    if smallest != largest and "subgroup_size_control" not in capabilities.features:
        return None
    usable = [
        shape
        for shape in capabilities.matrix_shapes
        if shape.dtype == dtype
        and all(size in (8, 16, 32, 64) for size in (shape.m, shape.n, shape.k))
        and shape.k % shape.n == 0
        and 2 <= shape.m * shape.n / matrix_subgroup_size(capabilities) <= 64  # a lane's share of the sums
    ]
    # With n = k one product's sums are the next one's operand.
    return min(usable, key=lambda s: (s.n != s.k, abs(s.k - 16), abs(s.m - 16), abs(s.n - 16)), default=None)
