"""`vkattn.elementwise`: a Python function of numbers, run over arrays in one dispatch."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import check_broadcast
from vkattn.core.arrays import (
    ArrayLike,
    DeviceLike,
    as_array,
    check_out,
    common_device,
    deliver,
    refuse_host_result_in_capture,
    resident,
)
from vkattn.core.expressions import functions
from vkattn.core.expressions.program import HeaderWord, Input, Program, assemble, in_order
from vkattn.core.expressions.values import Number, Value, as_value, convert, is_number, number_word, value_dtype
from vkattn.core.strided import MOST_ARRAYS, run_program
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import note_closed_over, torch_guarded
from vkattn.dtypes import BOOL, FLOAT32, FLOAT64, DType
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.runtime.device import Device

Function = Callable[..., Any]


def elementwise(function: Function) -> Function:
    """`function`, applied to each element of its arguments in one dispatch, with no shader compiler.

    It is traced on each call, with stand-ins that take operators, `astype`, `np.where`, `np.clip`, NumPy's usual
    ufuncs and PyTorch's pointwise functions. Floats are fp32 inside. The arguments are arrays, which broadcast, and
    numbers; arrays that it closes over count as arguments too. A number that is an argument may change from call to
    call, while each new value of any other compiles a pipeline.

    The new function also takes `out=` and `device=`. Its result is a `Tensor` if any array is one, and else of the
    kind of the first. A function that returns a tuple takes a dispatch for each result.
    """
    if not callable(function):
        raise InvalidArgumentError(f"function is {type(function).__name__}; pass a function of numbers")

    @functools.wraps(function)
    def run(*operands: Any, out: ArrayLike = None, device: DeviceLike | None = None, **named: Any) -> Any:
        if any(isinstance(operand, Value) for operand in (*operands, *named.values())):
            if out is not None:
                raise functions.no_out("an element-wise function")
            return function(*operands, **named)
        _check_arguments(function, operands, named)
        given = (*operands, *named.values())

        def by_position(*values: Value) -> Any:
            stand_ins = [Number(each) if is_number(each) else value for each, value in zip(given, values, strict=True)]
            return function(*stand_ins[: len(operands)], **dict(zip(named, stand_ins[len(operands) :], strict=True)))

        return apply(by_position, given, out, device)

    return torch_guarded(run, "an element-wise function")


def _check_arguments(function: Function, operands: Sequence[Any], named: dict[str, Any]) -> None:
    if isinstance(function, np.ufunc):
        if len(operands) != function.nin or named:
            raise InvalidArgumentError(f"{function.__name__} takes {function.nin} arguments, by position")
        return
    try:
        inspect.signature(function).bind(*operands, **named)
    except ValueError:  # a built-in, which will check them itself
        pass
    except TypeError as error:
        raise InvalidArgumentError(f"the arguments do not suit the function: {error}") from None


class Kind(NamedTuple):
    """All that tracing knows of an argument."""

    dtype: DType
    is_array: bool
    weak: bool = False


class Traced(NamedTuple):
    """One result of a function. The program's inputs are the arrays and then the numbers at these positions."""

    program: Program
    dtype: DType
    arrays: tuple[int, ...]
    numbers: tuple[int, ...]


class Trace(NamedTuple):
    results: tuple[Traced, ...]
    is_tuple: bool
    closed_over: tuple[ArrayLike, ...]  # arrays, and the numbers of `Number`s. Their positions follow the arguments'


def trace(function: Function, kinds: tuple[Kind, ...]) -> Trace:
    inputs = [Input(None) for _ in kinds]
    returned = function(*(Value(node, kind.dtype, weak=kind.weak) for node, kind in zip(inputs, kinds, strict=True)))
    if returned is None:
        raise InvalidArgumentError("the function returns None; return its result")
    positions = {node: position for position, node in enumerate(inputs)}
    closed_over: dict[int, ArrayLike] = {}
    results = []
    for value in map(as_value, returned if isinstance(returned, tuple) else (returned,)):
        value = convert(value, value_dtype("the result", value.dtype))
        nodes = in_order(value.node)
        if any(isinstance(node, HeaderWord) for node in nodes):
            raise UnsupportedError(
                "the function indexes an array with a value, which only score_mod and mask_mod can; "
                "pick its rows first, with vkattn.embedding"
            )
        used = [node for node in nodes if isinstance(node, Input)]
        for node in used:
            if node not in positions:
                if node.source is None:
                    raise UnsupportedError("the function uses a value of another traced call; pass it as an argument")
                if not is_number(node.source):
                    value_dtype("an array that the function uses", getattr(node.source, "dtype", None))
                closed_over.setdefault(id(node.source), node.source)
                positions[node] = len(kinds) + list(closed_over).index(id(node.source))
        wanted = sorted({positions[node] for node in used})
        is_array = [*(kind.is_array for kind in kinds), *(not is_number(each) for each in closed_over.values())]
        arrays = tuple(position for position in wanted if is_array[position])
        numbers = tuple(position for position in wanted if position not in arrays)
        if len(arrays) > MOST_ARRAYS:
            raise UnsupportedError(f"the function reads {len(arrays)} arrays, and the most is {MOST_ARRAYS}; split it")
        program = assemble(nodes, {node: (arrays + numbers).index(positions[node]) for node in used})
        results.append(Traced(program, value.dtype, arrays, numbers))
    return Trace(tuple(results), isinstance(returned, tuple), tuple(closed_over.values()))


def apply(
    function: Function,
    given: Sequence[Any],
    out: ArrayLike = None,
    device: DeviceLike | None = None,
    tracer: Callable[[Function, tuple[Kind, ...]], Trace] = trace,
) -> Any:
    operands: list[Any] = []  # arrays, and the bits of numbers
    kinds = []
    for position, operand in enumerate(given):
        if is_number(operand):
            bits, dtype, weak = number_word(operand)
            operands.append(bits)
            kinds.append(Kind(dtype, False, weak))
        else:
            operands.append(array := as_array(operand, f"argument {position + 1}"))
            kinds.append(Kind(value_dtype(f"argument {position + 1}", array.dtype), True))
    traced = tracer(function, tuple(kinds))
    for each in traced.closed_over:
        note_closed_over(each)
        operands.append(number_word(each)[0] if is_number(each) else as_array(each, "an array that the function uses"))
    arrays = {f"argument {place + 1}": each for place, each in enumerate(operands) if not isinstance(each, int)}
    shape = _common_shape([array.shape for array in arrays.values()])

    targets = _targets(out, traced, shape)
    everything = (*given, *traced.closed_over)
    like = next((each for each in everything if isinstance(each, Tensor)), None)
    if like is None:
        like = next((each for each in everything if not is_number(each)), None)
    device = common_device(
        device, arrays | {f"out[{index}]" if index else "out": each for index, each in enumerate(targets)}
    )
    for target in targets:
        refuse_host_result_in_capture(device, *(("argument 1", like) if target is None else ("out", target)))

    with device.operation():
        on_device = [
            each
            if isinstance(each, int | Tensor)
            else resident(each, device, f"argument {place + 1}", dense_rows=False)
            for place, each in enumerate(operands)
        ]
        results = []
        for each, target in zip(traced.results, targets, strict=True):
            direct = target if isinstance(target, Tensor) and len(targets) == 1 else None
            full_shape = shape if target is None else tuple(target.shape)
            inputs = (on_device[position] for position in each.arrays + each.numbers)
            results.append(prepared.call(device, _runner(each), device, full_shape, direct, *inputs))
        delivered = []
        for result, target in zip(results, targets, strict=True):
            is_wide = result.dtype == FLOAT32 and any(array.dtype == FLOAT64 for array in arrays.values())
            delivered.append(deliver(result, like, FLOAT64 if is_wide else None, target))
        return tuple(delivered) if traced.is_tuple else delivered[0]


def _common_shape(shapes: list[Shape]) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise InvalidArgumentError(f"the shapes {', '.join(map(str, shapes))} do not broadcast together") from None


def _kind_rank(dtype: DType) -> int:
    return 0 if dtype == BOOL else 1 if dtype.kind in "iu" else 2


def _targets(out: ArrayLike, traced: Trace, shape: Shape) -> tuple[ArrayLike, ...]:
    """The `out=` of each result. As in NumPy, it may be larger than the arguments, and of a higher kind."""
    targets = (None,) * len(traced.results) if out is None else out if isinstance(out, tuple) else (out,)
    if len(targets) != len(traced.results):
        raise InvalidArgumentError(f"out has {len(targets)} arrays, but the function has {len(traced.results)} results")
    for target, result in zip(targets, traced.results, strict=True):
        if target is not None:
            array = as_array(target, "out")
            check_out(target, array.shape, array.dtype, {})
            check_broadcast("the result", shape, array.shape, "out's")
            if _kind_rank(value_dtype("out", array.dtype)) < _kind_rank(result.dtype):
                raise InvalidArgumentError(f"out is {array.dtype}, but the result is {result.dtype}; use astype")
    return targets


@functools.lru_cache(maxsize=1024)
def _runner(traced: Traced) -> Callable[..., Tensor]:
    """The same function for equal programs, so that their calls can be prepared."""

    def run(device: Device, shape: Shape, out: Tensor | None, *inputs: Any) -> Tensor:
        same_kind = out is not None and _kind_rank(out.dtype) == _kind_rank(traced.dtype)
        result = out if out is not None and same_kind else Tensor.empty(device, shape, traced.dtype)
        arrays = [array.broadcast_to(shape) for array in inputs[: len(traced.arrays)]]
        run_program("elementwise", traced.program, result, arrays, inputs[len(traced.arrays) :])
        return result

    return run


erf = elementwise(lambda x: functions.UFUNCS["erf"](as_value(x)))
erf.__name__, erf.__doc__ = (
    "erf",
    "The error function, which NumPy lacks: of an array, or of a value in a traced function.",
)
