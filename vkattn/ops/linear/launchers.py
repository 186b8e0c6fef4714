"""Launches a product of weights and tokens, and the small kernels before and after it."""

from typing import NamedTuple

from vkattn.compiler.module import Scalar
from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS
from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up
from vkattn.ops.linear.formats import GROUP, QUAD
from vkattn.ops.linear.packed import PackedRows
from vkattn.ops.linear.plan.tilings import SUM_THREADS, LinearTiling

_CACHED = 8  # vectors of a token that an invocation of linear_to_half.comp keeps in registers


class Tokens(NamedTuple):
    """Activations whose rows start on 16 bytes and hold whole groups."""

    values: Tensor  # [tokens, depth]
    scales: Tensor | None = None  # per token, the factor that undoes its prescaling


def to_half(x: Tensor, native_halves: bool) -> Tokens:
    """`x` in fp16, each token prescaled by a power of two into fp16's range."""
    if x.dtype == FLOAT16:
        return Tokens(x)
    device, (tokens, depth) = x.device, x.shape
    limits = device.capabilities.limits
    vectors = depth // 4
    most_threads = previous_power_of_two(min(limits.workgroup_invocations, limits.workgroup_size[0], 512))
    threads = min(max(next_power_of_two(ceil_div(vectors, _CACHED)), 64), most_threads)
    kernel = specialize(
        "linear_to_half",
        {"THREADS": threads, "CACHED": _CACHED, "X_FORMAT": FORMATS[x.dtype], "NATIVE_HALVES": native_halves},
    )
    halves, scales = Tensor.empty(device, x.shape, FLOAT16), Tensor.empty(device, (tokens,), FLOAT32)
    bindings = {"x": x, "halves": halves, "token_scales": scales}
    push = {"tokens": tokens, "vectors": vectors, "x_stride": x.strides[0]}
    launch(device, kernel, (1, tokens, 1), bindings, push, loops=2 * vectors // threads + 16, work=x.size)
    return Tokens(halves, scales)


def multiply(
    tiling: LinearTiling, split_groups: int, weights: PackedRows, x: Tokens, bias: Tensor | None, out: Tensor
) -> None:
    """`out = x @ weights.T + bias`, with workgroups that take `split_groups` groups of columns each."""
    splits = ceil_div(weights.groups, split_groups)
    if splits == 1:
        _launch_product(tiling, split_groups, weights, x, bias, out)
        return
    partials = Tensor.empty(out.device, (splits * out.shape[0], round_up(weights.rows, QUAD)), FLOAT32)
    _launch_product(tiling, split_groups, weights, x, None, partials)
    _launch_sum(partials, bias, out, bool(tiling.constants["NATIVE_HALVES"]))


def _launch_product(
    tiling: LinearTiling, split_groups: int, weights: PackedRows, x: Tokens, bias: Tensor | None, out: Tensor
) -> None:
    tokens, rows = x.values.shape[0], out.shape[1]
    constants = {
        **tiling.constants,
        **weights.layout_constants,
        **_result_constants(out),
        "X_FORMAT": FORMATS[x.values.dtype],
        "WHOLE_BANDS": bool(tiling.constants["groups"]) and round_up(rows, QUAD) % weights.band_rows == 0,
    }
    push = {
        **_result_push(bias, out),
        "tokens": tokens,
        "groups": weights.groups,
        "split_groups": split_groups,
        "x_stride": x.values.strides[0],
        "has_token_scales": x.scales is not None,
        "weight_prescale": weights.prescale,
        "weight_unscale": 1 / weights.prescale,
        "zero": 0,
    }
    launch(
        out.device,
        specialize(tiling.shader, constants, tiling.subgroup_size),
        (ceil_div(rows, tiling.rows), ceil_div(tokens, tiling.tokens), ceil_div(weights.groups, split_groups)),
        {"weights": weights.records, "x": x.values, "token_scales": x.scales, "bias": bias, "result": out},
        push,
        loops=tiling.loops(split_groups),
        work=2 * rows * tokens * weights.groups * GROUP,
    )


def _launch_sum(partials: Tensor, bias: Tensor | None, out: Tensor, native_halves: bool) -> None:
    tokens, rows = out.shape
    splits = partials.shape[0] // tokens
    kernel = specialize(
        "linear_sum", {"THREADS": SUM_THREADS, "NATIVE_HALVES": native_halves, **_result_constants(out)}
    )
    grid = (ceil_div(rows, QUAD * SUM_THREADS), tokens, 1)
    push = {**_result_push(bias, out), "tokens": tokens, "splits": splits}
    bindings = {"partials": partials, "bias": bias, "result": out}
    launch(out.device, kernel, grid, bindings, push, loops=splits + 16, work=partials.size)


def _result_constants(out: Tensor) -> dict[str, Scalar]:
    whole_quads = (out.shape[1] | out.strides[0] | out.offset) % QUAD == 0
    return {"RESULT_FORMAT": FORMATS[out.dtype], "WHOLE_QUADS": whole_quads}


def _result_push(bias: Tensor | None, out: Tensor) -> dict[str, Scalar]:
    return {
        "rows": out.shape[1],
        "result_stride": out.strides[0],
        "has_bias": bias is not None,
        "bias_format": 0 if bias is None else FORMATS[bias.dtype],
    }
