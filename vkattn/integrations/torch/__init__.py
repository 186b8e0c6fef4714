"""PyTorch: a back end of `torch.compile`, attention with its signatures, and a linear layer on quantized weights."""

from vkattn import scaled_dot_product_attention
from vkattn.integrations.torch._backend import _register_unless_installed, backend, explain
from vkattn.integrations.torch._flex_attention import flex_attention
from vkattn.integrations.torch._patch_sdpa import patch_sdpa
from vkattn.integrations.torch._quantized_linear import QuantizedLinear

__all__ = ["QuantizedLinear", "backend", "explain", "flex_attention", "patch_sdpa", "scaled_dot_product_attention"]

_register_unless_installed()
