"""The stand-ins that a function is traced with, and their types.

Types combine as in NumPy 2, but 64 bits become 32. Every float is fp32 within a program: a `Value`'s dtype says only
what it would be stored as.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from vkattn.core.expressions.program import Input, Node, Op, Step
from vkattn.dtypes import BFLOAT16, BOOL, DEVICE_FLOATS, FLOAT16, FLOAT32, FLOAT32_MAX, INT32, DType, as_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError

VALUE_DTYPES = (*DEVICE_FLOATS, INT32, BOOL)
_LARGE_INTEGER: DType = np.dtype(np.int64)  # a number past int32. Its word is a float, and it can become nothing else
_ROUNDINGS = {FLOAT16: Op.ROUND_TO_FP16, BFLOAT16: Op.ROUND_TO_BF16}


class Value(NDArrayOperatorsMixin):
    """One element of an array, inside a traced function. It takes operators, and NumPy's and PyTorch's functions."""

    device = "cpu"  # for a function that makes a PyTorch tensor beside its argument

    def __init__(self, node: Node, dtype: DType, *, weak: bool = False) -> None:
        self.node = node
        self.dtype = dtype
        self.weak = weak  # a Python number, which takes the dtype of what it meets

    @property
    def is_float(self) -> bool:
        return self.dtype in DEVICE_FLOATS

    def astype(self, dtype: Any) -> Value:
        """Rounds to a 16-bit float, and truncates and saturates to an integer."""
        dtype = value_dtype("dtype", dtype)
        node = convert(self, dtype).node
        return Value(Step(_ROUNDINGS[dtype], (node,)) if dtype in _ROUNDINGS else node, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        from vkattn.core.expressions import functions

        return functions.call_ufunc(ufunc, method, inputs, options)

    def _not_in_place(self, other: object) -> Any:
        """Python then makes `x += y` a new value, as for a number, and so leaves the caller's array alone."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = _not_in_place
    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _not_in_place

    def __array_function__(
        self, function: Any, types: Collection[type], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        from vkattn.core.expressions import functions

        return functions.call_function(function, args, kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Collection[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        from vkattn.core.expressions import torch_functions

        return torch_functions.call_torch(function, args, kwargs or {})

    def __bool__(self) -> NoReturn:
        raise InvalidArgumentError(
            "the function branches on a value, with if, and, or, not, min, max or a chained comparison; "
            "use np.where, &, |, ~, np.minimum and np.maximum"
        )

    def _refuse_to_be_a_number(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(
            "the function asks for a value as a number or an array, as float(), int(), indexing and the math module "
            "do; use operators, element-wise functions and astype. To index a list or a NumPy array in score_mod or "
            "mask_mod, first make it a Tensor with vkattn.to_device, or a PyTorch tensor"
        )

    __float__ = __int__ = __index__ = __array__ = __len__ = __round__ = _refuse_to_be_a_number

    def __getitem__(self, key: Any) -> Any:
        """Only `x[None]` and `x[..., None]`: a value broadcasts against a row as it is."""
        if not all(item is None or item is Ellipsis for item in (key if isinstance(key, tuple) else (key,))):
            self._refuse_to_be_a_number()
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        from vkattn.core.expressions import torch_functions

        if name.removesuffix("_") not in torch_functions.TORCH:
            raise _UnknownAttributeError(
                f"the function uses .{name}, but a traced value has only .astype, .dtype and pointwise methods"
            )
        return functools.partial(torch_functions.call_method, name, self)


class Number(Value):
    """A number that is an argument. It is pushed, so a new one compiles nothing.

    An operator among such numbers is Python's own, and gives another: in int32, n * n would wrap and 2**-n be 0.
    """

    def __init__(self, number: Any) -> None:
        _, dtype, weak = number_word(number)
        super().__init__(Input(number), dtype, weak=weak)
        self.number = number


def _among_numbers(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    on_values = getattr(Value, f"__r{name}__" if reflected else f"__{name}__")

    def method(*operands: Any) -> Any:
        numbers = [each.number if isinstance(each, Number) else each for each in operands]
        if not all(map(is_number, numbers)):
            return on_values(*operands)
        if reflected:
            numbers.reverse()
        try:
            return Number(getattr(operator, f"__{name}__")(*numbers))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the function takes {name} of the numbers {numbers}: {error}") from None

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(Number, f"__{_name}__", _among_numbers(_name))
    setattr(Number, f"__r{_name}__", _among_numbers(_name, reflected=True))
for _name in ("neg", "abs", "lt", "le", "eq", "ne", "gt", "ge"):
    setattr(Number, f"__{_name}__", _among_numbers(_name))


class _UnknownAttributeError(UnsupportedError, AttributeError):
    pass


def value_dtype(name: str, dtype: Any) -> DType:
    found = as_dtype(name, dtype)
    if found not in VALUE_DTYPES:
        raise UnsupportedError(f"{name} is {found}, but functions have only floats, int32 and bool; use astype first")
    return found


def word_dtype(name: str, dtype: Any) -> DType:
    """That of an element of a table, where every integer is widened to a word."""
    found = as_dtype(name, dtype)
    return found if found in VALUE_DTYPES else INT32


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, np.generic) and (value.dtype.kind in "biuf" or value.dtype == BFLOAT16)
    )


def number_word(number: Any) -> tuple[int, DType, bool]:
    """A number's bits in a program, its dtype, and whether it is weak."""
    weak = not isinstance(number, np.generic)
    if isinstance(number, bool | np.bool_):
        return int(number), BOOL, weak
    if isinstance(number, int | np.integer):
        if -(2**31) <= number < 2**31:
            return int(number) & 0xFFFFFFFF, INT32, weak
        if abs(int(number)) > FLOAT32_MAX:
            raise InvalidArgumentError("an integer is too large even for a float")
        return number_word(float(number))[0], _LARGE_INTEGER, weak
    is_huge = FLOAT32_MAX < abs(float(number)) < math.inf  # it stays finite: in a mask, only −∞ hides a key
    bits = int(np.float32(math.copysign(FLOAT32_MAX, number) if is_huge else number).view(np.uint32))
    return bits, number.dtype if not weak and number.dtype in DEVICE_FLOATS else FLOAT32, weak


def as_value(operand: Any) -> Value:
    """A number becomes a literal. Anything else is an input, for the launcher to find and check."""
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, np.ndarray) and type(operand) is np.ndarray and operand.ndim == 0:
        operand = operand[()]
    if is_number(operand):
        bits, dtype, weak = number_word(operand)
        return Value(bits, dtype, weak=weak)
    if not hasattr(operand, "dtype"):
        raise InvalidArgumentError(f"the function uses {type(operand).__name__} as a value; use numbers and arrays")
    return Value(Input(operand), word_dtype("an array that the function uses", operand.dtype))


def common_dtype(*values: Value) -> DType:
    strong, weak = (
        {INT32 if each.dtype == _LARGE_INTEGER else each.dtype for each in values if each.weak == wanted} - {BOOL}
        for wanted in (False, True)
    )
    dtypes = strong if strong and (strong != {INT32} or weak <= {INT32}) else strong | weak
    return BOOL if not dtypes else next(iter(dtypes)) if len(dtypes) == 1 else FLOAT32


def convert(value: Value, dtype: DType) -> Value:
    """`value` as a word of `dtype`'s kind, with no rounding to 16 bits."""
    node = value.node
    if value.dtype == _LARGE_INTEGER:
        if dtype not in DEVICE_FLOATS:
            raise InvalidArgumentError("an integer does not fit in 32 bits; write it as a float")
    elif dtype == BOOL and value.dtype != BOOL:
        node = Step(Op.XOR, (Step(Op.EQUAL if value.is_float else Op.INT_EQUAL, (node, 0)), 1))
    elif dtype in DEVICE_FLOATS and not value.is_float:
        node = (
            number_word(float(np.uint32(node).view(INT32)))[0] if isinstance(node, int) else Step(Op.TO_FLOAT, (node,))
        )
    elif dtype not in DEVICE_FLOATS and value.is_float:
        node = Step(Op.TO_INT, (node,))
    return Value(node, dtype, weak=value.weak)
