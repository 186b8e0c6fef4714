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


def _with_score_mod(variant: Variant) -> Variant:
    """Inlined by spirv-opt, the program makes the kernel 10 times slower on NVIDIA's driver."""
    defines = {**variant.defines, "SCORE_MOD": 1}
    return replace(variant, name=f"{variant.name}.score_mod", defines=defines, outlined=("run_program",))


VARIANTS: tuple[Variant, ...] = (
    *_FUSED,
    *map(_with_score_mod, _FUSED),
    Variant("decode.wide.fp16", "ops/attention/decode_wide.comp", target="vulkan1.3"),
    Variant("decode.wide.bf16", "ops/attention/decode_wide.comp", {"BF16": 1}, target="vulkan1.3"),
    Variant("work_list", "ops/attention/work_list.comp"),
    Variant("mask_tiles", "ops/attention/mask_tiles.comp"),
    Variant("classify_mask", "ops/attention/classify_mask.comp"),
    Variant("merge", "ops/attention/merge.comp"),
    Variant("pack_tables", "ops/attention/pack_tables.comp"),
    Variant("score_offsets", "ops/attention/score_offsets.comp"),
    Variant("dense_mask", "ops/attention/dense_mask.comp", precision_is_constant=True),
)
