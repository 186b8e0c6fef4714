"""Strided copies, conversions and fills on the device."""

import functools

import numpy as np

from vkattn.core import prepared
from vkattn.core.expressions.program import IDENTITY, Input, Node, Op, Program, Step, assemble, in_order
from vkattn.core.expressions.values import VALUE_DTYPES, Value, convert
from vkattn.core.strided import run_program
from vkattn.core.tensor import Tensor
from vkattn.dtypes import BOOL, DEVICE_FLOATS, FLOAT32, INT32, UINT32, DType, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError


def copy(source: Tensor, target: Tensor) -> None:
    """Copy between views of one shape, which may overlap, and convert as `astype` does."""
    if source.shape != target.shape:
        raise InvalidArgumentError(f"cannot copy shape {source.shape} to {target.shape}")
    if source.dtype != target.dtype:
        run_program("copy", _conversion(source.dtype, target.dtype), target, [source])
    elif not source.is_same_view(target):
        run_program("copy", IDENTITY, target, [source], raw=True)


def fill(target: Tensor, value: float | HostArray) -> None:
    bits = np.array(value).astype(target.dtype).view(f"u{target.dtype.itemsize}")
    run_program("copy", IDENTITY, target, [], [int(bits)], raw=True)


def converted(tensor: Tensor, dtype: DType) -> Tensor:
    """A dense copy in `dtype`."""
    with tensor.device.operation():
        return prepared.call(tensor.device, _converted, tensor, dtype)


def _converted(tensor: Tensor, dtype: DType) -> Tensor:
    result = Tensor.empty(tensor.device, tensor.shape, dtype)
    copy(tensor, result)
    return result


def dense(tensor: Tensor, dtype: DType | None = None) -> Tensor:
    """`tensor` with C-order strides from the start of a buffer, in `dtype`: itself if it is that already."""
    dtype = tensor.dtype if dtype is None else dtype
    return tensor if tensor.is_dense and tensor.offset == 0 and tensor.dtype == dtype else _converted(tensor, dtype)


@functools.cache
def _conversion(source: DType, target: DType) -> Program:
    """Integers of 8 and 16 bits pass through int32. The kernel itself widens and rounds floats."""
    if UINT32 in (source, target) and (source in DEVICE_FLOATS or target in DEVICE_FLOATS):
        raise UnsupportedError(f"a device does not convert {source} to {target}; go through int32")
    element = Input(source)
    word: Node = element
    if source.kind == "i" and source != INT32:
        spare_bits = 32 - 8 * source.itemsize
        word = Step(Op.SHIFT_RIGHT, (Step(Op.SHIFT_LEFT, (word, spare_bits)), spare_bits))
    value = Value(word, source if source in VALUE_DTYPES else INT32)
    result = convert(value, FLOAT32 if target in DEVICE_FLOATS else BOOL if target == BOOL else INT32)
    return assemble(in_order(result.node), {element: 0})
