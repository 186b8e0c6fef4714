"""The error for a cache that a replay found full follows the data: it is never lost, and sticks to nothing else."""

import gc

import numpy as np
import pytest
from device_features import has

import vkattn
from vkattn.core.copy import fill

SHAPE = (1, 1, 1, 32)


def token(value=1):
    return vkattn.to_device(np.full(SHAPE, value, np.float32))


def new_cache(capacity=2, dtype="float32"):
    return vkattn.KVCache(1, 1, SHAPE[3], dtype=dtype, capacity=capacity)


def captured_step(cache, out, counts=None):
    q, k, v = token(), token(), token()
    with cache.device.capture() as step:
        cache.append(k, v, counts)
        cache.attend(q, out=out)
    return step


def overflowed(out):
    """A cache that has overflowed into `out`."""
    cache = new_cache()
    step = captured_step(cache, out)
    for _ in range(3):
        step.replay()
    return cache


def through_attention(x, out=None):
    return vkattn.attention(x, x, x, out=out)


def through_linear(x, out=None):
    weight = vkattn.QuantizedWeight.from_bytes(np.eye(32, dtype=np.float32), (32, 32), "F32")
    return vkattn.linear(x, weight, out=out)


def through_a_port(x, out=None):
    return vkattn.attention(x, x, x, out=out, kernel="cross")


def through_images(x, out=None):
    if not has(x.device, "storage_images"):
        pytest.skip("no images")
    return vkattn.attention(x, x, x, out=out, kernel="cross_image")


each_call = pytest.mark.parametrize("call", [through_attention, through_linear, through_a_port, through_images])


def assert_refused(*tensors):
    for tensor in tensors:
        with pytest.raises(vkattn.InvalidArgumentError, match="KVCache full"):
            tensor.numpy()


def assert_ones(*tensors):
    for tensor in tensors:
        np.testing.assert_allclose(tensor.numpy(), 1, rtol=1e-5)


@each_call
def test_it_passes_through_an_older_graph_and_leaves_with_the_data(device, call):
    hidden = token()
    with device.capture() as head:
        final = call(call(hidden))
    step = captured_step(new_cache(), hidden)
    for _ in range(2):
        step.replay()
        head.replay()
    assert_ones(final)
    step.replay()
    assert_ones(final)
    head.replay()
    assert_refused(final, hidden)
    vkattn.to_device(np.ones(SHAPE, np.float32), out=hidden)
    assert_ones(hidden)
    assert_refused(final)
    head.replay()
    assert_ones(final)


@each_call
def test_it_passes_through_calls_and_a_call_overwrites_it(call):
    bad, good, out = token(), token(), token()
    call(good, out)
    cache = overflowed(bad)
    for _ in range(2):  # a call's dispatches may be remembered
        assert_refused(call(call(bad)), call(bad, out))
        assert_ones(call(good), call(good, out))
    with pytest.raises(vkattn.InvalidArgumentError, match="KVCache full"):
        cache.attend(np.ones(SHAPE, np.float32))


def test_another_caches_step_overwrites_it():
    out = token()
    full = overflowed(out)
    step = captured_step(new_cache(100), out)
    assert_refused(out)
    step.replay()
    assert_ones(out)
    assert_refused(full.attend(token()))


def test_a_partial_or_refused_write_leaves_it(device):
    out = token()
    overflowed(out)
    device.upload(out.buffer, 0, np.ones(31), out.dtype)
    with pytest.raises(vkattn.UnsupportedError):  # the matrix units take no float32
        vkattn.attention(token(), token(), token(), out=out, kernel="coopmat")
    fill(out.narrow(3, 0, 8), 1)
    assert_refused(out)


@pytest.mark.parametrize("resident", [False, True], ids=["host counts", "resident counts"])
def test_results_from_before_it_stay_readable(resident):
    out, counts = token(), vkattn.to_device([1]) if resident else [1]
    step, copies = captured_step(new_cache(), out, counts), []
    for count in (1, 1, 0, 0, 1) if resident else (1, 1, 1):
        if resident:
            vkattn.to_device([count], out=counts)
        step.replay()
        copies.append(through_attention(out))
    assert_refused(copies.pop())
    assert_ones(*copies)


def test_in_one_graph_it_reaches_only_what_comes_from_it(device):
    out, other = token(), token()
    step, results = captured_step(new_cache(), out), []
    with device.capture() as graph:
        for _ in range(4):
            step.replay()
            results.append(through_attention(through_attention(out)))
        for _ in range(12):  # these take over the temporaries' memory
            other = through_attention(other)
    graph.replay()
    assert_ones(*results[:2], other)
    assert_refused(*results[2:])


@pytest.mark.parametrize("clear", [lambda cache: cache.reset(), lambda cache: cache.truncate(1)], ids=["reset", "crop"])
def test_truncating_ends_it_and_it_can_come_again(clear):
    out, cache = token(), new_cache()
    step = captured_step(cache, out)
    for _ in range(2):
        for _ in range(3):
            step.replay()
        derived = through_attention(out)
        assert_refused(out, derived)
        with pytest.raises(vkattn.InvalidArgumentError, match="KVCache full"):
            cache.reorder([0])
        clear(cache)
        step.replay()
        assert_ones(out, derived)


def test_it_outlives_its_cache_but_not_its_tensor():
    out = token()
    overflowed(out)
    gc.collect()
    assert_refused(out, through_attention(out))
    del out
    gc.collect()
    assert_ones(*(through_attention(token()) for _ in range(4)))


def test_growing_does_not_bring_the_lost_tokens_back():
    out, cache = token(), new_cache(None)
    cache.append(*np.ones((2, 1, 1, cache.capacity - 1, SHAPE[3]), np.float32))
    step = captured_step(cache, out)
    for _ in range(2):
        step.replay()
    cache.append(token(), token())
    assert cache.capacity == 512
    assert_refused(out, cache.attend(token()))
    cache.truncate(256)
    assert_ones(cache.attend(token()))


@pytest.mark.parametrize("dtype", ["float32", "q8_0"])
def test_it_passes_through_another_cache_until_that_is_reset(dtype):
    bad, later = token(), new_cache(8, dtype)
    overflowed(bad)
    later.append(bad, bad)
    later.append(token(), token())
    assert later.lengths.tolist() == [2]
    assert_refused(later.attend(token()))
    later.reset()
    later.append(token(), token())
    np.testing.assert_allclose(later.attend(token()).numpy(), 1, rtol=2e-2)


def test_two_full_caches_end_one_at_a_time():
    q, v = token(), token()
    first, second = overflowed(q), overflowed(v)
    both = vkattn.attention(q, q, v)
    first.reset()
    assert_ones(q)
    assert_refused(v, both)
    second.reset()
    assert_ones(both)


def test_a_profiled_replay_tells_too(device):
    out = token()
    with device.profile():
        overflowed(out)
    assert_refused(out)


def test_a_capture_leaves_counts_on_the_device_to_its_replays():
    cache, counts = new_cache(capacity=3), vkattn.to_device(np.array([2], np.int32))
    padded = vkattn.to_device(np.ones((1, 1, 4, 32), np.float32))
    with cache.device.capture() as step:
        cache.append(padded, padded, counts)
        out = cache.attend(token())
    step.replay()
    assert np.allclose(out.numpy(), 1) and cache.lengths.tolist() == [2]
    step.replay()
    with pytest.raises(vkattn.InvalidArgumentError, match="found the KVCache full"):
        out.numpy()
