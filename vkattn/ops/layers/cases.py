"""The cases of `vkattn check` for the layers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn import reference
from vkattn.core.arrays import to_device
from vkattn.core.case import Case, Pairs, normal
from vkattn.dtypes import BFLOAT16, DEVICE_FLOATS, FLOAT16, FLOAT32, DType
from vkattn.ops.attention.plan.routes import attention_kernels
from vkattn.ops.layers import reference as exact
from vkattn.ops.layers.embedding import embedding
from vkattn.ops.layers.multihead import multihead_attention
from vkattn.ops.layers.norms import layer_norm, rms_norm
from vkattn.ops.layers.rope import rope
from vkattn.ops.linear.formats import BLOCK_FORMATS
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.ports.ggml.random_weights import random_weights
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_BATCH, _HEADS = 2, 4
# A row for a few invocations, one for many, one that no vector fits, and one that takes several workgroups.
_NORMED_ROWS = ((FLOAT16, 64), (BFLOAT16, 960), (FLOAT16, 77), (FLOAT32, 50_000))
_POSITIONS = np.array([[0, 1, 77, 4095, 131_072], [-1, -131_072, 10**6, 2**31 - 1, -(2**31)]])
_IDS = np.array([[44, 0, 7], [7, 33, 18]])


def cases(device: Device) -> Iterator[Case]:
    for route in (route for route in attention_kernels(device.capabilities) if route.startswith("cross")):
        for tokens in (12, 7):  # with packs of four queries, and without
            layer = partial(_multihead, route, tokens)
            yield Case("multihead_attention", f"{route}, {tokens} tokens", TOLERANCES[FLOAT32], layer)
    for dtype, columns in _NORMED_ROWS:
        variant = f"{dtype}, {columns:,} columns"
        yield Case("rms_norm", variant, TOLERANCES[dtype], partial(_rms_norm, dtype, columns))
        yield Case("layer_norm", variant, TOLERANCES[dtype], partial(_layer_norm, dtype, columns))
    for dtype in DEVICE_FLOATS:
        yield Case("rope", dtype.name, TOLERANCES[dtype], partial(_rope, dtype))
        yield Case("embedding", dtype.name, 0, partial(_embedding, dtype))
    yield Case("rope", "interleaved, frequencies in a Tensor", TOLERANCES[FLOAT32], _partial_rope)
    for format in BLOCK_FORMATS:
        yield Case("embedding", format, TOLERANCES[FLOAT32], partial(_quantized_embedding, format))


def _rms_norm(dtype: DType, columns: int, device: Device) -> Pairs:
    x, weight = normal(dtype, (5, columns), (columns,))
    return [(rms_norm(x, weight, device=device), exact.rms_norm(x, weight))]


def _layer_norm(dtype: DType, columns: int, device: Device) -> Pairs:
    x, weight, bias = normal(FLOAT32, (5, columns), (columns,), (columns,))
    x = (x + np.array([[0], [1], [-10], [100], [10_000]])).astype(dtype)
    return [(layer_norm(x, weight, bias, device=device), exact.layer_norm(x, weight, bias))]


def _rope(dtype: DType, device: Device) -> Pairs:
    (x,) = normal(dtype, (_BATCH, _HEADS, _POSITIONS.shape[1], 64))
    return [(rope(x, _POSITIONS, device=device), exact.rope(x, _POSITIONS))]


def _partial_rope(device: Device) -> Pairs:
    x, frequencies = normal(FLOAT32, (_BATCH, _HEADS, _POSITIONS.shape[1], 64), (12,))
    got = rope(x, _POSITIONS, frequencies=to_device(frequencies, device), interleaved=True)
    return [(got, exact.rope(x, _POSITIONS, frequencies=frequencies, interleaved=True))]


def _embedding(dtype: DType, device: Device) -> Pairs:
    (table,) = normal(dtype, (45, 77 if dtype == BFLOAT16 else 96))
    return [(embedding(_IDS, table, device=device), table[_IDS])]


def _quantized_embedding(format: str, device: Device) -> Pairs:
    known = random_weights(format, 45, 512)
    return [(embedding(_IDS, QuantizedWeight.from_bytes(known.blocks, (45, 512), format, device)), known.values[_IDS])]


def _multihead(route: str, tokens: int, device: Device) -> Pairs:
    x, weights = normal(FLOAT32, (_BATCH, tokens, 32), (4, 32, 32))
    weights /= 6
    named = dict(zip(("q_weight", "k_weight", "v_weight", "out_weight"), weights, strict=True))
    q, k, v = ((x.astype(np.float64) @ weight.T).reshape(_BATCH, tokens, _HEADS, -1) for weight in weights[:3])
    want = reference.attention(q, k, v, layout="bshd").reshape(x.shape) @ weights[3].T
    return [(multihead_attention(x, num_heads=_HEADS, kernel=route, device=device, **named), want)]
