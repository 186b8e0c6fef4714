"""The Makefile's targets."""

import argparse
import os
import shlex
import subprocess
import sys

if sys.version_info < (3, 10):  # noqa: UP036 (this runs on whatever Python the machine has)
    sys.exit("vkattn needs Python 3.10 or later; name one with `make PYTHON=python3.12`")

from tools.harness import environments, suite, vulkan_stack
from tools.harness.configurations import CONFIGURATIONS, Configuration
from tools.harness.demo import run_demo
from tools.harness.shell import ROOT, SetupError


def _configurations(text: str) -> list[Configuration]:
    names, known = text.replace(",", " ").split(), [each.name for each in CONFIGURATIONS]
    for name in names:
        if name not in known:
            raise argparse.ArgumentTypeError(f"there is no configuration {name}; choose from {', '.join(known)}")
    return [each for each in CONFIGURATIONS if each.name in (names or known)]


def _compile_shaders() -> bool:
    command = [environments.python_in(environments.for_demo()), "-m", "vkattn", "compile"]
    variables = {**os.environ, **vulkan_stack.prepended("PATH", vulkan_stack.compiler_dir())}
    return subprocess.call(list(map(str, command)), cwd=ROOT, env=variables) == 0


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make")
    parser.add_argument("target", choices=["demo", "test", "lint", "shaders"])
    parser.add_argument("--configs", "--lanes", type=_configurations, default=CONFIGURATIONS)
    parser.add_argument("--pytest", default="", help="more arguments for pytest")
    return parser.parse_args(words)


def main() -> bool:
    arguments = parse_arguments(sys.argv[1:])
    if arguments.target == "demo":
        return run_demo()
    if arguments.target == "shaders":
        return _compile_shaders()
    checks = suite.lint_jobs()
    if arguments.target == "lint":
        return suite.report(checks)
    tests, unready = suite.pytest_jobs(arguments.configs, shlex.split(arguments.pytest))
    return suite.report([*tests[:1], *checks, *tests[1:]], unready)


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except SetupError as error:
        sys.exit(f"error: {error}")
