"""Python environments."""

import sys
from pathlib import Path

from tools.harness import debian
from tools.harness.shell import CACHE, ROOT, SetupError, ensure, fingerprint, run

REQUIREMENTS = ROOT / "tools" / "requirements"
# An environment belongs to the interpreter that made it.
THIS_PYTHON = fingerprint(sys.base_prefix + sys.version)


def python_in(folder: Path) -> Path:
    return folder / "bin" / "python"


def create(folder: Path, interpreter: str | Path = sys.executable) -> None:
    """A virtual environment with pip, even where Debian's python3-venv is missing."""
    if python_in(folder).exists() and (folder / "bin" / "pip").exists():
        return
    run(interpreter, "-m", "venv", "--without-pip", folder)
    try:
        run(python_in(folder), "-m", "ensurepip", "--default-pip")
    except SetupError:
        wheel = next(debian.unpack("python3-pip-whl", "pip-*.whl").glob("*.whl"))
        run(python_in(folder), wheel / "pip", "install", "--no-index", wheel)


def pip(folder: Path, *arguments: str | Path) -> None:
    run(python_in(folder), "-m", "pip", *arguments)


def for_demo() -> Path:
    """The checkout's own .venv, with vkattn installed in place."""
    folder = ROOT / ".venv"

    def make() -> None:
        create(folder)
        pip(folder, "install", "--editable", ROOT)

    return ensure(folder, f"{ROOT} {THIS_PYTHON} {_declared()}", "a Python environment", make)


def for_tests() -> Path:
    return shared(CACHE / f"test-{THIS_PYTHON}", "test.txt", sys.executable)


def shared(folder: Path, requirements: str, interpreter: str | Path) -> Path:
    """vkattn's dependencies and `requirements`, but not vkattn, so that any clone can use it."""

    def make() -> None:
        create(folder, interpreter)
        pip(folder, "install", ROOT, "--requirement", REQUIREMENTS / requirements)
        pip(folder, "uninstall", "--yes", "vkattn")

    listed = "".join((REQUIREMENTS / name).read_text() for name in ("base.txt", requirements))
    return ensure(folder, _declared() + listed, f"the packages of {requirements}", make)


def _declared() -> str:
    return (ROOT / "pyproject.toml").read_text().partition("\n[tool.")[0]
