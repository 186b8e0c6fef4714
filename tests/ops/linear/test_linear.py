"""`linear` against the gguf package's dequantization and a float64 product."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from device_features import has, needs
from quantized import (
    FACTORS,
    FORMATS,
    block_weights,
    dequantize,
    error,
    normal,
    q5_k_ones,
    random_blocks,
    random_weight,
)

import vkattn
from vkattn import QuantizedWeight, linear
from vkattn.ops.linear.formats import BLOCK_FORMATS

ROUTES = {"matvec": 1, "tiled": 19, "coopmat": 19}  # and a count of tokens for each


@pytest.fixture(params=ROUTES)
def kernel(request, device):
    if request.param == "coopmat":
        needs(device, "cooperative_matrix")
    return request.param


def kernels_of(device, call):
    with device.profile() as profile:
        call()
    return " ".join(record.kernel for record in profile.records)


# These decode as other formats do, and the tests of `embedding` hold their repacking on every driver.
ALIKE = ("Q4_0", "Q4_1", "Q5_0", "IQ4_NL")


@pytest.mark.parametrize("format", [pytest.param(f, marks=pytest.mark.gpu) if f in ALIKE else f for f in FORMATS])
def test_every_format_with_every_bit_random(device, kernel, format):
    depth = {"Q8_0": 96, "F32": 45}.get(format) or {1: 77, 32: 608, 256: 768}[block_weights(format)]
    weight, values = random_weight(device, format, 44, depth)
    x, bias = normal(ROUTES[kernel], depth), normal(44) / 8
    assert error(linear(x, weight, bias, kernel=kernel), x @ values.T + bias) < (1e-5 if kernel == "tiled" else 5e-4)


@pytest.mark.once
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_bf16_weights_outside_the_range_of_fp16(kernel, size):
    values = (normal(44, 77, seed=2) * size).astype(ml_dtypes.bfloat16)
    x, bias = normal(ROUTES[kernel], 77), np.zeros(44, np.float32)
    got = linear(x, QuantizedWeight.from_bytes(values, values.shape, "BF16"), bias, kernel=kernel)
    assert error(got, x @ values.astype(np.float64).T) < 5e-4


@pytest.mark.once
@pytest.mark.parametrize("format", FACTORS)
def test_the_bound_that_sets_the_prescale_holds_and_is_tight(format):
    blocks = random_blocks(format, 64, 1024)
    largest = np.abs(dequantize(blocks, format)).max()
    assert largest <= BLOCK_FORMATS[format].magnitude_bound(blocks.ravel()) < 4 * largest


@pytest.mark.parametrize("format", FORMATS[:5])
def test_real_weights(kernel, format):
    blocks = np.load(Path(__file__).parents[2] / "data" / "smollm2_weights.npz")[format]
    values = dequantize(blocks, format)
    x = normal(ROUTES[kernel], values.shape[1])
    x[:, 7] *= 50  # real activations have such channels
    assert (
        error(linear(x, QuantizedWeight.from_bytes(blocks, values.shape, format), kernel=kernel), x @ values.T) < 1e-3
    )


@pytest.mark.once
@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 1e-3), (ml_dtypes.bfloat16, 3e-3)])
def test_half_activations(device, kernel, dtype, bound):
    weight, values = random_weight(device, "Q5_K", 44, 512)
    x, bias = normal(ROUTES[kernel], 512, dtype=dtype), normal(44, dtype=dtype)
    got = linear(x, weight, bias, kernel=kernel)
    assert got.dtype == dtype
    assert error(got, x.astype(np.float64) @ values.T + bias.astype(np.float64)) < bound


def test_fp16_results_in_rows_of_odd_length(device):
    weight, values = random_weight(device, "Q5_K", 45, 256)
    x, bias = normal(5, 256, dtype=np.float16), normal(45, dtype=ml_dtypes.bfloat16)
    assert error(linear(x, weight, bias, kernel="tiled"), x @ values.T + bias.astype(np.float64)) < 1e-3


@pytest.mark.parametrize(("d", "want"), [(1.0, 499_968), (2.0**-20, 0.47680664)])
def test_largest_codes_and_a_subnormal_scale(kernel, d, want):
    block = np.array([d, 0], np.float16).tobytes() + b"\xff" * 172
    got = linear(np.ones((1, 256), np.float32), QuantizedWeight.from_bytes(block, (1, 256), "Q5_K"), kernel=kernel)
    assert got[0, 0] == np.float32(want)


def test_weights_beyond_the_range_of_fp16(kernel):
    block = np.array([60_000, 0], np.float16).tobytes() + b"\xff" * 172
    got = linear(np.ones((1, 256), np.float32), QuantizedWeight.from_bytes(block, (1, 256), "Q5_K"), kernel=kernel)
    assert got[0, 0] == pytest.approx(60_000 * 499_968, rel=1e-3)


@pytest.mark.parametrize("tokens", [1, 64])
def test_activations_beyond_the_range_of_fp16(tokens):
    weight = QuantizedWeight.from_bytes(q5_k_ones(1, 256), (1, 256), "Q5_K")
    np.testing.assert_allclose(linear(np.full((tokens, 256), 1e5, np.float32), weight), 2.56e7, rtol=5e-4)


@pytest.mark.subgroups
def test_ones_in_ragged_tiles(kernel):
    weight = QuantizedWeight.from_bytes(q5_k_ones(45, 256), (45, 256), "Q5_K")
    np.testing.assert_array_equal(linear(np.ones((65, 256), np.float32), weight, kernel=kernel), np.full((65, 45), 256))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["Q4_K", "Q8_0", "F16"])
def test_a_small_token_does_not_set_the_scale_of_a_large_one(device, format):
    """With rows enough for every family of kernels to be chosen, at some number of tokens."""
    weight, values = random_weight(device, format, 2048, 1024)
    for tokens in (2, 3, 4, 8, 40):
        for sizes in (np.geomspace(1e-6, 1e6, tokens), np.geomspace(1e6, 1e-6, tokens)):
            x = (normal(tokens, 1024) * sizes[:, None]).astype(np.float32)
            assert max(map(error, linear(x, weight), x @ values.T)) < 1e-3


@pytest.mark.subgroups
def test_tokens_do_not_affect_each_other_and_bits_repeat(device, kernel):
    weight, values = random_weight(device, "Q5_K", 45, 1024)
    x = normal(8, 1024) * np.array([1e30, 1, 1e-25, 1, 1e5, 1, 1, 0], np.float32)[:, None]
    x[3, 500], x[5, 0] = np.nan, np.inf
    got = linear(x, weight, kernel=kernel)
    for token in (0, 1, 2, 4, 6):
        assert error(got[token], values @ x[token]) < 1e-3
    assert np.isnan(got[3]).all() and not np.isfinite(got[5]).any() and not got[7].any()
    assert linear(x, weight, kernel=kernel).tobytes() == got.tobytes()


def test_a_nan_scale_stays_in_its_row(device, kernel):
    blocks = random_blocks("Q5_K", 45, 256)
    blocks[9, :2] = np.array([np.nan], np.float16).view(np.uint8)
    x = normal(ROUTES[kernel], 256)
    got = linear(x, QuantizedWeight.from_bytes(blocks, (45, 256), "Q5_K"), kernel=kernel)
    assert np.isnan(got[:, 9]).all()
    assert error(np.delete(got, 9, 1), x @ dequantize(np.delete(blocks, 9, 0), "Q5_K").T) < 1e-3


def test_auto_picks_by_tokens_and_device(device, make_device):
    weight, _ = random_weight(device, "Q5_K", 45, 256)
    assert "matvec" in kernels_of(device, lambda: linear(normal(256), weight))
    many = kernels_of(device, lambda: linear(normal(64, 256), weight))
    assert ("linear_coopmat" if has(device, "cooperative_matrix") else "linear_tiled") in many

    plain = make_device(without=device.capabilities.features)
    weight, values = random_weight(plain, "Q5_K", 45, 256)
    for x, name in ((normal(1, 256), "linear_matvec"), (normal(64, 256), "linear_tiled")):
        assert kernels_of(plain, lambda x=x: linear(x, weight)) == name
        assert error(linear(x, weight), x @ values.T) < 1e-5
    with pytest.raises(vkattn.UnsupportedError, match="cooperative_matrix"):
        linear(normal(256), weight, kernel="coopmat")


def test_any_leading_axes_strides_and_kinds(device):
    weight, values = random_weight(device, "Q5_K", 45, 256)
    wide = normal(512, 3, 2, 1, 2, 2)
    for x in (wide[::2, 0, 0, 0, 0, 0], wide[::-2].T, np.broadcast_to(wide[:256, 0, 0, 0, 0, 0], (2, 9, 256))):
        assert error(linear(x, weight), x @ values.T) < 1e-3
    x = normal(2, 9, 256, dtype=np.float64)
    got = linear(x, weight, np.ones(45))
    assert got.dtype == np.float64 and error(got, x @ values.T + 1) < 1e-3
    on_device = linear(vkattn.to_device(x), weight, vkattn.to_device(np.ones(45)))
    assert isinstance(on_device, vkattn.Tensor) and np.array_equal(on_device.numpy(), got)
    assert linear(np.zeros((3, 0, 256), np.float16), weight).shape == (3, 0, 45)


@pytest.mark.once
def test_pytorch_tensors(device):
    torch = pytest.importorskip("torch")
    weight, values = random_weight(device, "Q5_K", 44, 256)
    x = torch.from_numpy(normal(19, 256)).bfloat16()
    got = linear(x, weight)
    assert got.dtype == torch.bfloat16
    assert error(got.double().numpy(), x.double().numpy() @ values.T) < 3e-3


def test_out_is_filled_and_may_not_overlap(device):
    weight, values = random_weight(device, "Q5_K", 256, 256)
    x = normal(19, 256)
    host, resident = np.empty((256, 19), np.float32).T, vkattn.to_device(np.zeros_like(x))
    assert linear(x, weight, out=host) is host and error(host, x @ values.T) < 1e-3
    assert linear(x, weight, out=resident) is resident and np.array_equal(resident.numpy(), host)
    for source, bias, out in ((x, None, x), (resident, None, resident), (x, host[0], host)):
        with pytest.raises(vkattn.InvalidArgumentError, match="out overlaps"):
            linear(source, weight, bias, out=out)


def test_a_graph_replays_on_new_activations(make_device, kernel):
    device = make_device()
    first, first_values = random_weight(device, "Q5_K", 256, 256)
    x = vkattn.to_device(np.zeros((ROUTES[kernel], 256), np.float32), device)
    with device.capture() as graph:
        second, second_values = random_weight(device, "Q5_K", 44, 256)
        result = linear(linear(x, first, kernel=kernel), second, kernel=kernel)
        with pytest.raises(vkattn.InvalidArgumentError, match="x is a host array"):
            linear(normal(256), first)
    del first, second
    for seed in (1, 2):
        fresh = normal(*x.shape, seed=seed)
        device.upload(x.buffer, 0, fresh, x.dtype)
        graph.replay()
        assert error(result.numpy(), fresh @ first_values.T @ second_values.T) < 1e-3


@pytest.mark.once
def test_bad_arguments_say_which(device, make_device):
    weight, values = random_weight(device, "Q8_0", 8, 32)
    x = normal(2, 32)
    for message, arguments, options in [
        ("w is ndarray", (x, values), {}),
        (r"x has shape \(32, 2\)", (x.T, weight), {}),
        (r"x has shape \(\)", (1.0, weight), {}),
        ("x is int32", (x.astype(np.int32), weight), {}),
        (r"bias has shape \(7,\)", (x, weight, normal(7)), {}),
        ("bias is bool", (x, weight, np.ones(8, bool)), {}),
        ("kernel is 'fast'", (x, weight), {"kernel": "fast"}),
        ("out is float16", (x, weight), {"out": np.empty((2, 8), np.float16)}),
        ("x is on another Device than w", (vkattn.to_device(x, make_device()), weight), {}),
    ]:
        with pytest.raises(vkattn.InvalidArgumentError, match=message):
            linear(*arguments, **options)
    with pytest.raises(vkattn.UnsupportedError, match="w is Q8_0"):
        linear(x, weight, kernel="noshuffle")
