"""Which cooperative matrices to use, and their fragment layouts: which lane of a subgroup holds which element."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkattn.runtime.capabilities import Capabilities, MatrixShape

_NEEDED = frozenset({"cooperative_matrix", "subgroup_basic", "subgroup_vote", "subgroup_shuffle"})
_NEEDED_FOR = {"float16": {"fp16_arithmetic"}, "bfloat16": {"bf16_matrix", "int16_arithmetic"}}


@dataclass(frozen=True)
class FragmentLayout:
    """Where the elements of each lane's fragment lie in a matrix, as a permutation of bits.

    An element's flat index is row × columns + column. Each of its bits is one bit of the lane's index, or of the
    element's index in the fragment.
    """

    lane_bits: tuple[int, ...]  # bit i of the lane's index is this bit of the flat index
    element_bits: tuple[int, ...]  # likewise for the index in the fragment


@dataclass(frozen=True)
class FragmentLayouts:
    """Of the A and B operands and the accumulator. None is unknown: no permutation of bits, or elements held twice."""

    a: FragmentLayout | None
    b: FragmentLayout | None
    acc: FragmentLayout | None

    def transposed(self, size: int) -> "FragmentLayouts":
        """As a shader that defines TRANSPOSED sees them (include/matrix.glsl), where all are `size` × `size`."""
        half = size.bit_length() - 1

        def swapped(bits: Sequence[int]) -> tuple[int, ...]:
            return tuple((bit + half) % (2 * half) for bit in bits)

        layouts = (self.b, self.a, self.acc)
        return FragmentLayouts(
            *(each and FragmentLayout(swapped(each.lane_bits), swapped(each.element_bits)) for each in layouts)
        )


def fragment_layout(flat_indices: Sequence[Sequence[int]], size: int) -> FragmentLayout | None:
    """The layout that gives `flat_indices[lane][element]`, for a matrix of `size` elements, if there is one."""
    if sorted(index for lane in flat_indices for index in lane) != list(range(size)) or size & (size - 1):
        return None
    lanes, elements = len(flat_indices), len(flat_indices[0])
    if lanes * elements != size:
        return None
    layout = FragmentLayout(
        tuple(flat_indices[1 << bit][0].bit_length() - 1 for bit in range(lanes.bit_length() - 1)),
        tuple(flat_indices[0][1 << bit].bit_length() - 1 for bit in range(elements.bit_length() - 1)),
    )
    if -1 in layout.lane_bits + layout.element_bits:
        return None
    expected = [
        [
            _permute_bits(lane, layout.lane_bits) | _permute_bits(element, layout.element_bits)
            for element in range(elements)
        ]
        for lane in range(lanes)
    ]
    return layout if expected == [list(lane) for lane in flat_indices] else None


def _permute_bits(value: int, bits: Sequence[int]) -> int:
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
        and 2 <= shape.m * shape.n / matrix_subgroup_size(capabilities) <= 64  # elements of an accumulator's fragment
    ]
    # With n = k an accumulator has the shape of an A operand, so attention's scores can become P in registers.
    return min(usable, key=lambda s: (s.n != s.k, abs(s.k - 16), abs(s.m - 16), abs(s.n - 16)), default=None)
