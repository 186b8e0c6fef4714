"""Compute pipelines, in a bounded cache in memory and the driver's cache on disk."""

import contextlib
import functools
import struct
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError

from vkattn.compiler import float_controls
from vkattn.compiler.module import PACK_CODES, BindingKind, Module
from vkattn.errors import OutOfMemoryError, PipelineError, UnsupportedError
from vkattn.runtime import disk_cache, host_memory
from vkattn.runtime.dispatcher import Hold, Kernel
from vkattn.runtime.vulkan.api import NULL, CData, enumerate_all, error_for, ffi, result_name, text, vk
from vkattn.runtime.vulkan.compiler_threads import CompilerThreads
from vkattn.runtime.vulkan.context import Context, Handle

DESCRIPTOR_TYPES: dict[BindingKind, int] = {
    "buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER,
    "sampled_image": vk.VK_DESCRIPTOR_TYPE_COMBINED_IMAGE_SAMPLER,
    "storage_image": vk.VK_DESCRIPTOR_TYPE_STORAGE_IMAGE,
    "uniform_texel_buffer": vk.VK_DESCRIPTOR_TYPE_UNIFORM_TEXEL_BUFFER,
    "storage_texel_buffer": vk.VK_DESCRIPTOR_TYPE_STORAGE_TEXEL_BUFFER,
}
# Three 64-bit words hold a VkDescriptorBufferInfo, a VkDescriptorImageInfo or a VkBufferView.
DESCRIPTOR = struct.Struct("=3Q")
CACHE_FILE = "pipelines.bin"
KEPT_PIPELINES = 512
_CACHE_BYTES = 64 << 20
_STATISTIC_FIELDS = ("b32", "i64", "u64", "f64")  # by VkPipelineExecutableStatisticFormatKHR
_COMPUTE = vk.VK_SHADER_STAGE_COMPUTE_BIT


class Layout:
    """Shared by the pipelines with the same kinds of binding, and kept until the device is closed."""

    def __init__(self, context: Context, bindings: tuple[tuple[int, BindingKind], ...], push_bytes: int) -> None:
        self.pushes_descriptors = bool(bindings) and "VK_KHR_push_descriptor" in context.extensions
        slots = [(index, DESCRIPTOR_TYPES[kind], 1, _COMPUTE, NULL) for index, kind in bindings]
        flags = vk.VK_DESCRIPTOR_SET_LAYOUT_CREATE_PUSH_DESCRIPTOR_BIT_KHR if self.pushes_descriptors else 0
        set_layout = context.create(
            "DescriptorSetLayout", vk.VkDescriptorSetLayoutCreateInfo(flags=flags, pBindings=slots)
        )
        self.set_layouts = ffi.new("VkDescriptorSetLayout[]", [set_layout.raw])
        ranges = [(_COMPUTE, 0, push_bytes)] if push_bytes else None
        info = vk.VkPipelineLayoutCreateInfo(setLayoutCount=1, pSetLayouts=self.set_layouts, pPushConstantRanges=ranges)
        self.raw = context.create("PipelineLayout", info).raw
        if bindings:
            template = vk.VkDescriptorUpdateTemplateCreateInfo(
                pDescriptorUpdateEntries=[
                    (index, 0, 1, DESCRIPTOR_TYPES[kind], position * DESCRIPTOR.size, DESCRIPTOR.size)
                    for position, (index, kind) in enumerate(bindings)
                ],
                templateType=vk.VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_PUSH_DESCRIPTORS_KHR
                if self.pushes_descriptors
                else vk.VK_DESCRIPTOR_UPDATE_TEMPLATE_TYPE_DESCRIPTOR_SET,
                descriptorSetLayout=set_layout.raw,
                pipelineBindPoint=vk.VK_PIPELINE_BIND_POINT_COMPUTE,
                pipelineLayout=self.raw,
            )
            self.template = context.create("DescriptorUpdateTemplate", template).raw


class Pipeline:
    """Destroyed once neither the cache nor a graph holds it."""

    def __init__(self, context: Context, handle: Handle, layout: Layout, module: Module) -> None:
        self.raw = handle.raw
        self.written = tuple(binding.written for binding in module.bindings)
        self.layout = layout
        context.tie(self, [handle])


def _specialization(kernel: Kernel) -> CData:
    entries, data = [], b""
    for name, value in kernel.constants.items():
        constant = kernel.module.constants[name]
        packed = struct.pack("=" + PACK_CODES[constant.type], bool(value) if constant.type == "bool" else value)
        data += bytes(-len(data) % len(packed))
        entries.append((constant.id, len(data), len(packed)))
        data += packed
    return vk.VkSpecializationInfo(pMapEntries=entries, dataSize=len(data), pData=ffi.new("char[]", data))


@functools.lru_cache(64)
def _adapted(code: bytes, needs_float_controls: bool, runs_on_metal: bool) -> bytes:
    if needs_float_controls:
        code = float_controls.preserve_infinities(code)
    return float_controls.precise_as_fma(code) if runs_on_metal else code


def _check_compiled(result: int, kernel: Kernel) -> None:
    if result >= 0:
        return
    error = error_for(result, f"compiling {kernel.module.name}")
    if isinstance(error, UnsupportedError) or (
        result == vk.VK_ERROR_OUT_OF_HOST_MEMORY and host_memory.suffices_to_compile()
    ):
        raise PipelineError(
            f"the driver refused to compile {kernel.module.name} ({result_name(result)}); update it, or use another "
            "kernel or device"
        )
    raise error


class Pipelines:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._layouts: dict[object, Layout] = {}
        self._kept: OrderedDict[Kernel, Pipeline] = OrderedDict()
        self._driver_cache: Handle | None = None
        self._keeps_statistics = "pipelineExecutableInfo" in context.feature_bits
        self._compilers: weakref.WeakSet[CompilerThreads] = weakref.WeakSet()  # a job keeps its own alive
        self.compiled = 0

    def get(self, kernel: Kernel) -> Pipeline:
        pipeline = self._kept.get(kernel)
        if pipeline is None:
            pipeline = self._compile(kernel, self._layout(kernel.module), self._open_driver_cache())
            self._keep(kernel, pipeline)
        else:
            self._kept.move_to_end(kernel)
        return pipeline

    def compile_together(self, kernels: Sequence[Kernel], meanwhile: Callable[[], object], hold: Hold) -> None:
        """A driver compiles a pipeline on the calling thread, and locks its own cache."""
        with contextlib.ExitStack() as running:
            with hold():
                missing = [kernel for kernel in kernels if kernel not in self._kept]
                jobs = [
                    functools.partial(self._compile, kernel, self._layout(kernel.module), self._open_driver_cache())
                    for kernel in missing
                ]
                self._compilers.add(compilers := CompilerThreads())
                futures = running.enter_context(compilers.running(jobs))
            meanwhile()
        with hold():
            for kernel, job in zip(missing, futures, strict=False):
                with contextlib.suppress(UnsupportedError, OutOfMemoryError, CancelledError):
                    if kernel not in self._kept:
                        self._keep(kernel, job.result())

    def save(self) -> None:
        """Write the driver's cache, with what other processes have added, and let go of it."""
        for compilers in list(self._compilers):  # of a `precompile()` under way, or left by a second Ctrl-C
            compilers.stop()
        context, cache = self._context, self._driver_cache
        if cache is None:
            return
        self._driver_cache = None
        stored = self._load()
        context.calls.vkMergePipelineCaches(context.device, cache.raw, 1, [stored.raw])
        size = ffi.new("size_t *")
        if context.calls.vkGetPipelineCacheData(context.device, cache.raw, size, NULL) == vk.VK_SUCCESS:
            data = ffi.new("char[]", size[0])
            if context.calls.vkGetPipelineCacheData(context.device, cache.raw, size, data) == vk.VK_SUCCESS:
                kept = size[0] if size[0] <= _CACHE_BYTES else 0  # it cannot be pruned, only begun again
                disk_cache.write_bytes(context.capabilities, CACHE_FILE, ffi.buffer(data)[:kept])
        context.destroy(stored, cache)

    def statistics(self, kernel: Kernel) -> dict[str, float]:
        if not self._keeps_statistics:
            return {}
        calls, device, pipeline = self._context.calls, self._context.device, self.get(kernel)
        info = vk.VkPipelineInfoKHR(pipeline=pipeline.raw)
        executables = enumerate_all(
            calls.vkGetPipelineExecutablePropertiesKHR, "VkPipelineExecutablePropertiesKHR", device, ffi.addressof(info)
        )
        found = {}
        for index in range(len(executables)):
            which = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline.raw, executableIndex=index)
            for item in enumerate_all(
                calls.vkGetPipelineExecutableStatisticsKHR,
                "VkPipelineExecutableStatisticKHR",
                device,
                ffi.addressof(which),
            ):
                found[text(item.name)] = getattr(item.value, _STATISTIC_FIELDS[item.format])
        return found

    def _keep(self, kernel: Kernel, pipeline: Pipeline) -> None:
        self._kept[kernel] = pipeline
        while len(self._kept) > KEPT_PIPELINES:
            self._kept.popitem(last=False)
        self.compiled += 1
        if self.compiled % KEPT_PIPELINES == 0:  # the driver's cache is bounded only when it is saved
            self.save()

    def _open_driver_cache(self) -> CData:
        if self._driver_cache is None and not self._keeps_statistics:
            self._driver_cache = self._load()
        return self._driver_cache.raw if self._driver_cache else NULL

    def _load(self) -> Handle:
        context = self._context
        properties = context.physical.properties
        header = struct.pack("<4I", 32, 1, properties.vendorID, properties.deviceID) + bytes(
            properties.pipelineCacheUUID
        )
        data = disk_cache.read_bytes(context.capabilities, CACHE_FILE) or b""
        if data.startswith(header):
            try:
                info = vk.VkPipelineCacheCreateInfo(initialDataSize=len(data), pInitialData=ffi.from_buffer(data))
                return context.create("PipelineCache", info)
            except UnsupportedError:
                pass
        return context.create("PipelineCache", vk.VkPipelineCacheCreateInfo())

    def _layout(self, module: Module) -> Layout:
        bindings = tuple((binding.index, binding.kind) for binding in module.bindings)
        key = bindings, module.push_bytes
        if key not in self._layouts:
            self._layouts[key] = Layout(self._context, *key)
        return self._layouts[key]

    def _subgroup_request(self, kernel: Kernel) -> tuple[CData, int]:
        """The stage's pNext and flags."""
        capabilities, size = self._context.capabilities, kernel.subgroup_size
        controlled = "subgroup_size_control" in capabilities.features
        if size is None or (not controlled and size == capabilities.subgroup_size):
            return None, 0
        smallest, largest = capabilities.subgroup_size_range
        if not controlled or not smallest <= size <= largest:
            raise UnsupportedError(f"{kernel.module.name} needs subgroups of {size}, which {capabilities.name} lacks")
        full = kernel.module.workgroup_size(kernel.constants)[0] % size == 0
        flags = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT_EXT if full else 0
        return vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=size), flags

    def _compile(self, kernel: Kernel, layout: Layout, cache: CData) -> Pipeline:
        """Several threads may run this at once: all that it changes are the context's entries for its own handles."""
        context, physical = self._context, self._context.physical
        code = _adapted(kernel.module.code, physical.needs_float_controls, physical.runs_on_metal)
        subgroups, stage_flags = self._subgroup_request(kernel)
        specialization = _specialization(kernel) if kernel.constants else None
        source, made = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), ffi.new("VkShaderModule *")
        _check_compiled(context.calls.vkCreateShaderModule(context.device, ffi.addressof(source), NULL, made), kernel)
        shader = context.adopt("ShaderModule", made[0])
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=subgroups,
                flags=stage_flags,
                stage=_COMPUTE,
                module=shader.raw,
                pName="main",
                pSpecializationInfo=specialization,
            )
            flags = vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR if self._keeps_statistics else 0
            info = vk.VkComputePipelineCreateInfo(flags=flags, stage=stage, layout=layout.raw, basePipelineIndex=-1)
            out = ffi.new("VkPipeline *")
            try:
                result = context.calls.vkCreateComputePipelines(
                    context.device, cache, 1, ffi.addressof(info), NULL, out
                )
            finally:  # compiling is slow, so Ctrl-C often lands here
                handle = context.adopt("Pipeline", out[0]) if out[0] != NULL else None
            _check_compiled(result, kernel)
        finally:
            context.destroy(shader)
        assert handle is not None
        return Pipeline(context, handle, layout, kernel.module)
