"""Checks attention's options against the shape of its scores, and puts them on the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vkattn.core.arguments import (
    MOST_TOKENS,
    as_integer,
    check_broadcast,
    flag,
    float_array,
    item_integers,
    number,
    softmax_scale,
)
from vkattn.core.arrays import Array, ArrayLike, as_array, resident, saturated, unexpanded, upload
from vkattn.core.copy import dense
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import BOOL, FLOAT32, FLOAT32_MAX, HOST_FLOATS, INT32, DType
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention.call import AttentionCall, Packing
from vkattn.ops.attention.functions import Traced, on_device
from vkattn.runtime.device import Device

_LEAST_SOFTCAP = 2.0**-120  # that the shaders can divide by; scores this small all weigh the same


class Sequences(NamedTuple):
    """The checked starts of packed sequences, which may still be on the host."""

    q_starts: Array
    key_starts: Array | None  # None with pages
    likely_keys: int

    def packing(self, device: Device, tokens: int) -> Packing:
        lengths = range(1, tokens + 1)
        if isinstance(self.q_starts, np.ndarray):
            known = np.diff(self.q_starts)
            lengths = range(int(known[known > 0].min()), int(known.max()) + 1)
        q_starts = key_starts = _table(self.q_starts, device, "cu_seqlens_q", INT32)
        assert q_starts is not None
        if self.key_starts is not self.q_starts:
            key_starts = _table(self.key_starts, device, "cu_seqlens_k", INT32)
        return Packing(q_starts, key_starts, self.q_starts.size - 1, tokens, lengths, self.likely_keys)


@dataclass(slots=True)
class Options:
    """Checked options. Their arrays may still be on the host."""

    mask: Array | None
    bias: Array | None
    causal: bool
    scale: float
    q_offset: int | Array | None
    kv_lens: Array | None
    window: tuple[int | None, int | None]
    softcap: float | None
    sinks: Array | None
    alibi_slopes: Array | None
    functions: Traced
    block_table: Array | None = None
    key_reference: Tensor | None = None
    sequences: Sequences | None = None

    def arrays(self) -> dict[str, object]:
        names = ("mask", "bias", "q_offset", "kv_lens", "sinks", "alibi_slopes", "block_table")
        starts = dict(zip(("cu_seqlens_q", "cu_seqlens_k"), self.sequences or (), strict=False))
        return starts | {name: getattr(self, name) for name in names} | self.functions.arrays()

    def call(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, keys: int) -> AttentionCall:
        device, scores = q.device, (*q.shape[:3], keys)

        def term(array: Array | None, name: str) -> Tensor | None:
            if isinstance(array, np.ndarray):
                array = saturated(unexpanded(array, dense_rows=False))
            return None if array is None else resident(array, device, name, dense_rows=False).broadcast_to(scores)

        return AttentionCall(
            device,
            q,
            k,
            v,
            out,
            self.scale,
            lse,
            term(self.mask, "mask"),
            term(self.bias, "bias"),
            self.causal,
            self.q_offset if isinstance(self.q_offset, int) else _table(self.q_offset, device, "q_offset", INT32),
            _table(self.kv_lens, device, "kv_lens", INT32),
            self.window,
            self.softcap,
            _table(self.sinks, device, "sinks", FLOAT32),
            _table(self.alibi_slopes, device, "alibi_slopes", FLOAT32),
            _table(self.block_table, device, "block_table", INT32),
            self.key_reference,
            on_device(self.functions.score_mod, device),
            on_device(self.functions.mask_mod, device),
            None if self.sequences is None else self.sequences.packing(device, q.shape[2]),
        )


def _table(array: Array | None, device: Device, name: str, dtype: DType) -> Tensor | None:
    if isinstance(array, np.ndarray):
        return upload(saturated(array).astype(dtype), device, name)
    return None if array is None else dense(array, dtype)


def check_options(
    scores: Shape,
    head_dim: int,
    *,
    mask: ArrayLike = None,
    bias: ArrayLike = None,
    causal: bool = False,
    scale: float | None = None,
    q_offset: ArrayLike = None,
    kv_lens: ArrayLike = None,
    window: Any = None,
    softcap: float | None = None,
    sinks: ArrayLike = None,
    alibi_slopes: ArrayLike = None,
    functions: Traced | None = None,
) -> Options:
    """`scores` is [B,H,Lq,Lk]."""
    batch, heads, queries, keys = scores
    if max(queries, keys) > MOST_TOKENS:
        raise UnsupportedError(f"q has {queries:,} tokens and k has {keys:,}; the most is {MOST_TOKENS:,}")
    return Options(
        mask=None if mask is None else _term(mask, "mask", scores),
        bias=None if bias is None else _term(bias, "bias", scores),
        causal=flag("causal", causal),
        scale=softmax_scale(scale, head_dim),
        q_offset=None if q_offset is None else _offsets(q_offset, batch),
        kv_lens=None if kv_lens is None else item_integers("kv_lens", kv_lens, batch, 0, keys),
        window=(None, None) if window is None else _window(window),
        softcap=None if softcap is None else _softcap(softcap),
        sinks=None if sinks is None else _per_head(sinks, "sinks", heads),
        alibi_slopes=None if alibi_slopes is None else _per_head(alibi_slopes, "alibi_slopes", heads, batch),
        functions=functions or Traced(None, None),
    )


def _offsets(value: ArrayLike, batch: int) -> int | Array:
    array = item_integers("q_offset", value, batch, -MOST_TOKENS, MOST_TOKENS)
    if isinstance(array, np.ndarray) and array.size and array.strides == (0,):
        return int(array[0])
    return array


def _softcap(value: object) -> float:
    if isinstance(value, bool) or (cap := number("softcap", value)) < 1 / FLOAT32_MAX:
        raise InvalidArgumentError(f"softcap is {value}; pass a positive number, or None for no cap")
    return max(cap, _LEAST_SOFTCAP)


def _window(window: Any) -> tuple[int | None, int | None]:
    if isinstance(window, tuple | list) and len(window) == 2:
        left, right = map(as_integer, window)
        if all(
            side is None if bound is None else bound >= 0 for side, bound in zip(window, (left, right), strict=True)
        ):
            return left, right
    raise InvalidArgumentError(f"window is {window!r}; pass (left, right), each at least 0 or None for no bound")


def _term(value: ArrayLike, name: str, scores: Shape) -> Array:
    array = float_array(name, value, is_mask=name == "mask")
    check_broadcast(name, array.shape, scores, "[B,H,Lq,Lk] =")
    return array


def _per_head(value: ArrayLike, name: str, heads: int, batch: int | None = None) -> Array:
    """With `batch`, each item may also have its own."""
    array = as_array(value, name)
    if array.shape not in ((heads,), (batch, heads)):
        either = "" if batch is None else f", or {(batch, heads)} for each item's own"
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}; pass one number for each of the {heads} heads{either}"
        )
    if array.dtype == BOOL or (isinstance(array, Tensor) and array.dtype not in HOST_FLOATS):
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass floats")
    return array
