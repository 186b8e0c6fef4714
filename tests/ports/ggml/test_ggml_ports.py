"""ggml's four ports beyond their goldens: sizes, paths, limits and refusals."""

import numpy as np
import pytest
from device_features import has
from golden_runners import GOLDENS, Case

import vkattn
from vkattn import kernels

OPERANDS = ("q", "qh", "s", "d", "dm", "activations_t")


def paths(device):
    return ("buffer", "image") if has(device, "texel_buffers") else ("buffer",)


def gemm_case(name):
    case = Case(GOLDENS / "gemm_noshuffle_q5_k_f32" / f"{name}.npz")
    return {name: case[name] for name in OPERANDS}, case.params["n"], case["dst"]


def random_bits(shape, dtype):
    return np.random.default_rng(0).integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (3, 2), (5, 8), (8, 5), (36, 72), (67, 41)])
def test_transposes_move_every_bit_pattern_at_any_size(device, shape):
    for transpose, dtype in ((kernels.transpose_16, np.float16), (kernels.transpose_32, np.float32)):
        array = random_bits(shape, dtype)
        for path in paths(device):
            result = transpose(array, path=path, device=device)
            assert (result.shape, result.dtype) == (shape[::-1], dtype)
            assert result.tobytes() == array.T.tobytes()


@pytest.mark.parametrize("shape", [(1, 1), (9, 12), (33, 35)])
def test_transpose_32_16_rounds_to_nearest_even_and_pads_with_zeros(device, shape):
    generator = np.random.default_rng(1)
    array = (generator.standard_normal(shape) * 10.0 ** generator.integers(-8, 4, shape)).astype(np.float32)
    array[0, 0] = 2049  # a tie
    want = np.pad(array.T.astype(np.float16), ((0, 0), (0, -shape[0] % 8)))
    for path in paths(device):
        np.testing.assert_array_equal(kernels.transpose_32_16(array, path=path, device=device), want, strict=True)


@pytest.mark.parametrize(
    "transpose, dtype",
    [(kernels.transpose_16, np.uint16), (kernels.transpose_32, np.uint32), (kernels.transpose_32_16, np.float32)],
)
def test_specialized_and_pushed_transposes_agree_on_both_paths(device, transpose, dtype):
    array = np.arange(60).reshape(6, 10).astype(dtype)
    results = [transpose(array, path=path, specialize=fixed) for path in paths(device) for fixed in (False, True)]
    for result in results:
        np.testing.assert_array_equal(result[:, :6], array.T)
        assert result.tobytes() == results[0].tobytes()


def test_specialized_and_pushed_products_agree_on_both_paths(device):
    operands, n, want = gemm_case("fix_ragged_rows")
    with device.profile() as profile:
        results = [
            kernels.gemm_noshuffle_q5_k_f32(**operands, n=n, path=path, specialize=fixed)
            for path in paths(device)
            for fixed in (False, True)
        ]
    assert [record.constants.get("m", 0) for record in profile.records] == [0, 6] * len(paths(device))
    assert len({record.kernel for record in profile.records}) == len(paths(device))
    np.testing.assert_allclose(results[0], want, atol=2e-4, rtol=1e-5)
    for result in results[1:]:
        np.testing.assert_allclose(result, results[0], atol=1e-5, rtol=1e-6)


def test_the_product_lands_inside_a_host_array(device):
    operands, n, want = gemm_case("dst_offset")
    out = np.full(want.size + 5, 7, np.float32)
    assert kernels.gemm_noshuffle_q5_k_f32(**operands, n=n, dst_offset_bytes=12, out=out) is out
    np.testing.assert_allclose(out[3:-2], want.ravel(), atol=3e-4, rtol=1e-5)
    assert [*out[:3], *out[-2:]] == [7] * 5


def test_arrays_past_the_texel_limit_are_refused(make_device):
    device = make_device(limits={"texel_buffer_elements": 256})
    message = "texels.*256.*buffer path" if "image" in paths(device) else "texel_buffers"
    for call in (
        lambda **options: kernels.transpose_16(np.zeros((36, 32), np.uint16), **options),
        lambda **options: kernels.transpose_32(np.zeros((36, 32), np.uint32), **options),
        lambda **options: kernels.transpose_32_16(np.zeros((1, 132), np.float32), **options),
        lambda **options: kernels.gemm_noshuffle_q5_k_f32(**gemm_case("one_tile")[0], **options),
    ):
        with pytest.raises(vkattn.UnsupportedError, match=message):
            call(path="image", device=device)
        assert np.isfinite(call(device=device)).all()


def ones_operands(blocks):
    """One row of `blocks` blocks whose weights are all 1, and activations of 1."""
    k = 256 * blocks
    scales = np.tile(np.array([1] * 4 + [0] * 4 + [1] * 4, np.uint8), (1, blocks, 1))
    d = np.ones((blocks, 1), np.float16)
    codes = np.full((k // 4, 1), 0x1111, np.uint16), np.zeros((k // 8, 1), np.uint8)
    return *codes, scales, d, 0 * d, np.ones((k, 8), np.float16)


@pytest.mark.once
def test_the_deepest_product_that_the_loop_limit_allows_is_whole(make_device):
    device = make_device(limits={"loop_iterations": 65535})
    assert (kernels.gemm_noshuffle_q5_k_f32(*ones_operands(1927), device=device) == 1927 * 256).all()
    with pytest.raises(vkattn.UnsupportedError, match="loop iterations"):
        kernels.gemm_noshuffle_q5_k_f32(*ones_operands(1928), device=device)


@pytest.mark.once
@pytest.mark.parametrize(
    "change, message",
    [
        ({"activations_t": np.zeros((128, 8), np.float16)}, "multiples of 256"),
        ({"activations_t": np.zeros((256, 5), np.float16)}, "multiples of 256 and 8"),
        ({"activations_t": np.zeros((256, 8), np.float32)}, "activations_t is float32"),
        ({"qh": np.zeros((32, 5), np.uint8)}, "qh has shape"),
        ({"n": 9}, "n is 9"),
        ({"path": "texel"}, "path is 'texel'"),
        ({"dst_offset_bytes": 4}, "out is None"),
        ({"dst_offset_bytes": 2, "out": np.zeros(64, np.float32)}, "multiple of 4"),
        ({"dst_offset_bytes": 4, "out": np.zeros(32, np.float32)}, "room for 32 floats"),
    ],
)
def test_wrong_operands_are_refused(change, message):
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        kernels.gemm_noshuffle_q5_k_f32(**gemm_case("one_tile")[0] | change)


@pytest.mark.once
def test_transposes_refuse_other_element_sizes():
    for transpose in (kernels.transpose_16, kernels.transpose_32, kernels.transpose_32_16):
        with pytest.raises(vkattn.InvalidArgumentError, match="input is uint8"):
            transpose(np.zeros((4, 4), np.uint8))
