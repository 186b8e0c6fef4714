"""A graph reuses the memory of the tensors that died during its capture, and of no others."""

import threading

import numpy as np
import pytest
from workloads import assert_all, averaging_weight

import vkattn
from vkattn.core.copy import copy, fill
from vkattn.dtypes import FLOAT32

COUNT = 1024


def full(device, value):
    return vkattn.to_device(np.full(COUNT, value, np.float32), device)


def empty(device):
    return vkattn.Tensor.empty(device, (COUNT,), FLOAT32)


def copied(tensor):
    result = empty(tensor.device)
    copy(tensor, result)
    return result


def churn(device):
    """Writes -1 to a chain of tensors that die at once."""
    tensor = empty(device)
    fill(tensor, -1)
    for _ in range(12):
        tensor = copied(tensor)


def in_thread(action):
    thread = threading.Thread(target=action)
    thread.start()
    thread.join()


@pytest.mark.parametrize("chained", [True, False], ids=["chained", "independent"])
def test_captured_calls_hold_little_more_than_uncaptured_ones(make_device, chained):
    def calls(x, weight):
        for _ in range(300):
            y = None
            y = vkattn.linear(x, weight)
            x = y if chained else x
        return y

    peaks = []
    for captured in (False, True):
        device = make_device()
        x, weight = vkattn.to_device(np.full((4, 256), 3, np.float32), device), averaging_weight(device, 256)
        vkattn.linear(x, weight).numpy()
        before = device.statistics()
        if captured:
            with device.capture() as graph:
                result = calls(x, weight)
            graph.replay()
        else:
            result = calls(x, weight)
        assert_all(result, 3)
        after = device.statistics()
        peaks.append(after.peak_bytes)
        assert after.bytes_in_use - before.bytes_in_use <= (4 if chained else 12) * x.span_bytes
    assert peaks[1] <= 1.25 * peaks[0]


def test_temporaries_of_different_sizes_share_memory(make_device):
    device = make_device()
    source = full(device, 2)
    before = device.statistics().bytes_in_use
    with device.capture() as graph:
        tensor = source
        for rows in range(1, 40):
            wide = vkattn.Tensor.empty(device, (rows, COUNT), FLOAT32)
            copy(tensor.broadcast_to(wide.shape), wide)
            tensor = copied(wide.narrow(0, rows - 1, 1).reshape(COUNT))
        del wide
    graph.replay()
    assert_all(tensor, 2)
    assert device.statistics().bytes_in_use - before < 50 * 4 * COUNT


def test_held_tensors_and_views_keep_their_values(device):
    source = full(device, 0)
    with device.capture() as graph:
        churn(device)
        held, view = copied(copied(source)), copied(source).narrow(0, 5, 7)
        churn(device)
    for value in (1, 2):
        fill(source, value)
        graph.replay()
        assert_all(held, value)
        assert_all(view, value)


def upload_seven(tensor):
    vkattn.to_device(np.full(COUNT, 7, np.float32), out=tensor)


def fill_unobserved(tensor):
    with tensor.device.unobserved():
        fill(tensor, 7)


def fill_in_thread(tensor):
    in_thread(lambda: fill(tensor, 7))


def fill_by_another_graph(tensor):
    def run():
        with tensor.device.capture() as graph:
            fill(tensor, 7)
        graph.replay()

    in_thread(run)


@pytest.mark.parametrize("write", [upload_seven, fill_unobserved, fill_in_thread, fill_by_another_graph])
@pytest.mark.parametrize("used_before", [False, True])
def test_what_is_written_at_once_outlasts_its_tensor(device, write, used_before):
    with device.capture() as graph:
        churn(device)
        tensor = empty(device)
        if used_before:
            fill(tensor.narrow(0, 0, 1), 7)
        write(tensor)
        result = copied(tensor)
        fill(tensor.narrow(0, 0, 1), 7)
        del tensor
        churn(device)
    for _ in range(2):
        churn(device)
        graph.replay()
        assert_all(result, 7)


def test_an_older_tensor_that_dies_in_the_capture_keeps_its_values(device):
    older = full(device, 4)
    with device.capture() as graph:
        churn(device)
        result = copied(older)
        del older
        churn(device)
    for _ in range(2):
        churn(device)
        graph.replay()
        assert_all(result, 4)


def test_a_held_tensor_may_be_filled_between_replays(device):
    with device.capture() as graph:
        churn(device)
        untouched, partly = empty(device), empty(device)
        fill(partly.narrow(0, 0, 8), 9)
        results = copied(untouched), copied(partly)
        churn(device)
    for value in (1, 2):
        fill(untouched, value)
        fill(partly, value)
        graph.replay()
        assert_all(results[0], value)
        assert results[1].numpy().tolist() == [9] * 8 + [value] * (COUNT - 8)


def test_a_dead_tensor_may_carry_values_from_one_replay_to_the_next(device):
    source = full(device, 0)
    with device.capture() as graph:
        churn(device)
        state = empty(device)
        previous = copied(state)
        copy(source, state)
        del state
        churn(device)
    for value in (5, 6):
        fill(source, value)
        graph.replay()
    assert_all(previous, 5)


def test_a_cache_may_be_made_and_grown_in_a_capture_and_die_there(device):
    keys, values = (np.full((1, 1, 300, 8), value, np.float32) for value in (0, 3))
    q, k, v = (vkattn.to_device(array, device) for array in (keys[:, :, :1], keys, values))
    with device.capture() as graph:
        churn(device)
        cache = vkattn.KVCache(1, 1, 8, dtype="float32", device=device)
        cache.append(k, v)
        result, lse = cache.attend(q, return_lse=True)
        assert cache.capacity == 512
        del cache
        churn(device)
    churn(device)
    graph.replay()
    assert_all(result, 3)
    assert_all(lse, np.log(300))


def test_a_graphs_memory_goes_to_no_one_else(device):
    source, others = full(device, 1), []

    def allocate():
        others.extend(full(device, 8) for _ in range(4))

    with device.capture() as graph:
        churn(device)
        in_thread(allocate)
        with device.unobserved():
            allocate()
        result = copied(copied(source))
        churn(device)
    allocate()
    graph.replay()
    assert_all(result, 1)
    for tensor in others:
        assert_all(tensor, 8)


def test_a_graph_inside_another_outlives_its_own_object(device):
    source = full(device, 1)
    with device.capture() as inner:
        middle = copied(copied(copied(source)))
    with device.capture() as outer:
        inner.replay()
        first = copied(copied(middle))
        fill(source, 2)
        inner.replay()
        second = copied(copied(middle))
    del inner, middle
    others = [full(device, 8) for _ in range(8)]
    outer.replay()
    for tensor, value in ((first, 1), (second, 2), *((other, 8) for other in others)):
        assert_all(tensor, value)


@pytest.mark.parametrize("abandoned", [False, True])
def test_the_memory_returns_with_the_graph(make_device, abandoned):
    device = make_device()
    churn(device)
    before = device.statistics().bytes_in_use
    try:
        with device.capture() as graph:
            churn(device)
            copied(full(device, 1))
            survivor = empty(device)
            fill(survivor, 1)
            if abandoned:
                raise KeyError
        del graph
    except KeyError:
        pass
    fill(survivor, 3)
    churn(device)
    assert_all(survivor, 3)
    del survivor
    assert device.statistics().bytes_in_use == before


def test_no_room_for_the_temporaries_abandons_the_capture(make_device):
    device = make_device(limits={"memory_bytes": 3 << 20})
    with pytest.raises(vkattn.OutOfMemoryError), device.capture() as graph:
        fill(vkattn.Tensor.empty(device, (1 << 19,), FLOAT32), 1)
        held = vkattn.Tensor.empty(device, (1 << 19,), FLOAT32)
    with pytest.raises(vkattn.InvalidArgumentError, match="incomplete"):
        graph.replay()
    fill(held, 2)
    assert_all(held, 2)
