"""Takes a graph from Dynamo, and has AOTAutograd turn it into ATen operators for inference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from vkattn.core.torch_calls import forward_only
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integrations.torch._compile.decompositions import decompositions
from vkattn.integrations.torch._compile.program import Program

_NAME = 'torch.compile(backend="vkattn")'
_DIFFERENTIATING = (torch._C._functorch._grad_increment_nesting, torch.autograd.grad)


def compile_graph(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    if unknown := set(options) - {"device"}:
        raise InvalidArgumentError(f'options has {min(unknown)!r}, but {_NAME} takes only "device"')

    if any(node.target in _DIFFERENTIATING for node in module.graph.nodes):  # with gradients off, it would give zeros
        return _refuse_gradients

    def compile_aten(graph: GraphModule, _: Sequence[Any]) -> Any:
        traced = torch._guards.TracingContext.get().fw_metadata
        weights = set(traced.static_input_indices) - set(traced.mutated_inp_runtime_indices)
        return make_boxed_func(Program(graph, sorted(weights), options.get("device")).run)

    # With gradients on, AOTAutograd would return every activation that a backward pass needs.
    switches = [node for node in module.graph.nodes if node.target is torch._C._set_grad_enabled]
    final_mode = switches[-1].args[0] if switches else None
    for node in switches:
        module.graph.erase_node(node)
    module.recompile()
    with torch.no_grad():
        compiled = aot_autograd(fw_compiler=compile_aten, decompositions=decompositions())(module, inputs)

    nodes = list(module.graph.nodes)
    trained_inputs = _requiring_grad([node for node in nodes if node.op == "placeholder"])
    trained_outputs = _requiring_grad(nodes[-1].args[0])
    may_train = torch.is_grad_enabled() or any(node.args[0] for node in switches)

    def run(*args: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:
            forward_only(_NAME, lambda: None, *args)  # which raises for a tangent, or it would be dropped
        trained = [args[index] for index in trained_inputs] if may_train else []
        versions = [(each, each._version) for each in trained if not each.is_inference()]
        with torch.no_grad():
            results = list(compiled(*args))
        if trained:
            written = [each for each, version in versions if each._version != version]
            marked = _without_backward((*(results[index] for index in trained_outputs), *written), trained)
            for index, result in zip(trained_outputs, marked, strict=False):
                results[index] = result
        if final_mode is not None:
            torch.set_grad_enabled(final_mode)
        return results

    return run


def _requiring_grad(nodes: Sequence[Any]) -> list[int]:
    examples = (getattr(node, "meta", {}).get("example_value") for node in nodes)
    return [index for index, example in enumerate(examples) if getattr(example, "requires_grad", False)]


def _without_backward(results: tuple[Any, ...], trained: Sequence[Any]) -> Any:
    """Each depends on all of `trained`: autograd skips a step that leads to none of the inputs asked for."""
    with torch.enable_grad():
        return forward_only(_NAME, lambda: results, *trained)


def _refuse_gradients(*_: Any) -> Any:
    """At the call, where Dynamo does not wrap the error."""
    raise UnsupportedError(
        f"{_NAME} has no backward pass: vkattn is for inference; compute gradients outside the compiled function, "
        "with PyTorch's own operations"
    )
