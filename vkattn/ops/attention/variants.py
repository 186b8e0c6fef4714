"""The variants of shaders/fused."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = (
    Variant("coopmat.fp16", "fused/coopmat.comp", target="vulkan1.3"),
    Variant("coopmat.fp16.rolled", "fused/coopmat.comp", {"ROLLED": 1}, target="vulkan1.3"),
    Variant("coopmat.bf16", "fused/coopmat.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("portable", "fused/portable.comp"),
    Variant("decode", "fused/decode.comp"),
    Variant("decode.fp16", "fused/decode_matrices.comp", target="vulkan1.3"),
    Variant("decode.bf16", "fused/decode_matrices.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("merge", "fused/merge.comp"),
    Variant("append", "fused/append.comp"),
    Variant("copy", "fused/copy.comp"),
    Variant("matrix_order.fp16", "fused/matrix_order.comp", target="vulkan1.3"),
    Variant("matrix_order.bf16", "fused/matrix_order.comp", {"BF16": 1}, target="vulkan1.3"),
)
