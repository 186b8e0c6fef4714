"""The cases of `vkattn check` for `KVCache` and `write_pages`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from vkattn import reference
from vkattn.core.arrays import to_device
from vkattn.core.case import Case, Pairs, normal
from vkattn.dtypes import DEVICE_FLOATS, FLOAT16, FLOAT32, DType
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, has_matrices_for
from vkattn.ops.cache.api import KVCache
from vkattn.ops.cache.pages import write_pages
from vkattn.ops.layers import reference as exact
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_BATCH, _HEADS, _KV_HEADS, _HEAD_DIM, _KEYS = 2, 4, 2, 32, 270
_Q8_0_LIMIT = 2e-2


def cases(device: Device) -> Iterator[Case]:
    on_matrices = [dtype for dtype in DEVICE_FLOATS if has_matrices_for(device.capabilities, dtype, dtype)]
    for route in FUSED_ROUTES:
        kernel = f"attention {route}"
        for dtype in (on_matrices if route == "coopmat" else DEVICE_FLOATS)[:1]:
            yield Case(kernel, "q8_0 cache", _Q8_0_LIMIT, partial(_cache, route, dtype, "q8_0"))
            yield Case(kernel, "q4_0 cache", TOLERANCES[dtype], partial(_four_bits, route, dtype))
        if route == "decode" and FLOAT16 in on_matrices:  # its form on the matrix units
            yield Case(kernel, "float16, q8_0 cache", _Q8_0_LIMIT, partial(_cache, route, FLOAT16, "q8_0"))
            yield Case(kernel, "float16, q4_0 cache", TOLERANCES[FLOAT16], partial(_four_bits, route, FLOAT16))
    for dtype in DEVICE_FLOATS:
        yield Case("KVCache", dtype.name, TOLERANCES[dtype], partial(_cache, "auto", dtype, dtype.name))
        yield Case("write_pages", dtype.name, TOLERANCES[dtype], partial(_pages, dtype))
    for stored, limit in (("float16", TOLERANCES[FLOAT16]), ("q8_0", _Q8_0_LIMIT)):
        yield Case("KVCache", f"{stored}, layers with RoPE", limit, partial(_layers, stored))


def _cache(route: str, dtype: DType, stored: str, device: Device) -> Pairs:
    """Ragged appends, growth and a reordering."""
    queries, kv_shape = 20 if route in ("coopmat", "portable") else 1, (_BATCH, _KV_HEADS, _KEYS, _HEAD_DIM)
    q, k, v = normal(dtype, (_BATCH, _HEADS, queries, _HEAD_DIM), kv_shape, kv_shape)
    k[..., 5] += 8  # for a q8_0 cache to take out, and to add back to the LSE
    cache = KVCache(_BATCH, _KV_HEADS, _HEAD_DIM, dtype=stored, device=device)
    cache.append(k[:, :, :250], v[:, :, :250])
    cache.append(k[:, :, 250:], v[:, :, 250:], counts=[20, 7])
    cache.reorder([1, 0])
    want = reference.attention(q, k[::-1], v[::-1], kv_lens=[257, 270], causal=True, return_lse=True)
    return list(zip(cache.attend(q, return_lse=True, kernel=route), want, strict=True))


def _four_bits(route: str, dtype: DType, device: Device) -> Pairs:
    """Tokens that q4_0 holds exactly, since its own error would hide a kernel's."""
    (q,) = normal(dtype, (_BATCH, _HEADS, 1 if route == "decode" else 20, _HEAD_DIM))
    codes = np.random.default_rng(0).integers(-8, 8, (2, _BATCH, _KV_HEADS, _KEYS, _HEAD_DIM))
    codes[..., 3] = -8
    k, v = (codes * np.resize([0.25, -0.125], (_KEYS, 1))).astype(dtype)
    k[:, :, 8:16] = -k[:, :, :8]  # no common part to take out
    cache = KVCache(_BATCH, _KV_HEADS, _HEAD_DIM, dtype="q4_0", device=device)
    cache.append(k, v)
    return [(cache.attend(q, kernel=route), reference.attention(q, k, v, causal=True))]


def _pages(dtype: DType, device: Device) -> Pairs:
    """From float32, with a token that is skipped."""
    slots, old = np.array([11, -1, 0, 5]), np.ones((4, _KV_HEADS, 3, _HEAD_DIM))
    k, v = normal(FLOAT32, *[(len(slots), _KV_HEADS, _HEAD_DIM)] * 2)
    k_pool, v_pool = (to_device(old.astype(dtype), device) for _ in range(2))
    write_pages(k_pool, v_pool, k, v, slots)
    want = np.stack([old, old])
    for token in np.flatnonzero(slots >= 0):
        want[:, slots[token] // 3, :, slots[token] % 3] = k[token], v[token]
    return [(k_pool, want[0]), (v_pool, want[1])]


def _layers(stored: str, device: Device) -> Pairs:
    """A prompt and then a token, in two layers that turn their pairs differently. One has norms."""
    kv_shape, prompt = (_BATCH, _KV_HEADS, 21, _HEAD_DIM), 20
    q, k, v, weight = normal(FLOAT32, (_BATCH, _HEADS, 21, _HEAD_DIM), kv_shape, kv_shape, (_HEAD_DIM,))
    turns = [(0.5 ** np.arange(16), False, 1 + weight / 8), (0.3 ** np.arange(5), True, None)]
    cache = KVCache(_BATCH, _KV_HEADS, _HEAD_DIM, dtype=stored, device=device, layers=len(turns))
    pairs = []
    for new in (slice(0, prompt), slice(prompt, prompt + 1)):
        cache.extend(new.stop - new.start)
        for layer, (frequencies, interleaved, norm) in enumerate(turns):
            new_q, new_k, new_v = (array[:, :, new] for array in (q, k, v))
            rope: dict[str, Any] = {"frequencies": frequencies, "interleaved": interleaved}
            got = cache.write(new_k, new_v, layer=layer, q=new_q, q_norm=norm, k_norm=norm, **rope)
            want_q, want_k = (
                exact.rope(x if norm is None else exact.rms_norm(x, norm), np.arange(21), **rope) for x in (q, k)
            )
            pairs.append((got, want_q[:, :, new]))
            if new.start:
                pairs.append((cache.attend(got, layer), reference.attention(want_q[:, :, new], want_k, v)))
    return pairs
