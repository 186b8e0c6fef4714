"""The Makefile's targets."""

import argparse
import os
import shlex
import subprocess
import sys

if sys.version_info < (3, 10):  # noqa: UP036 (this runs on whatever Python the machine has)
    sys.exit("vkattn needs Python 3.10 or later; name one with `make PYTHON=python3.12`")

from tools.harness import environments, suite, vulkan_stack
from tools.harness.demo import run_demo
from tools.harness.lanes import LANES, Lane
from tools.harness.shell import ROOT, SetupError


def _lanes(text: str) -> list[Lane]:
    names, known = text.replace(",", " ").split(), [lane.name for lane in LANES]
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"there is no lane {name}; choose from {', '.join(known)}")
    return [lane for lane in LANES if lane.name in (names or known)]


def _compile_shaders() -> bool:
    command = [environments.python_in(environments.for_demo()), "-m", "vkattn", "compile"]
    variables = {**os.environ, **vulkan_stack.prepended("PATH", vulkan_stack.compiler_dir())}
    return subprocess.call(list(map(str, command)), cwd=ROOT, env=variables) == 0


def main() -> bool:
    parser = argparse.ArgumentParser(prog="make")
    parser.add_argument("target", choices=["demo", "test", "lint", "shaders"])
    parser.add_argument("--lanes", type=_lanes, default=LANES)
    parser.add_argument("--pytest", default="", help="more arguments for pytest")
    arguments = parser.parse_args()
    if arguments.target == "demo":
        return run_demo()
    if arguments.target == "shaders":
        return _compile_shaders()
    checks = suite.lint_jobs()
    if arguments.target == "lint":
        return suite.report(checks)
    lanes, unready = suite.lane_jobs(arguments.lanes, shlex.split(arguments.pytest))
    return suite.report([*lanes[:1], *checks, *lanes[1:]], unready)


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except SetupError as error:
        sys.exit(f"error: {error}")
