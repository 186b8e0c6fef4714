"""Decides which nodes run on the device, and numbers the turns that host and device take."""

from collections import Counter

import torch
from torch.fx import Graph, Node

from vkattn import Device
from vkattn.integrations.torch._compile.chains import is_elementwise
from vkattn.integrations.torch._compile.layers import row_numbers
from vkattn.integrations.torch._compile.nodes import (
    DTYPES,
    SLICES,
    VIEWS,
    arguments,
    aten,
    fits_device,
    has_effects,
    is_constant,
    reads_storage,
    source,
    spec,
)
from vkattn.integrations.torch._compile.operators import LAYERS, OPERATORS, REDUCTIONS, take
from vkattn.ops.linear.formats import MOST_DEPTH

UNUSED_BY_HOST = -1  # the turn of the constants that only the device needs. The host's are even, from 0
_BESIDE_HOST_WORK = "the host has its inputs, and needs its result"


def on_device(node: Node) -> bool:
    return bool(node.meta.get("on_device"))


def place(graph: Graph, device: Device) -> None:
    """Mark the nodes that run on the device. Each other that computes something gets its `reason`."""
    for node in graph.nodes:
        if node.op == "call_function" and not is_constant(node):
            node.meta["reason"] = _why_on_host(node, device)
            node.meta["on_device"] = node.meta["reason"] is None
    _spare_round_trips(graph)
    _keep_aliases(graph)


def _why_on_host(node: Node, device: Device) -> str | None:
    if node.target in LAYERS:
        return None
    if node.target is take:  # a few rows of the host's are less to upload than all
        return None if on_device(node.args[0]) or any(map(is_constant, node.args[:2])) else _BESIDE_HOST_WORK
    if node.target is row_numbers:
        return "it checks the indices of a look-up"
    tensors = [each for each in (node, *node.all_input_nodes) if spec(each) or not is_constant(each)]
    for each in tensors:
        value = each.meta.get("val")
        if spec(each) and spec(each).dtype not in DTYPES:
            name = str(spec(each).dtype).removeprefix("torch.")
            return f"it works on {name}" + ", which may not fit int32" * (name == "int64")
        if not fits_device(each) and not isinstance(value, tuple | list):
            return "it works on a number, an empty tensor, or one whose shape depends on data or that is not on the CPU"
    if node.target in (aten.mm.default, aten.addmm.default, aten.bmm.default):
        return "it is neither attention nor a plain product with a parameter or buffer"
    if not all(map(fits_device, tensors)) or not (node.target in OPERATORS or is_elementwise(node, device)):
        return "vkattn lacks it, or these arguments of it"
    if node.target in REDUCTIONS and any(isinstance(n, int) and n > MOST_DEPTH for n in spec(node.args[0]).shape):
        return "its axis is too long"
    if node.target in REDUCTIONS and (spec(node).dtype == torch.bool) != (spec(node.args[0]).dtype == torch.bool):
        return "it mixes floats and bools"
    if node.target is aten.any.dims and arguments(node)["dim"] == []:  # for a sum, that means all axes
        return "it reduces no axis"
    if node.target in SLICES and not on_device(source(node, VIEWS)):
        return _BESIDE_HOST_WORK
    return None


def _spare_round_trips(graph: Graph) -> None:
    """Light work on the host's values stays there if the host needs the result, or if it leads to no layer."""
    light: set[Node] = set()
    for node in filter(on_device, graph.nodes):
        if node.target not in LAYERS and all(each in light or not on_device(each) for each in node.all_input_nodes):
            light.add(node)
    has_layers = any(node.target in LAYERS for node in graph.nodes)
    for node in reversed(graph.nodes):
        if node in light:
            host_needs_it = any(not on_device(user) and user.op != "output" for user in node.users)
            if host_needs_it or (has_layers and not any(map(on_device, node.users))):
                node.meta.update(on_device=False, reason=_BESIDE_HOST_WORK)


def _keep_aliases(graph: Graph) -> None:
    """The host takes its own views of a tensor that it has, or gets more than once: they must share their memory."""
    views = {node for node in graph.nodes if on_device(node) and node.target in VIEWS}

    def path(node: Node) -> list[Node]:
        links = [node]
        while links[-1] in views:
            links.append(links[-1].args[0])
        return links[::-1]

    paths = [path(node) for node in graph.nodes if on_device(node) and not all(map(on_device, node.users))]
    exits = Counter(links[0] for links in paths)
    needs_strides = reads_storage(graph)
    copies: dict[Node, Node] = {}
    for base, *links in paths:
        expands = any(link.target is aten.expand.default for link in links)
        if not links or (on_device(base) and exits[base] == 1 and not expands and not needs_strides):
            continue
        for link in links:
            if link not in copies:
                with graph.inserting_after(link):
                    copies[link] = graph.node_copy(link, lambda each: copies.get(each, each))
                copies[link].meta.update(on_device=False, reason=_BESIDE_HOST_WORK)
        links[-1].replace_all_uses_with(copies[links[-1]], lambda user: not on_device(user))


def number_turns(graph: Graph) -> dict[Node, int]:
    """Each node as early as its inputs allow, which makes them fewest. Random numbers are drawn in order."""
    turns: dict[Node, int] = {}
    last_impure = 0
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if not (on_device(node) and is_constant(each))]
        turn = max(map(turns.__getitem__, inputs), default=0)
        turn += turn % 2 != on_device(node)
        if not on_device(node) and has_effects(node):
            turn = last_impure = max(turn, last_impure)
        turns[node] = turn
    for node in reversed(graph.nodes):
        if is_constant(node) and all(on_device(user) or turns[user] == UNUSED_BY_HOST for user in node.users):
            turns[node] = UNUSED_BY_HOST
    return turns
