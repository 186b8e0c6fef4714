"""PyTorch results whose backward pass raises. This imports PyTorch, so it is imported only for a PyTorch result."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from vkattn.errors import UnsupportedError

# PyTorch refuses these for a tensor with a history, and the last for a subclass.
_CONVERSIONS = {
    getattr(torch.Tensor, name)
    for name in ("numpy", "__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__format__")
}


def with_failing_backward(name: str, result: Any, trained: Sequence[Any], readable: bool) -> Any:
    """`result` itself, unless it is an `out=` whose history autograd does not let change: then an alias of it."""
    if not result.is_floating_point() or result.is_inference():
        return result
    views = torch._C._autograd
    base = result if result._base is None else result._base
    is_restricted = base is not result and views._get_creation_meta(result) != views.CreationMeta.DEFAULT
    if is_restricted or (base.is_leaf and base.requires_grad):
        result = result.detach()
    result = VkattnForwardOnly.apply(result, name, *trained)
    if readable:
        _make_readable(result)
    return result


class VkattnForwardOnly(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, result: Any, name: str, *trained: Any) -> Any:
        context.called = name
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise UnsupportedError(
            f"{context.called} has no backward pass: vkattn is for inference; train with PyTorch's own operation"
        )


class ForwardOnlyTensor(torch.Tensor):  # type: ignore[misc]
    """It requires grad only so that a backward pass raises. With no gradient to lose, it converts as if detached.

    So does what is computed from it, until a tensor with a true gradient joins in.
    """

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind not in (cls, torch.Tensor) for kind in types):  # another subclass has its say
            args, kwargs = tree_map_only(cls, lambda each: each.as_subclass(torch.Tensor), (args, kwargs))
            return function(*args, **kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if function in _CONVERSIONS:
                return function(args[0].detach(), *args[1:], **kwargs)
            stays = not any(_has_true_gradient(each) for each in tree_leaves((args, kwargs)))
            result = function(*args, **kwargs)
            if stays and function not in torch.overrides.get_default_nowrap_functions():
                for each in tree_leaves(result):
                    _make_readable(each)
        return result


def _has_true_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not isinstance(value, ForwardOnlyTensor) and value.requires_grad


def _make_readable(value: Any) -> None:
    if type(value) is torch.Tensor and value.requires_grad:
        value.__class__ = ForwardOnlyTensor
