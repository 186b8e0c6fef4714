"""The dispatcher interface, on Kompute.

kp has no barrier between two dispatches, so each is a submission of its own, and has ended when its call returns.
"""

import dataclasses
import functools
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from vkattn.dtypes import FLOAT32, DType, HostArray
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.dispatcher import (
    Buffer,
    BufferRange,
    Dispatch,
    Dispatcher,
    Hold,
    Image,
    Kernel,
    Recording,
    Statistics,
    TexelFormat,
)
from vkattn.runtime.kompute.images import Images, KomputeImage
from vkattn.runtime.kompute.memory import KomputeBuffer, Memory
from vkattn.runtime.kompute.pipelines import Pipelines
from vkattn.runtime.kompute.session import Session
from vkattn.runtime.kompute.texels import TEXELS_PER_ROW, TexelImages, on_storage_images
from vkattn.runtime.kompute.transfers import Transfers
from vkattn.runtime.kompute.windows import Windows
from vkattn.runtime.vulkan.api import enumerate_all
from vkattn.runtime.vulkan.instance import instance
from vkattn.runtime.vulkan.physical import physical_devices, submission_work


def usable_through_kompute(capabilities: Capabilities, has_images: bool) -> Capabilities:
    """kp opens a Vulkan 1.1 device and enables no feature. Subgroup operations and storage images need none."""
    kept = {name for name in capabilities.features if name.startswith("subgroup_")} - {"subgroup_size_control"}
    if has_images and "storage_images" in capabilities.features:
        kept |= capabilities.features & {"storage_images", "texel_buffers"}
    limits = capabilities.limits
    texels = min(limits.texel_buffer_elements, TEXELS_PER_ROW * limits.image_size_2d)
    work = min(
        limits.submission_work,
        submission_work(capabilities.type, capabilities.vendor, capabilities.compute_units, False),
    )
    return dataclasses.replace(
        capabilities,
        api_version=(1, 1),
        features=frozenset(kept),
        matrix_shapes=(),
        limits=dataclasses.replace(limits, submission_work=work, texel_buffer_elements=texels),
    )


def _loader_index(index: int) -> int:
    """kp also counts the devices that are too old for vkattn."""
    handles = enumerate_all(instance().calls.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance().handle)
    return list(handles).index(physical_devices()[index].handle)


class KomputeRecording(Recording):
    def __init__(self, dispatcher: "KomputeDispatcher", dispatches: Sequence[Dispatch]) -> None:
        self._dispatcher = dispatcher
        self.dispatches = tuple(dispatches)

    def submit(self) -> None:
        self._dispatcher.run(self.dispatches)


class _Job(NamedTuple):
    """A dispatch that is ready to run, or has begun."""

    steps: Iterator[object]
    held: tuple[Dispatch, Windows, TexelImages]


class KomputeDispatcher(Dispatcher):
    def __init__(self, index: int, capabilities: Capabilities) -> None:
        physical, limits = physical_devices()[index], capabilities.limits
        physical.check_driver()
        self.session = session = Session(_loader_index(index))
        memory_bytes = min(limits.memory_bytes, physical.heaps.main_bytes)  # kp takes only device-local memory
        capabilities = dataclasses.replace(capabilities, limits=dataclasses.replace(limits, memory_bytes=memory_bytes))
        self.capabilities = usable_through_kompute(capabilities, session.has_images)
        allocations = physical.properties.limits.maxMemoryAllocationCount
        self._pipelines = Pipelines(session)
        self._memory = Memory(session, self._pipelines, self.capabilities, allocations)
        # Vulkan wants something bound even where the shader does not look.
        self._placeholder = session.storage_tensor(np.empty(64, np.uint32))
        self._transfers = Transfers(session, self._pipelines, self._placeholder)
        self._images = Images(session, self._memory, self._transfers, self.capabilities.limits.image_size_2d)
        self._queue: deque[Dispatch | _Job] = deque()  # empty between calls, unless one was interrupted
        self._recordings: weakref.WeakSet[KomputeRecording] = weakref.WeakSet()
        self._accepted: weakref.WeakSet[Kernel] = weakref.WeakSet()

    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        return self._memory.allocate(nbytes, lasting)

    def write(self, buffer: Buffer, offset: int, data: HostArray, dtype: DType) -> None:
        self.flush()
        self._transfers.write(cast(KomputeBuffer, buffer), offset, data, dtype)

    def read(self, buffer: Buffer, offset: int, out: HostArray) -> None:
        self.flush()
        self._transfers.read(cast(KomputeBuffer, buffer), offset, out)
        self._trim()

    def create_image(self, extent: tuple[int, int, int], texels: TexelFormat, flat: bool = False) -> Image:
        return self._images.create(extent, texels)

    def write_image(self, image: Image, data: HostArray) -> None:
        self.flush()
        self._images.write(cast(KomputeImage, image), data)

    def read_image(self, image: Image) -> HostArray:
        self.flush()
        return self._images.read(cast(KomputeImage, image))

    def compile(self, dispatch: Dispatch) -> None:
        """kp makes a pipeline for each set of tensors, but the first shows whether the driver takes the kernel."""
        if dispatch.kernel not in self._accepted:
            self._prepare(dispatch)
            self._accepted.add(dispatch.kernel)

    def precompile(self, kernels: Sequence[Kernel], meanwhile: Callable[[], object], hold: Hold) -> None:
        """kp cannot make a pipeline without its tensors."""
        meanwhile()

    def dispatch(self, dispatch: Dispatch) -> None:
        self.run((dispatch,))

    def run(self, dispatches: Sequence[Dispatch]) -> None:
        self._queue.extend(dispatches)
        self.flush()

    def time(self, dispatch: Dispatch) -> Callable[[], float]:
        """By the host's clock, with the submission's overhead: kp never resets its timestamp queries."""
        self.flush()
        self._queue.append(self._prepare(dispatch))
        start = time.perf_counter()
        self.flush()
        seconds = time.perf_counter() - start
        return lambda: seconds

    def record(self, stages: Sequence[Sequence[Dispatch]]) -> Recording:
        recording = KomputeRecording(self, [dispatch for stage in stages for dispatch in stage])
        self._recordings.add(recording)
        self._trim()
        return recording

    def flush(self) -> None:
        """Ctrl-C leaves the rest of the work queued, so that a graph or a cache is never left half done."""
        queue = self._queue
        try:
            while queue:
                job = queue[0]
                if isinstance(job, Dispatch):
                    job = queue[0] = self._prepare(job)
                self.session.finish(job.steps)
                queue.popleft()
        except Exception:
            queue.clear()
            raise

    def synchronize(self) -> None:
        self.flush()
        self._transfers.check_device()
        self._trim()

    def statistics(self) -> Statistics:
        self._trim()
        memory = self._memory
        return Statistics(
            handles=memory.handle_counts() | self._pipelines.handle_counts(),
            bytes_in_use=memory.bytes_allocated - memory.bytes_pooled,
            bytes_pooled=memory.bytes_pooled,
            bytes_allocated=memory.bytes_allocated,
            peak_bytes=memory.peak_bytes,
            pipelines_compiled=self._pipelines.compiled,
            submissions=self.session.submissions,
        )

    def close(self) -> None:
        self._queue.clear()
        self._pipelines.clear()
        self.session.close()

    def _trim(self) -> None:
        """The cache has room for every live graph, so that a replay compiles nothing twice."""
        self._memory.trim()
        self._pipelines.extra_room = sum(len(each.dispatches) for each in self._recordings)

    def _prepare(self, dispatch: Dispatch) -> _Job:
        kernel = on_storage_images(dispatch.kernel)
        windows, texels = Windows(self._memory, self._transfers), TexelImages(self._images, self._pipelines)
        bound = [self._placeholder] * max((binding.index + 1 for binding in kernel.module.bindings), default=1)
        for binding, resource in zip(kernel.module.bindings, dispatch.resources, strict=True):
            if isinstance(resource, BufferRange):
                handle = windows.bind(resource, binding.written)
                if resource.texels is not None:
                    handle = texels.bind(handle, resource.nbytes, resource.texels, binding.written)
                bound[binding.index] = handle
            elif binding.kind == "storage_image":
                bound[binding.index] = cast(KomputeImage, resource or self._unused_image).handle
        sequence = self._pipelines.sequence(kernel, tuple(bound), dispatch.groups, dispatch.push)
        sequences = windows.around([*texels.before, sequence, *texels.after])
        return _Job(self.session.steps(sequences), (dispatch, windows, texels))

    @functools.cached_property
    def _unused_image(self) -> Image:
        return self._images.create((1, 1, 1), TexelFormat(FLOAT32, 4))
