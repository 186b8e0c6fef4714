"""Arrays that live on a device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from vkattn.dtypes import DType, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer

Shape = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def span_of(shape: Shape, strides: Shape) -> int:
    """The number of elements from the first of a view to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


class Tensor:
    """An array on a device. Get one from `to_device` or as a result; `numpy()` waits for it and copies it back.

    `shape`, `dtype`, `device`, `ndim` and `numpy` are public. The rest describes a view of a buffer for the
    kernels: `strides` and `offset` count elements, and no stride is negative.
    """

    __slots__ = ("__weakref__", "buffer", "device", "dtype", "offset", "shape", "strides")

    def __init__(self, device: Device, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape, offset: int) -> None:
        self.device = device
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @staticmethod
    def empty(device: Device, shape: Sequence[int], dtype: DType) -> Tensor:
        """A dense tensor with any contents."""
        shape = tuple(shape)
        return Tensor(device, device.allocate(math.prod(shape) * dtype.itemsize), dtype, shape, dense_strides(shape), 0)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span_bytes(self) -> int:
        return span_of(self.shape, self.strides) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return all(size <= 1 or have == want for size, have, want in zip(self.shape, self.strides, wanted, strict=True))

    def numpy(self) -> HostArray:
        """Wait for the work that makes this tensor, and return a copy of it."""
        flat = self.device.download(
            self.buffer, self.offset * self.dtype.itemsize, span_of(self.shape, self.strides), self.dtype
        )
        if self.is_dense:
            return flat.reshape(self.shape)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, flat, 0, strides).copy()

    def discarded(self) -> Tensor:
        """Itself, as an `out=` that the current `device.operation()` is going to fill: its old values do not matter."""
        if self.size * self.dtype.itemsize == self.buffer.requested:  # no element of an output is there twice
            self.device.discard(self.buffer)
        return self

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> Tensor:
        """Another view of the buffer, starting `offset` elements after this one."""
        return Tensor(self.device, self.buffer, self.dtype, shape, strides, self.offset + offset)

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        shape = list(self.shape)
        shape[axis] = length
        return self.view(tuple(shape), self.strides, start * self.strides[axis])

    def permute(self, *axes: int) -> Tensor:
        return self.view(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def reshape(self, *shape: int) -> Tensor:
        if not self.is_dense or math.prod(shape) != self.size:
            raise InvalidArgumentError(f"{self} with strides {self.strides} has no view of shape {shape}")
        return self.view(shape, dense_strides(shape))

    def broadcast_to(self, shape: Shape) -> Tensor:
        """The caller has checked that the shapes broadcast."""
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.view(shape, (0,) * (len(shape) - self.ndim) + strides)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype.name}, device={self.device.name!r})"
