"""The cases of `vkattn check` for each family of `linear` kernels, on each format."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn.core.arrays import upload
from vkattn.core.case import Case, Pairs, normal, product
from vkattn.dtypes import FLOAT16, FLOAT32, DType
from vkattn.ops.linear.api import KERNELS, linear
from vkattn.ops.linear.formats import BLOCK_FORMATS
from vkattn.ops.linear.plan.plans import Family, LinearPlan, LinearProblem, families_for, plans
from vkattn.ops.linear.routing import hardware_of
from vkattn.ops.linear.run import run_plan
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.ports.ggml.random_weights import random_weights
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
        yield Case("linear auto", f"norm, gate and residual, {tokens} tokens", _HALF_LIMIT, partial(_options, tokens))
    for route in ("noshuffle", "noshuffle_image"):
        if route == "noshuffle" or "texel_buffers" in device.capabilities.features:
            yield Case(f"linear {route}", "Q5_K", _HALF_LIMIT, partial(_public, route, FLOAT32, _MANY))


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


def _options(tokens: int, device: Device) -> Pairs:
    rows = 2048 if device.capabilities.type != "software" else _ROWS  # enough for a model's kernels to be chosen
    known = random_weights("Q5_K", rows, _DEPTH)
    x, gate, norm, residual = normal(FLOAT32, (tokens, _DEPTH), (tokens, _DEPTH), (_DEPTH,), (tokens, rows))
    residual *= known.values.std()
    weight = QuantizedWeight.from_bytes(known.blocks, (rows, _DEPTH), "Q5_K", device)
    inputs = x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * norm * gate / (1 + np.exp(-gate))
    got = linear(x, weight, norm=norm, eps=0, gate=gate, residual=residual)
    return [(got, product("tc,rc->tr", inputs, known.values) + residual)]
