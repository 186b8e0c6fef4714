"""Attention for any Vulkan GPU."""

from vkattn import integrations as integrations
from vkattn import kernels as kernels
from vkattn import models as models
from vkattn.core.arrays import to_device
from vkattn.core.building import concatenate, empty, zeros
from vkattn.core.elementwise import elementwise, erf
from vkattn.core.images import Image
from vkattn.core.shader import Shader
from vkattn.core.tensor import Tensor
from vkattn.device_info import DeviceInfo, devices
from vkattn.errors import (
    ArgumentTypeError,
    DeviceLostError,
    InvalidArgumentError,
    NoDeviceError,
    OutOfMemoryError,
    ShaderCompileError,
    UnsupportedError,
    VkattnError,
)
from vkattn.ops.attention.api import attention
from vkattn.ops.attention.merge import merge_states
from vkattn.ops.attention.sdpa import scaled_dot_product_attention
from vkattn.ops.attention.varlen import attention_varlen
from vkattn.ops.cache.api import KVCache
from vkattn.ops.cache.pages import write_pages
from vkattn.ops.layers.embedding import embedding
from vkattn.ops.layers.multihead import multihead_attention
from vkattn.ops.layers.norms import layer_norm, rms_norm
from vkattn.ops.layers.rope import rope
from vkattn.ops.linear.api import linear
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.ops.sampling.api import sample
from vkattn.runtime.device import Device
from vkattn.runtime.process import default_device

__version__ = "0.1.0"

__all__ = [
    "ArgumentTypeError",
    "Device",
    "DeviceInfo",
    "DeviceLostError",
    "Image",
    "InvalidArgumentError",
    "KVCache",
    "NoDeviceError",
    "OutOfMemoryError",
    "QuantizedWeight",
    "Shader",
    "ShaderCompileError",
    "Tensor",
    "UnsupportedError",
    "VkattnError",
    "attention",
    "attention_varlen",
    "concatenate",
    "default_device",
    "devices",
    "elementwise",
    "embedding",
    "empty",
    "erf",
    "layer_norm",
    "linear",
    "merge_states",
    "multihead_attention",
    "rms_norm",
    "rope",
    "sample",
    "scaled_dot_product_attention",
    "to_device",
    "write_pages",
    "zeros",
]
