"""Reads what a user holds on the host as a plain NumPy array, and refuses whatever means more than its bytes."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vkattn.core.tensor import span_of
from vkattn.dtypes import BFLOAT16, HostArray
from vkattn.errors import InvalidArgumentError, VkattnError

_NUMBERS = frozenset({bool, int, float})


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def host_array(value: Any, name: str) -> HostArray:
    """`value`, of any dtype. An array is not copied, so a writable one can be filled through the result."""
    if type(value) is np.ndarray:
        return value
    try:
        return _from_torch(value, name) if is_torch(value) else _from_numpy(value, name)
    except (VkattnError, MemoryError):
        raise
    except Exception as error:  # conversion runs the object's own code
        raise InvalidArgumentError(f"{name} is not a plain array of numbers: {error}") from None


def to_torch(array: HostArray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def write(target: Any, values: HostArray) -> None:
    """Fill a host array. Autograd is told, since it may have saved the old values for a backward pass."""
    host_array(target, "out")[...] = values
    if is_torch(target) and not target.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(target)


class CausalMask(NamedTuple):
    """What a `torch.nn.attention.bias.CausalBias` stands for: query i sees the keys up to i + `offset`."""

    queries: int
    keys: int
    offset: int

    def dense(self) -> HostArray:
        return np.tri(self.queries, self.keys, self.offset, bool)


def causal_mask(value: Any) -> CausalMask | None:
    """None for any other object, such as the result of an operation on a `CausalBias`, which has lost its meaning."""
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is None or not isinstance(value, biases.CausalBias) or not hasattr(value, "variant"):
        return None
    queries, keys = int(value.seq_len_q), int(value.seq_len_kv)
    return CausalMask(queries, keys, keys - queries if value.variant == biases.CausalVariant.LOWER_RIGHT else 0)


def _from_numpy(value: Any, name: str) -> HostArray:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | memoryview):
        for item in value:  # NumPy would take the bare bytes of each
            if type(item) not in _NUMBERS:
                host_array(item, name)
    given = np.asanyarray(value)
    array = np.asarray(given)
    if type(given) is not np.ndarray:
        if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
            raise InvalidArgumentError(
                f"{name} is or holds a masked array, whose mask would be ignored; say what it means with .filled()"
            )
        if type(given).__array_ufunc__ is not np.ndarray.__array_ufunc__:
            total = np.zeros(array.shape, array.dtype)
            np.add(total, given, out=total)
            _require_same(total, array, name, given)
    return array


def _from_torch(value: Any, name: str) -> HostArray:
    torch = sys.modules["torch"]
    kind = type(value)
    if (values_of := getattr(kind, "__vkattn_values__", None)) is not None:  # an integration's stand-in
        return host_array(values_of(value), name)
    if "CausalBias" in (base.__name__ for base in kind.__mro__):
        raise InvalidArgumentError(
            f"{name} is a CausalBias, which holds no values; it serves only as attention's mask, and only as "
            "causal_upper_left or causal_lower_right made it"
        )
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgumentError(f"{name} is a {kind.__name__}, with no values of its own; pass a plain tensor")
    with torch._C.DisableTorchFunctionSubclass():
        plain = value.detach()
    if problem := _why_unreadable(torch, plain):
        raise InvalidArgumentError(f"{name} {problem}")
    array = bytes_of(torch, plain)
    own_function = getattr(kind.__torch_function__, "__func__", None)
    if own_function not in (torch.Tensor.__torch_function__.__func__, None):
        total = torch.zeros(plain.shape, dtype=plain.dtype)
        with torch.no_grad():
            total.add_(value)
        _require_same(bytes_of(torch, total), array, name, value)
    return array


def _why_unreadable(torch: Any, tensor: Any) -> str | None:
    if not tensor.is_cpu:
        return f"is on {tensor.device}" + (", and holds no values" if tensor.is_meta else "; move it with .cpu()")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor):
        return "is wrapped by vmap, grad, jvp or functionalize, which cannot see into vkattn; call it outside them"
    if tensor.is_nested:
        return "is a nested tensor; pad it"
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}; convert it with .to_dense()"
    if tensor.is_quantized:
        return "is quantized; convert it with .dequantize()"
    if tensor.is_neg() or tensor.is_conj():
        return "is a lazily negated or conjugated view; convert it with .resolve_conj().resolve_neg()"
    span = span_of(tensor.shape, tensor.stride())
    if span and (tensor.storage_offset() + span) * tensor.element_size() > tensor.untyped_storage().nbytes():
        return "has lost its storage, as a sharded or offloaded parameter does between uses"
    return None


def bytes_of(torch: Any, tensor: Any) -> HostArray:
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array: HostArray = tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()
    return array


def _require_same(computed: HostArray, stored: HostArray, name: str, value: object) -> None:
    """A subclass that defines its own operations is harmless only if adding it to zeros gives what it stores."""
    if not ((computed == stored) | ((computed != computed) & (stored != stored))).all():
        raise InvalidArgumentError(
            f"{name} is a {type(value).__name__}, whose values are not those that it stores; pass a plain array"
        )
