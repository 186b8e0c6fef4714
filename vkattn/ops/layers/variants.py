"""The variants of shaders/ops/layers."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = tuple(
    Variant(name, f"ops/layers/{name}.comp")
    for name in ("norm", "norm_merge", "rope", "embedding", "embedding_quantized")
)
