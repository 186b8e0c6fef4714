"""Cuts a graph into turns with `torch.fx`'s partitioner, and hands those of the device to a function."""

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from vkattn.integrations.torch._compile.nodes import is_constant
from vkattn.integrations.torch._compile.placement import UNUSED_BY_HOST, on_device
from vkattn.integrations.torch._compile.turn import Turn


def partition(module: GraphModule, numbers: dict[Node, int]) -> tuple[Callable[..., Any], list[Turn]]:
    """The graph as a function, and the device's turns in order.

    The function takes a new first argument, which it calls with the index of such a turn and the tensors to upload.
    """
    by_name = {node.name: node for node in numbers}
    for node, number in numbers.items():
        node.meta.update(origin=node.name, turn=number)  # the partitioner's copies keep these
    split = split_module(module, module, numbers.__getitem__)
    with split.graph.inserting_before():
        run_turn = split.graph.placeholder("run_turn")
    calls = {int(node.target.rpartition("_")[2]): node for node in split.graph.nodes if node.op == "call_module"}
    constants = calls.pop(UNUSED_BY_HOST, None)

    turns: list[Turn] = []
    for number in sorted(number for number in calls if number % 2):
        call = calls[number]
        *inner, output = split.get_submodule(call.target).graph.nodes
        inputs = [by_name[node.meta["origin"]] for node in inner if node.op == "placeholder"]
        uploads = {
            node: given
            for node, given in zip(inputs, call.args, strict=True)
            if not (is_constant(node) or on_device(node) or any(node in turn.uploads for turn in turns))
        }
        returned = output.args[0] if isinstance(output.args[0], tuple | list) else output.args
        outputs = [by_name[node.meta["origin"]] for node in returned]
        downloads = [node for node in outputs if not all(map(on_device, node.users))]
        call.op, call.target = "call_method", "__call__"
        call.args = (run_turn, len(turns), *uploads.values())
        turns.append(Turn([node for node in numbers if numbers[node] == number], list(uploads), downloads, outputs))

    if constants is not None:
        for node in (*constants.users, constants):
            split.graph.erase_node(node)
    split.recompile()
    return split.forward, turns
