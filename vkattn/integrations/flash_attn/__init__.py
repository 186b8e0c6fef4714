"""The functions of the flash-attn package, with its signatures and meanings, for inference.

Beside PyTorch's CPU tensors they take NumPy arrays and `Tensor`s, and float32 too. `deterministic` concerns only a
backward pass, and `max_seqlen_q` is not needed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vkattn import InvalidArgumentError, attention, attention_varlen
from vkattn.core.arguments import flag, integer_array
from vkattn.core.arrays import ArrayLike
from vkattn.core.host_arrays import is_torch
from vkattn.core.torch_calls import forward_only, refuse_dropout
from vkattn.integrations.flash_attn._conventions import flash_lse, options_of, with_axes
from vkattn.integrations.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [B,Lq,H,D] over k and v [B,Lk,Hk,D]. The last query sits on the last key.

    `window_size` has −1 for no bound, a `softcap` of 0 is none, and `alibi_slopes` are [H] or [B,H].
    `return_attn_probs` gives (result, lse [B,H,Lq], an empty array), as flash-attn does without dropout.
    """
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _run("flash_attn_func", {"q": q, "k": k, "v": v}, options)


def flash_attn_kvpacked_func(
    q: ArrayLike,
    kv: ArrayLike,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv [B,Lk,2,Hk,D]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _run("flash_attn_kvpacked_func", {"q": q, "kv": kv}, options)


def flash_attn_qkvpacked_func(
    qkv: ArrayLike,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv [B,L,3,H,D]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _run("flash_attn_qkvpacked_func", {"qkv": qkv}, options)


def flash_attn_varlen_func(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: ArrayLike = None,
) -> Any:
    """`flash_attn_func` of each sequence packed in q [tokens,H,D] and in k and v [key tokens,Hk,D]. lse is [H,tokens].

    With `block_table`, k and v are pools [pages,page_size,Hk,D], and `cu_seqlens_k` gives only their lengths.
    """
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    sequences = _Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_k, block_table)
    return _run("flash_attn_varlen_func", {"q": q, "k": k, "v": v}, options, sequences)


def flash_attn_varlen_kvpacked_func(
    q: ArrayLike,
    kv: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv [key tokens,2,Hk,D]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    sequences = _Sequences(cu_seqlens_q, cu_seqlens_k, max_seqlen_k)
    return _run("flash_attn_varlen_kvpacked_func", {"q": q, "kv": kv}, options, sequences)


def flash_attn_varlen_qkvpacked_func(
    qkv: ArrayLike,
    cu_seqlens: ArrayLike,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: ArrayLike = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv [tokens,3,H,D]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _run("flash_attn_varlen_qkvpacked_func", {"qkv": qkv}, options, _Sequences(cu_seqlens, None, max_seqlen))


class _Options(NamedTuple):
    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    alibi_slopes: ArrayLike
    return_attn_probs: bool

    def translated(self) -> dict[str, Any]:
        refuse_dropout(self.dropout_p, "dropout_p")
        options = options_of(self.softmax_scale, self.causal, self.window_size, self.softcap, self.alibi_slopes)
        return options | {"return_lse": flag("return_attn_probs", self.return_attn_probs)}


class _Sequences(NamedTuple):
    cu_seqlens_q: ArrayLike
    cu_seqlens_k: ArrayLike
    max_seqlen_k: int
    block_table: ArrayLike = None

    def translated(self) -> dict[str, Any]:
        if self.block_table is None:
            return self._asdict()
        starts = integer_array("cu_seqlens_k", self.cu_seqlens_k)
        if starts.shape != integer_array("cu_seqlens_q", self.cu_seqlens_q).shape or starts.ndim != 1:
            raise InvalidArgumentError(
                f"cu_seqlens_k has shape {starts.shape}; like cu_seqlens_q, it needs [batch + 1]"
            )
        return self._asdict() | {"cu_seqlens_k": None, "kv_lens": starts[1:] - starts[:-1]}


def _run(name: str, arrays: Mapping[str, ArrayLike], options: _Options, sequences: _Sequences | None = None) -> Any:
    """`arrays` are q, k and v, or have the names of those that are stacked in them."""

    def compute() -> Any:
        rows = ("batch", "tokens") if sequences is None else ("tokens",)
        q, k, v = (part for item in arrays.items() for part in _unstacked(*item, rows))
        if sequences is None:
            result = attention(q, k, v, **options.translated())
        else:
            result = attention_varlen(q, k, v, **sequences.translated(), **options.translated())
        if not isinstance(result, tuple):
            return result
        return result[0], flash_lse(result[1]), result[0].reshape(-1)[:0]

    return forward_only(name, compute, *arrays.values(), *options)


def _unstacked(name: str, value: ArrayLike, rows: tuple[str, ...]) -> list[ArrayLike]:
    if len(name) == 1:
        return [value]
    array = with_axes(name, value, *rows, len(name), "heads", "head size")
    return [(value if is_torch(value) else array)[..., index, :, :] for index in range(len(name))]
