"""Attention for any Vulkan GPU."""

from vkattn.arrays import to_device
from vkattn.errors import (
    DeviceLostError,
    InvalidArgumentError,
    NoDeviceError,
    OutOfMemoryError,
    ShaderCompileError,
    UnsupportedError,
    VkattnError,
)
from vkattn.runtime.device import Device, default_device
from vkattn.tensor import Tensor

__all__ = [
    "Device",
    "DeviceLostError",
    "InvalidArgumentError",
    "NoDeviceError",
    "OutOfMemoryError",
    "ShaderCompileError",
    "Tensor",
    "UnsupportedError",
    "VkattnError",
    "default_device",
    "to_device",
]
