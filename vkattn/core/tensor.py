"""Arrays that live on a device.

The modules that compute on a `Tensor` import this one, so its methods import them when they are called.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from vkattn.core import views
from vkattn.core.expressions.lookups import is_traced_key, look_up
from vkattn.core.views import Shape as Shape
from vkattn.core.views import dense_strides as dense_strides
from vkattn.core.views import span_of as span_of
from vkattn.dtypes import DType, HostArray, as_dtype
from vkattn.errors import ArgumentTypeError, InvalidArgumentError, InvalidIndexError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer

_MOST_SKIPPED_BYTES = 1 << 20  # that a download takes along, before gathering on the device is quicker
_MOST_OVERLAP_WORK: Any = 100_000


class Tensor(NDArrayOperatorsMixin):
    """An array on a device, which follows NumPy. `numpy()` waits for it and copies it back.

    Basic indexing, `transpose` and `swapaxes` give views, and so does `reshape` where NumPy's does. Operators and
    NumPy's element-wise functions run on the device. `strides` and `offset` count elements, and are not public.
    """

    __slots__ = ("buffer", "device", "dtype", "offset", "shape", "strides")
    if not hasattr(NDArrayOperatorsMixin, "__weakref__"):
        __slots__ += ("__weakref__",)  # type: ignore[assignment]

    def __init__(self, device: Device, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape, offset: int) -> None:
        self.device = device
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def numpy(self) -> HostArray:
        """Wait for the work that makes this tensor, and return a copy of it."""
        itemsize, span = self.dtype.itemsize, span_of(self.shape, self.strides)
        if (span - self.size) * itemsize > _MOST_SKIPPED_BYTES and self.device.capturing is None:
            return self.copy().numpy()
        if self.is_dense:
            return self.device.download(self.buffer, self.offset * itemsize, span, self.dtype).reshape(self.shape)
        lowest = self.unreversed().offset
        return self._over(self.device.download(self.buffer, lowest * itemsize, span, self.dtype), lowest).copy()

    def numpy_later(self) -> Callable[[], HostArray]:
        """Start to copy what this tensor holds now. Calling the result waits for that, but for no later work."""
        dense = self if self.is_dense else self.copy()
        result = self.device.start_download(dense.buffer, dense.offset * self.dtype.itemsize, self.size, self.dtype)
        return lambda: result().reshape(dense.shape)

    def item(self) -> Any:
        """Wait for the one element, and return it as a Python number."""
        if self.size != 1:
            raise InvalidArgumentError(f"{self} has no one number or truth value; look at its .numpy()")
        return self.numpy().item()

    def reshape(self, *shape: Any) -> Tensor:
        """One size may be −1."""
        new_shape = views.completed_shape(views.integers("shape", shape[0] if len(shape) == 1 else shape), self.shape)
        strides = views.reshaped_strides(self.shape, self.strides, new_shape)
        return (
            self.copy().view(new_shape, dense_strides(new_shape)) if strides is None else self.view(new_shape, strides)
        )

    def transpose(self, *axes: Any) -> Tensor:
        """By default, the axes in reverse order."""
        given = axes[0] if len(axes) == 1 else axes or None
        wanted = range(self.ndim)[::-1] if given is None else views.integers("axes", given)
        order = [views.axis_number("an axis", axis, self.ndim) for axis in wanted]
        if sorted(order) != list(range(self.ndim)):
            raise InvalidArgumentError(f"axes is {given!r}; name each of the {self.ndim} axes once")
        return self.permute(*order)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        first, second = views.axis_number("axis1", axis1, self.ndim), views.axis_number("axis2", axis2, self.ndim)
        return self.permute(*({first: second, second: first}.get(axis, axis) for axis in range(self.ndim)))

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """Floats round to the nearest, and become integers by truncation. 64-bit types stand for 32-bit ones."""
        from vkattn.core.copy import converted

        dtype = as_dtype("dtype", dtype)
        return converted(self, dtype) if copy is not False or dtype != self.dtype else self

    def copy(self) -> Tensor:
        """A dense copy on the same device."""
        return self.astype(self.dtype)

    __copy__ = copy

    def __getitem__(self, key: Any) -> Tensor:
        if is_traced_key(key):
            return cast(Tensor, look_up(self, key))
        return self.view(*views.indexed(self.shape, self.strides, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        from vkattn.core.building import assign

        assign(self[key], value)

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentTypeError(f"{self} has no axes, and so no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return super().__eq__(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return super().__ne__(other) if _is_operand(other) else NotImplemented

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise InvalidArgumentError("copy is False, but a Tensor must be copied to reach the host")
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        from vkattn.core.numpy_protocols import call_ufunc

        return call_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        from vkattn.core.numpy_protocols import call_function

        return call_function(function, args, kwargs)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype.name}, device={self.device.name!r})"

    # What follows is for the launchers, and is not public.

    @staticmethod
    def empty(device: Device, shape: Sequence[int], dtype: DType, *, lasting: bool = False) -> Tensor:
        """A dense tensor with any contents. Weights and caches are `lasting`, and their memory is hardly rounded up."""
        shape = tuple(shape)
        buffer = device.allocate(math.prod(shape) * dtype.itemsize, lasting)
        return Tensor(device, buffer, dtype, shape, dense_strides(shape), 0)

    @property
    def span_bytes(self) -> int:
        return span_of(self.shape, self.strides) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        wanted = dense_strides(self.shape)
        return all(size <= 1 or have == want for size, have, want in zip(self.shape, self.strides, wanted, strict=True))

    @property
    def is_reversed(self) -> bool:
        """Whether it runs backwards along an axis, which only the element-wise kernel can follow."""
        return min(self.strides, default=0) < 0

    def discarded(self) -> Tensor:
        """Itself, as an `out=` that the current `device.operation()` is going to fill: its old values do not matter."""
        if self.nbytes == self.buffer.requested:  # no element of an output is there twice
            self.device.discard(self.buffer)
        return self

    def view(self, shape: Shape, strides: Shape, offset: int = 0) -> Tensor:
        """Another view of the buffer, starting `offset` elements after this one."""
        return Tensor(self.device, self.buffer, self.dtype, shape, strides, self.offset + offset)

    def narrow(self, axis: int, start: int, length: int) -> Tensor:
        shape = list(self.shape)
        if not 0 <= start <= start + length <= shape[axis]:
            raise InvalidIndexError(f"{start} to {start + length} is outside axis {axis}, whose size is {shape[axis]}")
        shape[axis] = length
        return self.view(tuple(shape), self.strides, start * self.strides[axis])

    def permute(self, *axes: int) -> Tensor:
        return self.view(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def broadcast_to(self, shape: Shape) -> Tensor:
        """The caller has checked that the shapes broadcast."""
        strides = tuple(0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.view(shape, (0,) * (len(shape) - self.ndim) + strides)

    def unreversed(self) -> Tensor:
        """The same elements, with each axis that runs backwards turned around."""
        if not self.is_reversed:
            return self
        steps = zip(self.shape, self.strides, strict=True)
        lowest = sum(max(size - 1, 0) * stride for size, stride in steps if stride < 0)
        return self.view(self.shape, tuple(map(abs, self.strides)), lowest)

    def is_same_view(self, other: Tensor) -> bool:
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        same_start = self.buffer is other.buffer and self.offset == other.offset and self.dtype == other.dtype
        return same_start and self.shape == other.shape and all(size == 1 or a == b for size, a, b in steps)

    def overlaps(self, other: Tensor) -> bool:
        """Whether they share an element. Where that would take long to find out, they are taken to."""
        if self.buffer is not other.buffer or 0 in self.shape or 0 in other.shape:
            return False
        if self.is_same_view(other):
            return True
        addresses = np.empty(self.buffer.nbytes, np.uint8)  # never touched, so it costs no memory
        try:
            return bool(np.shares_memory(self._over(addresses, 0), other._over(addresses, 0), _MOST_OVERLAP_WORK))
        except np.exceptions.TooHardError:
            return True

    def _over(self, memory: HostArray, first: int) -> HostArray:
        """The same view of host `memory`, which stands for the buffer from element `first` on."""
        itemsize = self.dtype.itemsize
        strides = [stride * itemsize for stride in self.strides]
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, (self.offset - first) * itemsize, strides)


def _is_operand(value: object) -> bool:
    return isinstance(value, int | float | list | tuple) or hasattr(value, "dtype")
