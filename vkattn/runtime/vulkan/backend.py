"""The dispatcher interface, on Vulkan itself."""

import contextlib
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from vkattn.compiler.module import BindingKind
from vkattn.dtypes import FLOAT32, DType, HostArray
from vkattn.errors import InvalidArgumentError, VkattnError
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.dispatcher import (
    Buffer,
    BufferRange,
    Dispatch,
    Dispatcher,
    Image,
    Kernel,
    Recording,
    Resource,
    Statistics,
    TexelFormat,
)
from vkattn.runtime.vulkan.api import vk
from vkattn.runtime.vulkan.commands import Command, CommandBuffer
from vkattn.runtime.vulkan.context import Context
from vkattn.runtime.vulkan.images import TexelView, VulkanImage
from vkattn.runtime.vulkan.memory import Memory, VulkanBuffer
from vkattn.runtime.vulkan.physical import physical_devices
from vkattn.runtime.vulkan.pipelines import DESCRIPTOR, Pipelines
from vkattn.runtime.vulkan.queue import Queue
from vkattn.runtime.vulkan.staging import Staging
from vkattn.runtime.vulkan.timers import TimerPool

_UNUSED_TEXELS = TexelFormat(FLOAT32, 4)
_VIEWS_PER_BUFFER = 16
_pack = DESCRIPTOR.pack


class VulkanRecording(Recording):
    def __init__(self, queue: Queue, command_buffers: list[CommandBuffer], used: list[object]) -> None:
        self._queue = queue
        self._command_buffers = command_buffers
        self._used = used

    def submit(self) -> None:
        self._queue.replay(self._command_buffers)


class VulkanDispatcher(Dispatcher):
    def __init__(self, index: int, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.context = Context(physical_devices()[index], capabilities)
        try:
            self._queue = Queue(self.context)
        except BaseException:
            self.context.close()
            raise
        self._memory = Memory(self.context, self._queue)
        self._staging = Staging(self._memory, self._queue)
        self._pipelines = Pipelines(self.context)
        self._timers: TimerPool | None = None
        self._placeholders: dict[BindingKind, Resource] = {}

    def allocate(self, nbytes: int) -> Buffer:
        return self._memory.allocate(nbytes)

    def write(self, buffer: Buffer, offset: int, data: HostArray, dtype: DType) -> None:
        self._staging.write(cast(VulkanBuffer, buffer), offset, data, dtype)

    def read(self, buffer: Buffer, offset: int, out: HostArray) -> None:
        self._staging.read(cast(VulkanBuffer, buffer), offset, out)
        self._memory.trim()

    def create_image(self, extent: tuple[int, int, int], texels: TexelFormat) -> Image:
        self._queue.collect()
        return VulkanImage(self.context, self._memory, self._queue, extent, texels)

    def write_image(self, image: Image, data: HostArray) -> None:
        if data.size != math.prod(image.extent) * image.format.channels:
            raise InvalidArgumentError(f"data of shape {data.shape} does not fill an image of {image.extent} texels")
        buffer = self._memory.allocate(data.size * image.format.dtype.itemsize)
        self._staging.write(buffer, 0, data, image.format.dtype)
        self._copy_image(cast(VulkanImage, image), buffer, to_image=True)

    def read_image(self, image: Image) -> HostArray:
        out = np.empty((*reversed(image.extent), image.format.channels), image.format.dtype)
        buffer = self._memory.allocate(out.nbytes)
        self._copy_image(cast(VulkanImage, image), buffer, to_image=False)
        self._staging.read(buffer, 0, out)
        return out

    def compile(self, dispatch: Dispatch) -> None:
        self._pipelines.get(dispatch.kernel)

    def dispatch(self, dispatch: Dispatch) -> None:
        views: list[object] = []
        self._queue.add((CommandBuffer.dispatch, self._arguments(dispatch, views)), dispatch.work)

    def time(self, dispatch: Dispatch) -> Callable[[], float]:
        if self._timers is None or self._timers.is_full:
            self._timers = TimerPool(self.context, self._queue)
        views: list[object] = []
        return self._timers.time(self._arguments(dispatch, views), dispatch.work)

    def record(self, dispatches: Sequence[Dispatch]) -> Recording:
        self._queue.collect()
        used: list[object] = [*dispatches]
        batches: list[list[Command]] = []
        work = 0
        for dispatch in dispatches:
            work += dispatch.work
            if not batches or work > self.capabilities.limits.submission_work:
                batches.append([])
                work = dispatch.work
            batches[-1].append((CommandBuffer.dispatch, self._arguments(dispatch, used)))
        command_buffers = [CommandBuffer(self.context, replayed=True).encode(batch) for batch in batches]
        return VulkanRecording(self._queue, command_buffers, [used, batches])

    def flush(self) -> None:
        self._queue.flush()

    def synchronize(self) -> None:
        queue = self._queue
        queue.flush()
        self._memory.trim()  # while the device works
        queue.wait(queue.submitted)
        queue.collect()

    def statistics(self) -> Statistics:
        memory = self._memory
        memory.trim()
        return Statistics(
            handles=self.context.handle_counts(),
            bytes_in_use=memory.bytes_in_use,
            bytes_pooled=memory.bytes_pooled,
            bytes_allocated=memory.bytes_allocated,
            peak_bytes=memory.peak_bytes,
            pipelines_compiled=self._pipelines.compiled,
            submissions=self._queue.submitted,
        )

    def close(self) -> None:
        self._staging.close()
        with contextlib.suppress(VkattnError):
            self._pipelines.save()
        self.context.close()

    def round_trip(self, poll: bool) -> None:
        """Submit an empty command buffer and wait, with raw calls and no lock. `poll` waits as `synchronize` does."""
        self._queue.round_trip(poll)

    def pipeline_statistics(self, kernel: Kernel) -> dict[str, float]:
        """The driver's figures, such as registers and spills. Empty without VKATTN_PIPELINE_STATISTICS=1."""
        return self._pipelines.statistics(kernel)

    def _copy_image(self, image: VulkanImage, buffer: VulkanBuffer, *, to_image: bool) -> None:
        self._queue.add((CommandBuffer.copy_image, (image.raw, buffer.raw, image.stored_extent, to_image)))

    def _arguments(self, dispatch: Dispatch, views: list[object]) -> tuple[Any, ...]:
        """Those of `CommandBuffer.dispatch`. The caller holds `views` until the command is queued."""
        kernel, resources, push, groups, _ = dispatch
        descriptors = b""
        resource: Any
        for position, resource in enumerate(resources):
            if resource is None:
                kind = kernel.module.bindings[position].kind
                if kind == "buffer":  # the common case, on the hot path
                    descriptors += self._unused_buffer
                    continue
                resource = self._placeholder(kind)
            if type(resource) is not BufferRange:
                descriptors += _pack(self._sampler, resource.view_address, vk.VK_IMAGE_LAYOUT_GENERAL)
                continue
            buffer: Any
            buffer, offset, nbytes, texels = resource
            if texels is None:
                descriptors += _pack(buffer.address, offset, nbytes)
            else:
                views.append(view := self._texel_view(buffer, offset, nbytes, texels))
                descriptors += _pack(view.address, 0, 0)
        return self._pipelines.get(kernel), descriptors, push, groups

    def _texel_view(self, buffer: VulkanBuffer, offset: int, nbytes: int, texels: TexelFormat) -> TexelView:
        views: OrderedDict[object, TexelView] = vars(buffer).setdefault("views", OrderedDict())
        key = offset, nbytes, texels
        if key not in views:
            if len(views) >= _VIEWS_PER_BUFFER:
                views.popitem(last=False)
            views[key] = TexelView(self.context, buffer.raw, offset, nbytes, texels)
        return views[key]

    def _placeholder(self, kind: BindingKind) -> Resource:
        """Vulkan wants something bound even where the shader does not look."""
        if kind not in self._placeholders:
            if kind.endswith("image"):
                self._placeholders[kind] = self.create_image((1, 1, 1), _UNUSED_TEXELS)
            else:
                texels = None if kind == "buffer" else _UNUSED_TEXELS
                self._placeholders[kind] = BufferRange(self.allocate(256), 0, 256, texels)
        return self._placeholders[kind]

    @functools.cached_property
    def _unused_buffer(self) -> bytes:
        buffer, offset, nbytes, _ = cast(BufferRange, self._placeholder("buffer"))
        return _pack(cast(VulkanBuffer, buffer).address, offset, nbytes)

    @functools.cached_property
    def _sampler(self) -> int:
        edge = vk.VK_SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE
        info = vk.VkSamplerCreateInfo(addressModeU=edge, addressModeV=edge, addressModeW=edge)
        return self.context.create("Sampler", info).address
