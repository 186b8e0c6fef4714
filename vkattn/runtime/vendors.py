"""What Vulkan does not report about each vendor's GPUs. Nothing else in vkattn looks at a vendor's id."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vendor:
    """The defaults are for a vendor that is not in the table."""

    registers: int = 128  # of 32 bits, that an invocation in the narrowest subgroup can hold before it spills
    native_halves: bool = False  # its drivers' fp16 conversions round to nearest and keep subnormals
    understates_allocations: bool = False  # it grants more than maxMemoryAllocationSize


NVIDIA, AMD, INTEL, QUALCOMM, ARM, APPLE = 0x10DE, 0x1002, 0x8086, 0x5143, 0x13B5, 0x106B
MESA = 0x10005  # lavapipe, and Asahi's driver for Apple's GPUs

_VENDORS = {
    NVIDIA: Vendor(registers=255, native_halves=True, understates_allocations=True),
    AMD: Vendor(registers=256),
    INTEL: Vendor(registers=128),
    QUALCOMM: Vendor(registers=192),
    ARM: Vendor(registers=64),
    APPLE: Vendor(registers=128),
}


def vendor_of(vendor_id: int, name: str) -> Vendor:
    """`name` is the device's."""
    if vendor_id == MESA and name.startswith("Apple"):
        vendor_id = APPLE
    return _VENDORS.get(vendor_id, Vendor())
