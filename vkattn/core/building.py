"""Makes and fills `Tensor`s: `empty`, `zeros`, `concatenate`, and assignment through a view."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vkattn.core import prepared, views
from vkattn.core.arguments import check_broadcast, result_device
from vkattn.core.arrays import (
    ArrayLike,
    DeviceLike,
    as_array,
    check_out,
    common_device,
    deliver,
    resident,
    result_tensor,
    saturated,
    unexpanded,
)
from vkattn.core.copy import copy, fill
from vkattn.core.expressions.values import Value, common_dtype, is_number, value_dtype
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, FLOAT64, DType, HostArray, as_dtype, device_dtype
from vkattn.errors import InvalidArgumentError


def empty(shape: int | Iterable[int], dtype: Any = "float32", device: DeviceLike | None = None) -> Tensor:
    """A new `Tensor` that may hold anything."""
    return Tensor.empty(common_device(device, {}), views.sizes(shape), as_dtype("dtype", dtype))


def zeros(shape: int | Iterable[int], dtype: Any = "float32", device: DeviceLike | None = None) -> Tensor:
    """A new `Tensor` of zeros. Inside `capture()`, each replay zeroes it."""
    tensor = empty(shape, dtype, device)
    assign(tensor, 0)
    return tensor


@torch_guarded
def assign(target: Tensor, value: ArrayLike) -> None:
    """`target[...] = value`: it broadcasts and converts, and may overlap the target."""
    device = target.device
    check_out(target, target.shape, target.dtype, {})
    if is_number(value):
        with device.operation():
            fill(target, _converted_on_host(np.asarray(value), target.dtype))
        return
    source = as_array(value, "the value")
    common_device(device, {"the value": source})
    spare = max(source.ndim - target.ndim, 0)
    if spare and set(source.shape[:spare]) == {1}:
        source = source.reshape(source.shape[spare:])
    check_broadcast("the value", source.shape, target.shape, "the target's")
    with device.operation():
        if isinstance(source, np.ndarray):
            source = _converted_on_host(unexpanded(source, dense_rows=False), target.dtype)
            source = resident(source, device, "the value", dense_rows=False)
        prepared.call(device, copy, source.broadcast_to(target.shape), target)


def _converted_on_host(array: HostArray, dtype: DType) -> HostArray:
    """Once only, so that float64 is not rounded twice on its way to 16 bits."""
    if dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        if not limits.min - 1 < float(array.min()) <= float(array.max()) < limits.max + 1:
            raise InvalidArgumentError(f"the value does not fit in {dtype}")
    with np.errstate(over="ignore"):
        return (saturated(array) if dtype == FLOAT32 else array).astype(dtype, copy=False)


@torch_guarded
def concatenate(
    arrays: Iterable[ArrayLike], axis: int | None = 0, out: ArrayLike = None, *, device: DeviceLike | None = None
) -> Any:
    """Join arrays along an axis, or flattened if that is None, in the dtype that their sum would have.

    The result is a `Tensor` if any array is one, and else of the kind of the first.
    """
    given = list(arrays) if np.iterable(arrays) else []
    if not given:
        raise InvalidArgumentError(f"arrays is {arrays!r}; pass a list of one array or more")
    parts = {f"arrays[{index}]": as_array(array, f"arrays[{index}]") for index, array in enumerate(given)}
    if axis is None:
        parts, axis = {name: part.reshape(-1) for name, part in parts.items()}, 0
    first = parts["arrays[0]"].shape
    axis = views.axis_number("axis", axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for name, part in parts.items():
        if part.ndim != len(first) or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after):
            raise InvalidArgumentError(
                f"{name} has shape {part.shape} and arrays[0] {first}; only axis {axis} may differ"
            )
    shape = (*before, sum(part.shape[axis] for part in parts.values()), *after)
    dtypes = {device_dtype(part.dtype) for part in parts.values()}
    dtype = (
        dtypes.pop()
        if len(dtypes) == 1
        else common_dtype(*(Value(0, value_dtype("an array", each)) for each in dtypes))
    )
    host_dtype = FLOAT64 if any(part.dtype == FLOAT64 for part in parts.values()) else dtype
    leading = next((index for index, array in enumerate(given) if isinstance(array, Tensor)), 0)
    device = result_device(device, parts, out, shape, host_dtype, like=f"arrays[{leading}]")

    with device.operation():
        result = result_tensor(out, device, shape, dtype)
        start = 0
        for name, part in parts.items():
            source = part if isinstance(part, Tensor) else resident(saturated(part), device, name, dense_rows=False)
            prepared.call(device, copy, source, result.narrow(axis, start, part.shape[axis]))
            start += part.shape[axis]
        return deliver(result, given[leading], host_dtype, out)
