"""Remembers the dispatches of calls on `Tensor`s, so that a like call only has to bind its own buffers.

Checking and planning a call takes far longer than a decode step runs. Both depend only on its signature: the scalars,
the layout of each tensor, and which tensors share a buffer. A call that raises is never remembered, nor one that
reads a tensor's values on the host, as `scale=tensor` does.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from vkattn.core import tuning
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import DType
from vkattn.errors import PipelineError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer, BufferRange, Dispatch, Resource

P = ParamSpec("P")
T = TypeVar("T")

_MOST_CALLS = 256
MOST_DISPATCHES = 8  # a call with more runs for long, and must not hold all its scratch memory at once
_SCALARS = frozenset({type(None), bool, int, float, str, np.bool_, np.int32, np.int64, np.float32, np.float64})


def call(device: Device, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`function(*args, **kwargs)`, or its dispatches from an earlier time. The caller holds `device.operation()`.

    The function keeps no state, binds no images, and returns None, a `Tensor` or a tuple of them. Any buffer that it
    writes, but for its arguments', is one that it has just allocated or that `outlives_calls`. Only its last dispatch
    changes an input.
    """
    arguments = (*args, *kwargs.values())
    buffers: list[Buffer] = []
    signature = _signature(device, arguments, buffers)
    if signature is None:
        return function(*args, **kwargs)
    key = (function, signature, *kwargs)
    known: dict[Hashable, _Prepared] = tuning.plans(device).setdefault("prepared calls", {})
    result: T
    if (prepared := known.get(key)) is not None:
        try:
            result = prepared.run(device, arguments, buffers)
        except PipelineError:  # a pipeline was made anew. The function may know of another kernel
            del known[key]
            return function(*args, **kwargs)
        return result

    dispatches: list[Dispatch] = []

    def keep(dispatch: Dispatch) -> None:
        if len(dispatches) <= MOST_DISPATCHES:
            dispatches.append(dispatch)

    downloads = device.observers.overheard_downloads
    result = device.observers.overhear(lambda: function(*args, **kwargs), keep)
    if 0 < len(dispatches) <= MOST_DISPATCHES and device.observers.overheard_downloads == downloads:
        if len(known) >= _MOST_CALLS:
            del known[next(iter(known))]
        known[key] = _Prepared(dispatches, result, arguments, buffers)
    return result


def remembered(function: Callable[..., Any], first: Any, *rest: Any) -> Any:
    """`function(first, *rest)`, as a prepared call if its result is a `Tensor` like `first`.

    `function` is `torch_guarded`, and its caller is not, so that a repeated call pays nothing for the guard.
    """
    if not isinstance(first, Tensor):
        return function(first, *rest)
    with first.device.operation():
        return call(first.device, function, first, *rest)


def constants_signature(device: Device, values: Sequence[Any]) -> Hashable:
    """What tells these constants from any others, or None unless they are all constants."""
    buffers: list[Buffer] = []
    signature = _signature(device, values, buffers)
    return None if buffers else signature


def _signature(device: Device, arguments: Sequence[Any], buffers: list[Buffer]) -> Hashable:
    """None unless each argument is a constant, `device`, its tensor or a tuple of them. Fills `buffers`."""
    parts: list[object] = []
    for value in arguments:
        if value is None:
            parts.append(None)
        elif (kind := type(value)) is Tensor and value.device is device:
            buffer = value.buffer
            if buffer not in buffers:
                buffers.append(buffer)
            index = buffers.index(buffer)
            parts.append((value.shape, value.strides, value.offset, value.dtype, buffer.requested, index))
        elif kind in _SCALARS:
            parts.append((kind, value))  # 1, 1.0 and True are equal, but not equally welcome
        elif isinstance(value, np.dtype | frozenset):
            parts.append((kind, value))
        elif value is device:
            parts.append(Device)
        elif isinstance(value, tuple) and (inner := _signature(device, value, buffers)) is not None:
            parts.append((kind, inner))
        else:
            return None
    return tuple(parts)


class _Binding(NamedTuple):
    position: int  # among the dispatch's resources
    buffer: int  # among the call's buffers: the arguments', then those that it allocates
    offset: int
    nbytes: int


class _NewTensor(NamedTuple):
    buffer: int
    layout: tuple[DType, Shape, Shape, int]


class _Prepared:
    """A call's dispatches and results without its buffers. It keeps only constants, and what outlives calls."""

    def __init__(self, dispatches: list[Dispatch], result: Any, arguments: Sequence[Any], given: list[Buffer]) -> None:
        buffers = given.copy()
        self._steps = [_unbound(dispatch, buffers) for dispatch in dispatches]
        self._allocations = [buffer.requested for buffer in buffers[len(given) :]]
        self._returns_tuple = isinstance(result, tuple)
        self._results: list[int | _NewTensor] = []  # an int is the position of an argument
        for tensor in result if self._returns_tuple else [] if result is None else [result]:
            position = next((index for index, argument in enumerate(arguments) if argument is tensor), None)
            layout = (tensor.dtype, tensor.shape, tensor.strides, tensor.offset)
            self._results.append(_NewTensor(buffers.index(tensor.buffer), layout) if position is None else position)

    def run(self, device: Device, arguments: Sequence[Any], buffers: list[Buffer]) -> Any:
        buffers += map(device.allocate, self._allocations)
        for (kernel, constants, push, groups, work, replaces), bindings in self._steps:
            resources = list(constants)
            for position, buffer, offset, nbytes in bindings:
                resources[position] = BufferRange(buffers[buffer], offset, nbytes)
            device.dispatch(Dispatch(kernel, tuple(resources), push, groups, work, replaces))
        if not self._results:
            return None
        results = [
            arguments[result] if isinstance(result, int) else Tensor(device, buffers[result.buffer], *result.layout)
            for result in self._results
        ]
        return tuple(results) if self._returns_tuple else results[0]


def _unbound(dispatch: Dispatch, buffers: list[Buffer]) -> tuple[Dispatch, list[_Binding]]:
    """`dispatch` without the call's `buffers`, and where they go. Those that it is the first to write join them."""
    constants: list[Resource | None] = list(dispatch.resources)
    bindings = []
    for position, (binding, resource) in enumerate(zip(dispatch.kernel.module.bindings, constants, strict=True)):
        if isinstance(resource, BufferRange):
            if binding.written and resource.buffer not in buffers and not resource.buffer.outlives_calls:
                buffers.append(resource.buffer)
            if resource.buffer in buffers:
                bindings.append(_Binding(position, buffers.index(resource.buffer), resource.offset, resource.nbytes))
                constants[position] = None
    return dispatch._replace(resources=tuple(constants)), bindings
