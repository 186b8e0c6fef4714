"""Values that overflow, underflow or lose their digits in a careless kernel."""

import numpy as np
import pytest
from attention_cases import FP16, assert_close, check, on_gpu, once, qkv, run, software_tries_only

from vkattn import reference

KEYS = np.arange(400)
SCORES = {
    **{f"rising by {step}": KEYS * step for step in (0.02, 0.2, 3.0)},
    **{f"falling by {step}": KEYS[::-1] * step for step in (0.02, 0.2, 3.0)},
    **{
        f"spikes of {height}": np.isin(KEYS, (3, 100, 101, 230)) * height
        for height in (6.0, 9.5, 10.0, 11.0, 12.0, 14.0, 95.0, 6e4)
    },
    "spikes that grow towards the start": (KEYS % 64 == 7) * KEYS[::-1] / 6,
    "a step": (KEYS < 200) * 9.0,
    "all far below zero": np.full(400, -6e4),
}


def filled(*rows, dim, dtype=FP16):
    """[1, 1, len(rows), dim], each row filled with one number."""
    return np.repeat(np.array(rows, dtype)[None, None, :, None], dim, axis=3)


@pytest.mark.subgroups
def test_scores_far_apart(target):
    """The kernels keep a stale maximum while they can. These outgrow it, gently and at once, in both directions."""
    q, k, v = qkv(queries=40, keys=400)
    q[..., 0] = np.where(np.arange(40) % 3, 4, 0)  # so that only some rows of a tile outgrow theirs
    for name, scores in SCORES.items():
        k[..., 0] = scores
        if abs(scores).max() > 1e4:  # fp32 has no digits left for the other terms
            k[..., 1:] = 0
        got, lse = run(*target, q, k, v, scale=0.25)
        want, want_lse = reference.attention(q, k, v, scale=0.25, return_lse=True)
        assert reference.relative_error(got, want) <= 1e-3, name
        np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5, err_msg=name)


@pytest.mark.once
def test_products_past_fp16(device, fused):
    q, k, v = filled(100, dim=128), filled(100, 99, dim=128), filled(1, 2, dim=128)
    assert (run(device, fused, q, k, v)[0] == 1).all()


@pytest.mark.parametrize("fused", [once("coopmat"), once("portable"), "decode"], indirect=True)
def test_softcap_of_huge_scores(device, fused):
    dtype, tolerance = (FP16, 5e-4) if fused == "coopmat" else (np.float32, 1e-6)
    q, k, v = (filled(*rows, dim=1, dtype=dtype) for rows in ([1], [1e4, -1e4], [1, 0]))
    assert run(device, fused, q, k, v, softcap=1)[0].item() == pytest.approx(0.880797, abs=tolerance)


@pytest.mark.parametrize("dim", [once(72), *map(on_gpu, (40, 80, 96, 160))])
def test_head_sizes_between_tiles(device, fused, dim):
    q, k, v = filled(0, 0, 0, dim=dim), filled(*[0] * 77, dim=dim), filled(*range(77), dim=dim)
    assert (run(device, fused, q, k, v)[0] == 38).all()


@pytest.mark.parametrize("value", [60_000, 65_504, -60_000])
def test_sums_past_fp16(device, fused, value):
    q, k, _ = qkv(keys=4096)
    for query in (np.zeros_like(q), q):
        got, _ = run(device, fused, query, k, np.full_like(k, value))
        assert (got == value).all()


@pytest.mark.parametrize("keys", [150, 1100], ids=["whole", "split"])
@pytest.mark.parametrize("poisoned", range(3), ids=["q", "k", "v"])
def test_nan_stays_in_its_item_and_head(device, fused, keys, poisoned):
    arrays = qkv(batch=2, keys=keys)
    clean = check(device, fused, *arrays)
    arrays[poisoned][1, 0, 5] = np.nan
    got, _ = run(device, fused, *arrays)
    assert (got[1, 0, 5] != clean[1, 0, 5]).all()  # NaN on most drivers; Vulkan does not promise that
    got[1, 0] = clean[1, 0]
    assert got.tobytes() == clean.tobytes()


@pytest.mark.once
@software_tries_only("coopmat")
def test_nan_stays_in_its_head_of_a_group(device, fused):
    """The heads of a group are rows of one tile. The others' scores outgrow their maxima meanwhile."""
    q, k, v = qkv(heads=4, kv_heads=2, keys=200)
    k[:, :, 20] *= 20
    want = reference.attention(q, k, v)
    q[:, 2] = np.nan
    got, _ = run(device, fused, q, k, v)
    assert_close(got[:, [0, 1, 3]], want[:, [0, 1, 3]])


@pytest.mark.parametrize("keys", [150, 3000], ids=["whole", "split"])
def test_the_same_call_gives_the_same_bits(device, fused, keys):
    arrays = qkv(queries=20, keys=keys)
    assert len({b"".join(part.tobytes() for part in run(device, fused, *arrays)) for _ in range(3)}) == 1
