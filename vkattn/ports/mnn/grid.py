"""Launches the shaders that include grid.glsl."""

from collections.abc import Mapping

from vkattn.compiler.module import Scalar
from vkattn.core.launch import launch
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FORMATS, INT32
from vkattn.integers import ceil_div, spans
from vkattn.ports.call import sized_kernel
from vkattn.ports.mnn.budget import THREADS, TILE_LOOPS

# The operations that moving one tile is counted as.
MOVE_WORK = 256
# A submission's budget is sized for matrix units, which these kernels do not use.
_WORK_WEIGHT = 4


def quads(count: int) -> int:
    return ceil_div(count, 4)


def format_of(tensor: Tensor | None) -> int:
    """The tensor's FORMAT_* constant. int32 passes as the bits of fp32."""
    return FORMATS[FLOAT32 if tensor is None or tensor.dtype == INT32 else tensor.dtype]


def run(
    shader: str,
    bindings: Mapping[str, Tensor | None],
    invocations: int,
    *,
    sizes: Mapping[str, int] | None = None,
    specialize: bool = False,
    switches: Mapping[str, Scalar] | None = None,
    push: Mapping[str, Scalar] | None = None,
    loops: int = TILE_LOOPS,
    work: int = MOVE_WORK,
) -> None:
    """Run `invocations`, each of `loops` and `work`, in as many dispatches as the device's limits ask for."""
    device = next(tensor.device for tensor in bindings.values() if tensor is not None)
    limits = device.capabilities.limits
    kernel = sized_kernel(shader, sizes or {}, specialize, **(switches or {}))
    threads = int(kernel.constants.get("THREADS", THREADS))
    workgroups, workgroup_work = ceil_div(invocations, threads), work * _WORK_WEIGHT * threads
    step = max(1, min(limits.workgroup_count[0], limits.submission_work // workgroup_work))
    for first, count in spans(workgroups, step):
        values = {**(sizes or {}), **(push or {}), "first_group": first}
        launch(device, kernel, (count, 1, 1), bindings, values, loops=loops, work=count * workgroup_work)
