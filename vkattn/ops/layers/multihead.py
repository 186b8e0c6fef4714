"""`vkattn.multihead_attention`."""

from typing import Any

from vkattn.core.arguments import check_size, float_array, integer, one_of, result_device
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    DeviceLike,
    deliver,
    dense_on,
    is_whole,
    result_tensor,
)
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.ops.attention import routing
from vkattn.ops.attention.api import KERNELS
from vkattn.ops.attention.arguments import check_options
from vkattn.ops.attention.ported import cross
from vkattn.ops.attention.shapes import check_head_dim
from vkattn.ports.ncnn.project import project

_PROJECTIONS = {"q": "query", "k": "key", "v": "value"}


@torch_guarded
def multihead_attention(
    query: ArrayLike,
    key: ArrayLike = None,
    value: ArrayLike = None,
    *,
    num_heads: int,
    q_weight: ArrayLike,
    k_weight: ArrayLike,
    v_weight: ArrayLike,
    out_weight: ArrayLike,
    q_bias: ArrayLike = None,
    k_bias: ArrayLike = None,
    v_bias: ArrayLike = None,
    out_bias: ArrayLike = None,
    mask: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    out: ArrayLike = None,
    kernel: str = "cross",
    device: DeviceLike | None = None,
) -> Any:
    """ncnn's MultiHeadAttention layer: project the inputs, attend with `num_heads` heads, and project the result.

    The result is [B, Lq, outputs], of the kind and dtype of `query`. Each projection is `x · weightᵀ + bias`, summed
    in fp32 and kept in that dtype. Inputs, weights and biases may each have any float dtype.

    Args:
        query: [B, Lq, qdim]. The batch axis may be left out of all three inputs, and then of the result.
        key: [B, Lk, kdim]; `query` by default.
        value: [B, Lk, vdim]; `key` by default.
        num_heads: It divides E, and the head size is E / num_heads.
        q_weight: [E, qdim]. `k_weight` is [E, kdim], `v_weight` [E, vdim] and `out_weight` [outputs, E].
        q_bias: [E], as are `k_bias` and `v_bias`; `out_bias` is [outputs]. None is no bias.
        mask: Broadcasts to [B, num_heads, Lq, Lk]. Float is added to the scores. Bool hides a key where it is False,
            as in `attention` and unlike in `torch.nn.MultiheadAttention`.
        causal: Hide the keys after each query, the last query being on the last key.
        scale: 1/√(head size) by default.
        out: Receives the result, and is returned. It must not overlap an input.
        kernel: "cross" and "cross_image" run ncnn's shaders. "auto", or any other kernel of `attention`, runs that
            between the projections; "auto" is the fastest.
        device: By default that of the `Tensor`s, or else `default_device()`.
    """
    kernel = one_of("kernel", kernel, KERNELS)
    heads = integer("num_heads", num_heads)
    key = query if key is None else key
    value = key if value is None else value
    required = dict(query=query, key=key, value=value)
    required |= dict(q_weight=q_weight, k_weight=k_weight, v_weight=v_weight, out_weight=out_weight)
    biases = dict(q_bias=q_bias, k_bias=k_bias, v_bias=v_bias, out_bias=out_bias)
    given = required | {name: bias for name, bias in biases.items() if bias is not None}
    arrays = {name: float_array(name, array) for name, array in given.items()}
    batch, q_len, kv_len, embed = _check_shapes(arrays, heads)
    head_dim = embed // heads
    options = check_options((batch, heads, q_len, kv_len), head_dim, mask=mask, causal=causal, scale=scale)

    host_dtype = arrays["query"].dtype
    dtype = device_dtype(host_dtype)
    shape = (*arrays["query"].shape[:-1], arrays["out_weight"].shape[0])
    device = result_device(device, {**arrays, "mask": options.mask}, out, shape, host_dtype, like="query")
    for name, array in arrays.items():
        check_size(name, array, device)

    with device.operation():
        result = result_tensor(out, device, shape, dtype, is_whole)
        if result.size:
            tensors: dict[str, Tensor] = {}
            for name, array in arrays.items():  # self-attention uploads its one input once
                same = next((tensors[other] for other in tensors if given[other] is given[name]), None)
                tensors[name] = dense_on(array, device, name) if same is None else same
            q, k, v, context = (
                Tensor.empty(device, (batch, tokens, heads, head_dim), dtype)
                for tokens in (q_len, kv_len, kv_len, q_len)
            )
            for (prefix, source), target in zip(_PROJECTIONS.items(), (q, k, v), strict=True):
                _project(tensors, prefix, tensors[source], target)
            q, k, v, by_head = (tensor.permute(0, 2, 1, 3) for tensor in (q, k, v, context))
            call = options.call(q, k, v, by_head, None, kv_len)
            if kernel in ("cross", "cross_image") and kv_len:
                cross.run_cross(call, kernel == "cross_image", pack_as_ncnn=True)
            else:
                routing.run(call, kernel)
            _project(tensors, "out", context, result)
        return deliver(result, query, host_dtype, out)


def _check_shapes(arrays: dict[str, Array], heads: int) -> tuple[int, int, int, int]:
    """Returns B, Lq, Lk and E."""
    query, key, value = (arrays[name].shape for name in _PROJECTIONS.values())
    if len(query) not in (2, 3) or query[-1] == 0:
        raise InvalidArgumentError(f"query has shape {query}; pass [batch, tokens, channels] or [tokens, channels]")
    if len(key) != len(query) or key[:-2] != query[:-2] or key[-1] == 0:
        raise InvalidArgumentError(f"key has shape {key}; pass the axes and the batch size of query, which is {query}")
    if value[:-1] != key[:-1] or value[-1] == 0:
        raise InvalidArgumentError(
            f"value has shape {value}; pass the batch size and the tokens of key, which is {key}"
        )
    for name in ("q_weight", "out_weight"):
        if arrays[name].ndim != 2:
            raise InvalidArgumentError(f"{name} has shape {arrays[name].shape}; pass a matrix [outputs, inputs]")
    embed, outputs = arrays["q_weight"].shape[0], arrays["out_weight"].shape[0]
    layers = {"q": (embed, query[-1]), "k": (embed, key[-1]), "v": (embed, value[-1]), "out": (outputs, embed)}
    for prefix, matrix in layers.items():
        for name, wanted in ((f"{prefix}_weight", matrix), (f"{prefix}_bias", matrix[:1])):
            if name in arrays and arrays[name].shape != wanted:
                raise InvalidArgumentError(f"{name} has shape {arrays[name].shape}; the other arrays call for {wanted}")
    if embed % heads:
        raise InvalidArgumentError(f"num_heads is {heads}; it must divide the {embed} rows of q_weight")
    check_head_dim(embed // heads, "q_weight")
    return query[0] if len(query) == 3 else 1, query[-2], key[-2], embed


def _project(tensors: dict[str, Tensor], prefix: str, source: Tensor, target: Tensor) -> None:
    weight = tensors[f"{prefix}_weight"]
    outputs, depth = weight.shape
    tokens = source.size // depth
    project(source.reshape(tokens, depth), weight, tensors.get(f"{prefix}_bias"), target.reshape(tokens, outputs))
