"""What NumPy's ufuncs and functions do when they are given a `Tensor`."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vkattn.core import building, views
from vkattn.core.arguments import check_broadcast
from vkattn.core.arrays import as_array
from vkattn.core.elementwise import apply, trace
from vkattn.core.expressions import functions
from vkattn.core.expressions.values import Value, as_value
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.errors import UnsupportedError

# These functions are the package's own, and depend on nothing but their arguments.
_remembered_trace = functools.lru_cache(maxsize=1024)(trace)


@functools.partial(torch_guarded, name="an operation on a Tensor")
def _run(function: Callable[..., Any], operands: Sequence[Any], out: Any = None) -> Any:
    if any(isinstance(operand, Value) for operand in operands):  # a traced function closes over the Tensor
        if out is not None:
            raise functions.no_out(function.__name__)
        return function(*map(as_value, operands))
    return apply(function, operands, out, None, _remembered_trace)


def call_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if ufunc is np.matmul:
        raise UnsupportedError("a Tensor has no matrix product; use vkattn.linear")
    if any(isinstance(operand, Value) for operand in inputs):  # a traced function closes over the Tensor
        return functions.call_ufunc(ufunc, method, inputs, options)
    out = options.pop("out", None)
    function = functions.UFUNCS[functions.ufunc_name(ufunc, method, options)]
    if ufunc is np.power and type(exponent := inputs[1]) in (int, float):
        is_plain, may_be_refused = abs(exponent) in functions.PLAIN_EXPONENTS, type(exponent) is int and exponent < 0
        if is_plain or may_be_refused:
            return _run(_constant_power(exponent), inputs[:1], out)
    return _run(function, inputs, out)


@functools.lru_cache(maxsize=64, typed=True)
def _constant_power(exponent: float) -> Callable[[Value], Any]:
    return lambda base: base**exponent


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function not in _FUNCTIONS:
        raise functions.unknown(function.__name__)
    try:
        _signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UnsupportedError(f"{function.__name__} on a Tensor: {error}") from None
    return _FUNCTIONS[function](*args, **kwargs)


@functools.cache
def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(_FUNCTIONS[function])


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if low is not None and high is not None:
        return _run(functions.clip, (a, low, high), out)
    if low is None and high is None:
        return np.positive(a, out=out)
    return np.minimum(a, high, out=out) if low is None else np.maximum(a, low, out=out)


def _broadcast_to(array: Tensor, shape: Any) -> Tensor:
    sizes = views.sizes(shape)
    check_broadcast("array", array.shape, sizes, "the shape")
    return array.broadcast_to(sizes)


def _expand_dims(a: Any, axis: int) -> Any:
    a = as_array(a, "an array")
    return a[(slice(None),) * views.axis_number("axis", axis, a.ndim + 1) + (None,)]


def _like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, dtype=None: make(a.shape, a.dtype if dtype is None else dtype, a.device)


def _on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, *more, **options: function(np.asarray(a), np.asarray(b), *more, **options)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, x, y: _run(functions.where, (condition, x, y)),
    np.clip: _clip,
    np.round: lambda a: _run(functions.FUNCTIONS[np.round], (a,)),
    np.concatenate: building.concatenate,
    np.stack: lambda arrays, axis=0: building.concatenate([_expand_dims(each, axis) for each in arrays], axis),
    np.reshape: lambda a, shape: a.reshape(shape),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.swapaxes: lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    np.expand_dims: _expand_dims,
    np.broadcast_to: _broadcast_to,
    np.copy: lambda a: a.copy(),
    np.empty_like: _like(building.empty),
    np.zeros_like: _like(building.zeros),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.iscomplexobj: lambda x: False,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[views.axis_number("axis", axis, a.ndim)],
    # These give no array: they check a result, as `np.testing` does.
    np.allclose: _on_host(np.allclose),
    np.array_equal: _on_host(np.array_equal),
}
