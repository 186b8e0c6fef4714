"""What `linear` does on the way in and out: a norm, a gated activation, a residual and another dtype."""

import dataclasses
import math

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, is_software, normal, on_gpu, refused
from device_features import needs
from quantized import random_weight

import vkattn
from vkattn import reference
from vkattn.ops.linear import launchers
from vkattn.ops.linear.launchers import Prologue
from vkattn.ops.linear.plan.plans import Family, LinearProblem, plans
from vkattn.ops.linear.routing import hardware_of
from vkattn.ops.linear.run import run_plan

ACTIVATIONS = {
    "silu": lambda g: g / (1 + np.exp(-g)),
    "gelu_tanh": lambda g: g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2,
    "gelu": lambda g: g * np.vectorize(math.erfc)(-g / math.sqrt(2)) / 2,
    "relu": lambda g: np.maximum(g, 0),
}


def expected(x, values, bias=None, norm=None, eps=1e-6, gate=None, activation="silu", residual=None):
    x = x.astype(float)
    if norm is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * norm.astype(float)
    if gate is not None:
        x = x * ACTIVATIONS[activation](gate.astype(float))
    return x @ values.T + sum(term.astype(float) for term in (bias, residual) if term is not None)


def operands(tokens, values, dtype=FP32):
    """Tokens of very different sizes, and terms as large as the product."""
    rows, depth = values.shape
    x = normal(tokens, depth) * 10.0 ** (np.arange(tokens)[:, None] % 4 - 1)
    size = np.linalg.norm(values) / np.sqrt(rows)
    options = dict(norm=normal(depth), gate=3 * normal(tokens, depth, seed=1))
    options |= dict(bias=size * normal(rows), residual=size * normal(tokens, rows))
    return x.astype(dtype), {name: array.astype(dtype) for name, array in options.items()}


def assert_each_token_close(got, want, limit):
    assert max(map(reference.relative_error, got, want)) < limit


@pytest.mark.subgroups
@pytest.mark.parametrize(("kernel", "tokens"), [("matvec", 1), ("matvec", 3), ("tiled", 21), ("coopmat", 21)])
def test_all_options_at_once(device, kernel, tokens):
    if kernel == "coopmat":
        needs(device, "cooperative_matrix")
    weight, values = random_weight(device, "Q8_0", 22, 608)
    x, options = operands(tokens, values)
    got = vkattn.linear(x, weight, eps=0.01, kernel=kernel, **options)
    assert_each_token_close(got, expected(x, values, eps=0.01, **options), 1e-3 if kernel == "coopmat" else 1e-5)


@pytest.mark.once
@pytest.mark.parametrize(("tokens", "depth"), [(2, 608), (5, 608), (2, 4608)])
def test_the_prologue_in_the_workgroups_that_a_gpu_takes(device, monkeypatch, tokens, depth):
    gpu, shape = dataclasses.replace(device.capabilities, type="discrete", compute_units=4), launchers._conversion_shape
    monkeypatch.setattr(launchers, "_conversion_shape", lambda _, *sizes: shape(gpu, *sizes))
    weight, values = random_weight(device, "Q8_0", 22, depth)
    x, options = operands(tokens, values)
    assert_each_token_close(vkattn.linear(x, weight, kernel="tiled", **options), expected(x, values, **options), 1e-5)


@pytest.mark.once
@pytest.mark.parametrize("tokens", [1, on_gpu(2), on_gpu(16), 40, on_gpu(512)])
@pytest.mark.parametrize("names", [("norm",), ("gate", "residual")], ids=" ".join)
def test_a_models_calls_take_no_more_dispatches_than_plain_ones(device, names, tokens):
    """On slices of a joined product's result, too."""
    weight, values = random_weight(device, "Q4_K", *((40, 512) if is_software(device) else (4096, 5632)))
    x, options = operands(tokens, values)
    options = {name: options[name] for name in names}
    joined = vkattn.to_device(np.concatenate([options.get("gate", x), x], axis=1), device)
    gate, up = joined[:, : x.shape[1]], joined[:, x.shape[1] :]
    on_device = {name: gate if name == "gate" else vkattn.to_device(options[name], device) for name in names}
    with device.profile() as plain:
        vkattn.linear(x, weight)
    with device.profile() as profile:
        got = vkattn.linear(up, weight, **on_device)
    assert_each_token_close(got.numpy(), expected(x, values, **options), 1e-3)
    assert len(profile.records) == len(plain.records) + (profile.records[-1].kernel == "linear_tiled")


@pytest.mark.once
@pytest.mark.parametrize("tokens", [2, 11])
@pytest.mark.parametrize("dtype", [FP16, on_gpu(BF16)], ids=str)
def test_16_bit_arrays_of_odd_sizes_and_a_wider_result(device, dtype, tokens):
    weight, values = random_weight(device, "F16", 7, 77)
    x, options = operands(tokens, values, dtype)
    got = vkattn.linear(x, weight, activation="gelu_tanh", dtype="float32", **options)
    assert got.dtype == FP32
    assert_each_token_close(got, expected(x, values, activation="gelu_tanh", **options), 1e-3)


@pytest.mark.once
@pytest.mark.parametrize(
    ("activation", "kernel"), [("gelu", "tiled"), ("gelu_tanh", "matvec"), ("silu", "matvec"), ("relu", "coopmat")]
)
def test_the_result_is_activated_between_the_bias_and_the_residual(device, activation, kernel):
    if kernel == "coopmat":
        needs(device, "cooperative_matrix")
    weight, values = random_weight(device, "F32", 24, 64)
    x, bias, residual = normal(3, 64) / np.abs(values).max(), normal(24), normal(3, 24).astype(FP16)
    bias[:2] = 1e4, -1e4
    got = vkattn.linear(x, weight, bias, result_activation=activation, residual=residual, kernel=kernel)
    with np.errstate(over="ignore"):
        want = ACTIVATIONS[activation](expected(x, values, bias)) + residual
    assert np.allclose(got, want, rtol=1e-6, atol=1e-2 if kernel == "coopmat" else 1e-5)


def test_large_gates_and_activations(device):
    """SmolLM2's residual stream reaches 24,000."""
    weight, values = random_weight(device, "Q8_0", 22, 608)
    x, options = operands(3, values)
    x[:, 5], options["gate"][:, :4] = 1e6, [200, -200, 1e4, -1e4]
    with np.errstate(over="ignore"):
        assert_each_token_close(vkattn.linear(x, weight, **options), expected(x, values, **options), 1e-3)


@pytest.mark.once
@pytest.mark.parametrize(("family", "splits"), [(Family.COOPMAT_MATVEC, 1), (Family.MATVEC, 2), (Family.TILED, 3)])
def test_plans_that_a_software_driver_never_takes(device, monkeypatch, family, splits):
    if family == Family.COOPMAT_MATVEC:
        needs(device, "cooperative_matrix")
    weight, values = random_weight(device, "Q8_0", 22, 608)
    plan = next(plans(hardware_of(device), LinearProblem("Q8_0", 22, 608, 2, FP32), [family]))
    if splits > 1:
        plan = plan._replace(split_groups=19 // splits + 1)
    x, options = operands(2, values)
    on_device = {name: vkattn.to_device(array, device) for name, array in options.items()}
    prologue = Prologue(on_device["norm"][None], on_device["gate"], "silu", 1e-6, 608)
    out = vkattn.empty((2, 22), device=device)
    results = (on_device["bias"], out, prologue, on_device["residual"], "relu")
    run_plan(plan, vkattn.to_device(x, device), weight.pieces, *results)
    residual = options.pop("residual")
    assert_each_token_close(out.numpy(), np.maximum(expected(x, values, **options), 0) + residual, 1e-3)


@pytest.mark.once
@pytest.mark.kompute
def test_slices_of_arrays_past_the_buffer_range(make_device):
    device = make_device(limits={"buffer_range": 16384, "storage_buffers": 8})
    weight, values = random_weight(device, "Q8_0", 70, 256)
    x, options = operands(7, values)
    wide = vkattn.to_device(np.concatenate([x, options["gate"], np.tile(options["residual"], 20)], axis=1), device)
    got = vkattn.linear(wide[:, :256], weight, **options | dict(gate=wide[:, 256:512], residual=wide[:, 512:582]))
    assert_each_token_close(got.numpy(), expected(x, values, **options), 1e-3)


@pytest.mark.once
def test_bad_options_are_refused(device):
    weight, _ = random_weight(device, "Q5_K", 4, 256)
    x = normal(2, 256)
    bad = dict(norm=x, gate=x[:1], residual=x, eps=-1, activation="relu", result_activation="tanh", dtype="int32")
    for name, value in bad.items():
        with refused(device, f"^{name} "):
            vkattn.linear(x, weight, **{name: value})
    with refused(device, "takes no gate", vkattn.UnsupportedError):
        vkattn.linear(x, weight, gate=x, kernel="noshuffle")
