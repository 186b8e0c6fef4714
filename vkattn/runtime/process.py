"""What a process knows of its devices: which there are, the default one, and their fate at a fork and at exit."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import weakref
from typing import TYPE_CHECKING

from vkattn.errors import UnsupportedError
from vkattn.runtime import selection
from vkattn.runtime.capabilities import Capabilities

if TYPE_CHECKING:
    from vkattn.runtime.device import Device

_FORKED = (
    "Vulkan does not survive fork(), and the parent process has used it; "
    'start workers with the "spawn" method, as in multiprocessing.get_context("spawn")'
)


def _skip_inherited_exit_handlers() -> None:
    """Those of drivers and layers wait for threads that a forked child lacks. The last one registered runs first."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes the exit status
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.devices: weakref.WeakSet[Device] = weakref.WeakSet()
        self.default: Device | None = None
        self.shared: dict[int, Device] = {}  # by index, those that `device=` has named
        self.used_vulkan = False
        self.forked = False
        self.exiting_thread: int | None = None

    def disown(self) -> None:
        """In a forked child the driver's threads are gone, so even freeing a handle may hang."""
        self.lock = threading.RLock()
        self.forked = self.used_vulkan
        if self.forked:
            _skip_inherited_exit_handlers()
        for device in self.devices:
            device.disown(_FORKED)

    def shut_down(self) -> None:
        """Drivers crash if they are unloaded with work running."""
        if self.used_vulkan and not self.forked:
            with self.lock:
                self.exiting_thread = threading.get_ident()
                devices = list(self.devices)
            for device in devices:
                device.close()

    def end_thread_if_exiting(self) -> None:
        """A daemon thread that finds its device closed at exit ends quietly, and opens no other."""
        if self.exiting_thread not in (None, threading.get_ident()):
            raise SystemExit


this_process = _Process()
atexit.register(this_process.shut_down)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=this_process.disown)


def list_capabilities() -> list[Capabilities]:
    """Those of each device, by index, with no device opened. Raises `NoDeviceError` if there is none."""
    if this_process.forked:
        raise UnsupportedError(_FORKED)
    with this_process.lock:
        this_process.used_vulkan = True
        from vkattn.runtime.vulkan.physical import physical_devices  # this import loads the Vulkan loader

        return [physical.capabilities for physical in physical_devices()]


def default_device() -> Device:
    """The device that calls use when none is given. One that was closed or lost is replaced."""
    device = this_process.default
    if device is None or not device.is_usable:
        with this_process.lock:
            device = this_process.default
            if device is None or not device.is_usable:
                device = this_process.default = shared_device(_default_index())
    return device


def shared_device(index: int) -> Device:
    """The one `Device` of that index which all calls that name it use. One that was closed or lost is replaced."""
    from vkattn.runtime.device import Device  # which imports this module

    with this_process.lock:
        device = this_process.shared.get(index)
        if device is None or not device.is_usable:
            device = this_process.shared[index] = Device(index)
    return device


def _default_index() -> int:
    return selection.choose(list_capabilities(), os.environ.get("VKATTN_DEVICE"))
