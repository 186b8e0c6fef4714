"""Kompute's tensors and images, lent to buffers and pooled once these are dropped.

An algorithm is tied to its tensors, so a loop compiles nothing only if it is given the same tensors each time round.
The pool therefore always hands out the oldest of a size. It owns them all, so none is destroyed by a dropped
reference: not outside the device's lock, and not in a forked child.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from vkattn.dtypes import HostArray
from vkattn.errors import OutOfMemoryError
from vkattn.integers import round_up
from vkattn.runtime import host_memory
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.dispatcher import Buffer
from vkattn.runtime.kompute.pipelines import Pipelines
from vkattn.runtime.kompute.session import KpObject, Session
from vkattn.runtime.vulkan.memory import size_class

POOLED_BLOCKS = 128
_OTHER_ALLOCATIONS = 16  # staging

Borrower = TypeVar("Borrower")


@dataclass(frozen=True, eq=False)
class Block:
    handle: KpObject
    kind: Hashable  # blocks of one kind can stand in for one another
    nbytes: int
    allocations: int
    serial: int


class KomputeBuffer(Buffer):
    """kp binds only whole tensors, so a buffer too large for one binding is several."""

    def __init__(self, nbytes: int, segments: list[KpObject], segment_bytes: int) -> None:
        self.nbytes = nbytes
        self.segments = segments
        self.segment_bytes = segment_bytes

    def parts(self, offset: int, nbytes: int) -> Iterator[tuple[KpObject, int, int, int]]:
        """Each tensor that holds some of a range: the part's start in it, the part's start in the range, its size."""
        done = 0
        while done < nbytes:
            index, start = divmod(offset + done, self.segment_bytes)
            size = min(nbytes - done, self.segment_bytes - start)
            yield self.segments[index], start, done, size
            done += size


class Memory:
    def __init__(self, session: Session, pipelines: Pipelines, capabilities: Capabilities, allocations: int) -> None:
        self._session, self._pipelines, self._capabilities = session, pipelines, capabilities
        self._most_allocations = allocations - _OTHER_ALLOCATIONS
        self._uses_host_memory = capabilities.type != "discrete"
        self._pool_bytes = min(capabilities.limits.memory_bytes // 8, 2**28 if self._uses_host_memory else 2**32)
        self._serials = itertools.count()
        self._blocks: set[Block] = set()
        self._idle: dict[Block, None] = {}  # in the order of their return
        self._lent: dict[int, tuple[object, list[Block]]] = {}
        self._returned: deque[object] = deque()
        self._allocations = 0
        self.bytes_allocated = self.bytes_pooled = self.peak_bytes = 0

    def allocate(self, nbytes: int, lasting: bool = False) -> KomputeBuffer:
        nbytes = round_up(max(nbytes, 1), 16)
        window = self._capabilities.limits.window_bytes
        whole, rest = divmod(nbytes, window)
        if whole:  # refuse at once, not after most of the segments are made
            self._take_back()
            self._require(nbytes - self.bytes_pooled, whole - len(self._idle))
        blocks: list[Block] = []
        try:
            for size in [window] * whole + ([min(size_class(rest, lasting), window)] if rest else []):
                blocks.append(self.take(size, size, 1, self._session.storage_tensor))
        except BaseException:
            self._pool(blocks)
            raise
        return self.lend(KomputeBuffer(nbytes, [block.handle for block in blocks], window), blocks)

    def take(self, kind: Hashable, nbytes: int, allocations: int, create: Callable[[HostArray], KpObject]) -> Block:
        """A pooled block of this kind, or a new one that `create` makes from uninitialized words."""
        self._take_back()
        block = min((block for block in self._idle if block.kind == kind), key=lambda b: b.serial, default=None)
        if block is not None:
            del self._idle[block]
            self.bytes_pooled -= nbytes
        else:
            self.trim()
            try:
                words = np.empty(nbytes // 4, np.uint32)
            except MemoryError as error:
                raise OutOfMemoryError(f"the host is out of memory ({error}); use smaller inputs") from None
            self._make_room(nbytes, allocations)
            block = Block(create(words), kind, nbytes, allocations, next(self._serials))
            self._blocks.add(block)
            self.bytes_allocated += nbytes
            self._allocations += allocations
        self.peak_bytes = max(self.peak_bytes, self.bytes_allocated - self.bytes_pooled)
        return block

    def lend(self, borrower: Borrower, blocks: list[Block]) -> Borrower:
        """The blocks come back to the pool when `borrower` is dropped."""
        reference = weakref.ref(borrower, self._returned.append)
        self._lent[id(reference)] = reference, blocks
        return borrower

    def trim(self, *, everything: bool = False) -> None:
        """Bring the pool within its bounds, longest idle first."""
        self._take_back()
        while self._idle and (everything or self.bytes_pooled > self._pool_bytes or len(self._idle) > POOLED_BLOCKS):
            block = next(iter(self._idle))
            del self._idle[block]
            self._blocks.remove(block)
            self.bytes_pooled -= block.nbytes
            self.bytes_allocated -= block.nbytes
            self._allocations -= block.allocations
            self._pipelines.forget(block.handle)
            block.handle.destroy()

    def handle_counts(self) -> dict[str, int]:
        tensors = sum(isinstance(block.kind, int) for block in self._blocks)
        return {"Tensor": tensors, "Image": len(self._blocks) - tensors}

    def _make_room(self, nbytes: int, allocations: int) -> None:
        try:
            self._require(nbytes, allocations)
        except OutOfMemoryError:
            self.trim(everything=True)
            self._require(nbytes, allocations)

    def _require(self, nbytes: int, allocations: int) -> None:
        """kp ignores a failed allocation and goes on with a null handle, so it must never be asked for too much."""
        name, capacity = self._capabilities.name, self._capabilities.limits.memory_bytes
        if self.bytes_allocated + nbytes > capacity:
            raise OutOfMemoryError(
                f"{name} has {capacity - self.bytes_allocated:,} of {capacity:,} bytes left, and {nbytes:,} are "
                "needed; use smaller inputs or drop tensors"
            )
        if self._allocations + allocations > self._most_allocations:
            raise OutOfMemoryError(
                f"Kompute makes an allocation for each tensor, and {name} allows {self._most_allocations:,}; "
                'drop tensors, or use backend="vulkan"'
            )
        if self._uses_host_memory:
            host_memory.require(nbytes)

    def _take_back(self) -> None:
        while self._returned:
            _, blocks = self._lent.pop(id(self._returned.popleft()), (None, []))  # absent if `lend` was interrupted
            self._pool(blocks)

    def _pool(self, blocks: list[Block]) -> None:
        for block in blocks:
            self._idle[block] = None
            self.bytes_pooled += block.nbytes
