"""Tensors that a model passes on to attention, and whose values are made only if the model looks at them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
}


class StandIn(torch.Tensor):
    """It has a shape and a dtype. Any operation that needs more gets `materialize()` in its place."""

    sizes: tuple[int, ...]  # as `shape`, which goes through `__torch_function__` and is slow

    def __init_subclass__(cls) -> None:
        # Otherwise `torch.compile` takes one for an input of its graph, and looks at storage that holds no values.
        if hasattr(torch._dynamo.config, "nontraceable_tensor_subclasses"):
            torch._dynamo.config.nontraceable_tensor_subclasses.add(cls)

    @classmethod
    def shaped(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
        stand_in = torch.Tensor._make_subclass(cls, _blank(shape, dtype))
        stand_in.sizes = shape
        return stand_in

    def materialize(self) -> torch.Tensor:
        raise NotImplementedError

    def __vkattn_values__(self) -> torch.Tensor:
        """What vkattn's own functions read."""
        return self.materialize()

    def before_write(self) -> None:
        """Called before an operation in place."""

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            return torch.Tensor.__torch_function__(function, (torch.Tensor,), args, kwargs)
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], StandIn):
            if function is torch.Tensor.to and _converts_nothing(first, args[1:], kwargs):
                return first
            name = getattr(function, "__name__", "")
            if name == "__setitem__" or (name.endswith("_") and not name.endswith("__")):
                first.before_write()
        return function(*materialized(args), **{name: materialized(value) for name, value in kwargs.items()})


@functools.lru_cache(maxsize=16)
def _blank(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(*shape)


def shape_of(tensor: torch.Tensor) -> Sequence[int]:
    return tensor.sizes if isinstance(tensor, StandIn) else tensor.shape


def materialized(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(materialized, value))
    return value.materialize() if isinstance(value, StandIn) else value


def _converts_nothing(tensor: StandIn, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if any(isinstance(argument, torch.Tensor) for argument in args):
        return False
    probe = torch.empty(0, dtype=tensor.dtype)
    return probe.to(*args, **kwargs) is probe
