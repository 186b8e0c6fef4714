"""Tries the planners' candidates on the benchmark's works, and stores the fastest that is right on all of them."""

import functools
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from vkattn.bench.data import tolerance
from vkattn.bench.operands import Operands, attention_operands, linear_operands
from vkattn.bench.sizes import Sizes
from vkattn.bench.timing import time_calls
from vkattn.bench.work import Attention, Linear, Work
from vkattn.core import tuning
from vkattn.core.copy import fill
from vkattn.core.tensor import Tensor
from vkattn.core.tuning import Choice
from vkattn.dtypes import FLOAT32
from vkattn.errors import UnsupportedError
from vkattn.ops.attention import routing
from vkattn.ops.linear import routing as linear
from vkattn.ops.linear.plan.tilings import LinearProblem
from vkattn.runtime.device import Device

# A smaller gain over the default may be noise.
_WORTHWHILE = 1.02


def tune_works(device: Device, works: Sequence[Work], sizes: Sizes, say: Callable[[str], object]) -> dict[str, Choice]:
    """Returns what it stored, by key."""
    problems: dict[str, tuple[list[Choice], list[Attention | Linear]]] = {}
    for work in works:
        if isinstance(work, Attention | Linear) and _is_plain(work):
            key, choices = candidates(device, work)
            problems.setdefault(key, (choices, []))[1].append(work)
    stored = {}
    for number, (key, (choices, sharing)) in enumerate(problems.items(), 1):
        say(f"[{number}/{len(problems)}] {key}: {len(choices)} candidates")
        try:
            seconds = _time_right_choices(device, key, choices, sharing, sizes)
        except UnsupportedError as error:
            say(f"  skipped: {error}")
            continue
        if not seconds:
            say("  none is right, so nothing is stored")
            continue
        best = min(seconds, key=seconds.__getitem__)
        gain = seconds[0] / seconds[best] if 0 in seconds else None
        stored[key] = choices[0 if gain is not None and gain < _WORTHWHILE else best]
        tuning.store(device, key, stored[key])
        how = "the default is wrong" if gain is None else f"{gain:.2f}× the default"
        say(f"  {len(seconds)} right; stored {stored[key]}: {'the default' if stored[key] is choices[0] else how}")
    return stored


def _is_plain(work: Attention | Linear) -> bool:
    """Options share the plain case's tiles, and the ports have none to choose."""
    if isinstance(work, Linear):
        return work.kernel == "auto"
    shape = work.batch, work.heads, work.kv_heads, work.q_len, work.kv_len, work.head_dim
    return work.keys in ("tensor", "cache") and work == Attention(*shape, work.causal, work.dtype, keys=work.keys)


def candidates(device: Device, work: Attention | Linear) -> tuple[str, list[Choice]]:
    """The key, and the choices with the default first."""
    if isinstance(work, Linear):
        problem = LinearProblem(work.format, work.rows, work.depth, work.tokens, FLOAT32)
        return linear.candidates(device, problem)
    q = Tensor.empty(device, (work.batch, work.heads, work.q_len, work.head_dim), np.dtype(work.dtype))
    k = Tensor.empty(device, (work.batch, work.kv_heads, work.kv_len, work.head_dim), q.dtype)
    return routing.candidates(q, k, k)


def _time_right_choices(
    device: Device, key: str, choices: Sequence[Choice], works: Sequence[Attention | Linear], sizes: Sizes
) -> dict[int, float]:
    """By the index of each right choice, the geometric mean of its seconds."""
    times: dict[int, list[float]] = {index: [] for index in range(len(choices))}
    for work in works:
        copies = sizes.copies(work)
        if isinstance(work, Linear):
            operands = linear_operands(device, work, copies, [])
        else:
            operands = attention_operands(device, work, copies)
        offered = candidates(device, work)[1]
        calls = {index: functools.partial(call_with, operands, key, choices[index]) for index in times}
        right = [i for i in times if choices[i] in offered and _is_right(operands, calls[i], tolerance(work))]
        measured = time_calls(device, [calls[index] for index in right], copies=copies)
        times = {index: [*times[index], seconds] for index, seconds in zip(right, measured, strict=True)}
    return {index: statistics.geometric_mean(seconds) for index, seconds in times.items()}


def call_with(operands: Operands, key: str, choice: Choice, index: int) -> None:
    with tuning.trying(operands.out.device, key, choice):
        operands.call(index)


def _is_right(operands: Operands, call: Callable[[int], None], allowed: float) -> bool:
    fill(operands.out, np.nan)
    try:
        call(0)
    except UnsupportedError:
        return False
    return operands.error() <= allowed
