"""`device.precompile()`: nothing runs, nothing is trusted, and the driver compiles on several threads."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from attention_cases import FP32, assert_close, kernels_in, qkv

import vkattn
from vkattn import reference
from vkattn.ops.attention import routing

pytestmark = pytest.mark.once
UNKNOWN_ERROR = -13


@pytest.fixture
def cold(make_device, monkeypatch, tmp_path):
    """A device that has compiled nothing and run no self-test, on a host with two cores."""
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    return make_device()


@pytest.fixture
def before_compiling(vulkan_only, cold, monkeypatch):
    """Calls a function before the driver compiles each pipeline. If it returns a VkResult, the driver is not asked."""
    calls = cold.dispatcher.context.calls
    create = calls.vkCreateComputePipelines
    return lambda hook: monkeypatch.setattr(calls, "vkCreateComputePipelines", lambda *given: hook() or create(*given))


@pytest.fixture
def press_ctrl_c():
    if not hasattr(signal, "pthread_kill"):
        pytest.skip("no signals to threads")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


def on(device, arrays):
    return [vkattn.to_device(array, device) for array in arrays]


def three_kernels(x):
    return np.tanh(x), x + 1, vkattn.rms_norm(x)


@pytest.mark.kompute
def test_nothing_runs(cold):
    arrays = qkv(1, 2, 1, 3, 3, 16, dtype=FP32)
    q, k, v = on(cold, arrays)
    cache, out = vkattn.KVCache(1, 1, 16, dtype="float32", device=cold), vkattn.zeros(q.shape, device=cold)

    def step():
        cache.append(k, v)
        cache.attend(q, out=out)

    with cold.precompile():
        step()
    assert cache.lengths.tolist() == [0] and not out.numpy().any()
    step()
    assert_close(out.numpy(), reference.attention(*arrays, causal=True), FP32)


def test_the_calls_and_their_self_tests_then_compile_nothing(vulkan_only, cold):
    arrays = qkv(1, 2, 1, 1, 40, 32, dtype=FP32)
    q, k, v = on(cold, arrays)
    with cold.precompile():
        vkattn.attention(q, k, v, kernel="decode")
    compiled = cold.statistics().pipelines_compiled
    assert compiled >= 2
    assert_close(vkattn.attention(q, k, v, kernel="decode").numpy(), reference.attention(*arrays), FP32)
    assert cold.statistics().pipelines_compiled == compiled


@pytest.mark.kompute
def test_it_vouches_for_no_kernel(cold, monkeypatch):
    arrays = qkv(1, 2, 1, 1, 40, 32, dtype=FP32)
    q, k, v = on(cold, arrays)
    monkeypatch.setattr(routing, "_gives_known_values", lambda _, tiling, *rest: tiling.shader == "portable")
    with cold.precompile():
        vkattn.attention(q, k, v)
        vkattn.attention(q, k, v)
    with pytest.warns(RuntimeWarning, match="wrong result"), cold.profile() as profile:
        out = vkattn.attention(q, k, v)
    assert "portable" in kernels_in(profile) and "decode" not in kernels_in(profile)
    assert_close(out.numpy(), reference.attention(*arrays), FP32)


def test_pipelines_compile_side_by_side(cold, before_compiling):
    x, both = vkattn.to_device(np.ones(8, FP32), cold), threading.Barrier(2)

    def meet():
        both.wait(timeout=30)

    before_compiling(meet)
    with cold.precompile():
        np.tanh(x), x + 1
    assert (x + 1).numpy().tolist() == [2] * 8
    assert cold.statistics().pipelines_compiled == 2


def test_meanwhile_runs_during_the_compiling_and_leaves_the_device_to_others(cold, before_compiling):
    x, begun, done = vkattn.to_device(np.ones(8, FP32), cold), threading.Event(), threading.Event()
    seen = []

    def hold_back():
        begun.set()
        seen.append(done.wait(30))

    def meanwhile():
        assert begun.wait(30)
        other = threading.Thread(target=lambda: seen.append(x.numpy().sum() == 8))
        other.start()
        other.join(30)
        done.set()

    before_compiling(hold_back)
    with cold.precompile(meanwhile=meanwhile):
        x + 1
    assert seen == [True, True]
    assert (x + 1).numpy().tolist() == [2] * 8 and cold.statistics().pipelines_compiled == 1


@pytest.mark.kompute
def test_meanwhile_may_run_the_same_calls_precompile_and_raise(cold):
    x, results = vkattn.to_device(np.ones(8, FP32), cold), []

    def meanwhile():
        results.append((x + 1).numpy().tolist())
        with cold.precompile():
            x * x

    with cold.precompile(meanwhile=meanwhile):
        three_kernels(x)
    with pytest.raises(ZeroDivisionError), cold.precompile(meanwhile=lambda: 1 / 0):
        x - x
    with pytest.raises(vkattn.ArgumentTypeError, match="meanwhile is int"), cold.precompile(1):
        pass
    assert results == [[2] * 8] and not (x - x).numpy().any()


def test_a_precompile_in_meanwhile_neither_waits_for_the_outer_one_nor_ends_it(cold, before_compiling):
    """A model that loads in `meanwhile` makes one."""
    x, inner_ended, seen = vkattn.to_device(np.ones(8, FP32), cold), threading.Event(), []

    def meanwhile():
        with cold.precompile():
            pass
        inner_ended.set()

    before_compiling(lambda: seen.append(inner_ended.wait(5)))
    with cold.precompile(meanwhile=meanwhile):
        three_kernels(x)
    assert seen == [True] * 3 and cold.statistics().pipelines_compiled == 3


def test_meanwhile_may_close_the_device(vulkan_only, cold):
    x = vkattn.to_device(np.ones(8, FP32), cold)
    with pytest.raises(vkattn.InvalidArgumentError, match="is closed"), cold.precompile(meanwhile=cold.close):
        three_kernels(x)


def test_a_refused_pipeline_is_left_to_its_call(cold, before_compiling):
    x, refusals = vkattn.to_device(np.ones(8, FP32), cold), iter([UNKNOWN_ERROR])
    before_compiling(lambda: next(refusals, None))
    with cold.precompile():
        three_kernels(x)
    assert cold.statistics().pipelines_compiled == 2
    np.testing.assert_allclose([each.numpy()[0] for each in three_kernels(x)], [np.tanh(1), 2, 1], rtol=1e-5)


def test_ctrl_c_drops_what_has_not_begun(cold, before_compiling, press_ctrl_c, monkeypatch):
    x, begun = vkattn.to_device(np.ones(8, FP32), cold), []
    monkeypatch.setattr(os, "cpu_count", lambda: 1)

    def interrupt():
        begun.append(threading.current_thread())
        if len(begun) == 1:
            time.sleep(0.5)
            press_ctrl_c()
            time.sleep(1)

    before_compiling(interrupt)
    with pytest.raises(KeyboardInterrupt), cold.precompile():
        three_kernels(x)
    assert len(begun) == 1 and not begun[0].is_alive()
    assert (x + 1).numpy().tolist() == [2] * 8


def test_close_waits_for_a_compile_that_two_ctrl_cs_left_running(cold, before_compiling, press_ctrl_c):
    x, interrupted = vkattn.to_device(np.ones(8, FP32), cold), threading.Event()

    def interrupt_twice():
        for _ in range(2):
            time.sleep(0.5)
            press_ctrl_c()
        time.sleep(2)
        interrupted.set()

    before_compiling(interrupt_twice)
    with pytest.raises(KeyboardInterrupt), cold.precompile():
        np.tanh(x)
    cold.close()
    assert interrupted.is_set()


@pytest.mark.kompute
def test_a_tensor_made_inside_has_no_values_until_it_is_overwritten(device):
    with device.precompile():
        zeros, uploaded = vkattn.zeros(8, device=device), vkattn.to_device(np.ones(8, FP32), device)
        uploaded + 1
    for unknown in (zeros, zeros + 1):
        with pytest.raises(vkattn.InvalidArgumentError, match="made inside precompile"):
            unknown.numpy()
    assert np.add(uploaded, 1, out=zeros).numpy().tolist() == [2] * 8


@pytest.mark.parametrize("outer", ["capture", "precompile"])
@pytest.mark.parametrize("inner", ["capture", "precompile"])
def test_it_does_not_nest(device, outer, inner):
    with pytest.raises(vkattn.InvalidArgumentError, match="inside another"), getattr(device, outer)():
        getattr(device, inner)().__enter__()


def test_a_result_cannot_be_read_inside(device):
    x = vkattn.to_device(np.ones(8, FP32), device)
    with pytest.raises(vkattn.InvalidArgumentError, match="precompile"), device.precompile():
        (x + 1).numpy()
