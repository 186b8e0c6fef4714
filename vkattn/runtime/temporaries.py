"""The memory of the tensors that are made during a capture, and have died by its end.

Each gets a buffer like any other, but the graph records a stand-in for it. Nothing has run when such a tensor dies,
so its buffer is free at once. At the end, a stand-in whose buffer lives on is replaced by that buffer, which it shares
with nothing. The rest are packed into a few buffers of the graph's own.
"""

import bisect
import weakref
from collections.abc import Callable, Iterable

from vkattn.runtime.dispatcher import Buffer, BufferRange, Dispatch


class Temporary(Buffer):
    """Stands in for a buffer in the recorded dispatches, without keeping it alive."""

    def __init__(self, buffer: Buffer) -> None:
        self.nbytes = buffer.nbytes
        self.original = weakref.ref(buffer)
        self.memory: Buffer | None = None  # what replays will use
        self.first_use = self.last_use = -1  # indices of dispatches
        self.first_stage = self.last_stage = 0

    def ends_before(self, other: "Temporary") -> bool:
        """In both orders in which a graph runs: by stage, and as captured, which is how a profile runs it."""
        return self.last_use < other.first_use and self.last_stage < other.first_stage


class Temporaries:
    """Those of one capture."""

    def __init__(self) -> None:
        self._of: weakref.WeakKeyDictionary[Buffer, Temporary] = weakref.WeakKeyDictionary()
        self._used: list[Temporary] = []

    def adopt(self, buffer: Buffer) -> None:
        """`buffer` was allocated by the capturing thread, just now."""
        self._of[buffer] = Temporary(buffer)

    def keep(self, buffer: Buffer) -> None:
        """Something besides the graph uses `buffer`, such as an upload, so its contents must outlast its tensor."""
        temporary = self._of.get(buffer)
        if temporary is not None:
            if temporary.first_use < 0:
                del self._of[buffer]
            else:
                temporary.memory = buffer

    def stand_in(self, dispatch: Dispatch, index: int) -> Dispatch:
        """`dispatch`, which is number `index` of the graph, with a stand-in for each adopted buffer."""
        resources = list(dispatch.resources)
        for position, (binding, resource) in enumerate(zip(dispatch.kernel.module.bindings, resources, strict=True)):
            if isinstance(resource, BufferRange) and (temporary := self._of.get(resource.buffer)) is not None:
                if temporary.first_use < 0:
                    temporary.first_use = index
                    self._used.append(temporary)
                    if not binding.written:  # it reads what the replay before left there
                        temporary.memory = resource.buffer
                temporary.last_use = index
                resources[position] = resource._replace(buffer=temporary)
        return dispatch._replace(resources=tuple(resources))

    def living_results(self) -> list[Buffer]:
        """The buffers that still live, and hold nothing but what the dispatches are to write."""
        originals = (temporary.original() for temporary in self._used if temporary.memory is None)
        return [buffer for buffer in originals if buffer is not None]

    def dead(self) -> dict[Temporary, None]:
        """Give each stand-in its own buffer if that still lives, and return the others in order."""
        for temporary in self._used:
            temporary.memory = temporary.original()
        return dict.fromkeys(temporary for temporary in self._used if temporary.memory is None)


def pack(dead: Iterable[Temporary], allocate: Callable[[int], Buffer]) -> None:
    """Give each its memory. The largest go first, each into the first buffer that is free for all of its life."""
    shared: list[tuple[Buffer, list[Temporary]]] = []
    for temporary in sorted(dead, key=lambda temporary: -temporary.nbytes):
        for buffer, tenants in shared:
            place = bisect.bisect(tenants, temporary.first_use, key=lambda tenant: tenant.first_use)
            if (place == 0 or tenants[place - 1].ends_before(temporary)) and (
                place == len(tenants) or temporary.ends_before(tenants[place])
            ):
                tenants.insert(place, temporary)
                temporary.memory = buffer
                break
        else:
            temporary.memory = allocate(temporary.nbytes)
            shared.append((temporary.memory, [temporary]))


def with_memory(dispatch: Dispatch, index: int) -> Dispatch:
    """`dispatch`, which is number `index` of the graph, with each stand-in replaced by its memory."""
    resources, replaces = list(dispatch.resources), dispatch.replaces
    for position, resource in enumerate(resources):
        if isinstance(resource, BufferRange) and isinstance(temporary := resource.buffer, Temporary):
            assert temporary.memory is not None
            resources[position] = resource._replace(buffer=temporary.memory)
            if temporary.first_use == index and temporary.original() is None:  # what is there is another's
                replaces += (position,)
    return dispatch._replace(resources=tuple(resources), replaces=replaces)
