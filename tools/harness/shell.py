"""Commands, and the cache folder that every clone shares."""

import fcntl
import hashlib
import os
import shlex
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vkattn-dev"


class SetupError(Exception):
    """Something could not be installed. The message is the reason."""


def say(message: str) -> None:
    print(message, flush=True)


def run(*command: str | Path, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> str:
    """Run a set-up step quietly, and return what it printed."""
    words = list(map(str, command))
    environment = {**os.environ, "PYTHONPATH": "", **(env or {})}
    try:
        done = subprocess.run(words, env=environment, cwd=cwd, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise SetupError(f"cannot run {words[0]}: {error.strerror}") from error
    if done.returncode:
        last_lines = (done.stderr or done.stdout).strip().splitlines()[-25:]
        raise SetupError("\n    ".join([f"`{shlex.join(words)}` ended with status {done.returncode}", *last_lines]))
    return done.stdout


def ensure(folder: Path, recipe: str, what: str, make: Callable[[], object]) -> Path:
    """Have `make` fill `folder`, unless it has already finished doing so by this `recipe`."""
    stamp, digest = folder / ".recipe", fingerprint(recipe)
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{folder.name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another clone may be at it
        if not stamp.is_file() or stamp.read_text() != digest:
            say(f"Setting up {what} in {folder}")
            folder.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            make()
            stamp.write_text(digest)
    return folder


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
