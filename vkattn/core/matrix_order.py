"""Asks the driver which lane holds which element of a cooperative matrix."""

from vkattn.core.launch import launch, specialize
from vkattn.core.matrices import BitOrder, MatrixOrder, bit_order, matrix_subgroup_size, required_subgroup_size
from vkattn.core.tensor import Tensor
from vkattn.dtypes import UINT32
from vkattn.runtime.capabilities import MatrixShape
from vkattn.runtime.device import Device

_UNKNOWN = MatrixOrder(None, None, None)


def probe(device: Device, shape: MatrixShape) -> MatrixOrder:
    """The element orders of `shape`, found once per device."""
    if device.memo("matrix order is unknown", bool):
        return _UNKNOWN
    return device.memo(("matrix order", shape), lambda: _measure(device, shape))


def assume_unknown(device: Device) -> Device:
    """Make a newly opened device use the kernels for unknown element orders: for tests and the benchmark."""
    device.memo("matrix order is unknown", lambda: True)
    return device


def _measure(device: Device, shape: MatrixShape) -> MatrixOrder:
    lanes = matrix_subgroup_size(device.capabilities)
    sizes = (shape.m * shape.k, shape.k * shape.n, shape.m * shape.n)
    record = 1 + max(sizes) // lanes
    kernel = specialize(
        f"matrix_order.{'fp16' if shape.dtype == 'float16' else 'bf16'}",
        {"local_size_x": lanes, "M": shape.m, "N": shape.n, "K": shape.k, "RECORD": record},
        required_subgroup_size(device.capabilities),
    )
    with device.unobserved():
        places = Tensor.empty(device, (3, lanes, record), UINT32)
        launch(device, kernel, (1, 1, 1), {"places": places}, {}, loops=4096, work=1)
        tables = places.numpy().tolist()

    def order(table: list[list[int]], size: int) -> BitOrder | None:
        if any(lane[0] * lanes != size for lane in table):  # some elements are held twice
            return None
        return bit_order([lane[1 : 1 + lane[0]] for lane in table], size)

    return MatrixOrder(*map(order, tables, sizes))
