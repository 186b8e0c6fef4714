"""Attention in NumPy and float64, written to be plainly right. It checks results, and never supplies one."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, HostArray

# The promised relative L2 error on unit-variance inputs.
TOLERANCES = {FLOAT64: 1e-5, FLOAT32: 1e-5, FLOAT16: 1e-3, BFLOAT16: 8e-3}


def relative_error(got: Any, want: Any) -> float:
    """‖got − want‖ / ‖want‖, or ‖got‖ where `want` is all zeros. NaN in `got` gives infinity."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape:
        raise ValueError(f"the shapes {got.shape} and {want.shape} differ")
    error = float(np.linalg.norm((got - want).ravel()) / (np.linalg.norm(want.ravel()) or 1.0))
    return error if np.isfinite(error) else np.inf


def attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    *,
    mask: HostArray | None = None,
    bias: HostArray | None = None,
    causal: bool = False,
    scale: float | None = None,
    q_offset: Any = None,
    kv_lens: Any = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    block_table: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    layout: str = "bhsd",
    return_lse: bool = False,
) -> Any:
    """What `vkattn.attention` computes, in float64."""
    q, k, v = (np.asarray(x).astype(np.float64) for x in (q, k, v))
    if layout == "bshd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    batch, heads, queries, head_dim = q.shape
    if block_table is not None:
        table = np.clip(block_table, 0, len(k) - 1)
        k, v = (x[table].swapaxes(1, 2).reshape(batch, x.shape[1], -1, x.shape[3]) for x in (k, v))
    keys = k.shape[2]

    lengths = np.broadcast_to(keys if kv_lens is None else kv_lens, (batch,)).reshape(batch, 1, 1, 1)
    present = np.arange(keys)[:, None] < lengths
    k, v = (np.repeat(np.where(present, x, 0), heads // x.shape[1], axis=1) for x in (k, v))
    first = lengths - queries if q_offset is None else np.broadcast_to(q_offset, (batch,)).reshape(batch, 1, 1, 1)
    ahead = np.arange(keys) - (first + np.arange(queries)[:, None])  # j − p

    scores = q @ k.swapaxes(2, 3) * (head_dim**-0.5 if scale is None else scale)
    indices = np.ix_(*map(np.arange, scores.shape))
    if score_mod is not None:
        scores = np.broadcast_to(score_mod(scores, *indices), scores.shape)
    if softcap is not None:
        hidden = (scores == -np.inf) & (score_mod is not None)
        scores = np.where(hidden, -np.inf, softcap * np.tanh(scores / softcap))
    visible = np.arange(keys) < lengths
    if mask_mod is not None:
        visible = visible & np.asarray(mask_mod(*indices), bool)
    for term in (bias, mask):
        if term is not None and np.asarray(term).dtype == np.bool_:
            visible = visible & term
        elif term is not None:
            scores = scores + np.asarray(term).astype(np.float64)
    if alibi_slopes is not None:
        scores = scores - np.asarray(alibi_slopes).astype(np.float64)[..., None, None] * np.abs(ahead)
    left, right = window or (None, None)
    if causal:
        visible = visible & (ahead <= 0)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    scores = np.where(visible, scores, -np.inf)

    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks).astype(np.float64)
    scores = np.concatenate([scores, np.broadcast_to(sink[:, None, None], (batch, heads, queries, 1))], axis=3)
    top = scores.max(axis=3, keepdims=True)
    weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
    total = weights.sum(axis=3, keepdims=True)
    total[total == 0] = 1
    out = weights[..., :keys] @ v / total
    if layout == "bshd":
        out = out.swapaxes(1, 2)
    return (out, (top + np.log(total))[..., 0]) if return_lse else out


def attention_varlen(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    layout: str = "bhsd",
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """What `vkattn.attention_varlen` computes: `attention` of each sequence alone."""
    key_starts = cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k
    out, lse = np.zeros((*q.shape[:2], v.shape[-1])), np.full(q.shape[1::-1], -np.inf)
    for item, (start, end) in enumerate(itertools.pairwise(cu_seqlens_q)):
        own = _options_of_item(options, item)
        if own.get("block_table") is None:
            keys, values = (x[None, key_starts[item] : key_starts[item + 1]] for x in (k, v))
        else:
            keys, values = (x if layout == "bshd" else x.swapaxes(1, 2) for x in (k, v))
        result, logs = attention(q[None, start:end], keys, values, **own, layout="bshd", return_lse=True)
        out[start:end], lse[:, start:end] = result[0], logs[0]
    return (out, lse) if return_lse else out


def _options_of_item(options: dict[str, Any], item: int) -> dict[str, Any]:
    own = dict(options)
    for name, axes in (("q_offset", 1), ("kv_lens", 1), ("alibi_slopes", 2), ("block_table", 2)):
        if np.ndim(options.get(name, 0)) == axes:
            own[name] = np.asarray(options[name])[item : item + 1]
    if score_mod := options.get("score_mod"):
        own["score_mod"] = lambda score, b, *rest: score_mod(score, b + item, *rest)
    if mask_mod := options.get("mask_mod"):
        own["mask_mod"] = lambda b, *rest: mask_mod(b + item, *rest)
    return own
