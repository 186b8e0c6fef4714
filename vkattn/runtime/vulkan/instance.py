"""The process's one Vulkan instance, with the validation layer if VKATTN_VALIDATION=1."""

import functools
import os
import sys

from vkattn.errors import NoDeviceError, UnsupportedError
from vkattn.runtime.vulkan.api import (
    INSTALL_ADVICE,
    NULL,
    CData,
    Functions,
    check,
    enumerate_all,
    ffi,
    result_name,
    text,
    vk,
)

API_VERSION = (1, 3)  # the newest that is used; a device needs only 1.1
VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
LAYER_SETTINGS = {"validate_sync": True, "syncval_shader_accesses_heuristic": True, "enable_message_limit": False}

validation_messages: list[str] = []


def _on_message(severity: int, types: int, data: CData, user: CData) -> int:
    if data.pMessageIdName == NULL or text(data.pMessageIdName) != "Loader Message":
        validation_messages.append(text(data.pMessage))
        print(f"Vulkan validation: {validation_messages[-1]}", file=sys.stderr)
    return 0


class Instance:
    def __init__(self) -> None:
        loader = Functions(vk.lib.vkGetInstanceProcAddr, NULL)
        offered = enumerate_all(loader.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
        # MoltenVK is listed only to those who ask.
        extensions = list({"VK_KHR_portability_enumeration"} & {text(item.extensionName) for item in offered})
        flags = vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0
        validate = os.environ.get("VKATTN_VALIDATION") == "1"
        application = vk.VkApplicationInfo(pEngineName="vkattn", apiVersion=vk.VK_MAKE_VERSION(*API_VERSION, 0))
        info = vk.VkInstanceCreateInfo(
            pNext=self._layer_settings() if validate else None,
            flags=flags,
            pApplicationInfo=application,
            ppEnabledLayerNames=[VALIDATION_LAYER] if validate else None,
            # Older loaders refuse the name VK_EXT_layer_settings, and the layer reads the settings without it.
            ppEnabledExtensionNames=extensions + (["VK_EXT_debug_utils"] if validate else []),
        )
        out = ffi.new("VkInstance *")
        result = loader.vkCreateInstance(ffi.addressof(info), NULL, out)
        if validate and result in (vk.VK_ERROR_LAYER_NOT_PRESENT, vk.VK_ERROR_EXTENSION_NOT_PRESENT):
            raise UnsupportedError(f"VKATTN_VALIDATION is 1, but no current {VALIDATION_LAYER} loads; install it")
        if result < 0:
            raise NoDeviceError(f"no Vulkan 1.1 driver was found ({result_name(result)}). {INSTALL_ADVICE}")
        self.handle = out[0]
        self.calls = Functions(vk.lib.vkGetInstanceProcAddr, self.handle)
        if validate:
            self._listen()

    def _layer_settings(self) -> CData:
        self._settings = [
            vk.VkLayerSettingEXT(
                pLayerName=VALIDATION_LAYER,
                pSettingName=name,
                type=vk.VK_LAYER_SETTING_TYPE_BOOL32_EXT,
                valueCount=1,
                pValues=ffi.new("VkBool32[]", [value]),
            )
            for name, value in LAYER_SETTINGS.items()
        ]
        return vk.VkLayerSettingsCreateInfoEXT(pSettings=self._settings)

    def _listen(self) -> None:
        self._callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", _on_message)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_GENERAL_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        )
        info.pfnUserCallback = self._callback
        out = ffi.new("VkDebugUtilsMessengerEXT *")
        check(self.calls.vkCreateDebugUtilsMessengerEXT(self.handle, ffi.addressof(info), NULL, out), "validation")


@functools.cache
def instance() -> Instance:
    """It lasts as long as the process, so that a Device may be opened or closed at any time."""
    return Instance()
