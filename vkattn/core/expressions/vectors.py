"""Short vectors inside a traced function, such as a row of a table. Work on one is unrolled, element by element."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from vkattn.core.expressions.functions import UFUNCS
from vkattn.core.expressions.values import Value, as_value
from vkattn.dtypes import BOOL, INT32
from vkattn.errors import InvalidArgumentError, InvalidIndexError, UnsupportedError


class Vector(Value):
    """It is a `Value` so that NumPy and PyTorch, which ask a subclass first, leave every operation to it."""

    def __init__(self, elements: Sequence[Value]) -> None:
        self._elements = elements

    @property
    def elements(self) -> Sequence[Value]:
        return self._elements

    def __iter__(self) -> Iterator[Value]:
        return iter(self.elements)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int) or not -len(self.elements) <= key < len(self.elements):
            raise InvalidIndexError("the function indexes a computed vector, which takes only a constant within it")
        return self.elements[key]

    def astype(self, dtype: Any) -> Value:
        return Vector([element.astype(dtype) for element in self.elements])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return _call(ufunc.__name__, getattr(ufunc, method), inputs, options)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return _call(function.__name__, function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Collection[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function.__name__ == "__getitem__":
            _refuse_to_be_one_value()

        def on_elements(*values: Any, **named: Any) -> Any:
            return Value.__torch_function__(function, types, values, named)

        return _call(function.__name__, on_elements, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("node", "dtype", "weak"):
            _refuse_to_be_one_value()
        if name not in (*_REDUCTIONS, "dot", "matmul"):
            super().__getattr__(name)  # which refuses a method that no element has

        def on_elements(element: Value, *values: Any, **named: Any) -> Any:
            return getattr(element, name)(*values, **named)

        return lambda *args, **kwargs: _call(name, on_elements, (self, *args), kwargs)


def _refuse_to_be_one_value() -> NoReturn:
    raise InvalidArgumentError(
        "the function uses a row of an array as one value; index every axis, or reduce it with sum, dot, any or all"
    )


def _call(name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A reduction, or else `function` on each element. A scalar, or a vector of one, is broadcast."""
    if name in ("dot", "matmul") and len(args) == 2 and not kwargs:
        return _call("multiply", operator.mul, args, {}).sum()
    if name in _REDUCTIONS:
        axes = [*args[1:], *kwargs.values()]
        if not set(kwargs) <= {"dim", "axis"} or axes not in ([], [0], [-1]):
            raise UnsupportedError(f"{name} of a row takes no argument but its one axis")
        return _REDUCTIONS[name](args[0].elements)
    if name == "unsqueeze":
        raise UnsupportedError("the function gives a row a second axis; it can work only on values and rows")
    columns = [_elements_of(operand) for operand in (*args, *kwargs.values())]
    lengths = sorted({1, *map(len, columns)})
    if len(lengths) > 2:
        raise InvalidArgumentError(f"the function combines rows of {lengths[1]} and {lengths[2]} elements")
    results = []
    for index in range(lengths[-1]):
        operands = [column[index % len(column)] for column in columns]
        results.append(function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True))))
    return Vector(results)


def _elements_of(operand: Any) -> Sequence[Any]:
    if isinstance(operand, Vector):
        return operand.elements
    if getattr(operand, "ndim", 0) == 1:
        from vkattn.core.expressions.lookups import look_up

        elements: Sequence[Value] = look_up(operand, ...).elements
        return elements
    return [operand]


def _sum(elements: Sequence[Value]) -> Any:
    return functools.reduce(UFUNCS["add"], (each.astype(INT32) if each.dtype == BOOL else each for each in elements))


_REDUCTIONS: dict[str, Callable[[Sequence[Value]], Any]] = {
    "sum": _sum,
    "any": lambda elements: functools.reduce(UFUNCS["logical_or"], elements, as_value(False)),
    "all": lambda elements: functools.reduce(UFUNCS["logical_and"], elements, as_value(True)),
    "amax": functools.partial(functools.reduce, UFUNCS["maximum"]),
    "amin": functools.partial(functools.reduce, UFUNCS["minimum"]),
}
