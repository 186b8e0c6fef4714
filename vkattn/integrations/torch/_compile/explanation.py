"""What `explain` reports, and the notes that a call takes for it."""

from __future__ import annotations

import contextlib
import contextvars
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from vkattn.integrations.torch._compile.nodes import VIEWS, is_constant, spec
from vkattn.integrations.torch._compile.placement import UNUSED_BY_HOST, on_device
from vkattn.integrations.torch._compile.turn import CapturedTurn, Turn

_OUTSIDE = "it is outside the graphs, as at a graph break"


class CpuOperator(NamedTuple):
    name: str
    calls: int
    reason: str


class Transfer(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    nbytes: int


@dataclass
class Explanation:
    """Of one warm call. Print it."""

    graphs: int = 0  # that Dynamo made: more than one at graph breaks
    device_operators: int = 0
    cpu_operators: list[CpuOperator] = field(default_factory=list)  # views and arithmetic on sizes are left out
    uploads: list[Transfer] = field(default_factory=list)
    downloads: list[Transfer] = field(default_factory=list)
    waits: int = 0  # for the device

    def __str__(self) -> str:
        lines = [f"Graphs: {self.graphs}", f"Operators on the device: {self.device_operators}"]
        lines.append(f"Operators on the CPU: {sum(each.calls for each in self.cpu_operators)}")
        lines += [f"  {calls} × {name}: {reason}" for name, calls, reason in self.cpu_operators]
        for title, transfers in (("Uploads", self.uploads), ("Downloads", self.downloads)):
            lines.append(f"{title} per call: {len(transfers)}, of {sum(each.nbytes for each in transfers):,} bytes")
            lines += [f"  {count} × {each.dtype} {list(each.shape)}" for each, count in Counter(transfers).items()]
        return "\n".join([*lines, f"Waits for the device per call: {self.waits}"])


class _Observer(TorchDispatchMode):
    """Notes what PyTorch runs between the graphs, which take their own notes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.found = Explanation()
        self.in_graph = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would run nothing compiled under it."""
        return True

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (self.in_graph or getattr(function, "is_view", False)):
            self.found.cpu_operators.append(CpuOperator(_name(function), 1, _OUTSIDE))
        return function(*args, **(kwargs or {}))


_observer: contextvars.ContextVar[_Observer | None] = contextvars.ContextVar("observer", default=None)


def explain_call(compiled: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Explanation:
    """Calls it twice, on copies of the tensors, and observes the second call."""
    cold, warm = (tree_map_only(torch.Tensor, torch.clone, (args, dict(kwargs))) for _ in range(2))
    compiled(*cold[0], **cold[1])
    token = _observer.set(observer := _Observer())
    try:
        with observer:
            compiled(*warm[0], **warm[1])
    finally:
        _observer.reset(token)
    counts = Counter((name, reason) for name, _, reason in observer.found.cpu_operators)
    observer.found.cpu_operators = [CpuOperator(name, n, reason) for (name, reason), n in counts.most_common()]
    return observer.found


@contextlib.contextmanager
def inside_graph() -> Iterator[None]:
    if observer := _observer.get():
        observer.in_graph = True
    yield
    if observer:
        observer.in_graph = False


def note_graph(graph: Graph, refusal: str | None = None) -> None:
    if (observer := _observer.get()) is not None:
        found = observer.found
        found.graphs += 1
        found.device_operators += sum(on_device(node) and node.target not in VIEWS for node in graph.nodes)
        for node in filter(_computes_on_host, graph.nodes):
            reason = refusal or node.meta.get("reason") or "the host needs its result"
            found.cpu_operators.append(CpuOperator(_name(node.target), 1, reason))


def note_turn(turn: Turn, captured: CapturedTurn, results: Sequence[Any]) -> None:
    if (observer := _observer.get()) is not None:
        found = observer.found
        found.uploads += [Transfer(each.tensor.shape, each.tensor.dtype.name, each.nbytes) for each in captured.uploads]
        for result in (result for result in results if result is not None):
            found.downloads.append(Transfer(tuple(result.shape), str(result.dtype).split(".")[1], result.nbytes))
        found.waits += bool(turn.downloads)


def _computes_on_host(node: Node) -> bool:
    is_view = node.target is operator.getitem or getattr(node.target, "is_view", False)
    if node.op != "call_function" or on_device(node) or is_view:
        return False
    return node.meta.get("turn") != UNUSED_BY_HOST and (bool(spec(node)) or not is_constant(node))


def _name(function: Any) -> str:
    return str(getattr(function, "overloadpacket", None) or function.__name__)
