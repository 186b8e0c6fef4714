"""Command buffers and their commands. A transfer is ordered with all others; a dispatch, if asked."""

from collections.abc import Callable, Sequence
from typing import Any

from vkattn.runtime.vulkan.api import NULL, CData, check, ffi, vk
from vkattn.runtime.vulkan.context import Context, Handle
from vkattn.runtime.vulkan.pipelines import DESCRIPTOR_TYPES, Layout, Pipeline

# A method of CommandBuffer and its arguments. Commands wait in this form, so an interrupted encoding can start again.
Command = tuple[Callable[..., None], tuple[Any, ...]]

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_END = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
_BIND_POINT = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_SHADER_STAGE = vk.VK_SHADER_STAGE_COMPUTE_BIT
_GENERAL = vk.VK_IMAGE_LAYOUT_GENERAL
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_SETS_PER_POOL = 64
_DESCRIPTORS_PER_SET = 32


def _barrier(source_access: int, target_access: int) -> CData:
    return ffi.new("VkMemoryBarrier *", vk.VkMemoryBarrier(srcAccessMask=source_access, dstAccessMask=target_access))


# A transfer has a barrier on each side, so that the one between dispatches need not name transfers.
# The first of them also orders all earlier dispatches with all later ones.
_BEFORE_DISPATCH = _barrier(vk.VK_ACCESS_SHADER_WRITE_BIT, _SHADER_ACCESS)
_BEFORE_TRANSFER = _barrier(vk.VK_ACCESS_SHADER_WRITE_BIT, _SHADER_ACCESS | _TRANSFER_ACCESS)
_AFTER_TRANSFER = _barrier(
    vk.VK_ACCESS_TRANSFER_WRITE_BIT, _SHADER_ACCESS | _TRANSFER_ACCESS | vk.VK_ACCESS_HOST_READ_BIT
)
_AFTER_TRANSFER_STAGES = _COMPUTE | _TRANSFER | vk.VK_PIPELINE_STAGE_HOST_BIT
_BEFORE_HOST = _barrier(vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_HOST_READ_BIT)
WHOLE_IMAGE = vk.VkImageSubresourceRange(aspectMask=vk.VK_IMAGE_ASPECT_COLOR_BIT, levelCount=1, layerCount=1)


def create_pool(context: Context) -> Handle:
    flags, family = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, context.physical.queue_family
    return context.create("CommandPool", vk.VkCommandPoolCreateInfo(flags=flags, queueFamilyIndex=family))


class CommandBuffer:
    """One VkCommandBuffer with its descriptor sets, freed when dropped, or else with the `pool` that it is given."""

    def __init__(self, context: Context, *, replayed: bool, pool: Handle | None = None) -> None:
        self._context = context
        self._calls = context.calls
        self._handles: list[Handle] = []
        context.tie(self, self._handles)
        if pool is None:
            self._handles.append(pool := create_pool(context))
        self._raws = ffi.new("VkCommandBuffer[1]")
        info = vk.VkCommandBufferAllocateInfo(commandPool=pool.raw, commandBufferCount=1)
        check(self._calls.vkAllocateCommandBuffers(context.device, ffi.addressof(info), self._raws), "recording")
        self._raw = self._raws[0]
        usage = (
            vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
            if replayed
            else vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
        )
        self._begin_info = ffi.new("VkCommandBufferBeginInfo *", vk.VkCommandBufferBeginInfo(flags=usage))
        self.submit_info = ffi.new("VkSubmitInfo *", vk.VkSubmitInfo(commandBufferCount=1, pCommandBuffers=self._raws))
        self._region = ffi.new("VkBufferCopy *")
        self._set = ffi.new("VkDescriptorSet[1]")
        self._set_info = ffi.new("VkDescriptorSetAllocateInfo *", vk.VkDescriptorSetAllocateInfo(descriptorSetCount=1))
        self._descriptor_pools: list[Handle] = []
        self._sets_used = 0
        self._unfinished = False

    def encode(self, commands: Sequence[Command]) -> "CommandBuffer":
        """Replace the contents. The device must be done with the old ones."""
        calls = self._calls
        if self._unfinished:
            check(calls.vkResetCommandBuffer(self._raw, 0), "recording")
        if self._sets_used:
            for pool in self._descriptor_pools:
                calls.vkResetDescriptorPool(self._context.device, pool.raw, 0)
            self._sets_used = 0
        self._unfinished = True
        check(calls.vkBeginCommandBuffer(self._raw, self._begin_info), "recording")
        for method, arguments in commands:
            method(self, *arguments)
        check(calls.vkEndCommandBuffer(self._raw), "recording")
        self._unfinished = False
        return self

    def dispatch(
        self, barrier: bool, pipeline: Pipeline, descriptors: bytes, push: bytes, groups: tuple[int, int, int]
    ) -> None:
        calls, raw, layout = self._calls, self._raw, pipeline.layout
        if barrier:
            calls.vkCmdPipelineBarrier(raw, _COMPUTE, _COMPUTE, 0, 1, _BEFORE_DISPATCH, 0, NULL, 0, NULL)
        calls.vkCmdBindPipeline(raw, _BIND_POINT, pipeline.raw)
        if layout.pushes_descriptors:
            calls.vkCmdPushDescriptorSetWithTemplateKHR(raw, layout.template, layout.raw, 0, descriptors)
        elif descriptors:
            self._bind_new_set(layout, descriptors)
        if push:
            calls.vkCmdPushConstants(raw, layout.raw, _SHADER_STAGE, 0, len(push), push)
        calls.vkCmdDispatch(raw, *groups)

    def timed_dispatch(self, queries: CData, first: int, arguments: tuple[Any, ...]) -> None:
        calls, raw = self._calls, self._raw
        calls.vkCmdResetQueryPool(raw, queries, first, 2)
        calls.vkCmdWriteTimestamp(raw, _END, queries, first)  # written once all earlier work has ended
        self.dispatch(*arguments)
        calls.vkCmdWriteTimestamp(raw, _END, queries, first + 1)

    def copy(self, source: CData, source_offset: int, target: CData, target_offset: int, nbytes: int) -> None:
        self._region[0] = (source_offset, target_offset, nbytes)
        self._transfer(self._calls.vkCmdCopyBuffer, source, target, 1, self._region)

    def show_to_host(self) -> None:
        """A fence alone does not make what shaders wrote visible to the host."""
        host = vk.VK_PIPELINE_STAGE_HOST_BIT
        self._calls.vkCmdPipelineBarrier(self._raw, _COMPUTE, host, 0, 1, _BEFORE_HOST, 0, NULL, 0, NULL)

    def copy_image(self, image: CData, buffer: CData, extent: tuple[int, int, int], to_image: bool) -> None:
        layers = {"aspectMask": vk.VK_IMAGE_ASPECT_COLOR_BIT, "layerCount": 1}
        region = ffi.new("VkBufferImageCopy *", {"imageSubresource": layers, "imageExtent": extent})
        if to_image:
            self._transfer(self._calls.vkCmdCopyBufferToImage, buffer, image, _GENERAL, 1, region)
        else:
            self._transfer(self._calls.vkCmdCopyImageToBuffer, image, _GENERAL, buffer, 1, region)

    def prepare_image(self, image: CData) -> None:
        """Move a new image to the general layout, where it stays."""
        barrier = vk.VkImageMemoryBarrier(
            srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
            dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS,
            oldLayout=vk.VK_IMAGE_LAYOUT_UNDEFINED,
            newLayout=_GENERAL,
            srcQueueFamilyIndex=vk.VK_QUEUE_FAMILY_IGNORED,
            dstQueueFamilyIndex=vk.VK_QUEUE_FAMILY_IGNORED,
            image=image,
            subresourceRange=WHOLE_IMAGE,
        )
        stages = _COMPUTE | _TRANSFER
        self._calls.vkCmdPipelineBarrier(self._raw, stages, stages, 0, 0, NULL, 0, NULL, 1, ffi.addressof(barrier))

    def _transfer(self, function: Callable[..., None], *arguments: CData) -> None:
        barrier, raw = self._calls.vkCmdPipelineBarrier, self._raw
        barrier(raw, _COMPUTE, _COMPUTE | _TRANSFER, 0, 1, _BEFORE_TRANSFER, 0, NULL, 0, NULL)
        function(raw, *arguments)
        barrier(raw, _TRANSFER, _AFTER_TRANSFER_STAGES, 0, 1, _AFTER_TRANSFER, 0, NULL, 0, NULL)

    def _bind_new_set(self, layout: Layout, descriptors: bytes) -> None:
        """For drivers without push descriptors."""
        calls, device, info = self._calls, self._context.device, self._set_info
        if self._sets_used == len(self._descriptor_pools) * _SETS_PER_POOL:
            sizes = [(kind, _SETS_PER_POOL * _DESCRIPTORS_PER_SET) for kind in DESCRIPTOR_TYPES.values()]
            pool = self._context.create(
                "DescriptorPool", vk.VkDescriptorPoolCreateInfo(maxSets=_SETS_PER_POOL, pPoolSizes=sizes)
            )
            self._handles.append(pool)
            self._descriptor_pools.append(pool)
        info.descriptorPool = self._descriptor_pools[self._sets_used // _SETS_PER_POOL].raw
        info.pSetLayouts = layout.set_layouts
        self._sets_used += 1
        check(calls.vkAllocateDescriptorSets(device, info, self._set), "vkAllocateDescriptorSets")
        calls.vkUpdateDescriptorSetWithTemplate(device, self._set[0], layout.template, descriptors)
        calls.vkCmdBindDescriptorSets(self._raw, _BIND_POINT, layout.raw, 0, 1, self._set, 0, NULL)
