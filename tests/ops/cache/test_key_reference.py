"""A quantized cache keeps its accuracy when channels of the keys have a large constant part."""

from pathlib import Path

import numpy as np
import pytest
from attention_cases import FP16, FP32, every_option, normal, on_gpu, once, qkv
from cache_cases import keys_as_stored

import vkattn
from vkattn import reference

LIMIT = 0.012  # on unit-variance keys with no constant, the error is about 0.008


def biased(batch=2, keys=40, queries=1, dim=40, seed=0):
    """Each item and head has its own constants, of some hundreds, in a tenth of the channels."""
    q, k, v = qkv(batch, 4, 2, queries, keys, dim, dtype=FP32)
    constants = 300 * normal(batch, 2, 1, dim, seed=seed) * (np.arange(dim) % 10 == seed)
    return q, k + constants, v


def new_cache(device, k, dtype="q8_0", **options):
    return vkattn.KVCache(*k.shape[:2], k.shape[3], dtype=dtype, device=device, **options)


def assert_accurate(cache, q, k, v, **options):
    want = reference.attention(q, k, v, kv_lens=cache.lengths, **{"causal": True, **options})
    assert reference.relative_error(cache.attend(q, **options), want) < LIMIT


def test_token_by_token_is_accurate_at_every_length_and_equals_one_append(device):
    q, k, v = biased()
    stepped, whole = new_cache(device, k), new_cache(device, k)
    whole.append(k, v)
    for token in range(k.shape[2]):
        stepped.append(k[:, :, token, None], v[:, :, token, None])
        assert_accurate(stepped, q, k, v)
    assert np.array_equal(stepped.attend(q), whole.attend(q))


@pytest.mark.once
@pytest.mark.parametrize("keys", [40, 1100], ids=["whole", "split"])
@pytest.mark.parametrize(
    ("kernel", "dtype", "queries"),
    [("decode", FP32, 2), on_gpu("decode", FP16, 1), ("auto", FP16, 20), on_gpu("portable", FP32, 20)],
)
def test_the_options_that_need_true_scores(device, kernel, dtype, queries, keys):
    """q is small in the constants' channels, so they shift the scores by about 2, which softcap and sinks feel."""
    q, k, v = biased(keys=keys, queries=queries)
    q = (q / np.where(np.arange(40) % 10, 1, 50)).astype(dtype)
    cache = new_cache(device, k)
    cache.append(k, v)
    for options in ({"sinks": normal(4) + 4, "causal": True}, every_option(2, 4, queries, keys)):
        got, lse = cache.attend(q, return_lse=True, kernel=kernel, **options)
        assert reference.relative_error(got, reference.attention(q, k, v, **options)) < LIMIT
        _, want_lse = reference.attention(q, keys_as_stored(k, "q8_0"), v, return_lse=True, **options)
        np.testing.assert_allclose(lse, want_lse, atol=2e-3)


@pytest.mark.parametrize("first", [1e4, -1e4, 0, np.nan])
def test_an_odd_first_key_spoils_no_other(device, first):
    q, k, v = biased()
    cache = new_cache(device, k)
    odd = k.copy()
    odd[:, :, 0] = first
    cache.append(odd[:, :, :1], v[:, :, :1])
    cache.append(odd[:, :, 1:], v[:, :, 1:])
    assert_accurate(cache, q, k, v, mask=np.arange(40) > 0)


def test_zeros_that_pad_the_start_are_passed_over(device):
    q, k, v = biased()
    k[:, :, :12] = 0
    cache = new_cache(device, k)
    cache.append(k, v)
    assert_accurate(cache, q, k, v, mask=np.arange(40) >= 12)


@pytest.mark.parametrize("limits", [{}, once({"buffer_range": 4096}), once({"workgroup_count": (99, 1, 1)})], ids=str)
def test_ragged_appends_reordering_growth_and_reuse(make_device, limits):
    q, k, v = biased(batch=3, keys=300)
    cache = new_cache(make_device(limits=limits), k)
    assert not cache.attend(q, sinks=normal(4)).any()
    cache.append(k[:, :, :20], v[:, :, :20], counts=[0, 5, 20])
    cache.reorder([1, 2, 0])
    k, v = k[[1, 2, 0]], v[[1, 2, 0]]
    rest = (np.stack([array[item, :, n : n + 280] for item, n in enumerate((5, 20, 0))]) for array in (k, v))
    cache.append(*rest)
    assert cache.lengths.tolist() == [285, 300, 280]
    assert_accurate(cache, q, k, v)
    cache.truncate([3, 17, 0])
    assert_accurate(cache, q, k, v)
    cache.reset()
    q, k, v = biased(batch=3, seed=1)
    cache.append(k, v)
    assert_accurate(cache, q, k, v)


@pytest.mark.once
@pytest.mark.kompute
def test_a_replayed_step_chooses_the_reference_again_after_a_reset(device):
    q, k, v = biased()
    cache = new_cache(device, k, capacity=20)
    query, key, value = (vkattn.to_device(array[:, :, :1], device) for array in (q, k, v))
    with device.capture() as step:
        cache.append(key, value)
        out = cache.attend(query)
    for seed in (0, 1):
        _, k, _ = biased(seed=seed)
        cache.reset()
        for token in range(20):
            vkattn.to_device(k[:, :, token, None], out=key)
            vkattn.to_device(v[:, :, token, None], out=value)
            step.replay()
        assert reference.relative_error(out.numpy(), reference.attention(q, k, v, kv_lens=20)) < LIMIT


@pytest.mark.once
@pytest.mark.parametrize(("dtype", "limit"), [("q8_0", 0.016), ("q4_0", 0.17)])
def test_real_activations(device, dtype, limit):
    data = np.load(Path(__file__).parents[2] / "data" / "smollm2_prefill.npz")
    cache = new_cache(device, data["k"], dtype)
    cache.append(data["k"], data["v"])
    got = cache.attend(data["q"].astype(FP32), scale=float(data["scale"]))
    assert reference.relative_error(got, data["expected"]) < limit
