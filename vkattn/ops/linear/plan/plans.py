"""Plans `linear`: which kernel runs, with which tiles, and in how many launches so that each fits the device."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vkattn.compiler.library import load_module
from vkattn.core.matrices import matrix_shape
from vkattn.errors import UnsupportedError
from vkattn.integers import ceil_div, next_power_of_two, round_up
from vkattn.ops.linear.formats import BLOCK_FORMATS, GROUP, MOST_DEPTH, QUAD, BlockFormat
from vkattn.ops.linear.plan.choices import choices
from vkattn.ops.linear.plan.tilings import (
    PORTABLE_FAMILIES,
    SUM_THREADS,
    Choice,
    Family,
    Hardware,
    LinearProblem,
    LinearTiling,
    tiling_for,
)
from vkattn.runtime.capabilities import Capabilities, Limits

__all__ = [
    "Family",
    "Hardware",
    "LinearPlan",
    "LinearProblem",
    "band_rows",
    "families_for",
    "piece_rows",
    "plans",
    "tuning_key",
]

_SCRATCH_BYTES = 1 << 27  # the most for x in fp16, and for split-K's partial results, at one time
_PIECE_ROWS = 256  # a weight too large for one buffer is cut into pieces of a multiple of this: whole tiles
_SMALL_WEIGHTS = 1 << 24
_FEW_ROWS_PER_UNIT = 10  # with fewer, the tall tiles of COOPMAT_MATVEC leave most of a device idle
_MATVEC = (Family.COOPMAT_MATVEC, Family.MATVEC_SUBGROUPS, Family.MATVEC)
_COOPMAT = (Family.COOPMAT_DIRECT, Family.COOPMAT_SHARED)


class LinearPlan(NamedTuple):
    choice: Choice
    tiling: LinearTiling
    split_groups: int  # split-K: the groups of columns that one workgroup takes
    rows: int  # the most in one launch
    tokens: int  # the most in one launch

    @property
    def family(self) -> Family:
        return Family(self.choice["family"])


def band_rows(capabilities: Capabilities, format: BlockFormat) -> int:
    """The rows that lie interleaved: those of one subgroup on the matrix units, so that its loads are contiguous."""
    return 8 * QUAD if format.bits <= 8 and matrix_shape(capabilities, "float16") else QUAD


def piece_rows(limits: Limits, format: BlockFormat, depth: int) -> int:
    """The most rows of a weight that one buffer holds."""
    most_bytes = min(limits.binding_reach, limits.allocation_bytes)
    needed = max(format.record_bytes(depth), round_up(depth, GROUP) * 4)
    if depth > MOST_DEPTH:
        raise UnsupportedError(f"shape has rows of {depth:,} weights; the most is {MOST_DEPTH:,}")
    if needed > most_bytes:
        raise UnsupportedError(
            f"shape has rows of {depth:,} weights, which need {needed:,} bytes at once; the device binds {most_bytes:,}"
        )
    return _round_down(most_bytes // format.record_bytes(depth) * QUAD, _PIECE_ROWS)


def tuning_key(problem: LinearProblem) -> str:
    """Token counts up to one power of two share a key, and have the same candidates."""
    format, rows, depth, tokens, dtype = _representative(problem)
    return f"linear {format} {rows}x{depth} tokens<={tokens} {dtype.name}"


def families_for(hardware: Hardware, problem: LinearProblem, kernel: str) -> list[Family]:
    """Those that `kernel` may use on this hardware, the expected best first."""
    if kernel == "auto":
        few = problem.tokens <= _most_matvec_tokens(hardware, problem)
        wanted = [*_MATVEC, *_COOPMAT] if few else [*_COOPMAT, Family.TILED]
        if not hardware.capabilities.matrices_pay:  # last, where tuning can still find them
            wanted.sort(key=lambda family: family in _COOPMAT)
    else:
        wanted = list({"matvec": _MATVEC, "coopmat": _COOPMAT}.get(kernel, (Family.TILED,)))
    if problem.rows < hardware.capabilities.compute_units * _FEW_ROWS_PER_UNIT:
        wanted.sort(key=lambda family: family == Family.COOPMAT_MATVEC)
    return [family for family in wanted if _suits(hardware, problem, family)]


def _most_matvec_tokens(hardware: Hardware, problem: LinearProblem) -> int:
    """The matrix units win sooner on large weights, where their two extra dispatches do not count."""
    if hardware.shape is None or hardware.is_software or not hardware.capabilities.matrices_pay:
        return 8
    return 2 if problem.rows * problem.depth > _SMALL_WEIGHTS else 4


def _suits(hardware: Hardware, problem: LinearProblem, family: Family) -> bool:
    capabilities, shape, layout = hardware
    can_reduce = {"subgroup_basic", "subgroup_arithmetic"} <= capabilities.features
    if family in PORTABLE_FAMILIES:
        return True
    if family == Family.MATVEC_SUBGROUPS:
        return can_reduce
    if family == Family.COOPMAT_SHARED:
        return shape is not None
    # The other two have only large tiles, which a software driver also takes many seconds to compile.
    if layout is None or hardware.is_software or not hardware.has_many_registers:
        return False
    if family == Family.COOPMAT_DIRECT:
        return True
    return can_reduce and problem.bits <= 8 and layout.lane_rows >= 2


def plans(hardware: Hardware, problem: LinearProblem, families: Sequence[Family]) -> Iterator[LinearPlan]:
    """Every distinct plan that fits the device, the expected best first."""
    seen = []
    for family in families:
        for choice in choices(hardware, _representative(problem), family):
            if choice not in seen:
                seen.append(choice)
                plan = _plan(hardware, problem, choice)
                if plan:
                    yield plan


def _representative(problem: LinearProblem) -> LinearProblem:
    return problem._replace(tokens=next_power_of_two(problem.tokens))


def _fits(capabilities: Capabilities, tiling: LinearTiling) -> bool:
    limits = capabilities.limits
    module = load_module(tiling.shader)
    return (
        math.prod(module.workgroup_size(tiling.constants)) <= limits.threads
        and module.shared_bytes(tiling.constants) <= limits.shared_bytes
        and len(module.bindings) <= limits.storage_buffers
        and tiling.loops(1) <= limits.loop_iterations
    )


def _plan(hardware: Hardware, problem: LinearProblem, choice: Choice) -> LinearPlan | None:
    tiling, limits = tiling_for(hardware, problem, choice), hardware.capabilities.limits
    if not _fits(hardware.capabilities, tiling):
        return None
    most_x, most_y, most_z = limits.workgroup_count
    steps = ceil_div(problem.groups, tiling.step_groups)
    most_steps = (limits.loop_iterations - tiling.other_loops) // tiling.step_loops
    split_steps = min(ceil_div(steps, min(choice["splits"], most_z)), most_steps)
    splits = ceil_div(steps, split_steps)

    depth, itemsize = problem.groups * GROUP, problem.dtype.itemsize
    reach = limits.binding_reach
    scratch = min(reach, limits.allocation_bytes, _SCRATCH_BYTES)
    band = band_rows(hardware.capabilities, BLOCK_FORMATS[problem.format])
    results = max(limits.submission_work // (2 * depth), band)  # the most from one launch
    if splits > 1:
        results = min(results, scratch // (4 * splits))
    rows = min(most_x * min(tiling.rows, QUAD * SUM_THREADS), reach // 4, results)
    if splits > most_z or rows < band:
        return None

    rows = min(rows, round_up(problem.rows, band), max(results // min(problem.tokens, tiling.tokens), band))
    if rows < problem.rows:
        rows = _round_down(rows // band * band, math.lcm(tiling.rows, band))
    tokens = min(most_y, results // rows, reach // (max(depth, problem.rows) * itemsize), scratch // (2 * depth))
    if tokens < problem.tokens:
        tokens = _round_down(max(tokens, 1), tiling.tokens)
    return LinearPlan(choice, tiling, split_steps * tiling.step_groups, rows, tokens)


def _round_down(value: int, unit: int) -> int:
    """To a multiple of `unit`, unless that is 0."""
    return value // unit * unit or value
