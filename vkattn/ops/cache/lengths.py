"""The lengths of a KV cache. The device holds them; the host follows along, so that it seldom has to ask."""

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from vkattn.core.arrays import Array, upload
from vkattn.core.tensor import Tensor
from vkattn.dtypes import INT32, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.runtime.device import Device
from vkattn.runtime.graph import Graph
from vkattn.runtime.taint import Taint

T = TypeVar("T")


class CacheLengths:
    """Each item's length, up to `capacity`. Of the storage that they count they know nothing else."""

    def __init__(self, device: Device, batch: int, capacity: int) -> None:
        self.device = device
        self.state = upload(np.zeros(2 * batch + 1, INT32), device, "lengths")  # as in shaders/ops/cache/lengths.glsl
        self.on_device: Tensor = self.state.narrow(0, 0, batch)
        self.capacity = capacity
        self.longest_bound = 0
        self._bounds: HostArray = np.zeros(batch, np.int64)  # with `_added_to_all`, never less than the lengths
        self._added_to_all = 0  # kept apart, so that a decode step does no array arithmetic
        self._shortest = 0  # never more than any length
        self._exact = True
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._overflowed = False  # for certain
        self._overflow: Taint | None = None  # of the replayed appends that may have found no room

    def read(self) -> HostArray:
        if not self._exact:
            with self.device.unobserved():
                # The lengths are right even after an overflow.
                stored = self.device.download(self.state.buffer, 0, len(self._bounds) + 1, INT32, tainted=True)
            if stored[-1]:
                self._overflowed = True
            else:
                self._forget_overflow()
            self._set(stored[:-1], exact=True)
        return self._bounds + self._added_to_all

    def write(self, lengths: HostArray) -> None:
        self.device.upload(self.state.buffer, 0, np.concatenate([lengths, [0], lengths]), INT32)
        self._set(lengths, exact=True)
        self._forget_overflow()

    def all_reach(self, length: int) -> bool:
        """Whether every item is known to be that long. A graph cannot count on it: it may outlive a `truncate`."""
        if self._shortest < length and self._exact:
            self._shortest = int(self._bounds.min()) + self._added_to_all
        return self._shortest >= length and self.device.capturing is None

    def longest_after(self, counts: int | HostArray) -> int:
        """A bound on the longest length once `counts` are appended."""
        if isinstance(counts, int):
            return self.longest_bound + counts
        return int((self._bounds + counts).max()) + self._added_to_all

    def needed_for(self, added: int | HostArray, counts: Array | None) -> int:
        """The longest length once `added` tokens are appended, or the fewer that `counts` on the device say."""
        if isinstance(counts, Tensor) and self.device.capturing is None:
            added = counts.numpy().clip(0, added)
        return int((self.read() + added).max())

    def follow_append(self, write: Callable[[], T], counts: int | HostArray, *, exact: bool) -> T:
        """Call `write`, which advances the lengths on the device, and do as it does: now, or at each replay."""
        graph = self.device.capturing
        try:
            result = write()
            if graph is None:
                self._advance(counts, exact=exact)
        except BaseException:
            self._advance(counts, exact=False)  # an interrupt may come before or after the device has it
            raise
        if graph is not None:
            self.join(graph)
            graph.before_replay(functools.partial(self._follow_replay, counts, exact))
            graph.after_failed_replay(lambda: self._advance(counts, exact=False))
        return result

    def join(self, graph: Graph) -> None:
        """A graph is tied to the memory that the cache has now."""
        if graph in self._graphs:
            return
        self._graphs.add(graph)
        capacity = self.capacity

        def refuse_if_grown() -> None:
            if self.capacity != capacity:
                raise InvalidArgumentError("the KVCache has grown since this graph was captured; capture it again")

        graph.before_replay(refuse_if_grown)

    def raise_if_overflowed(self) -> None:
        if self._overflow is not None:
            self._overflow.raise_if_it_stands()

    def _follow_replay(self, counts: int | HostArray, exact: bool) -> Taint | None:
        """A replay can neither grow the cache nor raise, so an append that may find no room taints the cache."""
        self._advance(counts, exact=exact)
        if self.longest_bound <= self.capacity:
            return None
        if self._overflow is None:
            message = (
                f"a replayed step found the KVCache full at {self.capacity:,} tokens, so its results lack the new "
                "ones; truncate or reset the cache, and give it a larger capacity before capturing"
            )
            self._overflow = Taint(self.device.taints, message, self._confirm_overflow)
        return self._overflow

    def _confirm_overflow(self) -> None:
        if not self._overflowed:
            self.read()

    def _forget_overflow(self) -> None:
        overflow, self._overflow, self._overflowed = self._overflow, None, False
        if overflow is not None:
            overflow.lift()

    def _advance(self, counts: int | HostArray, *, exact: bool) -> None:
        """Follow an append of `counts` tokens, or of at most that many."""
        self.longest_bound = self.longest_after(counts)
        if isinstance(counts, int):
            self._added_to_all += counts
        else:
            self._bounds += counts
        self._exact = self._exact and exact and self.longest_bound <= self.capacity

    def _set(self, lengths: HostArray, *, exact: bool) -> None:
        self._bounds, self._added_to_all = lengths.astype(np.int64), 0
        self._shortest, self.longest_bound = int(lengths.min()), int(lengths.max())
        self._exact = exact
