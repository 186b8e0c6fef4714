"""Tries each fast kernel family once on a driver before trusting it."""

import warnings
from collections.abc import Callable

from vkattn.errors import PipelineError
from vkattn.runtime import disk_cache
from vkattn.runtime.device import Device

_FILE = "self_test.json"


def passes(device: Device, family: str, check: Callable[[], bool]) -> bool:
    """Whether `check` holds on this device. It runs once per driver version, and a failure warns once.

    Raises `PipelineError` if the driver refuses to compile it. That may be for lack of memory, so it is not stored.
    """
    verdict = device.memo(("self-test", family), lambda: _decide(device, family, check))
    if isinstance(verdict, str):
        raise PipelineError(verdict)
    return verdict


def warn_of_refusal(device: Device, refusal: PipelineError) -> None:
    """Once per device: a driver that refuses one kernel tends to refuse its siblings."""
    message = (
        f"vkattn takes another kernel, which may be slower, wherever {device.name} ({device.capabilities.driver}) "
        f"refuses one. Please report the output of `vkattn check`. The first refusal: {refusal}"
    )
    if device.memo("first refusal", lambda: message) is message:
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _decide(device: Device, family: str, check: Callable[[], bool]) -> bool | str:
    """The verdict, or the driver's refusal."""
    capabilities = device.capabilities
    key = f"{family} on {device.backend}, subgroups of {capabilities.subgroup_size}"
    passed = disk_cache.read_json(capabilities, _FILE).get(key)
    if not isinstance(passed, bool):
        try:
            with device.unobserved():
                passed = bool(check())
        except PipelineError as refusal:
            return str(refusal)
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
