"""What Vulkan does not report about each vendor's GPUs. Nothing else in vkattn looks at a vendor's id."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vendor:
    """The defaults are for a vendor that is not in the table."""

    registers: int = 128  # of 32 bits, that an invocation in the narrowest subgroup can hold before it spills
    workgroup_registers: int = 65536  # that all the invocations of a workgroup share
    matrices_pay_in_attention: bool = True
    fewest_matrix_lanes: int = 0  # the matrix units pay only on GPUs whose narrowest subgroup has so many lanes
    native_halves: bool = False  # its drivers' fp16 conversions round to nearest and keep subnormals
    reads_operands_along_k: bool = False  # its matrix units load any other order an element at a time
    most_matrix_subgroups: int = 8  # in a workgroup of attention
    understates_allocations: bool = False  # it grants more than maxMemoryAllocationSize

    watchdog_seconds: float = 0.5  # the least that its drivers allow a submission; Panfrost's and msm's are 0.5
    tested_driver: str | None = None  # how the name of its driver begins, if vkattn's tests are run on that
    compute_units: tuple[tuple[str, int], ...] = ()  # where no extension tells: by a pattern of the device's name


# Intel's Xe cores and Apple's GPU cores. A model that is sold with several counts has the least of them.
_INTEL_UNITS = (
    ("A310|A350", 6),
    ("A370|A380|Pro A[345]0", 8),
    ("B370", 10),
    ("A530|B390", 12),
    ("A550|A570|Pro A60|Pro B50", 16),
    ("B570", 18),
    ("B580|Pro B6[05]", 20),
    ("A580|A730", 24),
    ("A750", 28),
    ("A770|Pro B70", 32),
)
_APPLE_UNITS = ((r"M\d+ Pro", 14), (r"M\d+ Max", 24), (r"M\d+ Ultra", 48))

NVIDIA, AMD, INTEL, QUALCOMM, ARM, APPLE = 0x10DE, 0x1002, 0x8086, 0x5143, 0x13B5, 0x106B
MESA = 0x10005  # lavapipe, and Asahi's driver for Apple's GPUs

_VENDORS = {
    NVIDIA: Vendor(
        registers=255, native_halves=True, understates_allocations=True, watchdog_seconds=2, tested_driver="NVIDIA"
    ),
    AMD: Vendor(registers=256, reads_operands_along_k=True, most_matrix_subgroups=16, watchdog_seconds=2),
    INTEL: Vendor(
        registers=112,  # scalars and messages take the rest of its 128
        matrices_pay_in_attention=False,  # even small tiles spill
        fewest_matrix_lanes=16,  # Xe2 and later
        watchdog_seconds=2,
        compute_units=_INTEL_UNITS,
    ),
    QUALCOMM: Vendor(registers=176, workgroup_registers=49152),
    ARM: Vendor(registers=64),
    APPLE: Vendor(registers=128, workgroup_registers=49152, watchdog_seconds=2, compute_units=_APPLE_UNITS),
}


def vendor_of(vendor_id: int, name: str) -> Vendor:
    """`name` is the device's."""
    if vendor_id == MESA and name.startswith("Apple"):
        vendor_id = APPLE
    return _VENDORS.get(vendor_id, Vendor())
