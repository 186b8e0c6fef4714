"""Compiles what "auto" would run on each GPU, prints the compiler's statistics, and fails where they miss a floor."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.harness import environments
from tools.harness.jobs import CORES, inherited_variables
from tools.harness.shell import ROOT, SetupError, say
from tools.vendors import floors, mesa
from tools.vendors.floors import Pipeline
from tools.vendors.gpus import GPUS
from tools.vendors.loops import matrix_loops

_PROFILES = ROOT / "tests" / "data" / "gpus"
_OUTPUT = ROOT / "build" / "vendors"
_PRINT_MACHINE_CODE = {"RADV_DEBUG": "cs,asm", "INTEL_DEBUG": "cs"}
_FIGURES = ("threads", "subgroup", "registers", "spills", "scratch", "shared", "waves", "instructions")


def _python_on(gpu: str, arguments: Sequence[str], listed: bool = False, **options: int) -> subprocess.CompletedProcess:
    """Run Python where `gpu` is the only device."""
    launcher, variables = mesa.launcher(mesa.unpacked(), GPUS[gpu].driver, GPUS[gpu].id)
    variables |= {"FAKE_GPU": gpu, "PYTHONPATH": str(ROOT), "VKATTN_PIPELINE_STATISTICS": "1", "OMP_NUM_THREADS": "1"}
    variables |= _PRINT_MACHINE_CODE if listed else {}
    command = [*launcher, str(environments.python_in(environments.for_demo())), *arguments]
    with tempfile.TemporaryDirectory() as cache:
        variables |= {"VKATTN_CACHE_DIR": cache}
        return subprocess.run(command, env=inherited_variables() | variables, text=True, **options)


def _compile(gpu: str, work: Sequence[str], *options: str) -> list[Pipeline]:
    arguments = ["-m", "tools.vendors.work", *work, *options]
    done = _python_on(gpu, arguments, "--listings" in options, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    if done.returncode:
        raise SetupError(f"compiling for {gpu} ended with status {done.returncode}\n{done.stderr}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def _table(pipelines: Sequence[Pipeline]) -> list[str]:
    rows = [("work", "shader", *_FIGURES, "seconds")]
    for each in pipelines:
        figures = ("-" if each[figure] is None else str(each[figure]) for figure in _FIGURES)
        rows.append((each["work"], each["shader"], *figures, f"{each['seconds']:.2f}"))
    return [f"  {row[0]:<13}{row[1]:<26}" + "".join(map(_cell, row[2:], rows[0][2:])) for row in rows]


def _cell(text: str, heading: str) -> str:
    return text.rjust(len(heading) + 2)


def _examine(gpu: str, work: Sequence[str], listings: bool) -> list[str]:
    """Print its figures, and give the floors that it misses."""
    folder = _OUTPUT / gpu
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    pipelines = _compile(gpu, work)
    (folder / "pipelines.json").write_text(json.dumps(pipelines, indent=1))
    lines = [f"{gpu}: {pipelines[0]['device']}", *_table(pipelines)]
    lines += [f"  compiling all but {' and '.join(floors.UNTIMED_WORK)} takes {floors.seconds(pipelines):.1f} s"]

    # Listings slow the compiler down, so they get a process of their own.
    counted = [floors.LOOP_WORK] if gpu in floors.MOST_PER_PRODUCT and floors.LOOP_WORK in work else []
    listed = _compile(gpu, work if listings else counted, "--listings", str(folder)) if listings or counted else []
    files = [Path(each["listing"]) for each in listed if each["work"] in counted]
    loops = [loop for file in files for loop in matrix_loops(file.read_text())]
    lines += [f"  a loop of {floors.LOOP_WORK} has {loop}" for loop in loops]
    say("\n".join(lines))

    missed = list(floors.misses(gpu, pipelines, min((loop.per_product for loop in loops), default=None)))
    missed += [f"{floors.LOOP_WORK} has no loop of matrix products"] if counted and not loops else []
    return [f"{gpu}: {miss}" for miss in missed]


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.replace(",", " ").split()
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"there is no {unknown[0]}; choose from {', '.join(known)}")
        return names or list(known)

    return parse


def main() -> bool:
    parser = argparse.ArgumentParser(prog="python -m tools.vendors", description=__doc__)
    parser.add_argument("--gpus", type=_names(GPUS), default="", help=", ".join(GPUS))
    parser.add_argument("--work", type=_names(floors.WORK), default="", help=", ".join(floors.WORK))
    parser.add_argument("--listings", action="store_true", help="keep AMD's and Intel's machine code in build/vendors/")
    parser.add_argument("--profiles", action="store_true", help="only rewrite the tests' profiles from the drivers")
    parser.add_argument("--python", nargs=argparse.REMAINDER, help="only run Python with these arguments on each GPU")
    arguments = parser.parse_args()
    if arguments.python:
        return not sum(abs(_python_on(gpu, arguments.python, arguments.listings).returncode) for gpu in arguments.gpus)
    if arguments.profiles:
        for gpu in arguments.gpus:
            _compile(gpu, [], "--profile", str(_PROFILES / f"{gpu}.json"))
        return True
    with ThreadPoolExecutor(CORES) as pool:
        missed = sum(pool.map(lambda gpu: _examine(gpu, arguments.work, arguments.listings), arguments.gpus), [])
    say("\n".join(["", *missed, f"{len(missed)} floors missed; all the figures are in {_OUTPUT}"]))
    return not missed


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except SetupError as error:
        sys.exit(f"error: {error}")
