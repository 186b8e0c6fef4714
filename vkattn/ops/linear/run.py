"""Runs a plan of `linear` on Tensors."""

import functools
from collections.abc import Sequence

from vkattn.compiler.library import load_module
from vkattn.core.copy import copy, fill
from vkattn.core.tensor import Tensor
from vkattn.integers import round_up, spans
from vkattn.ops.linear.formats import GROUP
from vkattn.ops.linear.launchers import NO_PROLOGUE, Prologue, Results, Tokens, convert_tokens, multiply
from vkattn.ops.linear.packed import PackedRows
from vkattn.ops.linear.plan.plans import LinearPlan
from vkattn.ops.linear.plan.tilings import LinearTiling


def run_plan(
    plan: LinearPlan,
    x: Tensor,
    pieces: Sequence[PackedRows],
    bias: Tensor | None,
    out: Tensor,
    prologue: Prologue = NO_PROLOGUE,
    residual: Tensor | None = None,
    activation: str | None = None,
) -> None:
    """`out = activation(prologue(x) @ weights.T + bias) + residual`, for matrices of dense rows, one for each token."""
    tiling, limits = plan.tiling, x.device.capabilities.limits
    most_tokens = plan.tokens
    for array in (x, out, prologue.gate, residual):
        if array is not None and array.buffer.nbytes > limits.binding_reach:
            row_bytes = max(array.strides[0], array.shape[1]) * array.dtype.itemsize
            most_tokens = min(most_tokens, max(limits.binding_reach // row_bytes, 1))
    in_product = not prologue.is_empty and tiling.has_prologue
    if in_product and prologue.norm is not None:  # each workgroup must see all of x, and hold its sums of squares
        in_product = plan.split_groups >= pieces[0].groups and _shared_bytes_with_norm(tiling) <= limits.shared_bytes
    if prologue.norm is not None:
        prologue = prologue._replace(norm=_whole_groups(prologue.norm))

    for span in spans(x.shape[0], most_tokens):
        values, own = _whole_groups(x.narrow(0, *span)), prologue
        if prologue.gate is not None:
            own = prologue._replace(gate=_whole_groups(prologue.gate.narrow(0, *span)))
        if in_product:
            tokens = Tokens(values, None, own)
        else:
            tokens = convert_tokens(values, own, tiling.half_tokens, bool(tiling.constants["NATIVE_HALVES"]))
        done = 0
        for piece in pieces:
            for first, rows in spans(piece.rows, plan.rows):
                results = Results(
                    out.narrow(0, *span).narrow(1, done, rows),
                    None if bias is None else bias.narrow(0, done, rows),
                    None if residual is None else residual.narrow(0, *span).narrow(1, done, rows),
                    activation,
                )
                multiply(tiling, plan.split_groups, piece.narrow(first, rows), tokens, results)
                done += rows


@functools.lru_cache(maxsize=256)
def _shared_bytes_with_norm(tiling: LinearTiling) -> int:
    return load_module(tiling.shader).shared_bytes({**tiling.constants, "NORM_FORMAT": 0})


def _whole_groups(x: Tensor) -> Tensor:
    """`x` with rows that start on 16 bytes and are padded with zeros, which plain weights of any depth need."""
    tokens, depth = x.shape
    if depth % GROUP == 0 and x.offset % 8 == 0 and (tokens == 1 or x.strides[0] % 8 == 0):
        return x
    padded = Tensor.empty(x.device, (tokens, round_up(depth, GROUP)), x.dtype)
    copy(x, padded.narrow(1, 0, depth))
    fill(padded.narrow(1, depth, padded.shape[1] - depth), 0)
    return padded
