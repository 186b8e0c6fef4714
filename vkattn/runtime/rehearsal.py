"""The capture behind `device.precompile()`, which keeps nothing but the kernels that its calls would run."""

from typing import Any

from vkattn.runtime.dispatcher import Dispatch, Dispatcher, Kernel
from vkattn.runtime.graph import Graph
from vkattn.runtime.taint import Taint, TaintTracker

_NEVER_COMPUTED = (
    "this data comes from a tensor that was made inside precompile(), where nothing runs; make it outside the block"
)


class Rehearsal(Graph):
    """It plans as if every self-test that has not run will pass, so its plans must serve no other call."""

    def __init__(self, taints: TaintTracker) -> None:
        super().__init__(lambda graph, recording: None)
        self._taints = taints
        self.plans: dict[Any, Any] = {}
        self.self_tests: set[str] = set()  # the families whose self-tests it has rehearsed
        self.kernels: dict[Kernel, None] = {}  # in the order of their first use

    def _take(self, dispatch: Dispatch, dispatcher: Dispatcher) -> None:
        self._add(dispatch)

    def _add(self, dispatch: Dispatch) -> None:
        self.kernels[dispatch.kernel] = None
        self._temporaries.stand_in(dispatch, 0)

    def _finish(self, dispatcher: Dispatcher) -> None:
        never_computed = Taint(self._taints, _NEVER_COMPUTED, lambda: None)
        for buffer in self._temporaries.living_results():
            buffer.taints += (never_computed,)
