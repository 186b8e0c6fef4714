"""Runs a plan of `linear` on Tensors."""

from collections.abc import Sequence

from vkattn.core.copy import copy, fill
from vkattn.core.tensor import Tensor
from vkattn.integers import round_up, spans
from vkattn.ops.linear.formats import GROUP
from vkattn.ops.linear.launchers import Tokens, multiply, to_half
from vkattn.ops.linear.packed import PackedRows
from vkattn.ops.linear.plan.plans import LinearPlan


def run_plan(plan: LinearPlan, x: Tensor, pieces: Sequence[PackedRows], bias: Tensor | None, out: Tensor) -> None:
    """`out = x @ weights.T + bias`, for dense x [tokens, depth], bias [rows] and out [tokens, rows]."""
    tiling = plan.tiling
    for token_span in spans(x.shape[0], plan.tokens):
        values = _whole_groups(x.narrow(0, *token_span))
        tokens = to_half(values, bool(tiling.constants["NATIVE_HALVES"])) if tiling.half_tokens else Tokens(values)
        results, done = out.narrow(0, *token_span), 0
        for piece in pieces:
            for first, rows in spans(piece.rows, plan.rows):
                addend = None if bias is None else bias.narrow(0, done, rows)
                target = results.narrow(1, done, rows)
                multiply(tiling, plan.split_groups, piece.narrow(first, rows), tokens, addend, target)
                done += rows


def _whole_groups(x: Tensor) -> Tensor:
    """`x` with rows that start on 16 bytes and are padded with zeros, which plain weights of any depth need."""
    tokens, depth = x.shape
    if depth % GROUP == 0 and x.offset % 8 == 0:
        return x
    padded = Tensor.empty(x.device, (tokens, round_up(depth, GROUP)), x.dtype)
    copy(x, padded.narrow(1, 0, depth))
    fill(padded.narrow(1, depth, padded.shape[1] - depth), 0)
    return padded
