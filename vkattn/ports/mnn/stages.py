"""The steps of MNN's three pipelines. Scores and probabilities are fp32, whatever the storage type."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import round_up
from vkattn.ports.mnn import moves, products
from vkattn.ports.mnn.budget import TILE, TILE_DK, Pipeline, Sizes, slice_queries
from vkattn.ports.mnn.products import Scoring
from vkattn.ports.mnn.softmax import softmax
from vkattn.ports.scratch import Scratch
from vkattn.ports.workgroups import Slice, causal_slice, cut_queries


@dataclass(frozen=True)
class Job:
    """Checked arguments. Only the caches and the masks have to be dense."""

    sizes: Sizes
    scratch: Scratch
    query: Tensor  # [B,Sq,H,D]
    key: Tensor  # [B,S,Hk,D]; the cache holds the other kv_len - S keys
    value: Tensor  # [B,S,Hk,Dv], or C4
    output: Tensor  # [B,Sq,H,Dv], or C4
    scoring: Scoring
    masks: Callable[[Slice], Tensor] | None = None  # gives a slice's [planes, queries, mask_len]
    diagonal: int | None = None  # the masks, which then cover all keys, hide those past this + i from query i
    caches: tuple[Tensor, Tensor] | None = None
    value_c4: bool = False
    attention_c4: bool = False
    sinks: Tensor | None = None  # [H]
    lse: Tensor | None = None  # [B,H,Sq]
    specialize: bool = False


def run_pipeline(pipeline: Pipeline, job: Job) -> None:
    {"decode": _decode, "short_prefill": _short_prefill, "long_prefill": _long_prefill}[pipeline](job)


def _decode(job: Job) -> None:
    sizes, scratch, specialize = job.sizes, job.scratch, job.specialize
    key_cache, value_cache = _append(job)
    scores = scratch.take("scores", (sizes.batch, sizes.heads, sizes.kv_len), FLOAT32)
    query = scratch.source("query", job.query)
    products.qk_decode(query, key_cache, scores, scale=job.scoring.scale, specialize=specialize)
    _softmax(job, scores.reshape(sizes.batch, sizes.heads, 1, sizes.kv_len), Slice(range(1), sizes.kv_len))
    # Few heads leave a GPU idle, and then more invocations are worth more than wider ones.
    channels = 8 if sizes.batch * sizes.heads * sizes.value_dim >= 2**16 else 4
    with scratch.target("output", job.output) as output:
        products.qkv_decode(scores, value_cache, output, channels=channels, unroll=8, specialize=specialize)


def _short_prefill(job: Job) -> None:
    sizes, scratch, specialize = job.sizes, job.scratch, job.specialize
    key_cache, value_cache = _append(job)
    for part in _slices(job):
        queries, keys = part
        count, columns = len(queries), round_up(len(queries), 4)
        query = scratch.source("query", job.query.narrow(1, queries.start, count))
        query_t = scratch.take("query_t", (sizes.batch, sizes.heads, sizes.head_dim, columns), query.dtype)
        moves.rearrange_q(query, query_t, specialize=specialize)
        mask_t = None
        if job.masks is not None:
            mask = job.masks(part)
            mask_t = scratch.take("mask_t", (mask.shape[0], round_up(mask.shape[2], 4), columns), mask.dtype)
            moves.rearrange_mask_shortprefill(mask, mask_t, specialize=specialize)
        scores = scratch.take("scores", (sizes.batch, sizes.heads, keys, columns), FLOAT32)
        diagonal = sizes.kv_len - sizes.q_len + queries.start
        products.qk_prefill(
            query_t, key_cache, mask_t, scores, _scoring(job, keys), diagonal=diagonal, specialize=specialize
        )
        _softmax(job, scores.permute(0, 1, 3, 2), part)
        with scratch.target("output", _output_rows(job, queries)) as output:
            products.qkv_prefill(
                scores, value_cache, output, q_len=count, attention_c4=job.attention_c4, specialize=specialize
            )


def _long_prefill(job: Job) -> None:
    sizes, scratch, specialize = job.sizes, job.scratch, job.specialize
    padded_q, padded_kv = round_up(sizes.q_len, TILE), round_up(sizes.kv_len, TILE)
    padded_dk, padded_dv = round_up(sizes.head_dim, TILE_DK), round_up(sizes.head_dim, TILE)
    query_t = scratch.take("query_t", (sizes.batch, sizes.heads, padded_dk, padded_q), job.query.dtype)
    key_t = scratch.take("key_t", (sizes.batch, sizes.kv_heads, padded_dk, padded_kv), job.key.dtype)
    value_t = scratch.take("value_t", (sizes.batch, sizes.kv_heads, padded_kv, padded_dv), job.value.dtype)
    context_t = scratch.take("context_t", (sizes.batch, sizes.heads, padded_dv, padded_q), job.output.dtype)
    inputs = scratch.source("query", job.query), scratch.source("key", job.key), scratch.source("value", job.value)
    moves.rearrange_qkv(inputs, (query_t, key_t, value_t), job.caches, value_c4=job.value_c4, specialize=specialize)
    for part in _slices(job):
        queries, keys = part
        rows = round_up(len(queries), 4)
        mask_padded = None
        if job.masks is not None:
            mask = job.masks(part)
            mask_padded = scratch.take("mask_padded", (mask.shape[0], rows, round_up(mask.shape[2], 4)), mask.dtype)
            moves.rearrange_mask(mask, mask_padded, specialize=specialize)
        scores = scratch.take("scores", (sizes.batch, sizes.heads, rows, round_up(keys, TILE)), FLOAT32)
        products.gemm_scores(
            query_t,
            key_t,
            mask_padded,
            scores,
            _scoring(job, keys),
            first_query=queries.start,
            kv_len=keys,
            diagonal=sizes.kv_len - sizes.q_len + queries.start,
            specialize=specialize,
        )
        _softmax(job, scores, part)
        products.gemm_context(scores, value_t, context_t, first_query=queries.start, specialize=specialize)
    with scratch.target("output", job.output) as output:
        moves.qkv_transpose_output(
            context_t,
            output,
            q_len=sizes.q_len,
            head_dim=sizes.head_dim,
            attention_c4=job.attention_c4,
            specialize=specialize,
        )


def _append(job: Job) -> tuple[Tensor, Tensor]:
    """The caches, or temporary ones, with the new keys and values in them."""
    sizes, scratch = job.sizes, job.scratch
    new_len, slots = job.key.shape[1], round_up(sizes.kv_len, 4)
    key_cache, value_cache = job.caches or (
        scratch.take("key_cache", (sizes.batch, sizes.kv_heads, sizes.head_dim, slots), job.key.dtype),
        scratch.take("value_cache", (sizes.batch, sizes.kv_heads, slots, sizes.value_dim), job.value.dtype),
    )
    past_len, prefill = sizes.kv_len - new_len, new_len > 1
    key, key_slots = _heads_as_items(job.key, key_cache)
    value, value_slots = (job.value, value_cache) if job.value_c4 else _heads_as_items(job.value, value_cache)
    key, value = scratch.source("key", key), scratch.source("value", value)
    moves.rearrange_k(key, key_slots, past_len=past_len, prefill=prefill, specialize=job.specialize)
    moves.rearrange_v(
        value, value_slots, past_len=past_len, prefill=prefill, value_c4=job.value_c4, specialize=job.specialize
    )
    return key_cache, value_cache


def _heads_as_items(tokens: Tensor, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens that lie head by head need no copy: they are a dense batch of items with one head each."""
    by_head = tokens.permute(0, 2, 1, 3)
    if tokens.is_dense or not by_head.is_dense:
        return tokens, cache
    batch, heads, length, depth = by_head.shape
    return by_head.reshape(batch * heads, length, 1, depth), cache.reshape(batch * heads, 1, *cache.shape[2:])


def _slices(job: Job) -> list[Slice]:
    sizes, capabilities = job.sizes, job.query.device.capabilities
    step = slice_queries(capabilities, sizes)
    if job.diagonal is not None:
        step = min(step, causal_slice(capabilities, sizes.batch * sizes.heads, sizes.q_len))
    return cut_queries(sizes.q_len, step, sizes.kv_len, job.diagonal)


def _scoring(job: Job, keys: int) -> Scoring:
    return job.scoring if job.diagonal is None else replace(job.scoring, mask_len=keys)


def _softmax(job: Job, scores: Tensor, part: Slice) -> None:
    queries, keys = part
    scores = scores.narrow(2, 0, len(queries))
    if job.lse is None:
        softmax(scores, keys, job.sinks)
        return
    with job.scratch.target("lse", job.lse.narrow(2, queries.start, len(queries))) as lse:
        softmax(scores, keys, job.sinks, lse)


def _output_rows(job: Job, queries: range) -> Tensor:
    if job.attention_c4:
        by_item = job.output.reshape(job.output.shape[0], job.sizes.batch, job.sizes.q_len, 4)
        return by_item.narrow(2, queries.start, len(queries))
    return job.output.narrow(1, queries.start, len(queries))
