"""The cases of `vkattn check` for element-wise functions, copies, and the images of users' shaders."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from vkattn.core.arrays import to_device
from vkattn.core.case import Case, Pairs, normal
from vkattn.core.elementwise import elementwise, erf
from vkattn.core.images import Image
from vkattn.dtypes import BOOL, DEVICE_FLOATS, FLOAT16, FLOAT32, INT32, DType
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "exp, log, sqrt, power": lambda x: np.log(1 + np.exp(x)) + np.sqrt(abs(x)) + abs(x) ** 1.7,
    "tanh, sin, cos": lambda x: np.tanh(x) + np.sin(x * 4096) * np.cos(x),
    "// and %": lambda x: x // 0.25 + x % 0.375 + (x * 64).astype(INT32) // -7 % 5,
    "comparisons": lambda x: np.where((x > 0) & (x <= 1), np.minimum(x, 0.5), np.maximum(x, -1)),
}


def cases(device: Device) -> Iterator[Case]:
    for name, function in _FUNCTIONS.items():
        yield Case("elementwise", name, TOLERANCES[FLOAT32], partial(_function, function, function))
    yield Case("elementwise", "erf", TOLERANCES[FLOAT32], partial(_function, erf, np.vectorize(math.erf)))
    for dtype in (*DEVICE_FLOATS, INT32, BOOL):
        yield Case("copy", f"to {dtype}", 0, partial(_copy, dtype))
    if "storage_images" in device.capabilities.features:
        for dtype in (FLOAT32, FLOAT16):
            for channels in (1, 4):
                yield Case("Image", f"{dtype} × {channels}", 0, partial(_round_trip, dtype, channels))


def _function(function: Callable[[Any], Any], known: Callable[[Any], Any], device: Device) -> Pairs:
    (x,) = normal(FLOAT32, (5, 203))
    return [(elementwise(function)(x, device=device), known(x.astype(np.float64)))]


def _copy(dtype: DType, device: Device) -> Pairs:
    """Whole, and into a view whose neighbours share its words."""
    x = 50 * normal(FLOAT32, (7, 33))[0]
    source, want = to_device(x, device), x.astype(dtype)
    got = source.astype(dtype)
    got[1::2, 1::3], want[1::2, 1::3] = source[:3, :11], x[:3, :11]
    return [(got.numpy(), want)]


def _round_trip(dtype: DType, channels: int, device: Device) -> Pairs:
    [array] = normal(dtype, (3, 9, 11, channels))
    return [(Image(to_device(array, device)).numpy(), array)]
