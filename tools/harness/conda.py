"""Packages of conda-forge, through py-rattler, so that neither conda nor root is needed."""

from pathlib import Path

from tools.harness import environments
from tools.harness.shell import CACHE, ensure, fingerprint, run

_RATTLER = "py-rattler==0.30.0"
_INSTALL = Path(__file__).with_name("conda_install.py")


def prefix(name: str, *specs: str) -> Path:
    """A folder with `specs` and their dependencies."""
    recipe = " ".join(specs)
    folder = CACHE / f"{name}-{fingerprint(recipe)}"
    return ensure(folder, recipe, ", ".join(specs), lambda: run(_installer(), "-I", _INSTALL, folder, *specs))


def _installer() -> Path:
    folder = CACHE / f"rattler-{environments.THIS_PYTHON}"

    def make() -> None:
        environments.create(folder)
        environments.pip(folder, "install", _RATTLER)

    return environments.python_in(ensure(folder, _RATTLER, "the conda-forge installer", make))
