"""The steps around the GEMM that make a linear layer of it."""

from typing import NamedTuple

import numpy as np

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS
from vkattn.integers import ceil_div, round_up
from vkattn.ports.ggml.gemm import BLOCK, SCALE_BYTES, NoshuffleWeights
from vkattn.ports.ggml.transpose import TOKEN_TILE, launch_transpose
from vkattn.ports.workgroups import most_threads

THREADS = 64


class Activations(NamedTuple):
    transposed: Tensor  # fp16 [k, padded n]
    factors: Tensor  # fp32 [n]: what each token was divided by


def to_noshuffle(blocks: Tensor, *, images: bool) -> NoshuffleWeights:
    """The noshuffle form of GGUF Q5_K blocks, given as words: [m, k / 256, 44], of any row stride."""
    device, (m, count, _) = blocks.device, blocks.shape
    by_row = NoshuffleWeights(
        q=Tensor.empty(device, (m, count * BLOCK // 4), np.dtype(np.uint16)),
        qh=Tensor.empty(device, (m, count * BLOCK // 8), np.dtype(np.uint8)),
        s=Tensor.empty(device, (m, count, SCALE_BYTES), np.dtype(np.uint8)),
        d=Tensor.empty(device, (m, count), FLOAT16),
        dm=Tensor.empty(device, (m, count), FLOAT16),
    )
    launch(
        device,
        specialize("noshuffle_repack", {}),
        (ceil_div(count * 8, THREADS), m, 1),
        {"blocks": blocks, **by_row._asdict()},
        {"row_blocks": count, "row_stride": blocks.strides[0]},
        loops=0,
        work=2 * m * count * BLOCK,
    )

    def transposed(source: Tensor) -> Tensor:
        target = Tensor.empty(device, source.shape[::-1], source.dtype)
        launch_transpose(source, target, images=images)
        return target

    q, qh, s, d, dm = by_row
    return NoshuffleWeights(transposed(q), transposed(qh), s, transposed(d), transposed(dm))


def prepare_activations(x: Tensor, *, images: bool) -> Activations:
    """Scale each token of [n, k] into fp16's range, and transpose."""
    device, (n, k) = x.device, x.shape
    scaled, factors = Tensor.empty(device, (n, k), FLOAT32), Tensor.empty(device, (n,), FLOAT32)
    threads = most_threads(device.capabilities)
    launch(
        device,
        specialize("noshuffle_normalize", {"FORMAT": FORMATS[x.dtype], "THREADS": threads}),
        (n, 1, 1),
        {"x": x, "scaled": scaled, "factors": factors},
        {"k": k, "token_stride": x.strides[0], "column_stride": x.strides[1]},
        loops=2 * (ceil_div(k, threads) + 1),
        work=8 * x.size,
    )
    transposed = Tensor.empty(device, (k, round_up(n, TOKEN_TILE)), FLOAT16)
    launch_transpose(scaled, transposed, images=images)
    return Activations(transposed, factors)


def finish(sums: Tensor, factors: Tensor, addend: Tensor | None, result: Tensor) -> None:
    """`result = sums * factors[:, None] + addend`, all [n, m]. The last two have any strides and float type."""
    n, m = sums.shape
    addend_strides = (0, 0) if addend is None else addend.strides
    constants = {"FORMAT": FORMATS[result.dtype]}
    if addend is not None:
        constants |= {"ADD": True, "ADDEND_FORMAT": FORMATS[addend.dtype]}
    launch(
        sums.device,
        specialize("noshuffle_finish", constants),
        (ceil_div(m, THREADS), n, 1),
        {"sums": sums, "factors": factors, "addend": addend, "result": result},
        {
            "rows": m,
            "addend_token_stride": addend_strides[0],
            "addend_row_stride": addend_strides[1],
            "result_token_stride": result.strides[0],
            "result_row_stride": result.strides[1],
        },
        loops=0,
        work=8 * sums.size,
    )
