"""What no kernel can beat: a plain read, and the matrix units with nothing else to do."""

import numpy as np

from vkattn.bench.data import normal
from vkattn.bench.subject import Trial
from vkattn.bench.timing import captured
from vkattn.bench.work import Limit
from vkattn.core.arrays import to_device
from vkattn.core.launch import launch, specialize
from vkattn.core.matrices import matrix_shape, matrix_subgroup_size, required_subgroup_size
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, UINT32
from vkattn.errors import UnsupportedError
from vkattn.integers import ceil_div
from vkattn.reference import relative_error
from vkattn.runtime.device import Device

_THREADS = 128
_LOADS = 16
_A_TILES, _B_TILES = 2, 4


def plain_read(device: Device, work: Limit, calls: int) -> Trial:
    """Reads one buffer, or as many as the device's buffer range calls for."""
    group_bytes = 16 * _LOADS * _THREADS
    parts = 1
    while work.cost.nbytes > parts * device.capabilities.limits.window_bytes:
        parts *= 2
    groups = work.cost.nbytes // parts // group_bytes
    words = normal(1, (groups, group_bytes // 4), "float32").view(UINT32)
    want = words.sum(axis=1, dtype=UINT32)
    buffers = [{"source": to_device(words, device), "sums": to_device(~want, device)} for _ in range(parts)]
    kernel = specialize("plain_read", {"local_size_x": _THREADS, "LOADS": _LOADS})

    def read(_: int) -> None:
        for bindings in buffers:
            launch(device, kernel, (groups, 1, 1), bindings, {}, loops=_LOADS, work=words.size)

    def error() -> float:
        return float(any((bindings["sums"].numpy() != want).any() for bindings in buffers))

    return Trial(captured(device, read, calls), calls, error)


def matrix_units(device: Device, work: Limit) -> Trial:
    capabilities = device.capabilities
    shape = matrix_shape(capabilities, "float16")
    if shape is None:
        raise UnsupportedError(f"{device.name} has no cooperative matrices")
    groups, subgroups = 16 * capabilities.compute_units, 4
    step_flops = 2 * shape.m * shape.n * shape.k * _A_TILES * _B_TILES * groups * subgroups
    steps = ceil_div(work.cost.flops, step_flops)
    a, b = normal(1, (_A_TILES, shape.m, shape.k), "float16"), normal(2, (_B_TILES, shape.n, shape.k), "float16")
    want = steps * np.einsum("imk,jnk->mn", a.astype(np.float64), b.astype(np.float64))
    sums = Tensor.empty(device, (groups * subgroups, shape.m, shape.n), FLOAT32)
    bindings = {"a": to_device(a, device), "b": to_device(b, device), "sums": sums}
    constants = {
        "local_size_x": subgroups * matrix_subgroup_size(capabilities),
        "M": shape.m,
        "N": shape.n,
        "K": shape.k,
    }
    kernel = specialize("matrix_units", constants, required_subgroup_size(capabilities))
    flops = steps * step_flops

    def multiply(_: int) -> None:
        # A software driver loops over the elements of each product.
        loops = steps * _A_TILES * _B_TILES * shape.m * shape.n
        launch(device, kernel, (groups, 1, 1), bindings, {"steps": steps}, loops=loops, work=flops)

    def error() -> float:
        return relative_error(sums.numpy(), np.broadcast_to(want, sums.shape))

    # Steps are whole, so a round is a little more than the work asked for.
    return Trial(captured(device, multiply, 1), flops / work.cost.flops, error)
