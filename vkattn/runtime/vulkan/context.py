"""A logical device, and the lifetime of its handles."""

import os
import weakref
from collections import Counter, deque
from collections.abc import Callable

from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.vulkan.api import NULL, CData, Functions, address_of, check, ffi, vk
from vkattn.runtime.vulkan.features import NEEDED_BITS, STRUCTS, WELCOME_BITS, FeatureChain
from vkattn.runtime.vulkan.physical import FLOAT_CONTROLS, PhysicalDevice

Cleanup = Callable[[], None]


class Handle:
    __slots__ = ("address", "kind", "raw")

    def __init__(self, kind: str, raw: CData) -> None:
        self.kind = kind  # "Buffer" for a VkBuffer
        self.raw = raw
        self.address = address_of(raw)


class Context:
    def __init__(self, physical: PhysicalDevice, capabilities: Capabilities) -> None:
        physical.check_driver()
        self.physical = physical
        self.capabilities = capabilities
        wanted = WELCOME_BITS.union(*(NEEDED_BITS.get(feature, ()) for feature in capabilities.features))
        if os.environ.get("VKATTN_PIPELINE_STATISTICS") == "1":
            wanted.add("pipelineExecutableInfo")
        self.feature_bits = wanted & physical.feature_bits
        structs = [struct for struct in STRUCTS if self.feature_bits.intersection(struct.bits)]
        self.extensions = {struct.extension for struct in structs if physical.api_version < struct.core_since}
        self.extensions |= physical.extensions & {"VK_KHR_push_descriptor", "VK_KHR_portability_subset"}
        if physical.needs_float_controls and physical.api_version < (1, 2):
            self.extensions.add(FLOAT_CONTROLS)
        chain = FeatureChain(structs, self.feature_bits)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=physical.queue_family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=chain.head, pQueueCreateInfos=[queue], ppEnabledExtensionNames=sorted(self.extensions)
        )
        out = ffi.new("VkDevice *")
        check(physical.calls.vkCreateDevice(physical.handle, ffi.addressof(info), NULL, out), "opening the device")
        self.device = out[0]
        self.calls = Functions(physical.calls.vkGetDeviceProcAddr, self.device)
        self._live: dict[Handle, None] = {}  # in order of creation
        self.epoch = object()  # replaced whenever a handle is destroyed, on any thread
        self._cleanups: dict[int, tuple[weakref.ref[object], Cleanup]] = {}
        self.dropped: deque[weakref.ref[object]] = deque()

    def create(self, kind: str, info: CData) -> Handle:
        out = ffi.new(f"Vk{kind} *")
        function = "vkAllocateMemory" if kind == "DeviceMemory" else f"vkCreate{kind}"
        check(getattr(self.calls, function)(self.device, ffi.addressof(info), NULL, out), function)
        return self.adopt(kind, out[0])

    def adopt(self, kind: str, raw: CData) -> Handle:
        handle = Handle(kind, raw)
        self._live[handle] = None
        return handle

    def destroy(self, *handles: Handle) -> None:
        """Now: no work may still use them."""
        for handle in handles:
            if handle in self._live:
                function = getattr(
                    self.calls, "vkFreeMemory" if handle.kind == "DeviceMemory" else f"vkDestroy{handle.kind}"
                )
                del self._live[handle]
                self.epoch = object()
                function(self.device, handle.raw, NULL)

    def when_dropped(self, owner: object, cleanup: Cleanup) -> None:
        """Run `cleanup` once `owner` is gone and the work that may use it is done.

        The collector may drop it on any thread at any moment, so all that happens then is an append.
        """
        reference = weakref.ref(owner, self.dropped.append)
        self._cleanups[id(reference)] = reference, cleanup

    def tie(self, owner: object, handles: list[Handle]) -> None:
        """Destroy what `handles` holds by then, last first, once `owner` is gone."""
        self.when_dropped(owner, lambda: self.destroy(*reversed(handles)))

    def next_cleanup(self) -> Cleanup:
        return self._cleanups.pop(id(self.dropped.popleft()))[1]

    def handle_counts(self) -> dict[str, int]:
        return dict(Counter(handle.kind for handle in list(self._live)))  # compiling threads may add some

    def close(self) -> None:
        self.calls.vkDeviceWaitIdle(self.device)  # a lost device reports an error, and may be destroyed all the same
        self._cleanups.clear()
        self.destroy(*reversed(self._live))
        self.calls.vkDestroyDevice(self.device, NULL)
