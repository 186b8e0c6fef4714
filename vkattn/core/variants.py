"""The variants of shaders/core."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = (
    Variant("copy", "core/copy.comp"),
    Variant("matrix_order.fp16", "core/matrix_order.comp", target="vulkan1.3"),
    Variant("matrix_order.bf16", "core/matrix_order.comp", {"BF16": 1}, target="vulkan1.3"),
)
