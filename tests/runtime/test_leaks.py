"""Handles, device memory and resident memory stay flat."""

import gc
import sys

import numpy as np
import pytest
from workloads import WORKLOADS

from vkattn.dtypes import FLOAT32
from vkattn.runtime.dispatcher import TexelFormat


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_calls_of_varying_shapes(run_python):
    """Without the validation layer, whose own records grow."""
    source = """
        import gc, json, random, resource
        import numpy as np, vkattn
        from workloads import assert_all, averaging_weight

        random.seed(0)
        device = vkattn.default_device()
        weight, cache = averaging_weight(device), vkattn.KVCache(1, 2, 8, dtype="float32")

        def call(number):
            queries, keys = random.randint(1, 4), random.randint(1, 200)
            q, k = np.zeros((1, 2, queries, 8), np.float32), np.zeros((1, 2, keys, 8), np.float32)
            if number % 3 == 0:
                return vkattn.attention(q, k, k + number)
            if number % 3 == 1:
                return vkattn.linear(np.full((queries, 256), number % 1000, np.float32), weight) + number // 1000 * 1000
            cache.reset()
            cache.append(k, k + number)
            return cache.attend(q, causal=False)

        def measure(calls):
            for number in range(calls):
                assert abs(call(number) - number).max() <= 1e-5 * number
            device.synchronize()
            gc.collect()
            now = device.statistics()
            resident = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
            print(sum(now.handles.values()), now.bytes_in_use + now.bytes_pooled, now.pipelines_compiled, resident)

        measure(3000)  # until the bounded caches are full
        measure(10_000)
    """
    warm, end = (np.array(line.split(), int) for line in run_python(source, VKATTN_VALIDATION="").splitlines())
    handles, device_bytes, pipelines, resident_bytes = end - warm
    assert handles <= 8
    assert device_bytes <= 64 << 10
    assert pipelines == 0
    assert resident_bytes <= 8 << 20


@pytest.mark.once
def test_graphs_profiles_and_images_give_back_every_handle(vulkan_only, make_device):
    device = make_device()
    calls = [workload(device, 1) for workload in WORKLOADS]

    def use(times):
        for _ in range(times):
            with device.capture() as graph:
                for call in calls:
                    call()
            graph.replay()
            with device.profile():
                graph.replay()
            device.read_image(device.create_image((2, 3, 4), TexelFormat(FLOAT32, 4)))
        del graph
        gc.collect()
        device.synchronize()
        now = device.statistics()
        return {kind: count for kind, count in now.handles.items() if kind != "DescriptorPool"}, now.bytes_in_use

    assert use(3) == use(20)
