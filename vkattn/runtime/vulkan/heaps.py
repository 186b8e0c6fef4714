"""Which of a device's memory types each kind of allocation takes, the best first."""

from collections.abc import Sequence
from typing import NamedTuple

from vkattn.runtime.vulkan.api import CData, vk

LOCAL: int = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
VISIBLE: int = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
COHERENT: int = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
CACHED: int = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_ORDINARY = LOCAL | VISIBLE | COHERENT | CACHED  # any other flag marks protected, lazy or debugging memory


class MemoryType(NamedTuple):
    number: int
    flags: int
    heap: int
    heap_bytes: int

    def has(self, flags: int) -> bool:
        return self.flags & flags == flags


def memory_types(properties: CData) -> list[MemoryType]:
    """Those of a VkPhysicalDeviceMemoryProperties, in the driver's order: of equals, the fastest first."""
    return [
        MemoryType(number, kind.propertyFlags, kind.heapIndex, properties.memoryHeaps[kind.heapIndex].size)
        for number, kind in enumerate(properties.memoryTypes[0 : properties.memoryTypeCount])
    ]


class Heaps:
    """`unified` says that all of them are the host's memory, as on an integrated GPU.

    Its device-local heap may then be a carve-out of 512 MB, and the others serve about as well once that is full.
    A discrete GPU would read those over the bus, so it is held to its own memory.
    """

    def __init__(self, types: Sequence[MemoryType], unified: bool) -> None:
        self.unified = unified
        usable = [kind for kind in types if not kind.flags & ~_ORDINARY]
        self.for_images = sorted(usable, key=lambda kind: (not kind.has(LOCAL), -kind.heap_bytes))
        self.for_buffers = sorted(
            usable, key=lambda kind: (not kind.has(LOCAL), -kind.heap_bytes, not self.is_mapped(kind))
        )
        self.for_staging = sorted(
            (kind for kind in usable if kind.has(VISIBLE)),
            key=lambda kind: (not kind.has(CACHED), not kind.has(COHERENT)),
        )
        self.main_bytes = self.for_buffers[0].heap_bytes
        sizes = {kind.heap: kind.heap_bytes for kind in usable}.values() if unified else [self.main_bytes]
        self.total_bytes, self.largest_bytes = sum(sizes), max(sizes)

    def is_mapped(self, kind: MemoryType) -> bool:
        """Whether the host reaches a buffer of this type in place."""
        return self.unified and kind.has(VISIBLE | COHERENT)
