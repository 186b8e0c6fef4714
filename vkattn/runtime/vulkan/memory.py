"""Device memory: buffers in size classes, small ones sharing an allocation, and a bounded pool of dropped ones.

A dropped buffer can be handed out again while the device still uses it, since barriers follow the memory and not its
owner. Only destroying one has to wait.
"""

import contextlib
import functools
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from vkattn.dtypes import HostArray
from vkattn.errors import OutOfMemoryError
from vkattn.integers import round_up
from vkattn.runtime import host_memory
from vkattn.runtime.dispatcher import Buffer
from vkattn.runtime.vulkan.api import CData, check, ffi, vk
from vkattn.runtime.vulkan.context import Context, Handle
from vkattn.runtime.vulkan.heaps import CACHED, COHERENT, MemoryType
from vkattn.runtime.vulkan.queue import Queue

T = TypeVar("T")

_TRANSFERS = vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
_USAGE = (
    _TRANSFERS
    | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_UNIFORM_TEXEL_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_STORAGE_TEXEL_BUFFER_BIT
)
_SMALLEST_ALLOCATION, _LARGEST_ALLOCATION = 64 << 10, 8 << 20  # of those that several buffers share
_POOLED_BUFFERS = 1024
ATOM_BYTES = 256  # the largest nonCoherentAtomSize that Vulkan allows


def size_class(nbytes: int, lasting: bool) -> int:
    """Powers of two up to 64 KiB, then 16 steps to each doubling, of at most 16 MiB, or 64 KiB for what is lasting."""
    bits = (nbytes - 1).bit_length()
    if bits <= 16:
        return 1 << bits if bits > 8 else 256
    return round_up(nbytes, 1 << min(bits - 5, 16 if lasting else 24))


def _allowed(kinds: Sequence[MemoryType], type_bits: int) -> list[MemoryType]:
    return [kind for kind in kinds if type_bits >> kind.number & 1]


class DeviceMemory:
    """A VkDeviceMemory, and its bytes if it is mapped."""

    def __init__(self, handle: Handle, kind: MemoryType, nbytes: int) -> None:
        self.handle = handle
        self.raw = handle.raw
        self.kind = kind
        self.nbytes = nbytes
        self.bytes: HostArray | None = None


class _Allocation:
    """Memory that is cut into equal blocks. Drivers may allow only 4,096 allocations."""

    def __init__(self, memory: DeviceMemory, block_bytes: int, blocks: int) -> None:
        self.memory = memory
        self.blocks = blocks
        self.nbytes = block_bytes * blocks
        self.free_offsets = list(range(0, self.nbytes, block_bytes))


class LastAccess:
    """The numbers of the last two dispatches that bound a piece of memory, and of the last that may have written it."""

    __slots__ = ("bound", "bound_before", "written")

    def __init__(self) -> None:
        self.bound = self.bound_before = self.written = 0


class _Block:
    """A VkBuffer at an offset of an allocation."""

    __slots__ = ("handle", "last", "nbytes", "offset", "allocation")

    def __init__(self, handle: Handle, nbytes: int, allocation: _Allocation, offset: int) -> None:
        self.handle = handle
        self.nbytes = nbytes
        self.allocation = allocation
        self.offset = offset
        self.last = LastAccess()


class VulkanBuffer(Buffer):
    def __init__(self, nbytes: int, block: _Block) -> None:
        self.nbytes = nbytes
        self.raw = block.handle.raw
        self.address = block.handle.address
        self.last = block.last
        self._block = block

    def in_place(self, offset: int, nbytes: int, *, to_read: bool) -> HostArray | None:
        """Its bytes on unified memory. Memory that the host does not cache is fast to write, but slow to read."""
        memory = self._block.allocation.memory
        if memory.bytes is None or (to_read and not memory.kind.has(CACHED)):
            return None
        return memory.bytes[self._block.offset + offset :][:nbytes]


class Memory:
    def __init__(self, context: Context, queue: Queue) -> None:
        self._context = context
        self._queue = queue
        capabilities = context.capabilities
        self._limits = capabilities.limits
        self._heaps = context.physical.heaps
        self._heap_bytes_taken: Counter[int] = Counter()
        self._uses_host_memory = capabilities.type != "discrete"
        self._pool_bytes = min(self._limits.memory_bytes // 8, (256 << 20) if self._uses_host_memory else (4 << 30))
        self._allocations: defaultdict[int, list[_Allocation]] = defaultdict(list)
        self._idle: defaultdict[int, deque[_Block]] = defaultdict(deque)
        self._idle_order: dict[_Block, None] = {}
        self._lent: dict[int, tuple[weakref.ref[VulkanBuffer], _Block]] = {}
        self._returned: deque[weakref.ref[VulkanBuffer]] = deque()
        self.bytes_in_use = self.bytes_pooled = self.bytes_allocated = self.peak_bytes = 0

    def allocate(self, nbytes: int, lasting: bool = False) -> VulkanBuffer:
        nbytes = (nbytes + 15) & -16 or 16
        size = min(size_class(nbytes, lasting), self._limits.allocation_bytes)
        if self._returned:
            self._take_back()
        idle = self._idle.get(size)
        if idle:
            block = idle.pop()
            del self._idle_order[block]
            self.bytes_pooled -= size
        else:
            self.trim()
            block = self.retrying(lambda: self._new_block(size))
        buffer = VulkanBuffer(nbytes, block)
        reference = weakref.ref(buffer, self._returned.append)
        self._lent[id(reference)] = reference, block
        self.count_in_use(size)
        return buffer

    def count_in_use(self, nbytes: int) -> None:
        self.bytes_in_use += nbytes
        if self.bytes_in_use > self.peak_bytes:
            self.peak_bytes = self.bytes_in_use

    def trim(self, *, everything: bool = False) -> None:
        """Bring the pool within its bounds, oldest first."""
        if self._returned:
            self._take_back()
        order = self._idle_order
        while order and (everything or self.bytes_pooled > self._pool_bytes or len(order) > _POOLED_BUFFERS):
            block = next(iter(order))
            idle = self._idle[block.nbytes]
            del order[block]
            self.bytes_pooled -= block.nbytes
            if block in idle:  # it is not if `allocate` was interrupted
                idle.remove(block)
            self._queue.retire(functools.partial(self._destroy, block))
        self._queue.collect()

    def retrying(self, attempt: Callable[[], T]) -> T:
        """Try again after giving back all that nothing uses."""
        try:
            return attempt()
        except OutOfMemoryError:
            self._queue.wait(self._queue.newest)
            self.trim(everything=True)
        return attempt()

    def allocate_memory(self, nbytes: int, type_bits: int, *, for_buffers: bool = False) -> DeviceMemory:
        if self.bytes_allocated + nbytes > self._limits.memory_bytes:
            raise OutOfMemoryError(
                f"{nbytes:,} more bytes are needed, and {self.bytes_allocated:,} of the {self._limits.memory_bytes:,} "
                f"on {self._context.capabilities.name} are taken; use smaller inputs or drop tensors"
            )
        if self._uses_host_memory:
            host_memory.require(nbytes)
        heaps = self._heaps
        kinds = _allowed(heaps.for_buffers if for_buffers else heaps.for_images, type_bits)
        memory = (
            self._allocate_in_any(nbytes, kinds, for_buffers) if heaps.unified else self._allocate(nbytes, kinds[0])
        )
        self._heap_bytes_taken[memory.kind.heap] += nbytes
        self.bytes_allocated += nbytes
        return memory

    def free_memory(self, memory: DeviceMemory) -> None:
        self.bytes_allocated -= memory.nbytes
        self._heap_bytes_taken[memory.kind.heap] -= memory.nbytes
        self._context.destroy(memory.handle)

    def mapped_buffer(self, nbytes: int) -> tuple[Handle, DeviceMemory]:
        """A buffer in host memory, cached if possible. It lasts until the device is closed."""
        context = self._context
        handle, needs = self._create_buffer(nbytes, _TRANSFERS | vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT)
        made = [handle]
        try:
            memory = self._allocate(needs.size, _allowed(self._heaps.for_staging, needs.memoryTypeBits)[0], mapped=True)
            made.append(memory.handle)
            check(context.calls.vkBindBufferMemory(context.device, handle.raw, memory.raw, 0), "binding memory")
        except BaseException:
            context.destroy(*made)
            raise
        return handle, memory

    def flush(self, memory: DeviceMemory, start: int, nbytes: int) -> None:
        """Let the device see what the host wrote. `start` is a multiple of ATOM_BYTES, as for `invalidate`."""
        if not memory.kind.flags & COHERENT:
            self._maintain_cache("vkFlushMappedMemoryRanges", memory, start, nbytes)

    def invalidate(self, memory: DeviceMemory, start: int, nbytes: int) -> None:
        """Let the host see what the device wrote."""
        if not memory.kind.flags & COHERENT:
            self._maintain_cache("vkInvalidateMappedMemoryRanges", memory, start, nbytes)

    def _maintain_cache(self, function: str, memory: DeviceMemory, start: int, nbytes: int) -> None:
        context = self._context
        part = vk.VkMappedMemoryRange(memory=memory.raw, offset=start, size=round_up(nbytes, ATOM_BYTES))
        check(getattr(context.calls, function)(context.device, 1, ffi.addressof(part)), function)

    def _take_back(self) -> None:
        while self._returned:
            lent = self._lent.pop(id(self._returned.popleft()), None)
            if lent is not None:
                block = lent[1]
                self.bytes_in_use -= block.nbytes
                self.bytes_pooled += block.nbytes
                self._idle_order[block] = None
                self._idle[block.nbytes].append(block)

    def _allocate_in_any(self, nbytes: int, kinds: Sequence[MemoryType], for_buffers: bool) -> DeviceMemory:
        """From the first with room. Some drivers grant more than a heap holds and then page, so this counts too."""
        for kind in kinds:
            if self._heap_bytes_taken[kind.heap] + nbytes <= kind.heap_bytes:
                with contextlib.suppress(OutOfMemoryError):
                    return self._allocate(nbytes, kind, mapped=for_buffers and self._heaps.is_mapped(kind))
        raise OutOfMemoryError(
            f"{nbytes:,} more bytes are needed, and no heap of {self._context.capabilities.name} has room for them; "
            "use smaller inputs or drop tensors"
        )

    def _allocate(self, nbytes: int, kind: MemoryType, mapped: bool = False) -> DeviceMemory:
        context = self._context
        info = vk.VkMemoryAllocateInfo(allocationSize=nbytes, memoryTypeIndex=kind.number)
        memory = DeviceMemory(context.create("DeviceMemory", info), kind, nbytes)
        if mapped:
            try:
                pointer = ffi.new("void **")
                check(context.calls.vkMapMemory(context.device, memory.raw, 0, nbytes, 0, pointer), "mapping memory")
            except BaseException:
                context.destroy(memory.handle)
                raise
            memory.bytes = np.frombuffer(ffi.buffer(pointer[0], nbytes), np.uint8)
        return memory

    def _create_buffer(self, nbytes: int, usage: int) -> tuple[Handle, CData]:
        context = self._context
        handle = context.create("Buffer", vk.VkBufferCreateInfo(size=nbytes, usage=usage))
        needs = ffi.new("VkMemoryRequirements *")
        context.calls.vkGetBufferMemoryRequirements(context.device, handle.raw, needs)
        return handle, needs

    def _new_block(self, size: int) -> _Block:
        context = self._context
        handle, needs = self._create_buffer(size, _USAGE)
        try:
            with_room = (allocation for allocation in self._allocations[size] if allocation.free_offsets)
            allocation = next(with_room, None) or self._new_allocation(size, needs)
            offset = allocation.free_offsets[-1]
            check(
                context.calls.vkBindBufferMemory(context.device, handle.raw, allocation.memory.raw, offset),
                "binding memory",
            )
        except BaseException:
            context.destroy(handle)
            raise
        return _Block(handle, size, allocation, allocation.free_offsets.pop())

    def _new_allocation(self, size: int, needs: CData) -> _Allocation:
        """Each is as large as the earlier ones of its class together, so few are needed and little is wasted."""
        block_bytes = round_up(needs.size, needs.alignment)
        wanted = max(sum(allocation.nbytes for allocation in self._allocations[size]), _SMALLEST_ALLOCATION)
        room = (self._limits.memory_bytes - self.bytes_allocated) // 16
        blocks = max(1, min(wanted, _LARGEST_ALLOCATION, room) // block_bytes)
        memory = self.allocate_memory(block_bytes * blocks, needs.memoryTypeBits, for_buffers=True)
        allocation = _Allocation(memory, block_bytes, blocks)
        self._allocations[size].append(allocation)
        return allocation

    def _destroy(self, block: _Block) -> None:
        self._context.destroy(block.handle)
        allocation = block.allocation
        allocation.free_offsets.append(block.offset)
        if len(allocation.free_offsets) == allocation.blocks:
            self._allocations[block.nbytes].remove(allocation)
            self.free_memory(allocation.memory)
