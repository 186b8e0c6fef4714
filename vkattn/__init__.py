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
from vkattn.integrations._sdpa import scaled_dot_product_attention
from vkattn.ops.attention import attention
from vkattn.ops.device_info import DeviceInfo, devices
from vkattn.ops.kv_cache import KVCache
from vkattn.ops.linear import linear
from vkattn.ops.merge import merge_states
from vkattn.ops.multihead import multihead_attention
from vkattn.ops.quantized_weight import QuantizedWeight
from vkattn.runtime.device import Device, default_device
from vkattn.tensor import Tensor

__all__ = [
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "InvalidArgumentError",
    "KVCache",
    "NoDeviceError",
    "OutOfMemoryError",
    "QuantizedWeight",
    "ShaderCompileError",
    "Tensor",
    "UnsupportedError",
    "VkattnError",
    "attention",
    "default_device",
    "devices",
    "linear",
    "merge_states",
    "multihead_attention",
    "scaled_dot_product_attention",
    "to_device",
]
