"""`vkattn bench`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from vkattn.bench import run, suite
from vkattn.bench.results import Results
from vkattn.bench.sizes import SIZES, Sizes, sizes_for
from vkattn.bench.subject import Subject
from vkattn.bench.tune import tune_works
from vkattn.cli.device_options import Selector
from vkattn.errors import InvalidArgumentError
from vkattn.runtime import selection
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.device import Device
from vkattn.runtime.process import list_capabilities

Only = Annotated[str | None, typer.Option(help=f"Groups of rows, with commas: {', '.join(suite.GROUPS)}.")]
Size = Annotated[str | None, typer.Option(help=f"{', '.join(SIZES)}. By default, what fits the device.")]
Out = Annotated[Path, typer.Option("--out", "-o", help="The folder for results.json, results.md and chart.png.")]
Models = Annotated[
    list[Path] | None, typer.Option("--model", exists=True, dir_okay=False, help="A GGUF file for the group `models`.")
]
Timeout = Annotated[float, typer.Option(min=1, help="Seconds after which one step of one timing is given up.")]


def run_benchmark(
    only: Only = None,
    device: Selector = None,
    size: Size = None,
    out: Out = Path("benchmark"),
    timeout: Timeout = 90,
    tune: Annotated[bool, typer.Option("--tune", help="Try other tiles, and remember the fastest right ones.")] = False,
    redraw: Annotated[Path | None, typer.Option(help="Make the tables and the chart of this results.json.")] = None,
    models: Models = None,
) -> None:
    """Time vkattn on a device, and check each result."""
    if redraw is not None:
        run.publish(Results.load(redraw), out, _console())
        return
    index, capabilities = find_device(device)
    if not tune:
        measure(index, capabilities, size, only, [], out, timeout, models or ())
        return
    sizes = _sizes(size, capabilities)
    works = [job.work for job in suite.jobs_of(_rows(sizes, only)) if job.subject == suite.VKATTN]
    with Device(index) as opened:
        tune_works(opened, works, sizes, _console().print)


def find_device(selector: str | None) -> tuple[int, Capabilities]:
    devices = list_capabilities()
    index = selection.choose(devices, os.environ.get("VKATTN_DEVICE") if selector is None else selector)
    return index, devices[index]


def split_names(names: str) -> list[str]:
    return [name.strip().lower() for name in names.split(",")]


def measure(
    index: int,
    capabilities: Capabilities,
    size: str | None,
    only: str | None,
    peers: Sequence[Subject],
    out: Path,
    timeout: float,
    models: Sequence[Path] = (),
) -> None:
    """Run the benchmark and write its files. Exits with 1 if vkattn got something wrong or broke down."""
    sizes, console = replace(_sizes(size, capabilities), models=tuple(map(str, models))), _console()
    results = run.run(index, sizes, _rows(sizes, only), peers, out, console, timeout)
    run.publish(results, out, console)
    ours = [each for each in results.measurements.values() if all(each.subject != peer.name for peer in peers)]
    if any(each.failure and not each.failure.startswith("UnsupportedError") for each in ours):
        raise typer.Exit(1)


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _sizes(name: str | None, capabilities: Capabilities) -> Sizes:
    if name is not None and name not in SIZES:
        raise InvalidArgumentError(f"--size is {name!r}; choose from {', '.join(SIZES)}")
    return sizes_for(capabilities) if name is None else SIZES[name]


def _rows(sizes: Sizes, only: str | None) -> dict[str, list[suite.Row]]:
    return suite.select_rows(sizes, suite.GROUPS if only is None else split_names(only))
