"""`sample`: its distribution, its seeds, and the edges of its input."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, normal, once

import vkattn
from vkattn.ops.sampling.reference import probabilities


def draws(device, row, count, **options):
    return vkattn.sample(np.broadcast_to(row, (count, len(row))), device=device, **options)


def assert_drawn_from(tokens, wanted):
    """Pearson's chi-square test at 4 standard deviations, with the rare tokens pooled."""
    counts, expected = np.bincount(tokens, minlength=len(wanted)), wanted * len(tokens)
    assert not counts[wanted == 0].any()
    rare = expected < 5
    counts, expected = (np.append(each[~rare], each[rare].sum()) for each in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic, variance = ((counts - expected) ** 2 / expected).sum(), 2 / (9 * (len(counts) - 1))
    assert np.cbrt(statistic / (len(counts) - 1)) < 1 - variance + 4 * variance**0.5  # Wilson and Hilferty


@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [(FP16, 1001), once(BF16, 49_152), once(FP32, 300_001), once(np.float64, 1)]
)
def test_greedy_takes_the_first_of_the_highest(device, dtype, vocabulary):
    logits = normal(4, vocabulary, dtype=dtype)
    logits[1, [vocabulary // 3, -1]] = 9
    logits[2, -1] = 9
    logits[3] -= 100
    with device.profile() as profile:
        tokens = vkattn.sample(logits, temperature=0, top_k=3, device=device)
    assert tokens.dtype == np.int32 and tokens.tolist() == logits.astype(FP32).argmax(axis=-1).tolist()
    assert len(profile.records) == 2


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.4}, {"top_k": 7}, {"top_p": 0.8}, {"temperature": 2.5, "top_k": 20, "top_p": 0.6}],
    ids=str,
)
def test_the_distribution(device, options):
    row = 1.5 * normal(50, dtype=FP32)
    row[[0, 17]] = -np.inf
    assert_drawn_from(draws(device, row, 8000, seed=1, **options), probabilities(row, **options))


def philox(counter, key):
    (a, b, c, d), (low, high) = np.array(np.broadcast_arrays(*counter), np.uint64), key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ low, second % 2**32, first >> 32 ^ d ^ high, first % 2**32
        low, high = (low + 0x9E3779B9) % 2**32, (high + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d], axis=-1)


def test_draws_from_a_large_vocabulary_are_those_of_float64(device):
    """Such winners come from the far tail of the noise, which no count of draws could check."""
    assert philox(([0], 0, 0, 0), (0, 0)).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]  # published
    row, rows = normal(262_144, dtype=FP32), np.arange(8)[:, None]
    words = philox((np.arange(len(row) // 2), 0, rows, 0), (5, 3)).reshape(len(rows), -1, 2)
    noise = -np.log(-np.log1p(-(words[..., 0] + (words[..., 1] + 0.5) / 2**32) / 2**32))
    tokens = draws(device, row, len(rows), temperature=2, seed=5 + 3 * 2**32)
    assert tokens.tolist() == (row / 2 + noise).argmax(axis=-1).tolist()


@pytest.mark.once
def test_a_long_tail_gets_its_share(device):
    row = np.zeros(20_000, FP32)
    row[12_345] = np.log(len(row))
    groups = np.where(row > 0, 10, np.arange(len(row)) // 2000)
    assert_drawn_from(groups[draws(device, row, 1500, seed=2)], np.bincount(groups, probabilities(row)))


@pytest.mark.once
@pytest.mark.parametrize("varied", [0, 1], ids=["seeds", "counters"])
def test_consecutive_words_draw_independently(device, varied):
    row, words = normal(5, dtype=FP32), np.zeros((8000, 2), np.int32)
    words[:, varied] = np.arange(len(words))
    tokens, wanted = draws(device, row, len(words), seed=words), probabilities(row)
    assert_drawn_from(5 * tokens[::2] + tokens[1::2], np.outer(wanted, wanted).ravel())


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "spread", "top_k", "top_p"),
    [
        (5000, FP32, 3, 40, 0.9),
        once(5000, BF16, 1, 300, None),
        once(5000, FP32, 1e-3, 3000, 0.5),
        once(262_144, FP32, 1, None, 0.3),
        once(262_144, FP32, 5, None, 0.7),
        once(1_100_000, FP32, 1, 100_000, 0.5),
    ],
)
def test_limits_draw_as_if_the_other_tokens_were_hidden(device, vocabulary, dtype, spread, top_k, top_p):
    row = (spread * normal(vocabulary, dtype=FP32)).astype(dtype)
    hidden = np.where(probabilities(row, 1, top_k, top_p) > 0, row.astype(FP32), -np.inf)
    count = 200 if vocabulary < 10_000 else 12
    assert (draws(device, row, count, top_k=top_k, top_p=top_p, seed=3) == draws(device, hidden, count, seed=3)).all()


@pytest.mark.parametrize("top_k", [None, 12])
def test_top_p_keeps_what_transformers_keeps(device, top_k):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    row = normal(50, dtype=FP32)
    scores = transformers.TopKLogitsWarper(top_k or 50)(None, torch.tensor(row[None]) / 1.5)
    kept = transformers.TopPLogitsWarper(0.6)(None, scores)[0].isfinite().numpy()
    tokens = draws(device, row, 1000, temperature=1.5, top_k=top_k, top_p=0.6, seed=4)
    assert set(tokens) == set(np.flatnonzero(kept))


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.9}, {"top_k": 4, "top_p": 0.9}], ids=str)
def test_extreme_logits(device, options):
    inf, nan, most = np.inf, np.nan, np.finfo(FP32).max
    for row, drawn in [
        ([-inf] * 5, {0}),
        ([nan] * 5, {0}),
        ([nan, -inf, -most, -nan, -inf], {2}),
        ([0, inf, most, inf, nan], {1, 3}),
        ([1e30, -most, 0, 1e30, 1e30], {0, 3, 4}),
        ([-0.0, 0.0, -200, -inf, 0.0], {0, 1, 4}),
    ]:
        assert set(draws(device, np.array(row, FP32), 64, seed=5, **options)) == drawn
        assert draws(device, np.array(row, FP32), 1, temperature=0) == min(drawn)


@pytest.mark.once
def test_extreme_options(device):
    row = np.array([1, 3, -np.inf, 2.999, 0], FP32)
    for options in ({"top_k": 1}, {"top_p": 0}, {"temperature": 1e-44}, {"temperature": 1e-44, "top_p": 0.9}):
        assert set(draws(device, row, 64, seed=6, **options)) == {1}
    assert set(draws(device, row, 64, seed=6, temperature=3e38, top_k=10**12, top_p=1)) == {0, 1, 3, 4}
    assert set(draws(device, row, 64, seed=6, temperature=3e38, top_p=0.4)) == {1, 3}
    assert vkattn.sample(row, temperature=0, device=device).shape == ()
    assert vkattn.sample(np.zeros((0, 3, 5), FP32), device=device).shape == (0, 3)


@pytest.mark.kompute
@pytest.mark.parametrize("top_k", [None, 30])
def test_calls_repeat_and_replays_draw_anew(device, top_k):
    logits = vkattn.zeros((8, 50), device=device)

    def call(seed):
        return tuple(vkattn.sample(logits, top_k=top_k, seed=seed).numpy())

    def replays(seed):
        with device.capture() as graph:
            tokens = vkattn.sample(logits, top_k=top_k, seed=seed)
        return [graph.replay() or tuple(tokens.numpy()) for _ in range(4)]

    assert call(7) == call(np.int64(7)) == replays(7)[0]
    assert len({call(seed) for seed in (7, 8, 7 + 2**32, -7, None, None)}) == 6
    assert replays(7) == replays(7)
    assert len({*replays(7), *replays(8), *replays(None), *replays(None)}) == 16


def test_a_row_with_its_own_seed_draws_as_it_would_alone(device):
    logits = normal(3, 50, dtype=FP32)
    on_device, words = vkattn.to_device(logits, device), vkattn.to_device([[5, 0], [5, 0], [-9, 0]], device)
    with device.capture() as graph:
        tokens = vkattn.sample(on_device, top_p=0.8, seed=words)
        words[:, 1] += 1
    together = [graph.replay() or tokens.numpy().tolist() for _ in range(6)]
    assert len(set(map(tuple, together))) == 6
    for counter, step in enumerate(together):
        pairs = [(5, counter), (5, counter), (-9, counter)]
        alone = (
            vkattn.sample(row, top_p=0.8, seed=pair, device=device) for row, pair in zip(logits, pairs, strict=True)
        )
        assert list(alone) == step
    assert vkattn.sample(on_device, top_p=0.8, seed=words[:, 0]).numpy().tolist() == together[0]
    assert vkattn.sample(on_device, top_p=0.8, seed=words[0, 0]).numpy().tolist()[:2] == together[0][:2]


@pytest.mark.once
def test_views_in_and_out(device):
    logits = normal(4, 3, 101, dtype=FP16)
    whole, ids = vkattn.to_device(logits, device), vkattn.zeros((4, 3, 2), "int32", device)
    for key in (np.s_[:, -1, 1:], np.s_[::-1, :2, 51:], np.s_[:, :, ::-2]):
        out = ids[..., 1][key[:2]]
        assert vkattn.sample(whole[key], top_k=9, seed=8, out=out) is out
        assert (out.numpy() == vkattn.sample(logits[key].copy(), top_k=9, seed=8, device=device)).all()
    assert not ids.numpy()[..., 0].any()


@pytest.mark.once
@pytest.mark.parametrize(
    "limits",
    [{"buffer_range": 16_384}, {"workgroup_count": 1}, {"workgroup_invocations": 8}, {"shared_bytes": 8192}],
    ids=str,
)
def test_a_small_device_draws_the_same(device, make_device, limits):
    logits, results = normal(7, 1500, dtype=FP32), []
    for each in (device, make_device(limits=limits)):
        on_device = vkattn.to_device(logits, each)
        with each.capture() as graph:
            tokens = vkattn.sample(on_device, top_k=200, top_p=0.8, seed=9)
        results.append([graph.replay() or tokens.numpy().tolist() for _ in range(2)])
    assert results[0] == results[1]


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("logits", value) for value in (np.zeros((3, 0), FP32), np.float32(1), np.zeros((3, 5), int))),
        *(("temperature", value) for value in (-1, np.nan, np.inf, None)),
        *(("top_k", value) for value in (0, 1.5, True)),
        *(("top_p", value) for value in (-0.1, 1.1, np.nan)),
        *(("seed", value) for value in (1.5, True, 2**64, "a", [1, 2], [1, 2, 2**31], np.zeros(3))),
        ("out", np.zeros(3, FP32)),
    ],
    ids=str,
)
def test_bad_arguments_are_named(device, name, value):
    with pytest.raises(vkattn.InvalidArgumentError, match=f"^{name} "):
        vkattn.sample(**{"logits": np.zeros((3, 5), FP32), name: value}, device=device)
