"""What the public functions of the layers share: remembering a call, and delivering its result."""

from collections.abc import Callable, Mapping

import numpy as np

from vkattn.core.arguments import integer_array, result_device
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, deliver, resident, result_tensor, unexpanded
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import INT32, DType, device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.runtime.device import Device


def produce(
    write: Callable[[Tensor], None],
    like: ArrayLike,
    inputs: Mapping[str, Array | None],
    shape: Shape,
    dtype: DType,
    out: ArrayLike,
    device: DeviceLike | None,
) -> ArrayLike:
    """The result that `write` puts into a tensor, which is not empty and has adjacent columns.

    `like` is the first of `inputs` as it was passed, and `dtype` is the result's on the host.
    """
    device = result_device(device, inputs, out, shape, dtype, like=next(iter(inputs)))
    with device.operation():
        result = result_tensor(out, device, shape, device_dtype(dtype))
        if result.size:
            write(result)
        return deliver(result, like, dtype, out)


def bounded_integers(name: str, value: ArrayLike, low: int, high: int) -> Array:
    """Host integers must be from `low` to `high`. Those in a `Tensor` are not read back to be checked."""
    array = integer_array(name, value)
    if isinstance(array, np.ndarray) and array.size:
        stored = unexpanded(array, dense_rows=False)
        for extreme in (int(stored.min()), int(stored.max())):
            if not low <= extreme <= high:
                raise InvalidArgumentError(f"{name} holds {extreme}; each must be from {low:,} to {high:,}")
    return array


def integer_rows(array: Array, device: Device, name: str) -> Tensor:
    """`bounded_integers` on the device, each as a row of its own."""
    if isinstance(array, np.ndarray):
        array = np.broadcast_to(unexpanded(array, dense_rows=False).astype(INT32), array.shape)
    tensor = resident(array, device, name, dense_rows=False)
    return tensor.view((*tensor.shape, 1), (*tensor.strides, 1))
