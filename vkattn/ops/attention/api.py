"""`vkattn.attention`."""

from typing import Any

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import check_size, flag, head_major, integer_array, one_of, result_device
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    DeviceLike,
    deliver,
    refuse_host_result_in_capture,
    resident,
    result_tensor,
)
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, device_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention import routing
from vkattn.ops.attention.arguments import Options, check_options
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, ROUTES

MOST_HEAD_DIM = 576
KERNELS = ("auto", *ROUTES)
_SMALLEST_PAGE = 16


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
    layout: str = "bhsd",
    return_lse: bool = False,
    out: ArrayLike = None,
    kernel: str = "auto",
    device: DeviceLike | None = None,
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
        alibi_slopes: [H]: adds −slope·|position − key| to the scores.
        block_table: Integers [B, pages per item]. k and v are then pools [pages,Hk,page_size,D], page_size is a power
            of two from 16, and `kv_lens` is required.
        layout: "bshd" swaps the two middle axes of q, k, v and the result, and of nothing else.
        return_lse: Return (result, lse), lse being the log of the softmax's denominator: float32 [B,H,Lq].
        out: Receives the result, and is returned. It must not overlap an input.
        kernel: "auto", or one of "coopmat", "portable", "decode", "staged", "cross" and "cross_image". A kernel gives
            the same answer or raises `UnsupportedError`.
        device: By default that of the `Tensor`s, or else `default_device()`.
    """
    arrays = (q, k, v, mask, bias, q_offset, kv_lens, sinks, alibi_slopes, block_table, out)
    settings = (causal, scale, window, softcap, layout, return_lse, kernel, device)
    if is_fused(kernel) and isinstance(q, Tensor):
        with q.device.operation():
            return prepared.call(q.device, _guarded_attention, *arrays, *settings)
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
) -> Any:
    like = q
    q, k, v = (head_major(value, name, layout) for name, value in (("q", q), ("k", k), ("v", v)))
    _check_shapes(q, k, v, layout, paged=block_table is not None)
    table = None if block_table is None else _check_table(block_table, q.shape[0], k.shape, kv_lens)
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
    )
    options.block_table = table
    if isinstance(table, np.ndarray):
        _check_pages(table, options.kv_lens, k.shape)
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
    """The rest of a call, once q, k, v (in "bhsd" order), `options` and `kernel` are checked. `like` is q as given."""
    return_lse = flag("return_lse", return_lse)
    batch, heads, queries, _ = q.shape
    shape = (batch, heads, queries, value_dim) if layout == "bhsd" else (batch, queries, heads, value_dim)
    device = result_device(device, {"q": q, "k": k, "v": v, **options.arrays()}, out, shape, q.dtype, like="q")
    if return_lse:
        refuse_host_result_in_capture(device, "q", like)
    for name, array in (("q", q), ("k", k), ("v", v)):
        check_size(name, array, device)

    with device.operation():
        result = result_tensor(out, device, shape, device_dtype(q.dtype))
        lse = Tensor.empty(device, (batch, heads, queries), FLOAT32) if return_lse else None
        if 0 not in shape:
            q_on, k_on, v_on = (resident(array, device, name) for name, array in (("q", q), ("k", k), ("v", v)))
            target = result if layout == "bhsd" else result.permute(0, 2, 1, 3)
            routing.run(options.call(q_on, k_on, v_on, target, lse, keys), str(kernel))
        answer = deliver(result, like, q.dtype, out)
        return answer if lse is None else (answer, deliver(lse, like))


def is_fused(kernel: str) -> bool:
    """Whether `kernel`, which is checked here, leads to a fused kernel and not to a ported one."""
    return one_of("kernel", kernel, KERNELS) == "auto" or kernel in FUSED_ROUTES


def check_head_dim(size: int, name: str) -> None:
    if size < 1:
        raise InvalidArgumentError(f"{name} has a head size of {size}; it must be at least 1")
    if size > MOST_HEAD_DIM:
        raise UnsupportedError(f"{name} has a head size of {size:,}; the most is {MOST_HEAD_DIM}")


def _check_shapes(q: Array, k: Array, v: Array, layout: str, *, paged: bool) -> None:
    def shown(array: Array) -> Shape:
        return array.shape if layout == "bhsd" else tuple(array.shape[axis] for axis in (0, 2, 1, 3))

    for name, array in (("k", k), ("v", v)):
        if array.dtype != q.dtype:
            raise InvalidArgumentError(f"{name} is {array.dtype} and q is {q.dtype}; convert them to one dtype")
    problem = None
    if k.shape[3] != q.shape[3]:
        problem = "k and q need the same head size"
    elif v.shape[:3] != k.shape[:3]:
        problem = "v and k must agree on all but the last axis"
    elif not paged and k.shape[0] != q.shape[0]:
        problem = "k and q need the same batch size"
    elif q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]:
        problem = f"k's {k.shape[1]} heads must divide q's {q.shape[1]}"
    if problem:
        raise InvalidArgumentError(f'{problem}: q is {shown(q)}, k {shown(k)} and v {shown(v)} in layout "{layout}"')
    check_head_dim(q.shape[3], "q")
    check_head_dim(v.shape[3], "v")


def _check_table(block_table: ArrayLike, batch: int, pool: Shape, kv_lens: ArrayLike) -> Array:
    table = integer_array("block_table", block_table)
    pages, _, page_size, _ = pool
    if table.ndim != 2 or table.shape[0] != batch:
        raise InvalidArgumentError(f"block_table has shape {table.shape}; it needs one row for each of {batch} items")
    if kv_lens is None:
        raise InvalidArgumentError("kv_lens is missing; with block_table, pass each item's number of keys")
    if page_size < _SMALLEST_PAGE or page_size & (page_size - 1):
        raise InvalidArgumentError(f"k has pages of {page_size} tokens; with block_table, use a power of two from 16")
    if pages == 0:
        raise InvalidArgumentError("k is a pool of no pages; with block_table it needs at least one")
    return table


def _check_pages(table: Any, kv_lens: Array | None, pool: Shape) -> None:
    """Entries past an item's length are never read, so they may be padding such as −1."""
    pages, _, page_size, _ = pool
    if table.size > 2**31:
        raise UnsupportedError(f"block_table has {table.size:,} entries; the most is {2**31:,}")
    wrong = (table < 0) | (table >= pages)
    if wrong.any() and kv_lens is not None:
        if isinstance(kv_lens, np.ndarray):
            wrong &= np.arange(table.shape[1]) * page_size < kv_lens[:, None]
        elif kv_lens.device.capturing is None:
            wrong &= np.arange(table.shape[1]) * page_size < kv_lens.numpy()[:, None]
    if wrong.any():
        item, entry = np.argwhere(wrong)[0]
        raise InvalidArgumentError(
            f"block_table[{item}, {entry}] is {table[item, entry]}; the pool has the pages 0 to {pages - 1}"
        )
