"""Sorts a graph's dispatches into stages. Those of a stage may run at once, and a barrier comes before each stage."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence

from vkattn.runtime.dispatcher import BufferRange, Dispatch, Image
from vkattn.runtime.temporaries import Temporary

# Work that runs at once cannot share memory. This bounds the dead temporaries that are kept apart for its sake.
_MOST_DEAD = 8
_MOST_DEAD_BYTES = 32 << 20


class _Hazards:
    """For each byte range of each buffer, and for each image, the last stages that read and wrote it."""

    def __init__(self) -> None:
        self._last: defaultdict[object, dict[tuple[int, int, bool], int]] = defaultdict(dict)

    def earliest(self, resource: BufferRange | Image, written: bool) -> int:
        """The first stage after every access that this one conflicts with."""
        memory, start, end = _extent(resource)
        conflicts = (
            stage
            for (other_start, other_end, other_written), stage in self._last[memory].items()
            if (written or other_written) and start < other_end and other_start < end
        )
        return max(conflicts, default=-1) + 1

    def add(self, resource: BufferRange | Image, written: bool, stage: int) -> None:
        memory, start, end = _extent(resource)
        last = self._last[memory]
        last[start, end, written] = max(stage, last.get((start, end, written), 0))


def _extent(resource: BufferRange | Image) -> tuple[object, int, int]:
    if isinstance(resource, Image):
        return resource, 0, 1
    return resource.buffer, resource.offset, resource.offset + resource.nbytes


class _Dead:
    """The temporaries whose last dispatch has been placed, and whose memory a new one may not be able to take."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, int]] = []  # last stage, bytes
        self._earliest = 0

    def add(self, temporary: Temporary) -> None:
        heapq.heappush(self._heap, (temporary.last_stage, temporary.nbytes))

    def earliest(self) -> int:
        """The first stage in which a new temporary may start."""
        heap = self._heap
        while len(heap) > _MOST_DEAD or sum(nbytes for _, nbytes in heap) > _MOST_DEAD_BYTES:
            self._earliest = max(self._earliest, heapq.heappop(heap)[0] + 1)
        return self._earliest


def assign_stages(dispatches: Sequence[Dispatch], barriers: Collection[int], dead: Collection[Temporary]) -> list[int]:
    """The stage of each dispatch: the first that follows all that it depends on. Fills in the stages of `dead`.

    So a dispatch may overtake earlier ones, and the steps of independent calls interleave. None crosses one of
    `barriers`, each of which is the index of the dispatch after it.
    """
    hazards, released = _Hazards(), _Dead()
    stages: list[int] = []
    floor = count = 0
    for index, dispatch in enumerate(dispatches):
        if index in barriers:
            floor = count
        accesses = list(dispatch.accesses())
        buffers = dict.fromkeys(resource.buffer for resource, _ in accesses if isinstance(resource, BufferRange))
        temporaries = [buffer for buffer in buffers if isinstance(buffer, Temporary) and buffer in dead]
        stage = max([floor, *(hazards.earliest(*access) for access in accesses)])
        if any(temporary.first_use == index for temporary in temporaries):
            stage = max(stage, released.earliest())
        for access in accesses:
            hazards.add(*access, stage)
        for temporary in temporaries:
            temporary.first_stage = stage if temporary.first_use == index else min(stage, temporary.first_stage)
            temporary.last_stage = max(stage, temporary.last_stage)
            if temporary.last_use == index:
                released.add(temporary)
        stages.append(stage)
        count = max(count, stage + 1)
    return stages
