"""Indexing an array with traced integers. The array becomes a table, which the program reads through a header."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vkattn.core.expressions.program import MOST_STEPS, HeaderWord, Node, Op, Step
from vkattn.core.expressions.values import Value, as_value, convert, is_number, word_dtype
from vkattn.core.expressions.vectors import Vector
from vkattn.dtypes import INT32
from vkattn.errors import InvalidIndexError, UnsupportedError


class Row(Vector):
    """A table that has some of its indices. Those of the other axes are None. With one such axis, it is a vector."""

    def __init__(self, table: Any, indices: tuple[Node | None, ...]) -> None:
        self.table = table
        self.indices = indices

    @property
    def elements(self) -> Sequence[Value]:
        shape = [size for size, index in zip(self.table_shape, self.indices, strict=True) if index is None]
        if len(shape) > 1 or not 0 < shape[0] <= MOST_STEPS:
            raise UnsupportedError(
                f"the function works on a part of an array that has the shape {tuple(shape)}; index it down to one "
                "element, or to a short row"
            )
        return [self[index] for index in range(shape[0])]

    def __getitem__(self, key: Any) -> Any:
        items = list(key) if isinstance(key, tuple) else [key]
        axes = [axis for axis, index in enumerate(self.indices) if index is None]
        place = next((place for place, item in enumerate(items) if item is Ellipsis), None)
        if place is not None:
            items[place : place + 1] = [slice(None)] * (len(axes) - len(items) + 1)
        if len(items) > len(axes):
            raise InvalidIndexError(f"the function has too many indices for an array of shape {self.table_shape}")
        indices = list(self.indices)
        for axis, item in zip(axes, items, strict=False):
            indices[axis] = self._index(item, axis)
        given = [index for index in indices if index is not None]
        if len(given) < len(indices):
            return Row(self.table, tuple(indices))
        return Value(load(self.table, given), word_dtype("an array that the function indexes", self.table.dtype))

    @property
    def table_shape(self) -> tuple[int, ...]:
        return tuple(self.table.shape)

    def _index(self, item: Any, axis: int) -> Node | None:
        if isinstance(item, slice) and item.start is item.stop is item.step is None:
            return None
        if not (is_number(item) or hasattr(item, "dtype")):
            raise UnsupportedError(
                f"the function indexes an array with a traced value and {type(item).__name__}; beside traced "
                "integers use only integers, : and ..., and take any other view first"
            )
        index, size = as_value(item), self.table_shape[axis]
        if index.is_float or index.dtype.kind == "b":
            raise InvalidIndexError(f"the function indexes an array with {index.dtype}; convert it to an integer")
        if size == 0 or (is_number(item) and not -size <= item < size):
            raise InvalidIndexError(f"the function indexes outside axis {axis} of an array of shape {self.table_shape}")
        return convert(index, INT32).node


def look_up(table: Any, key: Any) -> Any:
    """`table[key]`: a `Value`, or a `Row` if axes are left."""
    return Row(table, (None,) * table.ndim)[key]


def is_traced_key(key: object) -> bool:
    return isinstance(key, Value) or (type(key) is tuple and any(isinstance(item, Value) for item in key))


def load(table: Any, indices: list[Node]) -> Step:
    offset: Node = 0
    for axis, index in enumerate(indices):
        offset = Step(Op.INDEX, (offset, index, HeaderWord(table, axis)))
    return Step(Op.LOAD, (offset, HeaderWord(table, None)))
