"""Element-wise operators that wait for their user, so that a chain of them is one dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from vkattn import Device, InvalidArgumentError, Tensor, UnsupportedError, elementwise, empty
from vkattn.core.arrays import unexpanded
from vkattn.integrations.torch._compile.nodes import CASTS, DTYPES, spec
from vkattn.integrations.torch._compile.transfers import broadcast, inverse, memory_order

_MOST_OPERATORS = 24


class Chain:
    """`function(*operands)`, for operands that are `Tensor`s, `Chain`s and numbers."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any], shape: Sequence[int], dtype: str) -> None:
        self.function, self.operands, self.shape, self.dtype = function, list(operands), tuple(shape), dtype
        self.operators: int = 1 + sum(each.operators for each in operands if isinstance(each, Chain))
        if self.operators > _MOST_OPERATORS:
            self._run_operands()

    def run(self, out: Tensor | None = None) -> Tensor:
        """Without `out`, it is not expanded along an axis that all its arrays are broadcast along."""
        arrays = self._arrays()
        stored = [unexpanded(broadcast(array, self.shape), dense_rows=False) for array in arrays]
        result = _empty_like(stored, self.dtype) if out is None else out

        def traced(*values: Any) -> Any:
            return self._trace(dict(zip(arrays, values, strict=True))).astype(self.dtype)

        try:
            elementwise(traced)(*stored, out=result)
        except UnsupportedError:  # it has too many steps or arrays for one program
            if self.operators == 1:
                raise
            self._run_operands()
            return self.run(out)
        return broadcast(result, self.shape)

    def _run_operands(self) -> None:
        self.operands = [each.run() if isinstance(each, Chain) else each for each in self.operands]
        self.operators = 1

    def _arrays(self) -> dict[Tensor, None]:
        found: dict[Tensor, None] = {}
        for each in self.operands:
            found |= each._arrays() if isinstance(each, Chain) else {each: None} if isinstance(each, Tensor) else {}
        return found

    def _trace(self, values: Mapping[Tensor, Any]) -> Any:
        def traced(each: Any) -> Any:
            return each._trace(values) if isinstance(each, Chain) else values[each] if type(each) is Tensor else each

        value = self.function(*map(traced, self.operands))
        # Floats stay fp32 until they are stored.
        return value.astype(self.dtype) if "bool" in (self.dtype, value.dtype.name) else value


def _empty_like(arrays: Sequence[Tensor], dtype: str) -> Tensor:
    """Of their common shape, and in the memory order of the first that has it, so that neither is read across rows."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    like = next((array for array in arrays if array.shape == shape), None)
    order = range(len(shape)) if like is None else memory_order(like.strides)
    return empty([shape[axis] for axis in order], dtype, arrays[0].device).transpose(inverse(order))


def function_of(node: Node) -> Callable[..., Any]:
    """The node's operator, as a function of its `all_input_nodes`."""

    def function(*operands: Any) -> Any:
        if node.target in CASTS:
            return operands[0].astype(DTYPES[spec(node).dtype])
        values = dict(zip(node.all_input_nodes, operands, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)

    return function


def is_elementwise(node: Node, device: Device) -> bool:
    """Whether the tracer knows the operator with these arguments, which it tells on arrays of no elements."""
    if node.target in CASTS:
        return True
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) or not any(map(spec, node.all_input_nodes)):
        return False
    stand_in = functools.partial(empty, 0, device=device)
    operands = [stand_in(DTYPES[spec(each).dtype]) if spec(each) else 2 for each in node.all_input_nodes]
    try:
        elementwise(function_of(node))(*operands)
    except (UnsupportedError, InvalidArgumentError):
        return False
    return True
