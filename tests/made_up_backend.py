"""A back end with no memory and no shaders, on which whole calls and models run for a made-up device."""

import math
import weakref
from types import SimpleNamespace

from made_up_devices import layouts_of

from vkattn.core import matrix_order, self_test
from vkattn.runtime import device as runtime
from vkattn.runtime.dispatcher import Buffer, Statistics
from vkattn.runtime.vulkan.memory import size_class


class Inspector:
    """It holds each dispatch to the limits, and counts the bytes in use as the Vulkan back end does. It has no pool."""

    def __init__(self, capabilities):
        self.capabilities = capabilities
        self.kernels = set()
        self._bytes_in_use = self._peak_bytes = 0

    def allocate(self, nbytes, lasting=False):
        buffer = Buffer()
        buffer.nbytes = max(16, -(-nbytes // 16) * 16)
        size = size_class(buffer.nbytes, lasting)
        self._count(size)
        weakref.finalize(buffer, self._count, -size)
        return buffer

    def statistics(self):
        return Statistics(bytes_in_use=self._bytes_in_use, peak_bytes=self._peak_bytes)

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
        for stage in stages:
            for dispatch in stage:
                self.dispatch(dispatch)
        return SimpleNamespace(submit=self._nothing)

    def read(self, buffer, offset, out):
        out[...] = 0

    def start_read(self, buffer, offset, out):
        self.read(buffer, offset, out)
        return self._nothing

    def _count(self, nbytes):
        self._bytes_in_use += nbytes
        self._peak_bytes = max(self._peak_bytes, self._bytes_in_use)

    def _nothing(self, *arguments):
        pass

    write = compile = precompile = flush = synchronize = close = _nothing


def offer_only(capabilities, monkeypatch):
    """Makes it the device with index 0."""
    monkeypatch.setattr(runtime, "list_capabilities", lambda: [capabilities])
    monkeypatch.setattr(runtime, "_open", lambda *_: Inspector(capabilities))
    monkeypatch.setattr(self_test, "passes", lambda *_: True)
    monkeypatch.setattr(matrix_order, "probe", lambda *_: layouts_of(capabilities))
