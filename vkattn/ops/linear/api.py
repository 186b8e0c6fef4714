"""Activations times quantized weights."""

import math

from vkattn.core.arguments import float_array, one_of, result_device
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    deliver,
    dense_on,
    result_tensor,
)
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import device_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.linear import routing
from vkattn.ops.linear.weight import QuantizedWeight

KERNELS = ("auto", "matvec", "coopmat", "tiled", "portable", "noshuffle", "noshuffle_image")


@torch_guarded
def linear(
    x: ArrayLike, w: QuantizedWeight, bias: ArrayLike = None, *, out: ArrayLike = None, kernel: str = "auto"
) -> ArrayLike:
    """`x @ w.T + bias` on the device of `w`: [..., in] to [..., out], of the kind and dtype of `x`.

    `x` and `bias` ([out]) may each be fp32, fp16, bf16 or float64. Sums are fp32. The matrix units round weights and
    activations to fp16, once each is scaled into range. `kernel` forces a route: "matvec" (for a few tokens),
    "coopmat", "tiled" (or "portable"), or for Q5_K, ggml's "noshuffle" and "noshuffle_image".
    """
    kernel = one_of("kernel", kernel, KERNELS)
    source, addend = _checked_inputs(x, w, bias, kernel)
    shape, dtype = (*source.shape[:-1], w.shape[0]), device_dtype(source.dtype)
    inputs = {"w": w.pieces[0].records, "x": source, "bias": addend}
    device = result_device(None, inputs, out, shape, source.dtype, like="x")
    tokens = math.prod(shape[:-1])
    with device.operation():
        result = result_tensor(out, device, shape, dtype, lambda view: view.is_dense)
        if tokens:
            matrix = dense_on(source, device, "x").reshape(tokens, w.shape[1])
            vector = None if addend is None else dense_on(addend, device, "bias")
            routing.run(matrix, w, vector, result.reshape(tokens, w.shape[0]), kernel)
    return deliver(result, x, source.dtype, out)


def _checked_inputs(x: ArrayLike, w: QuantizedWeight, bias: ArrayLike, kernel: str) -> tuple[Array, Array | None]:
    if not isinstance(w, QuantizedWeight):
        raise InvalidArgumentError(f"w is {type(w).__name__}; make it with QuantizedWeight.from_bytes or from_gguf")
    rows, depth = w.shape
    source, addend = float_array("x", x), None if bias is None else float_array("bias", bias)
    if source.shape[-1:] != (depth,):
        raise InvalidArgumentError(f"x has shape {source.shape}, but w is {w.shape}; its last axis must be {depth}")
    if addend is not None and addend.shape != (rows,):
        raise InvalidArgumentError(f"bias has shape {addend.shape}, but w is {w.shape}; it must be {(rows,)}")
    if kernel.startswith("noshuffle") and w.format != "Q5_K":
        raise UnsupportedError(f'kernel="{kernel}" takes Q5_K weights, and w is {w.format}; use kernel="auto"')
    return source, addend
