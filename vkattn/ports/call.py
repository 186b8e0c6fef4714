"""The calling convention that the public functions of `vkattn.kernels` share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vkattn.compiler.module import Scalar
from vkattn.core import arrays
from vkattn.core.arguments import flag
from vkattn.core.arrays import Array, ArrayLike, DeviceLike
from vkattn.core.copy import dense
from vkattn.core.host_arrays import is_torch
from vkattn.core.launch import specialize as specialize_shader
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, DType, device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.runtime.dispatcher import Kernel


def sized_kernel(shader: str, sizes: Mapping[str, int], specialize: bool, **switches: Scalar) -> Kernel:
    """`shader` with its `switches` fixed, and its psc() `sizes` too if `specialize`. Push the sizes either way."""
    if isinstance(specialize, np.ndarray) or is_torch(specialize):  # whose truth may be ambiguous
        specialize = flag("specialize", specialize)
    return specialize_shader(shader, {**sizes, **switches} if specialize else switches)


def is_bindable(tensor: Tensor) -> bool:
    """Whether a shader that takes no strides and no offset can work on `tensor` where it is."""
    alignment = max(tensor.device.capabilities.limits.buffer_alignment, 16)
    return tensor.is_dense and tensor.offset * tensor.dtype.itemsize % alignment == 0


class PortCall:
    """The arrays of one call. Check them, and then ask for tensors inside `with call.device.operation():`.

    The first array decides the kind of the results. Arrays that are None are left out.
    """

    def __init__(self, device: DeviceLike | None, out: ArrayLike = None, /, **given: ArrayLike) -> None:
        first = next(iter(given))
        self._given = {name: value for name, value in given.items() if value is not None or name == first}
        self._like = given[first]
        self._arrays = {name: arrays.as_array(value, name) for name, value in self._given.items()}
        self._outputs: dict[str, Array] = {}
        self._pending: list[tuple[Tensor, ArrayLike]] = []
        self._sizes: dict[str, tuple[int, str]] = {}
        outs = out if isinstance(out, tuple | list) else (out,)
        self.device = arrays.common_device(device, self._arrays | {f"out[{i}]": each for i, each in enumerate(outs)})
        if out is None:
            arrays.refuse_host_result_in_capture(self.device, first, self._like)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def array(self, name: str) -> Array:
        """The argument as a `Tensor` or a NumPy array."""
        if name not in self._arrays:
            raise InvalidArgumentError(f"{name} is None; pass an array")
        return self._arrays[name]

    def shape(self, name: str, *axes: str | int) -> Shape:
        """The shape, which has one size per axis and no 0. Axes of one name must agree across the call's arrays."""
        shape = self.array(name).shape
        layout = f"[{', '.join(map(str, axes))}]"
        if len(shape) != len(axes) or 0 in shape:
            raise InvalidArgumentError(f"{name} has shape {shape}; pass a non-empty {layout}")
        for axis, size in zip(axes, shape, strict=True):
            wanted, owner = (axis, name) if isinstance(axis, int) else self._sizes.setdefault(axis, (size, name))
            if size != wanted:
                reason = "" if isinstance(axis, int) else f" with {axis} = {wanted}, as in {owner}"
                raise InvalidArgumentError(f"{name} has shape {shape}; pass {layout}{reason}")
        return shape

    def dtype(self, *names: str, allowed: Sequence[DType] = (FLOAT32, FLOAT16)) -> DType:
        """The one type that these arrays have on the device, where float64 is float32. Absent arrays are skipped."""
        first = names[0]
        for name in [first, *(name for name in names[1:] if name in self)]:
            given = self.array(name).dtype
            if device_dtype(given) not in allowed:
                reason = "" if name == first else f", as {first} is"
                raise InvalidArgumentError(f"{name} is {given}; pass {' or '.join(map(str, allowed))}{reason}")
            allowed = (device_dtype(given),)
        return allowed[0]

    def tensor(self, name: str) -> Tensor:
        """The argument as a dense tensor."""
        array = self.array(name)
        if not isinstance(array, Tensor):
            return arrays.upload(arrays.saturated(array) if name == "mask" else array, self.device, name)
        return array if is_bindable(array) else dense(array)

    def updated(self, name: str) -> Tensor:
        """The argument as a dense tensor that the kernel changes in place. `result` writes a copy back."""
        array, given = self.array(name), self._given[name]
        others = {other: value for other, value in self._arrays.items() if other != name}
        self._check_target(name, given, array.shape, array.dtype, others)
        tensor = array.copy() if isinstance(array, Tensor) and not arrays.is_whole(array) else self.tensor(name)
        self._pending.append((tensor, given))
        return tensor

    def output(self, shape: Shape, dtype: DType, out: ArrayLike = None) -> Tensor:
        """A dense tensor for the kernel to fill: `out` itself if that is a whole `Tensor`."""
        if out is None:
            return Tensor.empty(self.device, shape, dtype)
        given = arrays.as_array(out, "out").dtype
        wanted = given if device_dtype(given) == dtype else dtype
        target = self._check_target("out", out, shape, wanted, self._arrays | self._outputs)
        self._outputs[f"out[{len(self._outputs)}]"] = target
        tensor = arrays.result_tensor(target, self.device, shape, dtype, arrays.is_whole)
        self._pending.append((tensor, out))
        return tensor

    def result(self, tensor: Tensor) -> Any:
        """What to return for a tensor from `output` or `updated`. Call it after the last dispatch, on each of them."""
        out = next((given for pending, given in self._pending if pending is tensor), None)
        return arrays.deliver(tensor, self._like, self._host_dtype(tensor.dtype), out)

    def _host_dtype(self, dtype: DType) -> DType:
        """64-bit in gives 64-bit out."""
        first = next(iter(self._arrays.values())).dtype
        return first if device_dtype(first) == dtype and first.kind == dtype.kind else dtype

    def _check_target(
        self, name: str, given: ArrayLike, shape: Shape, dtype: DType, others: Mapping[str, Array]
    ) -> Array:
        arrays.refuse_host_result_in_capture(self.device, name, given)
        try:
            target = arrays.check_out(given, shape, dtype, others)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(name + str(error).removeprefix("out")) from None
        return target
