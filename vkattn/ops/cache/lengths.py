"""The lengths of a KV cache. The device holds them; the host follows along, so that it seldom has to ask."""

import numpy as np

from vkattn.core.arrays import upload
from vkattn.core.tensor import Tensor
from vkattn.dtypes import INT32, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.runtime.device import Device


class CacheLengths:
    def __init__(self, device: Device, batch: int, capacity: int) -> None:
        self.with_flag = upload(np.zeros(batch + 1, INT32), device, "lengths")
        self.on_device: Tensor = self.with_flag.narrow(0, 0, batch)
        self.capacity = capacity
        self.longest_bound = 0
        self._bounds: HostArray = np.zeros(batch, np.int64)  # with `_added_to_all`, never less than the lengths
        self._added_to_all = 0  # kept apart, so that a decode step does no array arithmetic
        self._exact = True
        self._overflowed = False

    def read(self) -> HostArray:
        if not self._exact:
            with self.with_flag.device.unobserved():
                self.with_flag.buffer.guards = ()  # the lengths are right even after an overflow
                stored = self.with_flag.numpy()
            self._follow(stored[:-1], exact=True)
            self._overflowed = bool(stored[-1])
        return self._bounds + self._added_to_all

    def write(self, lengths: HostArray) -> None:
        self.with_flag.device.upload(self.with_flag.buffer, 0, np.append(lengths, 0), INT32)
        self._follow(lengths, exact=True)
        self._overflowed = False

    def longest_after(self, counts: int | HostArray) -> int:
        """A bound on the longest length once `counts` are appended."""
        if isinstance(counts, int):
            return self.longest_bound + counts
        return int((self._bounds + counts).max()) + self._added_to_all

    def advance(self, counts: int | HostArray, *, exact: bool) -> None:
        """Follow an append of `counts` tokens, or of at most that many."""
        self.longest_bound = self.longest_after(counts)
        if isinstance(counts, int):
            self._added_to_all += counts
        else:
            self._bounds += counts
        self._exact = self._exact and exact and self.longest_bound <= self.capacity

    def raise_if_overflowed(self) -> None:
        if self.longest_bound > self.capacity:
            self.read()
        if self._overflowed:
            raise InvalidArgumentError(
                f"a replayed step found the KVCache full at {self.capacity:,} tokens, so its results lack the new "
                "ones; truncate or reset the cache, and give it a larger capacity before capturing"
            )

    def _follow(self, lengths: HostArray, *, exact: bool) -> None:
        self._bounds, self._added_to_all = lengths.astype(np.int64), 0
        self.longest_bound = int(lengths.max())
        self._exact = exact
