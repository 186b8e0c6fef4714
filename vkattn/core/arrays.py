"""Takes NumPy arrays, CPU PyTorch tensors and `Tensor`s in, and gives the same kind back."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from vkattn.core import prepared
from vkattn.core.copy import copy, dense
from vkattn.core.host_arrays import host_array, is_torch, to_torch, write
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import BFLOAT16, FLOAT32_MAX, FLOAT64, INT32, DType, HostArray, device_dtype
from vkattn.errors import InvalidArgumentError, NoDeviceError, UnknownDeviceError
from vkattn.runtime import selection
from vkattn.runtime.device import Device
from vkattn.runtime.process import default_device, list_capabilities, shared_device

Array = Tensor | HostArray
AnyArray = TypeVar("AnyArray", Tensor, HostArray)
# What users pass and get. PyTorch's type cannot be named without importing it.
ArrayLike = Any
# What `device=` takes.
DeviceLike = Device | selection.Selector


def as_array(value: ArrayLike, name: str) -> Array:
    """`value` as a `Tensor` or a NumPy array, with no copy."""
    if isinstance(value, Tensor):
        return value
    array = host_array(value, name)
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16 or array.dtype.itemsize > 8:
        what = array.dtype if isinstance(value, np.ndarray) else type(value).__name__
        raise InvalidArgumentError(f"{name} is {what}; pass a NumPy array, PyTorch tensor or Tensor of real numbers")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def common_device(device: DeviceLike | None, arrays: Mapping[str, object]) -> Device:
    """The one device of the `Tensor`s among `arrays`, which must be `device` if that is given."""
    if device is not None and not isinstance(device, Device):
        index = _index_of(device)
        own = (array.device for array in arrays.values() if isinstance(array, Tensor) and array.device.index == index)
        device = next(own, None) or shared_device(index)
    owner = "device"
    for name, array in arrays.items():
        if isinstance(array, Tensor):
            if device is None:
                device, owner = array.device, name
            elif array.device is not device:
                raise InvalidArgumentError(f"{name} is on another Device than {owner}; move it with vkattn.to_device")
    return device or default_device()


def _index_of(selector: selection.Selector) -> int:
    if not isinstance(selector, selection.Selector | np.integer) or isinstance(selector, bool):
        raise InvalidArgumentError(f"device is {selector!r}; pass a Device, a DeviceInfo, an index or a part of a name")
    return _known_index(selector)


@functools.lru_cache(maxsize=64)
def _known_index(selector: selection.Selector) -> int:
    try:
        return selection.choose(list_capabilities(), selector)
    except NoDeviceError as error:
        raise UnknownDeviceError(f"device is {selector!r}, but {error}") from None


@torch_guarded
def to_device(array: ArrayLike, device: DeviceLike | None = None, *, out: Tensor | None = None) -> Tensor:
    """Copy an array to a device. float64 becomes float32, finite values staying finite, and 64-bit integers int32.

    With `out`, the copy goes into that view after all earlier work: this is how a graph gets new inputs. From a
    `Tensor` on the same device it is a dispatch, and so is captured.
    """
    source = as_array(array, "array")
    if out is not None:
        if not isinstance(out, Tensor):
            raise InvalidArgumentError(f"out is {type(out).__name__}; pass a Tensor")
        check_out(out, source.shape, device_dtype(source.dtype), {})
    if isinstance(source, Tensor):
        if out is None and (device is None or common_device(device, {}) is source.device):
            return source
        if out is not None and out.device is source.device:
            with common_device(device, {"out": out}).operation():
                prepared.call(out.device, copy, source, out)
            return out
        source = source.numpy()
    device = common_device(device, {"out": out})
    if out is None or out.is_dense:
        return upload(saturated(source), device, "array", out)
    with device.unobserved():  # at once, as any upload
        copy(upload(saturated(source), device, "array"), out)
    return out


def upload(array: HostArray, device: Device, name: str, tensor: Tensor | None = None) -> Tensor:
    """A dense copy of `array` on the device, in the dense view `tensor` if that is given."""
    dtype = device_dtype(array.dtype)
    tensor = Tensor.empty(device, array.shape, dtype) if tensor is None else tensor
    if dtype == INT32 and array.dtype != INT32 and array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
        raise InvalidArgumentError(f"{name} holds integers that do not fit in 32 bits")
    device.upload(tensor.buffer, tensor.offset * dtype.itemsize, array, dtype)
    return tensor


def saturated(array: HostArray) -> HostArray:
    """`array`, with its finite float64 values brought within float32's range: in a mask, only −∞ hides a key."""
    if array.dtype != FLOAT64 or not array.size:
        return array
    stored = unexpanded(array, dense_rows=False)
    if stored.min() >= -FLOAT32_MAX and stored.max() <= FLOAT32_MAX:
        return array
    return np.broadcast_to(np.where(np.isinf(stored), stored, stored.clip(-FLOAT32_MAX, FLOAT32_MAX)), array.shape)


def is_broadcast(array: Array) -> bool:
    """Whether an axis of it shows the same elements more than once."""
    strides = array.strides
    return 0 in strides and any(size > 1 and stride == 0 for size, stride in zip(array.shape, strides, strict=True))


def unexpanded(array: AnyArray, *, dense_rows: bool) -> AnyArray:
    """`array` with one element along each axis that it was broadcast along: the last only if not `dense_rows`."""
    last = array.ndim - 1 if dense_rows else None
    keep = [slice(0, 1) if stride == 0 and axis != last else slice(None) for axis, stride in enumerate(array.strides)]
    return array[tuple(keep)] if keep else array


def has_dense_rows(tensor: Tensor) -> bool:
    """Whether a kernel that takes strides for all axes but the last can work on the view where it is."""
    return not tensor.is_reversed and (tensor.shape[-1:] <= (1,) or tensor.strides[-1] == 1)


def is_whole(tensor: Tensor) -> bool:
    """Whether the view is all of its buffer, in order, so that a kernel may also write the padding behind it."""
    return tensor.is_dense and tensor.offset == 0 and tensor.nbytes == tensor.buffer.requested


def resident(array: Array, device: Device, name: str, *, dense_rows: bool = True) -> Tensor:
    """`array` on the device, its broadcast axes unexpanded and none reversed. A view is copied only if it must be."""
    if isinstance(array, Tensor):
        if has_dense_rows(array) if dense_rows else not array.is_reversed:
            return array
        return unexpanded(array, dense_rows=dense_rows).copy().broadcast_to(array.shape)
    tensor = upload(unexpanded(array, dense_rows=dense_rows), device, name)
    return tensor if tensor.shape == array.shape else tensor.broadcast_to(array.shape)


def is_first_columns(part: Array, whole: Array) -> bool:
    """Whether `part` is the view `whole[..., :n]`."""
    if part.dtype != whole.dtype or part.shape[:-1] != whole.shape[:-1] or part.shape[-1] > whole.shape[-1]:
        return False
    if any(size > 1 and own != other for size, own, other in zip(part.shape, part.strides, whole.strides, strict=True)):
        return False
    if isinstance(part, Tensor):
        return isinstance(whole, Tensor) and part.buffer is whole.buffer and part.offset == whole.offset
    return isinstance(whole, np.ndarray) and part.ctypes.data == whole.ctypes.data


def resident_qkv(q: Array, k: Array, v: Array, device: Device) -> tuple[Tensor, Tensor, Tensor]:
    """Each made `resident`. A `v` that is a view of `k`'s first columns stays one."""
    q_on, k_on = resident(q, device, "q"), resident(k, device, "k")
    return q_on, k_on, k_on[..., : v.shape[-1]] if is_first_columns(v, k) else resident(v, device, "v")


def dense_on(array: Array, device: Device, name: str) -> Tensor:
    """`array` on the device, in C order from the start of a buffer."""
    return dense(array) if isinstance(array, Tensor) else upload(array, device, name)


def check_out(out: ArrayLike, shape: Shape, dtype: DType, inputs: Mapping[str, object]) -> Array:
    """Refuse an `out=` that cannot take the result, or that overlaps one of the `inputs`."""
    if not (isinstance(out, Tensor | np.ndarray) or is_torch(out)):
        raise InvalidArgumentError(f"out is {type(out).__name__}; pass a NumPy array, PyTorch tensor or Tensor")
    array = out if isinstance(out, Tensor) else host_array(out, "out")
    if array.shape != shape or (array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")) != dtype:
        raise InvalidArgumentError(f"out is {array.dtype} {array.shape}, but the result is {dtype} {shape}")
    if (isinstance(array, np.ndarray) and not array.flags.writeable) or (is_broadcast(array) and array.size):
        raise InvalidArgumentError("out is read-only or broadcast; pass a writable array")
    for name, other in inputs.items():
        if _overlap(array, other):
            raise InvalidArgumentError(f"out overlaps {name}; pass an array of its own")
    return array


def _overlap(out: Array, other: object) -> bool:
    if isinstance(out, Tensor):
        return isinstance(other, Tensor) and out.overlaps(other)
    return isinstance(other, np.ndarray) and bool(np.shares_memory(out, other))


def refuse_host_result_in_capture(device: Device, name: str, target: object) -> None:
    """A graph only records, so the array that decides the kind of result must be a `Tensor`."""
    if device.capturing is not None and not isinstance(target, Tensor):
        raise InvalidArgumentError(f"{name} is a host array, but capture() records calls on Tensors; use to_device")


def result_tensor(
    out: ArrayLike, device: Device, shape: Shape, dtype: DType, suits: Callable[[Tensor], bool] = has_dense_rows
) -> Tensor:
    """Where a kernel is to write: `out` if it `suits`, or else a new tensor, which `deliver` copies to it."""
    return out.discarded() if isinstance(out, Tensor) and suits(out) else Tensor.empty(device, shape, dtype)


def deliver(result: Tensor, like: ArrayLike, dtype: DType | None = None, out: ArrayLike = None) -> ArrayLike:
    """`result` as the kind of array that `like` is, in `dtype` if on the host; or else `out`, with its values."""
    if out is not None:
        if not isinstance(out, Tensor):
            write(out, result.numpy())
        elif result is not out:
            copy(result, out)
        return out
    if isinstance(like, Tensor):
        return result
    array = result.numpy()
    if dtype is not None:
        array = array.astype(dtype, copy=False)
    return to_torch(array) if is_torch(like) else array
