"""A linear layer on quantized weights."""

from __future__ import annotations

import copy
from typing import Any, NoReturn

import numpy as np
import torch

from vkattn import QuantizedWeight, Tensor, linear
from vkattn.core.arrays import DeviceLike, as_array
from vkattn.core.host_arrays import to_torch
from vkattn.core.torch_calls import autocast, forward_only
from vkattn.dtypes import FLOAT32, HOST_FLOATS, HostArray
from vkattn.errors import InvalidArgumentError, MissingLibraryError, UnsupportedError
from vkattn.integers import spans
from vkattn.ops.linear.formats import BLOCK_FORMATS, FLOAT_FORMATS

_GGUF_QUANTIZES = ("Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0")
_COLUMNS_AT_ONCE = 512


class QuantizedLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear` at inference, with its weight on the Vulkan device.

    The weight is no parameter, and `.to()` leaves it alone. `state_dict()` holds its values as floats, as that of a
    `Linear` does. A float tensor that is assigned to `weight`, as by `tie_weights` or `load_state_dict`, is converted
    to the layer's format. `kernel` is that of `vkattn.linear`.
    """

    weight: QuantizedWeight

    def __init__(self, weight: QuantizedWeight, bias: torch.Tensor | None = None, *, kernel: str = "auto") -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise InvalidArgumentError(f"weight is {type(weight).__name__}; pass a QuantizedWeight, or use from_linear")
        self.weight, self.kernel = weight, kernel
        kept = None
        if bias is not None:
            values = _on_host("bias", bias)
            if values.shape != (self.out_features,):
                raise InvalidArgumentError(f"bias has shape {values.shape}; this weight needs ({self.out_features},)")
            kept = torch.nn.Parameter(to_torch(values.copy()), requires_grad=False)
        self.register_parameter("bias", kept)
        # Transformers looks for the names that it ties among the parameters and buffers. The attribute hides this one.
        self._buffers["weight"] = torch.empty(0)
        self._non_persistent_buffers_set.add("weight")

    @classmethod
    def from_linear(
        cls, layer: torch.nn.Linear, format: str = "Q8_0", device: DeviceLike | None = None
    ) -> QuantizedLinear:
        """Convert a layer to "F32", "F16" or "BF16", or with `gguf`, to "Q8_0", "Q5_1", "Q5_0", "Q4_1" or "Q4_0"."""
        if not isinstance(getattr(layer, "weight", None), torch.Tensor) or not hasattr(layer, "bias"):
            raise InvalidArgumentError(f"layer is {type(layer).__name__}; pass a torch.nn.Linear")
        values = _matrix("layer.weight", layer.weight)
        if not _is_linear(layer):
            raise InvalidArgumentError(
                f"layer is {type(layer).__name__}, which does not compute x @ weight.T + bias; pass a torch.nn.Linear "
                "that does the same, with any adapter merged"
            )
        return cls(_converted(values, format, device), layer.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            value = value if isinstance(value, QuantizedWeight) else _replacement(self.weight, _matrix(name, value))
            self.out_features, self.in_features = value.shape
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "weight"] = to_torch(_dequantized(self.weight))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A state with only the bias leaves the weight as it is."""
        name = prefix + "weight"
        if name in state_dict:
            values = _matrix(name, state_dict[name])
            if values.shape != self.weight.shape:
                raise InvalidArgumentError(f"{name} has shape {values.shape}; this layer's is {self.weight.shape}")
            self.weight = _replacement(self.weight, values)
        super()._load_from_state_dict({key: state_dict[key] for key in state_dict if key != name}, prefix, *rest)

    def __reduce__(self) -> NoReturn:
        raise UnsupportedError(
            "a QuantizedLinear cannot be pickled, as its weight is on a device; save its state_dict()"
        )

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = autocast(input)
        return forward_only(
            "QuantizedLinear", lambda: linear(x, self.weight, self.bias, kernel=self.kernel), x, self.bias
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.weight.format}"

    def __copy__(self) -> QuantizedLinear:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedLinear:
        """A weight never changes, so copies share it."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.weight)] = self.weight
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin


def _on_host(name: str, value: Any) -> HostArray:
    array = as_array(value.cpu() if isinstance(value, torch.Tensor) and not value.is_meta else value, name)
    return array.numpy() if isinstance(array, Tensor) else array


def _matrix(name: str, value: Any) -> HostArray:
    array = _on_host(name, value)
    if array.ndim != 2 or array.dtype not in HOST_FLOATS:
        raise InvalidArgumentError(f"{name} is {array.dtype} {array.shape}; pass floats of shape (out, in)")
    return array


def _is_linear(layer: Any) -> bool:
    """One with a `forward` of its own, such as GPT-2's transposed `Conv1D`, is tried on a few random tokens."""
    if getattr(type(layer), "forward", None) in (None, torch.nn.Module.forward, torch.nn.Linear.forward):
        return True
    weight = layer.weight
    x = torch.randn(1, 8, weight.shape[1], generator=torch.Generator().manual_seed(0)).to(weight)
    try:
        with torch.no_grad():
            got, want = layer.forward(x).float(), torch.nn.functional.linear(x, weight, layer.bias).float()
    except (RuntimeError, TypeError, AttributeError):  # it takes or gives something else
        return False
    rounding = max(2 * torch.finfo(weight.dtype).eps, 1e-5)
    return bool(got.shape == want.shape and (got - want).norm() <= rounding * want.norm())


def _converted(values: HostArray, format: str, device: DeviceLike | None) -> QuantizedWeight:
    if not isinstance(format, str) or format not in (*_GGUF_QUANTIZES, *FLOAT_FORMATS):
        raise InvalidArgumentError(
            f"format is {format!r}; from_linear makes {', '.join((*_GGUF_QUANTIZES, *FLOAT_FORMATS))}. "
            "Load the others from a GGUF file with QuantizedWeight.from_gguf"
        )
    data = values.astype(FLOAT_FORMATS[format], copy=False) if format in FLOAT_FORMATS else _quantize(values, format)
    return QuantizedWeight.from_bytes(data, values.shape, format, device)


def _quantize(values: HostArray, format: str) -> Any:
    if values.shape[1] % (block := BLOCK_FORMATS[format].block_weights):
        raise InvalidArgumentError(f"layer has {values.shape[1]} inputs; {format} needs a multiple of {block}: use F16")
    try:
        import gguf
    except ImportError:
        raise MissingLibraryError(f"quantizing to {format} needs gguf: pip install gguf") from None
    return gguf.quants.quantize(values.astype(FLOAT32, copy=False), gguf.GGMLQuantizationType[format])


def _replacement(weight: QuantizedWeight, values: HostArray) -> QuantizedWeight:
    """`values` in the format of `weight`. Nothing here makes K or IQ formats, which only take their own values."""
    if weight.format not in FLOAT_FORMATS:
        can_quantize = weight.format in _GGUF_QUANTIZES
        rounding = 1e-5 if can_quantize else 2.5 / 2 ** BLOCK_FORMATS[weight.format].bits
        if values.shape == weight.shape and _are_close(weight, values, rounding):
            return weight
        if not can_quantize:
            raise UnsupportedError(
                f"weight is given other values, which vkattn cannot quantize to {weight.format}; "
                "assign a QuantizedWeight, or use from_linear"
            )
    return _converted(values, weight.format, weight.device)


def _are_close(weight: QuantizedWeight, values: HostArray, relative_error: float) -> bool:
    """Judged by their products with a few random tokens."""
    x = np.random.default_rng(0).standard_normal((8, weight.shape[1]), np.float32)
    want = x @ values.astype(FLOAT32, copy=False).T
    with weight.device.unobserved():
        got = linear(x, weight, kernel="tiled")
    return bool(np.linalg.norm(got - want) <= relative_error * np.linalg.norm(want))


def _dequantized(weight: QuantizedWeight) -> HostArray:
    """Its product with the identity, in the kernel that keeps to fp32."""
    rows, depth = weight.shape
    values = np.empty((rows, depth), FLOAT_FORMATS.get(weight.format, FLOAT32))
    with weight.device.unobserved():
        for first, count in spans(depth, _COLUMNS_AT_ONCE):
            values[:, first : first + count] = linear(np.eye(count, depth, first, FLOAT32), weight, kernel="tiled").T
    return values
