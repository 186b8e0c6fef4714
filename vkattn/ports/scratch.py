"""The temporaries of one call."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from vkattn.core.copy import copy
from vkattn.core.tensor import Shape, Tensor, dense_strides
from vkattn.dtypes import DType
from vkattn.ports.call import is_bindable
from vkattn.runtime.device import Device


class Scratch:
    """One buffer per role, used again for each slice of the work: a graph would otherwise keep those of all slices."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._held: dict[tuple[str, DType], Tensor] = {}

    def take(self, role: str, shape: Shape, dtype: DType) -> Tensor:
        """A dense tensor with any contents. It replaces the last one of its role."""
        held = self._held.get((role, dtype))
        if held is None or held.size < math.prod(shape):
            held = self._held[role, dtype] = Tensor.empty(self._device, shape, dtype)
        return held.view(shape, dense_strides(shape))

    def copied(self, role: str, view: Tensor) -> Tensor:
        tensor = self.take(role, view.shape, view.dtype)
        copy(view, tensor)
        return tensor

    def source(self, role: str, view: Tensor) -> Tensor:
        """`view` for a kernel to read: itself, or a dense copy."""
        return view if is_bindable(view) else self.copied(role, view)

    @contextmanager
    def target(self, role: str, view: Tensor) -> Iterator[Tensor]:
        """`view` for a kernel to write: itself, or a dense stand-in that is copied to it afterwards."""
        tensor = view if is_bindable(view) else self.take(role, view.shape, view.dtype)
        yield tensor
        if tensor is not view:
            copy(tensor, view)
