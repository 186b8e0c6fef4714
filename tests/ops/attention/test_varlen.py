"""`attention_varlen`: each packed sequence gives what it would alone, whatever the device finds in the lengths."""

import numpy as np
import pytest
from attention_cases import (
    BF16,
    FP16,
    FP32,
    HELPERS,
    assert_close,
    dtypes_of,
    kernels_in,
    normal,
    on_gpu,
    once,
    refused,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import vkattn
from vkattn import reference

HEADS, KV_HEADS = 4, 2


def starts(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def packed(q_lens, kv_lens=None, dtype=FP16, dim=8, heads=HEADS, kv_heads=KV_HEADS):
    kv_lens = q_lens if kv_lens is None else kv_lens
    q = normal(sum(q_lens), heads, dim, dtype=dtype, seed=1)
    k, v = (normal(sum(kv_lens), kv_heads, dim, dtype=dtype, seed=seed) for seed in (2, 3))
    return q, k, v, starts(q_lens), starts(kv_lens)


def pools(kv_lens, page_size, dtype=FP16, dim=8):
    """(k, v, block_table): shuffled pages, with NaN in every slot that is not in use."""
    width = -(-max(kv_lens) // page_size)
    table = np.random.default_rng(0).permutation(len(kv_lens) * width).reshape(-1, width)
    k, v = (normal(table.size, page_size, KV_HEADS, dim, dtype=dtype, seed=seed) for seed in (2, 3))
    unused = np.empty((table.size, page_size), bool)
    unused[table] = (np.arange(width * page_size) >= np.array(kv_lens)[:, None]).reshape(-1, width, page_size)
    k[unused] = v[unused] = np.nan
    return k.swapaxes(1, 2), v.swapaxes(1, 2), table


def check(device, kernel, q, k, v, *cu_seqlens, on_device=False, **options):
    """Returns the kernels that ran, but for their helpers."""
    out = vkattn.to_device(np.full((*q.shape[:2], v.shape[-1]), np.nan, q.dtype), device)
    lengths = [vkattn.to_device(each, device) if on_device else each for each in cu_seqlens]
    with device.profile() as profile:
        _, lse = vkattn.attention_varlen(q, k, v, *lengths, **options, return_lse=True, out=out, kernel=kernel)
    options.pop("max_seqlen_k", None)
    want, want_lse = reference.attention_varlen(q, k, v, *cu_seqlens, **options, return_lse=True)
    assert_close(out.numpy(), want)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5)
    return kernels_in(profile) - HELPERS


def every_option(sequences):
    return {
        "causal": True,
        "window": (50, None),
        "softcap": 5.0,
        "sinks": normal(HEADS, seed=6),
        "alibi_slopes": np.abs(normal(sequences, HEADS)) / 16,
        "scale": 0.3,
    }


MIXED = [37, 0, 1, 1, 70, 3, 0, 1, 2], [37, 5, 90, 0, 140, 1, 0, 1, 33]


@pytest.mark.subgroups
@pytest.mark.parametrize("on_device", [False, True])
def test_prompts_chunks_single_tokens_and_empty_sequences(device, fused, on_device):
    assert check(device, fused, *packed(*MIXED), causal=True, on_device=on_device) == {fused}


def test_auto_gives_single_tokens_to_decode(device):
    prefill = "coopmat" if "cooperative_matrix" in device.capabilities.features else "portable"
    assert check(device, "auto", *packed(*MIXED), causal=True) == {"decode", prefill}
    assert check(device, "auto", *packed([1, 0, 1], [9, 3, 40]), causal=True) == {"decode"}
    assert check(device, "auto", *packed([20, 31]), causal=True) == {prefill}


@pytest.mark.once
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_other_dtypes(device, dtype):
    check(device, "auto", *packed(*MIXED, dtype), causal=True, on_device=True)


@pytest.mark.once
@pytest.mark.kompute
def test_every_option(device):
    q_offset = np.array([0, 0, 60, 0, -3, 5, 0, 0, 100])
    check(device, "auto", *packed(*MIXED), **every_option(9), q_offset=q_offset, kv_lens=np.minimum(MIXED[1], 80))
    check(device, "auto", *packed(*MIXED), **every_option(9), q_offset=0)


@pytest.mark.once
@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([0, 1, 1, 2, 15, 16, 17, 50]), st.integers(0, 99)), min_size=1, max_size=6))
def test_any_lengths(device, lengths):
    arrays = packed(*zip(*lengths, strict=True))
    if len(arrays[0]):
        check(device, "auto", *arrays, causal=len(lengths) % 2 == 0, on_device=True)


@pytest.mark.once
def test_more_sequences_than_the_list_has_invocations(device):
    check(device, "auto", *packed(np.random.default_rng(0).integers(0, 5, 700).tolist()), causal=True, on_device=True)


@pytest.mark.parametrize(
    ("page_size", "q_dtype", "pool_dtype"),
    [(1, FP16, FP16), once(5, FP32, BF16), on_gpu(16, BF16, FP16), on_gpu(64, FP16, FP32), on_gpu(3, FP16, BF16)],
)
def test_pages_of_any_size_and_dtype(device, page_size, q_dtype, pool_dtype):
    q, *_, cu_seqlens, _ = packed(*MIXED, q_dtype)
    k, v, table = pools(MIXED[1], page_size, pool_dtype)
    want = reference.attention_varlen(q, k, v, cu_seqlens, block_table=table, kv_lens=MIXED[1], causal=True)
    for layout, arrays in (("bhsd", (k, v)), ("bshd", (k.swapaxes(1, 2), v.swapaxes(1, 2)))):
        options = {"block_table": table, "kv_lens": MIXED[1], "causal": True, "layout": layout, "device": device}
        assert_close(vkattn.attention_varlen(q, *arrays, cu_seqlens, **options), want)


@pytest.mark.once
@pytest.mark.parametrize("queries", [1, 9])
def test_one_long_sequence_is_shared_out(device, monkeypatch, queries):
    shapes = []
    planner = vkattn.ops.attention.listed.list_shape

    def on_a_larger_device(capabilities, *rest):
        shapes.append(planner(type(capabilities)(**{**vars(capabilities), "compute_units": 16}), *rest))
        return shapes[-1]

    monkeypatch.setattr(vkattn.ops.attention.listed, "list_shape", on_a_larger_device)
    check(device, "auto", *packed([queries] * 4, [30, 3000, 0, 700]), causal=True, on_device=True)
    assert all(shape.workgroups > 1 for shape in shapes)


@pytest.mark.once
@pytest.mark.parametrize(
    "limits",
    [
        {"workgroup_count": (6, 99, 99)},
        {"workgroup_count": (999, 1, 1)},
        {"submission_work": 100_000},
        {"buffer_range": 4096},
        {"loop_iterations": 2100},
    ],
    ids=str,
)
def test_cuts_keep_every_option(make_device, limits):
    device = make_device(limits=limits, without=["cooperative_matrix"] * ("loop_iterations" in limits))
    check(device, "auto", *packed(*MIXED), **every_option(9), on_device=True)


@pytest.mark.once
def test_a_pool_past_the_buffer_range(make_device):
    q, *_, cu_seqlens, _ = packed(*MIXED)
    k, v, table = pools(MIXED[1], 16)
    device = make_device(limits={"buffer_range": 16384})
    check(device, "decode", q, k, v, cu_seqlens, block_table=table, kv_lens=MIXED[1], causal=True)


def test_a_replay_serves_a_new_batch(device):
    q, k, v, *lengths = (vkattn.to_device(array, device) for array in packed(*MIXED))
    with device.capture() as graph:
        out, lse = vkattn.attention_varlen(q, k, v, *lengths, causal=True, return_lse=True, max_seqlen_k=8)
    for q_lens, kv_lens in (MIXED, ([1] * 9, [30] * 9), ([100, 0, 0, 0, 1, 0, 0, 0, 0], [300, 0, 0, 0, 7, 0, 0, 0, 0])):
        for tensor, new in zip(lengths, (q_lens, kv_lens), strict=True):
            vkattn.to_device(starts(new), out=tensor)
        graph.replay()
        arrays = (q.numpy(), k.numpy(), v.numpy(), starts(q_lens), starts(kv_lens))
        want, want_lse = reference.attention_varlen(*arrays, causal=True, return_lse=True)
        assert_close(out.numpy(), want)
        assert not out.numpy()[sum(q_lens) :].any()
        np.testing.assert_allclose(lse.numpy(), want_lse, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize(
    "wild", [[0, 9, 30, 0, 0], [5, 20, 10, 35, 99], [-7, 2**31 - 1, -(2**31), 3, 4], [40, 40, 40, 40, 40]], ids=str
)
def test_lengths_on_the_device_are_clamped(device, wild):
    q, k, v, *_ = packed([40])
    wild = np.array(wild, np.int32)
    got = vkattn.attention_varlen(q, k, v, vkattn.to_device(wild, device), causal=True)
    rows, keys = np.maximum.accumulate(wild.clip(0, 40)), wild.clip(0, 40)
    want = np.zeros(q.shape)
    for i in range(4):
        own = (k[keys[i] : keys[i + 1]], v[keys[i] : keys[i + 1]])
        lengths = ([0, rows[i + 1] - rows[i]], [0, len(own[0])])
        want[rows[i] : rows[i + 1]] = reference.attention_varlen(q[rows[i] : rows[i + 1]], *own, *lengths, causal=True)
    assert_close(got, want)


def test_nothing_to_do(device):
    q, k, v, cu_q, cu_k = packed([3, 2], [0, 0])
    assert not vkattn.attention_varlen(q, k, v, cu_q, cu_k, device=device).any()
    out, lse = vkattn.attention_varlen(q[:0], k, v, [0], return_lse=True, device=device)
    assert (out.shape, lse.shape) == ((0, HEADS, 8), (HEADS, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_real_sizes(device, fused, dim):
    q_lens, kv_lens = [700, 1, 130, 1, 16, 257], [700, 5000, 2000, 77, 16, 257]
    for dtype in dtypes_of(device, fused):
        check(device, fused, *packed(q_lens, kv_lens, dtype, dim, 8, 2), causal=True, on_device=True)


@pytest.mark.once
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [1, 4, 9]}, "cu_seqlens_q goes from 1 to 9; it must go from 0 to the 9 tokens of q"),
        ({"cu_seqlens_q": [0, 4, 8]}, "cu_seqlens_q goes from 0 to 8"),
        ({"cu_seqlens_q": [0, 10, 9]}, r"cu_seqlens_q\[2\] is 9, after 10"),
        ({"cu_seqlens_q": np.array([0, 10, 9], np.uint8)}, "must never fall"),
        ({"cu_seqlens_q": [0.0, 9.0]}, "cu_seqlens_q is float64"),
        ({"cu_seqlens_q": [[0, 9]]}, "cu_seqlens_q has shape"),
        ({"cu_seqlens_k": [0, 9]}, "cu_seqlens_k has 2 entries and cu_seqlens_q 3"),
        ({"k": normal(7, 2, 8, dtype=FP16), "v": normal(7, 2, 8, dtype=FP16)}, "cu_seqlens_k is missing"),
        ({"q": normal(1, 9, 4, 8, dtype=FP16)}, "three axes.*call attention"),
        ({"k": normal(9, 2, 8)}, "k is float32 and q is float16"),
        ({"kv_lens": [5, 5]}, r"kv_lens\[0\] is 5, but that sequence has 4 rows"),
        ({"max_seqlen_k": -1}, "max_seqlen_k is -1"),
        ({"alibi_slopes": np.ones((3, 4))}, r"or \(2, 4\)"),
        ({"mask": np.ones((9, 9), bool)}, "pass mask_mod"),
        ({"softmax_scale": 1.0}, "pass scale"),
    ],
)
def test_bad_arguments(device, change, message):
    q, k, v, cu_seqlens, _ = packed([4, 5])
    with refused(device, message):
        vkattn.attention_varlen(**{"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens, **change}, device=device)


@pytest.mark.once
@pytest.mark.parametrize(
    ("keyword", "advice"),
    [("is_causal", "causal=True"), ("attn_mask", "pass mask"), ("softmax_scale", "pass scale"), ("x", "attention$")],
)
def test_attention_points_others_keywords_to_ours(device, keyword, advice):
    q = normal(1, 1, 2, 8)
    with refused(device, f"{keyword} is not an argument.*{advice}", TypeError):
        vkattn.attention(q, q, q, **{keyword: 1}, device=device)
    with refused(device, "attention_varlen"):
        vkattn.attention(q[0], q[0], q[0], device=device)
