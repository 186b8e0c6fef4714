"""Barriers go between dispatches that depend on each other, and only there.

A software driver runs dispatches one by one, so there it is the validation layer that finds a missing barrier.
"""

import contextlib
import itertools
import os
import random

import numpy as np
import pytest
from workloads import assert_all, averaging_weight

import vkattn
from vkattn.bench.timing import captured
from vkattn.core.copy import copy, dense, fill
from vkattn.dtypes import FLOAT16, FLOAT32

both_ways = pytest.mark.parametrize("replayed", [False, True], ids=["eager", "replayed"])


def zeros(device, count=64):
    return vkattn.to_device(np.zeros(count, np.float32), device)


def barriers_between(device, calls, replayed):
    """The barriers between the dispatches of `calls()`, and its result."""
    calls()  # self-tests have barriers of their own
    if replayed:
        with device.capture() as graph:
            result = calls()
    zeros(device)  # a transfer orders all before it
    before = device.statistics().barriers
    if replayed:
        graph.replay()
    else:
        result = calls()
    return device.statistics().barriers - before - replayed, result  # a replay starts with one


PAIRS = {
    "nothing shared": (lambda a, b, c: (fill(a, 1), fill(b, 1)), 0),
    "read after read": (lambda a, b, c: (copy(a, b), copy(a, c)), 0),
    "read after write": (lambda a, b, c: (copy(a, b), copy(b, c)), 1),
    "write after read": (lambda a, b, c: (copy(a, b), copy(c, a)), 1),
    "write after write": (lambda a, b, c: (copy(a, b), copy(c, b)), 1),
    "past a third": (lambda a, b, c: (fill(a, 1), fill(b, 1), copy(a, c)), 1),
}


@both_ways
@pytest.mark.parametrize("name", PAIRS)
def test_only_a_hazard_takes_a_barrier(vulkan_only, device, name, replayed):
    calls, wanted = PAIRS[name]
    tensors = [zeros(device) for _ in range(3)]
    assert barriers_between(device, lambda: calls(*tensors), replayed)[0] == wanted


@pytest.mark.subgroups
@pytest.mark.skipif(os.environ.get("VKATTN_VALIDATION") != "1", reason="VKATTN_VALIDATION is not 1")
@pytest.mark.parametrize(
    ("name", "replayed"),
    [
        *itertools.product(["read after write", "write after read"], [False, True]),
        ("write after write", False),  # within one command buffer, the layer does not report this one for shaders
    ],
)
def test_validation_sees_each_missing_barrier(vulkan_only, make_device, validation_messages, name, replayed):
    """Eager calls are submissions of their own, so this also shows that the layer looks across those."""
    device = make_device()
    tensors = [vkattn.Tensor.empty(device, (64,), FLOAT32) for _ in range(3)]
    context = device.dispatcher.context
    context.calls.vkCmdPipelineBarrier = lambda *arguments: None
    with device.capture() if replayed else contextlib.nullcontext():
        PAIRS[name][0](*tensors)
    device.synchronize()
    assert any(name.upper().replace(" ", "_") in message.replace("-", "_") for message in validation_messages())


@both_ways
def test_q_k_and_v_are_projected_at_once(vulkan_only, device, replayed):
    x = vkattn.to_device(np.full((1, 256), 3, np.float32), device)
    weights = [averaging_weight(device) for _ in range(3)]
    barriers, results = barriers_between(device, lambda: [vkattn.linear(x, w) for w in weights], replayed)
    assert barriers == 0
    for result in results:
        assert_all(result, 3)


def test_calls_with_scratch_interleave_in_a_graph(vulkan_only, device):
    x = vkattn.to_device(np.full(64, 3, np.float32), device)

    def call():
        return dense(dense(dense(x, FLOAT16), FLOAT32), FLOAT16)

    barriers, results = barriers_between(device, lambda: [call() for _ in range(3)], True)
    assert barriers == barriers_between(device, call, True)[0] == 2
    for result in results:
        assert_all(result, 3)


@both_ways
def test_unused_outputs_are_no_hazard(vulkan_only, device, replayed):
    x = vkattn.to_device(np.ones((1, 1, 1, 8), np.float32), device)
    assert barriers_between(device, lambda: [vkattn.attention(x, x, x) for _ in range(300)], replayed)[0] <= 1


def test_a_buffer_from_the_pool_waits_for_its_last_user(vulkan_only, make_device):
    device = make_device()

    def calls():
        for _ in range(2):
            fill(vkattn.Tensor.empty(device, (5000,), FLOAT32), 1)

    assert barriers_between(device, calls, False)[0] == 1


def test_disjoint_ranges_of_a_buffer_overlap_in_a_graph(vulkan_only, make_device):
    device = make_device(limits={"buffer_range": 4096})
    whole = zeros(device, 4096)

    def fills(*starts):
        return lambda: [fill(whole.narrow(0, start, 512), 1) for start in starts]

    assert barriers_between(device, fills(0, 512, 2048), True)[0] == 0
    assert barriers_between(device, fills(0, 256), True)[0] == 1


def test_the_benchmarks_repeats_run_one_after_another(vulkan_only, device):
    outputs = [zeros(device) for _ in range(5)]
    run = captured(device, lambda index: fill(outputs[index], 1), len(outputs))
    before = device.statistics().barriers
    run(2)
    assert device.statistics().barriers - before == 10


@pytest.mark.parametrize("seed", range(6))
def test_any_program_gives_what_it_would_in_order(device, seed):
    """Random copies between tensors that come and go: eagerly, replayed, profiled, and inside another graph."""
    choose = random.Random(seed)
    steps = [(choose.choice("ccnnnf"), *choose.sample(range(8), 2)) for _ in range(80)]
    inputs = [vkattn.to_device(np.full(64, number, np.float32), device) for number in range(8)]

    def run():
        tensors = [dense(tensor, FLOAT16) for tensor in inputs]
        for number, (kind, source, target) in enumerate(steps):
            if kind == "n":
                tensors[target] = vkattn.Tensor.empty(device, (64,), (FLOAT16, FLOAT32)[number % 2])
            if kind == "f":
                fill(tensors[target].narrow(0, 8 * source, 8), number)
            else:
                copy(tensors[source], tensors[target])
        return tensors

    wanted = np.arange(8.0).repeat(64).reshape(8, 64)
    for number, (kind, source, target) in enumerate(steps):
        if kind == "f":
            wanted[target, 8 * source : 8 * source + 8] = number
        else:
            wanted[target] = wanted[source]

    eager = run()
    with device.capture() as graph:
        results = run()
    with device.capture() as twice:
        graph.replay()
        graph.replay()
    for replay, profiled in ((graph.replay, False), (graph.replay, True), (twice.replay, False)):
        for tensor in results:
            fill(tensor, -1)
        with device.profile() if profiled else contextlib.nullcontext():
            replay()
        copies = [dense(tensor, FLOAT32) for tensor in results]
        np.testing.assert_array_equal([tensor.numpy() for tensor in copies], wanted)
    np.testing.assert_array_equal([tensor.numpy() for tensor in eager], wanted)


def test_work_in_place_waits_for_others_but_not_for_itself(vulkan_only, device):
    a, b, c = (vkattn.to_device(np.ones(64, np.float32), device) for _ in range(3))
    a += 1
    before = device.statistics().barriers
    b += 1
    c += 1
    assert device.statistics().barriers == before
    c += 1
    assert device.statistics().barriers == before + 1
    assert (c.numpy() == 3).all()
