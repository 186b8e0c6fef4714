"""Attention in NumPy and float64, written to be plainly right. It checks results, and never supplies one."""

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
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    visible = np.arange(keys) < lengths
    for term in (bias, mask):
        if term is not None and np.asarray(term).dtype == np.bool_:
            visible = visible & term
        elif term is not None:
            scores = scores + np.asarray(term).astype(np.float64)
    if alibi_slopes is not None:
        scores = scores - np.asarray(alibi_slopes).astype(np.float64)[:, None, None] * np.abs(ahead)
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
