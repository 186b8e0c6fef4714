"""Probes the driver's fragment layouts with the kernel `matrix_order`."""

from vkattn.core.launch import launch, specialize
from vkattn.core.matrices import (
    FragmentLayout,
    FragmentLayouts,
    fragment_layout,
    matrix_subgroup_size,
    required_subgroup_size,
)
from vkattn.core.self_test import warn_of_refusal
from vkattn.core.tensor import Tensor
from vkattn.dtypes import UINT32
from vkattn.errors import PipelineError
from vkattn.runtime.capabilities import MatrixShape
from vkattn.runtime.device import Device

_UNKNOWN = FragmentLayouts(None, None, None)


def probe(device: Device, shape: MatrixShape) -> FragmentLayouts:
    """The fragment layouts of `shape`, found once per device. They are unknown if the driver refuses the probe."""
    if device.memo("fragment layouts are unknown", bool):
        return _UNKNOWN
    return device.memo(("fragment layouts", shape), lambda: _measure(device, shape))


def assume_unknown(device: Device) -> Device:
    """Make a newly opened device use the kernels for unknown fragment layouts: for tests and the benchmark."""
    device.memo("fragment layouts are unknown", lambda: True)
    return device


def _measure(device: Device, shape: MatrixShape) -> FragmentLayouts:
    lanes = matrix_subgroup_size(device.capabilities)
    sizes = (shape.m * shape.k, shape.k * shape.n, shape.m * shape.n)
    record = 1 + max(sizes) // lanes
    kernel = specialize(
        f"matrix_order.{'fp16' if shape.dtype == 'float16' else 'bf16'}",
        {"local_size_x": lanes, "M": shape.m, "N": shape.n, "K": shape.k, "RECORD": record},
        required_subgroup_size(device.capabilities),
    )
    with device.unobserved():
        flat_indices = Tensor.empty(device, (3, lanes, record), UINT32)
        try:
            launch(device, kernel, (1, 1, 1), {"flat_indices": flat_indices}, {}, loops=4096, work=1)
        except PipelineError as refusal:
            warn_of_refusal(device, refusal)
            return _UNKNOWN
        tables = flat_indices.numpy().tolist()

    def layout(table: list[list[int]], size: int) -> FragmentLayout | None:
        if any(lane[0] * lanes != size for lane in table):  # some elements are held twice
            return None
        return fragment_layout([lane[1 : 1 + lane[0]] for lane in table], size)

    return FragmentLayouts(*map(layout, tables, sizes))
