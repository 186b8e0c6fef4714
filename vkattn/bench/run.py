"""A whole run: from a choice of rows and subjects to the files."""

import datetime
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from vkattn.bench import chart, report
from vkattn.bench.ours import our_subjects
from vkattn.bench.results import Comparison, Measurement, Results
from vkattn.bench.session import Session
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Subject
from vkattn.bench.suite import Job, Row, jobs_of
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.runtime.process import list_capabilities


def run(
    index: int,
    sizes: Sizes,
    groups: dict[str, list[Row]],
    peers: Sequence[Subject],
    folder: Path,
    console: Console,
    timeout: float,
) -> Results:
    """Time `groups` on the device of this index, keeping `folder`/results.json current."""
    capabilities, start = list_capabilities()[index], time.monotonic()
    with tempfile.TemporaryDirectory() as cold_caches, Progress(console=console, transient=True) as progress:
        subjects = [*our_subjects(index, Path(cold_caches)), *peers]
        jobs = [job for job in jobs_of(groups) if any(job.subject == subject.name for subject in subjects)]
        results = blank_results(capabilities.name, capabilities.driver, sizes, groups, jobs)
        bars = {event: progress.add_task(event, total=len(jobs)) for event in ("prepared", "timed", "checked")}
        lock = threading.Lock()

        def listen(event: str, job: Job) -> None:
            with lock:
                results.seconds, results.subjects = time.monotonic() - start, session.descriptions()
                measurement = results.measurements[job.key]
                progress.advance(bars.get(event, bars["checked"]))
                if event == "timed":
                    figures = f"{report.duration(measurement.seconds):>9} {report.rate(measurement):>14}"
                    console.print(f"{results.seconds:4.0f} s {figures}  {job.key}")
                elif event == "failed" and not results.subjects.get(job.subject, "").startswith("absent"):
                    console.print(f"{results.seconds:4.0f} s {job.key}: {measurement.failure}")
                if event != "prepared":
                    results.save(folder / "results.json")

        try:
            folder.mkdir(parents=True, exist_ok=True)
            results.save(folder / "results.json")
        except OSError as error:
            raise InvalidArgumentError(f"cannot write to {folder}: {error.strerror}; choose another --out") from None
        console.print(f"{capabilities.name}, {sizes.name} sizes: preparing {len(jobs)} timings")
        session = Session(capabilities, sizes, subjects, results.measurements, listen, timeout)
        session.run(jobs)
    return results


def blank_results(device: str, driver: str, sizes: Sizes, groups: dict[str, list[Row]], jobs: Sequence[Job]) -> Results:
    """Rows against a peer that takes no part are left out; vkattn's side of them is still timed."""
    results = Results(device, driver, sizes.name, datetime.date.today().isoformat(), {}, {}, [], {})
    for job in jobs:
        flops, nbytes, unit = job.work.cost
        results.measurements[job.key] = Measurement(
            job.subject, job.work.name, nbytes if unit == "GB/s" else flops, unit
        )
    for group, rows in groups.items():
        for row in rows:
            ours, against = row.pairs[0]
            if len(row.pairs) == 1 and against and against[0].work == ours.work:
                results.labels.setdefault(group, {})[ours.work.name] = row.title
            pairs = [[job.key for job in (pair.ours, *pair.against) if job in jobs] for pair in row.pairs]
            if len(pairs[0]) > 1 or not against:
                results.comparisons.append(Comparison(group, row.title, pairs, row.metric, row.floor, row.goal))
    return results


def publish(results: Results, folder: Path, console: Console) -> None:
    """Write the tables and the chart to `folder`, and show the comparisons."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(report.markdown(results), "utf-8")
    console.print(report.comparison_tables(results))
    for name, description in results.subjects.items():
        if description.startswith("absent"):
            console.print(f"{name} is {description}")
    written = "results.md"
    try:
        written += " and chart.png" * chart.draw(results, folder / "chart.png")
    except UnsupportedError as error:
        console.print(str(error))
    console.print(f"Measured in {results.seconds:.0f} s. Wrote {written} to {folder}")
