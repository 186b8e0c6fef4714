"""What the host knows of the last `extend`: how many tokens it made room for, and which layers still lack them."""

import weakref
from dataclasses import dataclass, field, replace

from vkattn.runtime.graph import Graph


@dataclass
class Step:
    tokens: int | None = None  # None if there was no `extend`, or, in a capture, if it is outside the graph
    unwritten: frozenset[int] = frozenset()
    has_reference: bool = False  # every item had enough tokens before it to fix a quantized cache's reference key
    written: set[int] = field(default_factory=set)

    def lacks(self, layer: int) -> bool:
        return layer in self.unwritten and layer not in self.written


class Steps:
    """A capture runs nothing, so it has steps of its own. Each replay then leaves the cache at the last of them."""

    def __init__(self) -> None:
        self.in_use = False  # a cache that only appends pays for none of this
        self._run = Step()
        self._captured: weakref.WeakKeyDictionary[Graph, tuple[int, Step]] = weakref.WeakKeyDictionary()

    def current(self, graph: Graph | None) -> Step:
        if graph is None:
            return self._run
        included, step = self._captured.get(graph, (None, None))
        if step is None or included != graph.graphs_included:  # what another graph does is not known here
            step = Step()
            self.begin(graph, step)
        return step

    def begin(self, graph: Graph | None, step: Step) -> None:
        self.in_use = True
        if graph is None:
            self._run = step
        else:
            self._captured[graph] = graph.graphs_included, step
            graph.before_replay(lambda: self._follow_replay(step))

    def end(self) -> None:
        """The lengths have changed in another way, so the slots of the last `extend` are gone."""
        if self._run.tokens is not None:
            self._run = Step()

    def _follow_replay(self, step: Step) -> None:
        if step.tokens is None:
            self._run.written |= step.written
        else:
            self._run = replace(step, written=step.written.copy())
