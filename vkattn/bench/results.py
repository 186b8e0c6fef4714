"""The record of a run. It is all that the tables and the chart are made from."""

from __future__ import annotations

import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vkattn.bench.suite import Metric
from vkattn.bench.work import Unit
from vkattn.errors import InvalidArgumentError

_PER_SECOND = {"TFLOP/s": 1e12, "GB/s": 1e9, "tokens/s": 1.0}


@dataclass
class Measurement:
    subject: str
    work: str
    amount: int  # of one call: operations, bytes or tokens, by the unit
    unit: Unit | None
    samples: list[float] = field(default_factory=list)  # seconds per call
    way: str = ""
    error: float | None = None  # relative L2, against float64
    peak_bytes: int | None = None
    failure: str | None = "not run"  # None once it is timed and found right

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def rate(self) -> float | None:
        return None if self.unit is None else self.amount / self.seconds / _PER_SECOND[self.unit]


class Outcome(NamedTuple):
    value: float | None  # None if a side is missing or wrong
    sides: list[tuple[Measurement, Measurement | None]]  # per pair: ours, and the fastest right one against it


@dataclass
class Comparison:
    """A row of the suite, naming its measurements by their keys."""

    group: str
    title: str
    pairs: list[list[str]]  # each is ours, and then those against it
    metric: Metric
    floor: float | None
    goal: float | None

    @property
    def lower_is_better(self) -> bool:
        return self.metric not in ("speed", "rate")

    def verdict(self, value: float | None) -> str:
        if value is None:
            return "no result"

        def meets(target: float) -> bool:
            return value <= target if self.lower_is_better else value >= target

        if self.floor is not None and not meets(self.floor):
            return "MISSES FLOOR"
        if self.goal is not None and meets(self.goal):
            return "meets goal"
        return "meets floor" if self.floor is not None else "" if self.goal is None else "misses goal"


@dataclass
class Results:
    device: str
    driver: str
    sizes: str
    date: str
    subjects: dict[str, str]  # each one's version and device, or why it is absent
    measurements: dict[str, Measurement]
    comparisons: list[Comparison]
    labels: dict[str, dict[str, str]]  # by group and work, a short name for each work that peers also do
    seconds: float = 0.0  # that the run took

    def outcome(self, comparison: Comparison) -> Outcome:
        sides = []
        for ours, *against in comparison.pairs:
            theirs = [self.measurements[key] for key in against]
            right = [each for each in theirs if each.failure is None]
            best = min(right, key=lambda each: each.seconds) if right else next(iter(theirs), None)
            sides.append((self.measurements[ours], best))
        if any(side is not None and side.failure is not None for pair in sides for side in pair):
            return Outcome(None, sides)
        return Outcome(statistics.geometric_mean(_value(comparison.metric, *pair) for pair in sides), sides)

    def save(self, path: Path) -> None:
        """Replaces the file in one step, so that a run that is killed leaves a whole one."""
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(self, default=vars), "utf-8")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> Results:
        try:
            stored = json.loads(path.read_text("utf-8"))
            stored["measurements"] = {key: Measurement(**value) for key, value in stored["measurements"].items()}
            stored["comparisons"] = [Comparison(**value) for value in stored["comparisons"]]
            return Results(**stored)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidArgumentError(f"{path} is not a results.json of the benchmark: {error}") from None


def _value(metric: Metric, ours: Measurement, theirs: Measurement | None) -> float:
    if theirs is None:
        return ours.seconds
    if metric == "memory":
        return (ours.peak_bytes or 1) / (theirs.peak_bytes or 1)
    speed = theirs.seconds / ours.seconds
    return {"speed": speed, "cost": 1 / speed, "rate": speed * ours.amount / theirs.amount}[metric]
