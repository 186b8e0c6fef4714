"""The form of `decode` that runs on the matrix units. A software driver only takes it when told to."""

from contextlib import contextmanager

import numpy as np
import pytest
from attention_cases import BF16, FP16, assert_close, check, normal, qkv

import vkattn
from vkattn import reference
from vkattn.core import tuning
from vkattn.ops.attention import routing


@contextmanager
def on_matrices(device, q, k, v):
    """Takes Tensors like those of the call."""
    key, choices = routing.candidates(q, k, v)
    choice = next((choice for choice in choices if "B_LANE_BITS" in choice), None)
    if choice is None:
        pytest.skip("no such matrices, or their element order rules this form out")
    with tuning.trying(device, key, choice), device.profile() as profile:
        yield choice
    assert {"decode.fp16", "decode.bf16"} & {record.kernel for record in profile.records}


def resident(device, arrays):
    return [vkattn.to_device(array, device) for array in arrays]


@pytest.mark.once
@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_both_sides_of_its_tiles(device, dtype):
    def arrays(keys):
        return qkv(batch=2, heads=6, kv_heads=2, queries=1, keys=keys, dim=40, value_dim=24, dtype=dtype)

    with on_matrices(device, *resident(device, arrays(1))) as tiles:
        for keys in (1, *(n * tiles["TILE_KEYS"] + edge for n in (1, 3) for edge in (-1, 0, 1))):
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
def test_quantized_cache(device, size):
    """Against the same codes read by `portable`, so that only this kernel's rounding shows."""
    q, k, v = qkv(heads=4, kv_heads=1, queries=1, keys=150, dim=64)
    cache = vkattn.KVCache(1, 1, 64, dtype="q8_0", device=device)
    cache.append(k, v * FP16.type(size))
    want = cache.attend(q.astype(np.float32), kernel="portable")
    with on_matrices(device, *resident(device, (q,)), cache._storage.k, *resident(device, (v,))):
        got = cache.attend(q)
    assert_close(got, want)
    assert reference.relative_error(got, reference.attention(q, k, v * FP16.type(size))) < 2e-2
