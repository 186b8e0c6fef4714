"""How `make test` judges its configurations, and the program that `make demo` runs."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tools.harness import jobs, shell, suite
from tools.harness.__main__ import parse_arguments
from tools.harness.configurations import CONFIGURATIONS, Configuration
from tools.harness.jobs import Job

pytestmark = pytest.mark.once


@pytest.fixture(autouse=True)
def scratch_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(shell, "CACHE", tmp_path / "cache")
    monkeypatch.setattr(suite, "ROOT", tmp_path)
    monkeypatch.setattr(jobs, "ROOT", tmp_path)
    monkeypatch.setattr("tools.harness.vulkan_stack.compiler_dir", Path)


def fail_to_set_up():
    raise shell.SetupError("no such driver here")


@pytest.mark.parametrize(("ci", "verdict"), [("", "SKIPPED"), ("true", "FAILED")])
def test_a_configuration_that_cannot_be_set_up_is_named(monkeypatch, capsys, ci, verdict):
    monkeypatch.setenv("CI", ci)
    assert suite.report(*suite.pytest_jobs([Configuration("exotic", fail_to_set_up)], [])) == (not ci)
    assert re.search(f"exotic +{verdict} +cannot be set up: no such driver here", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("tests", "last_line"),
    [
        ("def test_a(): pass\ndef test_b(): pytest.skip('no')", "1 passed, 0 failed, 1 skipped"),
        ("def test_a(): pass\ndef test_b(): assert 0", "1 passed, 1 failed, 0 skipped"),
        ("def test_a(): os._exit(9)", "0 passed, 1 failed, 0 skipped"),
        ("", "0 passed, 1 failed, 0 skipped"),
    ],
    ids=["passing", "failing", "crashing", "empty"],
)
def test_a_configurations_verdict(tmp_path, capsys, tests, last_line):
    (tmp_path / "test_toy.py").write_text("import os, pytest\n" + tests)
    job = Job("toy", [sys.executable, "-m", "pytest"], {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, is_pytest=True)
    assert suite.report([job]) == (" 0 failed" in last_line)
    assert capsys.readouterr().out.splitlines()[-1] == last_line


@pytest.mark.parametrize("variable", ["CONFIGS", "LANES"])
@pytest.mark.parametrize("names", [["current", "swiftshader"], []])
def test_make_takes_configurations_under_either_name(variable, names):
    command = ["make", "--dry-run", "test", f"{variable}={' '.join(names)}"]
    # An outer `make test` hands its own variables down through the environment.
    recipe = subprocess.check_output(command, cwd=shell.ROOT, env={"PATH": os.environ["PATH"]}, text=True)
    chosen = parse_arguments(shlex.split(recipe.partition("tools.harness")[2])).configs
    assert [each.name for each in chosen] == (names or [each.name for each in CONFIGURATIONS])


@pytest.mark.parametrize("flag", ["--configs", "--lanes"])
def test_the_harness_takes_configurations_under_either_flag(capsys, flag):
    assert [each.name for each in parse_arguments(["test", flag, "debian"]).configs] == ["debian"]
    with pytest.raises(SystemExit):
        parse_arguments(["test", flag, "exotic"])
    assert "there is no configuration exotic" in capsys.readouterr().err


def test_a_failed_check_fails_the_run_and_shows_its_output(capsys):
    assert not suite.report([Job("lint", [sys.executable, "-c", "exit('line too long')"])])
    assert "line too long" in capsys.readouterr().out


def test_set_up_is_repeated_only_after_a_failure_or_a_new_recipe(tmp_path):
    made = []
    with pytest.raises(shell.SetupError):
        shell.ensure(tmp_path / "tool", "1.0", "a tool", fail_to_set_up)
    for recipe in ("1.0", "1.0", "2.0"):
        shell.ensure(tmp_path / "tool", recipe, "a tool", lambda recipe=recipe: made.append(recipe))
    assert made == ["1.0", "2.0"]


def test_the_demo_prints_device_kernel_time_and_error(device, capsys):
    runpy.run_path(str(shell.ROOT / "examples" / "demo.py"))
    printed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert printed["device"] == device.name
    assert printed["kernel"].startswith(("coopmat", "portable"))
    assert float(printed["time"].split()[0]) > 0
    assert 0 < float(printed["error"].split()[0]) < 1e-3
