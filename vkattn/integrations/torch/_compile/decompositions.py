"""PyTorch's decompositions into core ATen, but for the operators that the device runs whole."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.nn import functional

aten = torch.ops.aten


@functools.cache
def decompositions() -> dict[Any, Any]:
    more = [aten._native_batch_norm_legit_no_training, aten._native_batch_norm_legit, aten.linalg_vector_norm]
    table = {**core_aten_decompositions(), **get_decompositions(more)}
    for whole in (aten._scaled_dot_product_flash_attention_for_cpu, aten._safe_softmax, aten.silu):
        table.pop(whole.default, None)
    return table | {
        aten.split_with_sizes.default: _split,
        aten.var.correction: _variance,
        aten.index_put.default: _masked_assignment,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }


def _split(x: Any, sizes: Sequence[Any], dim: int = 0) -> list[Any]:
    ends = [0, *itertools.accumulate(sizes)]
    return [aten.slice(x, dim, start, end) for start, end in itertools.pairwise(ends)]


def _variance(
    x: Any, dim: Sequence[int] | None = None, *, correction: float | None = None, keepdim: bool = False
) -> Any:
    if x.dtype not in (torch.float32, torch.float16, torch.bfloat16) or correction not in (None, 0, 1):
        return NotImplemented
    wide, axes = x.float(), dim or list(range(x.ndim))
    squares = (wide - wide.mean(axes, keepdim=True)).square()
    count = math.prod(x.shape[axis] for axis in axes) if x.ndim else 1
    return (squares.sum(axes, keepdim=keepdim) / torch.sym_max(count - (correction != 0), 0)).to(x.dtype)


def _masked_assignment(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    """`x[mask] = number`."""
    mask, *others = indices
    if others or mask is None or mask.dtype != torch.bool or values.ndim or accumulate or values.dtype != x.dtype:
        return NotImplemented
    return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), values, x)


def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """The fast path of `nn.MultiheadAttention`. Its mask hides wherever it is not zero, and type 1 is [B,Lk]."""
    if query.is_nested:
        return NotImplemented
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    )
    scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else query.new_empty(0)


def _encoder_layer(
    x: Any, width: int, heads: int, qkv_weight: Any, qkv_bias: Any, out_weight: Any, out_bias: Any, *rest: Any
) -> Any:
    """The fast path of `nn.TransformerEncoderLayer`."""
    if x.is_nested:
        return NotImplemented
    use_gelu, norm_first, eps = rest[:3]
    first_norm, second_norm, up, down = (rest[start : start + 2] for start in (3, 5, 7, 9))
    mask, mask_type = (*rest[11:], None, None)[:2]

    def self_attention(x: Any) -> Any:
        projections = (qkv_weight, qkv_bias, out_weight, out_bias)
        return _multi_head_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(x: Any) -> Any:
        return functional.linear((functional.gelu if use_gelu else functional.relu)(functional.linear(x, *up)), *down)

    for block, norm in ((self_attention, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x
