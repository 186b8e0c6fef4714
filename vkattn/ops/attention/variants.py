"""The variants of shaders/ops/attention."""

from dataclasses import replace

from vkattn.compiler.variant import Variant
from vkattn.dtypes import BFLOAT16, FLOAT16, FORMATS, NO_FORMAT, DType


def _in_bf16(variant: Variant) -> Variant:
    """These shaders only move bf16 and multiply matrices of it, which leaves spirv-opt no bf16 arithmetic to fold."""
    name = variant.name.replace("fp16", "bf16")
    return replace(variant, name=name, defines={"BF16": 1}, hidden_extensions=("SPV_KHR_bfloat16",))


_DECODE_FP16 = Variant("decode.fp16", "ops/attention/decode_matrices.comp", target="vulkan1.3")
_WIDE_FP16 = Variant("decode.wide.fp16", "ops/attention/decode_wide.comp", target="vulkan1.3")
_COOPMAT_FP16 = Variant("coopmat.fp16", "ops/attention/coopmat.comp", target="vulkan1.3")
_COOPMAT_BF16 = _in_bf16(_COOPMAT_FP16)
_TRANSPOSED = replace(_COOPMAT_FP16, name="coopmat.fp16.transposed", defines={"TRANSPOSED": 1})
_FUSED = (
    _COOPMAT_FP16,
    Variant("coopmat.fp16.rolled", "ops/attention/coopmat.comp", {"ROLLED": 1}, target="vulkan1.3"),
    _COOPMAT_BF16,
    Variant("portable", "ops/attention/portable.comp"),
    Variant("decode", "ops/attention/decode.comp"),
    _DECODE_FP16,
    _in_bf16(_DECODE_FP16),
)


def _with_score_mod(variant: Variant) -> Variant:
    """Inlined by spirv-opt, the program makes the kernel 10 times slower on NVIDIA's driver."""
    defines = {**variant.defines, "SCORE_MOD": 1}
    return replace(variant, name=f"{variant.name}.score_mod", defines=defines, outlined=("run_program",))


def _plain(variant: Variant, dtype: DType) -> Variant:
    """For aligned arrays of one dtype and no option but a window. A driver's compile time follows a module's size."""
    baked = dict.fromkeys(("QUERY_FORMAT", "KV_FORMAT"), FORMATS[dtype])
    baked |= dict.fromkeys(("QUERY_IN_CHUNKS", "KV_IN_CHUNKS", "RESULT_IN_CHUNKS", "RESULT_IN_PAIRS"), 1)
    baked |= {"MASK_FORMAT": NO_FORMAT, "BIAS_FORMAT": NO_FORMAT, "BIAS_LOADS": 0}
    baked |= dict.fromkeys(("TABLE_PLACES", "MASK_KIND", "SOFTCAP", "HAS_SINKS", "PAGE_SIZE", "PART_OF_POOL"), 0)
    return replace(variant, name=f"{variant.name}.plain", baked=baked)


# By the name of the variant that each can stand in for.
PLAIN = {each.name: _plain(each, dtype) for each, dtype in ((_COOPMAT_FP16, FLOAT16), (_COOPMAT_BF16, BFLOAT16))}

VARIANTS: tuple[Variant, ...] = (
    *_FUSED,
    *map(_with_score_mod, _FUSED),
    *PLAIN.values(),
    _TRANSPOSED,
    _WIDE_FP16,
    _in_bf16(_WIDE_FP16),
    Variant("work_list", "ops/attention/work_list.comp"),
    Variant("mask_tiles", "ops/attention/mask_tiles.comp"),
    Variant("classify_mask", "ops/attention/classify_mask.comp"),
    Variant("merge", "ops/attention/merge.comp"),
    Variant("pack_tables", "ops/attention/pack_tables.comp"),
    Variant("score_offsets", "ops/attention/score_offsets.comp"),
    Variant("dense_mask", "ops/attention/dense_mask.comp", precision_is_constant=True),
)
