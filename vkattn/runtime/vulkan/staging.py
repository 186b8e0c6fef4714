"""Uploads and downloads, through a few mapped buffers. The host fills one while the device copies another.

On unified memory, a transfer goes straight to or from the buffer, if the device is idle or would be waited for anyway.
That orders it with all other work, as the barriers around a copy do.
"""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from vkattn.dtypes import DType, HostArray
from vkattn.integers import ceil_div, round_up
from vkattn.runtime.vulkan.commands import CommandBuffer
from vkattn.runtime.vulkan.mapped import MappedBuffer
from vkattn.runtime.vulkan.memory import ATOM_BYTES, Memory, VulkanBuffer
from vkattn.runtime.vulkan.queue import Queue

SLOT_BYTES = 16 << 20
_SLOTS = 4
_BYTES_PER_THREAD = 2 << 20
_THREADS = min(8, os.cpu_count() or 1)


def pieces(array: HostArray, most: int) -> Iterator[HostArray]:
    """Views of at most `most` elements, which follow each other in C order."""
    if array.size <= most:
        yield array
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = most // (array.size // len(array))
    if rows:
        for start in range(0, len(array), rows):
            yield array[start : start + rows]
    else:
        for row in array:
            yield from pieces(row, most)


def _assign(target: HostArray, source: HostArray) -> None:
    if source.dtype == target.dtype:  # as plain bits, for which NumPy has fast loops that release the GIL
        bits = f"u{source.itemsize}"
        target, source = target.view(bits), source.view(bits)
    target.reshape(source.shape)[...] = source


class _Slot(MappedBuffer):
    def __init__(self, memory: Memory) -> None:
        super().__init__(memory, SLOT_BYTES)
        self.used = 0
        self.submission = 0  # the last that uses it
        self.awaited: dict[int, HostArray] = {}  # what the reads that `start_read` began will fill, by their place

    def recycle(self) -> None:
        """Make all of it free, once the device is done with it."""
        for start, out in self.awaited.items():
            out[...] = self.received(start, out.size)
        self.awaited, self.used = {}, 0


class Staging:
    def __init__(self, memory: Memory, queue: Queue) -> None:
        self._memory = memory
        self._queue = queue
        self._slots: list[_Slot] = []
        self._threads: ThreadPoolExecutor | None = None

    def write(self, buffer: VulkanBuffer, offset: int, data: HostArray, dtype: DType) -> None:
        queue, target = self._queue, buffer.in_place(offset, data.size * dtype.itemsize, to_read=False)
        if target is not None and (target.size > _SLOTS * SLOT_BYTES or queue.is_done(queue.newest)):
            queue.wait(queue.newest)
            self._copy(target.view(dtype), data)
            return
        for piece in pieces(data, SLOT_BYTES // dtype.itemsize):
            nbytes = piece.size * dtype.itemsize
            slot, start = self._reserve(nbytes)
            self._copy(slot.bytes[start : start + nbytes].view(dtype), piece)
            slot.flush(start, nbytes)
            self._queue_copy(slot, slot.raw, start, buffer.raw, offset, nbytes)
            if nbytes >= _BYTES_PER_THREAD:
                self._queue.flush()
            offset += nbytes

    def read(self, buffer: VulkanBuffer, offset: int, out: HostArray) -> None:
        if (source := buffer.in_place(offset, out.nbytes, to_read=True)) is not None:
            self._queue.wait_to_read()
            self._copy(out.reshape(-1).view(np.uint8), source)
            return
        arriving: deque[tuple[_Slot, int, HostArray]] = deque()
        for piece in pieces(out.reshape(-1).view(np.uint8), SLOT_BYTES):
            if len(arriving) == _SLOTS - 1:
                self._receive(*arriving.popleft())
            slot, start = self._reserve(piece.size, [slot for slot, _, _ in arriving])
            self._queue_copy(slot, buffer.raw, offset, slot.raw, start, piece.size)
            self._queue.flush()
            arriving.append((slot, start, piece))
            offset += piece.size
        while arriving:
            self._receive(*arriving.popleft())

    def start_read(self, buffer: VulkanBuffer, offset: int, out: HostArray) -> Callable[[], None]:
        """Queue the copy, and return what waits for it and fills `out`. More than a slot is read at once."""
        if out.nbytes > SLOT_BYTES:
            self.read(buffer, offset, out)
            return lambda: None
        target = out.reshape(-1).view(np.uint8)
        slot, start = self._reserve(target.size)
        self._queue_copy(slot, buffer.raw, offset, slot.raw, start, target.size)
        slot.awaited[start], submission = target, slot.submission

        def finish() -> None:
            if slot.awaited.get(start) is target:
                self._queue.wait(submission)
                target[...] = slot.received(start, target.size)
                del slot.awaited[start]

        return finish

    def close(self) -> None:
        """Stop the threads, which may be writing to a slot."""
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
            self._threads = None

    def _receive(self, slot: _Slot, start: int, piece: HostArray) -> None:
        self._queue.wait(slot.submission)
        self._copy(piece, slot.received(start, piece.size))

    def _queue_copy(self, slot: _Slot, *arguments: object) -> None:
        try:
            self._queue.add((CommandBuffer.copy, arguments))
        finally:
            slot.submission = self._queue.newest

    def _reserve(self, nbytes: int, unread: list[_Slot] | None = None) -> tuple[_Slot, int]:
        """Room in the first slot that has some, so that small transfers touch little memory."""
        candidates = [slot for slot in self._slots if slot not in unread] if unread else self._slots
        for slot in candidates:
            if self._queue.is_done(slot.submission):
                slot.recycle()
            if slot.used + nbytes <= SLOT_BYTES:
                break
        else:
            if len(self._slots) < _SLOTS:
                slot = _Slot(self._memory)
                self._slots.append(slot)
            else:
                slot = min(candidates, key=lambda slot: slot.submission)
                self._queue.wait(slot.submission)
                slot.recycle()
        start = slot.used
        slot.used += round_up(nbytes, ATOM_BYTES)
        return slot, start

    def _copy(self, target: HostArray, source: HostArray) -> None:
        """Fill the flat `target`. One core moves a fraction of what the bus does."""
        threads = min(_THREADS, target.nbytes // _BYTES_PER_THREAD)
        if threads < 2:
            _assign(target, source)
            return
        jobs, start = [], 0
        for piece in pieces(source, ceil_div(source.size, threads)):
            jobs.append((target[start : start + piece.size], piece))
            start += piece.size
        try:
            self._threads = self._threads or ThreadPoolExecutor(_THREADS - 1, "vkattn-copy")
            futures = [self._threads.submit(_assign, *job) for job in jobs[1:]]
            _assign(*jobs[0])
            for future in futures:
                future.result()
        except RuntimeError:  # no thread starts at exit, or under a tight memory cap
            self.close()
            _assign(target, source)
        except BaseException:
            self.close()
            raise
