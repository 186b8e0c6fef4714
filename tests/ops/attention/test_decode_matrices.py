"""The form of `decode` that runs on the matrix units. A software driver only takes it when told to."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from attention_cases import BF16, FP16, assert_close, check, is_software, normal, qkv

import vkattn
from vkattn import reference
from vkattn.core import matrix_order, tuning
from vkattn.core.matrices import matrix_shape
from vkattn.dtypes import Q4_0, Q8_0, QUANTIZED
from vkattn.ops.attention import routing
from vkattn.ops.attention.plan.coopmat import decode_tilings
from vkattn.ops.attention.plan.splits import key_splits
from vkattn.ops.attention.plan.tiling import Heads, row_class


@contextmanager
def on_matrices(device, q, k, v):
    """Takes Tensors like those of the call."""
    shape = matrix_shape(device.capabilities, q.dtype.name)
    if shape is None:
        pytest.skip(f"no cooperative matrices of {q.dtype.name}")
    heads = Heads(q.shape[3], v.shape[3], q.dtype, k.dtype, row_class("decode", q.shape[2] * q.shape[1] // k.shape[1]))
    tiling = next(decode_tilings(device.capabilities, heads, shape, matrix_order.probe(device, shape)), None)
    if tiling is None:
        assert not is_software(device) and "NVIDIA" not in device.name, "their fragment layouts suit this form"
        pytest.skip("the fragment layouts rule this form out")
    key, _ = routing.candidates(q, k, v)
    with tuning.trying(device, key, tiling.constants), device.profile() as profile:
        yield tiling
    assert {"decode.fp16", "decode.bf16"} & {record.kernel for record in profile.records}


def resident(device, arrays):
    return [vkattn.to_device(array, device) for array in arrays]


@pytest.mark.once
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_both_sides_of_its_tiles(device, dtype):
    def arrays(keys):
        return qkv(batch=2, heads=6, kv_heads=2, queries=1, keys=keys, dim=40, value_dim=24, dtype=dtype)

    with on_matrices(device, *resident(device, arrays(1))) as tiling:
        for keys in (1, *(n * tiling.keys + edge for n in (1, 3) for edge in (-1, 0, 1))):
            check(device, "decode", *arrays(keys))


@pytest.mark.once
def test_options_and_odd_sizes(device):
    q, k, v = qkv(batch=2, heads=5, kv_heads=1, queries=3, keys=700, dim=11, value_dim=5)
    k[0, :, 77:] = v[0, :, 77:] = np.nan
    options = {"kv_lens": [77, 700], "causal": True, "window": (600, None), "mask": normal(3, 700) > -1}
    with on_matrices(device, *resident(device, (q, k, v))):
        check(device, "decode", q, k, v, sinks=normal(5), **options)


@pytest.mark.once
@pytest.mark.parametrize("size", [1e-3, 1, 1e4])
@pytest.mark.parametrize(("stored", "limit"), [(Q8_0, 2e-2), (Q4_0, 0.16)])
def test_quantized_cache(device, size, stored, limit):
    """Against the same codes read by `portable`, so that only this kernel's rounding shows."""
    q, k, v = qkv(heads=4, kv_heads=1, queries=1, keys=150, dim=64)
    cache = vkattn.KVCache(1, 1, 64, dtype=QUANTIZED[stored], device=device)
    cache.append(k, v * FP16.type(size))
    want = cache.attend(q.astype(np.float32), kernel="portable")
    with on_matrices(device, *resident(device, (q, k.astype(stored), v))):
        got = cache.attend(q)
    assert_close(got, want)
    assert reference.relative_error(got, reference.attention(q, k, v * FP16.type(size))) < limit


@pytest.mark.once
def test_the_last_split_to_finish_merges_them(device, monkeypatch):
    """In one dispatch, with the same bits each time, and whatever the call before it left behind."""
    monkeypatch.setattr("vkattn.ops.attention.costs.dealt_splits", lambda *_: 0)  # a small device would deal these
    q, k, v = qkv(batch=2, heads=3, kv_heads=1, queries=1, keys=5200, dim=8, value_dim=10)
    k[0, :, 77:] = v[0, :, 77:] = np.nan
    options = {"kv_lens": [77, 5200], "sinks": normal(3)}
    arrays = resident(device, (q, k, v))
    with on_matrices(device, *arrays) as tiling:
        vkattn.attention(arrays[0], arrays[1], arrays[2], kv_lens=[5200, 0], sinks=options["sinks"])
        with device.profile() as profile:
            results = [vkattn.attention(*arrays, **options).numpy() for _ in range(3 if is_software(device) else 300)]
    assert {record.kernel for record in profile.records} == {"decode.fp16"}
    assert key_splits(device.capabilities, tiling, 2, 5200) > 1
    assert_close(results[0], reference.attention(q, k, v, **options))
    assert all(np.array_equal(each, results[0]) for each in results)


def leave_garbage_in_the_pool(device):
    """In buffers of the size that the splits merge through."""
    resident(device, [np.full(1 << 18, 7, np.int32)] * 4)
    device.synchronize()


@pytest.mark.once
@pytest.mark.parametrize("first", ["call", "capture", "precompile"])
def test_repeated_and_replayed_calls_merge_their_splits_too(make_device, first):
    """Calls on Tensors are prepared, and nothing but the memory of the merge orders these."""
    device = make_device()
    q, k, v = qkv(batch=2, heads=3, kv_heads=1, queries=1, keys=5200, dim=8, value_dim=10)
    queries, (k_on, v_on) = resident(device, (q, -q, 2 * q)), resident(device, (k, v))

    def calls():
        leave_garbage_in_the_pool(device)
        return [vkattn.attention(each, k_on, v_on) for each in queries]

    with on_matrices(device, queries[0], k_on, v_on):
        with getattr(device, first, nullcontext)():
            calls()
        with device.capture() as graph:
            replayed = calls()
        with device.profile() as profile:
            graph.replay()
        with device.unobserved():  # a profile would run them one at a time
            graph.replay()
            repeated = calls()
            graph.replay()
    assert [record.kernel for record in profile.records] == ["decode.fp16"] * 3
    assert all(record.constants["MERGES_SPLITS"] for record in profile.records)
    for each, got, again in zip(queries, repeated, replayed, strict=True):
        assert_close(got.numpy(), reference.attention(each.numpy(), k, v))
        assert np.array_equal(got.numpy(), again.numpy())
