"""Calls recorded once and replayed many times."""

from collections.abc import Callable, Iterable

from vkattn.errors import InvalidArgumentError
from vkattn.runtime.dispatcher import Buffer, BufferRange, Dispatch, Recording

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
    """What `with device.capture()` recorded. It keeps every tensor that it uses alive. Only `replay` is public."""

    def __init__(self, run: Callable[["Graph", Recording], None]) -> None:
        self._run = run
        self._dispatches: list[Dispatch] = []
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

    def before_replay(self, callback: Hook) -> None:
        """Call `callback`, under the device's lock, before each replay. It may raise to refuse the replay."""
        self._callbacks.append(callback)

    def after_failed_replay(self, callback: Hook) -> None:
        """Call `callback` when a replay is refused or interrupted, and so may or may not have run."""
        self._failure_callbacks.append(callback)

    def guard_results(self, check: Hook) -> None:
        """Call `check` after each read of what this graph writes, or of anything computed from that."""
        self._guards.append(check)

    def _extend(self, other: "Graph") -> None:
        self._dispatches += other._dispatches
        self._callbacks += other._callbacks
        self._failure_callbacks += other._failure_callbacks
        self._guards += other._guards

    def _finish(self, recording: Recording) -> None:
        for dispatch in self._dispatches:
            pass_guards_on(dispatch, self._guards)
        self._recording = recording

    def _abandon(self) -> None:
        self._dispatches, self._callbacks, self._failure_callbacks, self._guards = [], [], [], []
        self._refusal = "is incomplete, as its capture raised an error; capture it again"
