"""The results of a check, as Markdown and as JSON."""

import dataclasses
import itertools
import json
import math
import platform
from collections.abc import Sequence

import numpy as np

from vkattn import __version__
from vkattn.check.run import Outcome
from vkattn.runtime.device import Device


def as_json(device: Device, outcomes: Sequence[Outcome]) -> str:
    report = {
        "passed": all(outcome.passed for outcome in outcomes),
        "software": _software(),
        "device": {**dataclasses.asdict(device.capabilities), "backend": device.backend},
        "results": [dataclasses.asdict(outcome) for outcome in outcomes],
    }
    return json.dumps(report, indent=2, default=sorted)


def as_markdown(device: Device, outcomes: Sequence[Outcome]) -> str:
    """A row per kernel, with its case that came nearest to the limit. Each failure is then listed."""
    found = device.capabilities
    rows = [("Kernel", "Passed", "Worst case", "Error", "Limit", "Result")]
    for kernel, group in itertools.groupby(outcomes, key=lambda outcome: outcome.kernel):
        each = list(group)
        worst, passed = max(each, key=_share_of_limit), sum(outcome.passed for outcome in each)
        numbers = ("-" if worst.error is None else f"{worst.error:.1e}", f"{worst.limit:.0e}" if worst.limit else "0")
        rows.append((kernel, f"{passed}/{len(each)}", worst.variant, *numbers, "ok" if worst.passed else "FAILED"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = [" | ".join(map(str.ljust, row, widths)) for row in rows]
    table.insert(1, " | ".join("-" * width for width in widths))
    failures = [f"- FAILED {each.kernel} ({each.variant}): {each.failure}" for each in outcomes if not each.passed]
    heading = [
        f"- Device: {found.name} ({found.type}, {found.vendor_id:04x}:{found.device_id:04x})",
        f"- Driver: {found.driver}, Vulkan {found.api_version[0]}.{found.api_version[1]}; {device.backend} back end",
        f"- Subgroups of {found.subgroup_size}; features: {', '.join(sorted(found.features)) or 'none'}",
        f"- Software: {', '.join(f'{name} {version}' for name, version in _software().items())}",
    ]
    verdict = (
        f"{len(failures)} of {len(outcomes)} checks failed." if failures else f"All {len(outcomes)} checks passed."
    )
    return "\n\n".join(
        "\n".join(part) for part in (heading, [f"| {row} |" for row in table], failures, [verdict]) if part
    )


def _share_of_limit(outcome: Outcome) -> float:
    return math.inf if outcome.error is None else outcome.error / (outcome.limit or 1e-300)


def _software() -> dict[str, str]:
    return {
        "vkattn": __version__,
        "Python": platform.python_version(),
        "NumPy": np.__version__,
        "OS": platform.platform(),
    }
