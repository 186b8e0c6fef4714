"""Tiles for decode_wide.comp, whose subgroups divide a head's channels among them."""

import itertools
from collections.abc import Iterator

from vkattn.core.matrices import matrix_subgroup_size, required_subgroup_size
from vkattn.dtypes import FLOAT16, FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ops.attention.plan.coopmat import MOST_DECODE_DIM
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads
from vkattn.runtime.capabilities import Capabilities, MatrixShape

_OTHER_REGISTERS = 45  # that a lane needs beside its tiles
_MOST_TILINGS = 3  # that are offered, so that the other forms of `decode` are too


def suits(capabilities: Capabilities, shape: MatrixShape) -> bool:
    """Whether the matrices are square, and a subgroup has a lane for each of their rows and a chunk for each lane."""
    return shape.m == shape.n == shape.k <= 16 and shape.k <= matrix_subgroup_size(capabilities) <= shape.k**2 // 8


def tiling(
    capabilities: Capabilities, heads: Heads, shape: MatrixShape, subgroups: int, row_tiles: int, key_tiles: int
) -> AttentionTiling:
    subgroup = matrix_subgroup_size(capabilities)
    matrices = ceil_div(heads.head_dim, subgroups * shape.k) + ceil_div(heads.value_dim, subgroups * shape.n)
    return AttentionTiling(
        shader="decode.wide.fp16" if heads.q_dtype == FLOAT16 else "decode.wide.bf16",
        threads=subgroups * subgroup,
        rows=row_tiles * shape.m,
        keys=key_tiles * shape.k,
        columns=round_up(heads.value_dim, subgroups * shape.n),
        own_constants={"M": shape.m, "N": shape.n, "K": shape.k, "SUBGROUP": subgroup},
        # A driver may emulate a load or a product with a loop over the subgroup.
        loops_per_tile=8 * subgroup + 2 * matrices,
        resident=max(1, 8 // subgroups),
        subgroup_size=required_subgroup_size(capabilities),
        uses_matrix_units=True,
        finds_values_in_keys=True,
        deals_splits=True,
        takes_score_mod=False,
    )


def tilings(capabilities: Capabilities, heads: Heads, shape: MatrixShape) -> Iterator[AttentionTiling]:
    """Best first; none for narrow heads, or where the shape of the matrices rules this kernel out."""
    subgroup, size = matrix_subgroup_size(capabilities), shape.k
    if max(heads.head_dim, heads.value_dim) <= MOST_DECODE_DIM or not suits(capabilities, shape):
        return
    if capabilities.type == "software":
        yield tiling(capabilities, heads, shape, 8, 1, 1)
        return

    def registers(subgroups: int, row_tiles: int, key_tiles: int) -> float:
        depth, columns = (ceil_div(dim, subgroups * size) for dim in (heads.head_dim, heads.value_dim))
        fetched = key_tiles * (depth + columns) / (1 if heads.kv_dtype == FLOAT32 else 2)
        return (row_tiles * (depth / 2 + columns + key_tiles) + fetched) * size * size / subgroup

    # (subgroups, row tiles, key tiles). Fewer subgroups have fewer partial scores to add up.
    choices = [(2, 1, 2), (2, 1, 1), (4, 1, 2), (4, 1, 1), (8, 1, 2), (8, 1, 1)]
    if heads.rows > size:
        choices = [(4, 2, 2), (8, 2, 2), (8, 2, 1), *choices]
    most = capabilities.registers - _OTHER_REGISTERS
    offered = (tiling(capabilities, heads, shape, *choice) for choice in choices if registers(*choice) <= most)
    yield from itertools.islice((each for each in offered if each.fits(capabilities, heads)), _MOST_TILINGS)
