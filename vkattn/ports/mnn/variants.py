"""The variants of shaders/ports/mnn. Precisions and switches are specialization constants, so each file is one."""

from vkattn.compiler.variant import Variant

_KERNELS = (
    "rearrange_qkv",
    "rearrange_mask",
    "qkv_transpose_output",
    "rearrange_q",
    "rearrange_k",
    "rearrange_v",
    "rearrange_mask_shortprefill",
    "matmul_qk_div_mask_prefill",
    "matmul_qk_decode",
    "matmul_qkv_prefill",
    "matmul_qkv_decode_b4",
    "matmul_qkv_decode_b8",
    "staged_gemm_scores",
    "staged_gemm_context",
    "staged_softmax",
    "staged_clear_values",
)

VARIANTS: tuple[Variant, ...] = tuple(
    Variant(name, f"ports/mnn/{name}.comp", precision_is_constant=True) for name in _KERNELS
)
