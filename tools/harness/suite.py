"""`make test` and `make lint`."""

import os
from collections import Counter
from collections.abc import Sequence

from tools.harness import environments, vulkan_stack
from tools.harness.configurations import Configuration
from tools.harness.jobs import CORES, Job, Outcome, run_all, tally
from tools.harness.shell import ROOT, SetupError, say

_SECONDS_PER_TEST = 600  # only to end a hang


def lint_jobs() -> list[Job]:
    python = environments.python_in(environments.for_tests())
    commands = {
        "ruff": ["ruff", "check", "."],
        "format": ["ruff", "format", "--check", "."],
        "spirv": ["vkattn", "compile", "--check"],
        "mypy": ["mypy"],
    }
    return [Job(name, [python, "-m", *command]) for name, command in commands.items()]


def pytest_jobs(
    configurations: Sequence[Configuration], pytest_arguments: Sequence[str]
) -> tuple[list[Job], list[Outcome]]:
    """The jobs of the configurations that can be set up, and what became of the rest."""
    jobs, unready = [], []
    # BLAS threads would only fight the drivers' for the cores.
    common = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    try:
        common |= vulkan_stack.prepended("PATH", vulkan_stack.compiler_dir())
    except SetupError as error:
        unready.append(_not_set_up("compiler", error))
    workers = min(CORES // len(configurations), 8)
    options = ["-q", "-ra", "--durations=10", f"--timeout={_SECONDS_PER_TEST}", "-p", "no:cacheprovider"]
    options += [f"--numprocesses={workers}"] if workers > 1 else []
    for configuration in configurations:
        try:
            python, variables = configuration.set_up()
        except SetupError as error:
            unready.append(_not_set_up(configuration.name, error))
        else:
            command = [str(python), "-m", "pytest", *options, *pytest_arguments]
            jobs.append(Job(configuration.name, command, common | variables, is_pytest=True))
    return jobs, unready


def report(jobs: Sequence[Job], unready: Sequence[Outcome] = ()) -> bool:
    """Run the jobs, and say whether all is well."""
    logs = ROOT / "build" / "logs"
    say(f"Running {', '.join(job.name for job in jobs)}; the logs are in {logs}")
    outcomes = [*run_all(jobs, logs), *unready]
    total = sum((outcome.counts for outcome in outcomes), Counter[str]())
    say("\n".join(["", *map(str, outcomes), tally(total)]))
    return not total["failed"]


def _not_set_up(name: str, error: SetupError) -> Outcome:
    verdict = "failed" if os.environ.get("CI", "").lower() in ("true", "1") else "skipped"
    return Outcome(name, Counter([verdict]), f"cannot be set up: {error}")
