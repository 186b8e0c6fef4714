"""`vkattn.scaled_dot_product_attention`: PyTorch's shapes and conventions, as views for `attention`."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from vkattn.core.arguments import check_broadcast, flag, float_array
from vkattn.core.arrays import Array, ArrayLike, common_device, deliver, refuse_host_result_in_capture
from vkattn.core.host_arrays import causal_mask
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import autocast, forward_only, refuse_dropout
from vkattn.dtypes import device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.ops.attention.api import attention

# By the names that `attention` gives them: q, k, v, out and perhaps mask. All have the same number of axes.
Operands = dict[str, Any]


def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention` for inference, on NumPy arrays and `Tensor`s too.

    The result is [..., L, Ev], of the kind and dtype of `query`. Inputs may require grad, but backward raises.

    Args:
        query: [..., L, E]. The leading axes of query, key and value broadcast together.
        key: [..., S, E].
        value: [..., S, Ev].
        attn_mask: Broadcasts to [..., L, S]. Bool hides a key where it is False; any float type is added to the scores.
            A `torch.nn.attention.bias.CausalBias` is applied with no mask in memory.
        dropout_p: Must be 0.
        is_causal: Query i sees the keys 0 to i, whatever L and S are. It combines with `attn_mask`.
        scale: 1/√E by default.
        enable_gqa: Axis −3 holds heads, and key and value may each have any number that divides the query's.
    """
    refuse_dropout(dropout_p, "dropout_p")
    given = (autocast(query), autocast(key), autocast(value), attn_mask, is_causal, scale, enable_gqa)
    return forward_only("vkattn.scaled_dot_product_attention", lambda: _compute(*given), *given)


def _compute(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Any:
    causal, grouped = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    given = dict(query=query, key=key, value=value)
    arrays = {name: float_array(name, array) for name, array in given.items()}
    q_offset = _causal_offset(attn_mask, arrays)
    if q_offset is None and attn_mask is not None:
        arrays["attn_mask"] = float_array("attn_mask", attn_mask, is_mask=True)
    if causal:
        q_offset = min(q_offset or 0, 0)
    _check_dtypes(arrays)
    leading = _leading_axes(arrays, grouped)
    device, dtype = common_device(None, arrays), arrays["query"].dtype
    refuse_host_result_in_capture(device, "query", query)
    with device.operation():
        shape = (*leading, arrays["query"].shape[-2], arrays["value"].shape[-1])
        result = Tensor.empty(device, shape, device_dtype(dtype))
        for batch in _batches(_broadcast(arrays, result)) if result.size else ():
            for call in _equal_groups(batch):
                attention(**call, causal=q_offset is not None, q_offset=q_offset, scale=scale)
        return deliver(result, query, dtype)


def _causal_offset(attn_mask: ArrayLike, arrays: dict[str, Array]) -> int | None:
    """The `q_offset` of a `CausalBias`. As in PyTorch, one that starts at the top left serves any lengths."""
    causal = causal_mask(attn_mask)
    lengths = arrays["query"].shape[-2:-1] + arrays["key"].shape[-2:-1]
    return causal.offset if causal and (causal.offset == 0 or lengths == (causal.queries, causal.keys)) else None


def _check_dtypes(arrays: dict[str, Array]) -> None:
    dtype = arrays["query"].dtype
    for name, array in arrays.items():
        if name != "attn_mask" and array.dtype != dtype:
            raise InvalidArgumentError(f"{name} is {array.dtype} and query is {dtype}; convert them to one dtype")


def _leading_axes(arrays: dict[str, Array], grouped: bool) -> Shape:
    """The result's axes before the last two."""
    q, k, v = (arrays[name].shape for name in ("query", "key", "value"))
    shapes = f"query is {q}, key {k} and value {v}"
    if min(len(q), len(k), len(v)) < 2 + grouped:
        raise InvalidArgumentError(f"{shapes}; each needs the axes [..., {'heads, ' * grouped}tokens, head size]")
    if q[-1] != k[-1] or k[-2] != v[-2]:
        raise InvalidArgumentError(f"{shapes}; key needs query's last axis, and as many tokens as value")
    outer = [q[:-2], k[:-2], v[:-2]]
    if grouped:
        if any(q[-3] % heads if heads else q[-3] for heads in (k[-3], v[-3])):
            raise InvalidArgumentError(f"{shapes}; the heads of key and of value must divide query's {q[-3]}")
        outer = [(*axes[:-1], q[-3]) for axes in outer]
    try:
        leading = np.broadcast_shapes(*outer)
    except ValueError:
        advice = "" if grouped else " (for grouped heads, pass enable_gqa=True)"
        raise InvalidArgumentError(f"{shapes}; all axes but the last two must broadcast together{advice}") from None
    if "attn_mask" in arrays:
        check_broadcast("attn_mask", arrays["attn_mask"].shape, (*leading, q[-2], k[-2]), "the scores'")
    return leading


def _broadcast(arrays: dict[str, Array], result: Tensor) -> Operands:
    """Views with the same batch axes, at least one. Key and value keep their own number of heads."""
    *batch, heads, queries, _ = (1,) * (4 - result.ndim) + result.shape

    def expand(array: Array, last: Shape) -> Array:
        shape = (*batch, *last)
        return array.broadcast_to(shape) if isinstance(array, Tensor) else np.broadcast_to(array, shape)

    q, k, v = arrays["query"], arrays["key"], arrays["value"]
    operands = {"q": expand(q, (heads, *q.shape[-2:])), "out": expand(result, (heads, *result.shape[-2:]))}
    operands |= {name: expand(array, (1, *array.shape)[-3:]) for name, array in (("k", k), ("v", v))}
    if "attn_mask" in arrays:
        operands["mask"] = expand(arrays["attn_mask"], (heads, queries, k.shape[-2]))
    return operands


def _batches(operands: Operands) -> Iterator[Operands]:
    """Calls with one batch axis: two axes become one if every stride allows it, or else the shorter is walked."""
    if operands["q"].ndim == 4:
        yield operands
        return
    first, second = operands["q"].shape[:2]
    if all(array.strides[0] == second * array.strides[1] for array in operands.values()):
        yield from _batches({name: _merged(array) for name, array in operands.items()})
        return
    axis = int(second < first)
    for index in range(min(first, second)):
        yield from _batches({name: _select(array, axis, index) for name, array in operands.items()})


def _equal_groups(operands: Operands) -> Iterator[Operands]:
    """Calls in which key and value have the same number of heads."""
    key_heads, value_heads = operands["k"].shape[1], operands["v"].shape[1]
    parts = 1 if key_heads == value_heads else math.lcm(key_heads, value_heads)
    for part in range(parts):
        yield {name: _heads(array, part, parts) for name, array in operands.items()}


def _heads(array: Array, part: int, parts: int) -> Array:
    start, count = part * array.shape[1] // parts, max(array.shape[1] // parts, 1)
    return array.narrow(1, start, count) if isinstance(array, Tensor) else array[:, start : start + count]


def _merged(array: Array) -> Array:
    shape = (array.shape[0] * array.shape[1], *array.shape[2:])
    return array.view(shape, array.strides[1:]) if isinstance(array, Tensor) else array.reshape(shape)


def _select(array: Array, axis: int, index: int) -> Array:
    if not isinstance(array, Tensor):
        return array[:, index] if axis else array[index]
    shape, strides = (sizes[:axis] + sizes[axis + 1 :] for sizes in (array.shape, array.strides))
    return array.view(shape, strides, index * array.strides[axis])
