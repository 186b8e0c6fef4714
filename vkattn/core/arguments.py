"""The argument checks of every operation and port. Each takes the argument's name first, and returns it checked."""

import math
import operator
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from vkattn.core.arrays import (
    Array,
    ArrayLike,
    DeviceLike,
    as_array,
    check_out,
    common_device,
    refuse_host_result_in_capture,
)
from vkattn.core.host_arrays import causal_mask
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import BOOL, FLOAT32_MAX, HOST_FLOATS, INT32, DType, device_dtype
from vkattn.errors import InvalidArgumentError, OutOfMemoryError
from vkattn.runtime.device import Device

T = TypeVar("T")

MOST_TOKENS = 2**28  # positions and their differences then fit 32-bit integers


def one_of(name: str, value: object, choices: Collection[T]) -> T:
    """The choice that `value` equals."""
    try:
        if type(value) is str or (getattr(value, "ndim", 0) == 0 and not isinstance(value, Tensor)):
            for choice in choices:
                if choice == value:
                    return choice
    except (TypeError, RuntimeError):  # an array that cannot be compared
        pass
    raise InvalidArgumentError(f"{name} is {value!r}; pass one of {', '.join(map(repr, choices))}")


def flag(name: str, value: object) -> bool:
    return one_of(name, value, (False, True))


def as_integer(value: Any) -> int | None:
    """None for anything but an integer, which a bool is not."""
    try:
        return None if isinstance(value, bool | np.bool_) or _is_masked(value) else operator.index(value)
    except (TypeError, RuntimeError):
        return None


def _is_masked(value: object) -> bool:
    return isinstance(value, np.ndarray) and np.ma.is_masked(value)


def integer(name: str, value: object, low: int = 1, high: int | None = 2**31 - 1) -> int:
    whole = as_integer(value)
    if whole is None or whole < low or (high is not None and whole > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise InvalidArgumentError(f"{name} is {value!r}; pass an integer {bounds}")
    return whole


def number(name: str, value: Any) -> float:
    try:
        real = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        real = math.nan
    if not abs(real) <= FLOAT32_MAX:
        raise InvalidArgumentError(f"{name} is {value!r}; pass a number that is finite in fp32")
    return real


def softmax_scale(scale: object, head_dim: int) -> float:
    return head_dim**-0.5 if scale is None else number("scale", scale)


def as_mask(value: ArrayLike, name: str) -> Array:
    """As `as_array`, but PyTorch's `CausalBias` becomes the bool matrix that it stands for."""
    causal = causal_mask(value)
    return as_array(value, name) if causal is None else causal.dense()


def float_array(name: str, value: ArrayLike, *, is_mask: bool = False) -> Array:
    array = as_mask(value, name) if is_mask else as_array(value, name)
    if array.dtype not in HOST_FLOATS and not (is_mask and array.dtype == BOOL):
        either = "bool (True attends), or " if is_mask else ""
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass {either}float32, float16, bfloat16 or float64")
    return array


def head_major(value: ArrayLike, name: str, layout: str) -> Array:
    """One of q, k and v as a float array in "bhsd" order."""
    one_of("layout", layout, ("bhsd", "bshd"))
    array = float_array(name, value)
    if array.ndim != 4:
        axes = "batch, heads, tokens" if layout == "bhsd" else "batch, tokens, heads"
        raise InvalidArgumentError(f"{name} has shape {array.shape}; it needs four axes: [{axes}, head size]")
    if layout == "bhsd":
        return array
    return array.permute(0, 2, 1, 3) if isinstance(array, Tensor) else array.swapaxes(1, 2)


def integer_array(name: str, value: ArrayLike) -> Array:
    """An empty list, which NumPy takes for floats, passes too."""
    array = as_array(value, name)
    if array.size and (array.dtype != INT32 if isinstance(array, Tensor) else array.dtype.kind not in "iu"):
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass integers (int32 on the device)")
    return array


def item_integers(name: str, value: ArrayLike, batch: int, low: int, high: int) -> Array:
    """One integer per item, or one for all. Those on the device cannot be seen from here: the shaders clamp them."""
    array = integer_array(name, value)
    if array.shape not in ((batch,), ()):
        raise InvalidArgumentError(f"{name} has shape {array.shape}; pass one integer for each of the {batch} items")
    if isinstance(array, Tensor):
        return array if array.ndim else array.broadcast_to((batch,))
    if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        wrong = array.min() if int(array.min()) < low else array.max()
        raise InvalidArgumentError(f"{name} holds {wrong}; each must be from {low:,} to {high:,}")
    return np.broadcast_to(array, (batch,))


def check_broadcast(name: str, shape: Shape, target: Shape, what: str) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(f"{name} has shape {shape}, which does not broadcast to {what} {target}")


def check_size(name: str, array: Array, device: Device) -> None:
    """A broadcast array takes no memory, but one that could not be stored would never be worked through either."""
    if isinstance(array, np.ndarray):
        nbytes, memory = array.size * device_dtype(array.dtype).itemsize, device.capabilities.limits.memory_bytes
        if nbytes > memory:
            raise OutOfMemoryError(f"{name} stands for {nbytes:,} bytes, and {device.name} has {memory:,}; use less")


def result_device(
    device: DeviceLike | None, inputs: Mapping[str, object], out: ArrayLike, shape: Shape, dtype: DType, *, like: str
) -> Device:
    """The device of a call, once it is certain that its result can be delivered.

    The result has `shape` and, on the host, `dtype`. It goes into `out`, or else is of the kind of `inputs[like]`.
    """
    if out is None:
        name, target = like, inputs[like]
    else:
        name, target = "out", out
        check_out(out, shape, device_dtype(dtype) if isinstance(out, Tensor) else dtype, inputs)
    device = common_device(device, {**inputs, "out": out})
    refuse_host_result_in_capture(device, name, target)
    return device
