"""Which device to open, and with which of its capabilities."""

import dataclasses
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vkattn.errors import ArgumentTypeError, InvalidArgumentError, NoDeviceError
from vkattn.runtime.capabilities import FEATURES, Capabilities, Limits

_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")


@dataclasses.dataclass(frozen=True)
class ListedDevice:
    """The base of `DeviceInfo`."""

    index: int


Selector = int | str | ListedDevice


def choose(devices: Sequence[Capabilities], selector: Selector | None) -> int:
    """The index that `selector` names. Among several matches, the fastest type wins."""
    if isinstance(selector, ListedDevice):
        selector = selector.index
    if isinstance(selector, bool) or not isinstance(selector, numbers.Integral | str | None):
        raise InvalidArgumentError(
            f"selector is {selector!r}; pass a device's index, a part of its name or its DeviceInfo"
        )
    wanted = "" if selector is None else str(selector).strip().lower()
    matches = [index for index in range(len(devices)) if str(index) == wanted]
    # A short number is an index, even where a name contains it; "4090" is a name.
    if not matches and not isinstance(selector, numbers.Integral) and not (wanted.isdigit() and len(wanted) < 3):
        matches = [index for index, device in enumerate(devices) if wanted in device.name.lower()]
    if not matches:
        listed = "; ".join(f"{index}: {device.name}" for index, device in enumerate(devices))
        raise NoDeviceError(f"no Vulkan device matches {selector!r}; choose one of {listed}")
    return min(matches, key=lambda index: _PREFERENCE.index(devices[index].type))


def restrict(capabilities: Capabilities, limits: Mapping[str, Any], without: Iterable[str]) -> Capabilities:
    """`capabilities` with `limits` lowered (never raised) and the features in `without` dropped."""
    try:
        dropped = {without} if isinstance(without, str) else set(map(str, without))
    except TypeError:
        raise ArgumentTypeError(f"without is {without!r}; pass the names of features") from None
    try:
        limits = dict(limits)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"limits is {limits!r}; pass a dict from the names of limits to numbers") from None
    if unknown := dropped - FEATURES:
        raise InvalidArgumentError(f"without names {min(unknown)!r}; the features are {', '.join(sorted(FEATURES))}")
    if dropped & {"fp16_storage", "fp16_arithmetic", "cooperative_matrix"}:
        dropped |= {"cooperative_matrix", "bf16_matrix"}
    shapes = tuple(
        shape
        for shape in capabilities.matrix_shapes
        if ("bf16_matrix" if shape.dtype == "bfloat16" else "cooperative_matrix") not in dropped
    )
    lowered = {name: _lower(capabilities.limits, name, value) for name, value in limits.items()}
    return dataclasses.replace(
        capabilities,
        features=capabilities.features - dropped,
        matrix_shapes=shapes,
        limits=dataclasses.replace(capabilities.limits, **lowered),
    )


def _lower(limits: Limits, name: str, value: Any) -> Any:
    names = [field.name for field in dataclasses.fields(limits)]
    if name not in names:
        raise InvalidArgumentError(f"limits names {name!r}; the limits are {', '.join(names)}")
    present = getattr(limits, name)
    if isinstance(present, tuple):
        values = value if isinstance(value, tuple | list) and len(value) == 3 else (value,) * 3
        return tuple(min(have, _positive(name, want)) for have, want in zip(present, values, strict=True))
    if name == "buffer_alignment":  # the one limit that is stricter when larger
        return max(present, _positive(name, value))
    return min(present, _positive(name, value))


def _positive(name: str, value: Any) -> int:
    if not isinstance(value, int | float | numbers.Integral) or not 1 <= float(value) < float("inf"):
        raise InvalidArgumentError(f"limits[{name!r}] is {value!r}; pass a positive integer")
    return int(value)
