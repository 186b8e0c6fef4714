"""What each physical device offers, found without opening it."""

import functools
import os
import re
from typing import Literal

from vkattn.errors import NoDeviceError, UnsupportedError
from vkattn.runtime.capabilities import Capabilities, DeviceType, Limits, MatrixShape
from vkattn.runtime.vendors import Vendor, vendor_of
from vkattn.runtime.vulkan.api import INSTALL_ADVICE, CData, enumerate_all, ffi, text, vk
from vkattn.runtime.vulkan.features import NEEDED_BITS, STRUCTS, FeatureChain
from vkattn.runtime.vulkan.heaps import Heaps, memory_types
from vkattn.runtime.vulkan.instance import API_VERSION, instance

_TYPES: dict[int, DeviceType] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_MATRIX_DTYPES: dict[int, Literal["float16", "bfloat16"]] = {
    vk.VK_COMPONENT_TYPE_FLOAT16_KHR: "float16",
    1000141000: "bfloat16",  # VK_COMPONENT_TYPE_BFLOAT16_KHR
}
_SUBGROUP_OPERATIONS = {
    "subgroup_basic": vk.VK_SUBGROUP_FEATURE_BASIC_BIT,
    "subgroup_vote": vk.VK_SUBGROUP_FEATURE_VOTE_BIT,
    "subgroup_shuffle": vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT,
    "subgroup_arithmetic": vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT,
    "subgroup_shuffle_relative": vk.VK_SUBGROUP_FEATURE_SHUFFLE_RELATIVE_BIT,
    "subgroup_ballot": vk.VK_SUBGROUP_FEATURE_BALLOT_BIT,
    "subgroup_clustered": vk.VK_SUBGROUP_FEATURE_CLUSTERED_BIT,
    "subgroup_quad": vk.VK_SUBGROUP_FEATURE_QUAD_BIT,
}
_OLDEST_MOLTENVK = 1_03_00
FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_GUESSED_COMPUTE_UNITS = {"discrete": 32, "software": os.cpu_count() or 1}


def submission_work(kind: DeviceType, vendor: Vendor, compute_units: int, matrix_units: bool) -> int:
    """Operations for a fraction of the watchdog's time; about half of it in fp32 on a card that has matrix units."""
    if kind == "software":
        return 10**9
    if kind != "discrete":
        per_second = 5 * 10**10 if matrix_units else 10**10
    else:
        per_second = min(compute_units * (75 if matrix_units else 10) * 10**9, 10**13)
    return int(per_second * vendor.watchdog_seconds)


def _version(packed: int) -> tuple[int, int]:
    return packed >> 22 & 0x7F, packed >> 12 & 0x3FF


class PhysicalDevice:
    def __init__(self, handle: CData, properties: CData) -> None:
        self.handle = handle
        self.properties = properties
        self.vendor = vendor_of(properties.vendorID, text(properties.deviceName))
        self.calls = calls = instance().calls
        self.api_version = min(_version(properties.apiVersion), API_VERSION)
        listed = enumerate_all(calls.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, ffi.NULL)
        self.extensions = frozenset(text(item.extensionName) for item in listed)
        chain = FeatureChain(struct for struct in STRUCTS if self._has(struct.extension, struct.core_since))
        calls.vkGetPhysicalDeviceFeatures2(handle, chain.head)
        self.feature_bits = chain.bits()
        memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        calls.vkGetPhysicalDeviceMemoryProperties(handle, memory)
        self.heaps = Heaps(memory_types(memory), unified=_TYPES.get(properties.deviceType) == "integrated")
        families = enumerate_all(calls.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle)
        self.queue_family, self.timestamp_bits = next(
            (index, int(family.timestampValidBits))
            for index, family in enumerate(families)
            if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        )
        self._driver = self._query("DriverProperties", "VK_KHR_driver_properties", (1, 2))
        self.capabilities = self._capabilities()

    def format_features(self, texel_format: int) -> CData:
        features = ffi.new("VkFormatProperties *")
        self.calls.vkGetPhysicalDeviceFormatProperties(self.handle, texel_format, features)
        return features

    def check_driver(self) -> None:
        """Raise if it is known to give wrong results. MoltenVK has its version as decimal digits."""
        if self.runs_on_metal and self.properties.driverVersion < _OLDEST_MOLTENVK:
            raise UnsupportedError(
                f"{self.capabilities.driver} cannot specialize the size of an array; update MoltenVK to 1.3.0 or later"
            )

    @property
    def runs_on_metal(self) -> bool:
        """Through MoltenVK, and so through SPIRV-Cross."""
        return bool(self._driver.driverID == vk.VK_DRIVER_ID_MOLTENVK)

    @functools.cached_property
    def needs_float_controls(self) -> bool:
        """Whether modules should ask for infinities: the driver can promise them, and is not known to keep them."""
        if self.capabilities.has_tested_driver or self.capabilities.type == "software":
            return False
        controls = self._query("FloatControlsProperties", FLOAT_CONTROLS, (1, 2))
        return bool(controls.shaderSignedZeroInfNanPreserveFloat32)

    def _has(self, extension: str, core_since: tuple[int, int] | None) -> bool:
        return extension in self.extensions or (core_since is not None and self.api_version >= core_since)

    def _query(self, name: str, extension: str = "", core_since: tuple[int, int] | None = None) -> CData:
        """The struct VkPhysicalDevice<name>, all zeros where the device does not know it."""
        struct = getattr(vk, f"VkPhysicalDevice{name}")()
        if not extension or self._has(extension, core_since):
            head = vk.VkPhysicalDeviceProperties2(pNext=struct)
            self.calls.vkGetPhysicalDeviceProperties2(self.handle, ffi.addressof(head))
        return struct

    def _capabilities(self) -> Capabilities:
        properties = self.properties
        kind = _TYPES.get(properties.deviceType, "other")
        subgroups = self._query("SubgroupProperties")
        sizes = self._query("SubgroupSizeControlProperties", "VK_EXT_subgroup_size_control", (1, 3))
        features = {name for name, bits in NEEDED_BITS.items() if bits <= self.feature_bits}
        features |= {"sampled_images", "storage_images", "texel_buffers"}
        if subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            features |= {name for name, bit in _SUBGROUP_OPERATIONS.items() if subgroups.supportedOperations & bit}
        if not sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            features.discard("subgroup_size_control")
        shapes = self._matrix_shapes("bf16_matrix" in features) if "cooperative_matrix" in features else ()
        if not shapes:
            features.discard("cooperative_matrix")
        if not any(shape.dtype == "bfloat16" for shape in shapes):
            features.discard("bf16_matrix")
        compute_units = self._compute_units() or _GUESSED_COMPUTE_UNITS.get(kind, 8)
        size = subgroups.subgroupSize
        return Capabilities(
            name=text(properties.deviceName),
            type=kind,
            vendor_id=properties.vendorID,
            device_id=properties.deviceID,
            driver=self._driver_name(),
            api_version=self.api_version,
            features=frozenset(features),
            subgroup_size=size,
            subgroup_size_range=(sizes.minSubgroupSize or size, sizes.maxSubgroupSize or size),
            matrix_shapes=shapes,
            compute_units=compute_units,
            limits=self._limits(submission_work(kind, self.vendor, compute_units, bool(shapes))),
        )

    def _driver_name(self) -> str:
        described = f"{text(self._driver.driverName)} {text(self._driver.driverInfo)}".strip()
        return f"{described or 'driver'} ({self.properties.driverVersion:#x})"

    def _matrix_shapes(self, bfloat16: bool) -> tuple[MatrixShape, ...]:
        stages = self._query("CooperativeMatrixPropertiesKHR").cooperativeMatrixSupportedStages
        if self.api_version < (1, 3) or not stages & vk.VK_SHADER_STAGE_COMPUTE_BIT or self._emulates_matrices():
            return ()
        if "llvmpipe" in text(self.properties.deviceName) and self._query("SubgroupProperties").subgroupSize != 8:
            return ()  # it lists them with wider subgroups too, and then crashes while compiling a multiply
        listed = enumerate_all(
            self.calls.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR,
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
        )
        shapes = [
            MatrixShape(item.MSize, item.NSize, item.KSize, _MATRIX_DTYPES[item.AType])
            for item in listed
            if item.AType in _MATRIX_DTYPES
            and item.BType == item.AType
            and item.CType == item.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and item.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and not item.saturatingAccumulation
        ]
        return tuple(shape for shape in dict.fromkeys(shapes) if bfloat16 or shape.dtype == "float16")

    def _emulates_matrices(self) -> bool:
        """AMD's own drivers claim matrices before RDNA3, which brought them along with mixed-sign dot products."""
        if self._driver.driverID not in (vk.VK_DRIVER_ID_AMD_PROPRIETARY, vk.VK_DRIVER_ID_AMD_OPEN_SOURCE):
            return False
        dots = self._query("ShaderIntegerDotProductProperties", "VK_KHR_shader_integer_dot_product", (1, 3))
        return not dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated

    def _compute_units(self) -> int:
        nvidia = self._query("ShaderSMBuiltinsPropertiesNV", "VK_NV_shader_sm_builtins")
        active = self._query("ShaderCoreProperties2AMD", "VK_AMD_shader_core_properties2")
        amd = self._query("ShaderCorePropertiesAMD", "VK_AMD_shader_core_properties")
        built = amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
        arm = self._query("ShaderCoreBuiltinsPropertiesARM", "VK_ARM_shader_core_builtins")
        name = text(self.properties.deviceName)
        listed = next((units for pattern, units in self.vendor.compute_units if re.search(pattern, name)), 0)
        return int(nvidia.shaderSMCount or active.activeComputeUnitCount or built or arm.shaderCoreCount or listed)

    def _limits(self, work: int) -> Limits:
        limits = self.properties.limits
        heap_bytes = self.heaps.largest_bytes
        largest_buffer = self._query("Maintenance4Properties", "VK_KHR_maintenance4", (1, 3)).maxBufferSize
        largest_allocation = self._query("Maintenance3Properties").maxMemoryAllocationSize
        if self.vendor.understates_allocations:  # a refusal is an ordinary error
            largest_allocation = heap_bytes
        return Limits(
            workgroup_count=tuple(limits.maxComputeWorkGroupCount),
            workgroup_size=tuple(limits.maxComputeWorkGroupSize),
            workgroup_invocations=limits.maxComputeWorkGroupInvocations,
            shared_bytes=limits.maxComputeSharedMemorySize,
            storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
            buffer_range=limits.maxStorageBufferRange,
            buffer_alignment=max(limits.minStorageBufferOffsetAlignment, limits.minTexelBufferOffsetAlignment),
            allocation_bytes=min(heap_bytes, largest_allocation, largest_buffer or heap_bytes) // 16 * 16,
            memory_bytes=self.heaps.total_bytes,
            image_size_2d=limits.maxImageDimension2D,
            image_size_3d=limits.maxImageDimension3D,
            texel_buffer_elements=limits.maxTexelBufferElements,
            loop_iterations=65_535 if "llvmpipe" in text(self.properties.deviceName) else 2**31,
            submission_work=work,
            push_bytes=limits.maxPushConstantsSize,
        )


@functools.cache
def physical_devices() -> tuple[PhysicalDevice, ...]:
    """Those with Vulkan 1.1, in the loader's order."""
    calls = instance().calls
    count = ffi.new("uint32_t *")
    # The loader fails, rather than counting none, when each driver finds no hardware of its own.
    found = calls.vkEnumeratePhysicalDevices(instance().handle, count, ffi.NULL) >= 0
    devices = []
    for handle in (
        enumerate_all(calls.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance().handle) if found else ()
    ):
        properties = ffi.new("VkPhysicalDeviceProperties *")
        calls.vkGetPhysicalDeviceProperties(handle, properties)
        if _version(properties.apiVersion) >= (1, 1):
            devices.append(PhysicalDevice(handle, properties))
    if not devices:
        raise NoDeviceError(f"no device with Vulkan 1.1 was found. {INSTALL_ADVICE}")
    return tuple(devices)
