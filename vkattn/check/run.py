"""Lists the cases for a device, and runs them."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from types import ModuleType

from vkattn.core.case import Case, Pairs
from vkattn.discovery import modules_named
from vkattn.errors import DeviceLostError, InvalidArgumentError, VkattnError
from vkattn.reference import relative_error
from vkattn.runtime.device import Device


@dataclass(frozen=True)
class Outcome:
    kernel: str
    variant: str
    passed: bool
    error: float | None  # None if there is no finite one
    limit: float
    failure: str | None
    seconds: float


def cases_for(device: Device, only: Sequence[str] = ()) -> list[Case]:
    """Grouped by kernel. `only` keeps those whose kernel's name contains one of its words."""
    found = [case for folder, module in modules_named("cases").items() for case in _cases_of(folder, module, device)]
    names = list(dict.fromkeys(case.kernel for case in found))
    for word in only:
        if not any(word in name.lower() for name in names):
            raise InvalidArgumentError(f"--only is {word!r}, but the kernels of {device.name} are: {', '.join(names)}")
    kept = (case for case in found if not only or any(word in case.kernel.lower() for word in only))
    return sorted(kept, key=lambda case: names.index(case.kernel))


def _cases_of(folder: str, module: ModuleType, device: Device) -> list[Case]:
    """Listing them may run a probe on the device. If that breaks, the report must still be made."""

    def fail_to_plan(device: Device) -> Pairs:
        list(module.cases(device))
        raise VkattnError("planning failed, though not on a second try")

    try:
        return list(module.cases(device))
    except VkattnError:
        return [Case(folder, "planning", 0, fail_to_plan)]


def run_cases(device: Device, cases: Sequence[Case]) -> Generator[Outcome, None, None]:
    """A case that raises has failed, and the others still run: on a new `Device`, if this one is lost."""
    current, lost = device, False
    try:
        for case in cases:
            start, error, failure = time.perf_counter(), math.inf, None
            try:
                if lost:
                    current.close()
                    current, lost = Device(device.index, backend=device.backend), False
                error = max(relative_error(got, want) for got, want in case.run(current))
            except Exception as raised:
                failure = " ".join(f"{type(raised).__name__}: {raised}".split())
                lost = lost or isinstance(raised, DeviceLostError)
            if failure is None and error > case.limit:
                failure = f"error {error:.1e}, limit {case.limit:.0e}" if error < math.inf else "NaN or infinity"
            finite, seconds = error if error < math.inf else None, round(time.perf_counter() - start, 3)
            yield Outcome(case.kernel, case.variant, failure is None, finite, case.limit, failure, seconds)
    finally:
        if current is not device:
            current.close()
