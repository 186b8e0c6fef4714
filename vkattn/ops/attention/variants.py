"""The variants of shaders/ops/attention."""

from vkattn.compiler.variant import Variant

VARIANTS: tuple[Variant, ...] = (
    Variant("coopmat.fp16", "ops/attention/coopmat.comp", target="vulkan1.3"),
    Variant("coopmat.fp16.rolled", "ops/attention/coopmat.comp", {"ROLLED": 1}, target="vulkan1.3"),
    Variant("coopmat.bf16", "ops/attention/coopmat.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("portable", "ops/attention/portable.comp"),
    Variant("decode", "ops/attention/decode.comp"),
    Variant("decode.fp16", "ops/attention/decode_matrices.comp", target="vulkan1.3"),
    Variant("decode.bf16", "ops/attention/decode_matrices.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("merge", "ops/attention/merge.comp"),
    Variant("pack_tables", "ops/attention/pack_tables.comp"),
    Variant("score_offsets", "ops/attention/score_offsets.comp"),
    Variant("dense_mask", "ops/attention/dense_mask.comp", precision_is_constant=True),
)
