"""One typed launcher per shader."""

from vkattn.kernels.cross.ports import (
    qk_cross,
    qk_cross_pack1to4,
    qk_cross_pack4,
    qk_cross_pack4to1,
    qkv_cross,
    qkv_cross_pack1to4,
    qkv_cross_pack4,
    qkv_cross_pack4to1,
)
from vkattn.kernels.ported.gemm import gemm_noshuffle_q5_k_f32
from vkattn.kernels.ported.transpose import transpose_16, transpose_32, transpose_32_16
from vkattn.kernels.staged.matmul import (
    matmul_qk_decode,
    matmul_qk_div_mask_prefill,
    matmul_qkv_decode_b4,
    matmul_qkv_decode_b8,
    matmul_qkv_prefill,
)
from vkattn.kernels.staged.pipelines import staged_attention
from vkattn.kernels.staged.rearrange import (
    qkv_transpose_output,
    rearrange_k,
    rearrange_mask,
    rearrange_mask_shortprefill,
    rearrange_q,
    rearrange_qkv,
    rearrange_v,
)

__all__ = [
    "gemm_noshuffle_q5_k_f32",
    "matmul_qk_decode",
    "matmul_qk_div_mask_prefill",
    "matmul_qkv_decode_b4",
    "matmul_qkv_decode_b8",
    "matmul_qkv_prefill",
    "qk_cross",
    "qk_cross_pack1to4",
    "qk_cross_pack4",
    "qk_cross_pack4to1",
    "qkv_cross",
    "qkv_cross_pack1to4",
    "qkv_cross_pack4",
    "qkv_cross_pack4to1",
    "qkv_transpose_output",
    "rearrange_k",
    "rearrange_mask",
    "rearrange_mask_shortprefill",
    "rearrange_q",
    "rearrange_qkv",
    "rearrange_v",
    "staged_attention",
    "transpose_16",
    "transpose_32",
    "transpose_32_16",
]
