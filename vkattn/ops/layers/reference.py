"""The layers in NumPy float64, only ever to compare with."""

from typing import Any

import numpy as np

from vkattn.dtypes import HostArray


def _exact(array: Any) -> HostArray:
    return np.asarray(array).astype(np.float64)


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> HostArray:
    values = _exact(x)
    normalized: HostArray = values / np.sqrt((values * values).mean(axis=-1, keepdims=True) + eps)
    return normalized if weight is None else normalized * _exact(weight)


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> HostArray:
    values = _exact(x)
    normalized = rms_norm(values - values.mean(axis=-1, keepdims=True), weight, eps)
    return normalized if bias is None else normalized + _exact(bias)


def rope(
    x: Any,
    positions: Any,
    *,
    base: float = 10000.0,
    frequencies: Any = None,
    interleaved: bool = False,
    layout: str = "bhsd",
) -> HostArray:
    values = _exact(x)
    head_dim = values.shape[-1]
    speeds = base ** (-2 * np.arange(head_dim // 2) / head_dim) if frequencies is None else _exact(frequencies)
    angles = np.expand_dims(np.atleast_2d(_exact(positions)), layout.index("h"))[..., None] * speeds
    pairs = np.arange(len(speeds))
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (values[..., first] + 1j * values[..., second]) * np.exp(1j * angles)
    values[..., first], values[..., second] = turned.real, turned.imag
    return values
