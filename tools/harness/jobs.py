"""Runs checks side by side, and counts their results."""

import os
import subprocess
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from tools.harness.shell import ROOT, say

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# The caller's choice of device or driver must not leak into a configuration.
_OWN_PREFIXES = ("VKATTN_", "VK_", "LP_", "PYTHONPATH")
_FAILURE_LINES = 200


@dataclass(frozen=True)
class Job:
    name: str
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    is_pytest: bool = False


@dataclass(frozen=True)
class Outcome:
    name: str
    counts: Counter[str]  # passed, failed and skipped
    note: str

    def __str__(self) -> str:
        verdict = "FAILED" if self.counts["failed"] else "ok" if self.counts["passed"] else "SKIPPED"
        return f"{self.name:<12} {verdict:<8} {self.note}"


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[kind]} {kind}" for kind in ("passed", "failed", "skipped"))


def inherited_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_OWN_PREFIXES)}


def run_all(jobs: Sequence[Job], logs: Path) -> list[Outcome]:
    logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(CORES) as pool:
        return list(pool.map(lambda job: _run(job, logs), jobs))


def _run(job: Job, logs: Path) -> Outcome:
    log, report = logs / f"{job.name}.log", logs / f"{job.name}.xml"
    report.unlink(missing_ok=True)
    command = [*job.command, *([f"--junitxml={report}"] if job.is_pytest else [])]
    variables = {**inherited_variables(), "PYTHONPATH": str(ROOT), **job.variables}
    start = time.monotonic()
    with log.open("w") as out:
        status = subprocess.call(command, cwd=ROOT, env=variables, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
    counts = _test_counts(report) if job.is_pytest else Counter(passed=int(status == 0))
    if status and not counts["failed"]:  # a crash, a failed check, or no test at all
        counts["failed"] = 1
    note = f"{time.monotonic() - start:.0f} s" + (f"; {tally(counts)}" if job.is_pytest else "")
    outcome = Outcome(job.name, counts, note + (f"; exit status {status}, see {log}" if status else ""))
    shown = log.read_text(errors="replace").splitlines()[-_FAILURE_LINES:] if status else []
    say("\n".join([*shown, str(outcome)]))
    return outcome


def _test_counts(report: Path) -> Counter[str]:
    def verdict(case: ElementTree.Element) -> str:
        tags = {child.tag for child in case}
        return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"

    return Counter(map(verdict, ElementTree.parse(report).iter("testcase")) if report.is_file() else ())
