"""PyTorch: attention with its signature, and a linear layer on quantized weights."""

from vkattn import scaled_dot_product_attention
from vkattn.integrations.torch._flex_attention import flex_attention
from vkattn.integrations.torch._quantized_linear import QuantizedLinear

__all__ = ["QuantizedLinear", "flex_attention", "scaled_dot_product_attention"]
