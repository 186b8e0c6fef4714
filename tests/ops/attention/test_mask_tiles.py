"""A mask that the heads share is read ahead, so that its hidden tiles are skipped and its open ones not masked."""

import ml_dtypes
import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, check, kernels_in, on_gpu, once, qkv, run

import vkattn
from vkattn import reference

QUERIES, KEYS = 150, 2101  # rows start anywhere in a vector


def bands(queries=QUERIES, keys=KEYS):
    """Two items, with hidden, open and mixed tiles."""
    middle = np.linspace(0, keys, queries)[:, None]
    return np.stack([np.arange(keys) <= middle, abs(np.arange(keys) - middle) < 300])[:, None]


def as_terms(mask, dtype, hidden=None):
    return np.where(mask, 0, ml_dtypes.finfo(dtype).min if hidden is None else hidden).astype(dtype)


def check_classified(device, kernel, *arrays, **options):
    with device.profile() as profile:
        check(device, kernel, *arrays, **options)
    assert "classify_mask" in kernels_in(profile)


@pytest.mark.subgroups
def test_a_bool_mask(device, fused):
    if fused == "decode" and device.capabilities.type == "software":
        pytest.skip("its tiles are narrower than a vector there")
    check_classified(device, fused, *qkv(2, 3, 1, QUERIES, KEYS), mask=bands())


@pytest.mark.once
@pytest.mark.parametrize("hidden", [None, -np.inf])
@pytest.mark.parametrize("dtype", [FP32, once(FP16), on_gpu(BF16)])
def test_a_float_mask(device, dtype, hidden):
    mask = as_terms(bands(), dtype, hidden)
    mask[0, 0, 100, 5] = 2  # in a tile that would be open
    check_classified(device, "portable", *qkv(2, 3, 1, QUERIES, KEYS), mask=mask)


@pytest.mark.once
@pytest.mark.parametrize("hidden", [None, -np.inf])
def test_hidden_tiles_are_not_read(device, fused, hidden):
    q, k, v = qkv(1, 3, 1, QUERIES, KEYS)
    mask = as_terms(np.broadcast_to(abs(np.arange(KEYS) - 1000) < 200, (QUERIES, KEYS)), FP32, hidden)
    want = reference.attention(q, k, v, mask=mask)
    v[:, :, :768] = v[:, :, 1536:] = np.nan
    assert_close(run(device, fused, q, k, v, mask=mask)[0], want)


@pytest.mark.once
def test_finite_terms_count_where_a_query_has_no_other_key(device, fused):
    q, k, v = qkv(2, 3, 1, QUERIES, KEYS)
    mask = as_terms(bands(), FP32)
    mask[:, :, 77] = np.finfo(FP32).min
    got = check(device, fused, q, k, v, mask=mask)
    assert_close(got[:, 0, 77], v[:, 0].astype(np.float64).mean(axis=1))
    # The keys that the mask leaves are past the end.
    check(device, fused, q, k, v, mask=as_terms(bands()[..., ::-1], FP32), kv_lens=[900, 900])


@pytest.mark.once
def test_a_replay_reads_the_mask_anew(device):
    arrays = qkv(2, 3, 1, QUERIES, KEYS)
    q, k, v, mask = (vkattn.to_device(array, device) for array in (*arrays, bands()))
    with device.capture() as graph:
        out = vkattn.attention(q, k, v, mask=mask)
    vkattn.to_device(~bands(), out=mask)
    graph.replay()
    assert_close(out.numpy(), reference.attention(*arrays, mask=~bands()))


@pytest.mark.once
@pytest.mark.parametrize("limits", [{"buffer_range": 2**18}, {"workgroup_count": (3, 99, 1)}], ids=str)
def test_in_parts(make_device, limits):
    check_classified(make_device(limits=limits), "portable", *qkv(2, 3, 1, QUERIES, KEYS), mask=bands())


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("keys", [2048, KEYS])
def test_real_sizes(device, fused, dim, keys):
    for mask in (bands(700, keys), as_terms(bands(700, keys), FP16)):
        check_classified(device, fused, *qkv(2, 4, 2, 700, keys, dim), mask=mask)
