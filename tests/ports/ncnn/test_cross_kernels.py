"""ncnn's eight shaders, beyond their golden files."""

import itertools

import numpy as np
import pytest
from device_features import needs
from golden_runners import Mode
from golden_runners.ncnn import PACKS, PRECISIONS, features, stored

import vkattn
from vkattn import kernels
from vkattn.compiler.library import load_module
from vkattn.core.launch import launch, specialize
from vkattn.dtypes import BFLOAT16

ALL_PATHS = pytest.mark.parametrize("path", ["buffer", "image"])
SIZE_NAMES = ("M", "N", "K", "B", "attn_mask_dims")


def need(device, precision="fp32", path="buffer"):
    needs(device, *features(Mode(precision, path, False)))


def halves(*shapes):
    """Arrays whose values fp16 holds exactly."""
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float16).astype(np.float32) for shape in shapes]


def logits(q, k, mask=0):
    return np.einsum("hdi,hdj->hij", q.astype(np.float64), k.astype(np.float64)) + mask


def weighted(probs, v):
    return np.einsum("hij,hdj->hdi", probs.astype(np.float64), v.astype(np.float64))


def both_products(suffix, **options):
    """The results and the true values, for sizes that take several workgroups and end inside one."""
    q, k, mask, v = halves((2, 44, 36), (2, 44, 11), (2, 36, 11), (2, 44, 11))
    scores = getattr(kernels, "qk_cross" + suffix)(q, k, mask, **options)
    context = getattr(kernels, "qkv_cross" + suffix)(mask, v, **options)
    return (scores, context), (logits(q, k, mask), weighted(mask, v))


@pytest.mark.once
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("path", "inputs"), [("buffer", "buffer"), ("image", "sampled_image"), ("storage_image", "storage_image")]
)
def test_interface_is_ncnns(precision, path, inputs):
    module = load_module(f"qk_cross_pack1to4.{precision}.{path}")
    constants = sorted(module.constants.values(), key=lambda constant: constant.id)
    assert [(c.id, c.name, c.type, c.default) for c in constants] == [
        (index, name, "int", 0) for index, name in enumerate(("attn_mask", *SIZE_NAMES))
    ]
    assert [(member.offset, member.name, member.type) for member in module.push_constants] == [
        (4 * index, name, "int") for index, name in enumerate(SIZE_NAMES)
    ]
    output = "buffer" if path == "buffer" else "storage_image"
    assert [(binding.index, binding.name, binding.kind) for binding in module.bindings] == [
        (0, "q", inputs),
        (1, "k", inputs),
        (2, "scores", output),
        (3, "mask", inputs),
    ]
    assert module.workgroup_size({}) == (8, 8, 1)
    if path == "buffer" and precision in ("fp32", "fp16_packed"):
        assert not module.features


@pytest.mark.parametrize("suffix", PACKS)
def test_logical_arrays_are_repacked(suffix):
    for got, want in zip(*both_products(suffix), strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, want, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("suffix", PACKS)
def test_the_two_paths_agree_bit_for_bit_in_fp32(device, suffix):
    need(device, path="image")
    for image, buffer in zip(both_products(suffix, path="image")[0], both_products(suffix)[0], strict=True):
        np.testing.assert_array_equal(image, buffer)


@pytest.mark.parametrize("precision", ["fp16_packed", "fp16_storage"])
def test_the_two_paths_agree_within_a_step_in_fp16(device, precision):
    need(device, precision)
    need(device, precision, "image")
    q, k, mask = halves((2, 5, 12), (2, 5, 7), (12, 7))
    buffer, image = (kernels.qk_cross_pack1to4(q, k, mask, precision=precision, path=p) for p in ("buffer", "image"))
    np.testing.assert_allclose(image, buffer, rtol=2**-10, atol=2**-24)
    np.testing.assert_allclose(buffer, logits(q, k, mask), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("suffix", "precision"),
    [
        pytest.param(
            *case, marks=[] if case in (("_pack1to4", "fp32"), ("_pack1to4", "fp16_storage")) else [pytest.mark.once]
        )
        for case in itertools.product(PACKS, PRECISIONS)
    ],
)
def test_storage_images_alone_serve(make_device, suffix, precision):
    device = make_device(without=["sampled_images"])
    need(device, precision, "image")
    with device.profile() as profile:
        results, truths = both_products(suffix, path="image", precision=precision, device=device)
    assert all(record.kernel.endswith(".storage_image") for record in profile.records)
    atol, rtol = {"fp32": (2e-5, 1e-5), "fp16": (2e-3, 2e-3), "fp16_arithmetic": (1e-1, 1e-2)}[PRECISIONS[precision]]
    for got, want in zip(results, truths, strict=True):
        np.testing.assert_allclose(got, want, atol=atol, rtol=rtol)


@ALL_PATHS
@pytest.mark.parametrize("precision", [pytest.param(p, marks=[pytest.mark.once] * (p != "fp32")) for p in PRECISIONS])
def test_specialized_and_pushed_sizes_agree(device, precision, path):
    need(device, precision, path)
    q, k, mask = halves((3, 5, 12), (3, 5, 7), (3, 12, 7))
    with device.profile() as profile:
        pushed, baked = (
            kernels.qk_cross_pack1to4(q, k, mask, precision=precision, path=path, specialize=bake) for bake in (0, 1)
        )
    assert [record.constants for record in profile.records if record.kernel.startswith("qk_cross")] == [
        {"attn_mask": 1},
        {"attn_mask": 1, "M": 3, "N": 7, "K": 5, "B": 3, "attn_mask_dims": 3},
    ]
    # With its length known, a compiler may unroll the sum and fuse or order it in another way.
    tolerance = {"fp32": 1e-6, "fp16": 2**-10, "fp16_arithmetic": 2**-7}[PRECISIONS[precision]]
    np.testing.assert_allclose(baked, pushed, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("fixed", [("B",), SIZE_NAMES], ids=["as ncnn", "all"])
def test_a_constant_wins_and_zero_takes_the_push_constant(device, fixed):
    """The grid is too large as well, on each axis."""
    q, k, mask = halves((3, 5, 12), (3, 5, 7), (3, 12, 7))
    sizes = dict(zip(SIZE_NAMES, (3, 7, 5, 3, 3), strict=True))
    kernel = specialize("qk_cross_pack1to4.fp32.buffer", {"attn_mask": 1} | {name: sizes[name] for name in fixed})
    scores = vkattn.to_device(np.full((5, 3, 7, 4), -7, np.float32))
    bindings = {name: vkattn.to_device(a) for name, a in (("q", q), ("k", k), ("mask", stored(mask, 4, "fp32")))}
    push = sizes | dict.fromkeys(fixed, 1)
    launch(device, kernel, (2, 2, 5), bindings | {"scores": scores}, push, loops=16, work=1)
    np.testing.assert_allclose(scores.numpy()[:3], stored(logits(q, k, mask), 4, "fp32"), atol=2e-5)
    assert (scores.numpy()[3:] == -7).all()


@pytest.mark.parametrize("precision", ["fp32", "fp16_packed", "fp16_packed_arithmetic"])
def test_a_large_mask_swallows_no_small_terms(device, precision):
    need(device, precision)
    q, k, mask = np.ones((1, 63, 4)), np.full((1, 63, 1), 0.5), np.full((4, 1), -2048.0)
    np.testing.assert_allclose(kernels.qk_cross_pack1to4(q, k, mask, precision=precision), -2016.5, atol=0.5, rtol=0)


def test_minus_infinity_hides_even_nan():
    q, k, mask = halves((1, 3, 4), (1, 3, 2), (4, 2))
    k[..., 1], mask[:, 1] = np.nan, -np.inf
    scores = kernels.qk_cross_pack1to4(q, k, mask)
    assert np.isfinite(scores[..., 0]).all() and np.isneginf(scores[..., 1]).all()


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64])
def test_the_result_is_like_the_first_array(dtype):
    q, k = (array.astype(dtype) for array in halves((1, 3, 4), (1, 3, 5)))
    scores = kernels.qk_cross_pack1to4(q, k[..., ::-1])
    assert scores.dtype == dtype
    np.testing.assert_allclose(scores.astype(np.float64), logits(q, k[..., ::-1]), rtol=2**-8)


@ALL_PATHS
def test_a_graph_replays_on_new_contents(device, path):
    need(device, path=path)
    q, k = halves((2, 5, 12), (2, 5, 7))
    q_tensor, k_tensor = vkattn.to_device(0 * q), vkattn.to_device(k)
    with device.capture() as graph:
        scores = kernels.qk_cross_pack1to4(q_tensor, k_tensor, path=path)
    device.upload(q_tensor.buffer, 0, q, q.dtype)
    graph.replay()
    np.testing.assert_allclose(scores.numpy(), logits(q, k), atol=2e-5)


@pytest.mark.parametrize("without", [[], ["sampled_images"]], ids=["samplers", "storage"])
@pytest.mark.parametrize(
    ("name", "heads", "depth", "keys"), [("scores", 1, 1, 65), ("q", 5, 13, 4)], ids=["width", "height"]
)
def test_sizes_past_the_image_limit_are_refused(make_device, without, name, heads, depth, keys):
    device = make_device(limits={"image_size_2d": 64, "image_size_3d": 64}, without=without)
    need(device, path="image")
    q, k = halves((heads, depth, 4), (heads, depth, keys))
    with device.profile() as profile, pytest.raises(vkattn.UnsupportedError, match=f"{name} needs .*65.* 64 .*buffer"):
        kernels.qk_cross_pack1to4(q, k, path="image", device=device)
    assert not profile.records


def test_missing_features_are_named(make_device):
    device = make_device(without=["sampled_images", "storage_images", "fp16_storage", "fp16_arithmetic"])
    q, k = halves((1, 3, 4), (1, 3, 5))
    for option, feature in (
        ({"path": "image"}, "storage_images"),
        ({"precision": "fp16_storage"}, "fp16_storage"),
        ({"precision": "fp16_packed_arithmetic"}, "fp16_arithmetic"),
    ):
        with pytest.raises(vkattn.UnsupportedError, match=f"needs {feature}"):
            kernels.qk_cross_pack1to4(q, k, **option, device=device)


@pytest.mark.parametrize(("suffix", "keys"), [("", 65_529), ("_pack4to1", 65_529), ("_pack4", 52_416)])
def test_the_longest_sum_is_whole_and_a_longer_one_is_refused(make_device, suffix, keys):
    """At lavapipe's limit of loop iterations."""
    device = make_device(limits={"loop_iterations": 65_535})
    kernel = getattr(kernels, "qkv_cross" + suffix)
    ones = np.ones((1, 4, keys + 1), np.float32)
    assert (kernel(ones[..., 1:], ones[..., 1:], device=device) == keys).all()
    with pytest.raises(vkattn.UnsupportedError, match="loop iterations"):
        kernel(ones, ones, device=device)


@pytest.mark.once
@pytest.mark.parametrize(
    ("kernel", "shapes", "options", "message"),
    [
        ("qk_cross_pack1to4", [(1, 3, 6), (1, 3, 5)], {}, "q has q_len = 6"),
        ("qk_cross_pack4to1", [(1, 3, 4), (1, 3, 5)], {}, "q has head_dim = 3"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 2, 5)], {}, "k has shape"),
        ("qk_cross_pack1to4", [(1, 3, 4), (2, 3, 5)], {}, "k has shape"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 0)], {}, "non-empty"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5), (5,)], {}, "mask has shape"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5), (1, 1, 4, 5)], {}, "mask has shape"),
        ("qk_cross_pack1to4", [(2, 3, 4), (2, 3, 5), (3, 4, 5)], {}, "mask has shape"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5), (8, 5)], {}, "mask has shape"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5), (2, 5, 4)], {"packed": True}, "mask has q_len = 8"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5)], {"packed": True, "precision": "fp16_storage"}, "q is float32"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5)], {"precision": "fp16"}, "precision is 'fp16'"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5)], {"path": "texture"}, "path is 'texture'"),
        ("qk_cross_pack1to4", [(1, 3, 4), (1, 3, 5)], {"out": np.empty((1, 5, 4), np.float32)}, "out is"),
        ("qkv_cross_pack4", [(1, 6, 5), (1, 4, 5)], {}, "probs has q_len = 6"),
        ("qkv_cross_pack1to4", [(1, 6, 5), (1, 3, 5)], {}, "v has head_dim = 3"),
        ("qkv_cross", [(1, 6, 5), (1, 3, 4)], {}, "v has shape"),
    ],
)
def test_wrong_arguments_are_refused_before_any_dispatch(device, kernel, shapes, options, message):
    with device.profile() as profile, pytest.raises(vkattn.InvalidArgumentError, match=message):
        getattr(kernels, kernel)(*halves(*shapes), **options)
    assert not profile.records
