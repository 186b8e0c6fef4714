"""Binds a part of a buffer, which kp cannot: the part is copied to a tensor of its own, and back if it is written."""

from typing import cast

from vkattn.runtime.dispatcher import BufferRange
from vkattn.runtime.kompute.memory import KomputeBuffer, Memory
from vkattn.runtime.kompute.session import KpObject
from vkattn.runtime.kompute.transfers import Transfers


def _overlap(one: BufferRange, other: BufferRange) -> bool:
    ends = min(one.offset + one.nbytes, other.offset + other.nbytes)
    return one.buffer is other.buffer and max(one.offset, other.offset) < ends


class Windows:
    """The buffer ranges of one dispatch."""

    def __init__(self, memory: Memory, transfers: Transfers) -> None:
        self._memory, self._transfers = memory, transfers
        self._copies: dict[BufferRange, KomputeBuffer] = {}
        self._originals: dict[BufferRange, KomputeBuffer] = {}
        self._written: set[BufferRange] = set()

    def bind(self, window: BufferRange, written: bool) -> KpObject:
        """A tensor that starts with the window's bytes, once `copy_in` has run."""
        buffer = cast(KomputeBuffer, window.buffer)
        if written:
            self._written.add(window)
        segment, start = divmod(window.offset, buffer.segment_bytes)
        if start == 0 and window.nbytes <= buffer.segment_bytes:
            return buffer.segments[segment]
        if window not in self._copies:
            self._copies[window] = self._memory.allocate(window.nbytes)
        return self._copies[window].segments[0]

    def copy_in(self) -> None:
        for window, copy in self._copies.items():
            self._gather(window, copy)
            # Copying back would undo what the shader wrote through the other binding, so only changes go back.
            if window in self._written and any(_overlap(window, other) for other in self._written - {window}):
                self._originals[window] = self._memory.allocate(window.nbytes)
                self._gather(window, self._originals[window])

    def copy_back(self) -> None:
        for window, copy in self._copies.items():
            if window not in self._written:
                continue
            source, original = copy.segments[0], self._originals.get(window)
            if original is not None:
                self._transfers.move(original.segments[0], 0, source, 0, window.nbytes, toggle=True)
            for tensor, start, done, size in cast(KomputeBuffer, window.buffer).parts(window.offset, window.nbytes):
                self._transfers.move(source, done, tensor, start, size, toggle=original is not None)

    def _gather(self, window: BufferRange, copy: KomputeBuffer) -> None:
        for tensor, start, done, size in cast(KomputeBuffer, window.buffer).parts(window.offset, window.nbytes):
            self._transfers.move(tensor, start, copy.segments[0], done, size)
