"""Decode with `kv_lens`, where longer items get more splits."""

import dataclasses

import numpy as np
import pytest
from attention_cases import FP16, FP32, assert_close, check, every_option, normal, once, paged, qkv
from device_features import needs
from made_up_devices import H100

import vkattn
from vkattn import reference
from vkattn.ops.attention import routing

KEYS = 1600
DEALT = 11
LENGTHS = {
    "one long": [30, KEYS, 0, 700, 1],
    "equal": [KEYS] * 3,
    "all empty": [0, 0, 0],
    "the first and the last": [KEYS, *[0] * 15, KEYS - 1],
    "several to a run": [*range(20), 900, 3, KEYS, *range(14), 1300],
}


@pytest.fixture
def dealing(monkeypatch, make_device):
    """Opens a device that deals `DEALT` splits in any call on several items, on tiles of the given shader."""

    def open_device(shader="decode", **limits):
        device, fitting = make_device(limits=limits), routing.fitting_tilings
        if shader != "decode":
            needs(device, "cooperative_matrix")

        def tilings(*arguments):
            return (each for each in fitting(*arguments) if each.shader == shader or not each.deals_splits)

        monkeypatch.setattr(routing, "fitting_tilings", tilings)
        monkeypatch.setattr("vkattn.ops.attention.costs.dealt_splits", lambda _, __, items, *rest: DEALT * (items > 1))
        return device

    return open_device


def deals(profile):
    return any(record.constants.get("DEALT_SPLITS") for record in profile.records)


def check_dealt(device, q, k, v, **options):
    with device.profile() as profile:
        got = vkattn.attention(q, k, v, kernel="decode", device=device, **options)
    constants = next(record.constants for record in profile.records if record.constants.get("DEALT_SPLITS") == DEALT)
    assert constants["FEWEST_DEALT_TILES"] > 1
    assert_close(got, reference.attention(q, k, v, **options))
    return got


def ragged(lengths, **sizes):
    q, k, v = qkv(**{"batch": len(lengths), "heads": 4, "kv_heads": 2, "queries": 1, "keys": KEYS} | sizes)
    for item, length in enumerate(lengths):
        k[item, :, length:] = v[item, :, length:] = np.nan
    return q, k, v


@pytest.mark.subgroups
@pytest.mark.parametrize(("shader", "dim"), [("decode", 8), once("decode.fp16", 8), once("decode.wide.fp16", 136)])
def test_any_lengths_give_the_same_right_bits_each_time(dealing, shader, dim):
    device = dealing(shader)
    for lengths in LENGTHS.values():
        first, second = (check_dealt(device, *ragged(lengths, dim=dim), kv_lens=lengths) for _ in range(2))
        np.testing.assert_array_equal(first, second)


@pytest.mark.once
@pytest.mark.parametrize("limits", [{}, {"workgroup_count": (99, 99, DEALT + 3)}, {"buffer_range": 16384}], ids=str)
def test_several_blocks_with_every_option_in_parts_and_pieces(dealing, limits):
    lengths = LENGTHS["one long"]
    device, (q, k, v) = dealing(**limits), ragged(lengths, queries=5)
    options = every_option(5, 4, 5, KEYS) | {"window": (1100, None), "q_offset": [25, 1500, 0, 695, 0]}
    check(device, "decode", q, k, v, kv_lens=lengths, **options)


@pytest.mark.once
def test_a_pool_that_is_bound_in_pieces(dealing):
    lengths = LENGTHS["one long"]
    q, k, v = ragged(lengths)
    k, v, table = paged(k, v, 16)
    check_dealt(dealing(buffer_range=1 << 17), q, k, v, kv_lens=lengths, block_table=table)


@pytest.mark.once
def test_functions_see_the_item_and_not_its_entry(dealing):
    lengths = LENGTHS["one long"]
    functions = {
        "mask_mod": lambda item, head, query, key: (key // 300 + item + head) % 3 != 0,
        "score_mod": lambda score, item, head, query, key: score + (key + item) % 5,
    }
    check_dealt(dealing(), *ragged(lengths), kv_lens=lengths, **functions)


@pytest.mark.once
def test_a_replay_deals_by_the_lengths_that_it_finds(dealing):
    device, (q, k, v) = dealing(), qkv(3, 4, 2, 1, KEYS)
    *arrays, kv_lens = (vkattn.to_device(array, device) for array in (q, k, v, np.int32([1, 1, 1])))
    with device.capture() as graph:
        out = vkattn.attention(*arrays, kv_lens=kv_lens, kernel="decode")
    for lengths in ([KEYS, 5, 9], [-4, 800, 10**9], [7, 7, 7]):
        vkattn.to_device(np.int32(lengths), out=kv_lens)
        graph.replay()
        assert_close(out.numpy(), reference.attention(q, k, v, kv_lens=np.clip(lengths, 0, KEYS)))


@pytest.mark.once
@pytest.mark.parametrize("limits", [{}, {"workgroup_count": (40, 99, 99)}], ids=str)
def test_attention_deals_out_the_keys_of_ragged_items(make_device, monkeypatch, limits):
    device, kv_lens = make_device(limits=limits), [30, 17_000, 0, 700, 1, 9, 9, 9]
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, compute_units=2))
    q, k, v = qkv(8, 2, 1, 2, 17_000)
    options = {"kv_lens": kv_lens, "causal": True, "sinks": normal(2), "bias": normal(8, 2, 2, 17_000)}
    with device.profile() as profile:
        got, lse = vkattn.attention(q, k, v, **options, return_lse=True, device=device)
    want, want_lse = reference.attention(q, k, v, **options, return_lse=True)
    assert_close(got, want)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5)
    assert deals(profile)


@pytest.mark.once
def test_ragged_items_that_are_cut_along_their_queries(make_device, monkeypatch):
    device, kv_lens = make_device(limits={"buffer_range": 131072}), [30, 17_000, 0, 700, *range(1, 37)]
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, compute_units=4))
    q = normal(40, 1, 4, 8, dtype=FP16)
    k, v = (np.broadcast_to(array, (40, 1, 17_000, 8)) for array in qkv(1, 1, 1, 4, 17_000)[1:])
    with device.profile() as profile:
        check(device, "decode", q, k, v, kv_lens=kv_lens, bias=normal(4, 17_000))
    assert deals(profile)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (16, 1, 576)])
def test_a_gpu_deals_by_itself(device, dtype, heads, kv_heads, dim):
    lengths = [9, 20_000, *range(250, 280)]
    q = normal(32, heads, 1, dim, dtype=dtype)
    k, v, table = paged(*qkv(1, kv_heads, kv_heads, 1, 20_000, dim, dtype=dtype)[1:], 16)
    with device.profile() as profile:
        got = vkattn.attention(q, k, v, kv_lens=lengths, block_table=np.repeat(table, 32, 0))
    assert deals(profile)
    for item in (0, 1, 31):
        want = reference.attention(q[item, None], k, v, kv_lens=[lengths[item]], block_table=table)
        assert_close(got[item, None], want)


@pytest.mark.once
@pytest.mark.parametrize(
    ("items", "keys", "is_dealt"),
    [
        (32, 8000, True),
        (8, 16_384, True),
        (3, 131_072, True),
        (256, 4096, True),
        (1, 131_072, False),
        (16, 512, False),
        (500, 1024, False),
    ],
)
def test_which_calls_deal(pretend, items, keys, is_dealt):
    device = pretend(H100)
    q, k = (vkattn.empty((items, *shape, 128), FP16, device) for shape in ((32, 1), (8, keys)))
    vkattn.attention(q, k, k, kv_lens=[keys] * items)
    assert any(dict(kernel.constants).get("DEALT_SPLITS") for kernel in device.dispatcher.kernels) == is_dealt
