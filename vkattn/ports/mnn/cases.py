"""Cases for MNN's twelve kernels, each by itself. A function here has its kernel's name."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from vkattn.core.case import Case, Pairs, normal, padded, product
from vkattn.dtypes import FLOAT16, FLOAT32, DType
from vkattn.ports.mnn import matmul, rearrange
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

# Batch, heads, KV heads, queries, keys, head size, cache slots. None of the last four is a multiple of 4.
B, H, HK, Q, K, D, SLOTS = 2, 4, 2, 7, 13, 10, 19


def cases(device: Device) -> Iterator[Case]:
    moves = [rearrange_qkv, rearrange_mask, rearrange_mask_shortprefill, qkv_transpose_output]
    moves += [rearrange_q, rearrange_k, rearrange_v]
    sums: list[Callable[[DType, Device], Pairs]] = [matmul_qk_div_mask_prefill, matmul_qk_decode, matmul_qkv_prefill]
    for dtype in (FLOAT32, FLOAT16):
        for run in moves + sums:
            yield Case(run.__name__, dtype.name, TOLERANCES[dtype] * (run in sums), partial(run, dtype))
        for name in ("matmul_qkv_decode_b4", "matmul_qkv_decode_b8"):
            yield Case(name, dtype.name, TOLERANCES[dtype], partial(matmul_qkv_decode, name, dtype))


def rearrange_qkv(dtype: DType, device: Device) -> Pairs:
    query, key, value = normal(dtype, (B, Q, H, D), (B, K, HK, D), (B, K, HK, D))
    query_t, key_t, value_t = rearrange.rearrange_qkv(query, key, value, device=device)
    return [
        (query_t, padded(query.transpose(0, 2, 3, 1), 12, 32)),
        (key_t, padded(key.transpose(0, 2, 3, 1), 12, 32)),
        (value_t, padded(value.swapaxes(1, 2), 32, 32)),
    ]


def rearrange_mask(dtype: DType, device: Device) -> Pairs:
    (mask,) = normal(dtype, (B, Q, K))
    return [(rearrange.rearrange_mask(mask, device=device), padded(mask, 32, 32))]


def rearrange_mask_shortprefill(dtype: DType, device: Device) -> Pairs:
    (mask,) = normal(dtype, (B, Q, K))
    return [(rearrange.rearrange_mask_shortprefill(mask, device=device), padded(mask.swapaxes(1, 2), 16, 8))]


def qkv_transpose_output(dtype: DType, device: Device) -> Pairs:
    (context_t,) = normal(dtype, (B, H, 12, 8))
    got = rearrange.qkv_transpose_output(context_t, q_len=Q, head_dim=D, device=device)
    return [(got, context_t[:, :, :D, :Q].transpose(0, 3, 1, 2))]


def rearrange_q(dtype: DType, device: Device) -> Pairs:
    (query,) = normal(dtype, (B, Q, H, D))
    return [(rearrange.rearrange_q(query, device=device), padded(query.transpose(0, 2, 3, 1), 8))]


def rearrange_k(dtype: DType, device: Device) -> Pairs:
    key, cache = normal(dtype, (B, K, HK, D), (B, HK, D, SLOTS))
    got = rearrange.rearrange_k(key, cache.copy(), past_len=3, device=device)
    cache[..., 3 : 3 + K] = key.transpose(0, 2, 3, 1)
    return [(got[..., : 3 + K], cache[..., : 3 + K])]


def rearrange_v(dtype: DType, device: Device) -> Pairs:
    value, cache = normal(dtype, (B, K, HK, D), (B, HK, SLOTS, D))
    got = rearrange.rearrange_v(value, cache.copy(), past_len=3, device=device)
    cache[:, :, 3 : 3 + K] = value.swapaxes(1, 2)
    return [(got[:, :, : 3 + K], cache[:, :, : 3 + K])]


def matmul_qk_div_mask_prefill(dtype: DType, device: Device) -> Pairs:
    query_t, cache, mask_t = normal(dtype, (B, H, D, 8), (B, HK, D, SLOTS), (B, 16, 8))
    got = matmul.matmul_qk_div_mask_prefill(query_t, cache, mask_t, q_len=Q, kv_len=K, scale=0.5, device=device)
    want = 0.5 * product("bhdi,bhdj->bhji", query_t, np.repeat(cache[..., :K], H // HK, 1)) + mask_t[:, None, :K]
    return [(got[..., :Q], want[..., :Q])]


def matmul_qk_decode(dtype: DType, device: Device) -> Pairs:
    query, cache = normal(dtype, (B, H, D), (B, HK, D, SLOTS))
    got = matmul.matmul_qk_decode(query, cache, kv_len=K, scale=0.5, device=device)
    return [(got, 0.5 * product("bhd,bhdj->bhj", query, np.repeat(cache[..., :K], H // HK, 1)))]


def matmul_qkv_prefill(dtype: DType, device: Device) -> Pairs:
    probs, cache = normal(dtype, (B, H, K, 8), (B, HK, SLOTS, D))
    got = matmul.matmul_qkv_prefill(probs, cache, q_len=Q, device=device)
    return [(got, product("bhji,bhjd->bihd", probs[..., :Q], np.repeat(cache[:, :, :K], H // HK, 1)))]


def matmul_qkv_decode(name: str, dtype: DType, device: Device) -> Pairs:
    probs, cache = normal(dtype, (B, H, K), (B, HK, SLOTS, D))
    got = getattr(matmul, name)(probs, cache, device=device)
    return [(got, product("bhj,bhjd->bhd", probs, np.repeat(cache[:, :, :K], H // HK, 1)))]
