"""Lists the machine's Vulkan devices."""

from dataclasses import dataclass

from vkattn.ops.attention.plan.routes import attention_kernels
from vkattn.runtime.capabilities import DeviceType, Limits, MatrixShape
from vkattn.runtime.process import list_capabilities
from vkattn.runtime.selection import ListedDevice


@dataclass(frozen=True)
class DeviceInfo(ListedDevice):
    """What a device offers on the "vulkan" back end. `Device(info)` opens it, and `device=` takes it."""

    name: str
    type: DeviceType
    driver: str
    api_version: tuple[int, int]
    features: tuple[str, ...]
    subgroup_size: int
    matrix_shapes: tuple[MatrixShape, ...]
    limits: Limits
    kernels: tuple[str, ...]  # the values of attention's `kernel=` that it can run


def devices() -> list[DeviceInfo]:
    """Every Vulkan device, without opening any. Raises `NoDeviceError`, saying what to install, if there is none."""
    return [
        DeviceInfo(
            index=index,
            name=found.name,
            type=found.type,
            driver=found.driver,
            api_version=found.api_version,
            features=tuple(sorted(found.features)),
            subgroup_size=found.subgroup_size,
            matrix_shapes=found.matrix_shapes,
            limits=found.limits,
            kernels=attention_kernels(found),
        )
        for index, found in enumerate(list_capabilities())
    ]
