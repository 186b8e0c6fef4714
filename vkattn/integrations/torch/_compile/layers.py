"""Finds products with weights, convolutions, norms and look-ups among ATen's operators."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from vkattn.integrations.torch._compile import operators
from vkattn.integrations.torch._compile.attention import find_fused_attention, find_written_attention
from vkattn.integrations.torch._compile.nodes import (
    CASTS,
    Spec,
    arguments,
    aten,
    erase,
    fits_device,
    insert,
    is_call,
    is_constant,
    is_float,
    reads_storage,
    replace,
    reshaped,
    size_node,
    source,
    spec,
)
from vkattn.ops.linear.formats import MOST_DEPTH

_ADDS = (aten.add.Tensor, aten.add.Scalar)


def find_layers(graph: Graph) -> None:
    """Replace what the device has a layer for by a call of its function in `operators`."""
    for finders in ({aten.bmm.default: find_written_attention}, _FINDERS):
        for node in list(graph.nodes):
            if is_call(node, *finders) and not node._erased and not is_constant(node):
                finders[node.target](node)


def _is_weight(node: Any, depth: Any) -> bool:
    return is_constant(node) and is_float(node) and not (isinstance(depth, int) and depth > MOST_DEPTH)


def _product(node: Node) -> None:
    """mm, addmm, and the bmm with a broadcast weight that `matmul` makes when its input is not contiguous."""
    *added, x, right = node.args
    if not (is_float(node, x, *added) and _is_weight(right, spec(x).shape[-1]) and set(node.kwargs.values()) <= {1}):
        return
    *batch, depth, rows = spec(right).shape
    if batch:
        if batch != [1] and spec(right).strides[0] != 0:
            return
        expanded = source(right, [aten.reshape.default])
        matrix = expanded.args[0] if is_call(expanded, aten.expand.default) else right
        if spec(matrix).shape == spec(expanded).shape[-2:] == (depth, rows):  # one upload serves every batch size
            right = matrix
        else:
            right = insert(node, aten.select.int, (right, 0, 0), Spec((depth, rows), spec(right).dtype))
    if is_call(right, aten.permute.default) and list(right.args[1]) == [1, 0]:
        weight = right.args[0]
    else:
        weight = insert(node, aten.permute.default, (right, [1, 0]), Spec((rows, depth), spec(right).dtype))
    if added and not (is_constant(added[0]) and spec(added[0]).shape == (rows,)):
        product = insert(node, operators.project, [x], spec(node), weights=[weight], biases=[None])
        product.meta["constant"] = False
        replace(node, aten.add.Tensor, product, added[0])
    else:
        replace(node, operators.project, x, weights=[weight], biases=added or [None])


def _convolution(node: Node) -> None:
    given = arguments(node)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if not is_float(node, x, weight) or given["transposed"] or given["groups"] != 1 or not is_constant(bias):
        return
    sizes = spec(weight).shape[2:]
    if _is_weight(weight, math.prod(spec(weight).shape[1:])) and all(isinstance(size, int) for size in sizes):
        lists = [list(given[name]) * (len(sizes) // len(given[name])) for name in ("stride", "padding", "dilation")]
        replace(node, operators.convolve, x, list(zip(sizes, *lists, strict=True)), weights=[weight], biases=[bias])


def _norm(node: Node) -> None:
    """LayerNorm and GroupNorm, unless their statistics are used."""
    norm, index = node.args
    if not is_call(norm, aten.native_layer_norm.default, aten.native_group_norm.default):
        return find_fused_attention(node)
    given = arguments(norm)
    arrays = [given[name] for name in ("input", "weight", "bias")]
    if index == 0 and len(norm.users) == 1 and is_float(node, *filter(None, arrays)) and is_constant(given["eps"]):
        if "group" in given:
            replace(node, operators.normalize_groups, *arrays, given["group"], given["eps"])
        else:
            replace(node, operators.normalize, *arrays, len(given["normalized_shape"]), given["eps"])
    return None


def _rms_norm(node: Node) -> None:
    """x · rsqrt(mean(x²) + eps), and then its product with a weight, each perhaps between casts."""
    for x, other in (node.args, node.args[::-1]):
        if not is_float(node, x, other):
            return
        if (found := _rms_operands(x, other)) and spec(found[0]).dtype == spec(node).dtype:
            replace(node, operators.normalize_rms, found[0], None, found[1])
            return
        norm = x.args[0] if is_call(x, *CASTS) and len(x.users) == 1 else x  # a second cast would be there to round
        if is_call(norm, operators.normalize_rms) and norm.args[1] is None and len(norm.users) == 1:
            rows = norm.args[0]
            if is_call(rows, *CASTS) and spec(rows).dtype == torch.float32 and is_float(rows.args[0]):
                rows = rows.args[0]
            dtypes = {spec(each).dtype for each in (rows, node)}
            if (
                spec(other).shape == spec(rows).shape[-1:]
                and len(dtypes) == 1
                and spec(x).dtype in (*dtypes, torch.float32)
            ):
                replace(node, operators.normalize_rms, rows, other, norm.args[2])
                return


def _rms_operands(x: Node, factor: Node) -> tuple[Node, float] | None:
    """x, or its cast to fp32, and eps, if `factor` is that of an RMSNorm of x."""
    if not (is_call(factor, aten.rsqrt.default) and is_call(total := factor.args[0], *_ADDS)):
        return None
    mean, eps = total.args[:2]
    if not (is_call(mean, aten.mean.dim) and isinstance(eps, float) and eps >= 0 and arguments(total)["alpha"] == 1):
        return None
    given, rank = arguments(mean), len(spec(x).shape)
    squares = given["self"]
    if not (given["keepdim"] and list(given["dim"] or ()) in ([-1], [rank - 1]) and rank):
        return None
    is_power = is_call(squares, aten.pow.Tensor_Scalar) and squares.args[1] == 2
    if not (is_power or (is_call(squares, aten.mul.Tensor) and squares.args[0] is squares.args[1])):
        return None
    base = squares.args[0]
    is_widened = is_call(base, *CASTS) and base.args[0] is x and spec(base).dtype == torch.float32
    return (base, eps) if base is x or is_widened else None


def row_numbers(indices: Sequence[Any], sizes: Sequence[int], wraps: bool) -> Any:
    """The rows that `indices` pick from axes of these sizes, as int32. The device would clamp one that is outside."""
    rows = None
    for index, size in zip(indices, sizes, strict=True):
        values = index.numpy()  # whose reductions start sooner than PyTorch's
        lowest, highest = values.min(), values.max()
        if highest >= size or lowest < (-size if wraps else 0):
            raise IndexError(f"index {highest if highest >= size else lowest} is out of range for a size of {size}")
        index = (index % size if lowest < 0 else index).int()
        rows = index if rows is None else rows * size + index
    return rows


def _look_up(node: Node) -> None:
    """embedding, index_select, and index on adjacent axes. The integers stay on the host, which checks them."""
    x = node.args[0]
    if not (fits_device(node) and fits_device(x) and spec(x).shape):
        return
    if node.target is aten.index.Tensor:
        if reads_storage(node.graph):
            return
        first = next(axis for axis, index in enumerate(node.args[1]) if index is not None)
        indices = list(node.args[1][first:])
    elif node.target is aten.embedding.default:
        first, indices = 0, [node.args[1]]
    else:
        first, indices = node.args[1] % len(spec(x).shape), [node.args[2]]
    if not all(spec(index) and spec(index).dtype in (torch.int32, torch.int64) for index in indices):
        return
    shape, count = spec(node).shape, len(indices)
    sizes = [size_node(node, size) for size in spec(x).shape[first : first + count]]
    ids_shape = shape[first : len(shape) - (len(spec(x).shape) - first - count)]
    if node.target is aten.index_select.default:
        indices = [reshaped(node, indices[0], ids_shape)]
    ids = insert(node, row_numbers, (indices, sizes, node.target is aten.index.Tensor), Spec(ids_shape, torch.int32))
    if node.target is aten.embedding.default and _is_weight(x, spec(x).shape[1]):
        replace(node, operators.look_up, ids, weights=[x])
    else:
        replace(node, operators.take, x, ids, first, count)


def _concatenation(node: Node) -> None:
    """An empty part, such as a new cache, is no reason to stay on the host."""
    parts = [part for part in node.args[0] if not (spec(part) and 0 in spec(part).shape)]
    if is_float(node, *parts) and any(spec(part).dtype == spec(node).dtype for part in parts):
        node.args = (parts, *node.args[1:])


_FINDERS: dict[Any, Callable[[Node], None]] = {
    **dict.fromkeys((aten.mm.default, aten.addmm.default, aten.bmm.default), _product),
    **dict.fromkeys((aten.embedding.default, aten.index_select.default, aten.index.Tensor), _look_up),
    aten.convolution.default: _convolution,
    aten.mul.Tensor: _rms_norm,
    aten.cat.default: _concatenation,
    aten._assert_tensor_metadata.default: erase,
    operator.getitem: _norm,
}
