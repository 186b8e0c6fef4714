"""Cases for each family of `linear` kernels on each format, and for ggml's kernels."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn import kernels
from vkattn.arrays import upload
from vkattn.check.case import Case, Pairs, normal, padded, product
from vkattn.check.weights import join_bits, random_weights
from vkattn.dtypes import FLOAT16, FLOAT32, DType
from vkattn.kernels.ported.paths import Path
from vkattn.kernels.quant.formats import BLOCK_FORMATS
from vkattn.ops.linear import KERNELS, hardware_of, linear
from vkattn.ops.linear_launch import run_plan
from vkattn.ops.quantized_weight import QuantizedWeight
from vkattn.planning.linear import Family, LinearPlan, LinearProblem, families_for, plans
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_ROWS, _DEPTH = 45, 512
_FEW, _SOME, _MANY = 1, 7, 19  # tokens
_HALF_LIMIT = TOLERANCES[FLOAT16]


def cases(device: Device) -> Iterator[Case]:
    """Plans run directly, since `linear` would pass over a family that failed its self-test, or is second best."""
    hardware = hardware_of(device)
    for family in Family:
        limit = _HALF_LIMIT if family.name.startswith("COOPMAT") else TOLERANCES[FLOAT32]
        tokens = _FEW if family.name.startswith("MATVEC") else _SOME if "MATVEC" in family.name else _MANY
        problems = {format: LinearProblem(format, _ROWS, _DEPTH, tokens, FLOAT32) for format in BLOCK_FORMATS}
        # Another size, since a family's tiles depend on it.
        problems["Q5_K, larger"] = LinearProblem("Q5_K", 600, _DEPTH, 150 if tokens == _MANY else tokens + 3, FLOAT32)
        for variant, problem in problems.items():
            offered = any(family in families_for(hardware, problem, kernel) for kernel in KERNELS)
            if offered and (plan := next(plans(hardware, problem, [family]), None)):
                yield Case(f"linear {family.name.lower()}", variant, limit, partial(_planned, problem, plan))
                if (family, variant) == (Family.TILED, "Q5_K"):
                    split = plan._replace(split_groups=plan.tiling.step_groups)
                    yield Case("linear tiled", "Q5_K, split rows", limit, partial(_planned, problem, split))
    for tokens in (_FEW, _MANY):
        yield Case("linear auto", f"float16, {tokens} tokens", _HALF_LIMIT, partial(_public, "auto", FLOAT16, tokens))
    paths: list[Path] = ["buffer", "image"] if "texel_buffers" in device.capabilities.features else ["buffer"]
    for path in paths:
        route = "noshuffle" if path == "buffer" else "noshuffle_image"
        yield Case(f"linear {route}", "Q5_K", _HALF_LIMIT, partial(_public, route, FLOAT32, _MANY))
        yield Case("transpose_16", path, 0, partial(_transpose, "transpose_16", FLOAT16, path))
        yield Case("transpose_32", path, 0, partial(_transpose, "transpose_32", FLOAT32, path))
        yield Case("transpose_32_16", path, _HALF_LIMIT, partial(_transpose, "transpose_32_16", FLOAT32, path))
        yield Case("gemm_noshuffle_q5_k_f32", path, TOLERANCES[FLOAT32], partial(_gemm, path))


def _planned(problem: LinearProblem, plan: LinearPlan, device: Device) -> Pairs:
    known = random_weights(problem.format, problem.rows, problem.depth)
    weight = QuantizedWeight.from_bytes(known.blocks, (problem.rows, problem.depth), problem.format, device)
    x, bias = normal(FLOAT32, (problem.tokens, problem.depth), (problem.rows,))
    bias *= known.values.std()  # or else it would drown the product's errors
    with device.operation():
        out = upload(np.full((problem.tokens, problem.rows), np.nan, FLOAT32), device, "out")
        run_plan(plan, upload(x, device, "x"), weight.pieces, upload(bias, device, "bias"), out)
    return [(out.numpy(), product("tc,rc->tr", x, known.values) + bias)]


def _public(kernel: str, dtype: DType, tokens: int, device: Device) -> Pairs:
    depth = 8 * _DEPTH
    known, (x,) = random_weights("Q5_K", _ROWS, depth), normal(dtype, (tokens, depth))
    weight = QuantizedWeight.from_bytes(known.blocks, (_ROWS, depth), "Q5_K", device)
    return [(linear(x, weight, kernel=kernel), product("tc,rc->tr", x, known.values))]


def _transpose(name: str, dtype: DType, path: Path, device: Device) -> Pairs:
    (source,) = normal(dtype, (37, 45))
    want = padded(source.T, 40) if name == "transpose_32_16" else source.T
    return [(getattr(kernels, name)(source, path=path, device=device), want)]


def _gemm(path: Path, device: Device) -> Pairs:
    blocks, codes, values = random_weights("Q5_K", _ROWS, _DEPTH)
    q = join_bits(codes.T.astype(np.uint16).reshape(-1, 4, _ROWS), 4)
    qh = join_bits(codes.T.reshape(-1, 8, _ROWS) >> 4, 1)
    d, dm = blocks[..., :4].copy().view(FLOAT16).T
    (tokens,) = normal(FLOAT16, (_DEPTH, 24))
    got = kernels.gemm_noshuffle_q5_k_f32(q, qh, blocks[..., 4:16], d, dm, tokens, n=_MANY, path=path, device=device)
    return [(got, product("ct,rc->tr", tokens[:, :_MANY], values))]
