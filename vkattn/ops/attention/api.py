"""`vkattn.attention`."""

from typing import Any

import numpy as np

from vkattn.core.arguments import check_size, flag, float_array, head_major, one_of, result_device
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    DeviceLike,
    deliver,
    refuse_host_result_in_capture,
    resident_qkv,
    result_tensor,
)
from vkattn.core.prepared import remembered
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.ops.attention import routing
from vkattn.ops.attention.arguments import Options, check_options
from vkattn.ops.attention.functions import Traced, UserFunction, traced
from vkattn.ops.attention.keywords import refuse_keywords
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, ROUTES
from vkattn.ops.attention.shapes import check_pages, check_qkv, check_table

KERNELS = ("auto", *ROUTES)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike = None,
    bias: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    q_offset: ArrayLike = None,
    kv_lens: ArrayLike = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike = None,
    alibi_slopes: ArrayLike = None,
    block_table: ArrayLike = None,
    score_mod: UserFunction = None,
    mask_mod: UserFunction = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    out: ArrayLike = None,
    kernel: str = "auto",
    device: DeviceLike | None = None,
    **unknown: object,
) -> Any:
    """softmax(scale · q kᵀ + terms) v, with fp32 sums.

    Arrays are NumPy arrays, CPU PyTorch tensors or `Tensor`s, and the result has the kind and dtype of `q`. A call on
    `Tensor`s does not wait for the device. A query that sees no key gives zeros.

    Args:
        q: [B,H,Lq,D] in float32, float16 or bfloat16. float64 is computed in float32.
        k: [B,Hk,Lk,D] in the same dtype. Hk divides H, and head h reads KV head h // (H/Hk).
        v: [B,Hk,Lk,Dv], likewise. D and Dv are from 1 to 576.
        mask: Broadcasts to [B,H,Lq,Lk]. Bool hides a key where it is False; float is added to the scores.
        bias: Broadcasts likewise, and is added to the scores. Only −∞ hides a key.
        causal: Hide the keys after the query's position.
        scale: 1/√D by default.
        q_offset: Query i is at position `q_offset` + i. An int or one per item; by default the last query sits on the
            item's last key. PyTorch's `is_causal` is `q_offset=0`.
        kv_lens: Each item's number of keys. The slots after them may hold anything.
        window: (left, right) keeps the keys from position − left to position + right. None is no bound.
        softcap: c turns a scaled score s into c·tanh(s/c), before anything is added.
        sinks: [H]: one more logit per head in the denominator, with no value.
        alibi_slopes: [H] or [B,H]: adds −slope·|position − key| to the scores.
        block_table: Integers [B, pages per item]. k and v are then pools [pages,Hk,page_size,D], which may be of
            another dtype than q, and `kv_lens` is required.
        score_mod: FlexAttention's `score_mod(score, b, h, q_idx, kv_idx)`, on operators and the functions of NumPy or
            PyTorch. It gets the scaled product, before the other options. `q_idx` counts from 0.
        mask_mod: Likewise `mask_mod(b, h, q_idx, kv_idx)`, which is True for a visible key. Tiles of keys that it
            hides whole are skipped.
        layout: "bshd" swaps the two middle axes of q, k, v and the result, and of nothing else.
        return_lse: Return (result, lse), lse being the log of the softmax's denominator: float32 [B,H,Lq].
        out: Receives the result, and is returned. It must not overlap an input.
        kernel: "auto", or one of "coopmat", "portable", "decode", "staged", "cross" and "cross_image". A kernel gives
            the same answer or raises `UnsupportedError`.
        device: By default that of the `Tensor`s, or else `default_device()`.
    """
    if unknown:
        refuse_keywords("attention", unknown)
    arrays = (q, k, v, mask, bias, q_offset, kv_lens, sinks, alibi_slopes, block_table, out)
    settings = (causal, scale, window, softcap, layout, return_lse, kernel, device, traced(score_mod, mask_mod))
    if is_fused(kernel):
        return remembered(_guarded_attention, *arrays, *settings)
    return _guarded_attention(*arrays, *settings)


def _attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike,
    bias: ArrayLike,
    q_offset: ArrayLike,
    kv_lens: ArrayLike,
    sinks: ArrayLike,
    alibi_slopes: ArrayLike,
    block_table: ArrayLike,
    out: ArrayLike,
    causal: bool,
    scale: float | None,
    window: tuple[int | None, int | None] | None,
    softcap: float | None,
    layout: str,
    return_lse: bool,
    kernel: str,
    device: DeviceLike | None,
    functions: Traced | None,
) -> Any:
    like = q
    given = {name: float_array(name, value) for name, value in (("q", q), ("k", k), ("v", v))}
    if given["q"].ndim == 3:
        raise InvalidArgumentError(
            f"q has shape {given['q'].shape}; it needs four axes. For packed [tokens, heads, head size] call "
            "vkattn.attention_varlen, and for [heads, tokens, head size] add an axis of items with q[None]"
        )
    q, k, v = (head_major(array, name, layout) for name, array in given.items())
    shown = 'q is {}, k {} and v {} in layout "{}"'.format(*(array.shape for array in given.values()), layout)
    check_qkv(q, k, v, shown, paged=block_table is not None)
    table = None if block_table is None else check_table(block_table, q.shape[0], k.shape, kv_lens)
    keys = k.shape[2] * (1 if table is None else table.shape[1])
    options = check_options(
        (*q.shape[:3], keys),
        q.shape[3],
        mask=mask,
        bias=bias,
        causal=causal,
        scale=scale,
        q_offset=q_offset,
        kv_lens=kv_lens,
        window=window,
        softcap=softcap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        functions=functions,
    )
    options.block_table = table
    if isinstance(table, np.ndarray):
        check_pages(table, options.kv_lens, k.shape)
    return run_checked(like, q, k, v, v.shape[3], keys, options, layout, return_lse, out, kernel, device)


# Inside `prepared.call`, so that a repeated call on Tensors pays nothing for it.
_guarded_attention = torch_guarded(_attention, "attention")


def run_checked(
    like: ArrayLike,
    q: Array,
    k: Array,
    v: Array,
    value_dim: int,
    keys: int,
    options: Options,
    layout: str,
    return_lse: bool,
    out: ArrayLike,
    kernel: str,
    device: DeviceLike | None,
) -> Any:
    """The rest of a call, once q, k, v (in "bhsd" order), `options` and `kernel` are checked. `like` is q as given.

    Packed sequences are one item in layout "bshd", and their results have no axis of items.
    """
    return_lse = flag("return_lse", return_lse)
    batch, heads, queries, _ = q.shape
    is_packed = options.sequences is not None
    items = () if is_packed else (batch,)
    shape = (*items, heads, queries, value_dim) if layout == "bhsd" else (*items, queries, heads, value_dim)
    device = result_device(device, {"q": q, "k": k, "v": v, **options.arrays()}, out, shape, q.dtype, like="q")
    if return_lse:
        refuse_host_result_in_capture(device, "q", like)
    for name, array in (("q", q), ("k", k), ("v", v)):
        check_size(name, array, device)

    with device.operation():
        result = result_tensor(out, device, shape, device_dtype(q.dtype))
        lse = Tensor.empty(device, (*items, heads, queries), FLOAT32) if return_lse else None
        if 0 not in shape:
            q_on, k_on, v_on = resident_qkv(q, k, v, device)
            target = result[None] if is_packed else result
            target = target if layout == "bhsd" else target.permute(0, 2, 1, 3)
            lse_target = lse[None] if is_packed and lse is not None else lse
            routing.run(options.call(q_on, k_on, v_on, target, lse_target, keys), str(kernel))
        answer = deliver(result, like, q.dtype, out)
        return answer if lse is None else (answer, deliver(lse, like))


def is_fused(kernel: str) -> bool:
    """Whether `kernel`, which is checked here, leads to a fused kernel and not to a ported one."""
    return one_of("kernel", kernel, KERNELS) == "auto" or kernel in FUSED_ROUTES
