"""The benchmark's element-wise functions, casts and norms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import vkattn
from vkattn import reference
from vkattn.bench.data import normal
from vkattn.bench.operands import Operands
from vkattn.bench.work import Stream
from vkattn.ops.layers import reference as exact
from vkattn.runtime.device import Device

_CHECKED_ROWS = 16
_EPS = 1e-5


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "swiglu": lambda gate, up: gate / (1 + np.exp(-gate)) * up,
    "gelu": lambda x: 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3))),
}


def stream_operands(device: Device, work: Stream, copies: int) -> Operands:
    shape = (work.rows, work.columns)
    arrays = [normal(seed, shape, work.dtype) for seed in range(work.inputs)]
    weight, bias = (normal(seed, shape[1:], work.dtype) for seed in (5, 6))
    inputs = [[vkattn.to_device(array, device) for array in arrays] for _ in range(copies)]
    outs = [vkattn.to_device(np.full(shape, np.nan, work.result_dtype), device) for _ in range(copies)]
    gain, shift = vkattn.to_device(weight, device), vkattn.to_device(bias, device)

    rows = np.linspace(0, work.rows - 1, _CHECKED_ROWS).astype(int)
    x, *others = (array[rows].astype(np.float64) for array in arrays)
    built_in: dict[str, tuple[Callable[..., Any], Any]] = {
        "cast": (lambda x, out: out.__setitem__(..., x), x),
        "rms_norm": (partial(vkattn.rms_norm, weight=gain, eps=_EPS), exact.rms_norm(x, weight, _EPS)),
        "layer_norm": (
            partial(vkattn.layer_norm, weight=gain, bias=shift, eps=_EPS),
            exact.layer_norm(x, weight, bias, _EPS),
        ),
    }
    formula = _ELEMENTWISE.get(work.function)
    function, known = (vkattn.elementwise(formula), formula(x, *others)) if formula else built_in[work.function]
    return Operands(
        lambda index: function(*inputs[index % copies], out=outs[index % copies]),
        outs[0],
        lambda: reference.relative_error(outs[0].numpy()[rows], known),
    )
