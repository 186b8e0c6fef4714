"""Installed copies work outside the checkout, with only their declared dependencies and no compiler of any kind."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from command_line import toolchain_or_skip
from packaging.requirements import Requirement

pytestmark = pytest.mark.once

ROOT = Path(__file__).resolve().parent.parent
PROGRAM = """
import sys, numpy as np, vkattn
assert vkattn.__file__.startswith(sys.prefix), vkattn.__file__
zeros, v = np.zeros((1, 1, 3, 8), np.float32), np.arange(3, dtype=np.float32).repeat(8).reshape(1, 1, 3, 8)
print(vkattn.attention(zeros, zeros, v, causal=True)[0, 0, :, 0].round(4).tolist())
"""


def run(*command, cwd, **variables):
    environment = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(folder):
    """The working tree as a repository of its own, so that uncommitted work is tested too."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "--message", "Copy"]):
        run(*git, *step, cwd=folder)
    return folder


def link_dependencies(distribution, site, seen):
    """Stands in for pip's downloads, with the copies in this environment."""
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.name not in seen and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            seen.add(requirement.name)
            dependency = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(dependency.locate_file(top))
            link_dependencies(dependency, site, seen)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """A new virtual environment with vkattn in it."""
    pytest.importorskip("hatchling")
    if not shutil.which("git") or not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    work = tmp_path_factory.mktemp(request.param)
    source, prefix = committed_copy(work / "source"), work / "environment"
    if request.param == "wheel":
        # Through the source distribution, as a release is built.
        run(sys.executable, "-m", "hatchling", "build", "--target", "sdist", "--directory", work, cwd=source)
        origin = next(work.glob("*.tar.gz"))
    else:
        origin = f"git+{source.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", "wheel", *offline, "--wheel-dir", work, origin, cwd=work)
    shutil.rmtree(source)
    venv.create(prefix, symlinks=True)
    [wheel], [site] = work.glob("vkattn-*-py3-none-any.whl"), prefix.glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", *offline, wheel, cwd=work)
    link_dependencies(importlib.metadata.Distribution.at(next(site.glob("vkattn-*.dist-info"))), site, set())
    return prefix


def test_it_runs_with_nothing_on_path(installed):
    assert json.loads(run(installed / "bin/python", "-c", PROGRAM, cwd=installed, PATH="")) == [0.0, 0.5, 1.0]
    assert json.loads(run(installed / "bin/vkattn", "devices", "--json", cwd=installed, PATH=""))[0]["name"]
    run(installed / "bin/vkattn", "compile", "--check", cwd=installed, PATH="")
    assert list(installed.glob("lib/*/site-packages/vkattn/py.typed"))


def test_it_compiles_with_its_own_sources_and_includes(installed):
    toolchain_or_skip()
    source = '#version 450\n#include "common.glsl"\nlayout(local_size_x = CEIL_DIV(7, 2)) in;\nvoid main() {}\n'
    (installed / "mine.comp").write_text(source)
    command = [installed / "bin/vkattn", "compile", "mine.comp", "qk_cross_pack1to4", "-o", "out", "--reflect"]
    assert [found["workgroup_size"] for found in json.loads(run(*command, cwd=installed))] == [[4, 1, 1], [8, 8, 1]]
    assert len(list(installed.glob("out/*.spv"))) == 2


def test_a_shader_finds_the_includes(installed):
    toolchain_or_skip()
    program = """
import numpy as np, vkattn
source = '#version 450\\n#include "access.glsl"\\nOUTPUT1(0, y); void main() { y[0] = 7; }'
y = vkattn.to_device(np.zeros(1, np.float32))
vkattn.Shader.from_glsl(source)(1, {"y": y})
print(y.numpy().item())
"""
    assert run(installed / "bin/python", "-c", program, cwd=installed) == "7.0\n"
