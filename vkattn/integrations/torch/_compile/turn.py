"""One turn of the device: its nodes captured as a graph, and the transfers around it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.fx.node import map_arg

from vkattn import Device, Tensor
from vkattn.integrations.torch._compile.chains import Chain, function_of
from vkattn.integrations.torch._compile.constants import Constants
from vkattn.integrations.torch._compile.nodes import DTYPES, Sizes, aten, is_constant, spec
from vkattn.integrations.torch._compile.operators import LAYERS, OPERATORS, Result
from vkattn.integrations.torch._compile.transfers import Download, Upload, memory_order


class Turn(NamedTuple):
    nodes: list[Node]
    uploads: list[Node]
    downloads: list[Node]
    outputs: list[Node]  # the downloads, and what later turns on the device use


class Setting(NamedTuple):
    """What all the turns of a call are captured with."""

    device: Device
    sizes: Sizes
    full_precision: bool


class CapturedTurn:
    def __init__(
        self, turn: Turn, inputs: Sequence[Any], setting: Setting, constants: Constants, kept: dict[Node, Tensor]
    ) -> None:
        """`kept` has the `Tensor`s of earlier turns, and gets those of this one."""
        self._turn = turn
        self.uploads = [Upload(values, setting.device) for values in inputs]
        kept.update((node, upload.tensor) for node, upload in zip(turn.uploads, self.uploads, strict=True))
        with setting.device.capture() as self._graph:
            values = _lower(turn, setting, constants, kept)
            orders = [_order_on_host(node, setting.sizes) for node in turn.downloads]
            self._download = Download([values[node] for node in turn.downloads], orders)
            members = set(turn.nodes)
            for node in turn.outputs:
                if any(user.meta.get("on_device") and user not in members for user in node.users):
                    kept[node] = values[node]
            values.clear()  # what dies inside the capture shares its memory

    def start(self, inputs: Sequence[Any]) -> None:
        for upload, values in zip(self.uploads, inputs, strict=True):
            upload.write(values)
        self._graph.replay()

    def finish(self) -> list[Any]:
        """The turn's outputs, with None for those that stay on the device."""
        results = dict(zip(self._turn.downloads, self._download.read(), strict=True))
        return [results.get(node) for node in self._turn.outputs]


def _order_on_host(node: Node, sizes: Sizes) -> list[int]:
    shape, _, strides = spec(node)
    return list(range(len(shape))) if strides is None else memory_order(sizes.all(strides))


def _lower(turn: Turn, setting: Setting, constants: Constants, kept: dict[Node, Tensor]) -> dict[Node, Any]:
    """Call vkattn for each node, and return the `Tensor`s of the turn's outputs."""
    values: dict[Node, Any] = {}
    outputs = set(turn.outputs)
    last_users = {each: node for node in turn.nodes for each in node.all_input_nodes}

    def operand(node: Node) -> Any:
        if is_constant(node):
            return constants.tensor(node) if spec(node) else constants.value(node)
        return values[node] if node in values else kept[node]

    for node in turn.nodes:
        shape, dtype = setting.sizes.all(spec(node).shape), DTYPES[spec(node).dtype]
        if node.target in OPERATORS:
            result = Result(shape, dtype, setting.device, constants, setting.full_precision)
            named = node.kwargs if node.target in LAYERS else map_arg(node.kwargs, operand)
            values[node] = OPERATORS[node.target](result, *map_arg(node.args, operand), **named)
        else:
            values[node] = Chain(function_of(node), list(map(operand, node.all_input_nodes)), shape, dtype)
        if isinstance(values[node], Chain) and (node in outputs or not _may_wait(node)):
            values[node] = values[node].run()
        for each in node.all_input_nodes:
            if last_users[each] is node and each not in outputs:
                values.pop(each, None)
    return values


def _may_wait(node: Node) -> bool:
    """Whether its only user takes a `Chain`."""
    return len(node.users) == 1 and all(
        user.target not in OPERATORS or user.target is aten.cat.default for user in node.users
    )
