"""The kernels that decode straight into matrices, which `auto` leaves out on software devices."""

import numpy as np
import pytest
from device_features import needs
from quantized import FORMATS, block_weights, error, normal, random_weight

import vkattn
from vkattn.core import matrix_order
from vkattn.ops.linear.plan.plans import Family, LinearProblem, families_for, plans
from vkattn.ops.linear.routing import hardware_of
from vkattn.ops.linear.run import run_plan


def plan_error(plan, x, weight, values):
    """Of several tokens the second gets a NaN, which must reach all its results and no others."""
    x, bias, clean = x.copy(), normal(weight.shape[0]) / 8, np.arange(len(x)) != 1
    x[~clean, 5] = np.nan
    out = vkattn.to_device(np.full((len(x), weight.shape[0]), 1e4, x.dtype), weight.device)
    added = (normal(*out.shape) * np.abs(x[0]).mean() / 8).astype(x.dtype)
    tokens, vector, residual = (vkattn.to_device(array, weight.device) for array in (x, bias, added))
    run_plan(plan, tokens, weight.pieces, vector, out, residual=residual)
    got = out.numpy()
    assert np.isnan(got[~clean]).all()
    return error(got[clean], x[clean] @ values.T + bias + added[clean])


@pytest.mark.once
@pytest.mark.parametrize(("family", "format"), [(Family.COOPMAT_DIRECT, "Q5_1"), (Family.COOPMAT_MATVEC, "Q5_1")])
def test_in_the_fragment_layout_of_this_driver(configuration, device, family, format):
    hardware = hardware_of(device)
    if hardware.layout is None and configuration != "current":  # whose driver is known to have one
        pytest.skip("needs cooperative matrices with a known fragment layout")
    weight, values = random_weight(device, format, 45, 608)
    x = normal(11, 608) * np.float32(1e5)
    plan = next(plans(hardware, LinearProblem(format, 45, 608, 11, x.dtype), [family]))
    assert plan_error(plan, x, weight, values) < 5e-4


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 2, 3, 13, 200])
def test_the_first_plan_of_every_family(device, format, tokens):
    rows, depth = (1001, 2304) if block_weights(format) == 256 else (1000, 2336)
    weight, values = random_weight(device, format, rows, depth)
    x = normal(tokens, depth, dtype=np.float16 if tokens in (2, 13) else np.float32)
    hardware, problem = hardware_of(device), LinearProblem(format, rows, depth, tokens, x.dtype)
    for family in families_for(hardware, problem, "auto"):
        assert plan_error(next(plans(hardware, problem, [family])), x, weight, values) < 6e-4, family


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 512])
def test_every_candidate_for_tuning(device, tokens):
    weight, values = random_weight(device, "Q5_K", 1024, 4096)
    x = normal(tokens, 4096)
    hardware, problem = hardware_of(device), LinearProblem("Q5_K", 1024, 4096, tokens, x.dtype)
    for plan in plans(hardware, problem, families_for(hardware, problem, "auto")):
        assert plan_error(plan, x, weight, values) < 6e-4, plan.choice


def test_an_unknown_fragment_layout_goes_through_shared_memory(make_device):
    device = matrix_order.assume_unknown(make_device())
    needs(device, "cooperative_matrix")
    weight, values = random_weight(device, "Q5_K", 44, 512)
    x = normal(19, 512)
    with device.profile() as profile:
        assert error(vkattn.linear(x, weight), x @ values.T) < 1e-3
    assert "linear_coopmat_shared" in [record.kernel for record in profile.records]
