"""Checks attention's options against the shape of its scores, and puts them on the device."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from vkattn.core.arrays import Array, ArrayLike, as_array, resident, unexpanded, upload
from vkattn.core.copy import dense
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import BOOL, FLOAT32, FLOAT64, HOST_FLOATS, INT32
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.ops.attention.call import AttentionCall

MOST_TOKENS = 2**28  # positions and their differences then fit 32-bit integers
_FLOAT32_MAX = float(np.finfo(np.float32).max)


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
    block_table: Array | None = None

    def arrays(self) -> dict[str, object]:
        names = ("mask", "bias", "q_offset", "kv_lens", "sinks", "alibi_slopes", "block_table")
        return {name: getattr(self, name) for name in names}

    def call(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None, keys: int) -> AttentionCall:
        device, scores = q.device, (*q.shape[:3], keys)

        def term(array: Array | None, name: str) -> Tensor | None:
            if isinstance(array, np.ndarray) and array.dtype == FLOAT64:  # finite values must stay finite
                array = unexpanded(array, dense_rows=False)
                array = np.where(np.isinf(array), array, np.clip(array, -_FLOAT32_MAX, _FLOAT32_MAX))
            return None if array is None else resident(array, device, name, dense_rows=False).broadcast_to(scores)

        def table(array: Array | None, name: str, dtype: Any) -> Tensor | None:
            if isinstance(array, np.ndarray):
                return upload(array.astype(dtype), device, name)
            return array and dense(array, dtype)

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
            self.q_offset if isinstance(self.q_offset, int) else table(self.q_offset, "q_offset", INT32),
            table(self.kv_lens, "kv_lens", INT32),
            self.window,
            self.softcap,
            table(self.sinks, "sinks", FLOAT32),
            table(self.alibi_slopes, "alibi_slopes", FLOAT32),
            table(self.block_table, "block_table", INT32),
        )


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
) -> Options:
    """`scores` is [B,H,Lq,Lk]."""
    batch, heads, queries, keys = scores
    if max(queries, keys) > MOST_TOKENS:
        raise UnsupportedError(f"q has {queries:,} tokens and k has {keys:,}; the most is {MOST_TOKENS:,}")
    if softcap is not None and (softcap := _number(softcap, "softcap")) < 1 / _FLOAT32_MAX:
        raise InvalidArgumentError(f"softcap is {softcap}; pass a positive number, or None for no cap")
    return Options(
        mask=None if mask is None else _term(mask, "mask", scores),
        bias=None if bias is None else _term(bias, "bias", scores),
        causal=check_flag(causal, "causal"),
        scale=head_dim**-0.5 if scale is None else _number(scale, "scale"),
        q_offset=None if q_offset is None else _offsets(q_offset, batch),
        kv_lens=None if kv_lens is None else check_integers(kv_lens, "kv_lens", batch, 0, keys),
        window=(None, None) if window is None else _window(window),
        softcap=softcap,
        sinks=None if sinks is None else _per_head(sinks, "sinks", heads),
        alibi_slopes=None if alibi_slopes is None else _per_head(alibi_slopes, "alibi_slopes", heads),
    )


def check_flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise InvalidArgumentError(f"{name} is {value!r}; pass True or False")
    return bool(value)


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_integers(value: ArrayLike, name: str, batch: int, low: int, high: int) -> Array:
    """One integer per item, or one for all. Those on the device cannot be seen from here: the shaders clamp them."""
    array = as_array(value, name)
    if array.size and (array.dtype != INT32 if isinstance(array, Tensor) else array.dtype.kind not in "iu"):
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass integers (int32 on the device)")
    if array.shape not in ((batch,), ()):
        raise InvalidArgumentError(f"{name} has shape {array.shape}; pass one integer for each of the {batch} items")
    if isinstance(array, Tensor):
        return array if array.ndim else array.broadcast_to((batch,))
    if array.size and not low <= int(array.min()) <= int(array.max()) <= high:
        wrong = array.min() if int(array.min()) < low else array.max()
        raise InvalidArgumentError(f"{name} holds {wrong}; each must be from {low:,} to {high:,}")
    return np.broadcast_to(array, (batch,))


def _offsets(value: ArrayLike, batch: int) -> int | Array:
    array = check_integers(value, "q_offset", batch, -MOST_TOKENS, MOST_TOKENS)
    if isinstance(array, np.ndarray) and array.size and array.strides == (0,):
        return int(array[0])
    return array


def _number(value: Any, name: str) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) <= _FLOAT32_MAX:
        raise InvalidArgumentError(f"{name} is {value!r}; pass a finite number")
    return number


def _window(window: Any) -> tuple[int | None, int | None]:
    sides = window if isinstance(window, tuple | list) else ()
    if len(sides) != 2 or not all(side is None or (is_integer(side) and side >= 0) for side in sides):
        raise InvalidArgumentError(f"window is {window!r}; pass (left, right), each at least 0 or None for no bound")
    left, right = (None if side is None else int(side) for side in sides)
    return left, right


def _term(value: ArrayLike, name: str, scores: Shape) -> Array:
    array = as_array(value, name)
    if array.dtype not in HOST_FLOATS and (name != "mask" or array.dtype != BOOL):
        wanted = "bool (True attends) or float (added to the scores)" if name == "mask" else "a float array"
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass {wanted}")
    pairs = zip(reversed(array.shape), reversed(scores), strict=False)
    if array.ndim > 4 or any(size not in (1, wanted) for size, wanted in pairs):
        raise InvalidArgumentError(
            f"{name} has shape {array.shape}, which does not broadcast to [B,H,Lq,Lk] = {scores}"
        )
    return array


def _per_head(value: ArrayLike, name: str, heads: int) -> Array:
    array = as_array(value, name)
    if array.shape != (heads,):
        raise InvalidArgumentError(f"{name} has shape {array.shape}; pass one number for each of the {heads} heads")
    if array.dtype == BOOL or (isinstance(array, Tensor) and array.dtype not in HOST_FLOATS):
        raise InvalidArgumentError(f"{name} is {array.dtype}; pass floats")
    return array
