"""`linear` on ggml's route, on buffers and on texel buffers."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from device_features import has, needs

import vkattn
from vkattn.dtypes import BFLOAT16
from vkattn.reference import relative_error

Q5_K = gguf.GGMLQuantizationType.Q5_K
# d = 1, no minimums, every scale 1 and every code 1.
BLOCK_OF_ONES = np.array([0, 0x3C, 0, 0] + [1] * 4 + [0] * 4 + [1] * 4 + [0] * 32 + [0x11] * 128, np.uint8)


@pytest.fixture(params=["noshuffle", "noshuffle_image"])
def kernel(request, device):
    if request.param == "noshuffle_image":
        needs(device, "texel_buffers")
    return request.param


def load(rows, device):
    return vkattn.QuantizedWeight.from_bytes(rows, (len(rows), rows.shape[1] // 176 * 256), "Q5_K", device=device)


def ones(rows, depth, device):
    return load(np.tile(BLOCK_OF_ONES, (rows, depth // 256)), device)


def random_rows(rows, depth):
    """Random blocks, whose scales are mostly subnormal."""
    generator = np.random.default_rng(0)
    blocks = generator.integers(0, 256, (rows, depth // 256, 176), np.uint8)
    blocks[..., :4] = generator.uniform(-1e-4, 1e-4, (rows, depth // 256, 2)).astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def product(x, rows):
    return x.astype(np.float64) @ gguf.quants.dequantize(rows, Q5_K).astype(np.float64).T


@pytest.mark.parametrize("dtype, bound", [(np.float32, 1e-3), (np.float16, 1e-3), (BFLOAT16, 8e-3)])
def test_real_weights_with_a_bias(device, kernel, dtype, bound):
    rows = np.load(Path(__file__).parents[2] / "data" / "smollm2_weights.npz")["Q5_K"][:45]
    weight = load(rows, device)
    x, bias = normal(2, 5, weight.shape[1]).astype(dtype), normal(45).astype(dtype)
    result = vkattn.linear(x, weight, bias, kernel=kernel)
    assert (result.shape, result.dtype) == ((2, 5, 45), dtype)
    assert relative_error(result, product(x, rows) + bias.astype(np.float64)) < bound


def test_the_route_runs_the_ports(device, kernel):
    weight = ones(4, 256, device)
    with device.profile() as profile:
        vkattn.linear(normal(1, 256), weight, kernel=kernel)
    suffix = ".image" * (kernel == "noshuffle_image")
    ports = {name + suffix for name in ("transpose_16", "transpose_32_16", "gemm_noshuffle_q5_k_f32")}
    assert ports | {"noshuffle_repack"} <= {record.kernel for record in profile.records}


@pytest.mark.parametrize("scale, want", [(1, 499_968), (2.0**-20, 0.47680664)])
def test_the_largest_codes_and_a_subnormal_scale(device, kernel, scale, want):
    block = np.full((1, 176), 0xFF, np.uint8)
    block[0, :4] = np.array([scale, 0], np.float16).view(np.uint8)
    assert vkattn.linear(np.ones(256, np.float32), load(block, device), kernel=kernel) == pytest.approx(want, rel=1e-7)


@pytest.mark.parametrize("tokens", [1, 64])
def test_activations_past_the_range_of_fp16(device, kernel, tokens):
    result = vkattn.linear(np.full((tokens, 256), 1e5, np.float32), ones(1, 256, device), kernel=kernel)
    np.testing.assert_allclose(result, 2.56e7, rtol=1e-3)


def test_each_token_has_its_own_range_and_keeps_its_nan(device, kernel):
    rows = random_rows(6, 512)
    x = normal(7, 512) * np.array([1e-30, 1e-7, 1, 1e7, 1e30, 0, 1], np.float32)[:, None]
    x[6, 3] = np.nan
    result = vkattn.linear(x, load(rows, device), kernel=kernel)
    assert max(map(relative_error, result[:6], product(x[:6], rows))) < 1e-3
    assert np.isnan(result[6]).all()


@pytest.mark.subgroups
def test_ragged_rows_and_tokens(device, kernel):
    assert (vkattn.linear(np.ones((65, 256), np.float32), ones(45, 256, device), kernel=kernel) == 256).all()


@pytest.mark.parametrize(
    "limits",
    [
        {"texel_buffer_elements": 512},
        {"buffer_range": 20_000},
        {"loop_iterations": 2048, "workgroup_count": 16},
        {"submission_work": 500_000},
    ],
    ids=lambda limits: next(iter(limits)),
)
@pytest.mark.once
def test_work_is_cut_to_fit_the_limits(make_device, kernel, limits):
    device, rows = make_device(limits=limits), random_rows(37, 768)
    x, bias = normal(19, 768).astype(np.float16), normal(37)
    with device.profile() as profile:
        result = vkattn.linear(x, load(rows, device), bias, kernel=kernel)
    products = sum(record.kernel.startswith("gemm") for record in profile.records)
    assert products > 1 or (kernel, *limits) == ("noshuffle", "texel_buffer_elements")
    assert relative_error(result, product(x, rows) + bias) < 1e-3


def test_a_captured_call_reads_new_activations(device, kernel):
    weight, x = ones(5, 256, device), vkattn.to_device(np.ones((2, 256), np.float32), device)
    with device.capture() as graph:
        result = vkattn.linear(x, weight, kernel=kernel)
    device.upload(x.buffer, 0, np.full((2, 256), 1e6, np.float32), x.dtype)
    graph.replay()
    np.testing.assert_allclose(result.numpy(), 2.56e8, rtol=1e-3)


@pytest.mark.once
def test_a_row_deeper_than_the_loop_limit(device, kernel):
    assert vkattn.linear(np.ones(1 << 19, np.float32), ones(1, 1 << 19, device), kernel=kernel) == 1 << 19


@pytest.mark.once
def test_a_matrix_past_the_buffer_range(make_device):
    device = make_device(limits={"buffer_range": 128 << 20})
    weight = ones(48_000, 4096, device)
    for kernel in ("noshuffle", "noshuffle_image")[: 1 + has(device, "texel_buffers")]:
        assert (vkattn.linear(np.ones(4096, np.float32), weight, kernel=kernel) == 4096).all()
