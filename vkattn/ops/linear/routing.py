"""The kernels and tiles that a call of `linear` may run on."""

import functools
from collections.abc import Iterator

from vkattn.core import matrix_order, tuning
from vkattn.core.choosing import Candidate, Chooser
from vkattn.core.copy import dense
from vkattn.core.matrices import matrix_shape
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32
from vkattn.ops.linear import noshuffle
from vkattn.ops.linear.known_values import gives_known_values
from vkattn.ops.linear.launchers import Prologue
from vkattn.ops.linear.plan.fragments import fragment_constants
from vkattn.ops.linear.plan.plans import Hardware, LinearPlan, LinearProblem, families_for, plans, tuning_key
from vkattn.ops.linear.plan.tilings import PORTABLE_FAMILIES
from vkattn.ops.linear.run import run_plan
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.runtime.device import Device


def run(
    x: Tensor,
    w: QuantizedWeight,
    bias: Tensor | None,
    out: Tensor,
    kernel: str,
    prologue: Prologue,
    residual: Tensor | None,
    activation: str | None,
) -> None:
    """`out = activation(prologue(x) @ w.T + bias) + residual`, for matrices of dense rows, one for each token."""
    if kernel.startswith("noshuffle"):
        noshuffle.multiply(dense(x), w, bias, out, images=kernel == "noshuffle_image")
    else:
        dtype = out.dtype if out.dtype.itemsize > x.dtype.itemsize else x.dtype
        problem = LinearProblem(w.format, *w.shape, x.shape[0], dtype if prologue.is_empty else FLOAT32)
        operands = (x, w.pieces, bias, out, prologue, residual, activation)
        _CHOOSER.run(w.device, problem, kernel, lambda plan: run_plan(plan, *operands))


def candidates(device: Device, problem: LinearProblem) -> tuple[str, list[tuning.Choice]]:
    """The tuning key of `problem`, and the tiles worth timing, the default first."""
    return _CHOOSER.rivals(device, problem)


def hardware_of(device: Device) -> Hardware:
    shape = matrix_shape(device.capabilities, "float16")
    layout = None if shape is None else fragment_constants(shape, matrix_order.probe(device, shape))
    return Hardware(device.capabilities, shape, layout)


def _offer(device: Device, problem: LinearProblem, kernel: str) -> Iterator[Candidate[LinearPlan]]:
    hardware, key = hardware_of(device), tuning_key(problem)
    families = families_for(hardware, problem, kernel)
    # Either portable family takes any number of tokens, if the driver refuses all that suit this number.
    spares = sorted(PORTABLE_FAMILIES.difference(families)) if kernel == "auto" else []
    for family in (*families, *spares):
        is_exempt = family in PORTABLE_FAMILIES and device.capabilities.has_tested_driver
        check = None if is_exempt else functools.partial(gives_known_values, device, hardware, family)
        name, own_key = f"linear_{family.name.lower()}", f"{key}, spare" if family in spares else key
        for plan in plans(hardware, problem, [family]):
            yield Candidate(plan, own_key, {size: int(value) for size, value in plan.choice.items()}, name, check)


def _why_none(device: Device, problem: LinearProblem, kernel: str) -> str:
    if kernel == "coopmat":
        device.require({"cooperative_matrix"}, 'kernel="coopmat"')
    return (
        f'kernel="{kernel}" has no form for {problem.format} weights of shape {(problem.rows, problem.depth)} '
        f"that fits {device.name} and passed its self-test; use another kernel or device"
    )


_CHOOSER = Chooser(_offer, _why_none)
