"""The fused kernels against the float64 reference."""

from pathlib import Path

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, FUSED, assert_close, check, kernels_in, normal, options_for, qkv
from attention_cases import skip_unless_supported as needs
from hypothesis import given, settings
from hypothesis import strategies as st

import vkattn
from vkattn import reference
from vkattn.ops import matrix_order
from vkattn.planning.routes import has_matrices_for

# Each example compiles a pipeline, which takes a software driver most of a second.
EXAMPLES = 10


@pytest.fixture(params=[*FUSED, "coopmat, any order"])
def target(request, device, make_device):
    """(device, kernel) for each fused kernel."""
    kernel = request.param.split(",")[0]
    needs(device, kernel)
    return (matrix_order.assume_unknown(make_device()) if "," in request.param else device), kernel


def dtypes_of(device, kernel):
    if kernel == "coopmat":
        return [dtype for dtype in (FP16, BF16) if has_matrices_for(device.capabilities, dtype, dtype)]
    return [FP32, FP16, BF16]


@pytest.mark.subgroups
@settings(max_examples=EXAMPLES)
@given(data=st.data())
def test_random_shapes_and_options(target, data):
    device, kernel = target
    random = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    batch, kv_heads, group = (int(size) for size in random.integers(1, 4, 3))
    queries, keys = int(random.integers(1, 6 if kernel == "decode" else 70)), int(random.integers(1, 300))
    dim, value_dim = (int(size) for size in random.choice([1, 3, 8, 16, 24, 33, 40, 64, 72], 2))
    dtype = random.choice(dtypes_of(device, kernel))
    arrays = qkv(batch, kv_heads * group, kv_heads, queries, keys, dim, value_dim, dtype)
    options = data.draw(options_for(batch, kv_heads * group, queries, keys))
    if random.random() < 0.5:
        arrays, options["layout"] = [array.swapaxes(1, 2) for array in arrays], "bshd"
    check(device, kernel, *arrays, **options)


@pytest.mark.subgroups
@pytest.mark.parametrize("causal", [False, True])
def test_both_sides_of_every_tile_edge(target, causal):
    device, kernel = target
    for queries, keys in ((1, 1), (300, 300)):  # few rows and many get different tiles
        with device.profile() as profile:
            vkattn.attention(*qkv(heads=1, queries=queries, keys=keys), kernel=kernel, device=device)
        tiles = profile.records[0].constants
        rows, tile = tiles["BLOCK_ROWS"], tiles["TILE_KEYS"]
        for queries in {1, max(rows - 1, 1), rows, rows + 1, 2 * rows + 1}:
            for keys in (1, tile - 1, tile, tile + 1, 3 * tile - 1, 3 * tile, 3 * tile + 1):
                check(device, kernel, *qkv(heads=1, queries=queries, keys=keys), causal=causal)


@pytest.mark.once
@pytest.mark.parametrize(("dim", "value_dim"), [(128, 128), (129, 65), (192, 128), (256, 256), (575, 1), (576, 576)])
def test_large_heads(target, dim, value_dim):
    check(*target, *qkv(heads=2, kv_heads=1, queries=35, keys=75, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [40, 64, 80, 96, 128, 256])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": (300, None)}])
def test_long_sequences(target, dim, options):
    device, kernel = target
    for dtype in dtypes_of(device, kernel):
        queries = 3 if kernel == "decode" else 333
        check(device, kernel, *qkv(2, 4, 2, queries, 1500, dim, dtype=dtype), **options)


@pytest.mark.subgroups
def test_scores_that_keep_growing(target):
    """Each tile outgrows the last, by steps on both sides of what the kernels take without rescaling."""
    q, k, v = qkv(heads=1, queries=40, keys=400)
    q[..., 0] = 4
    for slope in (0.02, 0.2, 3.0):
        k[..., 0] = np.arange(400) * slope
        got = vkattn.attention(q, k, v, kernel=target[1], device=target[0])
        assert_close(got, reference.attention(q, k, v))


@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_padding_on_either_side(target, dtype):
    keys = np.arange(400)
    visible = np.stack([keys >= 150, keys < 201, keys < 0, keys >= 0])[:, None, None]
    mask = visible if dtype is bool else np.where(visible, 0, -np.inf).astype(dtype)
    got = check(*target, *qkv(batch=4, queries=20, keys=400), mask=mask)
    assert not got[2].any()


def test_real_activations(target):
    data = np.load(Path(__file__).parent / "data" / "smollm2_prefill.npz")
    options = {"causal": bool(data["causal"]), "scale": float(data["scale"]), "kernel": target[1], "device": target[0]}
    got = vkattn.attention(data["q"], data["k"], data["v"], **options)
    assert reference.relative_error(got, data["expected"]) < 1e-3


@pytest.mark.parametrize(("queries", "dtype"), [(1, FP16), (4, FP32), (40, FP32), (40, FP16), (40, BF16)])
def test_auto_picks_the_kernel(device, queries, dtype):
    q, k, v = qkv(heads=4, kv_heads=2, queries=queries, dtype=dtype)
    options = {"mask": normal(queries, 21) > -1, "kv_lens": [17]}
    with device.profile() as profile:
        got = vkattn.attention(q, k, v, **options)
    matrices = has_matrices_for(device.capabilities, dtype, dtype)
    assert kernels_in(profile) == {"decode" if queries < 8 else "coopmat" if matrices else "portable"}
    assert_close(got, reference.attention(q, k, v, **options))


@pytest.mark.once
def test_reference_agrees_with_pytorch():
    torch = pytest.importorskip("torch")
    q, k, v = qkv(batch=2, heads=4, kv_heads=2, dtype=np.float64)
    bias = normal(4, 9, 21, dtype=np.float64)
    theirs = torch.nn.functional.scaled_dot_product_attention
    arrays = [torch.from_numpy(array) for array in (q, k, v)]
    want = theirs(*arrays, is_causal=True, enable_gqa=True)
    np.testing.assert_allclose(reference.attention(q, k, v, causal=True, q_offset=0), want, atol=1e-12)
    want = theirs(*arrays, attn_mask=torch.from_numpy(bias), scale=0.3, enable_gqa=True)
    np.testing.assert_allclose(reference.attention(q, k, v, bias=bias, scale=0.3), want, atol=1e-12)
