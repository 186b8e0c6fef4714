"""`attention(kernel="staged")` against the float64 reference, and the plans behind it."""

import dataclasses

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, kernels_in, normal, options_for, qkv
from hypothesis import given, settings
from hypothesis import strategies as st

import vkattn
from vkattn import reference
from vkattn.ports.mnn.budget import Sizes, obstacle, score_budget, slice_queries
from vkattn.ports.mnn.plan import LONG_PREFILL_FROM, plan_staged

STEPS = {
    "decode": {"rearrange_k", "rearrange_v", "matmul_qk_decode", "matmul_qkv_decode_b4"},
    "short": {"rearrange_q", "rearrange_k", "rearrange_v", "matmul_qk_div_mask_prefill", "matmul_qkv_prefill"},
    "long": {"rearrange_qkv", "staged_gemm_scores", "staged_gemm_context", "qkv_transpose_output"},
}
WIDE_DECODE = STEPS["decode"] ^ {"matmul_qkv_decode_b4", "matmul_qkv_decode_b8"}
MASK_STEPS = {"dense_mask", "rearrange_mask", "rearrange_mask_shortprefill", "staged_clear_values"}
QUERIES = {"decode": 1, "short": 9, "long": LONG_PREFILL_FROM + 2}
PREFILLS = ("short", "long")


def check(device, pipeline, q, k, v, **options):
    """The result, once it agrees with the reference and came from `pipeline`, or from any if that is None."""
    out = vkattn.to_device(np.full((*q.shape[:3], v.shape[3]), np.nan, q.dtype), device)
    with device.profile() as profile:
        got = vkattn.attention(q, k, v, out=out, kernel="staged", device=device, **options)
    ran = kernels_in(profile) - MASK_STEPS - {"copy"}
    pipelines = STEPS | {"wide decode": WIDE_DECODE}
    assert ran in [steps | {"staged_softmax"} for name, steps in pipelines.items() if pipeline in (name, None)]
    want = reference.attention(q, k, v, **options)
    if options.get("return_lse"):
        np.testing.assert_allclose(got[1], want[1], rtol=1e-5, atol=2e-5)
        want = want[0]
    assert_close(out.numpy(), want)
    return out.numpy()


@pytest.mark.parametrize("pipeline", STEPS)
@pytest.mark.parametrize(
    "dtype", [FP32, *(pytest.param(each, marks=pytest.mark.once) for each in (FP16, BF16))], ids=str
)
@pytest.mark.kompute
def test_each_pipeline_in_each_dtype_and_layout(device, pipeline, dtype):
    q, k, v = qkv(2, 4, 2, QUERIES[pipeline], 37, dtype=dtype)
    first = check(device, pipeline, q, k, v, causal=True)
    second = check(device, pipeline, *(array.swapaxes(1, 2) for array in (q, k, v)), causal=True, layout="bshd")
    np.testing.assert_array_equal(first, second.swapaxes(1, 2))


@pytest.mark.parametrize("pipeline", PREFILLS)
def test_hidden_rows_give_zeros_and_finite_masks_the_mean(device, pipeline):
    q, k, v = qkv(queries=QUERIES[pipeline], dtype=FP32)
    mask = np.zeros((q.shape[2], 21), FP32)
    mask[0], mask[1], mask[2, 1:] = -np.inf, np.finfo(FP32).min, -np.inf
    for options in ({}, {"bias": mask}):
        got = check(device, pipeline, q, k, v, mask=mask, **options)
        assert not got[:, :, 0].any()
        np.testing.assert_allclose(got[:, :, 1], v.mean(2), atol=1e-6)
    assert not check(device, pipeline, q, k, v, mask=mask == 0)[:, :, :2].any()


@pytest.mark.parametrize("pipeline", PREFILLS)
def test_slots_past_kv_lens_and_other_heads_may_hold_nan(device, pipeline):
    q, k, v = qkv(3, queries=QUERIES[pipeline], dtype=FP32)
    lengths = np.array([0, 6, 21])
    for array in (k, v):
        array[0], array[1, :, 6:] = np.nan, np.nan
    want = check(device, pipeline, q, k, v, kv_lens=lengths)
    q[2, 0] = k[2, 0] = v[2, 0] = want[2, 0] = np.nan
    np.testing.assert_array_equal(vkattn.attention(q, k, v, kv_lens=lengths, kernel="staged"), want)


@pytest.mark.once
@pytest.mark.parametrize("pipeline", STEPS)
def test_fp16_overflows_neither_scores_nor_sums(device, pipeline):
    q = np.full((1, 1, QUERIES[pipeline], 128), 100, FP16)
    k, v = (np.repeat(np.array(pair, FP16), 128).reshape(1, 1, 2, 128) for pair in ([100, 99], [1, 2]))
    assert (check(device, pipeline, q, k, v) == 1).all()
    v = np.full((1, 1, 4096, 8), 60_000, FP16)
    assert (check(device, pipeline, q[..., :8], v * 0, v) == 60_000).all()


@pytest.mark.once
@pytest.mark.parametrize("queries", [1, 5])
def test_a_cache_of_another_dtype(device, queries):
    q, k, v = qkv(2, 4, 2, queries, dim=16, dtype=FP16)
    cache = vkattn.KVCache(2, 2, 16, dtype="float16")
    cache.append(k, v, counts=[21, 8])
    got = cache.attend(q.astype(FP32), kernel="staged")
    assert_close(got, reference.attention(q, k, v, kv_lens=[21, 8], causal=True), FP32)
    quantized = vkattn.KVCache(2, 2, 32, dtype="q8_0")
    q, k, v = qkv(2, 4, 2, queries, dim=32)
    quantized.append(k, v)
    with pytest.raises(vkattn.UnsupportedError, match="q8_0"):
        quantized.attend(q, kernel="staged")


@pytest.mark.parametrize("q_offset", [-(2**28), -3, 2**28])
def test_far_positions(device, q_offset):
    check(device, "short", *qkv(dtype=FP32), q_offset=q_offset, window=(2**28 - 5, 2**40))


def test_softcap_of_large_scores(device):
    q, k, v = (np.array(values, FP32).reshape(1, 1, -1, 1) for values in ([1], [1e4, -1e4], [1, 0]))
    np.testing.assert_allclose(check(device, "short", q, k, v, softcap=1.0), 0.880797, rtol=1e-6)


@pytest.mark.once
@settings(max_examples=60)
@given(st.data())
def test_any_mix_of_options(data):
    queries, keys = data.draw(st.sampled_from([1, 2, 7, QUERIES["long"]])), data.draw(st.integers(1, 70))
    dim, value_dim = data.draw(st.sampled_from([(16, 16), (5, 5), (16, 7)]))
    options = data.draw(options_for(2, 4, queries, keys))
    q, k, v = qkv(2, 4, 2, queries, keys, dim, value_dim, dtype=FP32)
    check(vkattn.default_device(), None, q, k, v, return_lse=True, **options)


@pytest.mark.once
@pytest.mark.parametrize("pipeline", STEPS)
def test_a_small_device_takes_the_call_in_parts(make_device, pipeline):
    queries, keys = {"decode": (1, 900), "short": (70, 300), "long": (QUERIES["long"], 70)}[pipeline]
    device = make_device(limits={"buffer_range": 150_000, "workgroup_count": 20})
    options = {"sinks": normal(6), "return_lse": True}
    if pipeline != "decode":
        options |= {"mask": normal(2, 1, queries, keys) > -1, "bias": normal(6, 1, keys), "causal": True}
        options |= {"kv_lens": [keys, 50], "q_offset": [3, 40], "alibi_slopes": np.linspace(0.01, 0.1, 6)}
    check(device, pipeline, *qkv(2, 6, 3, queries, keys, dtype=FP32), **options)


@pytest.mark.once
def test_more_items_than_workgroups(device):
    v = np.broadcast_to(np.arange(70_000, dtype=FP32).reshape(-1, 1, 1, 1), (70_000, 1, 1, 8))
    np.testing.assert_array_equal(check(device, "wide decode", v * 0, v * 0, v), v)


@pytest.mark.once
@pytest.mark.parametrize("pipeline", ["decode", "short"])
def test_fp32_keeps_its_accuracy_over_250_000_keys(device, pipeline):
    q, k, v = qkv(heads=1, queries=QUERIES[pipeline], keys=250_000, dim=8, dtype=FP32)
    check(device, pipeline, q, k, v + 1)


@pytest.mark.parametrize("pipeline", STEPS)
def test_a_graph_reads_its_inputs_at_each_replay(device, pipeline):
    q, k, v = qkv(2, queries=QUERIES[pipeline], dtype=FP32)
    options = {} if pipeline == "decode" else {"mask": normal(21) > -1, "kv_lens": np.array([21, 9], np.int32)}
    tensors = [vkattn.to_device(array) for array in (q, k, v * 0)]
    resident = {name: vkattn.to_device(array) for name, array in options.items()}
    with device.capture() as graph:
        out = vkattn.attention(*tensors, causal=True, kernel="staged", **resident)
    device.upload(tensors[2].buffer, 0, v, FP32)
    graph.replay()
    assert_close(out.numpy(), reference.attention(q, k, v, causal=True, **options))


@pytest.mark.once
def test_a_graph_holds_one_slice_of_the_scores(make_device):
    device = make_device(limits={"buffer_range": 2**20})
    tensors = [vkattn.to_device(array, device) for array in qkv(heads=1, queries=4096, keys=4096, dim=8, dtype=FP32)]
    before = device.statistics().bytes_in_use
    with device.capture() as graph:
        vkattn.attention(*tensors, causal=True, kernel="staged")
    assert 2**20 < device.statistics().bytes_in_use - before < 6 * 2**20  # all the scores are 64 MiB
    del graph


@pytest.mark.parametrize(
    ("limits", "options", "message"),
    [
        ({}, {"block_table": [[0]], "kv_lens": [3]}, "block_table"),
        ({"loop_iterations": 210}, {}, "loop iterations"),
        ({"buffer_range": 2048}, {}, "binds at most"),
        ({"buffer_range": 16384}, {"mask": np.zeros((2, 64, 64), FP32)}, "a mask of more than"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_dispatch(make_device, limits, options, message):
    device = make_device(limits=limits)
    with device.profile() as profile, pytest.raises(vkattn.UnsupportedError, match=message):
        vkattn.attention(*qkv(queries=64, keys=64, dtype=FP32), kernel="staged", device=device, **options)
    assert not profile.records


@pytest.mark.once
@given(st.tuples(*[st.integers(1, most) for most in (70_000, 16, 32, 2**18, 2**18, 576)]), st.integers(16, 32))
def test_every_plan_fits_its_device(numbers, range_bits):
    batch, group_size, kv_heads, q_len, kv_len, dim = numbers
    limits = dataclasses.replace(vkattn.default_device().capabilities.limits, buffer_range=2**range_bits)
    capabilities = dataclasses.replace(vkattn.default_device().capabilities, limits=limits)
    sizes = Sizes(batch, group_size * kv_heads, kv_heads, q_len, kv_len, dim, dim)
    try:
        plan = plan_staged(capabilities, sizes, plain_scores=False)
    except vkattn.UnsupportedError:
        assert obstacle(limits, "short_prefill", Sizes(1, group_size, 1, q_len, kv_len, dim, dim))
        return
    part = dataclasses.replace(sizes, batch=plan.items, heads=group_size * plan.kv_heads, kv_heads=plan.kv_heads)
    assert obstacle(limits, plan.pipeline, part) is None
    queries = slice_queries(capabilities, part)
    assert queries * part.query_bytes <= score_budget(capabilities) or (queries, plan.items, plan.kv_heads) == (4, 1, 1)
