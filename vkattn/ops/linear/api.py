"""Activations times quantized weights."""

import functools
import itertools
import math
from collections.abc import Iterator

from vkattn.core import matrix_order, self_test, tuning
from vkattn.core.arguments import float_array, one_of, result_device
from vkattn.core.arrays import (
    Array,
    ArrayLike,
    deliver,
    dense_on,
)
from vkattn.core.copy import copy
from vkattn.core.matrices import matrix_shape
from vkattn.core.tensor import Tensor
from vkattn.dtypes import device_dtype
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.linear import noshuffle
from vkattn.ops.linear.known_values import gives_known_values
from vkattn.ops.linear.plan.fragments import fragment_constants
from vkattn.ops.linear.plan.plans import Family, Hardware, LinearPlan, LinearProblem, families_for, plans, tuning_key
from vkattn.ops.linear.plan.tilings import PORTABLE_FAMILIES
from vkattn.ops.linear.run import run_plan
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.runtime.device import Device

KERNELS = ("auto", "matvec", "coopmat", "tiled", "portable", "noshuffle", "noshuffle_image")
_MOST_REMEMBERED_PLANS = 1024
_RIVALS_OF_A_FAMILY = 3  # candidates from each family but the default one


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
    device = result_device(None, {"x": source, "w": w.pieces[0].records, "bias": addend}, out, shape, source.dtype)
    tokens = math.prod(shape[:-1])
    with device.operation():
        result = out if isinstance(out, Tensor) and out.is_dense else Tensor.empty(device, shape, dtype)
        if tokens:
            matrix = dense_on(source, device, "x").reshape(tokens, w.shape[1])
            vector = None if addend is None else dense_on(addend, device, "bias")
            _multiply(matrix, w, vector, result.reshape(tokens, w.shape[0]), kernel)
        if isinstance(out, Tensor) and out is not result:
            copy(result, out)
    return deliver(result, x, source.dtype, out)


def candidates(device: Device, problem: LinearProblem) -> list[dict[str, int]]:
    """Choices worth timing and storing under `tuning_key(problem)`, the default first."""
    choices: list[dict[str, int]] = []
    for _, family in itertools.groupby(_trusted_plans(device, problem, "auto"), lambda plan: plan.family):
        best = itertools.islice(family, _RIVALS_OF_A_FAMILY if choices else None)
        choices += [{name: int(value) for name, value in plan.choice.items()} for plan in best]
    return choices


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


def _multiply(x: Tensor, w: QuantizedWeight, bias: Tensor | None, out: Tensor, kernel: str) -> None:
    if kernel.startswith("noshuffle"):
        noshuffle.multiply(x, w, bias, out, images=kernel == "noshuffle_image")
        return
    key, remembered = (LinearProblem(w.format, *w.shape, x.shape[0], x.dtype), kernel), tuning.plans(w.device)
    plan = remembered.get(key)
    if plan is None:
        if len(remembered) >= _MOST_REMEMBERED_PLANS:
            remembered.clear()
        plan = remembered[key] = _choose(w.device, *key)
    run_plan(plan, x, w.pieces, bias, out)


def _choose(device: Device, problem: LinearProblem, kernel: str) -> LinearPlan:
    tuned = tuning.lookup(device, tuning_key(problem))
    default = None
    for plan in _trusted_plans(device, problem, kernel):
        if tuned is None or plan.choice == tuned:
            return plan
        default = default or plan
    if default is not None:
        return default
    if kernel == "coopmat":
        device.require({"cooperative_matrix"}, 'kernel="coopmat"')
    raise UnsupportedError(
        f'kernel="{kernel}" has no form for {problem.format} weights of shape {(problem.rows, problem.depth)} '
        f"that fits {device.name} and passed its self-test; use another kernel or device"
    )


def _trusted_plans(device: Device, problem: LinearProblem, kernel: str) -> Iterator[LinearPlan]:
    """A family is tested only when its turn comes."""
    hardware = hardware_of(device)
    for family in families_for(hardware, problem, kernel):
        for plan in plans(hardware, problem, [family]):
            if _is_trusted(device, hardware, family):
                yield plan


def _is_trusted(device: Device, hardware: Hardware, family: Family) -> bool:
    check = functools.partial(gives_known_values, device, hardware, family)
    return family in PORTABLE_FAMILIES or self_test.passes(device, f"linear_{family.name.lower()}", check)


def hardware_of(device: Device) -> Hardware:
    shape = matrix_shape(device.capabilities, "float16")
    layout = None if shape is None else fragment_constants(shape, matrix_order.probe(device, shape))
    return Hardware(device.capabilities, shape, layout)
