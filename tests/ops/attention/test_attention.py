"""The fused kernels against the float64 reference."""

from pathlib import Path

import numpy as np
import pytest
from attention_cases import (
    BF16,
    FP16,
    FP32,
    assert_close,
    check,
    dtypes_of,
    every_option,
    is_software,
    kernels_in,
    normal,
    on_gpu,
    once,
    options_for,
    qkv,
    run,
    software_tries_only,
)
from device_features import needs
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import vkattn
from vkattn import reference
from vkattn.ops.attention.plan.routes import has_matrices_for


@pytest.mark.subgroups
def test_random_shapes_and_options(target, configuration):
    device, kernel = target

    # Each example compiles a pipeline. Each configuration has its own seed, so together they cover more.
    @seed(f"{configuration} {kernel} {device is vkattn.default_device()}")
    @settings(max_examples=6 if not is_software(device) else 2 if configuration == "debian" else 1)
    @given(st.data())
    def examples(data):
        _check_random_call(device, kernel, data, f"{configuration} {kernel}".encode())

    examples()


def _check_random_call(device, kernel, data, salt):
    random = np.random.default_rng([data.draw(st.integers(0, 2**16)), *salt])
    batch, kv_heads, group = (int(size) for size in random.integers(1, 4, 3))
    queries, keys = int(random.integers(1, 6 if kernel == "decode" else 70)), int(random.integers(1, 300))
    sizes = [1, 3, 8, 13, 16] + ([] if is_software(device) else [24, 33, 40, 64, 72, 128])
    dim, value_dim = (int(size) for size in random.choice(sizes, 2))
    dtype = random.choice(dtypes_of(device, kernel))
    arrays = qkv(batch, kv_heads * group, kv_heads, queries, keys, dim, value_dim, dtype)
    options = data.draw(options_for(batch, kv_heads * group, queries, keys, salt))
    if random.random() < 0.5:
        arrays, options["layout"] = [array.swapaxes(1, 2) for array in arrays], "bshd"
    check(device, kernel, *arrays, **options)


@pytest.mark.once
def test_every_option_at_once(target):
    arrays = qkv(2, 6, 2, 19, 70, 8, 5)
    check(*target, *arrays, kv_lens=[70, 45], q_offset=[40, -3], **every_option(2, 6, 19, 70))


@pytest.mark.subgroups
@pytest.mark.parametrize("causal", [False, True])
def test_both_sides_of_every_tile_edge(configuration, target, causal):
    device, kernel = target
    if configuration == "kompute":
        pytest.skip("kp compiles a pipeline for each grid")
    for queries in (9,) if is_software(device) else (1, 300):  # a GPU has other tiles for few rows than for many
        with device.profile() as profile:
            run(device, kernel, *qkv(queries=queries))
        rows, tile = (profile.records[0].constants[name] for name in ("BLOCK_ROWS", "TILE_KEYS"))
        for queries in {max(rows - 1, 1), rows, rows + 1, 2 * rows + 1}:
            for keys in (1, tile - 1, tile, tile + 1, 3 * tile - 1, 3 * tile, 3 * tile + 1):
                check(device, kernel, *qkv(queries=queries, keys=keys), causal=causal)


@pytest.mark.parametrize("q_offset", [0, -4, -100, 7, 100])
def test_causal_with_an_offset(device, fused, q_offset):
    got = check(device, fused, *qkv(), causal=True, q_offset=q_offset)
    assert not got[:, :, : max(-q_offset, 0)].any()


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [
        once(575, 9),
        *(on_gpu(*sizes) for sizes in [(128, 128), (129, 65), (256, 256), (1, 575), (576, 576)]),
    ],
)
@software_tries_only("coopmat")
def test_large_heads(device, fused, dim, value_dim):
    check(device, fused, *qkv(heads=2, kv_heads=1, queries=35, keys=75, dim=dim, value_dim=value_dim), causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_long_sequences(target, dim):
    device, kernel = target
    for dtype in dtypes_of(device, kernel) if dim == 128 else [FP16]:
        arrays = qkv(2, 4, 2, 3 if kernel == "decode" else 333, 1500, dim, dtype=dtype)
        check(device, kernel, *arrays)
        check(device, kernel, *arrays, causal=True)
        if dim == 64:
            check(device, kernel, *arrays, causal=True, window=(300, None))


@pytest.mark.once
def test_real_activations(device):
    data = np.load(Path(__file__).parents[2] / "data" / "smollm2_prefill.npz")
    got = vkattn.attention(data["q"], data["k"], data["v"], causal=bool(data["causal"]), scale=float(data["scale"]))
    assert reference.relative_error(got, data["expected"]) < 1e-3


@pytest.mark.parametrize(("queries", "dtype"), [(1, FP16), (4, FP16), (40, FP16), (40, FP32), once(40, BF16)])
def test_auto_picks_the_kernel(device, queries, dtype):
    q, k, v = qkv(queries=queries, dtype=dtype)
    with device.profile() as profile:
        got, _ = vkattn.attention(q, k, v, return_lse=True)
    matrices = has_matrices_for(device.capabilities, dtype, dtype)
    assert kernels_in(profile) == {"decode" if queries < 8 else "coopmat" if matrices else "portable"}
    assert_close(got, reference.attention(q, k, v))


@pytest.mark.once
def test_masks_groups_and_ragged_lengths_stay_on_the_matrix_units(device):
    needs(device, "cooperative_matrix")
    options = {"kv_lens": [70, 45], "q_offset": [40, -3], "return_lse": True, **every_option(2, 6, 19, 70)}
    with device.profile() as profile:
        vkattn.attention(*qkv(2, 6, 2, 19, 70, 8, 5), **options)
    assert kernels_in(profile) == {"pack_tables", "coopmat"}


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
