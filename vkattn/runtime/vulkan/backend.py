"""The dispatcher interface, on Vulkan itself.

Dispatches are numbered, and each piece of memory knows the last that touched it. A barrier goes before a dispatch only
if it conflicts with one since the last barrier, in whichever submission.
"""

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
    Hold,
    Image,
    Kernel,
    Mailbox,
    Recording,
    Resource,
    Statistics,
    TexelFormat,
)
from vkattn.runtime.vulkan.api import vk
from vkattn.runtime.vulkan.commands import Command, CommandBuffer
from vkattn.runtime.vulkan.context import Context
from vkattn.runtime.vulkan.images import TexelView, VulkanImage
from vkattn.runtime.vulkan.mapped import VulkanMailbox
from vkattn.runtime.vulkan.memory import Memory, VulkanBuffer
from vkattn.runtime.vulkan.physical import physical_devices
from vkattn.runtime.vulkan.pipelines import DESCRIPTOR, Pipelines
from vkattn.runtime.vulkan.queue import Queue
from vkattn.runtime.vulkan.staging import Staging
from vkattn.runtime.vulkan.timers import TimerPool

_UNUSED_TEXELS = TexelFormat(FLOAT32, 4)
_VIEWS_PER_BUFFER = 16
# Each dispatch between two barriers has a range of its own for the outputs that it leaves unused. The shader does not
# write them, but the validation layer cannot know that.
_MOST_OVERLAPPING = 256
_UNKNOWN = -_MOST_OVERLAPPING  # as the number of the last barrier, this makes the next dispatch take one
_pack = DESCRIPTOR.pack


class VulkanRecording(Recording):
    def __init__(
        self, dispatcher: "VulkanDispatcher", command_buffers: list[CommandBuffer], barriers: int, used: list[object]
    ) -> None:
        self._dispatcher = dispatcher
        self._command_buffers = command_buffers
        self._barriers = barriers
        self._used = used

    def submit(self) -> None:
        dispatcher = self._dispatcher
        dispatcher._after_barrier = _UNKNOWN
        dispatcher._barriers += self._barriers
        dispatcher._queue.replay(self._command_buffers)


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
        self._placeholders: dict[tuple[BindingKind, bool], Resource] = {}
        self._number = 0  # of the last dispatch
        self._after_barrier = 1  # the number of the first dispatch after the last barrier
        self._barriers = 0

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        return self._memory.allocate(nbytes, lasting)

    def create_mailbox(self, nbytes: int) -> Mailbox:
        return VulkanMailbox(self._memory, self._queue, nbytes)

    def write(self, buffer: Buffer, offset: int, data: HostArray, dtype: DType) -> None:
        self._staging.write(cast(VulkanBuffer, buffer), offset, data, dtype)
        self._after_barrier = self._number + 1

    def read(self, buffer: Buffer, offset: int, out: HostArray) -> None:
        self._staging.read(cast(VulkanBuffer, buffer), offset, out)
        self._after_barrier = self._number + 1
        self._memory.trim()

    def start_read(self, buffer: Buffer, offset: int, out: HostArray) -> Callable[[], None]:
        finish = self._staging.start_read(cast(VulkanBuffer, buffer), offset, out)
        self._after_barrier = self._number + 1
        return finish

    def create_image(self, extent: tuple[int, int, int], texels: TexelFormat, flat: bool = False) -> Image:
        self._queue.collect()
        return VulkanImage(self.context, self._memory, self._queue, extent, texels, flat)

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

    def precompile(self, kernels: Sequence[Kernel], meanwhile: Callable[[], object], hold: Hold) -> None:
        self._pipelines.compile_together(kernels, meanwhile, hold)

    def dispatch(self, dispatch: Dispatch) -> None:
        views: list[object] = []
        arguments = self._arguments(dispatch, views)
        self._queue.add((CommandBuffer.dispatch, arguments), dispatch.work)
        if arguments[0]:  # only now that it is queued, as an interrupt may come at any point
            self._after_barrier = self._number
            self._barriers += 1

    def repeatable(self, dispatches: Sequence[Dispatch]) -> Callable[[], None]:
        """Each of them takes a barrier, and so does whatever comes next."""
        used: list[object] = [*dispatches]
        commands = [(self._recorded(dispatch, 0, used), dispatch.work) for dispatch in dispatches]
        return functools.partial(self._repeat, commands, used)

    def time(self, dispatch: Dispatch) -> Callable[[], float]:
        """It overlaps with no other."""
        if self._timers is None or self._timers.is_full:
            self._timers = TimerPool(self.context, self._queue)
        views: list[object] = []
        self._after_barrier = _UNKNOWN
        seconds = self._timers.time(self._arguments(dispatch, views), dispatch.work)
        self._barriers += 1
        return seconds

    def record(self, stages: Sequence[Sequence[Dispatch]]) -> Recording:
        self._memory.trim(everything=True)  # the capture's temporaries are in the pool, and a replay needs none
        used: list[object] = [*stages]
        batches: list[list[Command]] = []
        work = barriers = 0
        for stage in stages:
            for position, dispatch in enumerate(stage):
                work += dispatch.work
                if not batches or work > self.capabilities.limits.submission_work:
                    batches.append([])
                    work = dispatch.work
                batches[-1].append(command := self._recorded(dispatch, position % _MOST_OVERLAPPING, used))
                barriers += command[1][0]
        command_buffers = [CommandBuffer(self.context, replayed=True).encode(batch) for batch in batches]
        return VulkanRecording(self, command_buffers, barriers, [used, batches])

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
            barriers=self._barriers,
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

    def _repeat(self, commands: list[tuple[Command, int]], used: list[object]) -> None:
        self._after_barrier = _UNKNOWN
        self._barriers += len(commands)
        for command, work in commands:
            self._queue.add(command, work)

    def _recorded(self, dispatch: Dispatch, place: int, used: list[object]) -> Command:
        """For any later time. `place` counts the dispatches since the last barrier, and 0 takes one."""
        barrier = place == 0 or self._writes_placeholder(dispatch)
        return CommandBuffer.dispatch, (barrier, *self._arguments(dispatch, used, place)[1:])

    def _arguments(self, dispatch: Dispatch, views: list[object], place: int | None = None) -> tuple[Any, ...]:
        """Those of `CommandBuffer.dispatch`. The caller holds `views` until the command is queued."""
        kernel, resources, push, groups, _, _ = dispatch
        pipeline = self._pipelines.get(kernel)
        writes, since = pipeline.written, self._after_barrier
        self._number = number = self._number + 1
        descriptors: list[bytes] = []
        unused_outputs: list[int] = []
        barrier = False
        resource: Any
        buffer: Any
        for position, resource in enumerate(resources):
            if resource is None:
                kind = kernel.module.bindings[position].kind
                if kind == "buffer":  # the common case, on the hot path
                    descriptors.append(self._unused_outputs[0] if writes[position] else self._unused_input)
                    if writes[position]:
                        unused_outputs.append(position)
                    continue
                resource = self._placeholder(kind, writes[position])
            if type(resource) is BufferRange:
                buffer, offset, nbytes, texels = resource
                last = buffer.last
                if texels is None:
                    descriptors.append(_pack(buffer.address, offset, nbytes))
                else:
                    views.append(view := self._texel_view(buffer, offset, nbytes, texels))
                    descriptors.append(_pack(view.address, 0, 0))
            else:
                last = resource.last
                descriptors.append(_pack(self._sampler, resource.view_address, vk.VK_IMAGE_LAYOUT_GENERAL))
            if last.bound != number:  # a dispatch may bind the same memory twice, and does not wait for itself
                last.bound_before, last.bound = last.bound, number
            if writes[position]:
                if last.bound_before >= since:
                    barrier = True
                last.written = number
            elif since <= last.written < number:
                barrier = True
        barrier = barrier or number - self._after_barrier >= _MOST_OVERLAPPING
        if place is None:
            place = 0 if barrier else number - self._after_barrier
        for position in unused_outputs:
            descriptors[position] = self._unused_outputs[place]
        return barrier, pipeline, b"".join(descriptors), push, groups

    def _texel_view(self, buffer: VulkanBuffer, offset: int, nbytes: int, texels: TexelFormat) -> TexelView:
        views: OrderedDict[object, TexelView] = vars(buffer).setdefault("views", OrderedDict())
        key = offset, nbytes, texels
        if key not in views:
            if len(views) >= _VIEWS_PER_BUFFER:
                views.popitem(last=False)
            views[key] = TexelView(self.context, buffer.raw, offset, nbytes, texels)
        return views[key]

    def _placeholder(self, kind: BindingKind, written: bool, nbytes: int = 256) -> Resource:
        """Vulkan wants something bound even where the shader does not look."""
        if (kind, written) not in self._placeholders:
            self._after_barrier = _UNKNOWN  # its memory may have been another's until now
            if kind.endswith("image"):
                self._placeholders[kind, written] = self.create_image((1, 1, 1), _UNUSED_TEXELS)
            else:
                texels = None if kind == "buffer" else _UNUSED_TEXELS
                self._placeholders[kind, written] = BufferRange(self.allocate(nbytes), 0, nbytes, texels)
        return self._placeholders[kind, written]

    @staticmethod
    def _writes_placeholder(dispatch: Dispatch) -> bool:
        """Whether it leaves an output of texels unused. Those are rare, so all share one placeholder."""
        bound = zip(dispatch.kernel.module.bindings, dispatch.resources, strict=True)
        return any(resource is None and binding.written and binding.kind != "buffer" for binding, resource in bound)

    @functools.cached_property
    def _unused_input(self) -> bytes:
        buffer, offset, nbytes, _ = cast(BufferRange, self._placeholder("buffer", False))
        return _pack(cast(VulkanBuffer, buffer).address, offset, nbytes)

    @functools.cached_property
    def _unused_outputs(self) -> list[bytes]:
        step = max(self.capabilities.limits.buffer_alignment, 16)
        buffer, _, nbytes, _ = cast(BufferRange, self._placeholder("buffer", True, step * _MOST_OVERLAPPING))
        return [_pack(cast(VulkanBuffer, buffer).address, offset, step) for offset in range(0, nbytes, step)]

    @functools.cached_property
    def _sampler(self) -> int:
        edge = vk.VK_SAMPLER_ADDRESS_MODE_CLAMP_TO_EDGE
        info = vk.VkSamplerCreateInfo(addressModeU=edge, addressModeV=edge, addressModeW=edge)
        return self.context.create("Sampler", info).address
