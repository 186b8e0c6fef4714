"""Calls recorded once and replayed many times."""

from collections.abc import Callable, Iterable

from vkattn.errors import InvalidArgumentError
from vkattn.runtime.dispatcher import Buffer, BufferRange, Dispatch, Dispatcher, Recording
from vkattn.runtime.schedule import assign_stages
from vkattn.runtime.temporaries import Temporaries, pack, with_memory

Hook = Callable[[], None]


def pass_guards_on(dispatch: Dispatch, added: Iterable[Hook] = ()) -> None:
    """Give the buffers that `dispatch` writes the guards of all that it binds, and `added`."""
    guards = tuple(added)
    for resource in dispatch.resources:
        if type(resource) is BufferRange:
            guards += resource.buffer.guards
    if guards:
        for binding, resource in zip(dispatch.kernel.module.bindings, dispatch.resources, strict=True):
            if binding.written and type(resource) is BufferRange:
                _guard(resource.buffer, guards)


def _guard(buffer: Buffer, guards: tuple[Hook, ...]) -> None:
    for guard in guards:
        if guard not in buffer.guards:
            buffer.guards += (guard,)


class Graph:
    """What `with device.capture()` recorded. It keeps all the memory that it uses. Only `replay` is public."""

    def __init__(self, run: Callable[["Graph", Recording], None]) -> None:
        self._run = run
        self._dispatches: list[Dispatch] = []  # in the order of their capture
        self._barriers: set[int] = set()
        self._temporaries = Temporaries()
        self._callbacks: list[Hook] = []
        self._failure_callbacks: list[Hook] = []
        self._guards: list[Hook] = []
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

    def before_replay(self, callback: Hook) -> None:
        """Call `callback`, under the device's lock, before each replay. It may raise to refuse the replay."""
        self._callbacks.append(callback)

    def after_failed_replay(self, callback: Hook) -> None:
        """Call `callback` when a replay is refused or interrupted, and so may or may not have run."""
        self._failure_callbacks.append(callback)

    def guard_results(self, check: Hook) -> None:
        """Call `check` after each read of what this graph writes, or of anything computed from that."""
        self._guards.append(check)

    def _add(self, dispatch: Dispatch) -> None:
        self._dispatches.append(self._temporaries.stand_in(dispatch, len(self._dispatches)))

    def _extend(self, other: "Graph") -> None:
        self._barriers.update(len(self._dispatches) + index for index in other._barriers)
        for dispatch in other._dispatches:
            self._add(dispatch)
        self._callbacks += other._callbacks
        self._failure_callbacks += other._failure_callbacks
        self._guards += other._guards

    def _finish(self, dispatcher: Dispatcher) -> None:
        dead = self._temporaries.dead()
        numbers = assign_stages(self._dispatches, self._barriers, dead)
        pack(dead, dispatcher.allocate)
        self._dispatches, self._temporaries = list(map(with_memory, self._dispatches)), Temporaries()
        stages: list[list[Dispatch]] = [[] for _ in range(max(numbers, default=-1) + 1)]
        for number, dispatch in zip(numbers, self._dispatches, strict=True):
            stages[number].append(dispatch)
            pass_guards_on(dispatch, self._guards)
        self._recording = dispatcher.record(stages)

    def _abandon(self) -> None:
        self._dispatches, self._callbacks, self._failure_callbacks, self._guards = [], [], [], []
        self._temporaries, self._recording = Temporaries(), None
        self._refusal = "is incomplete, as its capture raised an error; capture it again"
