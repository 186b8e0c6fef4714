"""ONNX: `ReferenceEvaluator(model, new_ops=[Attention])` runs the Attention operator on vkattn."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

from vkattn import attention
from vkattn.dtypes import HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError

__all__ = ["Attention"]

# The matrix units take weights rounded to 16 bits. Over a few keys that does not average out, and can use up the
# one step of fp16 that ONNX's conformance tolerance allows; nor is there any speed to gain.
_FEWEST_MATRIX_KEYS = 64


class Attention(OpRun):
    """The operator of opsets 23 to 25, but for its debugging output, `qk_matmul_output`.

    The softmax is fp32 whatever `softmax_precision` says.
    """

    op_domain = ""

    def _run(
        self,
        Q: HostArray,
        K: HostArray,
        V: HostArray,
        attn_mask: HostArray | None = None,
        past_key: HostArray | None = None,
        past_value: HostArray | None = None,
        nonpad_kv_seqlen: HostArray | None = None,
        *,
        scale: float | None = None,
        is_causal: int | None = 0,
        q_num_heads: int | None = None,
        kv_num_heads: int | None = None,
        softcap: float | None = None,
        left_window_size: int | None = None,
        right_window_size: int | None = None,
        softmax_precision: int | None = None,
        qk_matmul_output_mode: int | None = None,
    ) -> tuple[HostArray, ...]:
        if any(self.onnx_node.output[3:]):
            raise UnsupportedError("qk_matmul_output is asked for, but vkattn never stores the scores; leave it out")
        if (past_key is None) != (past_value is None) or (past_key is not None and nonpad_kv_seqlen is not None):
            raise InvalidArgumentError("past_key and past_value come together, and not with nonpad_kv_seqlen")
        q = _split_heads(Q, "Q", q_num_heads, "q_num_heads")
        present_key = _after(past_key, _split_heads(K, "K", kv_num_heads, "kv_num_heads"), "past_key")
        present_value = _after(past_value, _split_heads(V, "V", kv_num_heads, "kv_num_heads"), "past_value")

        keys = present_key.shape[2]
        q_offset: Any = 0 if past_key is None else past_key.shape[2]
        if nonpad_kv_seqlen is not None:
            q_offset = nonpad_kv_seqlen - q.shape[2]
        if attn_mask is not None and attn_mask.ndim:
            keys = min(keys, attn_mask.shape[-1])  # a short mask hides the keys after it
        if attn_mask is not None and attn_mask.dtype.kind in "iu":
            attn_mask = attn_mask.astype(np.float32)  # only bool masks select; the others are added
        k, v = present_key[:, :, :keys], present_value[:, :, :keys].astype(q.dtype, copy=False)

        flat = Q.ndim == 3
        y = attention(
            *(array.swapaxes(1, 2) if flat else array for array in (q, k, v)),
            mask=attn_mask,
            causal=bool(is_causal),
            scale=scale,
            q_offset=q_offset,
            kv_lens=None if nonpad_kv_seqlen is None else np.minimum(nonpad_kv_seqlen, keys),
            window=(_bound(left_window_size), _bound(right_window_size)),
            softcap=softcap if softcap and softcap > 0 else None,
            layout="bshd" if flat else "bhsd",
            kernel="portable" if keys < _FEWEST_MATRIX_KEYS else "auto",
        )
        return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3]) if flat else y, present_key, present_value


def _split_heads(array: HostArray, name: str, heads: int | None, attribute: str) -> HostArray:
    """[batch, heads, tokens, head size], from that or from [batch, tokens, heads × head size]."""
    if array.ndim == 4:
        return array
    if array.ndim != 3 or not heads or heads < 0 or array.shape[2] % heads:
        raise InvalidArgumentError(
            f"{name} has shape {array.shape} and {attribute} is {heads}; pass four axes, or three whose last it divides"
        )
    return array.reshape(*array.shape[:2], heads, array.shape[2] // heads).swapaxes(1, 2)


def _after(past: HostArray | None, new: HostArray, name: str) -> HostArray:
    if past is None:
        return new
    if past.ndim != 4 or (*past.shape[:2], past.shape[3]) != (*new.shape[:2], new.shape[3]):
        raise InvalidArgumentError(f"{name} has shape {past.shape}; only its third axis may differ from {new.shape}")
    return np.concatenate([past, new], axis=2)


def _bound(window_size: int | None) -> int | None:
    return None if window_size in (None, -1) else window_size
