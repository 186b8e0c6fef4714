"""Saves dispatches among the nodes that run on the device."""

import math
from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from vkattn.integrations.torch._compile.nodes import (
    COPIES,
    RESHAPES,
    Spec,
    arguments,
    aten,
    insert,
    is_call,
    is_constant,
    is_pure,
    spec,
)
from vkattn.integrations.torch._compile.operators import convolve, project
from vkattn.integrations.torch._compile.placement import on_device

_MOST_JOINED_WEIGHTS = 1 << 27  # the host joins them, and holds that copy for a moment
_ACTIVATIONS = {
    (aten.gelu.default, "none"): "gelu",
    (aten.gelu.default, "tanh"): "gelu_tanh",
    (aten.silu.default, "none"): "silu",
    (aten.relu.default, "none"): "relu",
}


def fuse(graph: Graph) -> None:
    for step in (_skip_reshapes, _merge_equal_nodes, _join_projections, _add_activations, _add_residuals):
        step(graph)
        for node in reversed(graph.nodes):
            if not node.users and node.op == "call_function" and (on_device(node) or is_constant(node)):
                graph.erase_node(node)


def _is_reshape(node: Any) -> bool:
    return is_call(node, aten.reshape.default) and on_device(node)


def _skip_reshapes(graph: Graph) -> None:
    """Only the last of a run counts: one in between may need a copy. A product takes its input in any shape."""
    for node in filter(on_device, graph.nodes):
        is_idle = node.target is aten.expand.default and spec(node).shape == spec(node.args[0]).shape
        if is_idle or node.target in (*COPIES, *RESHAPES):
            node.target, node.args, node.kwargs = aten.reshape.default, node.args[:1], {}  # its `spec` has the shape
        if _is_reshape(node) or is_call(node, project):
            while _is_reshape(node.args[0]):
                node.update_arg(0, node.args[0].args[0])
        if _is_reshape(node) and spec(node).shape == spec(node.args[0]).shape:
            node.replace_all_uses_with(node.args[0], on_device)


def _merge_equal_nodes(graph: Graph) -> None:
    """As the mask that each layer makes anew. What the host gets stays apart, since it may write to one of them."""
    firsts: dict[Hashable, Node] = {}
    for node in graph.nodes:
        if on_device(node) or (node.op == "call_function" and is_constant(node) and is_pure(node)):
            given = map_arg((node.args, node.kwargs), id)
            first = firsts.setdefault((node.target, repr(given), spec(node) and spec(node)[:2]), node)
            if first is not node:
                node.replace_all_uses_with(first, lambda user: on_device(user) or _is_device_constant(user))


def _is_device_constant(node: Node) -> bool:
    return is_constant(node) and all(map(on_device, node.users))


def _on_device(before: Node, target: Any, args: Any, result: Spec, **kwargs: Any) -> Node:
    node = insert(before, target, args, result, **kwargs)
    node.meta.update(on_device=True, constant=False)
    return node


def _join_projections(graph: Graph) -> None:
    """Q, K and V, or gate and up, become one product, and each a slice of its result."""
    groups: dict[Hashable, list[list[Node]]] = {}
    for node in graph.nodes:
        if is_call(node, project) and all(isinstance(size, int) for size in _weight(node).shape):
            runs = groups.setdefault((node.args[0], spec(node).shape[:-1], _weight(node).shape[1]), [[]])
            if sum(math.prod(_weight(each).shape) for each in (*runs[-1], node)) > _MOST_JOINED_WEIGHTS:
                runs.append([])
            runs[-1].append(node)
    for run in (run for runs in groups.values() for run in runs if len(run) > 1):
        constants = {name: [node.kwargs[name][0] for node in run] for name in ("weights", "biases")}
        for constant in filter(None, (*constants["weights"], *constants["biases"])):
            _move_before(constant, run[0])
        result = Spec((*spec(run[0]).shape[:-1], sum(spec(node).shape[-1] for node in run)), spec(run[0]).dtype)
        joined, start = _on_device(run[0], project, run[0].args, result, **constants), 0
        for node in run:
            end = start + spec(node).shape[-1]
            node.replace_all_uses_with(_on_device(node, aten.slice.Tensor, (joined, -1, start, end), spec(node)))
            start = end


def _weight(node: Node) -> Any:
    return spec(node.kwargs["weights"][0])


def _move_before(constant: Node, user: Node) -> None:
    if constant > user:
        for each in constant.all_input_nodes:
            _move_before(each, user)
        user.prepend(constant)


def _sole_product(node: Any) -> Node | None:
    """The product or convolution that `node` is a reshape of, if nothing else uses it."""
    while _is_reshape(node) and len(node.users) == 1:
        node = node.args[0]
    return node if is_call(node, project, convolve) and len(node.users) == 1 else None


def _add_activations(graph: Graph) -> None:
    for node in filter(on_device, graph.nodes):
        name = _ACTIVATIONS.get((node.target, node.kwargs.get("approximate", "none")))
        if name and (product := _sole_product(node.args[0])) and "activation" not in product.kwargs:
            product.update_kwarg("activation", name)
            node.args[0].meta["spec"] = spec(node)
            node.replace_all_uses_with(node.args[0])


def _add_residuals(graph: Graph) -> None:
    for node in graph.nodes:
        if not (is_call(node, aten.add.Tensor) and on_device(node) and arguments(node)["alpha"] == 1):
            continue
        if node.args[0] is node.args[1] or any(
            not spec(each) or spec(each)[:2] != spec(node)[:2] for each in node.args
        ):
            continue
        for term, residual in (node.args, node.args[::-1]):
            if (product := _sole_product(term)) and product.target is project and len(product.args) == 1:
                fused = _on_device(node, project, (*product.args, residual), spec(node), **product.kwargs)
                node.replace_all_uses_with(fused)
                break
