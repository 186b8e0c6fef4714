"""A cache's small calls on host arrays, which go through a mailbox and are repeated, against the same on `Tensor`s."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, normal

import vkattn
from vkattn import reference
from vkattn.core import host_calls, tuning

pytestmark = [pytest.mark.once, pytest.mark.kompute]


def token(value, tokens=1):
    return np.full((1, 2, tokens, 8), value, FP32)


def small_cache(device, **options):
    return vkattn.KVCache(1, 2, 8, dtype="float32", device=device, **options)


def mean_after(cache, value):
    """All keys are equal, so attention gives the mean of the values."""
    cache.append(token(0), token(value))
    result = cache.attend(token(0))
    assert np.ptp(result) == 0
    return pytest.approx(result.flat[0], rel=1e-5)


def warm_cache(device, **options):
    """It holds three ones, and its next step is a repetition."""
    cache = small_cache(device, **options)
    assert [mean_after(cache, 1) for _ in range(3)] == [1, 1, 1]
    return cache


def values_of(cache):
    return cache.read()[1].numpy()[0, 0, :, 0].tolist()


@pytest.mark.parametrize(("stored", "dtype"), [("float32", FP32), ("float16", BF16), ("q8_0", FP16)])
def test_steps_give_the_bits_that_tensors_give(device, stored, dtype):
    """They pass the 16 tokens that a reference key is chosen from, and the 256 at which the cache grows."""
    host, resident = (vkattn.KVCache(2, 1, 32, dtype=stored, device=device) for _ in range(2))
    for step, tokens in enumerate([13, 1, 1, 1, 1, 1, 236, 1, 1, 1, 1]):
        k, v = (normal(2, 1, tokens, 64, dtype=dtype, seed=2 * step + each)[..., ::2] for each in (0, 1))
        q = normal(2, 2, 1, 32, dtype=dtype, seed=99 + step)
        host.append(k, v)
        resident.append(vkattn.to_device(k, device), vkattn.to_device(v, device))
        want = resident.attend(vkattn.to_device(q, device)).numpy()
        np.testing.assert_array_equal(host.attend(q), want, strict=True)


def test_a_repetition_follows_each_change_of_the_call(device):
    cache, (k, v) = small_cache(device), (normal(1, 2, 6, 8, seed=seed) for seed in (0, 1))
    cache.append(k, v)
    calls = [
        lambda seed: {},
        lambda seed: {"scale": 0.1 * seed},
        lambda seed: {"softcap": 0.1 * seed},
        lambda seed: {"window": (seed, 0)},
        lambda seed: {"mask": normal(6, seed=seed)},
        lambda seed: {"bias": normal(6, seed=seed)},
        lambda seed: {"mask": np.arange(6) != seed},
        lambda seed: {"sinks": normal(2, seed=seed)},
    ]
    for options, seed in itertools.product(calls, (1, 1, 2)):
        q = normal(1, 2, 1, 8, seed=seed + 5)
        want = reference.attention(q, k, v, causal=True, **options(seed))
        assert reference.relative_error(cache.attend(q, **options(seed)), want) < 1e-5
    q = normal(1, 2, 2, 8, seed=7)
    for layout, axis in (("bhsd", 1), ("bshd", 2)):  # one shape, and two meanings
        want = reference.attention(q.swapaxes(1, axis), k, v, causal=True).swapaxes(1, axis)
        assert reference.relative_error(cache.attend(q, layout=layout), want) < 1e-5


def test_a_repetition_is_still_checked(device):
    cache = warm_cache(device, capacity=3)
    with pytest.raises(vkattn.InvalidArgumentError, match="capacity"):
        cache.append(token(0), token(1))
    cache.attend(token(0), softcap=1)
    with pytest.raises(vkattn.InvalidArgumentError, match="softcap"):
        cache.attend(token(0), softcap=True)
    cache.reset()
    assert not cache.attend(token(0)).any()


def test_each_layer_is_read_for_itself(device):
    cache = small_cache(device, layers=2)
    cache.extend(1)
    for layer in range(2):
        cache.write(token(0), token(layer + 1), layer=layer)
    assert [cache.attend(token(0), layer).mean() for layer in (0, 0, 1, 1, 0)] == [1, 1, 2, 2, 1]


def test_no_call_overwrites_what_another_still_needs(device):
    """An append is not even submitted when it returns, and all caches share a mailbox."""
    caches, new = [warm_cache(device) for _ in range(2)], token(0)
    results = [caches[0].attend(token(0))]
    for value in range(2, 8):
        new[...] = value
        caches[value % 2].append(token(0), new)
    results.append(caches[0].attend(token(0)))
    assert [values_of(cache) for cache in caches] == [[1, 1, 1, 2, 4, 6], [1, 1, 1, 3, 5, 7]]
    assert [result.mean() for result in results] == pytest.approx([1, 2.5])


def test_threads_share_the_mailbox(device):
    def decode(value):
        cache = small_cache(device)
        return [mean_after(cache, value * (2 * step + 1)) for step in range(20)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(decode, range(1, 5))) == [[value * n for n in range(1, 21)] for value in range(1, 5)]


def test_captures_and_profiles_see_a_call_that_was_repeated(device):
    cache = warm_cache(device, capacity=6)
    with device.profile() as profile:
        assert mean_after(cache, 5) == 2
    assert [record.kernel.split(".")[0] for record in profile.records] == ["append", "decode"]
    with device.capture() as graph:
        cache.append(token(0), token(7))
    assert mean_after(cache, 2) == 2  # this takes the mailbox, and the graph keeps its own token
    graph.replay()
    assert values_of(cache) == [1, 1, 1, 5, 2, 7]
    graph.replay()
    with pytest.raises(vkattn.InvalidArgumentError, match="full"):
        cache.attend(token(0))
    cache.reset()
    assert mean_after(cache, 4) == 4


def test_a_dropped_cache_gives_back_its_memory_behind_its_queued_append(device):
    warm_cache(device)
    before = device.statistics().bytes_in_use
    cache = warm_cache(device)
    cache.append(token(9), token(9))
    del cache
    heirs = [vkattn.zeros((1, 2, 256, 8), device=device) for _ in range(2)]
    assert not any(heir.numpy().any() for heir in heirs)
    del heirs
    assert device.statistics().bytes_in_use == before


def test_a_step_is_one_submission_with_no_transfer_and_no_planning(vulkan_only, make_device, monkeypatch):
    device = make_device()
    cache, dispatcher = warm_cache(device), device.dispatcher
    before = device.statistics().submissions
    for name in ("write", "read", "dispatch", "allocate"):
        monkeypatch.setattr(dispatcher, name, None)
    assert mean_after(cache, 5) == 2
    assert device.statistics().submissions == before + 1


def test_a_new_choice_of_kernel_ends_the_repetition(vulkan_only, make_device):
    device = make_device()
    cache, dispatched = warm_cache(device), []
    tuning.plans(device).clear()
    with pytest.MonkeyPatch.context() as patch:
        dispatch = device.dispatcher.dispatch
        patch.setattr(device.dispatcher, "dispatch", lambda each: (dispatched.append(each), dispatch(each)))
        assert mean_after(cache, 5) == 2
    assert len(dispatched) >= 2


def test_what_does_not_fit_is_transferred(device, monkeypatch):
    cache = warm_cache(device)
    monkeypatch.setattr(host_calls, "MAILBOX_BYTES", 512)
    cache.append(token(0, 9), token(5, 9))
    np.testing.assert_allclose(cache.attend(token(0, 9), causal=False), 4, rtol=1e-5)
    assert mean_after(cache, 4) == 4


@pytest.mark.parametrize("functions", [["vkQueueSubmit"], ["vkWaitForFences", "vkGetFenceStatus"]])
def test_a_lost_or_closed_device_is_not_touched_again(vulkan_only, make_device, monkeypatch, functions):
    device = make_device()
    cache = warm_cache(device)
    with monkeypatch.context() as patch, pytest.raises(vkattn.DeviceLostError):
        for function in functions:
            patch.setattr(device.dispatcher.context.calls, function, lambda *arguments: -4)
        mean_after(cache, 1)
    for error in (vkattn.DeviceLostError, vkattn.InvalidArgumentError):
        with pytest.raises(error):
            cache.append(token(0), token(1))
        with pytest.raises(error):
            cache.attend(token(0))
        device.close()  # which unmaps the mailbox


def test_an_interrupted_step_leaves_its_token_whole_or_out(vulkan_only, make_device):
    """The interrupt comes on entering each function in turn."""
    cache = warm_cache(make_device())
    for position in itertools.count():
        calls = itertools.count()

        def interrupt(frame, event, _, calls=calls, position=position):
            if event == "call" and "vkattn" in frame.f_globals["__name__"] and next(calls) == position:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            mean_after(cache, 2)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        mean = mean_after(cache, 3)
        assert values_of(cache) in ([1, 1, 1, 3], [1, 1, 1, 2, 3])
        assert mean == np.mean(values_of(cache))
        cache.truncate(2)
        assert mean_after(cache, 1) == 1
    assert position > 30
