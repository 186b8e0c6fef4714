"""PyTorch's pointwise functions on traced values, in terms of NumPy's. They go by name, so PyTorch is not imported.

One entry serves `torch.add`, `Tensor.add`, an operator on a tensor, and every overload of `torch.ops.aten.add`.
"""

import functools
import importlib
import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from vkattn.core.expressions.functions import FUNCTIONS, UFUNCS, Function, clip, no_out, unknown, where
from vkattn.core.expressions.lookups import look_up
from vkattn.core.expressions.values import Value, as_value, common_dtype, convert, is_number
from vkattn.dtypes import BOOL, FLOAT32
from vkattn.errors import InvalidArgumentError, UnsupportedError

_WITHOUT_EFFECT = ("device", "layout", "memory_format", "pin_memory", "non_blocking", "copy", "requires_grad")


def call_torch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """What `__torch_function__` returns."""
    name = function.__name__.partition(".")[0]
    module = getattr(function, "__module__", None) or "torch"
    namespace = module.removeprefix("torch._ops.")
    if namespace == module:
        is_ours = module.partition(".")[0] == "torch"
    else:
        is_ours = namespace == "aten" or (namespace, name) == ("prims", "convert_element_type")
    if not is_ours:
        return _call_composite(f"{namespace}.{name}", function, args, kwargs)
    if name == "__getitem__":
        return look_up(*args)
    is_method = "Tensor" in getattr(function, "__qualname__", "").partition(".")[0] and namespace == module
    return (call_method if is_method else _call)(name, *args, **kwargs)


def _call_composite(name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A custom operator whose kernel is made of PyTorch's own."""
    operands: Any = tuple(each.dtype if isinstance(each, Value) else (type(each), each) for each in args)
    try:
        kernel = _composite_kernel(getattr(function, "default", function), operands, **kwargs)
    except Exception as error:  # the operator's own code runs
        raise unknown(name) from error
    return kernel(*(each for each in args if isinstance(each, Value)))


@functools.lru_cache(maxsize=256, typed=True)
def _composite_kernel(overload: Any, operands: tuple[Any, ...], /, **kwargs: Any) -> Any:
    """Traced on fake tensors, which refuse any other kind of kernel. An operand is a dtype, or (type, constant)."""
    torch = sys.modules["torch"]
    proxies = importlib.import_module("torch.fx.experimental.proxy_tensor")

    def kernel(*tensors: Any) -> Any:
        left = iter(tensors)
        args = [each[1] if isinstance(each, tuple) else next(left) for each in operands]
        with torch._C.DisableTorchFunction():  # or the tracer's mode would call the operator, and not this kernel
            return overload._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)

    examples = [torch.empty((), dtype=getattr(torch, each.name)) for each in operands if not isinstance(each, tuple)]
    module = proxies.make_fx(kernel, tracing_mode="fake")(*examples)
    if any(node.target is overload for node in module.graph.nodes):
        raise LookupError("its kernel calls the operator again")
    return module.forward


def call_method(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _call("where_method" if name == "where" else name, *args, **kwargs)


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.pop("out", None) is not None:
        raise no_out(name)
    if kwargs.pop("inplace", False) or (name.endswith("_") and name[:-1] in TORCH):
        raise UnsupportedError(f"{name} cannot work in place inside a traced function; use its result")
    function = TORCH.get(name) or TORCH.get(name.removeprefix("special_").strip("_"))
    if function is None:
        raise unknown(name)
    kwargs = {key: value for key, value in kwargs.items() if key not in _WITHOUT_EFFECT}
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"these arguments of {name} are not supported on a device: {error}") from None
    return function(*args, **kwargs)


_signature = functools.cache(inspect.signature)


def _promoted(*operands: Any) -> list[Value]:
    """Unlike in NumPy, an integer takes the dtype of the float that it meets."""
    values = [as_value(operand) for operand in operands]
    floats = [value for value in values if value.is_float and not value.weak]
    return [value if value.is_float or not floats else convert(value, common_dtype(*floats)) for value in values]


def _float(operand: Any) -> Any:
    value = as_value(operand)
    return value if value.is_float else convert(value, FLOAT32)


def _unary(function: Function) -> Function:
    return lambda input: function(as_value(input))


def _of_float(function: Function) -> Function:
    return lambda input: function(_float(input))


def _binary(function: Function) -> Function:
    return lambda input, other: function(*_promoted(input, other))


def _with_alpha(function: Function) -> Function:
    def scaled(input: Any, other: Any, alpha: Any = 1) -> Any:
        a, b = _promoted(input, other)
        return function(a, b if is_number(alpha) and alpha == 1 else b * alpha)

    return scaled


def _extreme(name: str) -> Function:
    def function(input: Any, other: Any) -> Any:
        if is_number(other):  # it is an axis
            raise unknown(f"{name[:3]} along an axis")
        return UFUNCS[name](*_promoted(input, other))

    return function


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    a, b = _promoted(input, other)
    if rounding_mode is None:
        return a / b
    if rounding_mode == "floor":
        return a // b
    if rounding_mode != "trunc":
        raise InvalidArgumentError(f"rounding_mode is {rounding_mode!r}; pass None, 'floor' or 'trunc'")
    return np.trunc(a / b) if a.is_float or b.is_float else (a - np.fmod(a, b)) // b


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    for bound, limit in ((min, "min"), (max, "max")):
        if bound is not None:
            input, bound = _promoted(input, bound)
            input = clip(input, **{limit: bound})
    return as_value(input)


def _where(condition: Any, input: Any, other: Any) -> Any:
    return where(condition, *_promoted(input, other))


def _round(input: Any, *, decimals: int = 0) -> Any:
    x = as_value(input)
    if decimals == 0 or not x.is_float:
        return FUNCTIONS[np.round](x)
    factor = 10.0 ** abs(decimals)
    return np.rint(x * factor) / factor if decimals > 0 else np.rint(x / factor) * factor


def _sign(x: Value) -> Any:
    return x if x.dtype == BOOL else where(x > 0, 1, where(x < 0, -1, np.zeros_like(x)))


def _to(input: Any, *targets: Any, dtype: Any = None) -> Any:
    """A target is a dtype, a tensor, or something that has no meaning here, such as a device."""
    for target in targets:
        if isinstance(target, np.dtype | type) or type(target).__name__ == "dtype":
            dtype = target
        elif hasattr(target, "dtype"):
            dtype = target.dtype
    return as_value(input) if dtype is None else as_value(input).astype(dtype)


def _cast(dtype: str) -> Function:
    return lambda input: as_value(input).astype(dtype)


def _full_like(input: Any, fill_value: Any, *, dtype: Any = None) -> Any:
    return as_value(fill_value).astype(input.dtype if dtype is None else dtype)


def _new_full(input: Any, size: Sequence[int], fill_value: Any, *, dtype: Any = None) -> Any:
    if (size if isinstance(size, int) else math.prod(size)) != 1:
        raise UnsupportedError(f"the function makes an array of shape {size}; it can make only one number")
    return _full_like(input, fill_value, dtype=dtype)


def _unsqueeze(input: Any, dim: int) -> Any:
    """A value broadcasts against a row as it is."""
    if dim not in (0, -1):
        raise InvalidArgumentError(f"unsqueeze has dim={dim}, but a traced value has no axes; pass 0 or -1")
    return as_value(input)


def _nan_to_num(input: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    x = as_value(input)
    if not x.is_float:
        return x
    largest = float(ml_dtypes.finfo(x.dtype).max)  # type: ignore[no-untyped-call]
    bounded = where(x > 0, largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return where(np.isnan(x), 0 if nan is None else nan, where(np.isinf(x), bounded, x))


def _lerp(input: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both ends are exact."""
    start, end, weight = _promoted(input, end, weight)
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _gelu(input: Any, *, approximate: str = "none") -> Any:
    x = _float(input)
    if approximate == "tanh":
        return x * UFUNCS["expit"](x * (math.sqrt(8 / math.pi) + math.sqrt(8 / math.pi) * 0.044715 * x * x))
    if approximate != "none":
        raise InvalidArgumentError(f"approximate is {approximate!r}; pass 'none' or 'tanh'")
    return x * 0.5 * (1 + UFUNCS["erf"](x * math.sqrt(0.5)))


def _softplus(input: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    x = _float(input)
    return where(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


def _elu(input: Any, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Any:
    x = _float(input)
    return where(x > 0, x, alpha * np.expm1(x * input_scale)) * scale


def _leaky_relu(input: Any, negative_slope: Any = 0.01) -> Any:
    x = _float(input)
    return where(x > 0, x, x * negative_slope)


def _hardsigmoid(x: Value) -> Any:
    return clip(x + 3, 0, 6) / 6


_UNARY = """abs:absolute absolute neg:negative negative positive square floor ceil trunc fix:trunc sqrt exp exp2 expm1
    log log2 log10 log1p sin cos tan sinh cosh tanh erf sigmoid:expit expit isnan isinf isfinite signbit logical_not
    bitwise_not:invert invert"""
_BINARY = """mul:multiply multiply true_divide:divide truediv:divide floor_divide floordiv:floor_divide remainder
    mod:remainder fmod copysign minimum maximum fmin fmax logaddexp lt:less less le:less_equal less_equal gt:greater
    greater ge:greater_equal greater_equal eq:equal ne:not_equal not_equal logical_and logical_or logical_xor
    bitwise_and and:bitwise_and bitwise_or or:bitwise_or bitwise_xor xor:bitwise_xor bitwise_left_shift:left_shift
    lshift:left_shift bitwise_right_shift:right_shift rshift:right_shift"""
_CASTS = "float:float32 double:float32 half:float16 bfloat16 int:int32 long:int32 bool"


def _renamed(names: str) -> list[tuple[str, str]]:
    """Each word is PyTorch's name, and after a colon NumPy's where that differs."""
    return [(word.partition(":")[0], word.rpartition(":")[2]) for word in names.split()]


TORCH: dict[str, Function] = {
    **{name: _unary(UFUNCS[ufunc]) for name, ufunc in _renamed(_UNARY)},
    **{name: _binary(UFUNCS[ufunc]) for name, ufunc in _renamed(_BINARY)},
    **{name: _cast(dtype) for name, dtype in _renamed(_CASTS)},
    **dict.fromkeys(("clone", "detach", "contiguous", "alias"), _unary(lambda x: x)),
    **dict.fromkeys(("to", "_to_copy", "type_as", "convert_element_type"), _to),
    **dict.fromkeys(("sub", "subtract"), _with_alpha(UFUNCS["subtract"])),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("sign", "sgn"), _unary(_sign)),
    "add": _with_alpha(UFUNCS["add"]),
    "rsub": lambda input, other, alpha=1: TORCH["sub"](other, input, alpha),
    "pow": lambda input, exponent: UFUNCS["power"](*_promoted(input, exponent)),
    "reciprocal": _of_float(lambda x: 1 / x),
    "rsqrt": _of_float(lambda x: 1 / np.sqrt(x)),
    "frac": _of_float(lambda x: x - np.trunc(x)),
    "round": _round,
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: TORCH["add"](input, TORCH["mul"](tensor1, tensor2), value),
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: TORCH["add"](input, _divide(tensor1, tensor2), value),
    "lerp": _lerp,
    "nan_to_num": _nan_to_num,
    "where": _where,
    "where_method": lambda input, condition, other: _where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, _full_like(input, value), input),
    "unsqueeze": _unsqueeze,
    "full_like": _full_like,
    "zeros_like": functools.partial(_full_like, fill_value=0),
    "ones_like": functools.partial(_full_like, fill_value=1),
    "new_full": _new_full,
    "new_zeros": functools.partial(_new_full, fill_value=0),
    "new_ones": functools.partial(_new_full, fill_value=1),
    "relu": lambda input: _clamp(input, 0),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1: _clamp(input, min_val, max_val),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "gelu": _gelu,
    "silu": _of_float(lambda x: x / (1 + np.exp(-x))),
    "mish": _of_float(lambda x: x * np.tanh(_softplus(x))),
    "softplus": _softplus,
    "log_sigmoid": _of_float(lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x)))),
    "hardsigmoid": _of_float(_hardsigmoid),
    "hardswish": _of_float(lambda x: x * _hardsigmoid(x)),
}
