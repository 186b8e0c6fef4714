"""Device loss, failed allocations, absurd sizes, long work and Ctrl-C."""

import contextlib
import signal
import sys
import types

import numpy as np
import pytest
from workloads import WORKLOADS, assert_all

import vkattn
from vkattn.core.copy import copy, fill
from vkattn.errors import PipelineError
from vkattn.runtime import host_memory

OUT_OF_HOST_MEMORY, OUT_OF_DEVICE_MEMORY, DEVICE_LOST, UNKNOWN = -1, -2, -4, -13
each_workload = pytest.mark.parametrize("workload", WORKLOADS)
needs_timers = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no interval timers")


def inject(monkeypatch, device, result, *functions):
    """Make the driver's `functions` return `result`."""
    for function in functions:
        monkeypatch.setattr(device.dispatcher.context.calls, function, lambda *arguments: result)


@each_workload
@pytest.mark.parametrize(
    "functions", [["vkQueueSubmit"], ["vkWaitForFences", "vkGetFenceStatus"]], ids=["submit", "wait"]
)
@pytest.mark.once
def test_lost_device_raises_from_then_on_and_is_replaced(vulkan_only, make_device, monkeypatch, workload, functions):
    device = make_device()
    monkeypatch.setattr(vkattn.runtime.process.this_process, "default", device)
    call = workload(device, 3)
    earlier = call()
    with monkeypatch.context() as patch, pytest.raises(vkattn.DeviceLostError):
        inject(patch, device, DEVICE_LOST, *functions)
        call().numpy()
    for use in (call, earlier.numpy, device.synchronize):
        with pytest.raises(vkattn.DeviceLostError, match="new Device"):
            use()
    with vkattn.default_device() as replacement:
        assert replacement is not device
        assert vkattn.to_device([6.0]).numpy() == 6


@each_workload
@pytest.mark.once
def test_failure_of_each_allocation_raises_and_leaves_the_device_intact(
    vulkan_only, make_device, monkeypatch, workload
):
    device = make_device()
    call = workload(device, 3)
    assert_all(call(), 3)
    held = []
    for function in ("vkAllocateMemory", "vkCreateBuffer", "vkEndCommandBuffer", "vkQueueSubmit"):
        with monkeypatch.context() as patch, pytest.raises(vkattn.OutOfMemoryError):
            inject(patch, device, OUT_OF_DEVICE_MEMORY, function)
            for _ in range(2000):
                held.append(call())
        assert_all(call(), 3)
    assert_all(held[-1], 3)


def refuse_pipelines(monkeypatch, device):
    def algorithm(*arguments):
        raise RuntimeError("vk::Device::createComputePipeline: ErrorUnknown")

    if device.backend == "kompute":
        monkeypatch.setattr(device.dispatcher.session, "manager", types.SimpleNamespace(algorithm=algorithm))
    else:
        inject(monkeypatch, device, UNKNOWN, "vkCreateComputePipelines")


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.once
@pytest.mark.kompute
def test_refused_pipeline_raises_at_its_dispatch_and_the_rest_goes_on(make_device, monkeypatch, captured):
    device = make_device()
    first, second, third = (vkattn.to_device(np.zeros(8, np.float32), device) for _ in range(3))
    with device.capture() if captured else contextlib.nullcontext() as graph:
        fill(first, 1)
        with monkeypatch.context() as patch, pytest.raises(PipelineError, match="copy"):
            refuse_pipelines(patch, device)
            copy(first, second)
        copy(first, third)
    if captured:
        graph.replay()
    assert [tensor.numpy().sum() for tensor in (first, second, third)] == [8, 0, 8]


@pytest.mark.parametrize("function", ["vkCreateShaderModule", "vkCreateComputePipelines"])
@pytest.mark.parametrize(
    ("result", "host_bytes", "error"),
    [
        (UNKNOWN, 0, PipelineError),
        (OUT_OF_HOST_MEMORY, 1 << 32, PipelineError),
        (OUT_OF_HOST_MEMORY, 0, vkattn.OutOfMemoryError),
        (OUT_OF_DEVICE_MEMORY, 1 << 32, vkattn.OutOfMemoryError),
        (DEVICE_LOST, 1 << 32, vkattn.DeviceLostError),
    ],
)
@pytest.mark.once
def test_refusal_is_told_from_other_faults(vulkan_only, make_device, monkeypatch, function, result, host_bytes, error):
    device = make_device()
    tensor = vkattn.to_device(np.zeros(8, np.float32), device)
    inject(monkeypatch, device, result, function)
    monkeypatch.setattr(host_memory, "available", lambda: host_bytes)
    with pytest.raises(error):
        fill(tensor, 1)


@pytest.mark.once
@pytest.mark.kompute
def test_full_device_refuses_more_and_keeps_its_cache(make_device):
    device = make_device(limits={"memory_bytes": 4 << 20})
    cache = vkattn.KVCache(1, 2, 8, dtype="float32", device=device)
    q = np.zeros((1, 2, 1, 8), np.float32)
    cache.append(q, q + 3)
    many = np.zeros((1, 2, 40_000, 8), np.float32)
    with pytest.raises(vkattn.OutOfMemoryError):
        cache.append(many, many)
    assert list(cache.lengths) == [1]
    assert_all(cache.attend(q), 3)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_absurd_sizes_fail_quickly_under_a_memory_cap(run_python):
    source = """
        import resource, time
        import numpy as np, vkattn
        from workloads import WORKLOADS, assert_all, averaging_weight

        def repeated(*shape):
            return np.broadcast_to(np.float32(0), shape)

        def resident_bytes():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        device = vkattn.default_device()
        calls = [workload(device, 3) for workload in WORKLOADS]
        for call in calls:
            call().numpy()
        weight, cache = averaging_weight(device), vkattn.KVCache(1, 2, 8, dtype="float32")
        cache.append(repeated(1, 2, 1, 8), repeated(1, 2, 1, 8) + 5)
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), resource.getrlimit(resource.RLIMIT_AS)[1]))
        before, small = resident_bytes(), repeated(1, 1, 4, 8)
        absurd = {
            "upload": lambda: vkattn.to_device(repeated(1 << 40)),
            "past the cap": lambda: vkattn.to_device(repeated(3 << 27)).numpy(),
            "batch": lambda: vkattn.attention(*[repeated(1 << 36, 1, 4, 8)] * 3),
            "heads": lambda: vkattn.attention(repeated(1, 1 << 36, 4, 8), small, small),
            "queries": lambda: vkattn.attention(repeated(1, 1, 1 << 36, 8), small, small),
            "keys": lambda: vkattn.attention(small, *[repeated(1, 1, 1 << 40, 8)] * 2),
            "head size": lambda: vkattn.attention(*[repeated(1, 1, 1, 1 << 36)] * 3),
            "capacity": lambda: vkattn.KVCache(1, 2, 8, capacity=1 << 40),
            "append": lambda: cache.append(*[repeated(1, 2, 1 << 36, 8)] * 2),
            "tokens": lambda: vkattn.linear(repeated(1 << 36, 256), weight),
        }
        for name, call in absurd.items():
            start = time.process_time()
            try:
                call()
                print(name, "did not raise")
            except (vkattn.OutOfMemoryError, vkattn.UnsupportedError):
                if time.process_time() - start > 2 or resident_bytes() - before > 200 << 20:
                    print(name, "was slow, or filled memory")
        for call in calls:
            assert_all(call(), 3)
        assert_all(cache.attend(repeated(1, 2, 1, 8)), 5)
    """
    assert run_python(source) == ""


@pytest.mark.once
@pytest.mark.kompute
def test_tiny_budget_gives_the_same_result_in_more_submissions(device, make_device):
    zeros = np.zeros((1, 1, 1024, 8), np.float32)
    v = np.broadcast_to(np.arange(1024, dtype=np.float32)[:, None], zeros.shape)
    counts = []
    for chosen in (device, make_device(limits={"submission_work": 2_000_000})):
        vkattn.attention(zeros, zeros, v, causal=True, device=chosen)  # past any self-test
        before = chosen.statistics().submissions
        assert_all(vkattn.attention(zeros, zeros, v, causal=True, device=chosen), v / 2)
        counts.append(chosen.statistics().submissions - before)
    assert counts[1] >= counts[0] + 4


@needs_timers
@pytest.mark.once
@pytest.mark.kompute
def test_ctrl_c_interrupts_a_wait_and_the_device_stays_usable(run_python):
    """The work is real, and the signal comes early in it."""
    source = """
        import signal, time
        import numpy as np, vkattn
        from workloads import assert_all

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        device = vkattn.default_device()
        tokens, duration = (512, 1) if device.capabilities.type == "software" else (16384, 4)  # a GPU speeds up
        q, v = (vkattn.to_device(np.full((1, 1, tokens, 8), value, np.float32)) for value in (0, 7))

        def run(calls):
            with device.capture() as graph:
                results = [vkattn.attention(q, q, v) for _ in range(calls)]
            return graph, results[-1]

        def seconds(graph):
            start = time.perf_counter()
            graph.replay()
            device.synchronize()
            return time.perf_counter() - start

        graph, _ = run(1)
        graph, result = run(int(duration / min(seconds(graph) for _ in range(5))) + 1)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        start = time.perf_counter()
        try:
            seconds(graph)
        except KeyboardInterrupt:
            interrupted = time.perf_counter() - start
        assert_all(result, 7)
        print(interrupted, time.perf_counter() - start)
        assert_all(vkattn.attention(q, q, v), 7)
    """
    interrupted, finished = map(float, run_python(source).split())
    assert interrupted < finished - 0.1


@pytest.mark.once
@pytest.mark.kompute
@needs_timers
def test_keyboard_interrupt_anywhere_leaves_the_device_usable(run_python):
    source = """
        import os, random, signal, sys, threading
        import numpy as np, vkattn
        from workloads import WORKLOADS, assert_all

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        # Python drops an interrupt that lands in a finalizer. A user would press again.
        sys.unraisablehook = lambda error: signal.setitimer(signal.ITIMER_REAL, 1e-3)
        random.seed(0)
        device = vkattn.default_device()
        calls = [workload(device, 3) for workload in WORKLOADS]
        with device.capture() as graph:
            replayed = calls[0]()
        cache = vkattn.KVCache(1, 2, 8, dtype="float32", capacity=4096)
        zero, one = (vkattn.to_device(np.full((1, 2, 1, 8), value, np.float32)) for value in (0, 1))
        with device.capture() as step:
            cache.append(zero, one)

        def work():
            cache.append(zero, one)
            step.replay()
            for call in calls:
                call()
            graph.replay()
            with device.profile():
                calls[0]()
            assert (vkattn.to_device(np.arange(9.0)).numpy() == np.arange(9)).all()

        def verify():
            for call in calls:
                assert_all(call(), 3)
            assert_all(replayed, 3)
            length = cache.lengths[0]
            _, lse = cache.attend(zero, return_lse=True)  # the logarithm of the length that the device has
            assert (np.exp(lse.numpy()).round() == length).all()
            cache.reset()

        work()
        for attempt in range(600):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
                while True:
                    work()
            except KeyboardInterrupt:
                pass
            if attempt % 10 == 0:
                verify()
        other = threading.Thread(target=lambda: (verify(), print("usable", flush=True)))
        other.start()
        other.join(60)
        os._exit(0)  # an interrupt may lose a handle, which the validation layer would report at exit
    """
    assert run_python(source) == "usable\n"
