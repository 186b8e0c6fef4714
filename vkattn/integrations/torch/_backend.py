"""The public names of the `torch.compile` back end. Its modules, and Dynamo, are imported at the first use."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from vkattn.errors import InvalidArgumentError

if TYPE_CHECKING:
    from vkattn.integrations.torch._compile.explanation import Explanation


def backend(
    graph: Any, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="vkattn")` calls. `options` may name a "device", and `mode` has no effect."""
    from vkattn.integrations.torch._compile.backend import compile_graph

    return compile_graph(graph, inputs, options or {})


def explain(model: Callable[..., Any], /, *inputs: Any, **named_inputs: Any) -> Explanation:
    """What stays on the CPU in `torch.compile(model, backend="vkattn")`, and the transfers of a warm call.

    It calls the model twice under `torch.no_grad()`, on copies of the tensors among its inputs.
    """
    from vkattn.integrations.torch._compile.explanation import explain_call

    if not callable(model):
        raise InvalidArgumentError(f"model is {type(model).__name__}; pass a torch.nn.Module or a function")
    with torch.no_grad():
        return explain_call(torch.compile(model, backend="vkattn"), inputs, named_inputs)


def _register_unless_installed() -> None:
    """An installed vkattn is found through its entry point. A checkout on `sys.path` has none."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="vkattn"):
        from torch._dynamo import register_backend

        register_backend(backend, "vkattn")
