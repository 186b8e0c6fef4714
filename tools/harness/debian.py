"""Packages of Debian or Ubuntu."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from tools.harness.shell import CACHE, SetupError, ensure, run, say


def install(*packages: str) -> None:
    """Install those that are missing on the system, as root or through sudo."""
    missing = [package for package in packages if not _is_installed(package)]
    if not missing:
        return
    apt = [*_as_root(missing), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get"]
    say(f"Installing {', '.join(missing)} with apt-get")
    _update(apt)
    run(*apt, "install", "--yes", "--no-install-recommends", *missing)


def unpack(package: str, *patterns: str) -> Path:
    """A folder with the package's files that match `patterns`. It needs no root, and installs nothing."""
    folder = CACHE / package

    def make() -> None:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            (scratch / "lists" / "partial").mkdir(parents=True)
            apt = ["apt-get", f"-oDir::State::Lists={scratch}/lists", f"-oDir::Cache={scratch}"]
            _update(apt)
            run(*apt, "download", package, cwd=scratch)
            run("dpkg-deb", "--extract", next(scratch.glob("*.deb")), scratch / "files")
            for pattern in patterns:
                found = next((scratch / "files").rglob(pattern), None)
                if found is None:
                    raise SetupError(f"this system's {package} has no {pattern}")
                shutil.copy(found, folder)

    return ensure(folder, " ".join(patterns), f"files from {package}", make)


def _update(apt: list[str]) -> None:
    # One broken third-party source fails the update. If it matters, the next step says so.
    with contextlib.suppress(SetupError):
        run(*apt, "update")


def _is_installed(package: str) -> bool:
    try:
        return "installed" in run("dpkg-query", "--show", "--showformat=${db:Status-Status} ", package).split()
    except SetupError:
        return False


def _as_root(packages: list[str]) -> list[str]:
    if not shutil.which("apt-get"):
        raise SetupError(f"it needs {', '.join(packages)}, and this system has no apt-get")
    if os.geteuid() == 0:
        return []
    if not shutil.which("sudo"):
        raise SetupError(f"there is no sudo; as root, run `apt-get install {' '.join(packages)}`")
    return ["sudo"] if sys.stdin.isatty() else ["sudo", "--non-interactive"]
