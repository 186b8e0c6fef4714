"""Tiles for the kernels on the matrix units: `coopmat`, and one form of `decode`."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from vkattn.core.matrices import FragmentLayout, FragmentLayouts, matrix_subgroup_size, required_subgroup_size
from vkattn.dtypes import FLOAT16
from vkattn.integers import ceil_div, even_share, round_up
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads
from vkattn.runtime.capabilities import Capabilities, MatrixShape

# A lane's share of its 255 registers for tiles. Two row tiles halve the reads of shared memory, but lose by far once
# they spill, so they get less.
_REGISTERS = {1: 240, 2: 190}
_REGISTERS_IF_CROWDED = 140  # of the 192 that are left with 8 waves on a SIMD
_FEW_KEYS, _SHORT_PROMPT, _PADDING_MATTERS = 128, 512, 768
MOST_DECODE_DIM = 128  # beyond it, a step's K and V no longer fit in registers


def works_in_registers(shape: MatrixShape, layouts: FragmentLayouts) -> bool:
    """Whether accumulators and A operands have one fragment layout, so that scores become P in place."""
    if shape.n != shape.k or layouts.acc is None or layouts.acc != layouts.a:
        return False
    row_bits = _row_bits(shape, layouts.acc)
    return not row_bits or row_bits[-1] - row_bits[0] == len(row_bits) - 1


def _row_bits(shape: MatrixShape, layout: FragmentLayout) -> list[int]:
    """The bits of an element's index that choose its row."""
    return [index for index, bit in enumerate(layout.element_bits) if 2**bit >= shape.n]


def _shared_memory_layout(shape: MatrixShape, subgroup: int) -> FragmentLayout:
    """The layout that matrices get through shared memory: a lane has adjacent columns of as few rows as can be."""
    bits = tuple(range((shape.m * shape.n).bit_length() - 1))
    element_bits = len(bits) - (subgroup.bit_length() - 1)
    return FragmentLayout(bits[element_bits:], bits[:element_bits])


def _nibbles(bits: Sequence[int]) -> int:
    return sum(bit << 4 * index for index, bit in enumerate(bits))


def _lane_layout(shape: MatrixShape, layouts: FragmentLayouts, subgroup: int) -> FragmentLayout:
    """The layout in which lanes work on scores."""
    return layouts.acc if layouts.acc and works_in_registers(shape, layouts) else _shared_memory_layout(shape, subgroup)


def _key_order(shape: MatrixShape, layout: FragmentLayout, keys: int) -> int:
    """The order that gives each lane runs of 8 keys (see matrix_bias.glsl); 0 if the tile has none."""
    of_lanes = [bit for bit in range(7) if 2**bit < shape.n and bit in layout.lane_bits]
    others = [bit for bit in range(7) if bit not in of_lanes]
    if keys & (keys - 1) or keys < 8 << len(of_lanes):
        return 0
    sources = others[:3] + of_lanes + others[3:]
    return _nibbles([sources.index(bit) for bit in range(7)])


def _fragment_constants(shape: MatrixShape, layouts: FragmentLayouts, subgroup: int) -> dict[str, int]:
    """Those of shaders/ops/attention/matrix_fragments.glsl."""
    layout = _lane_layout(shape, layouts, subgroup)
    return {
        "M": shape.m,
        "N": shape.n,
        "K": shape.k,
        "SUBGROUP": subgroup,
        "IN_REGISTERS": works_in_registers(shape, layouts),
        "LANE_BITS": _nibbles(layout.lane_bits),
        "ELEMENT_BITS": _nibbles(layout.element_bits),
        "LANE_ROWS": 2 ** len(_row_bits(shape, layout)),
        "ROW_SHIFT": min(_row_bits(shape, layout), default=0),
    }


def _precision(heads: Heads) -> str:
    return "fp16" if heads.q_dtype == FLOAT16 else "bf16"


def tiling(
    capabilities: Capabilities,
    heads: Heads,
    shape: MatrixShape,
    layouts: FragmentLayouts,
    subgroups: int,
    row_tiles: int,
    keys: int,
    columns: int,
    transposed: bool = False,
) -> AttentionTiling:
    """`layouts` are as the shader sees them."""
    subgroup = matrix_subgroup_size(capabilities)
    threads, rows = subgroups * subgroup, subgroups * row_tiles * shape.m
    depth_tiles = ceil_div(heads.head_dim, shape.k)
    # Q and the result are staged in this much shared memory: it leaves room for padding, the relayout and
    # a second workgroup.
    quarters = 3 if works_in_registers(shape, layouts) else 1
    spare = min(capabilities.limits.shared_bytes * quarters // 4, 160 * threads)

    def passes(loaders: int) -> int:
        row_passes = ceil_div(keys * loaders, threads)
        return row_passes * (ceil_div(depth_tiles * shape.k // 8, loaders) + ceil_div(columns // 8, loaders))

    loaders = [count for count in (16, 8, 4, 2) if count <= threads]
    in_pairs = [count for count in loaders if keys * count % (2 * threads) == 0]  # each takes an even number of keys
    by_column = capabilities.vendor.reads_operands_along_k and bool(in_pairs)
    rolled = capabilities.type == "software" and heads.head_dim > 16 and heads.q_dtype == FLOAT16
    return AttentionTiling(
        shader=f"coopmat.{_precision(heads)}" + (".transposed" if transposed else ".rolled" * rolled),
        threads=threads,
        rows=rows,
        keys=keys,
        columns=columns,
        own_constants={
            **_fragment_constants(shape, layouts, subgroup),
            "LOADERS_PER_ROW": min(in_pairs if by_column else loaders, key=passes),
            "VALUES_BY_COLUMN": by_column,
            "STAGED_Q_TILES": even_share(depth_tiles, spare // (rows * shape.k * 2)),
            "STAGED_ACC_TILES": even_share(columns // shape.n, spare // (subgroups * shape.m * shape.n * 4)),
            "KEY_ORDER": _key_order(shape, _lane_layout(shape, layouts, subgroup), keys),
            # The fast path doubles the time to compile.
            "HAS_FAST_PATH": capabilities.type != "software" or heads.head_dim <= 32,
        },
        # A driver may emulate a load or a product with a loop over the subgroup.
        loops_per_tile=8 * subgroup + 6 * depth_tiles * rolled,
        resident=max(1, 256 // threads),
        subgroup_size=required_subgroup_size(capabilities),
        uses_matrix_units=True,
        relayouts_fragments=not works_in_registers(shape, layouts),
        stores_chunks=True,
        takes_score_mod=not transposed,
    )


def fitted_to_call(capabilities: Capabilities, heads: Heads, rows: int, keys: int, has_bias: bool) -> Heads:
    """Smaller tiles for a call on few keys, with `rows` in all of its heads.

    Such a call is mostly each workgroup's first loads and last stores, which only more workgroups at once can hide.
    """
    if heads.rows <= 32 or capabilities.type == "software":
        return heads
    if keys <= _SHORT_PROMPT and rows <= 128 * capabilities.compute_units:
        return heads._replace(rows=64, tile_keys=32)
    if keys <= _FEW_KEYS:
        return heads._replace(tile_keys=32)
    pads_less = keys <= _PADDING_MATTERS and round_up(keys, 48) < round_up(keys, 64)
    return heads._replace(tile_keys=48) if pads_less and not has_bias else heads  # 48 keys have no KEY_ORDER


def tilings(
    capabilities: Capabilities, heads: Heads, shape: MatrixShape, layouts: FragmentLayouts
) -> Iterator[AttentionTiling]:
    """Best first. They may not all fit the device."""
    if shape.m == shape.n == shape.k and heads.q_dtype == FLOAT16 and not works_in_registers(shape, layouts):
        transposed = layouts.transposed(shape.n)
        if works_in_registers(shape, transposed):  # accumulators have the layout of B operands
            yield from itertools.islice(_tilings(capabilities, heads, shape, transposed, True), 4)
    yield from _tilings(capabilities, heads, shape, layouts, False)


def _tilings(
    capabilities: Capabilities, heads: Heads, shape: MatrixShape, layouts: FragmentLayouts, transposed: bool
) -> Iterator[AttentionTiling]:
    subgroup = matrix_subgroup_size(capabilities)
    depth = round_up(heads.head_dim, shape.k)
    in_registers = works_in_registers(shape, layouts)
    along_k = capabilities.vendor.reads_operands_along_k

    def slice_of(most: int) -> int:
        return round_up(even_share(heads.value_dim, most), shape.n)

    tiled = functools.partial(tiling, capabilities, heads, shape, layouts, transposed=transposed)
    if capabilities.type == "software":
        # Compile time grows with the unrolled code. And lavapipe takes a subgroup's barrier for the workgroup's.
        keys = shape.k * (2 if depth <= 16 else 1)
        yield tiled(2 if in_registers else 1, 1, keys, slice_of(32))
        return

    def registers(subgroups: int, row_tiles: int, keys: int, columns: int) -> float:
        per_row = depth / (1 if along_k and layouts.a is None else 2) + columns + keys  # RDNA3 holds operands twice
        return (per_row * row_tiles * shape.m + keys * max(depth, columns) / 2 / subgroups) / subgroup

    # (subgroups, row tiles)
    blocks = [(8, 1), (4, 1), (2, 1), (1, 1)]
    if heads.rows <= 32:
        blocks = [(2, 1), (4, 1), (1, 1)]
    elif heads.tile_keys == 32:
        blocks = blocks[1:]
    sizes = [keys for keys in ((64, 32, 16) if along_k else (64, 48, 32, 16)) if keys % shape.k == 0]
    short = [keys for keys in sizes if keys <= heads.tile_keys] or sizes
    choices = [(*block, keys) for block in blocks for keys in (short if heads.tile_keys == 32 else sizes)]
    if heads.rows > 64 and in_registers:
        choices = [(4, 2, keys) for keys in dict.fromkeys((heads.tile_keys, 32)) if keys in sizes] + choices
    slices = list(dict.fromkeys(slice_of(most) for most in (256, 128, 64)))
    # Shared memory bounds the workgroups of a compute unit, so more subgroups each are the way to more waves.
    largest = (capabilities.vendor.most_matrix_subgroups, 1, 64, slices[0])
    is_large = heads.rows > 64 and heads.tile_keys > 32
    if largest[0] > 8 and is_large and in_registers and registers(*largest) <= _REGISTERS_IF_CROWDED:
        yield tiled(*largest)
    for columns in slices:
        for choice in choices:
            if registers(*choice, columns) <= _REGISTERS[choice[1]]:
                yield tiled(*choice, columns)
    for columns in slices[-2:]:  # the largest heads spill, whatever the tile
        for block in blocks:
            yield tiled(*block, max(shape.k, 16), columns)


def decode_tiling(
    capabilities: Capabilities,
    heads: Heads,
    shape: MatrixShape,
    layouts: FragmentLayouts,
    subgroups: int,
    key_tiles: int,
) -> AttentionTiling:
    assert layouts.b is not None and layouts.acc is not None
    subgroup = matrix_subgroup_size(capabilities)
    lane_rows, lane_columns = divmod(sum(2**bit for bit in layouts.b.lane_bits), shape.n)
    # If the second half of each fragment is the lower half of the rows, and no row is there, leave it out.
    rows, element_bits = shape.m, list(layouts.acc.element_bits)
    while rows // 2 >= heads.rows and len(element_bits) > 1 and 2 ** element_bits.pop() == rows // 2 * shape.n:
        rows //= 2
    return AttentionTiling(
        shader=f"decode.{_precision(heads)}",
        threads=subgroups * subgroup,
        rows=rows,
        keys=subgroups * key_tiles * shape.k,
        columns=round_up(heads.value_dim, max(shape.n, 8 * 2 ** lane_columns.bit_count())),
        own_constants={
            **_fragment_constants(shape, layouts, subgroup),
            "B_LANE_BITS": _nibbles(layouts.b.lane_bits),
            "B_ELEMENT_BITS": _nibbles(layouts.b.element_bits),
            "B_ROW_MASK": lane_rows,
            "B_COLUMN_MASK": lane_columns,
        },
        loops_per_tile=8 * subgroup,
        resident=max(1, 8 // subgroups),
        subgroup_size=required_subgroup_size(capabilities),
        uses_matrix_units=True,
        merges_splits=True,
        deals_splits=True,
    )


def decode_tilings(
    capabilities: Capabilities, heads: Heads, shape: MatrixShape, layouts: FragmentLayouts
) -> Iterator[AttentionTiling]:
    """Best first; none where the fragment layouts or the head size rule this form out."""
    if not works_in_registers(shape, layouts) or layouts.b is None or shape.n > 16:
        return
    lane_rows = sum(2**bit for bit in layouts.b.lane_bits) // shape.n
    if max(heads.head_dim, heads.value_dim) > MOST_DECODE_DIM or shape.k > 8 * 2 ** lane_rows.bit_count():
        return
    if capabilities.type == "software":
        yield decode_tiling(capabilities, heads, shape, layouts, 2, 1)
        return
    for subgroups, key_tiles in ((4, 1), (2, 1), (8, 1), (4, 2)):
        yield decode_tiling(capabilities, heads, shape, layouts, subgroups, key_tiles)
