"""Activations times quantized weights."""

import math
from typing import Any

from vkattn.core.arguments import float_array, number, one_of, result_device
from vkattn.core.arrays import Array, ArrayLike, deliver, resident, result_tensor
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import DEVICE_FLOATS, DType, as_dtype, device_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.linear import routing
from vkattn.ops.linear.launchers import ACTIVATIONS, RESULT_ACTIVATIONS, Prologue
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.runtime.device import Device

KERNELS = ("auto", "matvec", "coopmat", "tiled", "portable", "noshuffle", "noshuffle_image")


@torch_guarded
def linear(
    x: ArrayLike,
    w: QuantizedWeight,
    bias: ArrayLike = None,
    *,
    norm: ArrayLike = None,
    eps: float = 1e-6,
    gate: ArrayLike = None,
    activation: str = "silu",
    result_activation: str | None = None,
    residual: ArrayLike = None,
    dtype: Any = None,
    out: ArrayLike = None,
    kernel: str = "auto",
) -> ArrayLike:
    """`x @ w.T + bias` on the device of `w`: [..., in] to [..., out], of the kind of `x`.

    Each array may be fp32, fp16, bf16 or float64. Sums are fp32. The matrix units round weights and activations to
    fp16, once each is scaled into range.

    Args:
        bias: [out].
        norm, eps: x is first replaced by `rms_norm(x, norm, eps)`.
        gate, activation: It is then multiplied by "silu" or "gelu_tanh" of `gate`, which has x's shape.
        result_activation: "gelu", "gelu_tanh", "silu" or "relu" is applied to the product plus `bias`.
        residual: Has the result's shape, and is added to it.
        dtype: The result's; by default that of `x`.
        kernel: Forces a route: "matvec" (for a few tokens), "coopmat", "tiled" (or "portable"), or for Q5_K, ggml's
            "noshuffle" and "noshuffle_image", which take none of the options above but `bias`.
    """
    kernel = one_of("kernel", kernel, KERNELS)
    arrays = _checked_arrays(x, w, {"bias": bias, "norm": norm, "gate": gate, "residual": residual})
    source, (rows, depth) = arrays["x"], w.shape
    host_dtype = source.dtype if dtype is None else _result_dtype(dtype)
    if result_activation is not None:
        result_activation = one_of("result_activation", result_activation, tuple(filter(None, RESULT_ACTIVATIONS)))
    if kernel.startswith("noshuffle"):
        _check_noshuffle(kernel, w, arrays, host_dtype, result_activation)
    activation = one_of("activation", activation, ACTIVATIONS)
    if (eps := number("eps", eps)) < 0:
        raise InvalidArgumentError(f"eps is {eps}; pass a number of at least 0")
    shape = (*source.shape[:-1], rows)
    device = result_device(None, {"w": w.pieces[0].records, **arrays}, out, shape, host_dtype, like="x")
    tokens = math.prod(shape[:-1])

    def matrix(name: str) -> Tensor | None:
        return _rows_of(arrays[name], device, name) if name in arrays else None

    with device.operation():
        result = result_tensor(out, device, shape, device_dtype(host_dtype), lambda view: view.is_dense)
        if tokens:
            values, target = _rows_of(source, device, "x"), result.reshape(tokens, rows)
            vector = resident(arrays["bias"], device, "bias") if "bias" in arrays else None
            prologue = Prologue(matrix("norm"), matrix("gate"), activation, eps, depth)
            routing.run(values, w, vector, target, kernel, prologue, matrix("residual"), result_activation)
        return deliver(result, x, host_dtype, out)


def _checked_arrays(x: ArrayLike, w: QuantizedWeight, options: dict[str, ArrayLike]) -> dict[str, Array]:
    """x, and those of the `options` that are given."""
    if not isinstance(w, QuantizedWeight):
        raise InvalidArgumentError(f"w is {type(w).__name__}; make it with QuantizedWeight.from_bytes or from_gguf")
    rows, depth = w.shape
    source = float_array("x", x)
    if source.shape[-1:] != (depth,):
        raise InvalidArgumentError(f"x has shape {source.shape}, but w is {w.shape}; its last axis must be {depth}")
    shapes = {"bias": (rows,), "norm": (depth,), "gate": source.shape, "residual": (*source.shape[:-1], rows)}
    arrays = {name: float_array(name, value) for name, value in options.items() if value is not None}
    for name, array in arrays.items():
        if array.shape != shapes[name]:
            raise InvalidArgumentError(f"{name} has shape {array.shape}, but w is {w.shape}; it must be {shapes[name]}")
    return {"x": source, **arrays}


def _result_dtype(dtype: Any) -> DType:
    found = as_dtype("dtype", dtype)
    if found not in DEVICE_FLOATS:
        raise InvalidArgumentError(f"dtype is {found}; pass float32, float16 or bfloat16")
    return found


def _check_noshuffle(
    kernel: str, w: QuantizedWeight, arrays: dict[str, Array], dtype: DType, activation: str | None
) -> None:
    if w.format != "Q5_K":
        raise UnsupportedError(f'kernel="{kernel}" takes Q5_K weights, and w is {w.format}; use kernel="auto"')
    refused = [name for name in arrays if name not in ("x", "bias")] + ["dtype"] * (dtype != arrays["x"].dtype)
    refused += ["result_activation"] * (activation is not None)
    if refused:
        raise UnsupportedError(f'kernel="{kernel}" takes no {refused[0]}; use kernel="auto"')


def _rows_of(array: Array, device: Device, name: str) -> Tensor:
    """As [tokens, columns]: a view with dense rows if there is one, such as a slice of a joined product's result."""
    return resident(array, device, name).reshape(-1, array.shape[-1])
