"""The variants of shaders/ops/attention."""

from dataclasses import replace

from vkattn.compiler.variant import Variant

_FUSED = (
    Variant("coopmat.fp16", "ops/attention/coopmat.comp", target="vulkan1.3"),
    Variant("coopmat.fp16.rolled", "ops/attention/coopmat.comp", {"ROLLED": 1}, target="vulkan1.3"),
    Variant("coopmat.bf16", "ops/attention/coopmat.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("portable", "ops/attention/portable.comp"),
    Variant("decode", "ops/attention/decode.comp"),
    Variant("decode.fp16", "ops/attention/decode_matrices.comp", target="vulkan1.3"),
    Variant("decode.bf16", "ops/attention/decode_matrices.comp", {"BF16": 1}, target="vulkan1.3"),
)

VARIANTS: tuple[Variant, ...] = (
    *_FUSED,
    *(replace(each, name=f"{each.name}.score_mod", defines={**each.defines, "SCORE_MOD": 1}) for each in _FUSED),
    Variant("decode.wide.fp16", "ops/attention/decode_wide.comp", target="vulkan1.3"),
    Variant("decode.wide.bf16", "ops/attention/decode_wide.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("work_list", "ops/attention/work_list.comp"),
    Variant("mask_tiles", "ops/attention/mask_tiles.comp"),
    Variant("merge", "ops/attention/merge.comp"),
    Variant("pack_tables", "ops/attention/pack_tables.comp"),
    Variant("score_offsets", "ops/attention/score_offsets.comp"),
    Variant("dense_mask", "ops/attention/dense_mask.comp", precision_is_constant=True),
)
