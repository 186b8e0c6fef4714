"""Strided copies, conversions and fills on the device."""

import math

import numpy as np

from vkattn.core.launch import launch, specialize
from vkattn.core.splitting import Part, split
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS, DType
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div

_THREADS = 128


def copy(source: Tensor, target: Tensor) -> None:
    """Copy between views of one shape, with at most four axes. Floats convert, and bool becomes 0 or 1."""
    if source.shape != target.shape:
        raise InvalidArgumentError(f"cannot copy shape {source.shape} to {target.shape}")
    _run(source, target, 0)


def fill(target: Tensor, value: float) -> None:
    bits = np.array(value).astype(target.dtype).view(f"u{target.dtype.itemsize}")
    _run(None, target, int(bits))


def dense(tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """`tensor` with C-order strides from the start of a buffer, in `dtype`: itself if it is that already."""
    dtype = tensor.dtype if dtype is None else dtype
    if tensor.is_dense and tensor.offset == 0 and tensor.dtype == dtype:
        return tensor
    result = Tensor.empty(tensor.device, tensor.shape, dtype)
    copy(tensor, result)
    return result


def _run(source: Tensor | None, target: Tensor, fill_bits: int) -> None:
    if target.size == 0:
        return
    columns, rows, _ = target.device.capabilities.limits.workgroup_count
    most = columns * rows * _THREADS

    def axis_over_limit(part: Part) -> int | None:
        if math.prod(part.shape) <= most:
            return None
        return next(axis for axis, size in enumerate(part.shape) if size > 1)

    axes = range(target.ndim)
    for part in split(target.shape, [(source, axes), (target, axes)], axis_over_limit):
        _launch(source and part.of(source), part.of(target), fill_bits)


def _launch(source: Tensor | None, target: Tensor, fill_bits: int) -> None:
    limits = target.device.capabilities.limits
    padding = 4 - target.ndim
    shape = (1,) * padding + target.shape
    target_strides = (0,) * padding + target.strides
    source_strides = (0,) * 4 if source is None else (0,) * padding + source.strides
    pairs = (
        target.dtype.itemsize == 2
        and target_strides[3] == 1
        and not any(value % 2 for value in (target.offset, shape[3], *target_strides[:3]))
    )
    unchanged = source is None or source.dtype == target.dtype
    target_format = FORMATS[FLOAT32] if target.dtype.itemsize == 4 else FORMATS.get(target.dtype, FORMATS[FLOAT16])
    kernel = specialize(
        "copy",
        {
            "local_size_x": _THREADS,
            "SOURCE_FORMAT": target_format if source is None or unchanged else FORMATS[source.dtype],
            "TARGET_FORMAT": target_format,
            "PAIRS": pairs,
            "FILL": source is None,
        },
    )
    groups = ceil_div(target.size, _THREADS * (2 if pairs else 1))
    rows = ceil_div(groups, limits.workgroup_count[0])
    push = {"count": target.size, "fill_bits": fill_bits}
    for axis in range(4):
        push |= {
            f"size{axis}": shape[axis],
            f"source{axis}": source_strides[axis],
            f"target{axis}": target_strides[axis],
        }
    bindings = {"source": source, "target": target}
    launch(target.device, kernel, (ceil_div(groups, rows), rows, 1), bindings, push, loops=0, work=16 * target.size)
