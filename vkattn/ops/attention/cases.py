"""Cases for `attention` on each route, and for the operations around it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vkattn import reference
from vkattn.check.case import Case, Pairs, normal
from vkattn.dtypes import DEVICE_FLOATS, FLOAT16, FLOAT32, DType
from vkattn.ops.attention import attention
from vkattn.ops.kv_cache import KVCache
from vkattn.ops.merge import merge_states
from vkattn.ops.multihead import multihead_attention
from vkattn.planning.routes import FUSED_ROUTES, attention_kernels, has_matrices_for
from vkattn.planning.staged import LONG_PREFILL_FROM
from vkattn.reference import TOLERANCES
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.device import Device

_BATCH, _HEADS, _KV_HEADS = 2, 4, 2
_Q8_0_LIMIT = 2e-2


def cases(capabilities: Capabilities) -> Iterator[Case]:
    # The sizes of real models, but a software driver takes minutes to compile their tiles.
    head_dims = (32, 32) if capabilities.type == "software" else (64, 128)
    for route in attention_kernels(capabilities):
        kernel = f"attention {route}"
        dtypes = [each for each in DEVICE_FLOATS if route != "coopmat" or has_matrices_for(capabilities, each, each)]
        queries, keys = (1, 1100) if route == "decode" else (70, 150)
        for dtype in dtypes:
            causal = partial(_causal, route, dtype, queries, keys, head_dims[dtype == FLOAT16])
            yield Case(kernel, f"{dtype.name}, causal", TOLERANCES[dtype], causal)
        dtype, limit = dtypes[0], TOLERANCES[dtypes[0]]
        yield Case(kernel, f"{dtype.name}, options", limit, partial(_options, route, dtype))
        if route in FUSED_ROUTES:
            yield Case(kernel, f"{dtype.name}, pages", limit, partial(_pages, route, dtype))
            yield Case(kernel, "q8_0 cache", _Q8_0_LIMIT, partial(_cache, route, dtype, "q8_0"))
            if route == "decode" and has_matrices_for(capabilities, FLOAT16, FLOAT16):  # its other form
                yield Case(kernel, "float16, pages", TOLERANCES[FLOAT16], partial(_pages, route, FLOAT16))
                yield Case(kernel, "float16, q8_0 cache", _Q8_0_LIMIT, partial(_cache, route, FLOAT16, "q8_0"))
        elif route == "staged":  # it has a pipeline for each
            for queries in (1, LONG_PREFILL_FROM):
                yield Case(kernel, f"{queries} queries", limit, partial(_causal, route, dtype, queries, 520, 20))
    for dtype in DEVICE_FLOATS:
        yield Case("KVCache", dtype.name, TOLERANCES[dtype], partial(_cache, "auto", dtype, dtype.name))
    for dtype in (FLOAT32, FLOAT16):
        yield Case("merge_states", dtype.name, TOLERANCES[dtype], partial(_merge, dtype))
    for route in (route for route in attention_kernels(capabilities) if route.startswith("cross")):
        for tokens in (12, 7):  # with packs of four queries, and without
            layer = partial(_multihead, route, tokens)
            yield Case("multihead_attention", f"{route}, {tokens} tokens", TOLERANCES[FLOAT32], layer)


def _qkv(dtype: DType, queries: int, keys: int, head_dim: int, value_dim: int | None = None) -> list[Any]:
    k_shape, v_shape = ((_BATCH, _KV_HEADS, keys, size) for size in (head_dim, value_dim or head_dim))
    return normal(dtype, (_BATCH, _HEADS, queries, head_dim), k_shape, v_shape)


def _causal(route: str, dtype: DType, queries: int, keys: int, head_dim: int, device: Device) -> Pairs:
    qkv = _qkv(dtype, queries, keys, head_dim)
    return [(attention(*qkv, causal=True, kernel=route, device=device), reference.attention(*qkv, causal=True))]


def _options(route: str, dtype: DType, device: Device) -> Pairs:
    queries, keys = 3 if route == "decode" else 36, 77
    q, k, v = _qkv(dtype, queries, keys, 40, 24)
    bias, noise = normal(FLOAT32, (_HEADS, queries, keys), (_BATCH, 1, queries, keys))
    mask = noise > -1
    mask[0, 0, 1] = False
    options: dict[str, Any] = dict(mask=mask, bias=bias, window=(50, 3), alibi_slopes=np.linspace(0.01, 0.1, _HEADS))
    if route.startswith("cross"):
        return [(attention(q, k, v, **options, kernel=route, device=device), reference.attention(q, k, v, **options))]
    k[1, :, 60:] = v[1, :, 60:] = np.nan
    options |= dict(kv_lens=[keys, 60], softcap=3.0, sinks=np.linspace(-1, 1, _HEADS), return_lse=True)
    got = attention(q, k, v, **options, kernel=route, device=device)
    return list(zip(got, reference.attention(q, k, v, **options), strict=True))


def _pages(route: str, dtype: DType, device: Device) -> Pairs:
    pool = (10, _KV_HEADS, 16, 32)
    qkv = normal(dtype, (_BATCH, _HEADS, 1 if route == "decode" else 20, 32), pool, pool)
    table = np.array([[7, 2, 9, 0, 4], [3, 8, 1, 6, 5]])
    options: dict[str, Any] = dict(block_table=table, kv_lens=[75, 33], causal=True)
    return [(attention(*qkv, **options, kernel=route, device=device), reference.attention(*qkv, **options))]


def _cache(route: str, dtype: DType, stored: str, device: Device) -> Pairs:
    """Ragged appends, growth and a reordering."""
    q, k, v = _qkv(dtype, 20 if route in ("coopmat", "portable") else 1, 270, 32)
    cache = KVCache(_BATCH, _KV_HEADS, 32, dtype=stored, device=device)
    cache.append(k[:, :, :250], v[:, :, :250])
    cache.append(k[:, :, 250:], v[:, :, 250:], counts=[20, 7])
    cache.reorder([1, 0])
    return [(cache.attend(q, kernel=route), reference.attention(q, k[::-1], v[::-1], kv_lens=[257, 270], causal=True))]


def _merge(dtype: DType, device: Device) -> Pairs:
    q, k, v = _qkv(dtype, 5, 30, 20)
    parts = [reference.attention(q, k[:, :, i : i + 10], v[:, :, i : i + 10], return_lse=True) for i in (0, 10, 20)]
    got = merge_states([out.astype(dtype) for out, _ in parts], [lse for _, lse in parts], device=device)
    return list(zip(got, reference.attention(q, k, v, return_lse=True), strict=True))


def _multihead(route: str, tokens: int, device: Device) -> Pairs:
    x, weights = normal(FLOAT32, (_BATCH, tokens, 32), (4, 32, 32))
    weights /= 6
    named = dict(zip(("q_weight", "k_weight", "v_weight", "out_weight"), weights, strict=True))
    q, k, v = ((x.astype(np.float64) @ weight.T).reshape(_BATCH, tokens, _HEADS, -1) for weight in weights[:3])
    want = reference.attention(q, k, v, layout="bshd").reshape(x.shape) @ weights[3].T
    return [(multihead_attention(x, num_heads=_HEADS, kernel=route, device=device, **named), want)]
