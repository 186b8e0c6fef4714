"""PyTorch: attention with its signature, and a linear layer on quantized weights."""

from vkattn import scaled_dot_product_attention
from vkattn.integrations.torch._quantized_linear import QuantizedLinear

__all__ = ["QuantizedLinear", "scaled_dot_product_attention"]
