"""Results that must not be read, because the work that made them went wrong where nothing could raise.

A taint follows the data, as work runs: what a dispatch writes takes the taints of all that it binds, and memory that is
wholly overwritten loses those that it had. While no taint exists, nothing is followed.
"""

import weakref
from collections.abc import Callable, Iterable

from vkattn.errors import InvalidArgumentError
from vkattn.runtime.dispatcher import Dispatch, Storage, storage_of


class Taint:
    """One thing that may have gone wrong. `confirm` finds out, waiting if it must, and calls `lift` if nothing did."""

    def __init__(self, tracker: "TaintTracker", message: str, confirm: Callable[[], None]) -> None:
        self.confirm = confirm
        self.stands = True
        self._message = message
        self._standing = tracker.standing
        self._standing.add(weakref.ref(self, self._standing.discard))

    def lift(self) -> None:
        """Everything that has this taint may be read again."""
        self.stands = False
        self._standing.discard(weakref.ref(self))

    def raise_if_it_stands(self) -> None:
        if self.stands:
            self.confirm()
        if self.stands:
            raise InvalidArgumentError(self._message)


class TaintTracker:
    """That of one device."""

    def __init__(self) -> None:
        self.standing: set[weakref.ref[Taint]] = set()
        self.discarded: list[Storage] = []  # what the current call is going to overwrite, and has not yet begun to

    def marked(self, dispatch: Dispatch) -> Dispatch:
        """`dispatch`, with `replaces` set where it is the first to write memory that was discarded."""
        bound = enumerate(zip(dispatch.kernel.module.bindings, dispatch.resources, strict=True))
        replaces = tuple(
            position
            for position, (binding, resource) in bound
            if binding.written and resource is not None and storage_of(resource) in self.discarded
        )
        return dispatch._replace(replaces=dispatch.replaces + replaces) if replaces else dispatch

    def begun(self, written: Iterable[Storage]) -> None:
        """These hold new data now, which a further dispatch may leave in place."""
        begun = set(written)
        self.discarded = [storage for storage in self.discarded if storage not in begun]


def spread(dispatch: Dispatch, added: Iterable[Taint] = ()) -> None:
    """Follow one run of `dispatch`. It may read any binding, and write only a part of one."""
    taints = set(added)
    for position, resource in enumerate(dispatch.resources):
        if resource is not None and position not in dispatch.replaces:
            taints.update(taint for taint in storage_of(resource).taints if taint.stands)
    for storage in dispatch.outputs():
        storage.taints = tuple(taints)
