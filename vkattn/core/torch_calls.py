"""Makes a vkattn call behave as a PyTorch operation. PyTorch is used only once the caller has imported it.

PyTorch cannot see into such a call. Left alone, a trace would keep its result as a constant, and autograd would take
its gradient for zero.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from vkattn.core.host_arrays import bytes_of, is_torch
from vkattn.core.host_arrays import to_torch as to_torch
from vkattn.core.tensor import Tensor
from vkattn.errors import InvalidArgumentError, UnsupportedError

P = ParamSpec("P")
T = TypeVar("T")

_NEVER_TORCH = frozenset({Tensor, type(None), bool, int, float, str})
_PLAIN = _NEVER_TORCH | {np.ndarray}
_trained: ContextVar[list[Any] | None] = ContextVar("trained", default=None)  # of the call that is running


def torch_guarded(function: Callable[P, T], name: str | None = None) -> Callable[P, T]:
    """For each public function that takes arrays: `forward_only` over all of its arguments."""
    called = name or function.__qualname__

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch" not in sys.modules:
            return function(*args, **kwargs)
        compute = functools.partial(function, *args, **kwargs)
        result: T = forward_only(called, compute, *args, *kwargs.values(), readable=True)
        return result

    return guarded


def forward_only(name: str, compute: Callable[[], Any], *inputs: object, readable: bool = False) -> Any:
    """`compute()`, outside any compiled graph and with a backward pass that raises. It refuses to be traced.

    A `readable` result converts to NumPy although it requires grad. Stand-ins for PyTorch's own operations do not.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return compute()
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(forward_only)(name, compute, *inputs, readable=readable)
    tensors = _tensors_among(torch, inputs)
    if not tensors:
        return compute()
    if _is_tracing(torch, tensors):
        raise UnsupportedError(f"{name} cannot be traced: its result would become a constant; trace PyTorch's own")
    if any(_has_tangent(torch, tensor) for tensor in tensors):
        raise UnsupportedError(f"{name} has no forward-mode derivative: vkattn is for inference; use PyTorch's own")
    if not torch.is_grad_enabled():
        return compute()
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    token = _trained.set(trained)
    try:
        with torch.set_grad_enabled(not trained):
            result = compute()
    finally:
        _trained.reset(token)
    if not trained:
        return result
    from vkattn.core.torch_results import with_failing_backward

    def finish(value: Any) -> Any:
        return with_failing_backward(name, value, trained, readable) if is_torch(value) else value

    return tuple(map(finish, result)) if isinstance(result, tuple) else finish(result)


def need_no_guards(*inputs: object) -> bool:
    """Whether `forward_only` would only call its function. It is quick, and errs towards False."""
    torch = sys.modules.get("torch")
    return torch is None or (not torch.compiler.is_dynamo_compiling() and _PLAIN.issuperset(map(type, inputs)))


def plain_arrays(*tensors: Any) -> list[Any] | None:
    """PyTorch tensors as NumPy arrays, quickly, if nothing in PyTorch follows them; None stays None.

    Otherwise None, and the caller passes the tensors themselves, which meet all the guards and their errors.
    """
    torch = sys.modules["torch"]
    state = torch._C
    if (
        torch.is_grad_enabled()  # the call may also depend on tensors that a cache was given earlier
        or state._get_tracing_state()
        or state._len_torch_dispatch_stack()
        or state._len_torch_function_stack()
        or state._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return None
    arrays: list[Any] = []
    kinds = (torch.Tensor, torch.nn.Parameter)
    try:
        for tensor in tensors:
            if tensor is None:
                arrays.append(None)
            elif type(tensor) in kinds and tensor.untyped_storage().nbytes():
                arrays.append(bytes_of(torch, tensor))
            else:
                return None
    except (RuntimeError, TypeError):  # it is sparse, on another device, or the like
        return None
    return arrays


def note_closed_over(array: Any) -> None:
    """An array that a traced function uses is an input of the running call too, which `forward_only` could not see."""
    if getattr(array, "requires_grad", False) and (trained := _trained.get()) is not None:
        trained.append(array)


def gradient_stand_in(*inputs: Any) -> Any:
    """None, or a tensor that requires grad as one of `inputs` does, for the later calls that depend on them."""
    torch = sys.modules.get("torch")
    if torch and torch.is_grad_enabled() and any(is_torch(value) and value.requires_grad for value in inputs):
        return torch.empty(0, requires_grad=True)
    return None


def autocast(value: Any) -> Any:
    """`value` as `torch.autocast` hands it to attention and to linear layers."""
    if not is_torch(value):
        return value
    torch = sys.modules["torch"]
    if torch.is_autocast_enabled("cpu") and value.is_floating_point() and value.dtype != torch.float64:
        return value.to(torch.get_autocast_dtype("cpu"))
    return value


def refuse_dropout(probability: float, name: str) -> None:
    try:
        drops = bool(probability != 0)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError(f"{name} is {probability!r}; pass 0") from None
    if drops:
        raise UnsupportedError(f"{name} is {probability!r}, but vkattn is for inference; pass 0, or call model.eval()")


def _tensors_among(torch: Any, values: Iterable[object], depth: int = 4) -> list[Any]:
    """Those in lists too, and the proxies that stand for them in `torch.fx`."""
    found: list[Any] = []
    for value in values:
        if type(value) in _NEVER_TORCH:
            continue
        if isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            found.append(value)
        elif depth and isinstance(value, (list, tuple)):
            found += _tensors_among(torch, value, depth - 1)
    return found


def _is_tracing(torch: Any, tensors: list[Any]) -> bool:
    """By `jit.trace`, by `fx.symbolic_trace`, or by `make_fx`, which `export` is built on."""
    make_fx = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return bool(
        torch.jit.is_tracing()
        or any(isinstance(tensor, torch.fx.Proxy) for tensor in tensors)
        or (make_fx and make_fx.get_innermost_proxy_mode())
    )


def _has_tangent(torch: Any, tensor: Any) -> bool:
    try:
        return torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # a kind of tensor that has no values to read either, and is refused for that
        return False
