"""Launches a product of weights and tokens, and the small kernels before and after it."""

from typing import NamedTuple

from vkattn.compiler.module import Scalar
from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS, NO_FORMAT
from vkattn.integers import ceil_div, next_power_of_two, previous_power_of_two, round_up
from vkattn.ops.linear.formats import GROUP, QUAD
from vkattn.ops.linear.packed import PackedRows
from vkattn.ops.linear.plan.tilings import SUM_THREADS, LinearTiling
from vkattn.runtime.capabilities import Capabilities

_MOST_CACHED = 8  # vectors of a token that an invocation of linear_to_half.comp keeps in registers


ACTIVATIONS = ("silu", "gelu_tanh")  # in the order of prologue.glsl's numbers
RESULT_ACTIVATIONS = (None, *ACTIVATIONS, "gelu", "relu")  # and of results.glsl's


class Prologue(NamedTuple):
    """What is done to x ahead of the product (shaders/ops/linear/prologue.glsl)."""

    norm: Tensor | None = None  # [1, depth]
    gate: Tensor | None = None  # [tokens, depth]
    activation: str = "silu"
    eps: float = 0.0
    depth: int = 1  # without any padding

    @property
    def is_empty(self) -> bool:
        return self.norm is None and self.gate is None

    @property
    def constants(self) -> dict[str, Scalar]:
        if self.is_empty:
            return {}
        formats = {"NORM_FORMAT": _format_of(self.norm), "GATE_FORMAT": _format_of(self.gate)}
        return {**formats, "ACTIVATION": 0 if self.gate is None else ACTIVATIONS.index(self.activation)}

    @property
    def push(self) -> dict[str, Scalar]:
        return {"gate_stride": _token_stride(self.gate), "inverse_depth": 1 / self.depth, "eps": self.eps}


NO_PROLOGUE = Prologue()


class Tokens(NamedTuple):
    """Activations whose rows start on 16 bytes and hold whole groups."""

    values: Tensor  # [tokens, depth]
    scales: Tensor | None = None  # per token, the factor that undoes its prescaling
    prologue: Prologue = NO_PROLOGUE  # what the product has yet to do


class Results(NamedTuple):
    """Where a product goes, and what is added to it."""

    out: Tensor  # [tokens, rows]
    bias: Tensor | None = None
    residual: Tensor | None = None  # like `out`
    activation: str | None = None  # after the bias, and before the residual


def _format_of(tensor: Tensor | None) -> int:
    return NO_FORMAT if tensor is None else FORMATS[tensor.dtype]


def _token_stride(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.shape[0] == 1 else tensor.strides[0]


def _conversion_shape(capabilities: Capabilities, tokens: int, vectors: int) -> tuple[int, int]:
    """The invocations for a token, and the vectors that each caches. Few tokens are bound by latency, so take more."""
    limits, is_software = capabilities.limits, capabilities.type == "software"
    most = previous_power_of_two(min(limits.threads, 1024))
    each = _MOST_CACHED if is_software else 4 if tokens > capabilities.compute_units else 1
    threads = min(max(next_power_of_two(ceil_div(vectors, each)), 64), most)
    return threads, _MOST_CACHED if is_software else min(ceil_div(vectors, threads), _MOST_CACHED)


def convert_tokens(x: Tensor, prologue: Prologue, to_half: bool, native_halves: bool) -> Tokens:
    """`x` after the prologue: in fp32, or in fp16 with each token prescaled by a power of two into fp16's range."""
    if prologue.is_empty and (x.dtype == FLOAT16 or not to_half):
        return Tokens(x)
    device, (tokens, depth) = x.device, x.shape
    vectors = depth // 4
    threads, cached = _conversion_shape(device.capabilities, tokens, vectors)
    constants = {"THREADS": threads, "CACHED": cached, "X_FORMAT": FORMATS[x.dtype], "NATIVE_HALVES": native_halves}
    kernel = specialize("linear_to_half", {**constants, "TO_HALF": to_half, **prologue.constants})
    values = Tensor.empty(device, x.shape, FLOAT16 if to_half else FLOAT32)
    scales = Tensor.empty(device, (tokens,), FLOAT32) if to_half else None
    bindings = {"x": x, "halves": values, "token_scales": scales, "norm": prologue.norm, "gate": prologue.gate}
    push = {"tokens": tokens, "vectors": vectors, "x_stride": _token_stride(x), **prologue.push}
    launch(device, kernel, (1, tokens, 1), bindings, push, loops=2 * vectors // threads + 16, work=x.size)
    return Tokens(values, scales)


def multiply(tiling: LinearTiling, split_groups: int, weights: PackedRows, x: Tokens, results: Results) -> None:
    """`out = x @ weights.T + bias + residual`, with workgroups that take `split_groups` groups of columns each."""
    splits, out = ceil_div(weights.groups, split_groups), results.out
    if splits == 1:
        _launch_product(tiling, split_groups, weights, x, results)
        return
    partials = Tensor.empty(out.device, (splits * out.shape[0], round_up(weights.rows, QUAD)), FLOAT32)
    _launch_product(tiling, split_groups, weights, x, Results(partials))
    _launch_sum(partials, results, bool(tiling.constants["NATIVE_HALVES"]))


def _launch_product(tiling: LinearTiling, split_groups: int, weights: PackedRows, x: Tokens, results: Results) -> None:
    tokens, rows = x.values.shape[0], results.out.shape[1]
    constants = {
        **tiling.constants,
        **weights.layout_constants,
        **_result_constants(results),
        **x.prologue.constants,
        "X_FORMAT": FORMATS[x.values.dtype],
        "WHOLE_BANDS": bool(tiling.constants["groups"]) and round_up(rows, QUAD) % weights.band_rows == 0,
    }
    push = {
        **_result_push(results),
        **x.prologue.push,
        "tokens": tokens,
        "groups": weights.groups,
        "split_groups": split_groups,
        "x_stride": _token_stride(x.values),
        "has_token_scales": x.scales is not None,
        "weight_prescale": weights.prescale,
        "weight_unscale": 1 / weights.prescale,
        "zero": 0,
    }
    bindings = {"weights": weights.records, "x": x.values, "token_scales": x.scales, **_result_bindings(results)}
    launch(
        results.out.device,
        specialize(tiling.shader, constants, tiling.subgroup_size),
        (ceil_div(rows, tiling.rows), ceil_div(tokens, tiling.tokens), ceil_div(weights.groups, split_groups)),
        bindings | {"norm": x.prologue.norm, "gate": x.prologue.gate},
        push,
        loops=tiling.loops(split_groups),
        work=2 * rows * tokens * weights.groups * GROUP,
    )


def _launch_sum(partials: Tensor, results: Results, native_halves: bool) -> None:
    tokens, rows = results.out.shape
    splits = partials.shape[0] // tokens
    kernel = specialize(
        "linear_sum", {"THREADS": SUM_THREADS, "NATIVE_HALVES": native_halves, **_result_constants(results)}
    )
    grid = (ceil_div(rows, QUAD * SUM_THREADS), tokens, 1)
    push = {**_result_push(results), "tokens": tokens, "splits": splits}
    bindings = {"partials": partials, **_result_bindings(results)}
    launch(partials.device, kernel, grid, bindings, push, loops=splits + 16, work=partials.size)


def _result_bindings(results: Results) -> dict[str, Tensor | None]:
    return {"result": results.out, "bias": results.bias, "residual": results.residual}


def _result_constants(results: Results) -> dict[str, Scalar]:
    out, _, residual, activation = results
    starts = _token_stride(out) | out.offset | _token_stride(residual) | (0 if residual is None else residual.offset)
    formats = {"RESULT_FORMAT": FORMATS[out.dtype], "RESIDUAL_FORMAT": _format_of(residual)}
    formats["RESULT_ACTIVATION"] = RESULT_ACTIVATIONS.index(activation)
    return {**formats, "WHOLE_QUADS": (out.shape[1] | starts) % QUAD == 0}


def _result_push(results: Results) -> dict[str, Scalar]:
    out, bias, residual, _ = results
    return {
        "rows": out.shape[1],
        "result_stride": _token_stride(out),
        "residual_stride": _token_stride(residual),
        "has_bias": bias is not None,
        "bias_format": 0 if bias is None else FORMATS[bias.dtype],
    }
