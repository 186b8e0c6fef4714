"""Turns a choice of kernel and tile sizes for `linear` into that kernel's constants."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from vkattn.compiler.module import Scalar
from vkattn.core.matrices import matrix_subgroup_size, required_subgroup_size
from vkattn.dtypes import DType
from vkattn.integers import ceil_div
from vkattn.ops.linear.formats import BLOCK_FORMATS, GROUP, QUAD
from vkattn.ops.linear.plan.fragments import FragmentConstants
from vkattn.runtime.capabilities import Capabilities, MatrixShape

SUM_THREADS = 64  # of a workgroup of linear_sum.comp

# "family", "threads", "splits" and the family's own sizes. Plain integers, since tuned choices are stored as JSON.
Choice = Mapping[str, int]


class Family(IntEnum):
    MATVEC = 0
    MATVEC_SUBGROUPS = 1
    TILED = 2
    COOPMAT_SHARED = 3
    COOPMAT_DIRECT = 4
    COOPMAT_MATVEC = 5


PORTABLE_FAMILIES = frozenset({Family.MATVEC, Family.TILED})


class LinearProblem(NamedTuple):
    format: str
    rows: int
    depth: int
    tokens: int
    dtype: DType  # the widest of x and the result

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, GROUP)

    @property
    def bits(self) -> int:
        return BLOCK_FORMATS[self.format].code_bits


class Hardware(NamedTuple):
    capabilities: Capabilities
    shape: MatrixShape | None  # None without cooperative matrices
    layout: FragmentConstants | None  # None unless weights can be decoded straight into A operands

    @property
    def is_software(self) -> bool:
        return self.capabilities.type == "software"

    @property
    def has_many_registers(self) -> bool:
        """Whether it holds the matrix kernels' large tiles."""
        return self.capabilities.registers >= 255

    @property
    def lanes(self) -> int:
        return matrix_subgroup_size(self.capabilities)

    # The rest are for the families that need a shape, or a layout too.

    @property
    def matrix(self) -> MatrixShape:
        assert self.shape is not None
        return self.shape

    @property
    def known_layout(self) -> FragmentConstants:
        assert self.layout is not None
        return self.layout

    @property
    def step_groups(self) -> int:
        """The groups of columns that one MMA takes its K columns from."""
        return self.matrix.k // self.known_layout.lane_depth

    @property
    def quad_tiles(self) -> int:
        """How many A operands it takes to give each lane a whole quad of rows."""
        return ceil_div(QUAD, self.known_layout.lane_rows)


@dataclass(frozen=True, eq=False)
class LinearTiling:
    """One of the product kernels, and how it divides the work."""

    shader: str
    constants: Mapping[str, Scalar]
    rows: int  # of a workgroup
    tokens: int  # of a workgroup
    step_groups: int  # the groups of columns that one step of its main loop takes
    step_loops: int  # loop iterations in that step, which count against `Limits.loop_iterations`
    other_loops: int  # those outside the main loop
    half_tokens: bool = False  # it takes x in fp16 only
    subgroup_size: int | None = None
    has_prologue: bool = False  # it can apply a norm and a gate to x itself

    def loops(self, groups: int) -> int:
        return ceil_div(groups, self.step_groups) * self.step_loops + self.other_loops


def matvec_registers(tokens: int, prefetched_bits: int = 0) -> int:
    """About what an invocation of linear_matvec.comp holds, if it prefetches codes of so many bits."""
    return 40 + 36 * tokens + (12 + 5 * prefetched_bits if prefetched_bits else 0)


def tiling_for(hardware: Hardware, problem: LinearProblem, choice: Choice) -> LinearTiling:
    family = Family(choice["family"])
    constants: dict[str, Scalar] = {
        "THREADS": choice["threads"],
        "FORMAT": BLOCK_FORMATS[problem.format].id,
        # With 0 the shader reads the push constant, so that other depths share the pipeline.
        "groups": 0 if hardware.is_software else problem.groups,
        "NATIVE_HALVES": hardware.capabilities.has_native_halves and family not in PORTABLE_FAMILIES,
    }
    if family == Family.TILED:
        return _tiled(choice, constants)
    if family in (Family.MATVEC, Family.MATVEC_SUBGROUPS):
        fits = matvec_registers(choice["tokens"], problem.bits) <= hardware.capabilities.registers
        constants["PREFETCH"] = problem.bits <= 8 and fits and not hardware.is_software
        return _matvec(hardware.capabilities, choice, constants)
    if family == Family.COOPMAT_MATVEC:
        return _coopmat_matvec(hardware, choice, constants)
    return _coopmat(hardware, choice, constants)


def _matvec(capabilities: Capabilities, choice: Choice, constants: dict[str, Scalar]) -> LinearTiling:
    threads, tokens, quads = choice["threads"], choice["tokens"], choice["quads"]
    shader, partials = "linear_matvec", threads
    if choice["family"] == Family.MATVEC_SUBGROUPS:
        shader, partials = "linear_matvec.subgroups", ceil_div(threads, capabilities.subgroup_size_range[0])
    constants |= {"TOKENS": tokens, "QUADS": quads, "PARTIALS": partials}
    reduction_loops = ceil_div(quads * tokens, threads) * (partials + 8) + 1
    return LinearTiling(shader, constants, quads * QUAD, tokens, threads, quads + 2, reduction_loops, has_prologue=True)


def _tiled(choice: Choice, constants: dict[str, Scalar]) -> LinearTiling:
    rows, quads, tokens = choice["rows"], choice["thread_quads"], choice["thread_tokens"]
    constants |= {"ROWS": rows, "THREAD_QUADS": quads, "THREAD_TOKENS": tokens}
    token_threads = choice["threads"] * quads * QUAD // rows
    return LinearTiling("linear_tiled", constants, rows, token_threads * tokens, 1, 10, quads * tokens * (QUAD + 1) + 1)


def _coopmat(hardware: Hardware, choice: Choice, constants: dict[str, Scalar]) -> LinearTiling:
    shape, lanes = hardware.matrix, hardware.lanes
    row_tiles, token_tiles = choice["row_tiles"], choice["token_tiles"]
    constants |= _matrix_constants(hardware, row_tiles) | {"TOKEN_TILES": token_tiles}
    if choice["family"] == Family.COOPMAT_DIRECT:
        shader, step_groups = "linear_coopmat_direct", hardware.step_groups
        constants |= _fragment_constants(hardware) | {"OCTETS": choice["octets"]}
    else:
        shader, step_groups = "linear_coopmat_shared", choice["step_groups"]
        constants["STEP_GROUPS"] = step_groups
    return LinearTiling(
        shader,
        constants,
        rows=choice["threads"] // lanes * row_tiles * shape.m,
        tokens=token_tiles * shape.n,
        step_groups=step_groups,
        step_loops=1,
        other_loops=2 * row_tiles * token_tiles * (shape.m * shape.n // lanes + QUAD) + token_tiles * shape.n,
        half_tokens=True,
        subgroup_size=required_subgroup_size(hardware.capabilities),
    )


def _coopmat_matvec(hardware: Hardware, choice: Choice, constants: dict[str, Scalar]) -> LinearTiling:
    constants |= _matrix_constants(hardware, choice["row_tiles"]) | _fragment_constants(hardware)
    return LinearTiling(
        "linear_coopmat_matvec",
        constants | {"TOKENS": choice["tokens"]},
        rows=choice["row_tiles"] * hardware.matrix.m,
        tokens=choice["tokens"],
        step_groups=choice["threads"] // hardware.lanes * hardware.step_groups,
        step_loops=1,
        other_loops=2 * QUAD,
        has_prologue=True,
        subgroup_size=required_subgroup_size(hardware.capabilities),
    )


def _matrix_constants(hardware: Hardware, row_tiles: int) -> dict[str, Scalar]:
    shape = hardware.matrix
    return {"M": shape.m, "N": shape.n, "K": shape.k, "SUBGROUP": hardware.lanes, "ROW_TILES": row_tiles}


def _fragment_constants(hardware: Hardware) -> dict[str, Scalar]:
    return {name.upper(): value for name, value in hardware.known_layout._asdict().items()}
