"""No plan of `linear` exceeds a limit, on devices that the tests cannot run on."""

import dataclasses
import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from made_up_devices import DEVICES, H100, PROFILES, layouts_of

from vkattn.core.launch import specialize
from vkattn.core.matrices import matrix_shape
from vkattn.dtypes import DEVICE_FLOATS, FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ops.linear.formats import BLOCK_FORMATS
from vkattn.ops.linear.plan.fragments import fragment_constants
from vkattn.ops.linear.plan.plans import (
    Family,
    Hardware,
    LinearProblem,
    band_rows,
    families_for,
    piece_rows,
    plans,
    tuning_key,
)
from vkattn.runtime.capabilities import MatrixShape

pytestmark = pytest.mark.once

SQUARE = MatrixShape(16, 16, 16, "float16")
NVIDIA_LAYOUTS = layouts_of(H100)


def hardware_for(capabilities):
    shape = matrix_shape(capabilities, "float16")
    return Hardware(capabilities, shape, shape and fragment_constants(shape, layouts_of(capabilities)))


def plans_for(hardware, problem, kernel="auto"):
    return list(plans(hardware, problem, families_for(hardware, problem, kernel)))


def sizes(most):
    return st.integers(0, most.bit_length() - 1).flatmap(lambda bits: st.integers(2**bits, min(2 ** (bits + 1), most)))


@st.composite
def problems(draw):
    format = draw(st.sampled_from(list(BLOCK_FORMATS.values())))
    depth = draw(sizes(2**20 // format.block_weights)) * format.block_weights
    return LinearProblem(
        format.name, draw(sizes(2**24)), depth, draw(sizes(2**22)), draw(st.sampled_from(DEVICE_FLOATS))
    )


LOWERED = st.fixed_dictionaries(
    {},
    optional={
        "shared_bytes": st.just(16384),
        "workgroup_invocations": st.just(128),
        "loop_iterations": st.just(65535),
        "submission_work": st.just(10**8),
        "buffer_range": st.just(2**27),
    },
)


@pytest.mark.parametrize("capabilities", DEVICES, ids=lambda capabilities: capabilities.name)
@settings(max_examples=20)
@given(problem=problems(), lowered=LOWERED, kernel=st.sampled_from(["auto", "matvec", "tiled"]))
@example(problem=LinearProblem("Q5_1", 49, 30080, 32, FLOAT32), lowered={"submission_work": 10**8}, kernel="auto")
def test_no_plan_exceeds_a_limit(capabilities, problem, lowered, kernel):
    limits = dataclasses.replace(capabilities.limits, **lowered)
    found = plans_for(hardware_for(dataclasses.replace(capabilities, limits=limits)), problem, kernel)
    assert found
    format, depth = BLOCK_FORMATS[problem.format], round_up(problem.depth, 32)
    assert piece_rows(limits, format, problem.depth) // 4 * format.record_bytes(problem.depth) <= limits.binding_reach
    band = band_rows(capabilities, format)
    for plan in found:
        tiling = plan.tiling
        module = specialize(tiling.shader, tiling.constants).module
        rows, tokens = min(plan.rows, problem.rows), min(plan.tokens, problem.tokens)
        splits = ceil_div(problem.groups, plan.split_groups)
        grid = (ceil_div(rows, tiling.rows), tokens, splits)
        assert module.features <= capabilities.features
        assert math.prod(module.workgroup_size(tiling.constants)) <= limits.workgroup_invocations
        assert module.shared_bytes(tiling.constants) <= limits.shared_bytes
        assert all(1 <= count <= most for count, most in zip(grid, limits.workgroup_count, strict=True))
        assert tiling.loops(plan.split_groups) <= limits.loop_iterations
        assert 2 * rows * tokens * depth <= max(limits.submission_work, 2 * band * depth)
        assert all(first % band == 0 for first in range(0, problem.rows, plan.rows)[:2])  # launches start on bands
        assert plan.split_groups % tiling.step_groups == 0
        assert max(tokens * depth, (tokens - 1) * problem.rows + rows) * problem.dtype.itemsize <= limits.binding_reach
        assert splits == 1 or splits * tokens * round_up(rows, 4) * 4 <= limits.binding_reach


@pytest.mark.parametrize("shape", [(4096, 14336), (14336, 4096)])
@pytest.mark.parametrize(
    ("tokens", "family"), [(1, Family.COOPMAT_MATVEC), (8, Family.COOPMAT_DIRECT), (512, Family.COOPMAT_DIRECT)]
)
def test_a_large_card_is_filled_in_one_launch(shape, tokens, family):
    limits = dataclasses.replace(H100.limits, submission_work=10**13)
    hardware = hardware_for(dataclasses.replace(H100, limits=limits))
    problem = LinearProblem("Q5_K", *shape, tokens, FLOAT32)
    plan = plans_for(hardware, problem)[0]
    splits = ceil_div(problem.groups, plan.split_groups)
    assert plan.family == family and plan.rows >= problem.rows and plan.tokens >= tokens
    assert ceil_div(problem.rows, plan.tiling.rows) * ceil_div(tokens, plan.tiling.tokens) * splits >= 112
    assert tokens > 1 or splits == 1


@pytest.mark.parametrize(("rows", "depth", "splits"), [(2048, 2048, 1), (3072, 2048, 1), (2048, 8192, 4)])
def test_short_rows_take_smaller_tiles_and_not_splits(rows, depth, splits):
    hardware = hardware_for(H100)
    assert plans_for(hardware, LinearProblem("Q4_K", rows, depth, 512, FLOAT32))[0].choice["splits"] == splits


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 4])
def test_a_matvec_workgroup_fits_the_registers_of_a_compute_unit(format, tokens):
    problem = LinearProblem(format, 4096, 14336, tokens, FLOAT32)
    constants = next(plans(hardware_for(H100), problem, [Family.MATVEC_SUBGROUPS])).tiling.constants
    held = 32 * constants["TOKENS"] + 4 * problem.bits * (1 + constants["PREFETCH"])
    assert held + 32 <= min(255, 65536 // constants["THREADS"])


@pytest.mark.parametrize(
    ("gpu", "tokens", "family", "constants"),
    [
        ("rdna3", 512, Family.COOPMAT_SHARED, {"ROW_TILES": 2, "TOKEN_TILES": 8}),
        ("arc-b580", 512, Family.COOPMAT_SHARED, {"ROW_TILES": 1, "TOKEN_TILES": 4}),
        ("arc-a770", 512, Family.TILED, {"THREAD_QUADS": 1}),
        ("rdna2", 512, Family.TILED, {"THREAD_QUADS": 2}),
        ("apple-m1", 512, Family.TILED, {"THREAD_QUADS": 1}),
        ("rdna2", 4, Family.MATVEC_SUBGROUPS, {"TOKENS": 4, "PREFETCH": True}),
        ("apple-m1", 4, Family.MATVEC_SUBGROUPS, {"TOKENS": 2, "PREFETCH": False}),
        ("apple-m1", 1, Family.MATVEC_SUBGROUPS, {"THREADS": 224, "PREFETCH": True}),
        ("arc-a770", 1, Family.MATVEC_SUBGROUPS, {"THREADS": 448, "PREFETCH": False}),
    ],
)
def test_plans_follow_the_registers_and_whether_matrices_pay(gpu, tokens, family, constants):
    plan = plans_for(hardware_for(PROFILES[gpu]), LinearProblem("Q6_K", 4096, 14336, tokens, FLOAT32))[0]
    assert plan.family == family and constants.items() <= plan.tiling.constants.items()


def test_token_counts_that_share_a_key_share_their_candidates():
    first, second, third = (LinearProblem("Q4_K", 4096, 4096, tokens, FLOAT32) for tokens in (33, 64, 65))
    assert tuning_key(first) == tuning_key(second) != tuning_key(third)
    hardware = hardware_for(H100)
    assert [plan.choice for plan in plans_for(hardware, first)] == [plan.choice for plan in plans_for(hardware, second)]


def test_fragment_constants():
    layout = fragment_constants(SQUARE, NVIDIA_LAYOUTS)
    assert (layout.lane_rows, layout.lane_depth, layout.a_layout) == (2, 4, 0x76532410)
    assert fragment_constants(SQUARE, dataclasses.replace(NVIDIA_LAYOUTS, b=None)) is None
    acc_in_other_lanes = dataclasses.replace(NVIDIA_LAYOUTS, acc=NVIDIA_LAYOUTS.b)
    assert fragment_constants(SQUARE, acc_in_other_lanes) is None
