"""The cases of `vkattn check` for ggml's four kernels."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn.core.case import Case, Pairs, normal, padded, product
from vkattn.dtypes import FLOAT16, FLOAT32, DType
from vkattn.ports.ggml import transpose
from vkattn.ports.ggml.gemm import gemm_noshuffle_q5_k_f32
from vkattn.ports.ggml.paths import Path
from vkattn.ports.ggml.random_weights import join_bits, random_weights
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_ROWS, _DEPTH, _TOKENS = 45, 512, 19


def cases(device: Device) -> Iterator[Case]:
    paths: list[Path] = ["buffer", "image"] if "texel_buffers" in device.capabilities.features else ["buffer"]
    for path in paths:
        yield Case("transpose_16", path, 0, partial(_transpose, "transpose_16", FLOAT16, path))
        yield Case("transpose_32", path, 0, partial(_transpose, "transpose_32", FLOAT32, path))
        yield Case("transpose_32_16", path, TOLERANCES[FLOAT16], partial(_transpose, "transpose_32_16", FLOAT32, path))
        yield Case("gemm_noshuffle_q5_k_f32", path, TOLERANCES[FLOAT32], partial(_gemm, path))


def _transpose(name: str, dtype: DType, path: Path, device: Device) -> Pairs:
    (source,) = normal(dtype, (37, 45))
    want = padded(source.T, 40) if name == "transpose_32_16" else source.T
    return [(getattr(transpose, name)(source, path=path, device=device), want)]


def _gemm(path: Path, device: Device) -> Pairs:
    blocks, codes, values = random_weights("Q5_K", _ROWS, _DEPTH)
    q = join_bits(codes.T.astype(np.uint16).reshape(-1, 4, _ROWS), 4)
    qh = join_bits(codes.T.reshape(-1, 8, _ROWS) >> 4, 1)
    d, dm = blocks[..., :4].copy().view(FLOAT16).T
    (tokens,) = normal(FLOAT16, (_DEPTH, 24))
    got = gemm_noshuffle_q5_k_f32(q, qh, blocks[..., 4:16], d, dm, tokens, n=_TOKENS, path=path, device=device)
    return [(got, product("ct,rc->tr", tokens[:, :_TOKENS], values))]
