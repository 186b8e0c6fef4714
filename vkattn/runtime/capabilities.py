"""What a device offers, as plain data: planners read it, and tests make it up."""

from dataclasses import dataclass
from typing import Literal

from vkattn.runtime.vendors import Vendor, vendor_of

DeviceType = Literal["discrete", "integrated", "virtual", "software", "other"]

# Each is set from feature bits, never from an extension's name, and only if the back end has enabled it.
FEATURES = frozenset(
    {
        "fp16_storage",
        "fp16_arithmetic",
        "int8_storage",
        "int8_arithmetic",
        "int16_arithmetic",
        "int64_arithmetic",
        "fp64_arithmetic",
        "subgroup_basic",
        "subgroup_vote",
        "subgroup_shuffle",
        "subgroup_shuffle_relative",
        "subgroup_arithmetic",
        "subgroup_ballot",
        "subgroup_clustered",
        "subgroup_quad",
        "subgroup_size_control",  # a pipeline may ask for full subgroups of a given size
        "cooperative_matrix",  # VK_KHR_cooperative_matrix and the Vulkan memory model
        "bf16_matrix",
        "sampled_images",  # 3-D, through samplers
        "storage_images",
        "texel_buffers",
    }
)


@dataclass(frozen=True)
class MatrixShape:
    """A subgroup-scope multiply of [m,k] by [k,n], with fp32 sums."""

    m: int
    n: int
    k: int
    dtype: Literal["float16", "bfloat16"]


@dataclass(frozen=True)
class Limits:
    workgroup_count: tuple[int, int, int]
    workgroup_size: tuple[int, int, int]
    workgroup_invocations: int
    shared_bytes: int
    storage_buffers: int  # bindings of one shader
    buffer_range: int  # bytes that one binding reaches
    buffer_alignment: int  # of a binding's first byte
    allocation_bytes: int  # of one buffer
    memory_bytes: int
    image_size_2d: int
    image_size_3d: int
    texel_buffer_elements: int
    loop_iterations: int  # per invocation, all loops together; lavapipe silently ends them past this
    submission_work: int  # arithmetic operations in one submission, so that no watchdog resets the device
    push_bytes: int = 128

    @property
    def threads(self) -> int:
        """The most invocations of a workgroup that has one axis."""
        return min(self.workgroup_invocations, self.workgroup_size[0])

    @property
    def window_bytes(self) -> int:
        """The most that is bound at once. Under 2 GiB every index in a shader fits a signed 32-bit integer."""
        return min(self.buffer_range, 2**31) // 16 * 16

    @property
    def binding_reach(self) -> int:
        """The most bytes that a tensor may span and still be bound, wherever in its buffer it starts."""
        return self.window_bytes - max(self.buffer_alignment, 16)


@dataclass(frozen=True)
class Capabilities:
    name: str
    type: DeviceType
    vendor_id: int
    device_id: int
    driver: str  # its name and version, for people and for cache keys
    api_version: tuple[int, int]
    features: frozenset[str]
    subgroup_size: int  # the default; without subgroup_size_control a pipeline may get another
    subgroup_size_range: tuple[int, int]
    matrix_shapes: tuple[MatrixShape, ...]
    compute_units: int  # from the vendor's extension, or else its table, or else a guess from the type
    limits: Limits

    @property
    def vendor(self) -> Vendor:
        return vendor_of(self.vendor_id, self.name)

    @property
    def registers(self) -> int:
        """The 32-bit values that an invocation can hold before it spills."""
        return self.vendor.registers

    @property
    def matrices_pay(self) -> bool:
        """Whether it has matrix units that are expected to beat its plain arithmetic in a GEMM."""
        return bool(self.matrix_shapes) and self.subgroup_size_range[0] >= self.vendor.fewest_matrix_lanes

    @property
    def matrices_pay_in_attention(self) -> bool:
        return self.matrices_pay and self.vendor.matrices_pay_in_attention

    @property
    def has_native_halves(self) -> bool:
        """Whether the driver's own fp16 conversions are known to round to nearest and to keep subnormals."""
        return self.vendor.native_halves

    @property
    def has_tested_driver(self) -> bool:
        """Whether vkattn's tests are run on this GPU maker's driver, so that its first calls need not check it all."""
        return self.vendor.tested_driver is not None and self.driver.startswith(self.vendor.tested_driver)
