"""`attention(kernel="cross")` and `"cross_image"`."""

import dataclasses

import numpy as np
import pytest
from device_features import needs
from hypothesis import given
from hypothesis import strategies as st
from made_up_devices import DEVICES

import vkattn
from vkattn import reference
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32
from vkattn.integers import ceil_div, round_up
from vkattn.ports.ncnn.plan import SCRATCH_BYTES, CrossProblem, ncnn_packs, plan_cross

LOWEST = np.finfo(np.float32).min


@pytest.fixture(params=["cross", "cross_image"])
def kernel(request, device):
    if request.param == "cross_image":
        needs(device, "storage_images")
    return request.param


def inputs(batch=2, heads=4, kv_heads=2, queries=7, keys=13, depth=10, value_depth=6, dtype=FLOAT32):
    random = np.random.default_rng(0)
    shapes = (batch, heads, queries, depth), (batch, kv_heads, keys, depth), (batch, kv_heads, keys, value_depth)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def check(arrays, kernel, device=None, **options):
    got = vkattn.attention(*arrays, kernel=kernel, device=device, **options)
    assert got.dtype == arrays[0].dtype
    assert reference.relative_error(got, reference.attention(*arrays, **options)) <= reference.TOLERANCES[got.dtype]
    return got


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
def test_each_dtype_and_layout(kernel, dtype):
    arrays = inputs(value_depth=5, dtype=dtype)
    check(arrays, kernel, causal=True)
    check([np.ascontiguousarray(array.swapaxes(1, 2)) for array in arrays], kernel, layout="bshd")


@pytest.mark.parametrize(
    "options",
    [
        {"scale": -0.7},
        {"causal": True, "q_offset": 0},
        {"causal": True, "q_offset": np.array([-3, 2])},
        {"window": (2, 1)},
        {"mask": noise(7, 13) > 0},
        {"mask": noise(2, 1, 1, 13) > 0, "causal": True},
        {"mask": noise(4, 7, 13), "bias": noise(2, 1, 7, 1)},
        {"mask": np.where(noise(2, 4, 7, 13) > 0, 0, -np.inf)},
        {"alibi_slopes": noise(4)},
    ],
    ids=lambda options: "+".join(options),
)
def test_options(kernel, options):
    check(inputs(), kernel, **options)


@pytest.mark.parametrize(
    "sizes", [{"queries": 1, "keys": 300}, {"queries": 70, "keys": 1}, {"depth": 1, "value_depth": 1}, {"depth": 576}]
)
def test_sizes(kernel, sizes):
    check(inputs(**sizes), kernel, causal=True)


def test_the_ported_shader_does_the_work(device, kernel):
    with device.profile() as profile:
        check(inputs(depth=64), kernel)
    steps = [record.kernel for record in profile.records if "pack" not in record.kernel or "qk" in record.kernel]
    assert [step.split(".")[0] for step in steps] == ["qk_cross_pack1to4", "cross_softmax4", "qkv_cross_pack4"]
    assert all(step.endswith("image" if kernel == "cross_image" else "buffer") for step in steps)


def test_hidden_rows_are_zero_and_the_lowest_mask_hides_nothing(kernel):
    q, k, v = inputs(heads=2)
    mask = np.zeros((7, 13), np.float32)
    mask[0], mask[1], mask[2, 1:] = -np.inf, LOWEST, LOWEST
    got = vkattn.attention(q, k, v, mask=mask, kernel=kernel)
    assert (got[:, :, 0] == 0).all()
    np.testing.assert_allclose(got[:, :, 1], v.mean(axis=2), atol=1e-6)
    np.testing.assert_allclose(got[:, :, 2], v[:, :, 0], rtol=1e-6)


def test_fp16_overflows_nowhere(kernel):
    q = np.full((1, 1, 1, 128), 100, np.float16)
    k, v = (np.repeat(np.array(pair, np.float16).reshape(1, 1, 2, 1), 128, axis=3) for pair in ((100, 99), (1, 2)))
    assert (vkattn.attention(q, k, v, kernel=kernel) == 1).all()
    large = np.full((1, 1, 2048, 8), 60_000, np.float16)
    assert (vkattn.attention(0 * large[:, :, :1], 0 * large, large, kernel=kernel) == 60_000).all()


def test_nan_stays_in_its_head(kernel):
    q, k, v = inputs(heads=2)
    clean = vkattn.attention(q, k, v, kernel=kernel)
    k[0, 1, 3, 0] = v[1, 0, 5] = np.nan
    got = vkattn.attention(q, k, v, kernel=kernel)
    assert np.isnan(got[0, 1]).all() and np.isnan(got[1, 0]).all()
    np.testing.assert_array_equal(got[[0, 1], [0, 1]], clean[[0, 1], [0, 1]])


@pytest.mark.parametrize(
    "limits",
    [
        {"buffer_range": 2048},
        {"workgroup_count": 3},
        {"submission_work": 12_000},
        {"submission_work": 30_000},
        {"image_size_2d": 20, "image_size_3d": 20},
    ],
    ids=str,
)
def test_work_is_cut_to_fit(make_device, kernel, limits):
    """The heads of "bshd" are spread over all of an item."""
    device = make_device(limits=limits)
    arrays = [np.ascontiguousarray(a.swapaxes(1, 2)) for a in inputs(batch=2, heads=6, queries=27, keys=13)]
    tensors = [vkattn.to_device(array, device) for array in arrays]
    options = {"causal": True, "layout": "bshd", "mask": noise(6, 1, 13)}
    with device.profile() as profile:
        got = vkattn.attention(*tensors, kernel=kernel, **options).numpy()
    assert reference.relative_error(got, reference.attention(*arrays, **options)) <= 1e-5
    pieces = sum(record.kernel.startswith("qk_cross") for record in profile.records)
    assert pieces > 1 or (kernel == "cross" and "image_size_2d" in limits)


@pytest.mark.once
def test_seventy_thousand_items(kernel, device):
    if kernel == "cross_image" and device.capabilities.type == "software":
        pytest.skip("slow without a GPU")
    zeros = np.zeros((70_000, 1, 1, 8), np.float32)
    v = zeros + np.arange(70_000, dtype=np.float32).reshape(-1, 1, 1, 1)
    np.testing.assert_array_equal(vkattn.attention(zeros, zeros, v, kernel=kernel), v)


def test_a_graph_holds_the_scores_of_one_piece(make_device, kernel):
    device = make_device(limits={"submission_work": 2**20})
    arrays = inputs(batch=1, heads=1, kv_heads=1, queries=512, keys=512, depth=8, value_depth=8)
    q, k, v = (vkattn.to_device(array, device) for array in (0 * arrays[0], *arrays[1:]))
    with device.capture() as graph:
        out = vkattn.attention(q, k, v, causal=True, kernel=kernel)
    assert device.statistics().bytes_in_use < 1.5 * 512 * 512 * 4  # four whole arrays of scores would be 4
    device.upload(q.buffer, 0, arrays[0], FLOAT32)
    graph.replay()
    assert reference.relative_error(out.numpy(), reference.attention(*arrays, causal=True)) <= 1e-5


def test_storage_images_alone_serve(make_device):
    device = make_device(without=["sampled_images"])
    needs(device, "storage_images")
    check(inputs(), "cross_image", device, mask=noise(2, 4, 7, 13))


@pytest.mark.parametrize(
    ("limits", "options", "message"),
    [
        ({}, {"softcap": 2.0}, "softcap"),
        ({}, {"sinks": noise(4)}, "sinks"),
        ({}, {"return_lse": True}, "return_lse"),
        ({}, {"kv_lens": [3, 4]}, "kv_lens"),
        ({"loop_iterations": 40}, {}, "loop iterations"),
        ({"buffer_range": 512}, {}, "bytes in one binding"),
    ],
)
def test_refusals_come_before_any_dispatch(make_device, kernel, limits, options, message):
    device = make_device(limits=limits)
    with device.profile() as profile, pytest.raises(vkattn.UnsupportedError, match=message):
        vkattn.attention(*inputs(), kernel=kernel, device=device, **options)
    assert not profile.records


def test_more_keys_than_an_image_is_wide_are_refused(device):
    needs(device, "storage_images")
    keys = max(device.capabilities.limits.image_size_2d, device.capabilities.limits.image_size_3d) + 1
    with pytest.raises(vkattn.UnsupportedError, match=f"{keys:,} texels along an image's axis"):
        vkattn.attention(*inputs(keys=keys), kernel="cross_image")


@pytest.mark.once
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (100_000, 9, 9, 100_000, 100_000, 576, 576))),
    buffer_range=st.sampled_from([2**16, 2**27, 2**32 - 1]),
    side=st.sampled_from([None, 256, 16_384]),
    capabilities=st.sampled_from(DEVICES),
)
def test_no_piece_exceeds_a_limit(sizes, buffer_range, side, capabilities):
    batch, kv_heads, group, *rest = sizes
    problem = CrossProblem(batch, kv_heads * group, group, *rest)
    limits = dataclasses.replace(capabilities.limits, buffer_range=buffer_range, workgroup_count=(65_535,) * 3)
    packs, keys, depth = ncnn_packs(problem), problem.kv_len, max(problem.head_dim, problem.value_dim)
    try:
        piece = plan_cross(dataclasses.replace(capabilities, limits=limits), problem, packs, side)
    except vkattn.UnsupportedError:
        assert keys > 60_000 or max(keys, depth) > (side or 2**31) or 4 * max(depth, 4) * max(keys, 4) > 60_000
        return
    matrices, rows = piece.items * piece.heads, piece.queries // packs.queries
    assert piece.queries == round_up(piece.queries, packs.queries)
    assert piece.heads % group == 0 or group % piece.heads == 0
    assert piece.items == 1 or piece.heads == problem.heads
    assert max(matrices, rows) <= 65_535
    scratch = max(SCRATCH_BYTES, capabilities.compute_units * 2**20 * (capabilities.type == "discrete"))
    assert 4 * matrices * piece.queries * keys <= min(scratch, limits.binding_reach)
    assert 4 * matrices * depth * max(piece.queries, keys) <= limits.binding_reach
    heights = (rows, ceil_div(problem.head_dim, packs.depth), ceil_div(problem.value_dim, packs.values))
    assert side is None or max(piece.queries, keys, matrices * max(heights)) <= side
