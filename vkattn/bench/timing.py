"""One way to time everything: many calls back to back, on a device whose clock is already up."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vkattn.integers import round_up
from vkattn.runtime.device import Device

# Does its work this many times over, waits for it, and returns the seconds taken.
Run = Callable[[int], float]
# Makes call number i, on Tensors. It picks its copy of the inputs by i.
Call = Callable[[int], object]

_IDLE_SECONDS = 0.05
_SAMPLES = 5


class Pace(NamedTuple):
    """Seconds to spend."""

    cold: float  # warming a device that has been idle, and has lowered its clock
    warm: float  # warming a busy device to the next work
    sample: float


GPU_PACE = Pace(1.0, 0.1, 0.03)
SOFTWARE_PACE = Pace(0.0, 0.0, 0.005)


class Clock:
    """Knows how long the device has been idle, and so how long to warm it."""

    def __init__(self, pace: Pace) -> None:
        self.pace = pace
        self._busy_until = -math.inf

    def mark_busy(self) -> None:
        self._busy_until = time.monotonic()

    def warm_seconds(self) -> float:
        return self.pace.warm if time.monotonic() - self._busy_until < _IDLE_SECONDS else self.pace.cold


def pace_for(device_type: str) -> Pace:
    return SOFTWARE_PACE if device_type == "software" else GPU_PACE


def sample(run: Run, warm_seconds: float, sample_seconds: float) -> list[float]:
    """Warm up, and then take a few samples of the seconds that one round of `run` takes."""
    rounds, spent = 1, 0.0
    while not spent or spent < warm_seconds:
        seconds = max(run(rounds), 1e-9)
        spent += seconds
        rounds = min(math.ceil(sample_seconds * rounds / seconds), 64 * rounds)
    samples: list[float] = []
    while len(samples) < 3 or (len(samples) < _SAMPLES and sum(samples) < 0.5):
        samples.append(run(rounds) / rounds)
    return samples


def repeated(launch: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Run:
    """A `Run` that launches every round and waits once."""

    def run(rounds: int) -> float:
        start = time.perf_counter()
        for _ in range(rounds):
            launch()
        wait()
        return time.perf_counter() - start

    return run


def captured(device: Device, call: Call, calls: int) -> Run:
    """A `Run` whose round is a graph of `calls` calls. It has run once, so its pipelines are compiled."""
    with device.capture() as graph:
        for index in range(calls):
            call(index)
            graph.barrier()  # or else calls that share no output would overlap, and seem faster than one is
    run = repeated(graph.replay, device.synchronize)
    run(1)
    return run


def time_calls(device: Device, candidates: Sequence[Call], *, copies: int = 1) -> list[float]:
    """The device seconds of one call of each candidate, each rotating through `copies` copies of its inputs.

    All are compiled first and then timed without a pause, so the device is warmed only once.
    """
    graphs = []
    for call in candidates:
        run, calls = captured(device, call, copies), copies
        # A graph of a few milliseconds hides the cost of submitting it.
        wanted = round_up(min(int(3e-3 * copies / run(1)), 128), copies)
        if wanted > calls:
            run, calls = captured(device, call, wanted), wanted
        graphs.append((run, calls))
    clock = device.memo("benchmark clock", lambda: Clock(pace_for(device.capabilities.type)))
    seconds = []
    for run, calls in graphs:
        seconds.append(statistics.median(sample(run, clock.warm_seconds(), clock.pace.sample)) / calls)
        clock.mark_busy()
    return seconds
