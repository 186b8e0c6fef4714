"""NumPy's element-wise functions on traced values, in terms of a program's operations."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkattn.core.expressions.program import Op, Step
from vkattn.core.expressions.values import Number, Value, as_value, common_dtype, convert
from vkattn.dtypes import BOOL, DEVICE_FLOATS, FLOAT32, INT32, DType
from vkattn.errors import InvalidArgumentError, UnsupportedError

Function = Callable[..., Any]
_SIGN, _INFINITY = 0x80000000, 0x7F800000


def call_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    options = dict(options)
    out = options.pop("out", None)
    name = ufunc_name(ufunc, method, options)
    if out is not None and (isinstance(out[0], Value) or out[0] is not inputs[0]):  # else it is `array += value`
        raise no_out(name)
    return UFUNCS[name](*map(as_value, inputs))


def ufunc_name(ufunc: Any, method: str, options: Mapping[str, Any]) -> str:
    """Its key in `UFUNCS`, once it is certain that the call can run."""
    name: str = ufunc.__name__
    if method != "__call__" or name not in UFUNCS:
        raise unknown(name if method == "__call__" else f"{name}.{method}")
    if options:
        raise UnsupportedError(f"{name} takes no {next(iter(options))}= on a device")
    return name


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function not in FUNCTIONS:
        raise unknown(function.__name__)
    try:
        return FUNCTIONS[function](*args, **kwargs)
    except TypeError:
        raise UnsupportedError(f"these arguments of {function.__name__} are not supported on a device") from None


def unknown(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} is unknown to vkattn's element-wise functions, and nothing falls back to NumPy; "
        "write it with the known ones, or call .numpy() first"
    )


def no_out(name: str) -> UnsupportedError:
    return UnsupportedError(f"{name} takes no out= inside a traced function; use its result")


def _step(op: Op, dtype: DType, *operands: Value | int) -> Value:
    """An int operand is a literal's bits."""
    nodes = tuple(each if isinstance(each, int) else each.node for each in operands)
    return Value(Step(op, nodes), dtype, weak=all(isinstance(each, int) or each.weak for each in operands))


def _alike(*operands: Any, at_least: DType = BOOL) -> list[Value]:
    """The operands in their common dtype, or in `at_least` (bool, int32 or fp32) if that is of a higher kind."""
    values = [as_value(operand) for operand in operands]
    dtype = common_dtype(*values)
    if dtype == BOOL or (dtype == INT32 and at_least == FLOAT32):
        dtype = at_least
    return [convert(value, dtype) for value in values]


def _on_floats(op: Op) -> Function:
    def function(*operands: Value) -> Value:
        floats = _alike(*operands, at_least=FLOAT32)
        return _step(op, floats[0].dtype, *floats)

    return function


def _by_kind(name: str, floats: Op | Function | None, ints: Op | Function, bools: Op | Function | None) -> Function:
    def function(*operands: Value) -> Value:
        values = _alike(*operands)
        dtype = values[0].dtype
        form = floats if dtype in DEVICE_FLOATS else ints if dtype == INT32 else bools
        if form is None:
            raise InvalidArgumentError(f"{name} is not defined on {dtype}; convert its operands with astype")
        result: Value = _step(form, dtype, *values) if isinstance(form, Op) else form(*values)
        return result

    return function


def _bools_as_ints(function: Function) -> Function:
    return lambda *operands: function(*_alike(*operands, at_least=INT32))


def _same(x: Value) -> Value:
    return x


def _comparison(floats: Op, ints: Function) -> Function:
    def function(a: Value, b: Value) -> Value:
        # As in NumPy, a Python number is first rounded to the array's dtype: fp16's 0.1 equals 0.1.
        a, b = (value.astype(value.dtype) if value.weak else value for value in _alike(a, b))
        result: Value = _step(floats, BOOL, a, b) if a.is_float else ints(a, b)
        return result

    return function


def _not(x: Value) -> Value:
    return _step(Op.XOR, BOOL, convert(x, BOOL), 1)


def _logical(op: Op) -> Function:
    return lambda a, b: _step(op, BOOL, convert(a, BOOL), convert(b, BOOL))


def where(condition: Any, x: Any, y: Any) -> Value:
    x, y = _alike(x, y)
    return _step(Op.SELECT, x.dtype, convert(as_value(condition), BOOL), x, y)


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            a = as_value(a) if bound is None else limit(as_value(a), bound)
    return a


def _magnitude_bits(x: Value) -> Value:
    return _step(Op.AND, INT32, convert(x, FLOAT32), _SIGN - 1)


def _copysign(x: Value, y: Value) -> Value:
    x, y = _alike(x, y, at_least=FLOAT32)
    return _step(Op.OR, x.dtype, _magnitude_bits(x), _step(Op.AND, INT32, y, _SIGN))


def _needs_correction(remainder: Any, divisor: Value) -> Any:
    """Whether fmod's remainder differs from Python's, which has the sign of the divisor."""
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


def _float_remainder(a: Value, b: Value) -> Any:
    remainder = np.fmod(a, b)
    return np.copysign(where(_needs_correction(remainder, b), remainder + b, remainder), b)


def _float_floor_divide(a: Value, b: Value) -> Any:
    """From the exact remainder, since a / b may be rounded up to an integer: 1 // 0.1 is 9."""
    remainder = np.fmod(a, b)
    return where(b == 0, a / b, np.rint((a - remainder) / b) - _needs_correction(remainder, b))


def _int_remainder(a: Value, b: Value) -> Any:
    return where(b == 0, 0, a - a // b * b)


def _power(base: Value, exponent: Value) -> Any:
    number = exponent.number if isinstance(exponent, Number) else 0
    base, exponent = _alike(base, exponent, at_least=INT32)
    if isinstance(exponent.node, int):
        number = np.uint32(exponent.node).view(FLOAT32 if base.is_float else INT32).item()
    if number < 0 and not base.is_float:
        raise InvalidArgumentError("an integer is raised to a negative power; make one of them a float")
    if isinstance(exponent.node, int) and abs(number) in PLAIN_EXPONENTS:
        result = np.sqrt(base) if abs(number) == 0.5 else math.prod([base] * (int(abs(number)) - 1), start=base)
        return result if number > 0 else 1 / result
    return _step(Op.POWER if base.is_float else Op.INT_POWER, base.dtype, base, exponent)


def _sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def _log1p(x: Any) -> Any:
    """The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded == 1, x, np.log(rounded) * where(x < 1, x / (rounded - 1), 1))


def _expm1(x: Any) -> Any:
    half = np.tanh(x * 0.5)
    return where(abs(x) < 1, 2 * half / (1 - half), np.exp(x) - 1)


def _of_floats(function: Function) -> Function:
    return lambda *operands: function(*_alike(*operands, at_least=FLOAT32))


PLAIN_EXPONENTS = (0.5, 1, 2, 3, 4)  # as constants, these and their negatives need no logarithm
_less = _comparison(Op.LESS, lambda a, b: _step(Op.INT_LESS, BOOL, a, b))
_less_equal = _comparison(Op.LESS_EQUAL, lambda a, b: _not(b < a))
_equal = _comparison(Op.EQUAL, lambda a, b: _step(Op.INT_EQUAL, BOOL, a, b))
_floor_divide = _bools_as_ints(_by_kind("//", _float_floor_divide, Op.INT_FLOOR_DIVIDE, None))
_remainder = _bools_as_ints(_by_kind("%", _float_remainder, _int_remainder, None))

# By the ufuncs' names, which are SciPy's for `erf` and `expit`.
UFUNCS: dict[str, Function] = {
    "add": _by_kind("+", Op.ADD, Op.INT_ADD, Op.OR),
    "subtract": _by_kind("-", Op.SUBTRACT, Op.INT_SUBTRACT, None),
    "multiply": _by_kind("*", Op.MULTIPLY, Op.INT_MULTIPLY, Op.AND),
    "divide": _on_floats(Op.DIVIDE),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "divmod": lambda a, b: (_floor_divide(a, b), _remainder(a, b)),
    "fmod": _bools_as_ints(_by_kind("fmod", Op.FMOD, lambda a, b: a % b - b * (a % b != 0) * (a ^ b < 0), None)),
    "power": _power,
    "square": _bools_as_ints(lambda x: x * x),
    "reciprocal": _by_kind("reciprocal", lambda x: 1 / x, lambda x: where(abs(x) == 1, x, 0), None),
    "positive": _by_kind("+", _same, _same, None),
    "negative": _by_kind("-", lambda x: _step(Op.XOR, x.dtype, x, _SIGN), lambda x: 0 - x, None),
    "absolute": _by_kind("abs", lambda x: _step(Op.AND, x.dtype, x, _SIGN - 1), lambda x: where(x < 0, -x, x), _same),
    "fabs": _of_floats(abs),
    "sign": _by_kind("sign", _sign, _sign, None),
    "copysign": _copysign,
    "minimum": _by_kind("minimum", Op.MINIMUM, lambda a, b: where(a < b, a, b), Op.AND),
    "maximum": _by_kind("maximum", Op.MAXIMUM, lambda a, b: where(a < b, b, a), Op.OR),
    "fmin": lambda a, b: where((a < b) | np.isnan(b), a, b),
    "fmax": lambda a, b: where((a > b) | np.isnan(b), a, b),
    "floor": _by_kind("floor", Op.FLOOR, _same, _same),
    "ceil": _by_kind("ceil", lambda x: -np.floor(-x), _same, _same),
    "trunc": _by_kind("trunc", lambda x: np.copysign(np.floor(abs(x)), x), _same, _same),
    "rint": _on_floats(Op.RINT),
    "sqrt": _on_floats(Op.SQRT),
    "exp": _of_floats(lambda x: np.exp2(x * math.log2(math.e))),
    "exp2": _on_floats(Op.EXP2),
    "expm1": _of_floats(_expm1),
    "expit": _of_floats(lambda x: 1 / (1 + np.exp(-x))),
    "log": _on_floats(Op.LOG),
    "log2": _on_floats(Op.LOG2),
    "log10": lambda x: np.log2(x) * math.log10(2),
    "log1p": _of_floats(_log1p),
    "logaddexp": _of_floats(lambda a, b: np.maximum(a, b) + _log1p(np.exp(where(a == b, 0, -abs(a - b))))),
    "sinh": _of_floats(lambda x: (_expm1(x) - _expm1(-x)) * 0.5),
    "cosh": _of_floats(lambda x: (np.exp(x) + np.exp(-x)) * 0.5),
    "tanh": _on_floats(Op.TANH),
    "erf": _on_floats(Op.ERF),
    "sin": _on_floats(Op.SIN),
    "cos": _on_floats(Op.COS),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
    "equal": _equal,
    "not_equal": lambda a, b: _not(_equal(a, b)),
    "isnan": lambda x: _magnitude_bits(x) > _INFINITY,
    "isinf": lambda x: _magnitude_bits(x) == _INFINITY,
    "isfinite": lambda x: _magnitude_bits(x) < _INFINITY,
    "signbit": lambda x: _step(Op.INT_LESS, BOOL, x, 0),
    "logical_and": _logical(Op.AND),
    "logical_or": _logical(Op.OR),
    "logical_xor": _logical(Op.XOR),
    "logical_not": _not,
    "bitwise_and": _by_kind("&", None, Op.AND, Op.AND),
    "bitwise_or": _by_kind("|", None, Op.OR, Op.OR),
    "bitwise_xor": _by_kind("^", None, Op.XOR, Op.XOR),
    "invert": _by_kind("~", None, lambda x: x ^ -1, _not),
    "left_shift": _bools_as_ints(_by_kind("<<", None, Op.SHIFT_LEFT, None)),
    "right_shift": _bools_as_ints(_by_kind(">>", None, Op.SHIFT_RIGHT, None)),
}

FUNCTIONS: dict[Any, Function] = {
    np.where: where,
    np.clip: clip,
    np.round: _by_kind("round", Op.RINT, _same, _same),
    np.zeros_like: lambda x: as_value(0).astype(x.dtype),
    np.ones_like: lambda x: as_value(1).astype(x.dtype),
}
