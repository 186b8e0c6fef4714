"""Traces a function that indexes the arrays it closes over, and lays those tables out for its program.

The tables lie one after another in one array of 32-bit words, each in C order. A header holds where each starts and
the size of each axis, so neither their values nor their shapes are part of the program.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vkattn.core import prepared
from vkattn.core.arrays import Array, ArrayLike, as_array, common_device, saturated, unexpanded, upload
from vkattn.core.copy import copy
from vkattn.core.expressions.folding import folded, with_reciprocals
from vkattn.core.expressions.lookups import load
from vkattn.core.expressions.program import HeaderWord, Input, Node, Program, assemble, in_order
from vkattn.core.expressions.values import Value, as_value, convert, is_number, number_word, word_dtype
from vkattn.core.tensor import Tensor, dense_strides
from vkattn.core.torch_calls import note_closed_over
from vkattn.dtypes import BOOL, DEVICE_FLOATS, FLOAT32, INT32, DType, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.runtime.device import Device

MOST_HEADER_WORDS = 32
_TABLE = "an array that the function uses"


class TableProgram(NamedTuple):
    program: Program  # input i of run_program is argument i of the function
    used: frozenset[int]  # the arguments that the result depends on
    tables: tuple[ArrayLike, ...]  # the closed-over arrays, each once
    header: tuple[int, ...]  # the tables' starts and sizes


def trace_with_tables(name: str, function: Callable[..., Any], dtypes: Sequence[DType], result: DType) -> TableProgram:
    """`function` of arguments of `dtypes`, as a `result` of FLOAT32 or BOOL. Messages call it `name`."""
    inputs = [Input(None) for _ in dtypes]
    value = _returned(name, function, [Value(node, dtype) for node, dtype in zip(inputs, dtypes, strict=True)])
    if result == BOOL and value.is_float:
        raise InvalidArgumentError(f"{name} returns {value.dtype}; return a bool, which is True for a visible key")
    node = folded(convert(value, result).node, lambda node: node if node in inputs else _scalar(name, node))
    if dtypes[0] == FLOAT32:  # a score, whose last bit is noise already
        node = with_reciprocals(node, inputs[0])
    nodes = in_order(node)

    words = [node for node in nodes if isinstance(node, HeaderWord)]
    places = list(dict.fromkeys((id(word.table), word.axis) for word in words))
    if len(places) > MOST_HEADER_WORDS:
        raise UnsupportedError(
            f"{name} uses too many arrays: each counts 1 and its number of axes, which makes {len(places)}, and the "
            f"most is {MOST_HEADER_WORDS}; join some"
        )
    numbers: dict[Input | HeaderWord, int] = {node: inputs.index(node) for node in nodes if isinstance(node, Input)}
    used = frozenset(numbers.values())
    program = assemble(nodes, numbers | {word: places.index((id(word.table), word.axis)) for word in words})

    tables = {id(word.table): word.table for word in words}
    stored = dict(zip(tables, map(_stored, tables.values()), strict=True))
    starts = dict(zip(tables, _starts(list(stored.values())), strict=True))
    header = tuple(starts[table] if axis is None else stored[table].shape[axis] for table, axis in places)
    return TableProgram(program, used, tuple(tables.values()), header)


def _returned(name: str, function: Callable[..., Any], arguments: list[Value]) -> Value:
    if not callable(function):
        raise InvalidArgumentError(f"{name} is {type(function).__name__}; pass a function")
    try:
        inspect.signature(function).bind(*arguments)
    except ValueError:  # a built-in that does not tell its arguments
        raise InvalidArgumentError(f"{name} is {function!r}; pass a function of {len(arguments)} arguments") from None
    except TypeError as error:
        raise InvalidArgumentError(f"{name} must take {len(arguments)} arguments: {error}") from None
    try:
        returned = function(*arguments)
    except TypeError as error:
        if "numpy.dtype" not in str(error):
            raise
        raise UnsupportedError(
            f"{name} gives PyTorch the dtype of a traced value, which is NumPy's; write torch.float32 or torch.int32"
        ) from error
    if returned is None:
        raise InvalidArgumentError(f"{name} returns None; return its result")
    return as_value(returned)


def _scalar(name: str, node: Input) -> Node:
    """An array that the function uses as it is."""
    source: Any = node.source
    if source is None:
        raise UnsupportedError(f"{name} uses a value of another traced call")
    if is_number(source):
        return number_word(source)[0]
    if any(size != 1 for size in source.shape):
        raise InvalidArgumentError(f"{name} uses an array of shape {tuple(source.shape)} as a number; index it")
    return load(source, [])


def _stored(table: ArrayLike) -> Array:
    """An axis that is broadcast keeps one element, to which the program clamps every index."""
    array: Any = as_array(table, _TABLE)
    stored: Array = unexpanded(array, dense_rows=False)
    return stored


def _starts(arrays: Sequence[Array]) -> list[int]:
    """Host arrays come first, so that one upload brings them all."""
    order = sorted(range(len(arrays)), key=lambda index: isinstance(arrays[index], Tensor))
    starts = dict(zip(order, itertools.accumulate((arrays[index].size for index in order), initial=0), strict=False))
    return [starts[index] for index in range(len(arrays))]


def table_words(device: Device, tables: Sequence[ArrayLike]) -> Tensor | None:
    """What `program_table` reads: floats as fp32, and integers and bools as int32. The result's dtype means nothing.

    `Tensor`s are read on the device, so a replay sees their new values.
    """
    if not tables:
        return None
    for table in tables:
        note_closed_over(table)
    arrays = [_stored(table) for table in tables]
    for array in arrays:
        common_device(device, {_TABLE: array})
    count = sum(array.size for array in arrays)
    most = device.capabilities.limits.binding_reach // 4
    if count > most:
        raise UnsupportedError(
            f"the arrays that the functions use have {count:,} elements, and this device binds at most {most:,}"
        )
    first = arrays[0]
    if len(arrays) == 1 and isinstance(first, Tensor) and first.is_dense and first.dtype in (FLOAT32, INT32):
        return first.view((count,), (1,))
    on_host = [_host_words(array) for array in arrays if not isinstance(array, Tensor)]
    with device.operation():
        words = Tensor.empty(device, (count,), INT32)
        if on_host:
            joined = np.concatenate(on_host) if len(on_host) > 1 else on_host[0]
            upload(joined, device, _TABLE, words.narrow(0, 0, joined.size))
        for array, start in zip(arrays, _starts(arrays), strict=True):
            if isinstance(array, Tensor):
                dtype = FLOAT32 if array.dtype in DEVICE_FLOATS else INT32
                place = Tensor(device, words.buffer, dtype, array.shape, dense_strides(array.shape), start)
                prepared.call(device, copy, array, place)
    return words


def _host_words(array: HostArray) -> HostArray:
    if word_dtype(_TABLE, array.dtype) in DEVICE_FLOATS:
        return saturated(array).astype(FLOAT32, copy=False).ravel().view(INT32)
    if not np.can_cast(array.dtype, INT32) and not -(2**31) <= int(array.min()) <= int(array.max()) < 2**31:
        raise InvalidArgumentError(f"{_TABLE} holds integers that do not fit in 32 bits")
    return array.astype(INT32, copy=False).ravel()
