"""`KVCache.extend` and `write`: layers that share their lengths, and RoPE on the way in."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, kernels_in, normal, once, refused
from cache_cases import STORED

import vkattn
from vkattn import reference
from vkattn.ops.layers import reference as exact

FREQUENCIES = 0.4 ** np.arange(4)


def new_cache(device, layers=2, dtype="float32", capacity=None):
    return vkattn.KVCache(2, 2, 8, dtype=dtype, capacity=capacity, layers=layers, device=device)


def projections(tokens, seed=0):
    """q, k and v in "bhsd" order."""
    return np.split(normal(2, 8, tokens, 8, dtype=FP32, seed=seed), [4, 6], axis=1)


def turned(x, first=0, frequencies=FREQUENCIES, **options):
    positions = np.reshape(first, (-1, 1)) + np.arange(x.shape[2])
    return exact.rope(x, np.broadcast_to(positions, (len(x), x.shape[2])), frequencies=frequencies, **options)


@pytest.mark.parametrize(
    ("stored", "source", "q_dtype", "dims", "pairs", "interleaved", "resident"),
    [
        ("float16", FP32, "float16", (16, 16), 8, False, False),
        ("float32", FP32, None, (13, 5), 3, False, False),
        once("bfloat16", FP16, "float32", (13, 20), 5, True, False),
        once("float32", BF16, None, (8, 8), 4, True, True),
        once("float16", FP32, "bfloat16", (8, 8), 0, False, False),
    ],
)
def test_views_of_a_joined_projection(device, stored, source, q_dtype, dims, pairs, interleaved, resident):
    (dim, value_dim), old = dims, [70_000, 3]
    cache = vkattn.KVCache(2, 2, dim, value_dim=value_dim, dtype=stored, device=device, capacity=70_005)
    cache.extend(max(old), old)
    joined = normal(2, 5, 8 * dim + 2 * value_dim, dtype=source)

    def views(array):
        parts = (array[..., : 6 * dim], array[..., 6 * dim : 8 * dim], array[..., 8 * dim :])
        return [part.reshape(2, 5, heads, -1) for part, heads in zip(parts, (6, 2, 2), strict=True)]

    frequencies = (0.7 ** np.arange(pairs)).astype(FP32 if resident else np.float64)
    given = vkattn.to_device(frequencies, device) if resident else frequencies if pairs else None
    q, k, v = views(vkattn.to_device(joined, device))
    with device.profile() as profile:
        positions = cache.extend(5)
        got = cache.write(k, v, layout="bshd", q=q, frequencies=given, interleaved=interleaved, q_dtype=q_dtype)
    assert kernels_in(profile) == {"extend", "append_rotary"}
    assert positions.dtype == np.int32 and positions.numpy().tolist() == old
    q, k, v = (array.swapaxes(1, 2) for array in views(joined))
    assert got.dtype == STORED.get(q_dtype, source)
    assert_close(got.numpy().swapaxes(1, 2), turned(q, old, frequencies, interleaved=interleaved))
    for item, first in enumerate(old):
        keys, values = (tensor.numpy()[item] for tensor in cache.read(first, first + 5))
        assert_close(keys, turned(k, old, frequencies, interleaved=interleaved)[item])
        np.testing.assert_array_equal(values, v[item].astype(STORED[stored]))


@pytest.mark.parametrize(
    ("dims", "normed", "pairs", "interleaved", "resident", "fused"),
    [
        ((128, 128), "qk", 64, False, False, True),
        once((21, 21), "qk", 7, False, False, True),
        once((24, 48), "q", 12, True, False, True),
        once((8, 8), "k", 0, False, False, True),
        once((8, 8), "qk", 4, False, True, False),
        once((16, 8), "qk", 4, False, False, False),
    ],
)
def test_heads_are_normalized_ahead_of_rope(device, dims, normed, pairs, interleaved, resident, fused):
    (dim, value_dim), frequencies = dims, 0.9 ** np.arange(pairs)
    cache = vkattn.KVCache(2, 2, dim, value_dim=value_dim, dtype="float32", device=device)
    q, k = np.split(normal(2, 8, 5, dim, dtype=FP32) * np.arange(1, 6, dtype=FP32)[:, None], [6], axis=1)
    v, weights = normal(2, 2, 5, value_dim, dtype=FP32), {name: normal(dim, seed=ord(name)) for name in normed}
    norms = {f"{name}_norm": vkattn.to_device(w, device) if resident else w for name, w in weights.items()}
    cache.extend(5)
    with device.profile() as profile:
        got = cache.write(k, v, q=q, frequencies=frequencies, interleaved=interleaved, eps=0.5, **norms)
    assert (len(profile.records) == 1) == fused
    keys, values = (tensor.numpy() for tensor in cache.read())
    for name, source, result in (("q", q, got), ("k", k, keys)):
        source = exact.rms_norm(source, weights[name], 0.5) if name in normed else source
        assert_close(result, turned(source, 0, frequencies, interleaved=interleaved))
    np.testing.assert_array_equal(values, v)


@pytest.mark.parametrize("dtype", ["float16", "q8_0"])
@pytest.mark.parametrize("limits", [{}, once({"buffer_range": 4096}), once({"workgroup_count": 1})], ids=str)
def test_each_layer_is_as_a_cache_of_its_own(make_device, dtype, limits):
    """Through ragged steps, growth, a reordering and a truncation. Only layer 0 turns its keys."""
    device = make_device(limits=limits)
    cache, alone = new_cache(device, dtype=dtype), [new_cache(device, 1, dtype) for _ in range(2)]
    for seed, (tokens, counts) in enumerate([(3, [3, 1]), (1, None), (260, [260, 9]), (2, [0, 2]), (1, None)]):
        before = cache.lengths
        on_device = vkattn.to_device(counts[::-1], device)[::-1] if seed == 3 else counts
        assert cache.extend(tokens, on_device).numpy().tolist() == before.tolist()
        for layer, single in enumerate(alone):
            q, k, v = projections(tokens, 2 * seed + layer)
            k[..., 7] += 30
            if layer == 0:
                assert_close(cache.write(k, v, q=q, frequencies=FREQUENCIES[:3]), turned(q, before, FREQUENCIES[:3]))
                k = turned(k, before, FREQUENCIES[:3]).astype(FP32)
            else:
                assert cache.write(k, v, layer=1) is None
            single.append(k, v, counts)
            np.testing.assert_allclose(cache.attend(q[:, :, :1], layer), single.attend(q[:, :, :1]), atol=2e-3)
        for each in (cache, *alone):
            if seed == 2:
                each.reorder([1, 0])
            if seed == 3:
                each.truncate([5, 200])
    assert cache.lengths.tolist() == [6, 201] and cache.capacity == 512


@pytest.mark.parametrize("dtype", ["float32", "q8_0"])
def test_a_replayed_step_until_the_cache_is_full(device, dtype):
    cache, (q, k, v) = new_cache(device, dtype=dtype, capacity=20), projections(20)
    inputs = [vkattn.to_device(array[:, :, :1], device) for array in (q, k, v)]
    cache.extend(20)  # what a graph does must not depend on the lengths at its capture
    cache.truncate(18)
    with device.capture() as graph:
        positions, results = cache.extend(1), []
        for layer in range(2):
            new_q = cache.write(*inputs[1:], layer=layer, q=inputs[0], frequencies=FREQUENCIES / (layer + 1))
            results.append(cache.attend(new_q, layer=layer, q_offset=positions))
    cache.reset()
    for token in range(20):
        for tensor, array in zip(inputs, (q, k, v), strict=True):
            vkattn.to_device(array[:, :, token : token + 1], out=tensor)
        graph.replay()
        assert positions.numpy().tolist() == [token] * 2
    for layer, result in enumerate(results):
        want = reference.attention(*(turned(x, 0, FREQUENCIES / (layer + 1)) for x in (q, k)), v, causal=True)
        np.testing.assert_allclose(result.numpy(), want[:, :, -1:], atol=3e-2 if dtype == "q8_0" else 1e-5)
        np.testing.assert_allclose(cache.attend(new_q, 1).numpy(), results[1].numpy(), atol=1e-5)
    graph.replay()
    for result in results:
        with pytest.raises(vkattn.InvalidArgumentError, match="full at 20 tokens"):
            result.numpy()
    assert cache.lengths.tolist() == [20, 20]


@pytest.mark.once
def test_extend_and_write_may_be_in_different_graphs(device):
    cache = new_cache(device, 1)
    q, k, v = (vkattn.to_device(array, device) for array in projections(1))
    with device.capture() as writing:
        cache.write(k, v, frequencies=FREQUENCIES)
    with device.capture() as whole:
        cache.extend(1)
        writing.replay()
        cache.attend(q)
    with device.capture() as extending:
        cache.extend(1)
    whole.replay()
    extending.replay()
    with refused(device, "layer 0 has not been written"):
        cache.attend(q)
    writing.replay()
    assert_close(cache.read()[0].numpy(), turned(np.repeat(k.numpy(), 2, axis=2)))


@pytest.mark.once
def test_frequencies_are_uploaded_once_and_followed_when_they_change(device):
    cache, frequencies = new_cache(device, 1), FREQUENCIES.copy()
    q, k, v = (vkattn.to_device(array, device) for array in projections(3))
    cache.extend(3)
    cache.write(k, v, q=q, frequencies=frequencies)
    uploaded = device.statistics().bytes_uploaded
    for same in (frequencies, frequencies.tolist()):
        cache.write(k, v, q=q, frequencies=same)
    assert device.statistics().bytes_uploaded == uploaded
    frequencies *= 3
    assert_close(cache.write(k, v, q=q, frequencies=frequencies).numpy(), turned(q.numpy(), 0, frequencies))


@pytest.mark.once
@pytest.mark.parametrize("extended", [False, True])
def test_the_reference_key_is_left_alone_once_every_item_has_fixed_it(device, extended):
    cache = new_cache(device, 1, "q8_0")

    def chooses(tokens, counts=None):
        with device.profile() as profile:
            if extended:
                cache.extend(tokens, counts)
                cache.write(*projections(tokens)[1:])
            else:
                cache.append(*projections(tokens)[1:], counts)
        return "key_reference" in kernels_in(profile)

    assert [chooses(20, [20, 15]), chooses(1), chooses(1)] == [True, True, False]
    cache.truncate([20, 4])
    assert [chooses(20, vkattn.to_device([1, 1], device)), chooses(1)] == [True, True]


@pytest.mark.once
def test_calls_out_of_order_and_bad_arguments_are_refused(device):
    cache, (q, k, v) = new_cache(device, capacity=4), projections(3)

    def check(message, call, *arguments, **options):
        with pytest.raises(vkattn.InvalidArgumentError, match=message):
            call(*arguments, **options)

    check("call extend first", cache.write, k, v)
    check("this cache has 2; call extend", cache.append, k, v)
    check("^layers is 0", new_cache, device, 0)
    check("^tokens is -1", cache.extend, -1)
    check("^counts holds 4", cache.extend, 3, [4, 0])
    check("past its capacity of 4", cache.extend, 5)
    cache.extend(3)
    check("k has 1 tokens, but the last extend was by 3", cache.write, k[:, :, :1], v[:, :, :1])
    check("^layer is 2", cache.write, k, v, layer=2)
    check("^layer is -1", cache.attend, q, -1)
    check("^q has 2 items, 3 tokens and 3 heads", cache.write, k, v, q=q[:, :3])
    check("^q_dtype is 'int32'", cache.write, k, v, q=q, q_dtype="int32")
    check("^q_dtype is given without q", cache.write, k, v, q_dtype="float16")
    check("^frequencies has shape", cache.write, k, v, frequencies=np.ones(5))
    check("^frequencies holds NaN", cache.write, k, v, frequencies=[np.nan])
    check("^k_norm has shape", cache.write, k, v, k_norm=np.ones(4))
    check("^q_norm is given without q", cache.write, k, v, q_norm=np.ones(8))
    check("^eps is -1", cache.write, k, v, k_norm=np.ones(8), eps=-1)
    cache.write(k, v)
    cache.attend(q)
    check("layer 1 has not been written", cache.attend, q, 1)
    check("layer 1 has not been written", cache.read, layer=1)
    check("layer 1 has not been written", cache.reorder, [1, 0])
    cache.reset()
    check("call extend first", cache.write, k, v)
    with refused(device, "layer 0 has not been written"), device.capture():
        cache.extend(3)
        cache.attend(vkattn.empty(q.shape, device=device))
    assert cache.extend(0).numpy().tolist() == [0, 0]
    assert cache.write(k[:, :, :0], v[:, :, :0], q=q[:, :, :0], frequencies=FREQUENCIES).shape == (2, 4, 0, 8)
