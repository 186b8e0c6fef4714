"""The interface that each back end implements.

Work has the effect of running in the order given, though dispatches that do not depend on each other may overlap. A
resource is freed by dropping the last reference to it; the back end keeps what work in flight still uses.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np

from vkattn.compiler.module import Module, Scalar
from vkattn.dtypes import DType, HostArray
from vkattn.errors import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from vkattn.runtime import host_memory
from vkattn.runtime.capabilities import Capabilities

if TYPE_CHECKING:
    from vkattn.runtime.taint import Taint

Hold = Callable[[], AbstractContextManager[None]]  # holds the device's lock for a block


class Buffer:
    """Device-local bytes. Their number is a multiple of 16, so that shaders can read whole vectors."""

    nbytes: int
    requested: int  # the bytes that were asked of `Device.allocate`
    outlives_calls = False  # calls write it and rely on what they leave in it, so a prepared call gets no new one
    taints: tuple["Taint", ...] = ()

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError("device memory cannot be deep-copied or pickled; use tensor.numpy() instead")

    def check_range(self, offset: int, nbytes: int) -> None:
        if nbytes and not 0 <= offset <= self.nbytes - nbytes:
            raise InvalidArgumentError(
                f"bytes {offset:,} to {offset + nbytes:,} are outside a buffer of {self.nbytes:,}"
            )

    def room_for(self, offset: int, count: int, dtype: DType) -> HostArray:
        """A host array to download `count` elements from byte `offset` into."""
        self.check_range(offset, count * dtype.itemsize)
        host_memory.require(count * dtype.itemsize)
        try:
            return np.empty(count, dtype)
        except MemoryError as error:
            raise OutOfMemoryError(f"the host cannot hold the result: {error}") from None


@dataclass(frozen=True)
class TexelFormat:
    dtype: DType  # float32, float16, uint32, uint16 or uint8
    channels: int  # 1 or 4


class Image:
    """A 3-D image. A `flat` one, and any without samplers, is kept in 2-D, slice z in rows z × height onwards."""

    extent: tuple[int, int, int]  # width, height, depth
    format: TexelFormat
    taints: tuple["Taint", ...] = ()


class BufferRange(NamedTuple):
    buffer: Buffer
    offset: int
    nbytes: int
    texels: TexelFormat | None = None  # set for a texel buffer


Resource = BufferRange | Image
Storage = Buffer | Image


def storage_of(resource: Resource) -> Storage:
    return resource.buffer if isinstance(resource, BufferRange) else resource


@dataclass(frozen=True, eq=False)
class Kernel:
    """A module with its specialization constants fixed: the key of one pipeline. Compared by identity."""

    module: Module
    constants: Mapping[str, Scalar]
    subgroup_size: int | None = None  # full subgroups of this size


class Dispatch(NamedTuple):
    kernel: Kernel
    resources: tuple[Resource | None, ...]  # one per `module.bindings`; None where the shader will not touch it
    push: bytes
    groups: tuple[int, int, int]
    work: int  # estimated arithmetic operations, counted against `Limits.submission_work`
    replaces: tuple[int, ...] = ()  # the positions of the outputs whose old contents no longer matter

    def accesses(self) -> Iterator[tuple[Resource, bool]]:
        """Each resource that is bound, and whether the shader may write it."""
        for binding, resource in zip(self.kernel.module.bindings, self.resources, strict=True):
            if resource is not None:
                yield resource, binding.written

    def outputs(self) -> Iterator[Storage]:
        return (storage_of(resource) for resource, written in self.accesses() if written)


@dataclass(frozen=True)
class Statistics:
    """What a device holds now, and what it has done since it was opened."""

    handles: Mapping[str, int] = field(default_factory=dict)  # the driver's live objects, by kind
    bytes_in_use: int = 0  # by live buffers and images
    bytes_pooled: int = 0  # dropped, and kept for reuse
    bytes_allocated: int = 0  # taken from the driver, without staging
    peak_bytes: int = 0  # the most in use at once
    pipelines_compiled: int = 0
    submissions: int = 0
    bytes_uploaded: int = 0
    barriers: int = 0  # before dispatches, those of each replay included


class Recording(ABC):
    """Dispatches prepared once, to be run many times. It keeps their resources alive."""

    @abstractmethod
    def submit(self) -> None:
        """Run them after all earlier work, without waiting."""


MAILBOX_ALIGNMENT = 256  # no device asks more of a binding's offset, or of a range of memory that is not coherent


class Mailbox(ABC):
    """Host memory that shaders bind as `buffer`. It lasts until the device is closed.

    If it `is_free`, the host may fill `bytes`, `send` them, queue the work that uses them, and `release` it.
    """

    buffer: Buffer
    bytes: HostArray

    @abstractmethod
    def is_free(self) -> bool:
        """Whether the work that uses it has ended."""

    @abstractmethod
    def send(self, nbytes: int) -> None:
        """Let the work that is queued next see the first `nbytes`."""

    @abstractmethod
    def release(self) -> None:
        """Tell that no further work will use what was sent."""

    @abstractmethod
    def receive(self, start: int, nbytes: int) -> None:
        """Wait for all work, after which the host sees what that wrote there. `start` is aligned."""


class Dispatcher(ABC):
    """One opened device. `Device` serializes the calls."""

    capabilities: Capabilities

    @abstractmethod
    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        """A buffer of at least `nbytes`, with any contents. One that is `lasting` is sized to fit, not to be reused."""

    def create_mailbox(self, nbytes: int) -> Mailbox | None:
        """None if the back end has none."""
        return None

    @abstractmethod
    def write(self, buffer: Buffer, offset: int, data: HostArray, dtype: DType) -> None:
        """Copy `data`, of any strides, to byte `offset` as `dtype` in C order. `data` is free on return."""

    @abstractmethod
    def read(self, buffer: Buffer, offset: int, out: HostArray) -> None:
        """Wait for earlier work, and fill the contiguous `out` from byte `offset`."""

    def start_read(self, buffer: Buffer, offset: int, out: HostArray) -> Callable[[], None]:
        """As `read`, but `out` need only be filled once the result is called, which waits for no later work."""
        self.read(buffer, offset, out)
        return lambda: None

    @abstractmethod
    def create_image(self, extent: tuple[int, int, int], texels: TexelFormat, flat: bool = False) -> Image: ...

    @abstractmethod
    def write_image(self, image: Image, data: HostArray) -> None:
        """Fill the image from [depth, height, width, channels]."""

    @abstractmethod
    def read_image(self, image: Image) -> HostArray:
        """Wait for earlier work, and return [depth, height, width, channels]."""

    @abstractmethod
    def compile(self, dispatch: Dispatch) -> None:
        """Raise `PipelineError` if the driver refuses the dispatch's kernel. Nothing runs."""

    @abstractmethod
    def precompile(self, kernels: Sequence[Kernel], meanwhile: Callable[[], object], hold: Hold) -> None:
        """Have as many of these ready as it can. One that fails is left to the call that needs it.

        Unlike the others, it is called without the device's lock, and takes that with `hold`. It calls `meanwhile`
        once, without the lock.
        """

    @abstractmethod
    def dispatch(self, dispatch: Dispatch) -> None:
        """Compile a dispatch, and queue it. It may be held back until `flush`."""

    def repeatable(self, dispatches: Sequence[Dispatch]) -> Callable[[], None] | None:
        """What queues these again, in order, for less than `dispatch` takes. None if the back end has no such way."""
        return None

    @abstractmethod
    def time(self, dispatch: Dispatch) -> Callable[[], float]:
        """As `dispatch`; the result waits for it and gives its seconds on the device."""

    @abstractmethod
    def record(self, stages: Sequence[Sequence[Dispatch]]) -> Recording:
        """The dispatches of a stage do not depend on each other. Each stage starts once all earlier work has ended."""

    @abstractmethod
    def flush(self) -> None:
        """Submit what is queued, without waiting."""

    @abstractmethod
    def synchronize(self) -> None:
        """Submit what is queued, and wait for all of it."""

    def statistics(self) -> Statistics:
        """`Device` fills in `bytes_uploaded`."""
        return Statistics()

    @abstractmethod
    def close(self) -> None: ...
