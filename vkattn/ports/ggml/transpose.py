"""ggml's transposes."""

from collections.abc import Sequence

import numpy as np

from vkattn.core.arguments import flag
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.launch import launch
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32, DType
from vkattn.integers import ceil_div, round_up
from vkattn.ports.call import PortCall, sized_kernel
from vkattn.ports.ggml.paths import Path, quads, uses_images, variant

# The GEMM reads tokens in eights.
TOKEN_TILE = 8
# A workgroup of 8 x 8 invocations moves this many rows and columns.
GROUP_SIDE = 32
# A ragged tile gathers four quads of four elements.
_LOOPS = 32


def launch_transpose(source: Tensor, target: Tensor, *, images: bool, specialize: bool = False) -> None:
    """Dense [rows, cols] to dense [cols, rows]; from fp32 to fp16, the target's rows are padded to `TOKEN_TILE`."""
    rows, cols = source.shape
    source_bits, target_bits = source.dtype.itemsize * 8, target.dtype.itemsize * 8
    shader = f"transpose_{source_bits}" + ("" if source_bits == target_bits else f"_{target_bits}")
    sizes = {"rows": rows, "cols": cols}
    launch(
        source.device,
        sized_kernel(variant(shader, images), sizes, specialize),
        (ceil_div(cols, GROUP_SIDE), ceil_div(target.shape[1], GROUP_SIDE), 1),
        {
            "source": quads(source, np.dtype(f"uint{source_bits}"), images),
            "target": quads(target, np.dtype(f"uint{target_bits}"), images),
        },
        sizes,
        loops=_LOOPS,
        work=4 * target.size,
    )


@torch_guarded
def transpose_16(
    input: ArrayLike,
    *,
    path: Path = "buffer",
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Transpose 16-bit elements bit for bit: `output[c, r] = input[r, c]`.

    `input` is [rows, cols] of uint16, int16, float16 or bfloat16, and the result [cols, rows] of the same type.
    `path="image"` goes through texel buffers, and `specialize` bakes the sizes into the pipeline.
    """
    allowed = (np.dtype(np.uint16), np.dtype(np.int16), FLOAT16, BFLOAT16)
    return _transpose(PortCall(device, out, input=input), allowed, None, path, specialize, out)


@torch_guarded
def transpose_32(
    input: ArrayLike,
    *,
    path: Path = "buffer",
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Transpose 32-bit elements bit for bit: `output[c, r] = input[r, c]`.

    `input` is [rows, cols] of uint32, int32 or float32. The rest is as in `transpose_16`.
    """
    return _transpose(PortCall(device, out, input=input), (UINT32, INT32, FLOAT32), None, path, specialize, out)


@torch_guarded
def transpose_32_16(
    input: ArrayLike,
    *,
    path: Path = "buffer",
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Prepare activations for `gemm_noshuffle_q5_k_f32`: `output[c, r] = float16(input[r, c])`.

    `input` is float32 [rows, cols]. The result is float16 [cols, rows rounded up to 8], with zeros in the padding,
    rounded to nearest even. Magnitudes past 65504 become infinite. The rest is as in `transpose_16`.
    """
    return _transpose(PortCall(device, out, input=input), (FLOAT32,), FLOAT16, path, specialize, out)


def _transpose(
    call: PortCall, allowed: Sequence[DType], narrowed: DType | None, path: Path, specialize: bool, out: ArrayLike
) -> ArrayLike:
    rows, cols = call.shape("input", "rows", "cols")
    dtype = call.dtype("input", allowed=allowed)
    images, specialize = uses_images(path), flag("specialize", specialize)
    with call.device.operation():
        if narrowed is None:
            target = call.output((cols, rows), dtype, out)
        else:
            target = call.output((cols, round_up(rows, TOKEN_TILE)), narrowed, out)
        launch_transpose(call.tensor("input"), target, images=images, specialize=specialize)
        return call.result(target)
