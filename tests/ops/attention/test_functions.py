"""`score_mod` and `mask_mod` in the fused kernels."""

import functools

import numpy as np
import pytest
from attention_cases import assert_close, every_option, normal, paged, qkv, refused, run

import vkattn
from vkattn import reference

DOCUMENT = np.repeat(np.arange(5, dtype=np.int32), [90, 7, 200, 303, 100])
BY_DISTANCE = normal(6, 64)


# Each takes what puts an array where it can be indexed, and gives a call's options.
def documents(place):
    document = place(DOCUMENT)
    return {"mask_mod": lambda b, h, q, kv: (document[q] == document[kv]) & (kv <= q)}


def stripes(place):
    return {"mask_mod": lambda b, h, q, kv: (kv // 40 + q // 30 + h + 2 * b) % 3 != 0}


def relative(place):
    table = place(BY_DISTANCE)
    return {"score_mod": lambda score, b, h, q, kv: score * (1 + b / 4) + table[h, np.minimum(abs(q - kv), 63)]}


def both(place):
    return stripes(place) | relative(place)


def check(device, kernel, functions, *arrays, **options):
    got, lse = run(device, kernel, *arrays, **functions(functools.partial(vkattn.to_device, device=device)), **options)
    want, want_lse = reference.attention(*arrays, **functions(np.asarray), **options, return_lse=True)
    assert_close(got, want)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5)


@pytest.mark.subgroups
def test_masks(target):
    check(*target, documents, *qkv(1, 2, 1, 700, 700))
    check(*target, stripes, *qkv(2, 4, 2, 45, 170))


@pytest.mark.once
@pytest.mark.kompute
def test_scores(device, fused):
    check(device, fused, relative, *qkv(2, 4, 2, 45, 170))


@pytest.mark.once
def test_quotients(device):
    """A score is multiplied by a reciprocal, but a quotient of indices stays exact."""

    def quotients(place):
        temperature = place(np.float32([3, -7]))
        return {"score_mod": lambda s, b, h, q, kv: 5 * np.tanh(s / 5) / temperature[h] + np.floor(kv / 41) + kv / -8}

    check(device, "decode", quotients, *qkv(1, 2, 1, 3, 170))


@pytest.mark.once
def test_with_every_other_option(device, fused):
    q, k, v = qkv(2, 6, 2, 19, 80)
    *pools, table = paged(k, v, 16)
    options = every_option(2, 6, 19, 80) | {"kv_lens": [80, 45], "q_offset": [50, -3], "block_table": table}
    check(device, fused, both, q, *pools, **options)


@pytest.mark.once
@pytest.mark.parametrize(
    "limits",
    [
        {"workgroup_count": (2, 99, 99)},
        {"workgroup_count": (99, 1, 1)},
        {"buffer_range": 2048},
        {"loop_iterations": 2100},
    ],
    ids=str,
)
def test_the_parts_of_a_call_know_their_indices(make_device, limits):
    check(make_device(limits=limits, without=["cooperative_matrix"]), "decode", both, *qkv(2, 4, 2, 45, 170))


def test_hidden_tiles_are_not_read(device, fused):
    """Values that are not finite would spoil a tile that was only masked."""
    q, k, v = qkv(1, 2, 1, 9, 6000)

    def ends(b, h, q_idx, kv_idx):
        return ((kv_idx >= 768) & (kv_idx < 800)) | ((kv_idx >= 5376) & (kv_idx < 5400))

    want = reference.attention(q, k, v, mask_mod=ends)
    v[:, :, :768] = v[:, :, 1536:5376] = np.nan
    assert_close(run(device, fused, q, k, v, mask_mod=ends)[0], want)


def test_rows_that_see_nothing_are_zero(device, fused):
    arrays = qkv(1, 2, 1, 9, 100)
    out, lse = run(device, fused, *arrays, mask_mod=lambda b, h, q, kv: (q > 4) & (kv < 0))
    assert not out.any() and np.isneginf(lse).all()


@pytest.mark.once
@pytest.mark.parametrize("slope", [0.6, -0.6])
def test_scores_that_rise_or_fall_from_tile_to_tile(device, fused, slope):
    table = np.float32([slope])

    def sloped(place):
        slopes = place(table)
        return {"score_mod": lambda score, b, h, q, kv: score + slopes[0] * (kv - 150) + np.where(kv == 70, -np.inf, 0)}

    check(device, fused, sloped, *qkv(1, 2, 1, 9, 300))


@pytest.mark.once
def test_a_score_of_minus_infinity_hides_its_key_under_a_softcap(device, fused):
    q, k, v = qkv(1, 2, 1, 9, 170)
    visible = (np.arange(170) % 50 != 7) & (np.arange(9)[:, None] != 3)
    options = {"softcap": 1.0, "score_mod": lambda s, b, h, q, kv: np.where((kv % 50 != 7) & (q != 3), s, -np.inf)}
    want = reference.attention(q, k, v, softcap=1.0, mask=visible)
    assert_close(run(device, fused, q, k, v, **options)[0], want)
    assert_close(reference.attention(q, k, v, **options), want, np.float32)


@pytest.mark.once
@pytest.mark.usefixtures("vulkan_only")  # Kompute has a pipeline for each set of buffers
def test_new_values_and_sizes_of_tables_need_no_pipeline(device):
    arrays = qkv(2, 4, 2, 45, 170)

    def with_tables(seed):
        document, table = np.sort(normal(170 + seed, seed=seed) * 2).astype(np.int32), normal(4 + seed, 64, seed=seed)

        def functions(place):
            placed = {id(DOCUMENT): document, id(BY_DISTANCE): table}
            return (lambda swapped: documents(swapped) | relative(swapped))(lambda array: place(placed[id(array)]))

        return functions

    check(device, "decode", with_tables(0), *arrays)
    pipelines = device.statistics().pipelines_compiled
    check(device, "decode", with_tables(1), *arrays)
    assert device.statistics().pipelines_compiled == pipelines


@pytest.mark.once
@pytest.mark.kompute
def test_replays_and_repeated_calls_see_new_values(device):
    arrays = qkv(2, 4, 2, 45, 170)
    q, k, v = (vkattn.to_device(array, device) for array in arrays)
    document, shift = vkattn.to_device(DOCUMENT, device), 0

    def mask_mod(b, h, q_idx, kv_idx):
        return document[q_idx + shift] == document[kv_idx]

    with device.capture() as graph:
        out = vkattn.attention(q, k, v, mask_mod=mask_mod, kernel="decode")
    for values in (DOCUMENT, DOCUMENT[::-1] // 2):
        vkattn.to_device(values, out=document)
        graph.replay()
        assert_close(out.numpy(), reference.attention(*arrays, mask=values[:45, None] == values[:170]))
    for shift in (0, 0, 390):
        got = vkattn.attention(q, k, v, mask_mod=mask_mod, kernel="decode")
        want = reference.attention(*arrays, mask=values[shift : shift + 45, None] == values[:170])
        assert_close(got.numpy(), want)


@pytest.mark.once
@pytest.mark.parametrize("limits", [{}, {"workgroup_count": (6, 99, 99)}, {"buffer_range": 4096}], ids=str)
def test_packed_sequences_count_from_their_own_start(make_device, limits):
    device = make_device(limits=limits)
    q, k, v = normal(110, 4, 8, dtype=np.float16), *(normal(300, 2, 8, dtype=np.float16, seed=seed) for seed in (1, 2))
    lengths = [0, 37, 38, 38, 110], [0, 50, 170, 175, 300]
    got = vkattn.attention_varlen(q, k, v, *lengths, **both(functools.partial(vkattn.to_device, device=device)))
    assert_close(got, reference.attention_varlen(q, k, v, *lengths, **both(np.asarray)))


@pytest.mark.once
def test_a_quantized_cache_gives_a_function_the_true_scores(device):
    q, k, v = qkv(1, 2, 1, 3, 40, 32)
    k += 3  # which the cache takes out of what it stores
    cache = vkattn.KVCache(1, 1, 32, dtype="q8_0", device=device)
    cache.append(k, v)
    options = {"score_mod": lambda score, b, h, q, kv: abs(score), "mask_mod": lambda b, h, q, kv: kv % 5 != q}
    assert (
        reference.relative_error(cache.attend(q, **options), reference.attention(q, k, v, causal=True, **options))
        < 2e-2
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 96, 128, 256])
def test_real_sizes(device, fused, dim):
    check(device, fused, lambda place: documents(place) | relative(place), *qkv(2, 6, 2, 700, 700, dim))
    check(device, fused, stripes, *qkv(2, 6, 2, 2, 3000, dim))


@pytest.mark.once
def test_what_is_refused(device):
    arrays = qkv()
    with refused(device, "mask_mod must take 4 arguments"):
        vkattn.attention(*arrays, mask_mod=lambda q, kv: q > kv, device=device)
    with refused(device, "score_mod is int; pass a function"):
        vkattn.attention(*arrays, score_mod=1, device=device)
    with refused(device, 'kernel="staged" does not support mask_mod', vkattn.UnsupportedError):
        vkattn.attention(*arrays, **stripes(None), kernel="staged", device=device)
