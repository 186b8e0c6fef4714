"""Finds attention: PyTorch's fused operator, and softmax(q kᵀ) v as a model writes it out."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from vkattn.integrations.torch._compile.nodes import (
    CASTS,
    COPIES,
    RESHAPES,
    VIEWS,
    Spec,
    arguments,
    aten,
    erase,
    fits_device,
    insert,
    is_call,
    is_constant,
    is_float,
    reshaped,
    size_node,
    source,
    spec,
)
from vkattn.integrations.torch._compile.operators import fused_attention
from vkattn.ops.attention.shapes import MOST_HEAD_DIM

_POWERS = {aten.mul.Tensor: 1, aten.mul.Scalar: 1, aten.div.Tensor: -1, aten.div.Scalar: -1}
_SCALARS = (aten.scalar_tensor.default, aten.full.default, aten.full_like.default)
# A score that is replaced by this or less counts for nothing, unless its whole row is. Added to a score, the second
# swallows it.
_HIDING_FILL, _SWALLOWING_TERM = -1e4, -1e30

Scales = list[tuple[Any, float]]  # numbers, each with its power


def find_fused_attention(node: Node) -> None:
    """`node` takes an item of a tuple."""
    fused, index = node.args
    if not (is_call(fused, aten._scaled_dot_product_flash_attention_for_cpu.default) and index == 0):
        return
    given = arguments(fused)
    q, k, v, mask, scale = (given[name] for name in ("query", "key", "value", "attn_mask", "scale"))
    if len(fused.users) > 1 or given["dropout_p"] or not (_suit(q, k, v) and is_constant(scale)):
        return
    if (mask is None or fits_device(mask)) and spec(q).shape[0] == spec(k).shape[0] == spec(v).shape[0]:
        scales: Scales = [(size_node(node, spec(q).shape[-1]), -0.5) if scale is None else (scale, 1)]
        _attend(node, spec(node), q, k, v, mask, given["is_causal"], scales)


def find_written_attention(node: Node) -> None:
    """`node` is a bmm. Between the first product and the softmax may come scales, a softcap, added terms and fills."""
    weights, v = node.args
    softmax = _sole_source(weights)
    if not is_call(softmax, aten._softmax.default, aten._safe_softmax.default) or not is_float(node, softmax):
        return
    _, queries, keys = spec(weights).shape
    if spec(softmax).shape[-2:] != (queries, keys) or softmax.args[1] not in (-1, len(spec(softmax).shape) - 1):
        return
    found = _steps_to_product(softmax.args[0], (queries, keys))
    if found is None or len(softmax.users) > 1:
        return
    product, steps = found
    q, transposed = product.args
    if all(_is_widened(each, spec(v).dtype) for each in product.args):  # as `baddbmm` does to 16-bit arrays
        q, transposed = q.args[0], transposed.args[0]
    steps, softcap = _without_softcap(steps)
    if any(step.target is aten.tanh.default for step, _ in steps):
        return
    if not _suit(q, v) or not is_float(transposed):
        return
    # The terms broadcast to the shape that the scores have where they are applied, so that must be one shape.
    shapes = {spec(step).shape[:-2] for step, _ in steps if step.target not in _POWERS}
    if len(shapes) > 1 or not _fills_can_be_added(steps):
        return
    leading = list(shapes.pop() if shapes else _leading_axes(q))

    def unfolded(x: Node) -> Node:
        return reshaped(node, x, (*leading, *spec(x).shape[1:]))

    rank, k = len(leading) + 2, unfolded(transposed)
    swapped = Spec((*leading, keys, spec(q).shape[-1]), spec(q).dtype)
    k = insert(node, aten.permute.default, (k, [*range(rank - 2), rank - 1, rank - 2]), swapped)
    scales: Scales = [(operand, _POWERS[step.target]) for step, operand in steps if step.target in _POWERS]
    result = Spec((*leading, *spec(node).shape[1:]), spec(node).dtype)
    _attend(node, result, unfolded(q), k, unfolded(v), _term(node, steps), False, scales, softcap)


def _suit(*arrays: Node) -> bool:
    widths = [spec(array).shape[-1] for array in arrays] if is_float(*arrays) else [math.inf]
    fits = all(not isinstance(width, int | float) or width <= MOST_HEAD_DIM for width in widths)
    return fits and len({spec(array).dtype for array in arrays}) == 1


def _is_widened(node: Node, dtype: Any) -> bool:
    """From `dtype` to fp32, which the device's attention sums in anyway."""
    is_cast = is_call(node, *CASTS) and is_float(node, node.args[0])
    return is_cast and (spec(node.args[0]).dtype, spec(node).dtype) == (dtype, torch.float32)


def _sole_source(node: Node) -> Node:
    """Back through what changes neither the order of the elements nor more than their rounding."""
    while len(node.users) == 1 and is_float(node) and is_call(node, *COPIES, *RESHAPES, *CASTS, aten.expand.default):
        before = node.args[0]
        if not is_float(before) or (node.target is aten.expand.default and spec(before).shape != spec(node).shape):
            break
        node = before
    return node


def _leading_axes(folded: Node) -> Sequence[Any]:
    """Those that `matmul` made one, if they can still be seen. They let q, k and v stay views."""
    before = folded.args[0] if is_call(folded, aten.reshape.default) else folded
    shape: Sequence[Any] = spec(before if spec(before).shape[-2:] == spec(folded).shape[1:] else folded).shape
    return shape[:-2]


def _steps_to_product(scores: Node, last_axes: tuple[Any, Any]) -> tuple[Node, list[tuple[Node, Any]]] | None:
    """The bmm that `scores` come from, and in order each operator since then, with its other operand."""
    node = _sole_source(scores)
    if is_constant(node) or not is_float(node) or len(node.users) > 1 or spec(node).shape[-2:] != last_axes:
        return None
    if is_call(node, aten.bmm.default):
        return node, []
    ways: list[tuple[Any, Any]] = []  # which operand may be the scores, and the other
    if is_call(node, *_POWERS) and _is_number(node.args[1]):
        ways = [node.args]
    elif is_call(node, aten.tanh.default):
        ways = [(node.args[0], None)]
    elif is_call(node, aten.add.Tensor) and arguments(node)["alpha"] == 1:
        ways = [way for way in (node.args, node.args[::-1]) if fits_device(way[1])]
    elif is_call(node, aten.where.self):
        pairs = (node.args[1:], node.args[:0:-1])
        ways = [(kept, fill) for kept, other in pairs if (fill := _scalar(other)) is not None and fill <= _HIDING_FILL]
    for inner, operand in ways:
        if spec(inner) and spec(inner).shape == spec(node).shape and (found := _steps_to_product(inner, last_axes)):
            return found[0], [*found[1], (node, operand)]
    return None


def _without_softcap(steps: list[tuple[Node, Any]]) -> tuple[list[tuple[Node, Any]], float | None]:
    """c · tanh(s) is the scores c · s, capped at c. Only scales may come before it, and only terms after."""
    count = next((count for count, (step, _) in enumerate(steps) if step.target not in _POWERS), len(steps))
    if len(steps) < count + 2 or steps[count][0].target is not aten.tanh.default:
        return steps, None
    (step, cap), *terms = steps[count + 1 :]
    is_cap = _POWERS.get(step.target) == 1 and isinstance(cap, int | float) and cap > 0
    if not is_cap or any(step.target in _POWERS for step, _ in terms):
        return steps, None
    return [*steps[:count], *steps[count + 1 :]], cap


def _fills_can_be_added(steps: Sequence[tuple[Node, Any]]) -> bool:
    """In a row that is wholly filled, a fill such as −10,000 competes with other terms, unlike the lowest float."""
    terms = [(step, operand) for step, operand in steps if step.target not in _POWERS]
    fills = [(step, fill) for step, fill in terms if step.target is aten.where.self]
    are_lowest = all(fill <= max(_SWALLOWING_TERM, torch.finfo(spec(step).dtype).min) for step, fill in fills)
    return are_lowest or (len(terms) == 1 and terms[0][0] is steps[-1][0])


def _is_number(value: Any) -> bool:
    """A constant one, which may be a tensor of no axes."""
    return is_constant(value) and (spec(value) is None or spec(value).shape == ())


def _scalar(node: Node) -> float | None:
    """The number that a tensor is filled with, if the graph spells it out."""
    value, origin = None, source(node, {*COPIES, *CASTS, aten.lift_fresh_copy.default})
    if is_call(origin, *_SCALARS):
        value = origin.args[origin.target is not aten.scalar_tensor.default]
    elif origin.op == "get_attr" and is_constant(origin) and spec(origin).shape == ():
        value = operator.attrgetter(origin.target)(origin.graph.owning_module).item()
    return value if isinstance(value, int | float) and is_float(node) and spec(origin).dtype.is_floating_point else None


def _term(before: Node, steps: Sequence[tuple[Node, Any]]) -> Node | None:
    """What the steps add to the scaled product: what they make of a product of 0, in fp32."""
    term: Any = None
    for step, operand in steps:
        if step.target is aten.add.Tensor and term is None:
            term = operand
        elif step.target is aten.where.self:
            condition, fills_true = step.args[0], _scalar(step.args[1]) == operand
            kept = _filled(before, 0.0) if term is None else term
            fill = _filled(before, min(operand, _SWALLOWING_TERM))
            term = _combined(before, step.target, condition, *((fill, kept) if fills_true else (kept, fill)))
        elif term is not None:
            term = _combined(before, step.target, _combined(before, aten._to_copy.default, term), operand)
    if term is not None and spec(term).dtype == torch.bool:  # it is added, and hides nothing
        term = _combined(before, aten._to_copy.default, term)
    return term


def _filled(before: Node, value: float) -> Node:
    return insert(before, aten.full.default, ([], value), Spec((), torch.float32), dtype=torch.float32)


def _combined(before: Node, target: Any, *operands: Any) -> Node:
    """An element-wise operator with an fp32 result."""
    shapes = [spec(operand).shape for operand in operands if spec(operand)]
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    result = Spec(tuple(next((size for size in sizes if size != 1), 1) for sizes in axes), torch.float32)
    if target is aten._to_copy.default:
        return insert(before, target, operands, result, dtype=torch.float32)
    wide = [_combined(before, aten._to_copy.default, each) if is_float(each) else each for each in operands]
    return insert(before, target, wide, result)


def _attend(
    old: Node,
    result: Spec,
    q: Node,
    k: Node,
    v: Node,
    mask: Any,
    causal: bool,
    scales: Scales,
    softcap: float | None = None,
) -> None:
    if is_call(mask, aten.where.self) and list(map(_scalar, mask.args[1:])) == [0, -math.inf]:
        mask = mask.args[0]
    keys, values = _without_repeated_heads(k), _without_repeated_heads(v)
    if keys and values and spec(keys).shape[:-1] == spec(values).shape[:-1]:
        k, v = keys, values
    new = insert(old, fused_attention, (q, k, v, mask, causal), result, scales=scales, softcap=softcap)
    new.meta["constant"] = False
    folded = new if result.shape == spec(old).shape else reshaped(old, new, spec(old).shape)
    folded.meta["spec"] = spec(old)
    old.replace_all_uses_with(folded)
    erase(old)
    new.update_kwarg("scales", [*scales, *_take_scale(new, 0), *_take_scale(new, 1)])


def _take_scale(attention: Node, position: int) -> Scales:
    """Remove a product of q or k with a number, which would cost a dispatch, and return that number."""
    user, node = attention, attention.args[position]
    if attention.args.count(node) > 1:
        return []
    while is_call(node, *VIEWS) and len(node.users) == 1:
        user, node = node, node.args[0]
    if not (is_call(node, *_POWERS) and len(node.users) == 1 and is_float(node.args[0])):
        return []
    if not (isinstance(node.args[1], float) and 0 < abs(node.args[1]) < math.inf):
        return []
    user.replace_input_with(node, node.args[0])
    scales = [(node.args[1], float(_POWERS[node.target]))]
    erase(node)
    return scales


def _without_repeated_heads(node: Node) -> Node | None:
    """[B,Hk,L,D], if `node` repeats each of those heads in turn for grouped queries."""
    expanded = source(node, COPIES | RESHAPES)
    if not (is_call(expanded, aten.expand.default) and len(spec(node).shape) == 4 and len(spec(expanded).shape) == 5):
        return None
    batch, heads, _, *last = spec(expanded).shape
    original = source(expanded.args[0], COPIES | {aten.unsqueeze.default})
    shapes = spec(original).shape, spec(expanded.args[0]).shape
    is_repeat = shapes == ((batch, heads, *last), (batch, heads, 1, *last))
    return original if is_repeat and (spec(node).shape[0], *spec(node).shape[2:]) == (batch, *last) else None
