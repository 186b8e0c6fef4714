"""MNN's kernels beyond their goldens: the originals' defects, the calling convention, bad arguments and limits."""

import numpy as np
import pytest
from attention_cases import FP16, FP32, assert_close, kernels_in, normal

import vkattn
from vkattn import kernels, reference
from vkattn.ports.mnn.budget import sum_loops

PREFILLS = ("short_prefill", "long_prefill")


def ones(*shape, dtype=FP32):
    return np.ones(shape, dtype)


def to_c4(array):
    batch, tokens, heads, depth = array.shape
    rows = np.pad(array.reshape(batch * tokens, heads * depth), [(0, 0), (0, -heads * depth % 4)])
    return rows.reshape(batch * tokens, -1, 4).swapaxes(0, 1)


def from_c4(array, shape):
    return array.swapaxes(0, 1).reshape(shape[0] * shape[1], -1)[:, : shape[2] * shape[3]].reshape(shape)


def layer(tokens, dim=8, dtype=FP32, batch=2):
    return tuple(normal(batch, tokens, heads, dim, dtype=dtype, seed=seed) for seed, heads in enumerate((6, 3, 3)))


def test_sums_are_fp32_in_fp16_storage():
    values = ones(1, 1, 4096, 8, dtype=FP16)
    for kernel in (kernels.matmul_qkv_decode_b4, kernels.matmul_qkv_decode_b8):
        assert (kernel(np.full((1, 1, 4096), 2**-12, FP16), values) == 1).all()
    assert (kernels.matmul_qkv_prefill(np.full((1, 1, 4096, 4), 2**-12, FP16), values, q_len=3) == 1).all()


def test_fp16_scores_stay_finite():
    query_t = np.broadcast_to(np.array([300, -300, 1, 1], FP16), (1, 1, 8, 4))
    mask_t = np.broadcast_to(np.array([0, 0, -np.inf, -65504], FP16), (1, 4, 4))
    keys = np.full((1, 1, 8, 4), 300, FP16)
    scores = kernels.matmul_qk_div_mask_prefill(query_t, keys, mask_t, q_len=4, kv_len=4, scale=1)
    assert (scores == np.array([65504, -65504, -65504, 2400 - 65504], FP16)).all()


def test_int32_masks_move_exactly():
    mask = np.array([[[2**24 + 1, -(2**31), 0x7FC00001], [0x7F800001, 1, -1]]], np.int32)
    np.testing.assert_array_equal(kernels.rearrange_mask(mask)[:, :2, :3], mask)
    np.testing.assert_array_equal(kernels.rearrange_mask_shortprefill(mask)[:, :3, :2], mask.swapaxes(1, 2))


def test_specializing_bakes_the_sizes_in_and_changes_no_bit(device):
    query, keys = normal(2, 4, 7), normal(2, 2, 7, 12)
    with device.profile() as profile:
        pushed, baked = (kernels.matmul_qk_decode(query, keys, kv_len=9, specialize=flag) for flag in (False, True))
    assert [record.constants.get("kv_len", 0) for record in profile.records] == [0, 9]
    np.testing.assert_array_equal(pushed, baked)


@pytest.mark.parametrize("pipeline", ["decode", *PREFILLS])
def test_a_hidden_row_gives_the_mean_of_the_values(pipeline):
    q, k, v = layer(1 if pipeline == "decode" else 5, dtype=FP16)
    mask = np.zeros((1, q.shape[1], q.shape[1]), np.int32)
    got = kernels.staged_attention(q, k, v, pipeline=pipeline, mask=mask)
    assert_close(got, np.broadcast_to(v.astype(float).mean(1, keepdims=True).repeat(2, axis=2), q.shape))


@pytest.mark.once
@pytest.mark.parametrize("pipeline", PREFILLS)
@pytest.mark.parametrize(("mode", "dtype"), [("causal", FP32), ("add", FP32), ("set", FP16)])
def test_pipelines_in_slices_with_odd_sizes_and_short_masks_per_item(make_device, pipeline, mode, dtype):
    device = make_device(limits={"buffer_range": 100_000, "workgroup_count": 3})
    q, k, v = layer(50, dim=5, dtype=dtype)
    mask = {"causal": None, "add": normal(2, 50, 43), "set": (normal(2, 50, 43) > 0).astype(np.int32)}[mode]
    caches = np.zeros((2, 3, 5, 51), dtype), np.zeros((2, 3, 51, 5), dtype)
    with device.profile() as profile:
        got = kernels.staged_attention(
            q, k, to_c4(v), *caches, pipeline=pipeline, mask=mask, value_c4=True, attention_c4=True, device=device
        )
    if mask is not None:
        mask = np.pad(mask if mode == "add" else mask != 0, [(0, 0), (0, 0), (7, 0)], constant_values=mode == "set")
        mask = mask[:, None]
    assert_close(from_c4(got, q.shape), reference.attention(q, k, v, mask=mask, causal=mask is None, layout="bshd"))
    np.testing.assert_array_equal(caches[0], np.pad(k.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 1)]))
    np.testing.assert_array_equal(caches[1][:, :, :50], v.swapaxes(1, 2))
    assert "staged_softmax" in kernels_in(profile)


def test_decode_honours_the_batch_a_mask_and_c4(device):
    q, k, v = layer(6)
    mask = normal(2, 1, 6)
    caches = [vkattn.to_device(np.full(shape, np.nan, FP32)) for shape in ((2, 3, 8, 8), (2, 3, 8, 8))]
    kernels.rearrange_k(k[:, :5], caches[0])
    kernels.rearrange_v(v[:, :5], caches[1])
    q, last = q[:, 5:], (k[:, 5:], v[:, 5:])
    got = kernels.staged_attention(q, *last, *caches, pipeline="decode", past_len=5, mask=mask, attention_c4=True)
    assert_close(from_c4(got, q.shape), reference.attention(q, k, v, mask=mask[:, None], layout="bshd"))


def test_results_have_the_kind_of_the_first_array(device):
    query = normal(1, 4, 2, 8)
    want = query.transpose(0, 2, 3, 1)
    resident, wide = kernels.rearrange_q(vkattn.to_device(query)), kernels.rearrange_q(query.astype(float))
    assert isinstance(resident, vkattn.Tensor) and wide.dtype == np.float64
    out = np.empty(want.shape[::-1], FP32).T
    assert kernels.rearrange_q(query, out=out) is out
    for got in (resident.numpy(), wide, out):
        np.testing.assert_array_equal(got, want)


@pytest.mark.once
def test_torch_tensors_come_back_and_are_updated_in_place():
    torch = pytest.importorskip("torch")
    key, cache = torch.randn(1, 2, 2, 8), torch.zeros(1, 2, 8, 4)
    assert kernels.rearrange_k(key, cache, past_len=1) is cache
    assert torch.equal(cache[..., 1:3], key.permute(0, 2, 3, 1))
    assert torch.equal(kernels.rearrange_q(key)[..., :2], cache[..., 1:3])


Q, KV, KEYS, VALUES = ones(1, 4, 2, 8), ones(1, 4, 1, 8), ones(1, 1, 8, 6), ones(1, 1, 6, 8)
QUERY_T = ones(1, 2, 8, 4)
READ_ONLY = np.broadcast_to(KEYS, KEYS.shape)


def scores(*arrays, **options):
    return kernels.matmul_qk_div_mask_prefill(QUERY_T, KEYS, *arrays, **{"q_len": 4, "kv_len": 4, **options})


def attend(*caches, pipeline="short_prefill", **options):
    return kernels.staged_attention(Q, KV, KV, *caches, pipeline=pipeline, **options)


BAD_CALLS = {
    "kv_heads must divide": lambda: kernels.rearrange_qkv(Q, ones(1, 4, 3, 8), ones(1, 4, 3, 8)),
    "tile_q is 6": lambda: kernels.rearrange_qkv(Q, KV, KV, tile_q=6),
    "value_cache is None": lambda: kernels.rearrange_qkv(Q, KV, KV, KEYS),
    "key is float16": lambda: kernels.rearrange_qkv(Q, KV.astype(FP16), KV),
    "out is ndarray": lambda: kernels.rearrange_qkv(Q, KV, KV, out=Q),
    "query is int32": lambda: kernels.rearrange_q(Q.astype(np.int32)),
    "non-empty": lambda: kernels.rearrange_q(Q[:, :0]),
    "out is float32": lambda: kernels.rearrange_q(Q, out=ones(3)),
    "out overlaps query": lambda: kernels.rearrange_q(Q, out=Q.reshape(1, 2, 8, 4)),
    "mask is bool": lambda: kernels.rearrange_mask(ones(1, 2, 2, dtype=bool)),
    "mask has shape": lambda: kernels.rearrange_mask_shortprefill(ones(2, 2)),
    "head_dim is 9": lambda: kernels.qkv_transpose_output(QUERY_T, q_len=4, head_dim=9),
    "the cache has 6 slots": lambda: kernels.rearrange_k(KV, KEYS, past_len=3),
    "past_len is -1": lambda: kernels.rearrange_v(KV, VALUES, past_len=-1),
    "key_cache is read-only": lambda: kernels.rearrange_k(KV, READ_ONLY),
    "decode variant takes one": lambda: kernels.rearrange_k(KV, KEYS, prefill=False),
    "value has shape": lambda: kernels.rearrange_v(ones(3, 4, 4), VALUES, value_c4=True),
    "kv_len is 7": lambda: scores(kv_len=7),
    "q_len is 5": lambda: scores(q_len=5),
    "mask_len is 5": lambda: scores(ones(1, 8, 4), mask_len=5),
    "mask_mode is 'upper'": lambda: scores(mask_mode="upper"),
    "mask_mode is 'add'": lambda: scores(mask_mode="add"),
    "mask_mode is 'causal'": lambda: scores(ones(1, 4, 4), mask_mode="causal"),
    "mask_t is float32": lambda: scores(ones(1, 4, 4), mask_mode="set"),
    "the first 1 or batch": lambda: scores(ones(2, 4, 4)),
    "scale is nan": lambda: scores(scale=float("nan")),
    "head_dim = 7": lambda: kernels.matmul_qk_decode(ones(1, 2, 7), KEYS, kv_len=4),
    "probs has 7 keys": lambda: kernels.matmul_qkv_prefill(ones(1, 2, 7, 4), VALUES, q_len=4),
    "unroll is 0": lambda: kernels.matmul_qkv_decode_b8(ones(1, 2, 4), VALUES, unroll=0),
    "pipeline is 'fast'": lambda: attend(pipeline="fast"),
    "pipeline is 'decode'": lambda: attend(pipeline="decode"),
    "takes no past_len": lambda: attend(KEYS, VALUES, pipeline="long_prefill", past_len=1),
    "past_len is 2": lambda: attend(past_len=2),
    "mask has 5 columns": lambda: attend(mask=ones(1, 4, 5)),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_refused_before_any_dispatch(device, message):
    with device.profile() as profile, pytest.raises(vkattn.InvalidArgumentError, match=message):
        BAD_CALLS[message]()
    assert not profile.records


def test_a_grid_is_split_at_the_workgroup_limit(make_device):
    device = make_device(limits={"workgroup_count": 2})
    query = normal(3, 40, 2, 32)
    with device.profile() as profile:
        np.testing.assert_array_equal(kernels.rearrange_q(query, device=device), query.transpose(0, 2, 3, 1))
    assert len(profile.records) == 4


def test_the_longest_sum_that_lavapipe_allows_is_whole(make_device):
    device = make_device(limits={"loop_iterations": 65_535})
    keys = max(count for count in range(250_000, 2**18) if sum_loops(count) <= 65_535)
    probs, values = ones(1, 1, keys + 4, 4), ones(1, 1, keys + 4, 4)
    assert (kernels.matmul_qkv_prefill(probs[:, :, :keys], values, q_len=4, device=device) == keys).all()
    assert (kernels.matmul_qkv_decode_b4(probs[:, :, :keys, 0], values, unroll=4, device=device) == keys).all()
    with pytest.raises(vkattn.UnsupportedError, match="loop iterations"):
        kernels.matmul_qkv_prefill(probs, values, q_len=4, device=device)


@pytest.mark.parametrize("limits", [{"loop_iterations": 205}, {"buffer_range": 4096}])
def test_a_pipeline_that_cannot_finish_does_not_start(make_device, limits):
    device = make_device(limits=limits)
    with device.profile() as profile, pytest.raises(vkattn.UnsupportedError, match="long_prefill pipeline"):
        kernels.staged_attention(*layer(5), pipeline="long_prefill", device=device)
    assert not profile.records
