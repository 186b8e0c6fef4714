"""`vkattn.attention_varlen`."""

from typing import Any

import numpy as np

from vkattn.core.arguments import float_array, head_major, integer, integer_array, one_of
from vkattn.core.arrays import Array, ArrayLike, DeviceLike
from vkattn.core.prepared import remembered
from vkattn.core.torch_calls import torch_guarded
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention.api import is_fused, run_checked
from vkattn.ops.attention.arguments import Sequences, check_options
from vkattn.ops.attention.functions import Traced, UserFunction, traced
from vkattn.ops.attention.keywords import refuse_keywords
from vkattn.ops.attention.shapes import check_pages, check_qkv, check_table

MOST_SEQUENCES = 2**20


def attention_varlen(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike = None,
    *,
    block_table: ArrayLike = None,
    kv_lens: ArrayLike = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    q_offset: ArrayLike = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: ArrayLike = None,
    alibi_slopes: ArrayLike = None,
    score_mod: UserFunction = None,
    mask_mod: UserFunction = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    out: ArrayLike = None,
    kernel: str = "auto",
    device: DeviceLike | None = None,
    **unknown: object,
) -> Any:
    """`attention` over sequences that are packed end to end. Each gives what `attention` gives for it alone.

    Prompts, chunks and single tokens may be mixed, and any length may be 0. The options that are not listed here are
    those of `attention`, with a sequence for an item.

    Args:
        q: [tokens,H,D].
        k: [key tokens,Hk,D], or with `block_table` a pool of pages, as for `attention`.
        v: [key tokens,Hk,Dv], or a pool.
        cu_seqlens_q: Integers [B+1]. Sequence i has the rows from entry i up to entry i+1. On the host they must rise
            from 0 to `tokens`. A `Tensor` is never read back, so a replay may find a new batch in it: an entry is
            clamped to between the one before it and `tokens`, and the rows of no sequence give zeros.
        cu_seqlens_k: The same for k and v; by default `cu_seqlens_q`. Pools need none.
        kv_lens: Each sequence's number of keys. Pools need it; of packed keys, only so many of the first are used.
        max_seqlen_k: About the most keys of a sequence, if their lengths are `Tensor`s. It only guides how the work is
            divided.
        layout: That of pools: "bhsd" is [pages,Hk,page_size,D], and "bshd" is [pages,page_size,Hk,D].
        return_lse: Return (result, lse), lse being float32 [H,tokens].
        kernel: "auto" sends single tokens to "decode" and the rest to "coopmat" or "portable". Each of those three
            can also take all.
    """
    if unknown:
        refuse_keywords("attention_varlen", unknown)
    if not is_fused(kernel):
        raise UnsupportedError(f'kernel="{kernel}" does not support packed sequences; use kernel="auto"')
    arrays = (q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, kv_lens, q_offset, sinks, alibi_slopes, out)
    settings = (max_seqlen_k, causal, scale, window, softcap, layout, return_lse, kernel, device)
    return remembered(_guarded_varlen, *arrays, *settings, traced(score_mod, mask_mod))


def _varlen(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    block_table: ArrayLike,
    kv_lens: ArrayLike,
    q_offset: ArrayLike,
    sinks: ArrayLike,
    alibi_slopes: ArrayLike,
    out: ArrayLike,
    max_seqlen_k: int | None,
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
    like, paged = q, block_table is not None
    one_of("layout", layout, ("bhsd", "bshd"))
    given = [float_array(name, value) for name, value in (("q", q), ("k", k), ("v", v))]
    q = _as_one_item(given[0], "q")
    k, v = (
        head_major(x, name, layout) if paged else _as_one_item(x, name) for name, x in zip("kv", given[1:], strict=True)
    )
    check_qkv(q, k, v, "q is {}, k {} and v {}".format(*(array.shape for array in given)), paged=paged)
    _, heads, tokens, head_dim = q.shape

    q_starts = _check_starts("cu_seqlens_q", cu_seqlens_q, "q", tokens)
    sequences = q_starts.size - 1
    table = check_table(block_table, sequences, k.shape, kv_lens) if paged else None
    keys = k.shape[2] * (1 if table is None else table.shape[1])
    key_starts = _check_key_starts(cu_seqlens_k, q_starts, tokens, None if paged else keys)
    options = check_options(
        (sequences, heads, tokens, keys),
        head_dim,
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
    options.sequences = Sequences(q_starts, key_starts, _likely_keys(max_seqlen_k, key_starts, options.kv_lens, keys))
    return run_checked(like, q, k, v, v.shape[3], keys, options, "bshd", return_lse, out, kernel, device)


_guarded_varlen = torch_guarded(_varlen, "attention_varlen")


def _as_one_item(array: Array, name: str) -> Array:
    if array.ndim != 3:
        hint = "; for a padded batch call attention, and with pools pass block_table" * (array.ndim == 4)
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}; it needs three axes: [tokens, heads, head size]{hint}"
        )
    return array[None].swapaxes(1, 2)


def _check_starts(name: str, value: ArrayLike, owner: str, tokens: int) -> Array:
    starts = integer_array(name, value)
    if starts.ndim != 1 or starts.size < 1 + (tokens > 0):
        raise InvalidArgumentError(
            f"{name} has shape {starts.shape}; pass where each sequence starts, and then {tokens}"
        )
    if starts.size - 1 > MOST_SEQUENCES:
        raise UnsupportedError(f"{name} has {starts.size - 1:,} sequences; the most is {MOST_SEQUENCES:,}")
    if isinstance(starts, np.ndarray):
        if starts[0] != 0 or starts[-1] != tokens:
            raise InvalidArgumentError(
                f"{name} goes from {starts[0]} to {starts[-1]}; it must go from 0 to the {tokens} tokens of {owner}"
            )
        if (falls := np.flatnonzero(starts[1:] < starts[:-1])).size:
            at = falls[0] + 1
            raise InvalidArgumentError(f"{name}[{at}] is {starts[at]}, after {starts[at - 1]}; it must never fall")
    return starts


def _check_key_starts(value: ArrayLike, q_starts: Array, tokens: int, keys: int | None) -> Array | None:
    """`keys` is None for pools."""
    if keys is None:
        if value is not None:
            raise InvalidArgumentError("cu_seqlens_k is given with block_table; for pools, pass kv_lens alone")
        return None
    if value is None:
        if keys != tokens:
            raise InvalidArgumentError(f"cu_seqlens_k is missing, but q has {tokens} tokens and k has {keys}; pass it")
        return q_starts
    starts = _check_starts("cu_seqlens_k", value, "k", keys)
    if starts.size != q_starts.size:
        raise InvalidArgumentError(
            f"cu_seqlens_k has {starts.size} entries and cu_seqlens_q {q_starts.size}; pass as many"
        )
    return starts


def _likely_keys(hint: int | None, key_starts: Array | None, kv_lens: Array | None, keys: int) -> int:
    """The most keys of a sequence, as far as the host knows."""
    if hint is not None:
        keys = min(keys, integer("max_seqlen_k", hint, 0, None))
    if isinstance(key_starts, np.ndarray):
        packed = np.diff(key_starts)
        if isinstance(kv_lens, np.ndarray) and (over := np.flatnonzero(kv_lens > packed)).size:
            at = over[0]
            raise InvalidArgumentError(f"kv_lens[{at}] is {kv_lens[at]}, but that sequence has {packed[at]} rows of k")
        keys = int(packed.max(initial=0))
    return int(kv_lens.max(initial=0)) if isinstance(kv_lens, np.ndarray) else keys
