"""One comparison of a kernel with known values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkattn.dtypes import DType, HostArray
from vkattn.runtime.device import Device

# Each output: what the device gave, and what it should be.
Pairs = Sequence[tuple[Any, Any]]


class Case(NamedTuple):
    kernel: str  # its row in the table
    variant: str
    limit: float  # of the relative L2 error
    run: Callable[[Device], Pairs]


def normal(dtype: DType, *shapes: tuple[int, ...]) -> list[HostArray]:
    """The same arrays on every machine, so that reports compare."""
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def padded(array: HostArray, *last: int) -> HostArray:
    """`array` with zeros after it, so that its last axes have these sizes."""
    shape = (*array.shape[: array.ndim - len(last)], *last)
    result = np.zeros(shape, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result


def product(subscripts: str, left: HostArray, right: HostArray) -> HostArray:
    result: HostArray = np.einsum(subscripts, left.astype(np.float64), right.astype(np.float64))
    return result
