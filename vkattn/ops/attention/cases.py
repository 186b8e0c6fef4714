"""The cases of `vkattn check` for `attention` on each route, and for `merge_states`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vkattn import reference
from vkattn.core.case import Case, Pairs, normal
from vkattn.dtypes import DEVICE_FLOATS, FLOAT16, FLOAT32, DType
from vkattn.ops.attention.api import attention
from vkattn.ops.attention.merge import merge_states
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, attention_kernels, has_matrices_for
from vkattn.ops.attention.varlen import attention_varlen
from vkattn.ports.mnn.plan import LONG_PREFILL_FROM
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_BATCH, _HEADS, _KV_HEADS = 2, 4, 2


def cases(device: Device) -> Iterator[Case]:
    capabilities = device.capabilities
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
            yield Case(kernel, f"{dtype.name}, documents", limit, partial(_documents, route, dtype))
            for each in dtypes if route == "decode" else dtypes[:1]:
                yield Case(kernel, f"{each.name}, packed, functions", TOLERANCES[each], partial(_packed, route, each))
            if route == "decode" and has_matrices_for(capabilities, FLOAT16, FLOAT16):  # its other form
                yield Case(kernel, "float16, pages", TOLERANCES[FLOAT16], partial(_pages, route, FLOAT16))
                for each in (each for each in dtypes if has_matrices_for(capabilities, each, each)):
                    yield Case(kernel, f"{each.name}, wide heads", TOLERANCES[each], partial(_wide_heads, each))
        elif route == "staged":  # it has a pipeline for each
            for queries in (1, LONG_PREFILL_FROM):
                yield Case(kernel, f"{queries} queries", limit, partial(_causal, route, dtype, queries, 520, 20))
    for dtype in (FLOAT32, FLOAT16):
        yield Case("merge_states", dtype.name, TOLERANCES[dtype], partial(_merge, dtype))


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


def _wide_heads(dtype: DType, device: Device) -> Pairs:
    """MLA's, with V as a view of K and as an array of its own."""
    q, k, own = normal(dtype, (_BATCH, 20, 1, 576), (_BATCH, 1, 530, 576), (_BATCH, 1, 530, 512))
    values = (k[..., :512], own)
    return [(attention(q, k, v, kernel="decode", device=device), reference.attention(q, k, v)) for v in values]


def _documents(route: str, dtype: DType, device: Device) -> Pairs:
    qkv = _qkv(dtype, 70, 1100, 16)
    mask = np.where(np.arange(70)[:, None] // 32 == np.arange(1100) // 400, 0, np.finfo(FLOAT32).min).astype(FLOAT32)
    return [(attention(*qkv, mask=mask, kernel=route, device=device), reference.attention(*qkv, mask=mask))]


def _packed(route: str, dtype: DType, device: Device) -> Pairs:
    queries, keys = [0, 1, 1, 4, 5] if route == "decode" else [0, 1, 1, 41, 60], [0, 90, 95, 170, 189]
    q, k, v = normal(dtype, (queries[-1], _HEADS, 16), *[(keys[-1], _KV_HEADS, 16)] * 2)
    options: dict[str, Any] = dict(
        score_mod=lambda score, b, h, q_idx, kv_idx: score + (kv_idx - q_idx) / (8 + h),
        mask_mod=lambda b, h, q_idx, kv_idx: (kv_idx < 70) | (kv_idx % 3 == b),
    )
    got = attention_varlen(q, k, v, queries, keys, **options, kernel=route, device=device)
    return [(got, reference.attention_varlen(q, k, v, queries, keys, **options))]


def _merge(dtype: DType, device: Device) -> Pairs:
    q, k, v = _qkv(dtype, 5, 30, 20)
    parts = [reference.attention(q, k[:, :, i : i + 10], v[:, :, i : i + 10], return_lse=True) for i in (0, 10, 20)]
    got = merge_states([out.astype(dtype) for out, _ in parts], [lse for _, lse in parts], device=device)
    return list(zip(got, reference.attention(q, k, v, return_lse=True), strict=True))
