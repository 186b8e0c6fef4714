"""Threads, fork, exit, and what outlives what."""

import gc
import os
import weakref

import numpy as np
import pytest
from workloads import WORKLOADS, assert_all

import vkattn

each_workload = pytest.mark.parametrize("workload", WORKLOADS)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("opening", ["vkattn.default_device", "vkattn.Device"], ids=["shared", "one each"])
def test_eight_threads_from_a_cold_start(run_python, tmp_path, opening):
    source = f"""
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import vkattn
        from workloads import WORKLOADS, assert_all

        sys.setswitchinterval(2e-4)
        start = threading.Barrier(8)

        def work(number):
            start.wait()
            device = {opening}()
            for workload in WORKLOADS:
                call = workload(device, number)
                for _ in range(5):
                    assert_all(call(), number)
                with device.capture() as graph:
                    result = call()
                graph.replay()
                assert_all(result, number)
            return device

        with ThreadPoolExecutor(8) as threads:
            print(len(set(threads.map(work, range(8)))))
    """
    assert int(run_python(source, VKATTN_CACHE_DIR=str(tmp_path))) == (8 if opening == "vkattn.Device" else 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork()")
def test_forked_child_raises_and_names_spawn(run_python):
    """The fork comes while another thread holds the device."""
    source = """
        import gc, os, signal, sys, threading, warnings
        import numpy as np, vkattn
        from workloads import WORKLOADS, assert_all

        warnings.simplefilter("ignore", DeprecationWarning)
        device = vkattn.default_device()
        calls = [workload(device, 3) for workload in WORKLOADS]
        tensor, ones = calls[0](), np.ones((1, 1, 1, 8))
        other = vkattn.Device()
        held, forked = threading.Event(), threading.Event()

        def hold():
            with device.operation():
                held.set()
                forked.wait()

        threading.Thread(target=hold).start()
        held.wait()
        child = os.fork()
        if child == 0:
            signal.alarm(30)
            calls += [tensor.numpy, device.synchronize, vkattn.Device, lambda: vkattn.attention(ones, ones, ones)]
            for call in calls:
                try:
                    call()
                except vkattn.UnsupportedError as error:
                    print("spawn" in str(error), end=" ", flush=True)
            device.close()
            del other
            gc.collect()
            sys.exit(0)
        forked.set()
        print(os.waitpid(child, 0)[1])
        for call in calls:
            assert_all(call(), 3)
    """
    assert run_python(source).split() == ["True"] * 7 + ["0"]


@pytest.mark.once
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork()")
def test_fork_before_the_first_call_is_fine(run_python):
    source = """
        import os, sys, vkattn
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1])
        print(vkattn.to_device([5.0]).numpy()[0])
    """
    assert float(run_python(source, PYTHONWARNINGS="ignore")) == 5


def test_exit_with_cycles_running_work_and_a_busy_thread_is_silent(run_python):
    source = """
        import threading, vkattn
        from workloads import WORKLOADS

        device = vkattn.Device()
        close = device.dispatcher.close
        device.dispatcher.close = lambda: print(close() or "closed")
        cycle = [workload(device, 1) for workload in WORKLOADS]
        with device.capture() as graph:
            results = [call() for call in cycle]
        cycle += [cycle, graph, results, device]
        started = threading.Event()

        def keep_busy(graph=graph):
            while True:
                graph.replay()
                vkattn.to_device([1.0])
                started.set()

        threading.Thread(target=keep_busy, daemon=True).start()
        started.wait()
        del cycle, graph, results, device
    """
    assert run_python(source) == "closed\n"


@each_workload
def test_inputs_dropped_while_in_flight_stay_valid(device, workload):
    with device.operation():
        results = [workload(device, value)() for value in range(1, 9)]
    for value, result in enumerate(results, 1):
        assert_all(result, value)


@each_workload
def test_tensors_held_only_by_a_graph_stay_valid(device, workload):
    call = workload(device, 5)
    with device.capture() as graph:
        result = call()
    del call
    gc.collect()
    others = [workload(device, 9)() for _ in range(4)]
    graph.replay()
    del graph
    assert_all(result, 5)
    assert_all(others[-1], 9)


@pytest.mark.once
@pytest.mark.kompute
def test_use_after_close_raises(make_device):
    device = make_device()
    calls = [workload(device, 1) for workload in WORKLOADS]
    with device.capture() as graph:
        result = calls[0]()
    graph.replay()
    device.close()
    device.close()
    uses = [*calls, graph.replay, result.numpy, device.synchronize, device.capture().__enter__]
    for use in [*uses, lambda: vkattn.to_device(np.zeros(1), device)]:
        with pytest.raises(vkattn.InvalidArgumentError, match="closed"):
            use()


def test_closed_default_device_is_replaced(make_device, monkeypatch):
    first = make_device()
    monkeypatch.setattr(vkattn.runtime.process.this_process, "default", first)
    first.close()
    with vkattn.to_device([4.0]).device as second:
        assert second is vkattn.default_device() and second is not first


@pytest.mark.once
@pytest.mark.kompute
def test_dropped_device_is_closed_once_its_tensors_are_gone():
    tensor = WORKLOADS[0](vkattn.Device(), 2)()
    device, closer = weakref.ref(tensor.device), tensor.device._close_dispatcher
    gc.collect()
    assert_all(tensor, 2)
    del tensor
    gc.collect()
    assert device() is None and not closer.alive
