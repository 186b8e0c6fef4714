"""Makes a vkattn call behave as a PyTorch operation. PyTorch is used only once the caller has imported it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vkattn.core.arrays import ArrayLike, is_torch
from vkattn.errors import UnsupportedError


def forward_only(name: str, compute: Callable[[], Any], *inputs: ArrayLike) -> Any:
    """`compute()`, with a backward pass that raises. A detached result would silently train the wrong thing."""
    tensors = [value for value in inputs if is_torch(value)]
    if not is_torch(inputs[0]):
        return compute()
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling():
        return torch.compiler.disable(forward_only)(name, compute, *inputs)
    if torch.jit.is_tracing():
        raise UnsupportedError(f"{name} cannot be traced: its result would become a constant; trace PyTorch's own")
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _without_gradient().apply(name, compute, *tensors)
    return compute()


def autocast(value: ArrayLike) -> ArrayLike:
    """`value` as `torch.autocast` hands it to attention and to linear layers."""
    if not is_torch(value):
        return value
    torch = sys.modules["torch"]
    if torch.is_autocast_enabled("cpu") and value.is_floating_point() and value.dtype != torch.float64:
        return value.to(torch.get_autocast_dtype("cpu"))
    return value


def refuse_dropout(probability: float, name: str) -> None:
    if probability != 0:
        raise UnsupportedError(f"{name} is {probability!r}, but vkattn is for inference; pass 0, or call model.eval()")


@functools.cache
def _without_gradient() -> Any:
    import torch

    class VkattnForwardOnly(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, name: str, compute: Callable[[], Any], *tensors: Any) -> Any:
            context.called = name
            return compute()

        @staticmethod
        def backward(context: Any, *gradients: Any) -> Any:
            raise UnsupportedError(
                f"{context.called} has no backward pass: vkattn is for inference; train with PyTorch's own operation"
            )

    return VkattnForwardOnly
