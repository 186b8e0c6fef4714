"""The tilings that "auto" gives the GPUs of `make vendors`, run on this device against float64.

A software driver takes those of the work that `make vendors` compiles. A GPU takes those of other sizes too.
"""

import dataclasses
import itertools
import os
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
from vkattn.ops.attention.plan import coopmat
from vkattn.ops.attention.plan.routes import auto_routes, fitting_tilings
from vkattn.ops.attention.plan.tiling import Heads, row_class
from vkattn.ops.layers import plan as layers_plan
from vkattn.ops.layers.reference import layer_norm
from vkattn.ops.linear.plan import plans
from vkattn.ops.linear.plan.fragments import fragment_constants
from vkattn.ops.linear.plan.tilings import Family, Hardware, LinearProblem
from vkattn.ops.linear.routing import hardware_of
from vkattn.ops.linear.run import run_plan

pytestmark = pytest.mark.once

# (dtype, head size, queries, keys, heads per KV head)
ATTENTION = [(dtype, dim, 2048, 2048, 4) for dtype, dim in ((FP16, 64), (FP16, 128), (FP16, 256), (FP32, 128))]
ATTENTION += [(FP16, 128, 1, 8192, 4)]
LENGTHS = [(1, 8192, group) for group in (1, 2, 4, 8, 16, 32)]
LENGTHS += [(16, 2048, 1), (32, 512, 4), (2048, 77, 4), (2048, 720, 4), (2048, 2048, 4)]
MORE_ATTENTION = [
    (dtype, dim, *lengths)
    for dtype, dim, lengths in itertools.product((FP16, BF16, FP32), (*range(16, 257, 16), 384, 512, 576), LENGTHS)
]
# (format, rows, depth, tokens)
LINEAR = [("Q5_K", 4096, 4096, 1), ("Q5_K", 4096, 4096, 512), ("Q6_K", 4096, 14336, 1), ("Q6_K", 128256, 4096, 1)]
LINEAR += [("Q4_K", 5120, 4096, 1), ("Q6_K", 1024, 4096, 1), ("Q4_K", 28672, 4096, 1)]
LINEAR_KERNELS = ("matvec", "tiled", "coopmat")
MORE_LINEAR = [
    (format, *sizes, 2**power)
    for format in ("Q4_K", "Q8_0", "F16")
    for sizes in ((768, 768), (4096, 4096), (4096, 14336))
    for power in range(10)
]
# (dtype, columns)
NORMS = [(FP32, 32768)]
MORE_NORMS = [(dtype, columns) for dtype in (FP16, FP32) for columns in (64, 576, 4096, 8192, 16384, 32768)]


def distinct(plan, usual, more):
    """A case for each tiling, under the first GPU and work that get it. `plan` gives its name and the case."""
    if os.environ.get("VKATTN_TEST_CONFIG"):  # a software driver would skip them, after seconds of planning
        more = []
    cases = {}
    for work, (gpu, capabilities) in itertools.product(usual + more, PROFILES.items()):
        name, identity, case = plan(capabilities, *work)
        marks = [] if work in usual else [pytest.mark.gpu]
        label = "-".join(map(str, (gpu, name, *work)))
        cases.setdefault((name, *identity.items()), pytest.param(case, id=label, marks=marks))
    return pytest.mark.parametrize("case", cases.values())


def attention_case(capabilities, dtype, dim, queries, keys, group):
    shape = matrix_shape(capabilities, dtype.name)
    for route in auto_routes(capabilities, queries, group, dim, dtype, dtype):
        heads = Heads(dim, dim, dtype, dtype, row_class(route, queries * group))
        if route == "coopmat":
            heads = coopmat.fitted_to_call(capabilities, heads, 8 * group * queries, keys, has_bias=False)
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


def forms_to_run(device, case):
    """(heads, tiling) as that GPU has them. Or else, for `coopmat`, two forms that have all its parts between them."""
    heads, tiling, ours = case.heads, case.tiling, device.capabilities
    if tiling.uses_matrix_units:
        skip_unless_matrices_agree(device, case)
    shape = matrix_shape(ours, heads.q_dtype.name)
    needs_their_layouts = tiling.constants.get("IN_REGISTERS")
    if tiling.fits(ours, heads) and not (
        needs_their_layouts and matrix_order.probe(device, shape) != layouts_of(case.gpu)
    ):
        return [(heads, tiling)]
    if not tiling.shader.startswith("coopmat"):
        pytest.skip("needs more shared memory")

    def first_that_fits(*tilings):
        shallower = [heads._replace(head_dim=dim) for dim in range(heads.head_dim, 0, -shape.k)]
        return next((each, form) for form in tilings for each in shallower if form.fits(ours, each))

    # Their shader and their order of elements in lanes, but through shared memory, and if need be half the subgroups.
    relaid = dataclasses.replace(tiling, own_constants={**tiling.own_constants, "IN_REGISTERS": False})
    halved = dataclasses.replace(relaid, threads=tiling.threads // 2, rows=tiling.rows // 2)
    # Their tile and their staging of V, in this device's fragment layouts.
    subgroups, layouts = tiling.threads // matrix_subgroup_size(ours), matrix_order.probe(device, shape)
    tile = (subgroups, tiling.rows // subgroups // shape.m, tiling.keys, tiling.columns)
    native = coopmat.tiling(dataclasses.replace(case.gpu, limits=ours.limits), heads, shape, layouts, *tile)
    native = dataclasses.replace(native, own_constants={**native.own_constants, "STAGED_ACC_TILES": 1})
    return [first_that_fits(relaid, halved), first_that_fits(native)]


@distinct(attention_case, ATTENTION, MORE_ATTENTION)
def test_attention(device, case):
    for heads, tiling in forms_to_run(device, case):
        queries, keys = tiling.rows // 2 + 1, tiling.rows + 3 * tiling.keys + 5  # two blocks; whole and ragged tiles
        arrays = qkv(1, 4, 2, queries, keys, heads.head_dim, heads.value_dim, heads.q_dtype)
        unwritten = np.full((1, 4, queries, heads.value_dim), np.nan, heads.q_dtype)
        q, k, v, out = (vkattn.to_device(array, device) for array in (*arrays, unwritten))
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


def norm_case(capabilities, dtype, columns):
    tile = layers_plan.norm_tile(capabilities, columns, 16 // dtype.itemsize)
    return "norm", tile._asdict(), SimpleNamespace(tile=tile, dtype=dtype, columns=columns)


@distinct(norm_case, NORMS, MORE_NORMS)
def test_norms(make_device, monkeypatch, case):
    monkeypatch.setattr(layers_plan, "norm_tile", lambda *_: case.tile)
    x, (weight, bias) = (normal(3, case.columns) + 1).astype(case.dtype), normal(2, case.columns).astype(case.dtype)
    assert_close(vkattn.layer_norm(x, weight, bias, device=make_device()), layer_norm(x, weight, bias))
