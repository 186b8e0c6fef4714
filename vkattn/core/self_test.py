"""Tries each fast kernel family once on a driver before trusting it."""

import warnings
from collections.abc import Callable

from vkattn.runtime import disk_cache
from vkattn.runtime.device import Device

_FILE = "self_test.json"


def passes(device: Device, family: str, check: Callable[[], bool]) -> bool:
    """Whether `check` holds on this device. It runs once per driver version, and a failure warns once."""
    return device.memo(("self-test", family), lambda: _decide(device, family, check))


def _decide(device: Device, family: str, check: Callable[[], bool]) -> bool:
    capabilities = device.capabilities
    key = f"{family} on {device.backend}, subgroups of {capabilities.subgroup_size}"
    passed = disk_cache.read_json(capabilities, _FILE).get(key)
    if not isinstance(passed, bool):
        with device.unobserved():
            passed = bool(check())
        disk_cache.write_json(capabilities, _FILE, {**disk_cache.read_json(capabilities, _FILE), key: passed})
    if not passed:
        warnings.warn(
            f"vkattn's {family} kernels gave a wrong result on {device.name} ({capabilities.driver}) and are turned "
            f"off. Please report the output of `vkattn check`. "
            f"To try again, delete {disk_cache.path(capabilities, _FILE)}",
            RuntimeWarning,
            stacklevel=2,
        )
    return passed
