"""A back end with no memory and no shaders, on which whole calls and models run for a made-up device."""

import dataclasses
import math
from types import SimpleNamespace

from made_up_devices import layouts_of

from vkattn.core import matrix_order, self_test
from vkattn.runtime import device as runtime
from vkattn.runtime.dispatcher import Statistics
from vkattn.runtime.vulkan.heaps import LOCAL, Heaps, MemoryType
from vkattn.runtime.vulkan.memory import DeviceMemory, Memory


class PaperMemory(Memory):
    """The Vulkan back end's allocator and pool, on a driver that grants everything and takes nothing."""

    def __init__(self, capabilities):
        calls = SimpleNamespace(vkBindBufferMemory=lambda *_: 0)
        context = SimpleNamespace(capabilities=capabilities, calls=calls, device=None, destroy=lambda *_: None)
        context.physical = SimpleNamespace(heaps=Heaps([MemoryType(0, LOCAL, 0, 2**50)], unified=False))
        super().__init__(context, SimpleNamespace(retire=lambda cleanup: cleanup(), collect=lambda: None))
        self._limits = dataclasses.replace(self._limits, memory_bytes=2**50)
        self._uses_host_memory = False
        self.peak_allocated = 0

    def _create_buffer(self, nbytes, usage):
        return SimpleNamespace(raw=None, address=0), SimpleNamespace(size=nbytes, alignment=256, memoryTypeBits=1)

    def _allocate(self, nbytes, kind):
        self.peak_allocated = max(self.peak_allocated, self.bytes_allocated + nbytes)
        return DeviceMemory(SimpleNamespace(raw=None), kind, nbytes)


class Inspector:
    """It holds each dispatch to the limits, and counts memory as the Vulkan back end does."""

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.kernels = set()
        self.memory = PaperMemory(capabilities)
        self.allocate = self.memory.allocate

    def statistics(self):
        self.memory.trim()
        return Statistics(bytes_in_use=self.memory.bytes_in_use, peak_bytes=self.memory.peak_bytes)

    def dispatch(self, dispatch):
        limits, kernel = self.capabilities.limits, dispatch.kernel
        if kernel not in self.kernels:
            self.kernels.add(kernel)
            size = kernel.module.workgroup_size(kernel.constants)
            assert math.prod(size) <= limits.workgroup_invocations
            assert all(have <= most for have, most in zip(size, limits.workgroup_size, strict=True))
            assert kernel.module.shared_bytes(kernel.constants) <= limits.shared_bytes
            assert set(kernel.module.features) <= self.capabilities.features
            smallest, largest = self.capabilities.subgroup_size_range
            assert kernel.subgroup_size is None or smallest <= kernel.subgroup_size <= largest
        assert all(1 <= have <= most for have, most in zip(dispatch.groups, limits.workgroup_count, strict=True))
        assert len(dispatch.push) <= 128 and len(dispatch.resources) <= limits.storage_buffers
        assert dispatch.work <= limits.submission_work
        for buffer, offset, nbytes, _ in filter(None, dispatch.resources):
            assert nbytes <= limits.buffer_range and offset + nbytes <= buffer.nbytes
            assert offset % limits.buffer_alignment == 0

    def record(self, stages):
        self.memory.trim(everything=True)
        for stage in stages:
            for dispatch in stage:
                self.dispatch(dispatch)
        return SimpleNamespace(submit=self._nothing)

    def read(self, buffer, offset, out):
        out[...] = 0

    def start_read(self, buffer, offset, out):
        self.read(buffer, offset, out)
        return self._nothing

    def _nothing(self, *arguments):
        pass

    def precompile(self, kernels, meanwhile, hold):
        meanwhile()

    write = compile = flush = synchronize = close = _nothing


def offer_only(capabilities, monkeypatch):
    """Makes it the device with index 0."""
    monkeypatch.setattr(runtime, "list_capabilities", lambda: [capabilities])
    monkeypatch.setattr(runtime, "_open", lambda *_: Inspector(capabilities))
    monkeypatch.setattr(self_test, "passes", lambda *_: True)
    monkeypatch.setattr(matrix_order, "probe", lambda *_: layouts_of(capabilities))
