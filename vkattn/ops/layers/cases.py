"""The cases of `vkattn check` for `multihead_attention`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn import reference
from vkattn.core.case import Case, Pairs, normal
from vkattn.dtypes import FLOAT32
from vkattn.ops.attention.plan.routes import attention_kernels
from vkattn.ops.layers.multihead import multihead_attention
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_BATCH, _HEADS = 2, 4


def cases(device: Device) -> Iterator[Case]:
    for route in (route for route in attention_kernels(device.capabilities) if route.startswith("cross")):
        for tokens in (12, 7):  # with packs of four queries, and without
            layer = partial(_multihead, route, tokens)
            yield Case("multihead_attention", f"{route}, {tokens} tokens", TOLERANCES[FLOAT32], layer)


def _multihead(route: str, tokens: int, device: Device) -> Pairs:
    x, weights = normal(FLOAT32, (_BATCH, tokens, 32), (4, 32, 32))
    weights /= 6
    named = dict(zip(("q_weight", "k_weight", "v_weight", "out_weight"), weights, strict=True))
    q, k, v = ((x.astype(np.float64) @ weight.T).reshape(_BATCH, tokens, _HEADS, -1) for weight in weights[:3])
    want = reference.attention(q, k, v, layout="bshd").reshape(x.shape) @ weights[3].T
    return [(multihead_attention(x, num_heads=_HEADS, kernel=route, device=device, **named), want)]
