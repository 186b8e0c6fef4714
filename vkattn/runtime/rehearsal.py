"""The capture behind `device.precompile()`, which keeps nothing but the kernels that its calls would run."""

from typing import Any

from vkattn.runtime.dispatcher import Dispatch, Dispatcher, Kernel
from vkattn.runtime.graph import Graph


class Rehearsal(Graph):
    """It plans as if every self-test that has not run will pass, so its plans must serve no other call."""

    def __init__(self) -> None:
        super().__init__(lambda graph, recording: None)
        self.plans: dict[Any, Any] = {}
        self.self_tests: set[str] = set()  # the families whose self-tests it has rehearsed
        self._kernels: dict[Kernel, None] = {}  # in the order of their first use

    def _take(self, dispatch: Dispatch, dispatcher: Dispatcher) -> None:
        self._add(dispatch)

    def _add(self, dispatch: Dispatch) -> None:
        self._kernels[dispatch.kernel] = None

    def _finish(self, dispatcher: Dispatcher) -> None:
        dispatcher.precompile(list(self._kernels))
