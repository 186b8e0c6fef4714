"""Tells those who pass the keywords of PyTorch, flash-attn or FlexAttention what ours are called."""

from collections.abc import Iterable
from typing import NoReturn

from vkattn.errors import ArgumentTypeError

_SDPA = "vkattn.scaled_dot_product_attention takes PyTorch's arguments"
_FLASH = "vkattn.integrations.flash_attn has flash-attn's functions"
_PACKED = "for packed sequences, call vkattn.attention_varlen"
_INFERENCE = "vkattn is for inference and has no dropout; leave it out"

_ADVICE = {
    "is_causal": f"pass causal=True, with q_offset=0 to align the first query with the first key. Or {_SDPA}",
    "attn_mask": f"pass mask. Or {_SDPA}",
    "attention_mask": "pass mask, as bools that broadcast to [B,H,Lq,Lk]",
    "enable_gqa": "leave it out: k and v may always have fewer heads than q",
    "dropout_p": _INFERENCE,
    "dropout": _INFERENCE,
    "softmax_scale": f"pass scale. Or {_FLASH}",
    "sm_scale": "pass scale",
    "logits_soft_cap": "pass softcap",
    "window_size": f"pass window, with None for a side with no bound. Or {_FLASH}",
    "cache_seqlens": f"pass kv_lens. Or {_FLASH}",
    "seqused_k": "pass kv_lens",
    "page_table": "pass block_table",
    "return_attn_probs": "pass return_lse",
    "return_softmax_lse": "pass return_lse",
    "block_mask": "pass its function as mask_mod. Or vkattn.integrations.torch.flex_attention takes a BlockMask",
    "cu_seqlens_q": _PACKED,
    "cu_seqlens_k": _PACKED,
    "cu_seqlens": f"{_PACKED}, with cu_seqlens_q",
}
_DENSE = "packed sequences take no dense mask or bias; pass mask_mod or score_mod"
_PACKED_ADVICE = _ADVICE | dict.fromkeys(("mask", "bias", "attn_mask", "attention_mask"), _DENSE)
_PACKED_ADVICE |= dict.fromkeys(("max_seqlen_q", "cu_seqlens"), "leave it out")


def refuse_keywords(function: str, names: Iterable[str]) -> NoReturn:
    name = next(iter(names))
    advice = (_PACKED_ADVICE if function == "attention_varlen" else _ADVICE).get(name)
    raise ArgumentTypeError(f"{name} is not an argument of {function}" + (f"; {advice}" if advice else ""))
