"""Translates flash-attn's options into those of `attention`, and results back."""

import math
from typing import Any

import numpy as np

from vkattn import InvalidArgumentError, elementwise
from vkattn.core.arguments import as_integer, flag, float_array, number
from vkattn.core.arrays import Array, ArrayLike

_PLUS_INFINITY_IF_EMPTY = elementwise(lambda lse: np.where(lse == -math.inf, math.inf, lse))


def options_of(
    softmax_scale: object, causal: object, window_size: Any, softcap: object, alibi_slopes: ArrayLike
) -> dict[str, Any]:
    """A negative side of the window is no bound, and a softcap of 0 or less is none."""
    try:
        sides = [as_integer(side) for side in window_size]
    except TypeError:
        sides = []
    if len(sides) != 2 or None in sides:
        raise InvalidArgumentError(f"window_size is {window_size!r}; pass (left, right), with -1 for no bound")
    window = tuple(None if side is None or side < 0 else side for side in sides)
    cap = number("softcap", softcap)
    return {
        "scale": None if softmax_scale is None else number("softmax_scale", softmax_scale),
        "causal": flag("causal", causal),
        "window": None if window == (None, None) else window,
        "softcap": cap if cap > 0 else None,
        "alibi_slopes": alibi_slopes,
        "layout": "bshd",
    }


def with_axes(name: str, value: ArrayLike, *axes: str | int) -> Array:
    """A float array with these axes, of which the numbers are sizes."""
    array = float_array(name, value)
    sizes = zip(array.shape, axes, strict=False)
    if array.ndim != len(axes) or any(isinstance(axis, int) and size != axis for size, axis in sizes):
        raise InvalidArgumentError(f"{name} has shape {array.shape}; pass [{', '.join(map(str, axes))}]")
    return array


def flash_lse(lse: ArrayLike) -> ArrayLike:
    """flash-attn gives +∞ for a query that sees no key."""
    return _PLUS_INFINITY_IF_EMPTY(lse)
