"""The kernels ported from MNN, ncnn and ggml, one function each."""

from vkattn.ports.ggml.gemm import gemm_noshuffle_q5_k_f32
from vkattn.ports.ggml.transpose import transpose_16, transpose_32, transpose_32_16
from vkattn.ports.mnn.matmul import (
    matmul_qk_decode,
    matmul_qk_div_mask_prefill,
    matmul_qkv_decode_b4,
    matmul_qkv_decode_b8,
    matmul_qkv_prefill,
)
from vkattn.ports.mnn.pipelines import staged_attention
from vkattn.ports.mnn.rearrange import (
    qkv_transpose_output,
    rearrange_k,
    rearrange_mask,
    rearrange_mask_shortprefill,
    rearrange_q,
    rearrange_qkv,
    rearrange_v,
)
from vkattn.ports.ncnn.api import (
    qk_cross,
    qk_cross_pack1to4,
    qk_cross_pack4,
    qk_cross_pack4to1,
    qkv_cross,
    qkv_cross_pack1to4,
    qkv_cross_pack4,
    qkv_cross_pack4to1,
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
