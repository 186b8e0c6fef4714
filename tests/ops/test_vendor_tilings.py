"""The tilings that "auto" gives the GPUs of `make vendors`, run on this device against float64.

A software driver takes those of the work that `make vendors` compiles. A GPU takes those of other sizes too.
"""

import dataclasses
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, qkv
from made_up_devices import PROFILES, layouts_of
from quantized import error, normal, random_weight

import vkattn
from vkattn import reference
from vkattn.core import matrix_order
from vkattn.core.matrices import matrix_shape, matrix_subgroup_size
from vkattn.ops.attention import fused
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.plan.routes import auto_routes, fitting_tilings
from vkattn.ops.attention.plan.tiling import Heads, row_class
from vkattn.ops.linear.plan import plans
from vkattn.ops.linear.plan.fragments import fragment_constants
from vkattn.ops.linear.plan.tilings import Family, Hardware, LinearProblem
from vkattn.ops.linear.routing import hardware_of
from vkattn.ops.linear.run import run_plan

pytestmark = pytest.mark.once

# (dtype, head size, queries, heads per KV head)
ATTENTION = [(FP16, 64, 2048, 4), (FP16, 128, 2048, 4), (FP16, 256, 2048, 4), (FP32, 128, 2048, 4), (FP16, 128, 1, 4)]
MORE_ATTENTION = [
    (dtype, dim, *rows)
    for dtype, dim in itertools.product((FP16, BF16, FP32), (64, 128, 256, 576))
    for rows in ((1, 1), (1, 2), (1, 4), (1, 8), (1, 32), (16, 1), (2048, 4))
]
# (format, rows, depth, tokens)
LINEAR = [("Q5_K", 4096, 4096, 1), ("Q5_K", 4096, 4096, 512), ("Q6_K", 4096, 14336, 1), ("Q6_K", 128256, 4096, 1)]
LINEAR += [("Q4_K", 5120, 4096, 1), ("Q6_K", 1024, 4096, 1), ("Q4_K", 28672, 4096, 1)]
LINEAR_KERNELS = ("matvec", "tiled", "coopmat")
MORE_LINEAR = [(format, 4096, 4096, tokens) for format in ("Q4_K", "F16") for tokens in (2, 4, 16, 32, 64)]


def distinct(plan, usual, more):
    """A case for each tiling, under the first GPU and work that get it. `plan` gives its name and the case."""
    cases = {}
    for work, (gpu, capabilities) in itertools.product(usual + more, PROFILES.items()):
        name, identity, case = plan(capabilities, *work)
        marks = [] if work in usual else [pytest.mark.gpu]
        label = "-".join(map(str, (gpu, name, *work)))
        cases.setdefault((name, *identity.items()), pytest.param(case, id=label, marks=marks))
    return pytest.mark.parametrize("case", cases.values())


def attention_case(capabilities, dtype, dim, queries, group):
    shape = matrix_shape(capabilities, dtype.name)
    for route in auto_routes(capabilities, queries, group, dim, dtype, dtype):
        heads = Heads(dim, dim, dtype, dtype, row_class(route, queries * group))
        for tiling in fitting_tilings(capabilities, route, heads, shape and (shape, layouts_of(capabilities))):
            return tiling.shader, tiling.constants, SimpleNamespace(gpu=capabilities, heads=heads, tiling=tiling)
    raise AssertionError(f"{capabilities.name} has no tiling for {heads}")


def skip_unless_matrices_agree(device, case):
    ours, theirs = (
        (matrix_shape(each, case.heads.q_dtype.name), matrix_subgroup_size(each))
        for each in (device.capabilities, case.gpu)
    )
    if ours != theirs:
        pytest.skip(f"needs {theirs[0]} in subgroups of {theirs[1]}")
    if case.tiling.constants.get("IN_REGISTERS") and matrix_order.probe(device, ours[0]) != layouts_of(case.gpu):
        pytest.skip("needs that GPU's fragment layouts")


@distinct(attention_case, ATTENTION, MORE_ATTENTION)
def test_attention(device, case):
    heads, tiling = case.heads, case.tiling
    if tiling.uses_matrix_units:
        skip_unless_matrices_agree(device, case)
    if not tiling.fits(device.capabilities, heads):
        pytest.skip("needs more shared memory")
    queries, keys = tiling.rows // 2 + 1, tiling.rows + 3 * tiling.keys + 5  # two blocks, and whole and ragged tiles
    arrays = qkv(1, 4, 2, queries, keys, heads.head_dim, dtype=heads.q_dtype)
    q, k, v, out = (vkattn.to_device(array, device) for array in (*arrays, np.full_like(arrays[0], np.nan)))
    with device.operation():
        fused.run_fused(AttentionCall(device, q, k, v, out, scale=0.125, causal=True), tiling)
    assert_close(out.numpy(), reference.attention(*arrays, scale=0.125, causal=True))


def linear_case(capabilities, format, rows, depth, tokens):
    shape, problem = matrix_shape(capabilities, "float16"), LinearProblem(format, rows, depth, tokens, FP32)
    hardware = Hardware(capabilities, shape, shape and fragment_constants(shape, layouts_of(capabilities)))
    plan = next(plans.plans(hardware, problem, plans.families_for(hardware, problem, "auto")))
    identity = {**plan.choice, "splits": None, "prefetch": plan.tiling.constants.get("PREFETCH")}
    return plan.tiling.shader, identity, SimpleNamespace(hardware=hardware, problem=problem, plan=plan)


@distinct(linear_case, LINEAR, MORE_LINEAR)
def test_linear(device, monkeypatch, case):
    """Where this device's matrices or subgroups are of another size, the same tiling is made of those."""
    theirs, choice, ours = case.hardware.capabilities, dict(case.plan.choice), hardware_of(device)
    if not any(case.plan.family in plans.families_for(ours, case.problem, name) for name in LINEAR_KERNELS):
        pytest.skip("the device lacks this kernel")
    if case.plan.family == Family.COOPMAT_SHARED:
        if ours.is_software and choice["row_tiles"] * choice["token_tiles"] > 4:
            pytest.skip("a software driver is too slow to compile it")
        choice["threads"] = choice["threads"] // case.hardware.lanes * ours.lanes
    as_theirs = dataclasses.replace(ours.capabilities, type=theirs.type, vendor_id=theirs.vendor_id, name=theirs.name)
    rows, tokens = 2 * case.plan.tiling.rows + 5, min(case.problem.tokens, case.plan.tiling.tokens + 3)
    problem = case.problem._replace(rows=rows, tokens=tokens)
    monkeypatch.setattr(plans, "choices", lambda *_: [choice])
    [plan] = plans.plans(ours._replace(capabilities=as_theirs), problem, [case.plan.family])
    assert plan.tiling.constants.get("PREFETCH") == case.plan.tiling.constants.get("PREFETCH")

    weight, values = random_weight(device, problem.format, rows, problem.depth)
    x, out = normal(tokens, problem.depth), vkattn.to_device(np.full((tokens, rows), np.nan, FP32), device)
    run_plan(plan, vkattn.to_device(x, device), weight.pieces, None, out)
    assert error(out.numpy(), x @ values.T) < (6e-4 if plan.tiling.half_tokens else 1e-5)
