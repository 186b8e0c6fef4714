"""Device time, per dispatch."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

from vkattn.compiler.module import Scalar
from vkattn.runtime.dispatcher import Dispatch, Kernel


@dataclass(frozen=True)
class Record:
    kernel: str  # the name of the shader's variant
    seconds: float
    constants: Mapping[str, Scalar]  # the specialization constants that were set
    grid: tuple[int, int, int]  # workgroups


class Profile:
    """The dispatches that one thread ran inside `with device.profile()`."""

    def __init__(self, operation: Callable[[], AbstractContextManager[None]]) -> None:
        self._operation = operation
        self._records: list[Record] = []
        self._running: deque[tuple[Kernel, tuple[int, int, int], Callable[[], float]]] = deque()

    @property
    def records(self) -> list[Record]:
        """One per dispatch, in order."""
        self._resolve()
        return self._records

    @property
    def seconds(self) -> float:
        """The sum over the records."""
        return sum(record.seconds for record in self.records)

    def _add(self, dispatch: Dispatch, seconds: Callable[[], float]) -> None:
        self._running.append((dispatch.kernel, dispatch.groups, seconds))

    def _resolve(self) -> None:
        if not self._running:
            return
        with self._operation():
            while self._running:
                kernel, grid, seconds = self._running[0]
                self._records.append(Record(kernel.module.name, seconds(), dict(kernel.constants), grid))
                self._running.popleft()
