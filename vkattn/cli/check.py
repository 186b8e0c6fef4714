"""`vkattn check`."""

from typing import Annotated

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Exit, Option

from vkattn.check import report
from vkattn.check.run import cases_for, run_cases
from vkattn.cli.device_options import Backend, Selector
from vkattn.runtime.device import Device


def check_kernels(
    only: Annotated[
        str | None, Option(help="Parts of kernels' names, with commas: attention, linear, cross...")
    ] = None,
    device: Selector = None,
    backend: Backend = None,
    as_json: Annotated[bool, Option("--json", help="Print every case, and the device's limits.")] = False,
) -> None:
    """Compare every kernel that a device supports with the float64 reference."""
    with Device(device, backend=backend) as opened:
        cases = cases_for(opened, [word.strip().lower() for word in only.split(",") if word.strip()] if only else ())
        console = Console(stderr=True)
        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
        outcomes, running = [], run_cases(opened, cases)
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task("", total=len(cases))
            for done, case in enumerate(cases):
                # Drawn first, so that a driver's crash leaves the case's name on the screen.
                progress.update(task, completed=done, description=f"{case.kernel}: {case.variant}", refresh=True)
                outcomes.append(next(running))
        running.close()
        print((report.as_json if as_json else report.as_markdown)(opened, outcomes))
    if not all(outcome.passed for outcome in outcomes):
        raise Exit(1)
