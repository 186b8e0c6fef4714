"""Images, 3-D or without samplers 2-D, and texel views of buffers."""

import functools

from vkattn.errors import UnsupportedError
from vkattn.runtime.dispatcher import Image, TexelFormat
from vkattn.runtime.vulkan.api import CData, check, ffi, vk
from vkattn.runtime.vulkan.commands import WHOLE_IMAGE, CommandBuffer
from vkattn.runtime.vulkan.context import Context
from vkattn.runtime.vulkan.memory import DeviceMemory, LastAccess, Memory
from vkattn.runtime.vulkan.queue import Queue

_IMAGE_FEATURES = vk.VK_FORMAT_FEATURE_SAMPLED_IMAGE_BIT | vk.VK_FORMAT_FEATURE_STORAGE_IMAGE_BIT
_IMAGE_USAGE = (
    vk.VK_IMAGE_USAGE_SAMPLED_BIT
    | vk.VK_IMAGE_USAGE_STORAGE_BIT
    | vk.VK_IMAGE_USAGE_TRANSFER_SRC_BIT
    | vk.VK_IMAGE_USAGE_TRANSFER_DST_BIT
)
_TEXEL_FEATURES = vk.VK_FORMAT_FEATURE_UNIFORM_TEXEL_BUFFER_BIT | vk.VK_FORMAT_FEATURE_STORAGE_TEXEL_BUFFER_BIT


def _format(context: Context, texels: TexelFormat, use: str, features: int) -> int:
    channels = "".join(f"{channel}{texels.dtype.itemsize * 8}" for channel in "RGBA"[: texels.channels])
    found: int = getattr(vk, f"VK_FORMAT_{channels}_{'SFLOAT' if texels.dtype.kind == 'f' else 'UINT'}")
    if getattr(context.physical.format_features(found), use) & features != features:
        raise UnsupportedError(
            f"{context.capabilities.name} has no texels of {texels.channels} × {texels.dtype}; use the buffer path"
        )
    return found


class TexelView:
    def __init__(self, context: Context, buffer: CData, offset: int, nbytes: int, texels: TexelFormat) -> None:
        texel_format = _format(context, texels, "bufferFeatures", _TEXEL_FEATURES)
        info = vk.VkBufferViewCreateInfo(buffer=buffer, format=texel_format, offset=offset, range=nbytes)
        handle = context.create("BufferView", info)
        self.address = handle.address
        context.tie(self, [handle])


def _free(memory: Memory, allocation: DeviceMemory) -> None:
    memory.count_in_use(-allocation.nbytes)
    memory.free_memory(allocation)


class VulkanImage(Image):
    def __init__(
        self,
        context: Context,
        memory: Memory,
        queue: Queue,
        extent: tuple[int, int, int],
        texels: TexelFormat,
        flat: bool,
    ) -> None:
        limits, flat = context.capabilities.limits, flat or "sampled_images" not in context.capabilities.features
        largest = limits.image_size_2d if flat else limits.image_size_3d
        self.stored_extent = (extent[0], extent[1] * extent[2], 1) if flat else extent
        if not 1 <= min(extent) <= max(self.stored_extent) <= largest:
            raise UnsupportedError(
                f"an image of {extent} texels is needed, and {context.capabilities.name} allows 1 to {largest:,} "
                "along an axis; use the buffer path"
            )
        self.extent = extent
        self.format = texels
        self.last = LastAccess()
        texel_format = _format(context, texels, "optimalTilingFeatures", _IMAGE_FEATURES)
        info = vk.VkImageCreateInfo(
            imageType=vk.VK_IMAGE_TYPE_2D if flat else vk.VK_IMAGE_TYPE_3D,
            format=texel_format,
            extent=self.stored_extent,
            mipLevels=1,
            arrayLayers=1,
            samples=vk.VK_SAMPLE_COUNT_1_BIT,
            usage=_IMAGE_USAGE,
        )
        handles = [context.create("Image", info)]
        context.tie(self, handles)
        self.raw = handles[0].raw
        needs = ffi.new("VkMemoryRequirements *")
        context.calls.vkGetImageMemoryRequirements(context.device, self.raw, needs)
        allocation = memory.retrying(lambda: memory.allocate_memory(needs.size, needs.memoryTypeBits))
        memory.count_in_use(needs.size)
        context.when_dropped(self, functools.partial(_free, memory, allocation))
        check(context.calls.vkBindImageMemory(context.device, self.raw, allocation.raw, 0), "binding memory")
        view = vk.VkImageViewCreateInfo(
            image=self.raw,
            viewType=vk.VK_IMAGE_VIEW_TYPE_2D if flat else vk.VK_IMAGE_VIEW_TYPE_3D,
            format=texel_format,
            subresourceRange=WHOLE_IMAGE,
        )
        handles.append(context.create("ImageView", view))
        self.view_address = handles[1].address
        queue.add((CommandBuffer.prepare_image, (self.raw,)))
