"""NumPy's rules for views, on shapes and strides alone. Strides and offsets count elements."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkattn.errors import InvalidArgumentError, InvalidIndexError, UnsupportedError

Shape = tuple[int, ...]


def dense_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def span_of(shape: Shape, strides: Shape) -> int:
    """The number of elements from the lowest of a view to its highest."""
    return 0 if 0 in shape else 1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides, strict=True))


def integers(name: str, values: Any) -> Shape:
    """One integer, or a sequence of them."""
    try:
        return tuple(map(operator.index, values if np.iterable(values) else (values,)))
    except TypeError:
        raise InvalidArgumentError(f"{name} is {values!r}; pass integers") from None


def sizes(shape: Any) -> Shape:
    found = integers("shape", shape)
    if min(found, default=0) < 0:
        raise InvalidArgumentError(f"shape is {shape!r}; no size may be negative")
    return found


def axis_number(name: str, axis: Any, ndim: int) -> int:
    """An axis that may count from the end."""
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -ndim <= axis < ndim:
        raise InvalidIndexError(f"{name} is {axis!r}, but the array has {ndim} axes")
    return int(axis) % ndim


def indexed(shape: Shape, strides: Shape, key: Any) -> tuple[Shape, Shape, int]:
    """The shape, strides and offset that a basic index selects."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1 or spare < 0:
        problem = "more than one ellipsis" if len(ellipses) > 1 else f"too many entries for shape {shape}"
        raise InvalidIndexError(f"the index has {problem}")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * spare

    axes = iter(enumerate(zip(shape, strides, strict=True)))
    kept: list[tuple[int, int]] = []
    offset = 0
    for item in items:
        if item is None:
            kept.append((1, 0))
            continue
        axis, (size, stride) = next(axes)
        picked = _picked(item, axis, size)
        if isinstance(picked, range):
            kept.append((len(picked), stride * (picked.step if len(picked) > 1 else 1)))
            picked = picked.start if picked else 0
        offset += picked * stride
    return tuple(size for size, _ in kept), tuple(stride for _, stride in kept), offset


def _picked(item: Any, axis: int, size: int) -> int | range:
    if isinstance(item, bool) or not isinstance(item, int | np.integer | slice):
        raise _NotBasicError(
            f"the index holds {type(item).__name__}, but a Tensor takes only integers, slices, ... and None; "
            "pick rows with vkattn.embedding, and select with np.where"
        )
    try:
        return range(size)[item]
    except IndexError:
        raise InvalidIndexError(f"index {item} is outside axis {axis}, whose size is {size}") from None
    except (TypeError, ValueError) as error:
        raise InvalidIndexError(f"{item} is no slice of an array: {error}") from None


class _NotBasicError(UnsupportedError, IndexError):
    pass


def completed_shape(wanted: Sequence[int], old: Shape) -> Shape:
    """`wanted`, with its −1 worked out, once it is certain that it has as many elements as `old`."""
    size, known = math.prod(old), math.prod(each for each in wanted if each != -1)
    shape = tuple(size // known if each == -1 and known > 0 else each for each in wanted)
    if wanted.count(-1) > 1 or min(shape, default=0) < 0 or math.prod(shape) != size:
        raise InvalidArgumentError(f"an array of shape {old} cannot take the shape {tuple(wanted)}")
    return shape


def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    """Those of the same elements in C order under `new_shape`, or None if no view has them."""
    if 0 in shape:
        return dense_strides(new_shape)
    runs: list[tuple[int, int]] = []  # the size and stride of axes that act as one, innermost last
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            joins = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if joins else size, stride))
    result: list[int] = []
    left, stride = 1, 1
    for size in reversed(new_shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(result))
