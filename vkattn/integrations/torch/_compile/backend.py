"""Takes a graph from Dynamo, and has AOTAutograd turn it into ATen operators for inference."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from vkattn.core.torch_calls import forward_only
from vkattn.errors import InvalidArgumentError
from vkattn.integrations.torch._compile.decompositions import decompositions
from vkattn.integrations.torch._compile.program import Program

_NAME = 'torch.compile(backend="vkattn")'


def compile_graph(module: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any]:
    if unknown := set(options) - {"device"}:
        raise InvalidArgumentError(f'options has {min(unknown)!r}, but {_NAME} takes only "device"')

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
        trained = [args[index] for index in trained_inputs] if may_train else []
        versions = [(each, each._version) for each in trained if not each.is_inference()]
        with torch.no_grad():
            results = list(compiled(*args))
        if trained:
            for index in trained_outputs:
                results[index] = _without_backward(results[index], trained)
            for each, version in versions:
                if each._version != version:
                    _without_backward(each, trained)
        if final_mode is not None:
            torch.set_grad_enabled(final_mode)
        return results

    return run


def _requiring_grad(nodes: Sequence[Any]) -> list[int]:
    examples = (getattr(node, "meta", {}).get("example_value") for node in nodes)
    return [index for index, example in enumerate(examples) if getattr(example, "requires_grad", False)]


def _without_backward(result: Any, trained: Sequence[Any]) -> Any:
    with torch.enable_grad():
        return forward_only(_NAME, lambda: result, next((each for each in trained if each.requires_grad), None))
