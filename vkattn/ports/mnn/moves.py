"""Launchers of the kernels that only move elements. They take checked, dense tensors, outputs last."""

from vkattn.core.tensor import Tensor
from vkattn.ports.mnn.grid import format_of, quads, run


def rearrange_qkv(
    inputs: tuple[Tensor, Tensor, Tensor],
    outputs: tuple[Tensor, Tensor, Tensor],
    caches: tuple[Tensor, Tensor] | None,
    *,
    value_c4: bool,
    specialize: bool,
) -> None:
    (query, key, value), (query_t, key_t, value_t) = inputs, outputs
    key_cache, value_cache = caches or (None, None)
    batch, q_len, heads, head_dim = query.shape
    _, new_len, kv_heads, _ = key.shape
    run(
        "rearrange_qkv",
        dict(query=query, key=key, value=value, query_t=query_t, key_t=key_t, value_t=value_t)
        | dict(key_cache=key_cache, value_cache=value_cache),
        sum(output.size for output in outputs) // 16,
        sizes=dict(batch=batch, heads=heads, kv_heads=kv_heads, head_dim=head_dim, q_len=q_len, new_len=new_len)
        | dict(max_len=0 if key_cache is None else key_cache.shape[3], padded_dk=query_t.shape[2])
        | dict(padded_q=query_t.shape[3], padded_kv=key_t.shape[3], padded_dv=value_t.shape[3]),
        specialize=specialize,
        switches=dict(query_format=format_of(query), key_format=format_of(key), value_format=format_of(value))
        | dict(save_kv=caches is not None, value_c4=value_c4),
    )


def rearrange_mask(mask: Tensor, mask_padded: Tensor, *, specialize: bool) -> None:
    planes, q_len, mask_len = mask.shape
    _, padded_q, padded_kv = mask_padded.shape
    run(
        "rearrange_mask",
        dict(mask=mask, mask_padded=mask_padded),
        mask_padded.size // 16,
        sizes=dict(mask_batch=planes, q_len=q_len, mask_len=mask_len, padded_q=padded_q, padded_kv=padded_kv),
        specialize=specialize,
        switches=dict(format=format_of(mask)),
    )


def rearrange_mask_shortprefill(mask: Tensor, mask_t: Tensor, *, specialize: bool) -> None:
    planes, q_len, mask_len = mask.shape
    run(
        "rearrange_mask_shortprefill",
        dict(mask=mask, mask_t=mask_t),
        mask_t.size // 16,
        sizes=dict(mask_batch=planes, q_len=q_len, mask_len=mask_len),
        specialize=specialize,
        switches=dict(format=format_of(mask)),
    )


def qkv_transpose_output(
    context_t: Tensor, output: Tensor, *, q_len: int, head_dim: int, attention_c4: bool, specialize: bool
) -> None:
    batch, heads, padded_dv, padded_q = context_t.shape
    run(
        "qkv_transpose_output",
        dict(context_t=context_t, result=output),
        batch * heads * quads(q_len) * quads(head_dim),
        sizes=dict(batch=batch, heads=heads, head_dim=head_dim, q_len=q_len, padded_dv=padded_dv, padded_q=padded_q),
        specialize=specialize,
        switches=dict(format=format_of(output), attention_c4=attention_c4),
    )


def rearrange_q(query: Tensor, query_t: Tensor, *, specialize: bool) -> None:
    batch, q_len, heads, head_dim = query.shape
    run(
        "rearrange_q",
        dict(query=query, query_t=query_t),
        batch * heads * quads(q_len) * quads(head_dim),
        sizes=dict(batch=batch, heads=heads, head_dim=head_dim, q_len=q_len),
        specialize=specialize,
        switches=dict(format=format_of(query)),
    )


def rearrange_k(key: Tensor, key_cache: Tensor, *, past_len: int, prefill: bool, specialize: bool) -> None:
    batch, new_len, kv_heads, head_dim = key.shape
    run(
        "rearrange_k",
        dict(key=key, key_cache=key_cache),
        batch * kv_heads * quads(new_len) * quads(head_dim),
        sizes=dict(batch=batch, kv_heads=kv_heads, head_dim=head_dim)
        | dict(new_len=new_len, past_len=past_len, max_len=key_cache.shape[3]),
        specialize=specialize,
        switches=dict(format=format_of(key), prefill=prefill),
    )


def rearrange_v(
    value: Tensor, value_cache: Tensor, *, past_len: int, prefill: bool, value_c4: bool, specialize: bool
) -> None:
    batch, kv_heads, max_len, head_dim = value_cache.shape
    new_len = value.shape[1] // batch if value_c4 else value.shape[1]
    run(
        "rearrange_v",
        dict(value=value, value_cache=value_cache),
        batch * kv_heads * quads(new_len) * quads(head_dim),
        sizes=dict(batch=batch, kv_heads=kv_heads, head_dim=head_dim)
        | dict(new_len=new_len, past_len=past_len, max_len=max_len),
        specialize=specialize,
        switches=dict(format=format_of(value), prefill=prefill, value_c4=value_c4),
    )


def clear_values(value: Tensor, kv_lens: Tensor) -> None:
    """Zero the tokens of `value` [batch, tokens, heads, depth] from each item's `kv_lens` on."""
    batch, tokens, heads, depth = value.shape
    run(
        "staged_clear_values",
        dict(value=value, kv_lens=kv_lens),
        batch * tokens * quads(heads * depth),
        switches=dict(format=format_of(value)),
        push=dict(batch=batch, tokens=tokens, channels=heads * depth),
    )
