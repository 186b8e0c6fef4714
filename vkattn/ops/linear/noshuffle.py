"""`linear` on ggml's route: repack, transposes, `transpose_32_16`, `gemm_noshuffle_q5_k_f32`.

The noshuffle form is made piece by piece on every call and then dropped, so a weight keeps its one resident copy.
"""

from collections.abc import Sequence

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.integers import spans
from vkattn.ops.linear.repack import restore_q5_k
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.ports.ggml.gemm import BLOCK, NoshuffleWeights, launch_gemm
from vkattn.ports.ggml.plan import plan_cut
from vkattn.ports.ggml.steps import Activations, finish, prepare_activations, to_noshuffle


def multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, out: Tensor, *, images: bool) -> None:
    """`out = x @ weight.T + bias`, for x [n, k], Q5_K weights [m, k] and out [n, m]."""
    device, (tokens, depth) = x.device, x.shape
    if images:
        device.require(["texel_buffers"], 'kernel="noshuffle_image"')
    cut = plan_cut(device.capabilities.limits, max(piece.rows for piece in weight.pieces), depth, images)
    token_spans = list(spans(tokens, min(cut.tokens, _bindable_tokens(x), _bindable_tokens(out))))
    column_spans = list(spans(depth, cut.depth))
    activations = [
        [prepare_activations(x.narrow(0, *span).narrow(1, *columns), images=images) for columns in column_spans]
        for span in token_spans
    ]
    done = 0
    for piece in weight.pieces:
        for first, rows in spans(piece.rows, cut.rows):
            blocks = restore_q5_k(piece, first, rows)
            weights = [
                to_noshuffle(blocks.narrow(1, start // BLOCK, width // BLOCK), images=images)
                for start, width in column_spans
            ]
            for span, prepared in zip(token_spans, activations, strict=True):
                result = out.narrow(0, *span).narrow(1, done, rows)
                addend = None if bias is None else bias.narrow(0, done, rows).broadcast_to(result.shape)
                _sum_products(weights, prepared, addend, result, images)
            done += rows


def _sum_products(
    weights: Sequence[NoshuffleWeights],
    activations: Sequence[Activations],
    addend: Tensor | None,
    result: Tensor,
    images: bool,
) -> None:
    """Add up the products of the slices of the depth, in fp32 until the last."""
    sums = Tensor.empty(result.device, result.shape, FLOAT32)
    for columns, tokens in zip(weights, activations, strict=True):
        total = result if columns is weights[-1] else Tensor.empty(result.device, result.shape, FLOAT32)
        launch_gemm(columns, tokens.transposed, sums, images=images)
        finish(sums, tokens.factors, addend, total)
        addend = total


def _bindable_tokens(tensor: Tensor) -> int:
    """How many of the tensor's rows one binding reaches."""
    spare = tensor.device.capabilities.limits.binding_reach - tensor.narrow(0, 0, 1).span_bytes
    return 1 + max(spare, 0) // max(tensor.strides[0] * tensor.dtype.itemsize, 1)
