"""MNN's seven kernels that pad, transpose and append. They move bits, in fp32 or fp16 storage."""

from collections.abc import Sequence

from vkattn.core.arguments import flag, integer
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.torch_calls import torch_guarded
from vkattn.errors import InvalidArgumentError
from vkattn.integers import round_up
from vkattn.ports.call import PortCall
from vkattn.ports.mnn import moves
from vkattn.ports.mnn.arguments import KEY_CACHE, MASK_DTYPES, VALUE_CACHE, check_qkv, check_room, tile, token_shape


@torch_guarded
def rearrange_qkv(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    key_cache: ArrayLike = None,
    value_cache: ArrayLike = None,
    *,
    tile_q: int = 32,
    tile_kv: int = 32,
    tile_dk: int = 4,
    tile_dv: int = 32,
    value_c4: bool = False,
    specialize: bool = False,
    out: Sequence[ArrayLike] | None = None,
    device: DeviceLike | None = None,
) -> tuple[ArrayLike, ArrayLike, ArrayLike]:
    """Pad `query` [B,Sq,H,D], `key` and `value` [B,S,Hk,D] with zeros for long prefill, and transpose the first two.

    Returns query_t [B,H,Dk,Qp], key_t [B,Hk,Dk,Lp] and value_t [B,Hk,Lp,Dv]. Qp and Lp are Sq and S rounded up to
    `tile_q` and `tile_kv`; Dk and Dv are D rounded up to `tile_dk` and `tile_dv`. Each tile is a multiple of 4.
    Given `key_cache` [B,Hk,D,Lmax] and `value_cache` [B,Hk,Lmax,D], it also fills their first S slots (MNN's SAVE_KV).
    With `value_c4`, `value` is in the C4 layout.
    """
    call = PortCall(device, out, query=query, key=key, value=value, key_cache=key_cache, value_cache=value_cache)
    value_c4 = flag("value_c4", value_c4)
    batch, q_len, heads, new_len, kv_heads, head_dim = check_qkv(call, value_c4)
    dtype = call.dtype("query", "key", "value", "key_cache", "value_cache")
    if "key_cache" in call:
        check_room(0, new_len, call.array("key_cache").shape[3])
    padded_q, padded_kv = round_up(q_len, tile("tile_q", tile_q)), round_up(new_len, tile("tile_kv", tile_kv))
    padded_dk, padded_dv = round_up(head_dim, tile("tile_dk", tile_dk)), round_up(head_dim, tile("tile_dv", tile_dv))
    if out is not None and not (isinstance(out, tuple | list) and len(out) == 3):
        raise InvalidArgumentError(f"out is {type(out).__name__}; pass a tuple of query_t, key_t and value_t")
    outs = out or (None, None, None)
    with call.device.operation():
        query_t = call.output((batch, heads, padded_dk, padded_q), dtype, outs[0])
        key_t = call.output((batch, kv_heads, padded_dk, padded_kv), dtype, outs[1])
        value_t = call.output((batch, kv_heads, padded_kv, padded_dv), dtype, outs[2])
        caches = (call.updated("key_cache"), call.updated("value_cache")) if "key_cache" in call else None
        inputs = call.tensor("query"), call.tensor("key"), call.tensor("value")
        moves.rearrange_qkv(inputs, (query_t, key_t, value_t), caches, value_c4=value_c4, specialize=specialize)
        for cache in caches or ():
            call.result(cache)
        return call.result(query_t), call.result(key_t), call.result(value_t)


@torch_guarded
def rearrange_mask(
    mask: ArrayLike,
    *,
    tile_q: int = 32,
    tile_kv: int = 32,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Pad a float or int32 `mask` [Bm,Sq,Lm] with zeros, to multiples of `tile_q` rows and `tile_kv` columns."""
    call = PortCall(device, out, mask=mask)
    planes, q_len, mask_len = call.shape("mask", "mask_batch", "q_len", "mask_len")
    shape = planes, round_up(q_len, tile("tile_q", tile_q)), round_up(mask_len, tile("tile_kv", tile_kv))
    with call.device.operation():
        mask_padded = call.output(shape, call.dtype("mask", allowed=MASK_DTYPES), out)
        moves.rearrange_mask(call.tensor("mask"), mask_padded, specialize=specialize)
        return call.result(mask_padded)


@torch_guarded
def rearrange_mask_shortprefill(
    mask: ArrayLike, *, specialize: bool = False, out: ArrayLike = None, device: DeviceLike | None = None
) -> ArrayLike:
    """Transpose a float or int32 `mask` [Bm,Sq,Lm] to mask_t [Bm,Lm4,Sq4], padded with zeros to multiples of 4."""
    call = PortCall(device, out, mask=mask)
    planes, q_len, mask_len = call.shape("mask", "mask_batch", "q_len", "mask_len")
    dtype = call.dtype("mask", allowed=MASK_DTYPES)
    with call.device.operation():
        mask_t = call.output((planes, round_up(mask_len, 4), round_up(q_len, 4)), dtype, out)
        moves.rearrange_mask_shortprefill(call.tensor("mask"), mask_t, specialize=specialize)
        return call.result(mask_t)


@torch_guarded
def qkv_transpose_output(
    context_t: ArrayLike,
    *,
    q_len: int,
    head_dim: int,
    attention_c4: bool = False,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Cut [B,q_len,H,head_dim] out of `context_t` [B,H,Dv,Qp], where 4 divides Dv and Qp; as C4 with `attention_c4`."""
    call = PortCall(device, out, context_t=context_t)
    batch, heads, padded_dv, padded_q = call.shape("context_t", "batch", "heads", "padded_dv", "padded_q")
    q_len = integer("q_len", q_len, 1, tile("context_t.shape[3]", padded_q))
    head_dim = integer("head_dim", head_dim, 1, tile("context_t.shape[2]", padded_dv))
    attention_c4 = flag("attention_c4", attention_c4)
    shape = token_shape(batch, q_len, heads, head_dim, attention_c4)
    with call.device.operation():
        output = call.output(shape, call.dtype("context_t"), out)
        source = call.tensor("context_t")
        moves.qkv_transpose_output(
            source, output, q_len=q_len, head_dim=head_dim, attention_c4=attention_c4, specialize=specialize
        )
        return call.result(output)


@torch_guarded
def rearrange_q(
    query: ArrayLike, *, specialize: bool = False, out: ArrayLike = None, device: DeviceLike | None = None
) -> ArrayLike:
    """Transpose `query` [B,Sq,H,D] to query_t [B,H,D,Sq4], with Sq padded by zeros to a multiple of 4."""
    call = PortCall(device, out, query=query)
    batch, q_len, heads, head_dim = call.shape("query", "batch", "q_len", "heads", "head_dim")
    with call.device.operation():
        query_t = call.output((batch, heads, head_dim, round_up(q_len, 4)), call.dtype("query"), out)
        moves.rearrange_q(call.tensor("query"), query_t, specialize=specialize)
        return call.result(query_t)


@torch_guarded
def rearrange_k(
    key: ArrayLike,
    key_cache: ArrayLike,
    *,
    past_len: int = 0,
    prefill: bool | None = None,
    specialize: bool = False,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Write `key` [B,S,Hk,D] into `key_cache` [B,Hk,D,Lmax] from slot `past_len` on, in place, and return the cache.

    `prefill=False` is the decode variant, which takes one token only; by default S decides.
    """
    call = PortCall(device, key_cache=key_cache, key=key)
    max_len = call.shape("key_cache", *KEY_CACHE)[3]
    new_len = call.shape("key", "batch", "new_len", "kv_heads", "head_dim")[1]
    call.dtype("key_cache", "key")
    past_len, prefill = check_room(past_len, new_len, max_len), _variant(prefill, new_len)
    with call.device.operation():
        cache = call.updated("key_cache")
        moves.rearrange_k(call.tensor("key"), cache, past_len=past_len, prefill=prefill, specialize=specialize)
        return call.result(cache)


@torch_guarded
def rearrange_v(
    value: ArrayLike,
    value_cache: ArrayLike,
    *,
    past_len: int = 0,
    prefill: bool | None = None,
    value_c4: bool = False,
    specialize: bool = False,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Write `value` [B,S,Hk,D] into `value_cache` [B,Hk,Lmax,D] from slot `past_len` on, in place; return the cache.

    `prefill` is as in `rearrange_k`. With `value_c4`, `value` is in the C4 layout.
    """
    call = PortCall(device, value_cache=value_cache, value=value)
    batch, kv_heads, max_len, head_dim = call.shape("value_cache", *VALUE_CACHE)
    if value_c4 := flag("value_c4", value_c4):
        new_len = max(1, call.shape("value", "channels / 4", "batch * new_len", 4)[1] // batch)
        call.shape("value", *token_shape(batch, new_len, kv_heads, head_dim, c4=True))
    else:
        new_len = call.shape("value", "batch", "new_len", "kv_heads", "head_dim")[1]
    call.dtype("value_cache", "value")
    past_len, prefill = check_room(past_len, new_len, max_len), _variant(prefill, new_len)
    with call.device.operation():
        cache = call.updated("value_cache")
        moves.rearrange_v(
            call.tensor("value"), cache, past_len=past_len, prefill=prefill, value_c4=value_c4, specialize=specialize
        )
        return call.result(cache)


def _variant(prefill: bool | None, new_len: int) -> bool:
    if prefill is None:
        return new_len > 1
    if not flag("prefill", prefill) and new_len > 1:
        raise InvalidArgumentError(f"prefill is False, but {new_len} tokens are new; the decode variant takes one")
    return bool(prefill)
