"""Other drivers' heaps and memory types. Each is served by the one type of the software driver under the test."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
from workloads import WORKLOADS, assert_all

import vkattn
from vkattn.core.copy import dense, fill
from vkattn.dtypes import FLOAT16, FLOAT32
from vkattn.runtime import device as runtime
from vkattn.runtime.dispatcher import TexelFormat
from vkattn.runtime.vulkan import backend, context, mapped, physical, staging
from vkattn.runtime.vulkan.api import vk
from vkattn.runtime.vulkan.heaps import CACHED, COHERENT, LOCAL, VISIBLE, Heaps, MemoryType

pytestmark = pytest.mark.once

MIB = 1 << 20
MAPPED, PROTECTED, AMD_UNCACHED = VISIBLE | COHERENT, 0x20, 0xC0
# Whether it is integrated, its heaps in MiB (scaled down), and the flags and heap of each type.
DISCRETE = False, [64, 128, 2], [(0, 1), (LOCAL, 0), (MAPPED, 1), (MAPPED | CACHED, 1), (LOCAL | MAPPED, 2)]
RESIZABLE_BAR = False, [64, 128], [(LOCAL, 0), (MAPPED, 1), (LOCAL | MAPPED, 0), (MAPPED | CACHED, 1)]
CARVE_OUT = True, [4, 16], [(LOCAL, 0), (MAPPED, 1), (MAPPED | CACHED, 1), (LOCAL | AMD_UNCACHED, 0)]
RADV_APU = True, [8, 16], [(LOCAL, 1), (MAPPED, 0), (LOCAL | MAPPED, 1), (MAPPED | CACHED, 0)]
APPLE = True, [64], [(LOCAL, 0), (LOCAL | MAPPED | CACHED, 0)]
MALI = True, [64, 4], [(LOCAL, 0), (LOCAL | VISIBLE | CACHED, 0), (LOCAL | MAPPED, 0), (LOCAL | PROTECTED, 1)]
NOTHING_LOCAL = False, [2, 64], [(MAPPED, 0), (MAPPED | CACHED, 1)]


@pytest.fixture
def open_with(vulkan_only, device, make_device, monkeypatch):
    """Opens a device with those heaps. `taken` lists the type of each allocation, and the heaps in `full` refuse."""
    if device.capabilities.type != "software":
        pytest.skip("needs a driver whose one memory type can stand in for any")
    real, create = physical.physical_devices()[device.index], context.Context.create

    def open_device(unified, sizes, types):
        made_up, driver = copy.copy(real), SimpleNamespace(taken=[], full=set())
        kinds = [MemoryType(number, flags, heap, sizes[heap] * MIB) for number, (flags, heap) in enumerate(types)]
        made_up.heaps = Heaps(kinds, unified)

        def create_in_the_real_type(self, kind, info):
            if kind == "DeviceMemory":
                if kinds[info.memoryTypeIndex].heap in driver.full:
                    raise vkattn.OutOfMemoryError("the heap is full")
                driver.taken.append(info.memoryTypeIndex)
                info.memoryTypeIndex = 0
            return create(self, kind, info)

        monkeypatch.setattr(context.Context, "create", create_in_the_real_type)
        monkeypatch.setattr(backend, "physical_devices", lambda: [made_up])
        monkeypatch.setattr(runtime, "list_capabilities", lambda: [made_up._capabilities()])
        monkeypatch.setattr(staging, "SLOT_BYTES", 8192)
        driver.device = make_device(0)
        for name in ("vkGetBufferMemoryRequirements", "vkGetImageMemoryRequirements"):
            after(driver.device, name, lambda _, __, needs: setattr(needs, "memoryTypeBits", 2 ** len(kinds) - 1))
        return driver

    return open_device


def after(device, name, listener):
    """Has `listener` get the arguments of each call of the driver's function."""
    calls = device.dispatcher.context.calls
    function = getattr(calls, name)
    setattr(calls, name, lambda *arguments: (function(*arguments), listener(*arguments))[0])


def copies_of(device):
    copies = []
    after(device, "vkCmdCopyBuffer", lambda *arguments: copies.append(arguments))
    return copies


@pytest.mark.parametrize(
    ("layout", "memory", "allocation", "types", "copies"),
    [
        (DISCRETE, 64, 64, [1, 3, 1], 2),
        (RESIZABLE_BAR, 64, 64, [0, 3, 0], 2),
        (CARVE_OUT, 20, 16, [0, 2, 0], 2),
        (RADV_APU, 24, 16, [2, 3, 0], 1),
        (APPLE, 64, 64, [1, 0], 0),
        (MALI, 64, 64, [2, 1, 0], 1),
        (NOTHING_LOCAL, 64, 64, [1, 1, 1], 2),
    ],
)
def test_limits_types_and_copies(open_with, layout, memory, allocation, types, copies):
    """`types` are those of the buffer, of the staging memory if there is any, and of an image."""
    driver = open_with(*layout)
    device, array = driver.device, np.arange(35, dtype=np.float32).reshape(5, 7).T
    limits, made = device.capabilities.limits, copies_of(device)
    assert (limits.memory_bytes, limits.allocation_bytes) == (memory * MIB, allocation * MIB)
    np.testing.assert_array_equal(vkattn.to_device(array, device).numpy(), array, strict=True)
    device.create_image((2, 2, 2), TexelFormat(FLOAT32, 4))
    assert (driver.taken, len(made)) == (types, copies)


def test_an_integrated_gpu_goes_on_to_its_next_heap_and_returns(open_with):
    driver = open_with(*CARVE_OUT)
    held = [driver.device.allocate(3 * MIB) for _ in range(6)]
    assert driver.taken == [0, 1, 1, 1, 1, 1]
    with pytest.raises(vkattn.OutOfMemoryError, match="no heap"):
        driver.device.allocate(2 * MIB)
    del held[0]
    driver.device.allocate(2 * MIB)
    assert driver.taken[6:] == [0]


def test_an_integrated_gpu_passes_over_a_heap_that_others_have_filled(open_with):
    integrated = open_with(*CARVE_OUT)
    integrated.full.add(0)
    assert vkattn.to_device([3.0], integrated.device).numpy() == 3
    assert integrated.taken[0] == 1


def test_a_discrete_gpu_never_computes_from_host_memory(open_with):
    discrete = open_with(*DISCRETE)
    discrete.full.add(0)
    with pytest.raises(vkattn.OutOfMemoryError):
        discrete.device.allocate(16)
    assert discrete.taken == []


def test_upload_in_place_does_not_overtake_queued_work(open_with):
    device = open_with(*APPLE).device
    copies, large = copies_of(device), np.arange(20_000, dtype=np.float32)
    small, big = vkattn.Tensor.empty(device, (9,), FLOAT16), vkattn.Tensor.empty(device, large.shape, FLOAT32)
    with device.operation():
        fill(small, 1)
        before = dense(small, FLOAT32)
        device.upload(small.buffer, 6, np.array([2, 3, 4]), FLOAT16)  # staged, behind the work
        fill(big, 1)
        device.upload(big.buffer, 0, large, FLOAT32)  # more than the staging memory: it waits
        later = dense(small, FLOAT32)
    assert before.numpy().tolist() == [1] * 9
    assert later.numpy().tolist() == [1, 1, 1, 2, 3, 4, 1, 1, 1]
    assert device.download(big.buffer, 8, 3, FLOAT32).tolist() == [2, 3, 4]
    assert len(copies) == 1


def test_download_in_place_follows_a_barrier_to_the_host(open_with):
    device, stages = open_with(*APPLE).device, []
    result = WORKLOADS[0](device, 3)()
    after(device, "vkCmdPipelineBarrier", lambda _, source, target, *rest: stages.append(target))
    assert_all(result, 3)
    assert stages == [vk.VK_PIPELINE_STAGE_HOST_BIT]


@pytest.fixture
def not_coherent(open_with, monkeypatch):
    """A device whose host has a cache of its own, which only flushing and invalidating bring in step with memory."""
    device, behind, made = open_with(*MALI).device, {}, mapped.MappedBuffer.__init__

    def with_a_cache(buffer, *arguments):
        made(buffer, *arguments)
        cache = np.full_like(buffer.bytes, 255)
        behind[buffer.flush.args[0].raw], buffer.bytes = (buffer.bytes, cache), cache

    def move(part, source, target):
        span = slice(part.offset, part.offset + part.size)
        behind[part.memory][target][span] = behind[part.memory][source][span]

    monkeypatch.setattr(mapped.MappedBuffer, "__init__", with_a_cache)
    after(device, "vkFlushMappedMemoryRanges", lambda _, __, part: move(part, 1, 0))
    after(device, "vkInvalidateMappedMemoryRanges", lambda _, __, part: move(part, 0, 1))
    return device


def test_a_mailbox_that_is_not_coherent_is_flushed_and_invalidated(not_coherent):
    cache, zeros = vkattn.KVCache(1, 2, 8, dtype="float32", device=not_coherent), np.zeros((1, 2, 1, 8), np.float32)
    for step in range(1, 5):
        copies = copies_of(not_coherent)
        cache.append(zeros, zeros + 2 * step - 1)
        assert_all(cache.attend(zeros), step)
    assert copies == []


def test_staging_memory_that_is_not_coherent_is_flushed_and_invalidated(not_coherent):
    device = not_coherent
    array = np.arange(5001, dtype=np.float32)
    tensor = vkattn.Tensor.empty(device, array.shape, FLOAT32)
    with device.operation():
        fill(tensor, 1)  # so that the upload is staged
        device.upload(tensor.buffer, 0, array, FLOAT32)
    first, second = (device.start_download(tensor.buffer, offset, 2, FLOAT32) for offset in (4, 400))
    assert first().tolist() == [1, 2]
    device.synchronize()
    np.testing.assert_array_equal(tensor.numpy(), array)  # which takes back the slot of the second
    assert second().tolist() == [100, 101]
