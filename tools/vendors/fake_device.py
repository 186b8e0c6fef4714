"""A `Device` on one of the fake kernel drivers. Nothing runs there, so what vkattn would measure is given to it."""

import dataclasses
import json
import os
import time
from collections.abc import Callable
from typing import Any

import vkattn
from tools.vendors.gpus import GPUS
from vkattn.core import matrix_order, self_test
from vkattn.core.matrices import FragmentLayouts, fragment_layout, matrix_shape, matrix_subgroup_size
from vkattn.runtime.capabilities import MatrixShape
from vkattn.runtime.dispatcher import Kernel

# The flat index of a lane's element in the A operand, the B operand and the accumulator, from the lane, the element
# and the lanes of a subgroup. They follow Mesa's radv_ and brw_nir_lower_cooperative_matrix.c.
Place = Callable[[int, int, int], int]
FRAGMENTS: dict[str, tuple[Place | None, Place | None, Place]] = {
    "rdna3": (None, None, lambda lane, element, lanes: element * lanes + lane),  # operands are held twice
    "rdna4": (
        lambda lane, element, _: lane % 16 * 16 + lane // 16 * 8 + element,
        lambda lane, element, _: (lane // 16 * 8 + element) * 16 + lane % 16,
        lambda lane, element, _: (lane // 16 * 8 + element) * 16 + lane % 16,
    ),
    "intel": (  # operands are packed in pairs along k, and n is the subgroup's size
        lambda lane, element, lanes: (element // 2 * lanes + lane) * 2 + element % 2,
        lambda lane, element, lanes: element * lanes + lane,
        lambda lane, element, lanes: element * lanes + lane,
    ),
}
# Each driver's name for a figure.
_STATISTICS = {
    "registers": ("VGPRs", "Max live registers", "Registers used", "GPRs"),
    "spills": ("Spilled VGPRs", "Spill Count", "STP Count", "Spills"),
    "scratch": ("Scratch size", "Scratch Memory Size", "Scratch"),
    "waves": ("Subgroups per SIMD", "Max Waves Per Core"),
    "instructions": ("Instructions", "Instruction Count"),
    "subgroup": ("Max dispatch width",),
}


def open_device() -> vkattn.Device:
    """The GPU that this process was started for. Its self-tests count as passed."""
    self_test.passes = lambda *_: True
    matrix_order._measure = _fragment_layouts
    return vkattn.Device()


def _fragment_layouts(device: vkattn.Device, shape: MatrixShape) -> FragmentLayouts:
    lanes, places = matrix_subgroup_size(device.capabilities), FRAGMENTS[GPUS[os.environ["FAKE_GPU"]].fragments]
    layouts = []
    for place, size in zip(places, (shape.m * shape.k, shape.k * shape.n, shape.m * shape.n), strict=True):
        table = place and [[place(lane, element, lanes) for element in range(size // lanes)] for lane in range(lanes)]
        layouts.append(table and fragment_layout(table, size))
    return FragmentLayouts(*layouts)


def profile_of(device: vkattn.Device) -> str:
    """Its `Capabilities` and fragment layouts, as JSON with a line for each field."""
    fields = dataclasses.asdict(device.capabilities)
    shape = matrix_shape(device.capabilities, "float16")
    fields["fragment_layouts"] = shape and dataclasses.asdict(_fragment_layouts(device, shape))
    lines = (f' "{name}": {json.dumps(value, default=sorted)}' for name, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def kernels_of(device: vkattn.Device, calls: Callable[[], object]) -> list[Kernel]:
    """Those that `calls` would run. None is compiled."""
    found: list[Kernel] = []
    device.dispatcher.precompile = lambda kernels, *_: found.extend(kernels)
    with device.precompile():
        calls()
    return found


def compiled(device: vkattn.Device, kernel: Kernel) -> dict[str, Any]:
    """Compile it, and give its figures. None is one that this driver does not report."""
    start = time.process_time()
    statistics = device.dispatcher.pipeline_statistics(kernel)
    seconds = time.process_time() - start
    figures = {
        figure: next((statistics[name] for name in names if name in statistics), None)
        for figure, names in _STATISTICS.items()
    }
    if "Threads" in statistics:  # Asahi's measure of occupancy
        figures["waves"] = statistics["Threads"] // device.capabilities.subgroup_size
    threads = kernel.module.workgroup_size(kernel.constants)[0]
    return figures | {
        "device": f"{device.name}, {device.capabilities.driver}",
        "shader": kernel.module.name,
        "threads": threads,
        "subgroup": kernel.subgroup_size or figures["subgroup"],
        "shared": kernel.module.shared_bytes(kernel.constants),
        "seconds": seconds,
        "constants": dict(kernel.constants),
        "statistics": statistics,
    }
