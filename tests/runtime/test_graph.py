"""Capture, replay and profile."""

import threading

import numpy as np
import pytest

import vkattn
from vkattn.core.copy import copy, dense, fill
from vkattn.dtypes import FLOAT16, FLOAT32


def zeros(device, count=8):
    return vkattn.to_device(np.zeros(count, np.float32), device)


def shifter(device, count):
    """A tensor [1, 0, 0, ...] and a graph that moves it one place on, so that the ones count the replays."""
    state, spare = vkattn.to_device(np.eye(1, count, dtype=np.float32)[0], device), zeros(device, count - 1)
    with device.capture() as graph:
        copy(state.narrow(0, 0, count - 1), spare)
        copy(spare, state.narrow(0, 1, count - 1))
    return state, graph


def test_capture_runs_nothing_and_each_replay_runs_once(device):
    state, graph = shifter(device, 64)
    assert state.numpy().sum() == 1
    for _ in range(40):
        graph.replay()
    assert state.numpy().sum() == 41


def test_replay_reads_what_the_tensors_hold_then(device):
    source = zeros(device)
    with device.capture() as graph:
        result = dense(dense(source, FLOAT16), FLOAT32)
    for value in (3, 5):
        fill(source, value)
        graph.replay()
        assert (result.numpy() == value).all()


def test_graph_past_the_budget_goes_out_in_several_submissions(make_device):
    device = make_device(limits={"submission_work": 1})
    state, graph = shifter(device, 8)
    device.synchronize()
    before = device.statistics().submissions
    graph.replay()
    device.synchronize()
    assert device.statistics().submissions - before >= 2
    assert state.numpy().sum() == 2


def test_long_graph_and_long_profile(device):
    state, step = shifter(device, 200)
    with device.capture() as graph:
        for _ in range(70):
            step.replay()
    assert state.numpy().sum() == 1
    with device.profile() as profile:
        graph.replay()
        graph.replay()
    assert len(profile.records) == 280
    assert state.numpy().sum() == 141


def test_profile_records(device):
    small, large = zeros(device), zeros(device, 1 << 20)
    fill(small, 0)
    with device.profile() as outer:
        fill(small, 1)
        with device.unobserved():
            fill(small, 2)
        with device.profile() as inner:
            fill(large, 3)
    fill(small, 4)
    first, second = outer.records
    assert inner.records == [second]
    assert (first.kernel, first.grid, first.constants["ARRAYS_USED"]) == ("copy", (1, 1, 1), 0)
    assert second.grid[0] > 1
    assert 0 < second.seconds <= outer.seconds < 10


def test_reading_in_a_capture_is_refused_unless_unobserved(device):
    tensor = zeros(device)
    with device.capture():
        fill(tensor, 1)
        with pytest.raises(vkattn.InvalidArgumentError, match="capture"):
            tensor.numpy()
        with device.unobserved():
            fill(tensor, 2)
            assert (tensor.numpy() == 2).all()


def test_unfinished_graphs_refuse_replay(device):
    with pytest.raises(KeyError), device.capture() as graph:
        with pytest.raises(vkattn.InvalidArgumentError, match="still being captured"):
            graph.replay()
        with pytest.raises(vkattn.InvalidArgumentError, match="inside another"), device.capture():
            pass
        raise KeyError
    assert device.capturing is None
    with pytest.raises(vkattn.InvalidArgumentError, match="incomplete"):
        graph.replay()


def test_capture_and_profile_belong_to_their_thread(device):
    tensor = zeros(device)
    with device.profile() as profile:
        with device.capture() as graph:
            other = threading.Thread(target=fill, args=(tensor, 7))
            other.start()
            other.join()
        graph.replay()
    assert profile.records == []
    assert (tensor.numpy() == 7).all()


def test_callback_may_refuse_a_replay(device):
    state, step = shifter(device, 8)
    allowed, failures = [None, None], []
    step.before_replay(allowed.pop)
    step.after_failed_replay(lambda: failures.append(None))
    with device.capture() as graph:
        step.replay()
    step.replay()
    graph.replay()
    with pytest.raises(IndexError):
        graph.replay()
    assert (state.numpy().sum(), len(failures)) == (3, 1)


def test_to_device_feeds_a_graph_between_replays_that_do_not_wait(device):
    zeros, value = np.zeros((1, 1, 1, 8), np.float32), vkattn.to_device(np.zeros((1, 1, 1, 8), np.float32))
    query, cache = vkattn.to_device(zeros), vkattn.KVCache(1, 1, 8, dtype="float32", capacity=8)
    with device.capture() as step:
        cache.append(query, value)
        mean = cache.attend(query)
    for token in (1, 2, 6):
        assert vkattn.to_device(zeros + token, out=value) is value
        step.replay()
    np.testing.assert_allclose(mean.numpy(), 3, rtol=1e-6)
    for array, out in ((zeros[0], value), (zeros.astype(np.float16), value), (zeros, zeros.copy())):
        with pytest.raises(vkattn.InvalidArgumentError, match="^out is"):
            vkattn.to_device(array, out=out)
