"""The distribution that `sample` draws from, in NumPy float64, only ever to compare with."""

import numpy as np

from vkattn.dtypes import HostArray


def probabilities(
    logits: HostArray, temperature: float = 1.0, top_k: int | None = None, top_p: float | None = None
) -> HostArray:
    """Of one row, which has a finite logit and no NaN."""
    logits = logits.astype(np.float64)
    descending = np.sort(logits)[::-1]
    descending = descending[descending >= descending[:top_k][-1]]
    if top_p is not None:
        sums = np.exp((descending - descending[0]) / temperature).cumsum()
        descending = descending[: np.searchsorted(sums, top_p * sums[-1]) + 1]
    weights: HostArray = np.where(logits >= descending[-1], np.exp((logits - descending[0]) / temperature), 0)
    weights /= weights.sum()
    return weights
