"""Calls recorded once and replayed many times."""

from collections import defaultdict
from collections.abc import Callable

from vkattn.errors import InvalidArgumentError
from vkattn.runtime.dispatcher import Dispatch, Dispatcher, Recording
from vkattn.runtime.schedule import assign_stages
from vkattn.runtime.taint import Taint, spread
from vkattn.runtime.temporaries import Temporaries, pack, with_memory

Hook = Callable[[], None]
Callback = Callable[[], Taint | None]


class Graph:
    """What `with device.capture()` recorded. It keeps all the memory that it uses. Only `replay` is public."""

    def __init__(self, run: Callable[["Graph", Recording], None]) -> None:
        self.graphs_included = 0  # by a replay inside this capture
        self._run = run
        self._dispatches: list[Dispatch] = []  # in the order of their capture
        self._barriers: set[int] = set()
        self._temporaries = Temporaries()
        self._callbacks: list[tuple[int, Callback]] = []  # each with the index of the dispatch before it
        self._failure_callbacks: list[Hook] = []
        self._recording: Recording | None = None
        self._refusal = "is still being captured; replay it after the with-block"

    def replay(self) -> None:
        """Run the recorded calls on what their tensors hold now, without waiting."""
        if self._recording is None:
            raise InvalidArgumentError(f"this graph {self._refusal}")
        self._run(self, self._recording)

    def barrier(self) -> None:
        """Make what is captured from now on wait for all before it, whether it depends on that or not."""
        self._barriers.add(len(self._dispatches))

    def before_replay(self, callback: Callback) -> None:
        """Call `callback`, under the device's lock, before each replay. It may raise to refuse the replay.

        If it returns a taint, then in that replay the dispatch that was captured last gives it to its outputs.
        """
        self._callbacks.append((len(self._dispatches) - 1, callback))

    def after_failed_replay(self, callback: Hook) -> None:
        """Call `callback` when a replay is refused or interrupted, and so may or may not have run."""
        self._failure_callbacks.append(callback)

    def _spread(self, added: list[tuple[int, Taint]]) -> None:
        """Follow the taints through one replay. `added` are those that its callbacks returned."""
        by_index = defaultdict(list)
        for index, taint in added:
            by_index[index].append(taint)
        for index, dispatch in enumerate(self._dispatches):
            spread(dispatch, by_index.get(index, ()))

    def _take(self, dispatch: Dispatch, dispatcher: Dispatcher) -> None:
        """It is compiled now, while the call that made it can still answer a refusal with another kernel."""
        dispatcher.compile(dispatch)
        self._add(dispatch)

    def _add(self, dispatch: Dispatch) -> None:
        self._dispatches.append(self._temporaries.stand_in(dispatch, len(self._dispatches)))

    def _extend(self, other: "Graph") -> None:
        start = len(self._dispatches)
        self.graphs_included += 1
        self._barriers.update(start + index for index in other._barriers)
        self._callbacks += [(start + index, callback) for index, callback in other._callbacks]
        self._failure_callbacks += other._failure_callbacks
        for dispatch in other._dispatches:
            self._add(dispatch)

    def _finish(self, dispatcher: Dispatcher) -> None:
        dead = self._temporaries.dead()
        numbers = assign_stages(self._dispatches, self._barriers, dead)
        pack(dead, dispatcher.allocate)
        self._dispatches = [with_memory(dispatch, index) for index, dispatch in enumerate(self._dispatches)]
        self._temporaries = Temporaries()
        stages: list[list[Dispatch]] = [[] for _ in range(max(numbers, default=-1) + 1)]
        for number, dispatch in zip(numbers, self._dispatches, strict=True):
            stages[number].append(dispatch)
        self._recording = dispatcher.record(stages)

    def _abandon(self) -> None:
        self._dispatches, self._callbacks, self._failure_callbacks = [], [], []
        self._temporaries, self._recording = Temporaries(), None
        self._refusal = "is incomplete, as its capture raised an error; capture it again"
