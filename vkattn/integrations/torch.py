"""PyTorch: attention with its signature, and a linear layer on quantized weights."""

from __future__ import annotations

import copy
from typing import Any

import torch

from vkattn.core.torch_calls import autocast, forward_only
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integrations._sdpa import scaled_dot_product_attention
from vkattn.ops.linear.api import linear
from vkattn.ops.linear.formats import BLOCK_FORMATS
from vkattn.ops.linear.weight import QuantizedWeight
from vkattn.runtime.device import Device

__all__ = ["QuantizedLinear", "scaled_dot_product_attention"]

_FLOAT_FORMATS = {"F16": torch.float16, "F32": torch.float32}
_GGUF_QUANTIZES = ("Q8_0", "Q5_1")


class QuantizedLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear` at inference, with its weight on the Vulkan device.

    The weight is no parameter: `.to()` and `state_dict()` see only the bias. `kernel` is that of `vkattn.linear`.
    """

    def __init__(self, weight: QuantizedWeight, bias: torch.Tensor | None = None, *, kernel: str = "auto") -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise InvalidArgumentError(f"weight is {type(weight).__name__}; pass a QuantizedWeight, or use from_linear")
        self.weight, self.kernel = weight, kernel
        self.out_features, self.in_features = weight.shape
        if bias is not None and tuple(bias.shape) != (self.out_features,):
            raise InvalidArgumentError(f"bias has shape {tuple(bias.shape)}; this weight needs ({self.out_features},)")
        kept = None if bias is None else torch.nn.Parameter(torch.asarray(bias, copy=True, requires_grad=False), False)
        self.register_parameter("bias", kept)

    @classmethod
    def from_linear(cls, layer: torch.nn.Linear, format: str = "Q8_0", device: Device | None = None) -> QuantizedLinear:
        """Convert a layer to "F32" or "F16", or with the `gguf` package, to "Q8_0" or "Q5_1"."""
        weight = layer.weight.detach().cpu()
        data = weight.to(_FLOAT_FORMATS[format]) if format in _FLOAT_FORMATS else _quantize(weight, format)
        bias = None if layer.bias is None else layer.bias.detach().cpu()
        return cls(QuantizedWeight.from_bytes(data, weight.shape, format, device), bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = autocast(input)
        return forward_only(
            "QuantizedLinear", lambda: linear(x, self.weight, self.bias, kernel=self.kernel), x, self.bias
        )

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, format={self.weight.format}"

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedLinear:
        """A weight never changes, so copies share it."""
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self.weight)] = self.weight
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin


def _quantize(weight: torch.Tensor, format: str) -> Any:
    if format not in _GGUF_QUANTIZES:
        raise InvalidArgumentError(
            f"format is {format!r}; from_linear makes {', '.join((*_GGUF_QUANTIZES, *_FLOAT_FORMATS))}. "
            "Load the others from a GGUF file with QuantizedWeight.from_gguf"
        )
    if weight.shape[1] % (block := BLOCK_FORMATS[format].block_weights):
        raise InvalidArgumentError(f"layer has {weight.shape[1]} inputs; {format} needs a multiple of {block}: use F16")
    try:
        import gguf
    except ImportError:
        raise UnsupportedError(f"quantizing to {format} needs gguf: pip install 'vkattn[gguf]'") from None
    return gguf.quants.quantize(weight.float().numpy(), gguf.GGMLQuantizationType[format])
