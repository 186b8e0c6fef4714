"""MNN's five matrix products, in fp32 or fp16 storage. Sums are fp32. Query head h reads KV head h // (H/Hk)."""

from typing import Literal

from vkattn.core.arguments import flag, integer, one_of, softmax_scale
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.torch_calls import torch_guarded
from vkattn.errors import InvalidArgumentError
from vkattn.integers import round_up
from vkattn.ports.call import PortCall
from vkattn.ports.mnn import arguments, products
from vkattn.ports.mnn.arguments import KEY_CACHE, VALUE_CACHE, MaskMode


@torch_guarded
def matmul_qk_div_mask_prefill(
    query_t: ArrayLike,
    key_cache: ArrayLike,
    mask_t: ArrayLike = None,
    *,
    q_len: int,
    kv_len: int,
    scale: float | None = None,
    mask_mode: MaskMode | None = None,
    mask_len: int | None = None,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Masked scores [B,H,kv_len,Sq4] of `query_t` [B,H,D,Sq4] and the first `kv_len` keys of `key_cache` [B,Hk,D,Lmax].

    `scale` multiplies, and defaults to 1/sqrt(D). `mask_t` [1 or B,Lm4,Sq4] comes from `rearrange_mask_shortprefill`
    and covers the last `mask_len` keys, by default all. `mask_mode` defaults to "add" for a float mask, "set" for an
    int32 one and "causal" for none. A hidden score is the storage type's lowest finite value. Columns from `q_len` on
    are unspecified.
    """
    call = PortCall(device, out, query_t=query_t, key_cache=key_cache, mask_t=mask_t)
    batch, heads, head_dim, columns = call.shape("query_t", "batch", "heads", "head_dim", "padded_q")
    q_len, kv_len = arguments.check_columns("query_t", columns, q_len), _key_count(call, heads, kv_len)
    dtype = call.dtype("query_t", "key_cache")
    mode = arguments.mask_mode_of(call, "mask_t", mask_mode, dtype, batch)
    mask_len = kv_len if mask_len is None else integer("mask_len", mask_len, int("mask_t" in call), kv_len)
    planes = call.shape("mask_t", "mask_batch", round_up(mask_len, 4), "padded_q")[0] if "mask_t" in call else 1
    scale = softmax_scale(scale, head_dim)
    scoring = products.Scoring(scale, mode, arguments.lowest(dtype), mask_batch=planes, mask_len=mask_len)
    with call.device.operation():
        scores = call.output((batch, heads, kv_len, columns), dtype, out)
        queries, keys = call.tensor("query_t"), call.tensor("key_cache")
        mask = call.tensor("mask_t") if "mask_t" in call else None
        products.qk_prefill(queries, keys, mask, scores, scoring, diagonal=kv_len - q_len, specialize=specialize)
        return call.result(scores)


@torch_guarded
def matmul_qk_decode(
    query: ArrayLike,
    key_cache: ArrayLike,
    *,
    kv_len: int,
    scale: float | None = None,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Scores [B,H,kv_len] of `query` [B,H,D] and `key_cache` [B,Hk,D,Lmax]. `scale` defaults to 1/sqrt(D)."""
    call = PortCall(device, out, query=query, key_cache=key_cache)
    batch, heads, head_dim = call.shape("query", "batch", "heads", "head_dim")
    kv_len, scale = _key_count(call, heads, kv_len), softmax_scale(scale, head_dim)
    with call.device.operation():
        scores = call.output((batch, heads, kv_len), call.dtype("query", "key_cache"), out)
        products.qk_decode(call.tensor("query"), call.tensor("key_cache"), scores, scale=scale, specialize=specialize)
        return call.result(scores)


@torch_guarded
def matmul_qkv_prefill(
    probs: ArrayLike,
    value_cache: ArrayLike,
    *,
    q_len: int,
    attention_c4: bool = False,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """[B,q_len,H,D] from `probs` [B,H,L,Sq4] and `value_cache` [B,Hk,Lmax,D]; in the C4 layout with `attention_c4`."""
    call = PortCall(device, out, probs=probs, value_cache=value_cache)
    batch, heads, kv_len, columns = call.shape("probs", "batch", "heads", "kv_len", "padded_q")
    q_len, head_dim = arguments.check_columns("probs", columns, q_len), _value_depth(call, heads, kv_len)
    attention_c4 = flag("attention_c4", attention_c4)
    shape = arguments.token_shape(batch, q_len, heads, head_dim, attention_c4)
    with call.device.operation():
        output = call.output(shape, call.dtype("probs", "value_cache"), out)
        weights, values = call.tensor("probs"), call.tensor("value_cache")
        products.qkv_prefill(weights, values, output, q_len=q_len, attention_c4=attention_c4, specialize=specialize)
        return call.result(output)


@torch_guarded
def matmul_qkv_decode_b4(
    probs: ArrayLike,
    value_cache: ArrayLike,
    *,
    unroll: Literal[4, 8] = 8,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """[B,H,D] from `probs` [B,H,L] and `value_cache` [B,Hk,Lmax,D]: 4 channels an invocation, `unroll` keys a step."""
    return _qkv_decode(PortCall(device, out, probs=probs, value_cache=value_cache), 4, unroll, specialize, out)


@torch_guarded
def matmul_qkv_decode_b8(
    probs: ArrayLike,
    value_cache: ArrayLike,
    *,
    unroll: Literal[4, 8] = 8,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """[B,H,D] from `probs` [B,H,L] and `value_cache` [B,Hk,Lmax,D]: 8 channels an invocation, `unroll` keys a step."""
    return _qkv_decode(PortCall(device, out, probs=probs, value_cache=value_cache), 8, unroll, specialize, out)


def _qkv_decode(call: PortCall, channels: int, unroll: int, specialize: bool, out: ArrayLike) -> ArrayLike:
    batch, heads, kv_len = call.shape("probs", "batch", "heads", "kv_len")
    head_dim, unroll = _value_depth(call, heads, kv_len), one_of("unroll", unroll, (4, 8))
    with call.device.operation():
        output = call.output((batch, heads, head_dim), call.dtype("probs", "value_cache"), out)
        weights, values = call.tensor("probs"), call.tensor("value_cache")
        products.qkv_decode(weights, values, output, channels=channels, unroll=unroll, specialize=specialize)
        return call.result(output)


def _key_count(call: PortCall, heads: int, kv_len: int) -> int:
    _, kv_heads, _, max_len = call.shape("key_cache", *KEY_CACHE)
    arguments.check_groups(heads, kv_heads)
    return integer("kv_len", kv_len, 1, max_len)


def _value_depth(call: PortCall, heads: int, kv_len: int) -> int:
    _, kv_heads, max_len, head_dim = call.shape("value_cache", *VALUE_CACHE)
    arguments.check_groups(heads, kv_heads)
    if kv_len > max_len:
        raise InvalidArgumentError(f"probs has {kv_len} keys, but value_cache has {max_len} slots; pass a larger cache")
    return head_dim
