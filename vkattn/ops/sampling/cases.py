"""The cases of `vkattn check` for `sample`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vkattn.core.case import Case, Pairs, normal
from vkattn.dtypes import DEVICE_FLOATS, FLOAT32, DType
from vkattn.ops.sampling.api import sample
from vkattn.ops.sampling.reference import probabilities
from vkattn.runtime.device import Device

_DRAWS = 2048
_FREQUENCY_LIMIT = 0.15  # chance alone gives about √(tokens kept / draws), which is 0.06
_VOCABULARY = 50_001


def cases(device: Device) -> Iterator[Case]:
    for dtype in DEVICE_FLOATS:
        yield Case("sample", f"greedy, {dtype.name}", 0, partial(_greedy, dtype))
    yield Case("sample", "temperature", _FREQUENCY_LIMIT, partial(_frequencies, 8, None, None))
    yield Case("sample", "top_k and top_p", _FREQUENCY_LIMIT, partial(_frequencies, 40, 12, 0.7))
    yield Case("sample", "top_p of a long row", 0, _nucleus)


def _greedy(dtype: DType, device: Device) -> Pairs:
    (logits,) = normal(dtype, (3, _VOCABULARY))
    return [(sample(logits, temperature=0, device=device), logits.astype(FLOAT32).argmax(axis=-1))]


def _frequencies(vocabulary: int, top_k: int | None, top_p: float | None, device: Device) -> Pairs:
    (row,) = normal(FLOAT32, (vocabulary,))
    logits = np.broadcast_to(row, (_DRAWS, vocabulary))
    tokens = sample(logits, temperature=0.8, top_k=top_k, top_p=top_p, seed=0, device=device)
    return [(np.bincount(tokens, minlength=vocabulary) / _DRAWS, probabilities(row, 0.8, top_k, top_p))]


def _nucleus(device: Device) -> Pairs:
    """Hiding the other tokens beforehand must give the same draws."""
    (row,) = normal(FLOAT32, (_VOCABULARY,))
    hidden = np.where(probabilities(row, 0.5, None, 0.5) > 0, row, -np.inf)
    draw = partial(sample, temperature=0.5, seed=0, device=device)
    return [(draw(np.tile(row, (16, 1)), top_p=0.5), draw(np.tile(hidden, (16, 1))))]
