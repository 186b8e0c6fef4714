"""Launchers of the matrix products. They take checked, dense tensors, and each may have a dtype of its own."""

from dataclasses import dataclass

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ports.mnn.budget import TILE_LOOPS, sum_loops
from vkattn.ports.mnn.grid import format_of, quads, run
from vkattn.ports.workgroups import Sharing, block_loops, plan_blocking, plan_sharing

# In the order of the MASK_* constants of scores.glsl.
MASK_MODES = ("none", "add", "set", "causal")
# A share of fewer terms costs more to join than it saves.
_SHARE_TERMS = 32


@dataclass(frozen=True)
class Scoring:
    """How a dot product becomes a score."""

    scale: float
    mask_mode: str
    hidden: float  # the score of a hidden key, and the lowest of any
    softcap: float = 0.0
    mask_batch: int = 1
    mask_heads: int = 1
    mask_len: int = 0

    @property
    def sizes(self) -> dict[str, int]:
        return dict(mask_batch=self.mask_batch, mask_heads=self.mask_heads, mask_len=self.mask_len)

    @property
    def push(self) -> dict[str, float]:
        return dict(scale=self.scale, softcap=self.softcap, hidden=self.hidden)


def _sharing(result: Tensor, sums: int, terms: int) -> Sharing:
    return plan_sharing(result.device.capabilities, sums, terms // _SHARE_TERMS)


def qk_prefill(
    query_t: Tensor,
    key_cache: Tensor,
    mask_t: Tensor | None,
    scores: Tensor,
    scoring: Scoring,
    *,
    diagonal: int,
    specialize: bool,
) -> None:
    """`diagonal` is the last key that the first query sees, if the mode is causal."""
    batch, heads, kv_len, columns = scores.shape
    _, kv_heads, head_dim, max_len = key_cache.shape
    sums = batch * heads * quads(kv_len) * quads(columns)
    sharing = _sharing(scores, sums, head_dim)
    run(
        "matmul_qk_div_mask_prefill",
        dict(query_t=query_t, key_cache=key_cache, mask_t=mask_t, scores=scores),
        sums * sharing.shares,
        sizes=dict(batch=batch, heads=heads, group_size=heads // kv_heads, head_dim=head_dim)
        | dict(q_len=columns, kv_len=kv_len, max_len=max_len, **scoring.sizes),
        specialize=specialize,
        switches=dict(query_format=format_of(query_t), key_format=format_of(key_cache), mask_format=format_of(mask_t))
        | dict(scores_format=format_of(scores), mask_mode=MASK_MODES.index(scoring.mask_mode))
        | dict(aligned=max_len % 4 == 0, **sharing.constants),
        push=dict(scoring.push, diagonal=diagonal),
        loops=sum_loops(head_dim),
        work=32 * ceil_div(head_dim, sharing.shares),
    )


def qk_decode(query: Tensor, key_cache: Tensor, scores: Tensor, *, scale: float, specialize: bool) -> None:
    batch, heads, kv_len = scores.shape
    _, kv_heads, head_dim, max_len = key_cache.shape
    sums = batch * heads * quads(kv_len)
    sharing = _sharing(scores, sums, head_dim)
    run(
        "matmul_qk_decode",
        dict(query=query, key_cache=key_cache, scores=scores),
        sums * sharing.shares,
        sizes=dict(batch=batch, heads=heads, group_size=heads // kv_heads, head_dim=head_dim)
        | dict(kv_len=kv_len, max_len=max_len),
        specialize=specialize,
        switches=dict(query_format=format_of(query), key_format=format_of(key_cache))
        | dict(scores_format=format_of(scores), aligned=max_len % 4 == 0, **sharing.constants),
        push=dict(scale=scale),
        loops=sum_loops(head_dim),
        work=8 * ceil_div(head_dim, sharing.shares),
    )


def _value_constants(probs: Tensor, value_cache: Tensor, output: Tensor) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes and the switches that the three products with the value cache share."""
    batch, heads, kv_len = probs.shape[:3]
    _, kv_heads, max_len, head_dim = value_cache.shape
    sizes = dict(batch=batch, heads=heads, group_size=heads // kv_heads, head_dim=head_dim)
    formats = dict(probs_format=format_of(probs), value_format=format_of(value_cache), result_format=format_of(output))
    return dict(sizes, kv_len=kv_len, max_len=max_len), dict(formats, aligned=head_dim % 4 == 0)


def qkv_prefill(
    probs: Tensor, value_cache: Tensor, output: Tensor, *, q_len: int, attention_c4: bool, specialize: bool
) -> None:
    batch, heads, kv_len, _ = probs.shape
    sizes, switches = _value_constants(probs, value_cache, output)
    sums = batch * heads * quads(q_len) * ceil_div(value_cache.shape[3], 8)
    sharing = _sharing(output, sums, kv_len)
    run(
        "matmul_qkv_prefill",
        dict(probs=probs, value_cache=value_cache, result=output),
        sums * sharing.shares,
        sizes=dict(sizes, q_len=q_len),
        specialize=specialize,
        switches=dict(switches, attention_c4=attention_c4, **sharing.constants),
        loops=sum_loops(kv_len),
        work=64 * ceil_div(kv_len, sharing.shares),
    )


def qkv_decode(
    probs: Tensor, value_cache: Tensor, output: Tensor, *, channels: int, unroll: int, specialize: bool
) -> None:
    batch, heads, kv_len = probs.shape
    sizes, switches = _value_constants(probs, value_cache, output)
    sums = batch * heads * ceil_div(value_cache.shape[3], channels)
    sharing = _sharing(output, sums, kv_len)
    run(
        f"matmul_qkv_decode_b{channels}",
        dict(probs=probs, value_cache=value_cache, result=output),
        sums * sharing.shares,
        sizes=sizes,
        specialize=specialize,
        switches=dict(switches, unroll=unroll, **sharing.constants),
        loops=sum_loops(kv_len, unroll),
        work=2 * channels * ceil_div(kv_len, sharing.shares),
    )


def gemm_scores(
    query_t: Tensor,
    key_t: Tensor,
    mask_padded: Tensor | None,
    scores: Tensor,
    scoring: Scoring,
    *,
    first_query: int,
    kv_len: int,
    diagonal: int,
    specialize: bool,
) -> None:
    """fp32 `scores` [batch, heads, rows, padded keys] of the queries from `first_query` on. 4 divides both."""
    batch, heads, rows, padded_kv = scores.shape
    _, _, padded_dk, padded_q = query_t.shape
    blocking = plan_blocking(scores.device.capabilities, batch * heads, rows, padded_kv, long_sums=False)
    run(
        "staged_gemm_scores",
        dict(query_t=query_t, key_t=key_t, mask_padded=mask_padded, scores=scores),
        batch * heads * blocking.blocks(rows, padded_kv) * blocking.threads,
        sizes=dict(heads=heads, group_size=heads // key_t.shape[1], q_len=rows, kv_len=kv_len)
        | dict(padded_q=padded_q, padded_kv=padded_kv, padded_dk=padded_dk, slots=key_t.shape[3], **scoring.sizes),
        specialize=specialize,
        switches=dict(query_format=format_of(query_t), key_format=format_of(key_t))
        | dict(mask_format=format_of(mask_padded), mask_mode=MASK_MODES.index(scoring.mask_mode))
        | dict(mask_aligned=mask_padded is None or (kv_len - scoring.mask_len) % 4 == 0, **blocking.constants),
        push=dict(scoring.push, first_query=first_query, diagonal=diagonal),
        loops=block_loops(padded_dk) + TILE_LOOPS,
        work=2 * blocking.rows * blocking.columns * padded_dk // blocking.threads,
    )


def gemm_context(probs: Tensor, value_t: Tensor, context_t: Tensor, *, first_query: int, specialize: bool) -> None:
    """The columns of `context_t` from `first_query` on, one for each row of `probs`."""
    batch, heads, rows, padded_kv = probs.shape
    _, _, padded_dv, padded_q = context_t.shape
    blocking = plan_blocking(probs.device.capabilities, batch * heads, rows, padded_dv, long_sums=True)
    run(
        "staged_gemm_context",
        dict(probs=probs, value_t=value_t, context_t=context_t),
        batch * heads * blocking.blocks(rows, padded_dv) * blocking.threads,
        sizes=dict(group_size=heads // value_t.shape[1], q_len=rows)
        | dict(padded_q=padded_q, padded_kv=padded_kv, padded_dv=padded_dv, slots=value_t.shape[2]),
        specialize=specialize,
        switches=dict(value_format=format_of(value_t), context_format=format_of(context_t), **blocking.constants),
        push=dict(first_query=first_query),
        loops=block_loops(padded_kv) + TILE_LOOPS,
        work=2 * blocking.rows * blocking.columns * padded_kv // blocking.threads,
    )
