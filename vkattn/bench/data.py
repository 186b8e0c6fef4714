"""Random inputs, the same for every implementation, and the float64 values that results are checked against."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from vkattn import reference
from vkattn.bench.work import Attention, Flex, Forward, Linear, Packed, Step, Stream, Work
from vkattn.dtypes import FLOAT16, HostArray
from vkattn.errors import UnsupportedError
from vkattn.ops.linear.formats import BLOCK_FORMATS, FLOAT_FORMATS
from vkattn.reference import TOLERANCES, relative_error

# Takes a result, and gives its relative L2 error on the sampled rows.
Checker = Callable[[HostArray], float]

SOFTCAP = 5.0  # low, so that the check would notice if it were left out

# Large arrays repeat a short random sequence. Its length is prime, so no two rows or tiles start at the same place.
_PERIOD = 1_000_003
_DISTINCT_ROWS = 251
# The byte at which a block holds each fp16 scale, and a typical value: weights come out near N(0, 0.02).
_SCALES = {
    "Q5_K": {0: 4e-5, 2: 6.2e-4},
    "Q4_K": {0: 8e-5, 2: 6e-4},
    "Q6_K": {208: 1.5e-5},
    "Q5_1": {0: 2e-3, 2: -3.1e-2},
    "Q8_0": {0: 3e-4},
    "Q2_K": {80: 1.5e-3, 82: 2.2e-3},
    "Q3_K": {108: 4.5e-4},
    "IQ4_XS": {0: 1.6e-5},
    "IQ4_NL": {0: 3e-4},
    "Q4_0": {0: 4.3e-3},
    "Q4_1": {0: 4e-3, 2: -3e-2},
    "Q5_0": {0: 2.2e-3},
}


class AttentionData(NamedTuple):
    """[B,H,L,D], whatever the work's layout; `error` takes that too."""

    q: HostArray
    k: HostArray
    v: HostArray
    error: Checker


class LinearData(NamedTuple):
    blocks: HostArray  # uint8 [rows, bytes per row], as in a GGUF file
    x: HostArray
    error: Checker


@functools.cache
def _sequence(seed: int, dtype: str) -> HostArray:
    return np.random.default_rng(seed).standard_normal(_PERIOD, np.float32).astype(dtype)


def normal(seed: int, shape: tuple[int, ...], dtype: str) -> HostArray:
    return np.resize(_sequence(seed, dtype), shape)


def tolerance(work: Work) -> float:
    """The error that vkattn allows itself."""
    if isinstance(work, Attention):
        return 2e-2 if work.keys == "q8_0" else TOLERANCES[np.dtype(work.dtype)]
    if isinstance(work, Packed | Flex):
        return TOLERANCES[np.dtype(work.dtype)]
    if isinstance(work, Forward):
        return 1e-2  # every layer rounds to fp16
    if isinstance(work, Stream):
        return TOLERANCES[np.dtype(work.result_dtype)]
    return tolerance(work.history) if isinstance(work, Step) else 1e-3


def spread(size: int, count: int) -> HostArray:
    """Evenly spread indices, with the first and the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(int))


def attention_data(work: Attention) -> AttentionData:
    q, k, v = _attention_inputs(work)
    items, heads = np.divmod(spread(work.batch * work.heads, 4), work.heads)
    rows = spread(work.q_len, 8)
    keys = np.arange(work.kv_len)
    age = rows[:, None] + work.kv_len - work.q_len - keys
    in_reach = np.ones(age.shape, bool)
    if work.causal:
        in_reach = (age >= 0) & (age < (work.window or work.kv_len))
        in_reach &= rows[:, None] * work.documents // work.kv_len <= keys * work.documents // work.kv_len
    terms = score_terms(work)
    wanted = []
    for item, head in zip(items, heads, strict=True):
        kv_head, seen = head * work.kv_heads // work.heads, slice(work.visible_keys[item])
        operands = [a[None, None] for a in (q[item, head, rows], k[item, kv_head, seen], v[item, kv_head, seen])]
        bias = terms["bias"][0, head, rows, seen] if "bias" in terms else None
        if "alibi_slopes" in terms:
            bias = -terms["alibi_slopes"][head] * np.abs(age[:, seen])
        wanted.append(reference.attention(*operands, mask=in_reach[:, seen], bias=bias, softcap=terms.get("softcap")))
    want = np.concatenate(wanted)[:, 0]
    return AttentionData(q, k, v, lambda result: relative_error(result[items[:, None], heads[:, None], rows], want))


def _attention_inputs(work: Attention) -> tuple[HostArray, HostArray, HostArray]:
    def per_key(seed: int, width: int) -> HostArray:
        shape = (work.kv_heads, work.kv_len, width)
        if not work.kv_lens:
            return normal(seed, (work.batch, *shape), work.dtype)
        # Most slots hold no key, so the items overlap on the host: each starts an element after the one before.
        size = math.prod(shape)
        return sliding_window_view(normal(seed, (size + work.batch - 1,), work.dtype), size).reshape(-1, *shape)

    q, k = normal(1, (work.batch, work.heads, work.q_len, work.head_dim), work.dtype), per_key(2, work.head_dim)
    if work.score_gain != 1:
        q = np.resize(_sequence(1, work.dtype) * work.score_gain, q.shape).astype(work.dtype, copy=False)
    if work.first_key_lead:  # column 0 adds to the first key's scores, and to no others
        q[..., 0], k[..., 0] = math.sqrt(work.head_dim), 0
        k[:, :, 0, 0] = work.first_key_lead
    return q, k, k[..., : work.value_dim] if work.values_in_keys else per_key(3, work.value_dim or work.head_dim)


def score_terms(work: Attention) -> dict[str, Any]:
    """`score_term` as a keyword of `attention`."""
    if work.score_term == "bias":
        return {"bias": normal(7, (1, work.heads, work.q_len, work.kv_len), work.dtype)}
    if work.score_term == "ALiBi":
        return {"alibi_slopes": np.exp2(np.arange(1, work.heads + 1, dtype=np.float32) * (-8 / work.heads))}
    return {"softcap": SOFTCAP} if work.score_term else {}


def causal_mask(work: Attention) -> HostArray:
    """As Transformers passes it. A float one holds 0, and the dtype's lowest finite number."""
    mask, length = np.tri(work.kv_len, dtype=bool), work.kv_len // work.documents
    for start in range(length, work.kv_len, length):
        mask[start : start + length, :start] = False
    if work.mask == "float":
        lowest = np.nextafter(np.array(-np.inf, work.dtype), np.zeros((), work.dtype))
        mask = np.where(mask, np.zeros_like(lowest), lowest)
    return np.broadcast_to(mask, (work.batch, 1, *mask.shape))


def linear_data(work: Linear) -> LinearData:
    blocks, weights = _random_rows(work.format, work.depth)
    x = normal(1, (work.tokens, work.depth), "float32")
    tokens, rows = spread(work.tokens, 8), np.arange(work.rows) % _DISTINCT_ROWS
    want = (x[tokens].astype(np.float64) @ weights.T)[:, rows]
    return LinearData(blocks[rows], x, lambda result: relative_error(result[tokens], want))


@functools.lru_cache(maxsize=2)
def _random_rows(format: str, depth: int) -> tuple[HostArray, HostArray]:
    """Rows of random blocks, and their weights."""
    if format in FLOAT_FORMATS:
        weights = (0.02 * normal(4, (_DISTINCT_ROWS, depth), "float32")).astype(FLOAT_FORMATS[format])
        return weights.view(np.uint8), weights.astype(np.float64)
    try:
        import gguf
    except ImportError:
        raise UnsupportedError("checking quantized weights needs gguf: pip install gguf") from None
    generator = np.random.default_rng(4)
    count, nbytes = BLOCK_FORMATS[format].block_weights, BLOCK_FORMATS[format].block_bytes
    blocks = generator.integers(0, 256, (_DISTINCT_ROWS, depth // count, nbytes), np.uint8)
    spread = generator.uniform(0.5, 1.5, (_DISTINCT_ROWS, depth // count, 1))
    for start, typical in _SCALES[format].items():
        blocks[..., start : start + 2] = (typical * spread).astype(FLOAT16).view(np.uint8)
    rows = blocks.reshape(_DISTINCT_ROWS, -1)
    return rows, gguf.quants.dequantize(rows, gguf.GGMLQuantizationType[format]).astype(np.float64)
