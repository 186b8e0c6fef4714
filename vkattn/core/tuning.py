"""The tiles that `vkattn bench --tune` found best, per device and driver. A planner ignores one it does not offer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vkattn.runtime import disk_cache
from vkattn.runtime.device import Device
from vkattn.runtime.rehearsal import Rehearsal

Choice = dict[str, int]
_FILE = "tuning.json"


def _choices(device: Device) -> dict[str, Any]:
    return device.memo("tuning", lambda: disk_cache.read_json(device.capabilities, _FILE))


def plans(device: Device) -> dict[Any, Any]:
    """A place to remember what was planned for this device. It is emptied whenever a choice changes."""
    if isinstance(graph := device.capturing, Rehearsal):
        return graph.plans
    return device.memo("plans", dict)


def lookup(device: Device, key: str) -> Choice | None:
    choice = _choices(device).get(key)
    return choice if isinstance(choice, dict) else None


def store(device: Device, key: str, choice: Choice) -> None:
    with device.operation():
        _choose(device, key, choice)
        stored = disk_cache.read_json(device.capabilities, _FILE)
        disk_cache.write_json(device.capabilities, _FILE, {**stored, key: choice})


@contextmanager
def trying(device: Device, key: str, choice: Choice) -> Iterator[None]:
    """Use `choice` inside the block, without storing it. If the driver refuses it, no other takes its place."""
    before = lookup(device, key)
    _choose(device, key, choice)
    _trials(device).append(key)
    try:
        yield
    finally:
        _trials(device).remove(key)
        _choose(device, key, before)


def is_on_trial(device: Device, key: str) -> bool:
    return key in _trials(device)


def _trials(device: Device) -> list[str]:
    return device.memo("tuning keys on trial", list)


def _choose(device: Device, key: str, choice: Choice | None) -> None:
    _choices(device)[key] = choice
    plans(device).clear()
