"""Moves PyTorch tensors to and from the `Tensor`s of a captured graph, in the order of their memory."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from vkattn import Device, Tensor, empty, to_device
from vkattn.core.host_arrays import to_torch
from vkattn.dtypes import BFLOAT16, HostArray

_MOST_PACKED_BYTES = 1 << 24  # a larger result is downloaded alone
_ALIGNMENT = 64  # elements between the starts of packed results


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    expanded: Any = tensor if tensor.shape == tuple(shape) else np.broadcast_to(tensor, tuple(shape))
    return expanded  # type: ignore[no-any-return]


def _array(values: Any) -> HostArray:
    """AOTAutograd hands over plain tensors only."""
    is_bfloat16 = values.dtype == torch.bfloat16
    array: HostArray = (values.resolve_neg().view(torch.int16) if is_bfloat16 else values).numpy(force=True)
    return array.view(BFLOAT16) if is_bfloat16 else array


class Upload:
    """The device's copy of a tensor like `example`. Broadcast axes are not expanded."""

    def __init__(self, example: Any, device: Device) -> None:
        array = _array(example)
        self._stored = (*(slice(None if stride else 1) for stride in array.strides), ...)
        self._order = memory_order(array.strides)
        stored = self._as_stored(array)
        self._memory = empty(stored.shape, stored.dtype, device)
        self.tensor = broadcast(self._memory.transpose(inverse(self._order)), array.shape)
        self.nbytes = self._memory.nbytes

    def _as_stored(self, array: HostArray) -> HostArray:
        return array[self._stored].transpose(self._order)

    def write(self, values: Any) -> None:
        to_device(self._as_stored(_array(values)), out=self._memory)


class Download:
    """Results, packed so that one wait brings them all. Make it inside the capture that computes them."""

    def __init__(self, results: Sequence[Tensor], orders: Sequence[Sequence[int]]) -> None:
        """Each is given to PyTorch with its axes in that order in memory."""
        stored = [result.transpose(order) for result, order in zip(results, orders, strict=True)]
        groups: dict[Hashable, list[int]] = {}
        for index, result in enumerate(results):
            groups.setdefault(index if result.nbytes > _MOST_PACKED_BYTES else result.dtype.name, []).append(index)
        self._packs: list[Tensor] = []
        self._places: list[Any] = [None] * len(results)
        for members in sorted(groups.values(), key=lambda members: sum(results[each].nbytes for each in members)):
            start = 0
            for index in members:
                self._places[index] = len(self._packs), start, stored[index].shape, inverse(orders[index])
                end = start + stored[index].size
                start = end + -end % _ALIGNMENT
            pack = empty(end, results[members[0]].dtype, results[members[0]].device)
            for index in members:
                start, part = self._places[index][1], stored[index]
                pack[start : start + part.size].reshape(part.shape)[...] = part
            self._packs.append(pack)

    def read(self) -> list[Any]:
        """New tensors. A small one is copied out of its pack, which it would keep alive."""
        if not self._packs:
            return []
        smaller = [pack.numpy_later() for pack in self._packs[:-1]]
        largest = self._packs[-1].numpy()
        packs = [*(finish() for finish in smaller), largest]
        results = []
        for number, start, shape, order in self._places:
            part = packs[number][start : start + math.prod(shape)]
            part = part.copy() if 2 * part.size < packs[number].size else part
            results.append(to_torch(part.reshape(shape).transpose(order)))
        return results
