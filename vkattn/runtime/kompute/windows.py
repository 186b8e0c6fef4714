"""Binds a part of a buffer, which kp cannot: the part is copied to a tensor of its own, and back if it is written."""

from collections.abc import Iterator
from typing import cast

from vkattn.runtime.dispatcher import BufferRange
from vkattn.runtime.kompute.memory import KomputeBuffer, Memory
from vkattn.runtime.kompute.session import KpObject
from vkattn.runtime.kompute.transfers import Transfers


def _overlap(one: BufferRange, other: BufferRange) -> bool:
    ends = min(one.offset + one.nbytes, other.offset + other.nbytes)
    return one.buffer is other.buffer and max(one.offset, other.offset) < ends


def _parts(window: BufferRange) -> Iterator[tuple[KpObject, int, int, int]]:
    return cast(KomputeBuffer, window.buffer).parts(window.offset, window.nbytes)


class Windows:
    """The buffer ranges of one dispatch. It holds their copies, so keep it until the dispatch has run."""

    def __init__(self, memory: Memory, transfers: Transfers) -> None:
        self._memory, self._transfers = memory, transfers
        self._copies: dict[BufferRange, KomputeBuffer] = {}
        self._originals: dict[BufferRange, KomputeBuffer] = {}
        self._written: set[BufferRange] = set()

    def bind(self, window: BufferRange, written: bool) -> KpObject:
        """A tensor that starts with the window's bytes, when the dispatch runs."""
        buffer = cast(KomputeBuffer, window.buffer)
        if written:
            self._written.add(window)
        segment, start = divmod(window.offset, buffer.segment_bytes)
        if start == 0 and window.nbytes <= buffer.segment_bytes:
            return buffer.segments[segment]
        if window not in self._copies:
            self._copies[window] = self._memory.allocate(window.nbytes)
        return self._copies[window].segments[0]

    def around(self, sequences: list[KpObject]) -> list[KpObject]:
        """The dispatch's sequences, between those that copy the windows in and back."""
        before, after = [], []
        for window, copy in self._copies.items():
            before += self._gather(window, copy)
            if window not in self._written:
                continue
            # Copying back would undo what the shader wrote through the other binding, so only changes go back.
            shared = any(_overlap(window, other) for other in self._written - {window})
            if shared:
                original = self._originals[window] = self._memory.allocate(window.nbytes)
                before += self._gather(window, original)
                after.append(self._transfers.mover(original.segments[0], 0, copy.segments[0], 0, window.nbytes, True))
            for tensor, start, done, size in _parts(window):
                after.append(self._transfers.mover(copy.segments[0], done, tensor, start, size, shared))
        return [*before, *sequences, *after]

    def _gather(self, window: BufferRange, copy: KomputeBuffer) -> list[KpObject]:
        return [
            self._transfers.mover(tensor, start, copy.segments[0], done, size, False)
            for tensor, start, done, size in _parts(window)
        ]
