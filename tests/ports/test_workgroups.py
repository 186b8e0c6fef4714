"""The workgroups and slices that the ports plan: on this device, and within the limits of made-up ones."""

import numpy as np
import pytest
from attention_cases import FP16, FP32, assert_close, normal, qkv
from device_features import needs
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_devices import DEVICES, H100

import vkattn
from vkattn import kernels, reference
from vkattn.ports import workgroups
from vkattn.ports.ggml.plan import plan_gemm
from vkattn.ports.ggml.random_weights import random_weights
from vkattn.ports.workgroups import Sharing

# Queries that take each route through several slices.
SLICED = [("staged", 300), ("staged", 530), ("cross", 300)]


def plan_with(monkeypatch, planner, plan, *modules):
    for module in modules:
        monkeypatch.setattr(f"vkattn.ports.{module}.{planner}", lambda *args, **kwargs: plan)


@pytest.mark.once
@pytest.mark.parametrize("kernel", ["staged", "cross", "cross_image"])
@pytest.mark.parametrize("blocking", workgroups.BLOCKINGS, ids=lambda each: f"{each.rows}x{each.columns}")
def test_the_blocks_of_a_gpu_are_right(device, monkeypatch, kernel, blocking):
    if kernel == "cross_image":
        needs(device, "storage_images")
    plan_with(monkeypatch, "plan_blocking", blocking, "mnn.products", "ncnn.steps")
    q, k, v = qkv(1, 2, 1, 515, 301, dim=134, dtype=FP32)
    options = {"mask": normal(2, 515, 301) > -1}
    with device.profile() as profile:
        got = vkattn.attention(q, k, v, kernel=kernel, **options)
    assert sum(blocking.constants.items() <= record.constants.items() for record in profile.records) >= 2
    assert_close(got, reference.attention(q, k, v, **options))


@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize("keys", [3, 1100])
def test_shares_of_a_sum_add_up(monkeypatch, queries, keys):
    """With 3 keys most shares are empty, and with 1,100 one is cut short."""
    plan_with(monkeypatch, "plan_sharing", Sharing(128, 4), "mnn.products")
    q, k, v = qkv(3, 4, 2, queries, keys, dim=42, dtype=FP32)
    got = vkattn.attention(q, k, v, kernel="staged")
    assert_close(got, reference.attention(q, k, v))
    np.testing.assert_array_equal(got, vkattn.attention(q, k, v, kernel="staged"))


@pytest.mark.parametrize(("octets", "shares"), [(1, 4), (2, 1), (2, 2)])
def test_each_shape_of_ggmls_gemm_is_right(device, monkeypatch, octets, shares):
    """An odd number of octets and of blocks, and rows that end within a quad of a second workgroup."""
    plan_with(monkeypatch, "plan_gemm", (octets, Sharing(64, shares)), "ggml.gemm")
    blocks, _, weights = random_weights("Q5_K", 262, 768)
    weight, x = vkattn.QuantizedWeight.from_bytes(blocks, weights.shape, "Q5_K"), normal(19, 768).astype(FP16)
    got = vkattn.linear(x.astype(FP32), weight, kernel="noshuffle")
    np.testing.assert_allclose(got, x @ weights.T, rtol=1e-5, atol=2e-6 * (abs(x) @ abs(weights.T)).max())


@pytest.mark.once
def test_large_tiles_go_only_to_gpus_with_the_registers():
    for capabilities in DEVICES:
        octets, _ = plan_gemm(capabilities, 64, 1024, 56)
        blocking = workgroups.plan_blocking(capabilities, 32, 2048, 2048, long_sums=False)
        if capabilities is H100:
            assert (octets, blocking) == (2, workgroups.BLOCKINGS[0])
        elif capabilities.registers < 128:
            assert octets == 1 and blocking != workgroups.BLOCKINGS[0]


def test_one_query_shares_its_keys_among_invocations(device):
    probs, values = np.ones((1, 1, 1000), FP32), np.arange(4000, dtype=FP32).reshape(1, 1, 1000, 4)
    with device.profile() as profile:
        got = kernels.matmul_qkv_decode_b4(probs, values)
    assert profile.records[0].constants["SHARES"] > 1
    np.testing.assert_array_equal(got, values.sum(2))


@pytest.mark.once
@pytest.mark.parametrize(("kernel", "queries"), SLICED)
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"causal": True, "q_offset": -140},
        {"causal": True, "q_offset": np.array([90, 0])},
        {"window": (50, 7), "q_offset": 2, "bias": normal(2, 1, 333)},
        {"causal": True, "kv_lens": [333, 200], "return_lse": True},
    ],
    ids=lambda options: "+".join(options),
)
def test_a_slice_skips_only_keys_that_it_cannot_see(monkeypatch, kernel, queries, options):
    monkeypatch.setattr(workgroups, "_UNIT_ROWS", 0)
    if kernel == "cross":
        options = {name: value for name, value in options.items() if name not in ("kv_lens", "return_lse")}
    q, k, v = qkv(2, 2, 1, queries, 333, dtype=FP32)
    got, want = vkattn.attention(q, k, v, kernel=kernel, **options), reference.attention(q, k, v, **options)
    if options.get("return_lse"):
        np.testing.assert_allclose(got[1], want[1], rtol=1e-5, atol=2e-5)
        got, want = got[0], want[0]
    assert_close(got, want)


@pytest.mark.once
@pytest.mark.parametrize("kernel", ["staged", "cross"])
def test_causal_attention_computes_little_more_than_half_the_scores(device, monkeypatch, kernel):
    monkeypatch.setattr(workgroups, "_UNIT_ROWS", 0)  # on a large device, one head is too little to slice

    def scores_of(record):
        """A GPU takes smaller blocks for a slice than for the whole."""
        tiles = record.constants["THREADS"] * record.constants["TILES_DOWN"] * record.constants["TILES_ACROSS"]
        return np.prod(record.grid) * tiles * 16

    def scores(causal):
        with device.profile() as profile:
            vkattn.attention(*qkv(1, 1, 1, 1024, 1024, dtype=FP32), causal=causal, kernel=kernel)
        scoring = ("staged_gemm_scores", "qk_cross")
        return sum(scores_of(record) for record in profile.records if record.kernel.startswith(scoring))

    assert scores(False) == 1024**2 and 0.5 < scores(True) / 1024**2 < 0.65


@pytest.mark.once
@pytest.mark.parametrize("capabilities", DEVICES, ids=lambda each: each.name)
def test_every_route_stays_within_the_limits(pretend, capabilities):
    """`launch` raises for a dispatch past a limit."""
    device = pretend(capabilities)
    lengths = st.sampled_from([1, 7, 130, 600, 2048])

    @settings(max_examples=12)
    @given(st.sampled_from([1, 3, 16]), lengths, lengths, st.sampled_from([5, 64, 128, 576]), st.booleans())
    def examples(heads, queries, keys, dim, causal):
        q, k = (vkattn.empty((1, heads, length, dim), FP16, device) for length in (queries, keys))
        for kernel in ("staged", "cross"):
            vkattn.attention(q, k, k, causal=causal, kernel=kernel)
        weight = vkattn.QuantizedWeight.empty((keys, 256 * heads), "Q5_K", device)
        for kernel in ("noshuffle", "noshuffle_image")[: 1 + ("texel_buffers" in capabilities.features)]:
            vkattn.linear(vkattn.empty((queries, 256 * heads), FP16, device), weight, kernel=kernel)

    examples()
    assert len(device.dispatcher.kernels) > 20
