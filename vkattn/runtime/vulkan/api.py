"""The `vulkan` package's structs and constants, raw function pointers, and the one place that checks return codes.

A struct keeps alive what it points to, but a copy of it does not: keep each part in a variable until the call returns.
"""

from collections.abc import Callable
from typing import Any

from vkattn.errors import DeviceLostError, NoDeviceError, OutOfMemoryError, UnsupportedError, VkattnError
from vkattn.runtime.vulkan.loader import import_vulkan

INSTALL_ADVICE = (
    "Install your GPU's Vulkan driver. On Debian or Ubuntu, `apt install libvulkan1 mesa-vulkan-drivers` brings the "
    "loader, AMD's and Intel's drivers, and lavapipe, which runs on the CPU; on macOS, `brew install molten-vk "
    "vulkan-loader`; on Windows, the GPU maker's driver has all of it"
)

try:
    vk: Any = import_vulkan()
except OSError as error:
    raise NoDeviceError(f"the Vulkan loader (libvulkan) was not found. {INSTALL_ADVICE}") from error

ffi: Any = vk.ffi
NULL = ffi.NULL
CData = Any

_OUT_OF_MEMORY = (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY, vk.VK_ERROR_TOO_MANY_OBJECTS)


def result_name(result: int) -> str:
    return str(ffi.string(ffi.cast("VkResult", result)))


def error_for(result: int, action: str) -> VkattnError:
    what = f"{action} failed with {result_name(result)}"
    if result == vk.VK_ERROR_DEVICE_LOST:
        return DeviceLostError(f"{what}; the device's tensors are gone, so open a new Device")
    if result in _OUT_OF_MEMORY or result == vk.VK_ERROR_MEMORY_MAP_FAILED:
        return OutOfMemoryError(f"{what}; use smaller inputs or drop tensors")
    return UnsupportedError(f"{what}; update the driver or use another device")


def check(result: int, action: str) -> None:
    if result < 0:
        raise error_for(result, action)


class Functions:
    """An instance's or a device's functions, as attributes. They skip the package's wrappers and the loader."""

    def __init__(self, look_up: Callable[[CData, bytes], CData], owner: CData) -> None:
        self._look_up = look_up
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("vk"):
            raise AttributeError(name)
        address = self._look_up(self._owner, name.encode())
        if address == NULL:
            raise UnsupportedError(f"the Vulkan driver has no {name}; update it")
        function = ffi.cast(f"PFN_{name}", address)
        setattr(self, name, function)
        return function


def enumerate_all(function: Callable[..., int | None], item: str, *arguments: CData) -> list[CData]:
    """The items of a Vulkan function that is called twice, first for their number."""
    count = ffi.new("uint32_t *")
    check(function(*arguments, count, NULL) or 0, f"counting {item}")
    items = ffi.new(f"{item}[]", count[0])
    if ffi.typeof(item).kind != "struct":
        check(function(*arguments, count, items) or 0, f"listing {item}")
        return list(items[0 : count[0]])
    for index in range(count[0]):
        items[index] = getattr(vk, item)()  # sets sType
    if count[0]:
        check(function(*arguments, count, items) or 0, f"listing {item}")
    return [ffi.new(f"{item} *", items[index]) for index in range(count[0])]  # copies, which outlive the array


def address_of(handle: CData) -> int:
    return int(ffi.cast("uint64_t", handle))


def text(characters: CData) -> str:
    return str(ffi.string(characters).decode(errors="replace"))
