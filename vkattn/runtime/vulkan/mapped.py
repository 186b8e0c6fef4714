"""Host memory that the device reaches too: by copies, for staging, or from shaders in place."""

import functools

from vkattn.dtypes import HostArray
from vkattn.runtime.dispatcher import Buffer, Mailbox
from vkattn.runtime.vulkan.memory import LastAccess, Memory
from vkattn.runtime.vulkan.queue import Queue


class MappedBuffer(Buffer):
    """It is bound as a `VulkanBuffer` is. Its memory may not be coherent, so writes to `bytes` need a `flush`."""

    def __init__(self, memory: Memory, nbytes: int) -> None:
        handle, mapped = memory.retrying(lambda: memory.mapped_buffer(nbytes))
        assert mapped.bytes is not None
        self.nbytes = self.requested = nbytes
        self.raw, self.address, self.last = handle.raw, handle.address, LastAccess()
        self.bytes = mapped.bytes
        self.flush = functools.partial(memory.flush, mapped)
        self._invalidate = functools.partial(memory.invalidate, mapped)

    def received(self, start: int, nbytes: int) -> HostArray:
        """What work that has ended put there."""
        self._invalidate(start, nbytes)
        return self.bytes[start : start + nbytes]


class VulkanMailbox(Mailbox):
    buffer: MappedBuffer

    def __init__(self, memory: Memory, queue: Queue, nbytes: int) -> None:
        self.buffer = MappedBuffer(memory, nbytes)
        self.bytes = self.buffer.bytes
        self._queue = queue
        self._submission: int | None = 0  # the last that uses it. None until `release`, which an interrupt may skip

    def is_free(self) -> bool:
        if self._submission is None:
            self._submission = self._queue.newest
        return self._submission <= self._queue.completed or self._queue.is_done(self._submission)

    def send(self, nbytes: int) -> None:
        self._submission = None
        self.buffer.flush(0, nbytes)

    def release(self) -> None:
        self._submission = self._queue.newest

    def receive(self, start: int, nbytes: int) -> None:
        self._queue.wait_to_read()
        self.buffer.received(start, nbytes)
