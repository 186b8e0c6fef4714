"""Sends PyTorch's own attention to the device, inside a `with` block."""

import contextlib
import functools
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from vkattn import scaled_dot_product_attention


@contextlib.contextmanager
def patch_sdpa() -> Iterator[None]:
    """Inside the block, this thread's `F.scaled_dot_product_attention` is vkattn's, however it was imported.

    That holds in `nn.MultiheadAttention` and the `nn.Transformer` layers too, which leave their fast paths.
    """
    with _Redirection():
        yield


class _Redirection(torch.overrides.TorchFunctionMode):
    """PyTorch's layers take no fast path while any such mode is on. The mode is off inside its own handler."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch._C._nn.scaled_dot_product_attention:
            function = scaled_dot_product_attention
        elif function is functional.multi_head_attention_forward:
            function = _with_our_attention(function)
            if inspect.signature(function).bind(*args, **kwargs).arguments.get("need_weights", True):
                warnings.warn(
                    "nn.MultiheadAttention computes attention itself, on the CPU, to return its weights; "
                    "pass need_weights=False to run it on vkattn",
                    RuntimeWarning,
                    stacklevel=2,
                )
        return function(*args, **kwargs)


@functools.cache
def _with_our_attention(function: Any) -> Callable[..., Any]:
    """A copy that finds vkattn's function among its globals, which leaves other threads alone."""
    names = {**function.__globals__, "scaled_dot_product_attention": scaled_dot_product_attention}
    twin = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
