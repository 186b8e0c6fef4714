"""Vulkan's optional feature bits, as one flat set of names."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from vkattn.runtime.vulkan.api import CData, ffi, vk

_NEVER_CORE = (99, 0)


class FeatureStruct(NamedTuple):
    """Every such struct is a header followed by 32-bit booleans."""

    structure_type: int
    bits: tuple[str, ...]
    extension: str
    core_since: tuple[int, int]


def _known(name: str, extension: str, core_since: tuple[int, int] = _NEVER_CORE) -> FeatureStruct:
    struct = f"VkPhysicalDevice{name}"
    bits = tuple(field for field, _ in ffi.typeof(struct).fields[2:])
    return FeatureStruct(getattr(vk, struct)().sType, bits, extension, core_since)


_CORE = FeatureStruct(
    vk.VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
    tuple(field for field, _ in ffi.typeof("VkPhysicalDeviceFeatures").fields),
    "",
    (1, 1),
)
STRUCTS = (
    _CORE,
    _known("16BitStorageFeatures", "VK_KHR_16bit_storage", (1, 1)),
    _known("8BitStorageFeatures", "VK_KHR_8bit_storage", (1, 2)),
    _known("ShaderFloat16Int8Features", "VK_KHR_shader_float16_int8", (1, 2)),
    _known("ShaderSubgroupExtendedTypesFeatures", "VK_KHR_shader_subgroup_extended_types", (1, 2)),
    _known("VulkanMemoryModelFeatures", "VK_KHR_vulkan_memory_model", (1, 2)),
    _known("SubgroupSizeControlFeatures", "VK_EXT_subgroup_size_control", (1, 3)),
    _known("Maintenance4Features", "VK_KHR_maintenance4", (1, 3)),
    _known("CooperativeMatrixFeaturesKHR", "VK_KHR_cooperative_matrix"),
    _known("PipelineExecutablePropertiesFeaturesKHR", "VK_KHR_pipeline_executable_properties"),
    FeatureStruct(  # VkPhysicalDeviceShaderBfloat16FeaturesKHR is newer than the `vulkan` package
        1000141000,
        ("shaderBFloat16Type", "shaderBFloat16DotProduct", "shaderBFloat16CooperativeMatrix"),
        "VK_KHR_shader_bfloat16",
        _NEVER_CORE,
    ),
)

# The bits behind each name in `Capabilities.features`.
NEEDED_BITS = {
    "fp16_storage": {"storageBuffer16BitAccess"},
    "fp16_arithmetic": {"shaderFloat16"},
    "int8_storage": {"storageBuffer8BitAccess"},
    "int8_arithmetic": {"shaderInt8"},
    "int16_arithmetic": {"shaderInt16"},
    "int64_arithmetic": {"shaderInt64"},
    "fp64_arithmetic": {"shaderFloat64"},
    "subgroup_size_control": {"subgroupSizeControl", "computeFullSubgroups"},
    "cooperative_matrix": {"cooperativeMatrix", "vulkanMemoryModel", "shaderFloat16", "storageBuffer16BitAccess"},
    "bf16_matrix": {"shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"},
}
# Enabled wherever they are offered.
WELCOME_BITS = {
    "maintenance4",
    "shaderStorageImageExtendedFormats",
    "shaderStorageImageWriteWithoutFormat",
    "shaderSubgroupExtendedTypes",
    "vulkanMemoryModel",
    "vulkanMemoryModelDeviceScope",
}


class FeatureChain:
    """A VkPhysicalDeviceFeatures2 and the structs behind it, with `bits` set."""

    def __init__(self, structs: Iterable[FeatureStruct], bits: Collection[str] = ()) -> None:
        self._links: list[tuple[FeatureStruct, CData, CData]] = []
        header_bytes = ffi.sizeof("VkBaseOutStructure")
        following = ffi.NULL
        for struct in reversed([_CORE, *(struct for struct in structs if struct is not _CORE)]):
            storage = ffi.new("uint64_t[]", header_bytes // 8 + (len(struct.bits) + 1) // 2)
            header = ffi.cast("VkBaseOutStructure *", storage)
            header.sType, header.pNext = struct.structure_type, following
            values = ffi.cast("VkBool32 *", header + 1)
            values[0 : len(struct.bits)] = [bit in bits for bit in struct.bits]
            self._links.append((struct, values, storage))
            following = header
        self.head = ffi.cast("VkPhysicalDeviceFeatures2 *", following)

    def bits(self) -> frozenset[str]:
        return frozenset(
            bit for struct, values, _ in self._links for index, bit in enumerate(struct.bits) if values[index]
        )
