"""Tries each kernel family once on a driver before trusting it."""

import contextlib
import warnings
from collections.abc import Callable

from vkattn.errors import InvalidArgumentError, PipelineError
from vkattn.runtime import disk_cache
from vkattn.runtime.device import Device
from vkattn.runtime.rehearsal import Rehearsal

_FILE = "self_test.json"
_REVISION = 2  # of the checks, so that a pass of weaker ones does not count


def passes(device: Device, family: str, check: Callable[[], bool]) -> bool:
    """Whether `check` holds on this device. It runs once per driver version, and a failure warns once.

    Raises `PipelineError` if the driver refuses to compile it. That may be for lack of memory, so it is not stored.
    In a rehearsal, a check that has never run only has its kernels compiled with the rest, and is taken to hold.
    """
    verdicts: dict[str, bool | str] = device.memo("self-tests", dict)
    with device.operation():
        if family not in verdicts:
            if _rehearsed(device, family, check):
                return True
            verdicts[family] = _decide(device, family, check)
    verdict = verdicts[family]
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


def _rehearsed(device: Device, family: str, check: Callable[[], bool]) -> bool:
    """Whether a rehearsal takes `check` on trust. It then has its kernels."""
    rehearsal = device.capturing
    if not isinstance(rehearsal, Rehearsal):
        return False
    if family not in rehearsal.self_tests and _stored(device, family) is None:
        rehearsal.self_tests.add(family)
        with contextlib.suppress(InvalidArgumentError):  # as it reads its result, which no capture allows
            check()
    return family in rehearsal.self_tests


def _key(device: Device, family: str) -> str:
    return f"{family} on {device.backend}, subgroups of {device.capabilities.subgroup_size}, revision {_REVISION}"


def _stored(device: Device, family: str) -> bool | None:
    passed = disk_cache.read_json(device.capabilities, _FILE).get(_key(device, family))
    return passed if isinstance(passed, bool) else None


def _decide(device: Device, family: str, check: Callable[[], bool]) -> bool | str:
    """The verdict, or the driver's refusal."""
    capabilities, key, passed = device.capabilities, _key(device, family), _stored(device, family)
    if passed is None:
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
