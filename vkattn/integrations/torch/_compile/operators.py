"""What the device runs, in terms of vkattn's public functions. Each is the target of a node, or stands for one.

All take a `Result`, and then `Tensor`s and numbers. A layer's keyword arguments are constants, and stay nodes: it
asks the `Constants` for the form that it needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from vkattn import Device, QuantizedWeight, Tensor, attention, embedding, empty, layer_norm, linear, rms_norm
from vkattn.integrations.torch._compile.chains import Chain
from vkattn.integrations.torch._compile.constants import Constants
from vkattn.integrations.torch._compile.nodes import COPIES, RESHAPES
from vkattn.integrations.torch._compile.transfers import broadcast

aten = torch.ops.aten
_MATVEC_TOKENS = 4


class Result(NamedTuple):
    """What an operator is to give, and what it has to work with."""

    shape: tuple[int, ...]
    dtype: str
    device: Device
    constants: Constants
    full_precision: bool  # fp32 products keep off the matrix units

    def empty(self) -> Tensor:
        return empty(self.shape, self.dtype, self.device)


def _multiply(result: Result, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, **options: Any) -> Tensor:
    kernel = "auto"
    if result.full_precision and weight.format == "F32":
        kernel = "matvec" if math.prod(x.shape[:-1]) <= _MATVEC_TOKENS else "tiled"
    product: Tensor = linear(x, weight, bias, kernel=kernel, **options)
    return product


def project(
    result: Result,
    x: Tensor,
    residual: Tensor | None = None,
    *,
    weights: Sequence[Node],
    biases: Sequence[Node | None],
    activation: str | None = None,
) -> Tensor:
    """`activation(x @ cat(weights).T + cat(biases)) + residual`. Both arrays may come in any reshape."""
    weight, bias = result.constants.matrix(weights), result.constants.bias(biases, weights)
    rows, depth = weight.shape
    residual = None if residual is None else residual.reshape(-1, rows)
    product = _multiply(result, x.reshape(-1, depth), weight, bias, result_activation=activation, residual=residual)
    return product.reshape(result.shape)


def convolve(
    result: Result,
    x: Tensor,
    steps: Sequence[Sequence[int]],
    *,
    weights: Sequence[Node],
    biases: Sequence[Node | None],
    activation: str | None = None,
) -> Tensor:
    """Gathers each output's patch into a row. `steps` are the size, stride, padding and dilation of each axis."""
    axes = len(steps)
    are_tiles = all(size == stride and (dilation == 1 or size == 1) for size, stride, _, dilation in steps)
    keeps_order = are_tiles and x.strides[-1] == 1 and not any(padding for _, _, padding, _ in steps)
    x = x.transpose(0, *range(2, axes + 2), 1)
    if any(padding for _, _, padding, _ in steps):
        x = _padded(x, [(0, 0), *((padding, padding) for _, _, padding, _ in steps), (0, 0)], 0)
    for number, (size, stride, _, dilation) in enumerate(steps):
        x = _windows(x, 1 + 2 * number, result.shape[2 + number], size, stride, dilation)
    # x is now [batch, outputs, taps, outputs, taps, ..., channels]. A row follows the order of its memory.
    taps, weight_taps = range(2, 2 * axes + 1, 2), range(2, axes + 2)
    row, weight_row = ((-1, *taps), (1, *weight_taps)) if keeps_order else ((*taps, -1), (*weight_taps, 1))
    weight = result.constants.matrix(weights, (0, *weight_row))
    patches = x.transpose(0, *range(1, 2 * axes, 2), *row).reshape(-1, weight.shape[1])
    product = _multiply(result, patches, weight, result.constants.bias(biases, weights), result_activation=activation)
    return product.reshape(result.shape[0], *result.shape[2:], -1).transpose(0, -1, *range(1, axes + 1))


def _windows(x: Tensor, axis: int, count: int, size: int, stride: int, dilation: int) -> Tensor:
    """`axis` as the two axes [count, size]: a view unless the windows overlap or have gaps."""
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    if size == stride and dilation == 1:
        return _along(x, axis, slice(count * size)).reshape(shape)
    windows = empty(shape, x.dtype, x.device)
    for tap in range(size):
        first = tap * dilation
        _along(windows, axis + 1, tap)[...] = _along(x, axis, slice(first, first + (count - 1) * stride + 1, stride))
    return windows


def _padded(x: Tensor, widths: Sequence[Sequence[int]], value: float) -> Tensor:
    """A negative width cuts."""
    x = x[tuple(slice(max(-low, 0), size - max(-high, 0)) for size, (low, high) in zip(x.shape, widths, strict=True))]
    spans = [(max(low, 0), size, max(high, 0)) for size, (low, high) in zip(x.shape, widths, strict=True)]
    padded = empty([sum(span) for span in spans], x.dtype, x.device)
    padded[...] = value
    padded[tuple(slice(low, low + size) for low, size, _ in spans)] = x
    return padded


def _along(x: Tensor, axis: int, index: int | slice) -> Tensor:
    return x[(*[slice(None)] * (axis % x.ndim), index)]


def fused_attention(
    result: Result,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    *,
    scales: Sequence[Any],
    softcap: float | None,
) -> Tensor:
    """[..., L, D] arrays. `scales` are constant (number, power) pairs, whose product multiplies the scores."""
    *batch, heads, queries, width = (1,) * (4 - len(result.shape)) + result.shape
    items = math.prod(batch)
    q, k, v = (x.reshape(items, -1, *x.shape[-2:]) for x in (q, k, v))
    if mask is not None and mask.ndim > 3 and len(batch) > 1:
        mask = broadcast(mask, (*batch, *mask.shape[-3:])).reshape(items, *mask.shape[-3:])
    # Tokens come before heads in memory, as the next projection takes them.
    out = empty((items, queries, heads, width), q.dtype, result.device).swapaxes(1, 2)
    scale = math.prod(float(number) ** power for number, power in map_arg(scales, result.constants.value))
    attention(q, k, v, mask=mask, causal=causal, q_offset=0 if causal else None, scale=scale, softcap=softcap, out=out)
    return out.reshape(result.shape)


def normalize(result: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, axes: int, eps: float) -> Tensor:
    """LayerNorm over the last `axes`."""
    rows = x.reshape(*x.shape[: x.ndim - axes], -1)
    weight, bias = (None if each is None else each.reshape(-1) for each in (weight, bias))
    normalized: Tensor = layer_norm(rows, weight, bias, eps)
    return normalized.reshape(result.shape)


def normalize_groups(
    result: Result, x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> Chain:
    normalized = layer_norm(x.reshape(x.shape[0], groups, -1), eps=eps).reshape(result.shape)
    per_channel = (-1,) + (1,) * (x.ndim - 2)
    affine = (default if each is None else each.reshape(per_channel) for each, default in ((weight, 1), (bias, 0)))
    return Chain(lambda x, weight, bias: x * weight + bias, [normalized, *affine], result.shape, result.dtype)


def normalize_rms(result: Result, x: Tensor, weight: Tensor | None, eps: float) -> Any:
    return rms_norm(x, weight, eps)


def look_up(result: Result, ids: Tensor, *, weights: Sequence[Node]) -> Any:
    """The table has the form that `project` gives it, so a tied output layer shares its memory."""
    rows = embedding(ids, result.constants.matrix(weights))
    return rows if result.dtype == "float32" else Chain(lambda x: x, [rows], result.shape, result.dtype)


def take(x: Any, ids: Any, first: int, count: int) -> Any:
    """In PyTorch. `ids` number the elements of `count` axes from `first`, and their axes take the place of those."""
    rows = x.flatten(first, first + count - 1).index_select(first, ids.flatten())
    return rows.reshape((*x.shape[:first], *ids.shape, *x.shape[first + count :]))


def _take(result: Result, x: Tensor, ids: Tensor, first: int, count: int) -> Tensor:
    if x.dtype == bool:
        return _take(result, x.astype("float32"), ids, first, count).astype("bool")
    others = (*range(first), *range(first + count, x.ndim))
    table = x.transpose(*range(first, first + count), *others).reshape(math.prod(x.shape[first : first + count]), -1)
    rows: Tensor = embedding(ids, table).reshape(*ids.shape, *(x.shape[axis] for axis in others))
    return rows.transpose(*range(ids.ndim, ids.ndim + first), *range(ids.ndim), *range(ids.ndim + first, rows.ndim))


def _sum(result: Result, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None, mean: bool) -> Chain:
    """An axis at a time, as a product with ones, in fp32."""
    axes = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    count = x.size // math.prod(result.shape)
    x = x.astype("float32") if x.dtype == bool else x
    for axis in sorted((axis % x.ndim for axis in axes), reverse=True) if x.ndim else ():
        rows = x.transpose(*(other for other in range(x.ndim) if other != axis), axis)
        x = linear(rows, result.constants.ones(x.shape[axis]), dtype="float32", kernel="matvec")[..., 0]
    return Chain(lambda total: total / count if mean else total, [x.reshape(result.shape)], result.shape, result.dtype)


def _concatenate(result: Result, parts: Sequence[Tensor | Chain], dim: int = 0) -> Tensor:
    if len(parts) == 1 and isinstance(parts[0], Tensor) and parts[0].dtype.name == result.dtype:
        return parts[0]
    joined, start = result.empty(), 0
    for part in parts:
        place = _along(joined, dim, slice(start, start + part.shape[dim]))
        if isinstance(part, Chain) and part.dtype == result.dtype:
            part.run(place)
        else:
            place[...] = part.run() if isinstance(part, Chain) else part
        start += part.shape[dim]
    return joined


def _slice(result: Result, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return _along(x, dim, slice(start, end, step))


def _select(result: Result, x: Tensor, dim: int, index: int) -> Tensor:
    return _along(x, dim, index)


def _scatter(view: Callable[..., Tensor], result: Result, x: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
    changed = x.copy()
    view(result, changed, *args, **kwargs)[...] = values
    return changed


def _pad(result: Result, x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    pairs = [widths[start : start + 2] for start in range(0, len(widths), 2)]
    return _padded(x, [*[(0, 0)] * (x.ndim - len(pairs)), *reversed(pairs)], value)


def _repeat(result: Result, x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = (1,) * (len(counts) - x.ndim) + x.shape
    spread = x.reshape([size for each in shape for size in (1, each)])
    return broadcast(spread, [size for pair in zip(counts, shape, strict=True) for size in pair]).reshape(result.shape)


def _flip(result: Result, x: Tensor, dims: Sequence[int]) -> Tensor:
    return functools.reduce(lambda x, axis: _along(x, axis, slice(None, None, -1)), dims if x.ndim else (), x)


def _copy(result: Result, _: Tensor, values: Tensor, non_blocking: bool = False) -> Chain:
    return Chain(lambda x: x, [values], result.shape, result.dtype)


REDUCTIONS = {
    **dict.fromkeys((aten.mean.dim, aten.mean.default), functools.partial(_sum, mean=True)),
    **dict.fromkeys((aten.sum.dim_IntList, aten.sum.default), functools.partial(_sum, mean=False)),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), functools.partial(_sum, mean=False)),
}
# Those that are worth a trip to the device by themselves.
LAYERS: set[Callable[..., Any]] = {
    project,
    convolve,
    fused_attention,
    normalize,
    normalize_groups,
    normalize_rms,
    look_up,
}
OPERATORS: dict[Any, Callable[..., Any]] = {
    **{layer: layer for layer in LAYERS},
    **REDUCTIONS,
    **dict.fromkeys(COPIES | RESHAPES, lambda result, x, *_, **__: x.reshape(result.shape)),
    take: _take,
    aten.permute.default: lambda result, x, dims: x.transpose(dims),
    aten.expand.default: lambda result, x, *_, **__: broadcast(x, result.shape),
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
    aten.slice_scatter.default: functools.partial(_scatter, _slice),
    aten.select_scatter.default: functools.partial(_scatter, _select),
    aten.cat.default: _concatenate,
    aten.constant_pad_nd.default: _pad,
    aten.repeat.default: _repeat,
    aten.flip.default: _flip,
    aten.copy.default: _copy,
}
