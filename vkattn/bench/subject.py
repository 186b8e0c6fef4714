"""What the benchmark asks of an implementation: vkattn, or a peer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from vkattn.bench.sizes import Sizes
from vkattn.bench.timing import Run
from vkattn.bench.work import Work


@dataclass(frozen=True)
class Trial:
    """One way to do a work, uploaded and compiled."""

    run: Run
    calls: float  # in one round of `run`
    error: Callable[[], float]  # of the result that `run` left
    way: str = ""
    peak_bytes: int | None = None
    once: bool = False  # only its first run counts


class Runner(Protocol):
    description: str  # version and device

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        """Each way that it has to do `work`. The fastest right one counts."""

    def release(self) -> None:
        """Free the device memory of all trials so far."""


@dataclass(frozen=True)
class Subject:
    name: str
    open: Callable[[], Runner]  # is pickled, and called in a process of its own
    environment: Mapping[str, str] = field(default_factory=dict)
    tolerance: float | None = None  # None holds it to vkattn's own
    processes: int = 1  # the most that prepare its works at once


def cold_caches(empty_folder: str) -> dict[str, str]:
    """The variables that give a process no pipeline cache, of vkattn's or of the driver's."""
    return {"VKATTN_CACHE_DIR": empty_folder, "__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
