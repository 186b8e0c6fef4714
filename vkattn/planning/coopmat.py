"""Tiles for the `coopmat` kernel."""

from collections.abc import Iterator, Sequence

from vkattn.dtypes import FLOAT16
from vkattn.integers import ceil_div, round_up
from vkattn.planning.matrices import BitOrder, MatrixOrder, matrix_subgroup_size, required_subgroup_size
from vkattn.planning.tiling import Heads, Tiling
from vkattn.runtime.capabilities import Capabilities, MatrixShape

_REGISTERS = 216  # a lane's share for tiles: 255, less addresses and operands in flight


def works_in_registers(shape: MatrixShape, order: MatrixOrder) -> bool:
    """Whether a lane's sums are the same elements as its operands, so that scores become weights in place."""
    return shape.n == shape.k and order.sums is not None and order.sums == order.a


def _own_order(shape: MatrixShape, subgroup: int) -> BitOrder:
    """For the way through shared memory: a lane has neighbouring columns of as few rows as can be."""
    bits = tuple(range((shape.m * shape.n).bit_length() - 1))
    element_bits = len(bits) - (subgroup.bit_length() - 1)
    return BitOrder(bits[element_bits:], bits[:element_bits])


def _nibbles(bits: Sequence[int]) -> int:
    return sum(bit << 4 * index for index, bit in enumerate(bits))


def tiling(
    capabilities: Capabilities,
    heads: Heads,
    shape: MatrixShape,
    order: MatrixOrder,
    subgroups: int,
    row_tiles: int,
    keys: int,
    columns: int,
    parked: int = 0,
) -> Tiling:
    subgroup = matrix_subgroup_size(capabilities)
    in_registers = works_in_registers(shape, order)
    lanes = order.sums if in_registers and order.sums else _own_order(shape, subgroup)
    threads = subgroups * subgroup
    vectors = round_up(heads.head_dim, shape.k) // 8
    # Wide reads, but few idle loaders.
    loaders = min(
        (count for count in (16, 8, 4, 2) if count <= threads),
        key=lambda count: ceil_div(keys * count, threads) * (ceil_div(vectors, count) + ceil_div(columns // 8, count)),
    )
    return Tiling(
        shader="coopmat.fp16" if heads.q_dtype == FLOAT16 else "coopmat.bf16",
        threads=threads,
        rows=subgroups * row_tiles * shape.m,
        keys=keys,
        columns=columns,
        own_constants={
            "M": shape.m,
            "N": shape.n,
            "K": shape.k,
            "SUBGROUP": subgroup,
            "IN_REGISTERS": in_registers,
            "LANE_BITS": _nibbles(lanes.lane_bits),
            "ELEMENT_BITS": _nibbles(lanes.element_bits),
            "LANE_ROWS": 2 ** sum(2**bit >= shape.n for bit in lanes.element_bits),
            "LOADERS_PER_ROW": loaders,
            "PARKED_TILES": parked,
        },
        # A driver may emulate each load or product with a loop over the subgroup.
        loops_per_tile=8 * subgroup,
        resident=max(1, 256 // threads),
        subgroup_size=required_subgroup_size(capabilities),
    )


def tilings(capabilities: Capabilities, heads: Heads, shape: MatrixShape, order: MatrixOrder) -> Iterator[Tiling]:
    """Best first. They may not all fit the device."""
    subgroup = matrix_subgroup_size(capabilities)
    depth = round_up(heads.head_dim, shape.k)
    unit = max(shape.n, shape.k)

    def slice_of(most: int) -> int:
        return round_up(ceil_div(heads.value_dim, ceil_div(heads.value_dim, most)), shape.n)

    if capabilities.type == "software":  # compile time grows with the unrolled code
        for subgroups in (2, 1):
            for keys in (2 * unit, unit):
                if keys == unit or depth <= 32:
                    yield tiling(capabilities, heads, shape, order, subgroups, 1, keys, slice_of(64))
        return

    def registers(threads: int, row_tiles: int, keys: int, columns: int, parked: int) -> float:
        per_row = (depth - parked * shape.k) / 2 + columns + keys
        return per_row * row_tiles * shape.m / subgroup + keys * max(depth, columns) / 2 / threads

    few = heads.rows <= 32
    layouts = ((2, 1), (4, 1), (1, 1)) if few else ((4, 2), (8, 1), (4, 1), (2, 1), (1, 1))
    for budget in (_REGISTERS, float("inf")):  # the largest heads spill, whatever the tile
        for columns in dict.fromkeys(slice_of(most) for most in (256, 128, 64)):
            for subgroups, row_tiles in layouts:
                for keys in (64, 32, 16) if budget == _REGISTERS else (16,):
                    keys = round_up(keys, unit)
                    for parked in range(depth // shape.k + 1 if budget == _REGISTERS else 1):
                        if registers(subgroups * subgroup, row_tiles, keys, columns, parked) <= budget:
                            yield tiling(capabilities, heads, shape, order, subgroups, row_tiles, keys, columns, parked)
                            break
