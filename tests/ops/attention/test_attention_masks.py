"""What hides a key, and what a hidden key may hold."""

import numpy as np
import pytest
from attention_cases import FP32, assert_close, check, normal, once, qkv, run, software_tries_only

import vkattn
from vkattn import reference

LOWEST = np.finfo(np.float32).min


@pytest.mark.parametrize("dtype", [once(bool), np.float32])
def test_padding_on_either_side_and_in_the_middle(device, fused, dtype):
    keys = np.arange(400)
    visible = np.stack([keys >= 150, keys < 201, keys < 0, keys >= 0, abs(keys - 200) > 150])[:, None, None]
    mask = visible if dtype is bool else np.where(visible, 0, -np.inf).astype(dtype)
    got = check(device, fused, *qkv(batch=5, queries=20, keys=400), mask=mask)
    assert not got[2].any()


@pytest.mark.parametrize("keys", [77, once(5200)], ids=["whole", "split"])
@pytest.mark.parametrize("lowest", [LOWEST, np.finfo(np.float64).min], ids=["float32", "float64"])
def test_finite_masks_hide_nothing_by_themselves(device, fused, keys, lowest):
    q, k, v = qkv(batch=3, heads=1, queries=4, keys=keys)
    v += np.linspace(0, 4, keys, dtype=v.dtype)[:, None]  # so that each split has its own mean
    mask = np.full((3, 1, 1, keys), lowest)
    mask[1, ..., :5] = 0
    mask[2, ..., keys // 3 :] = -np.inf
    with device.profile() as profile:
        got, _ = run(device, fused, q, k, v, mask=mask)
    assert (profile.records[-1].kernel == "merge") == (keys == 5200)
    assert_close(got[0], np.broadcast_to(v[0].astype(float).mean(1), got[0].shape))
    assert_close(got[1:2], reference.attention(q[1:2], k[1:2, :, :5], v[1:2, :, :5]))
    assert_close(got[2], np.broadcast_to(v[2, :, : keys // 3].astype(float).mean(1), got[2].shape))


@pytest.mark.once
def test_a_mask_is_never_expanded(device):
    q, k, v = qkv(batch=8, queries=200, keys=400)
    row = normal(400)
    vkattn.attention(q, k, v, mask=row, return_lse=True)  # the first call may run a self-test
    uploaded = []
    for mask in (row, np.broadcast_to(row, (8, 2, 200, 400)), np.broadcast_to(row.astype(float), (200, 400))):
        before = device.statistics().bytes_uploaded
        got, _ = vkattn.attention(q, k, v, mask=mask, return_lse=True)
        uploaded.append(device.statistics().bytes_uploaded - before)
        assert_close(got, reference.attention(q, k, v, mask=row))
    assert max(uploaded) <= q.nbytes + k.nbytes + v.nbytes + row.nbytes + 256


@pytest.mark.once
def test_a_resident_mask_is_never_expanded(make_device):
    device = make_device()
    arrays = [vkattn.to_device(array, device) for array in (*qkv(batch=8, queries=200, keys=400), normal(400))]
    vkattn.attention(*arrays[:3], mask=arrays[3], return_lse=True, kernel="portable")
    assert device.statistics().peak_bytes < 8 * 2 * 200 * 400 * FP32.itemsize / 8


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_slots_past_kv_lens_change_no_bit(device, fused, garbage):
    q, k, v = qkv(batch=4, keys=300)
    lengths = np.array([0, 1, 33, 300])
    unused = np.arange(300)[:, None] >= lengths[:, None, None, None]
    clean = check(device, fused, q, *(np.where(unused, 0, x).astype(x.dtype) for x in (k, v)), kv_lens=lengths)
    dirty, lse = run(device, fused, q, *(np.where(unused, garbage, x).astype(x.dtype) for x in (k, v)), kv_lens=lengths)
    assert dirty.tobytes() == clean.tobytes()
    assert not dirty[0].any() and np.isneginf(lse[0]).all()


def test_lengths_on_the_device_are_clamped(device, fused):
    q, k, v = qkv(batch=2)
    got, _ = run(device, fused, q, k, v, kv_lens=vkattn.to_device(np.array([-5, 2**31 - 1]), device))
    assert_close(got, reference.attention(q, k, v, kv_lens=[0, 21]))


# A tile that is multiplied brings its NaN into the result even where its weights are 0.


def test_tiles_hidden_by_causality_are_skipped(device, fused):
    q, k, v = qkv(queries=400, keys=400)
    want = reference.attention(q, k, v, causal=True)
    k[:, :, 256:] = v[:, :, 256:] = np.nan
    got, _ = run(device, fused, q, k, v, causal=True)
    assert_close(got[:, :, :256], want[:, :, :256])


@pytest.mark.once
@software_tries_only("coopmat")
def test_tiles_outside_the_window_are_skipped(device, fused):
    q, k, v = qkv(queries=500, keys=500)
    want = reference.attention(q, k, v, window=(100, 0))
    k[:, :, :128] = v[:, :, :128] = k[:, :, 384:] = v[:, :, 384:] = np.nan
    got, _ = run(device, fused, q, k, v, window=(100, 0))
    assert_close(got[:, :, 256:384], want[:, :, 256:384])
