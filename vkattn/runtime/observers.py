"""What is shown a thread's dispatches, beside or in place of the back end."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from vkattn.runtime.dispatcher import Dispatch
from vkattn.runtime.graph import Graph
from vkattn.runtime.profile import Profile

T = TypeVar("T")
Listener = Callable[[Dispatch], None]


class Observers(threading.local):
    graph: Graph | None = None
    profiles: tuple[Profile, ...] = ()
    listener: Listener | None = None
    overheard_downloads: int = 0  # made inside `overhear`, but for the unobserved ones

    @contextmanager
    def replaced(self, graph: Graph | None, profiles: tuple[Profile, ...]) -> Iterator[None]:
        """Inside, there are only these, and no listener."""
        before = self.graph, self.profiles, self.listener
        try:
            self.graph, self.profiles, self.listener = graph, profiles, None
            yield
        finally:
            self.graph, self.profiles, self.listener = before

    def overhear(self, action: Callable[[], T], listener: Listener) -> T:
        """`action()`, with `listener` shown each of its dispatches, but for the unobserved ones."""
        outer = self.listener

        def both(dispatch: Dispatch) -> None:
            listener(dispatch)
            if outer is not None:
                outer(dispatch)

        try:
            self.listener = both
            return action()
        finally:
            self.listener = outer
