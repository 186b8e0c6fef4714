"""vkattn as a subject of the benchmark."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import vkattn
from vkattn import reference
from vkattn.bench import limits, suite
from vkattn.bench.data import attention_data, normal
from vkattn.bench.forward import CompiledRunner
from vkattn.bench.functions import first_call_trial, flex_operands
from vkattn.bench.generation import DeviceCacheRunner
from vkattn.bench.inference import inference_trial
from vkattn.bench.operands import attention_operands, filled_cache, linear_operands
from vkattn.bench.packed import packed_operands
from vkattn.bench.sizes import Sizes
from vkattn.bench.streams import stream_operands
from vkattn.bench.subject import Subject, Trial, cold_caches
from vkattn.bench.timing import captured, repeated
from vkattn.bench.work import Attention, Flex, Forward, Generation, Inference, Limit, Linear, Packed, Step, Stream, Work
from vkattn.core.matrix_order import assume_unknown
from vkattn.errors import UnsupportedError
from vkattn.runtime.device import Device

# A step's cache grows by at most this many tokens, and is then cut back.
_STEPS = 64


def our_subjects(index: int, empty_folder: Path) -> list[Subject]:
    """On the device of this index. Cold caches are kept in `empty_folder`."""
    plain = functools.partial(OurRunner, index)
    return [
        Subject(suite.VKATTN, plain, processes=6),
        Subject(suite.UNKNOWN_LAYOUT, functools.partial(plain, unknown_layout=True), processes=2),
        Subject(suite.PORTABLE, functools.partial(plain, without=["cooperative_matrix"]), processes=2),
        Subject(suite.COLD, plain, cold_caches(str(empty_folder))),
        Subject(suite.NEW_FUNCTION, plain, cold_caches(str(empty_folder / "functions"))),
        Subject(suite.COMPILED, functools.partial(CompiledRunner, index), processes=3),
        Subject(suite.DEVICE_CACHE, functools.partial(DeviceCacheRunner, index)),
        Subject(suite.LIMIT, plain),
    ]


class OurRunner:
    def __init__(self, index: int, *, without: Sequence[str] = (), unknown_layout: bool = False) -> None:
        self._index, self._without, self._unknown_layout = index, without, unknown_layout
        self._devices: dict[Hashable, Device] = {}
        self._weights: defaultdict[Hashable, list[vkattn.QuantizedWeight]] = defaultdict(list)
        device = self._device()
        if unknown_layout:
            device.require(["cooperative_matrix"], "the variant for unknown fragment layouts")
        self.description = f"{device.name}, {device.capabilities.driver}, {device.backend} back end"

    def _device(self, key: Hashable = None) -> Device:
        if key not in self._devices:
            device = Device(self._index, without=self._without)
            self._devices[key] = assume_unknown(device) if self._unknown_layout else device
        return self._devices[key]

    def release(self) -> None:
        self._weights.clear()
        while self._devices:
            self._devices.popitem()[1].close()

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert not isinstance(work, Forward | Generation)  # those have runners of their own
        copies, calls = sizes.copies(work), sizes.calls(work)
        device = self._device()
        if isinstance(work, Limit):
            return [
                limits.plain_read(device, work, calls)
                if work.name == "plain read"
                else limits.matrix_units(device, work)
            ]
        if isinstance(work, Inference):
            return [inference_trial(self._device(work), work)]
        if isinstance(work, Step):
            return [_bare_submit(device, work) if work.kind.startswith("bare") else _step(device, work)]
        if isinstance(work, Flex) and work.first_call:
            return [first_call_trial(device, work)]
        if isinstance(work, Linear):
            operands = linear_operands(device, work, copies, self._weights[work.format, work.rows])
        elif isinstance(work, Stream):
            operands = stream_operands(device, work, copies)
        elif isinstance(work, Packed):
            operands = packed_operands(device, work, copies)
        elif isinstance(work, Flex):
            operands = flex_operands(device, work, copies)
        elif work.timing == "peak memory":
            # A peak belongs to a device, so this work gets its own.
            device, calls = self._device(work), 1
            operands = attention_operands(device, work, 1)
        elif work.timing == "device":
            operands = attention_operands(device, work, copies)
        else:
            return [_host_call(device, work)]
        run = captured(device, operands.call, calls)
        peak_bytes = None if device is self._device() else device.statistics().peak_bytes
        kernels = _kernels(device, operands.call)
        if self._unknown_layout and "coopmat" not in kernels:
            raise UnsupportedError(f'kernel="auto" chose {kernels}, and not the variant for unknown fragment layouts')
        return [Trial(run, calls, operands.error, kernels, peak_bytes)]


def _kernels(device: Device, call: Callable[[int], object]) -> str:
    with device.profile() as profile:
        call(0)
    return " + ".join(dict.fromkeys(record.kernel for record in profile.records))


def _host_call(device: Device, work: Attention) -> Trial:
    q, k, v, check = attention_data(work)
    results: list[Any] = []

    def call() -> None:
        results[:] = [vkattn.attention(q, k, v, causal=work.causal, device=device)]

    if work.timing != "first call":
        call()
    return Trial(repeated(call), 1, lambda: check(results[0]), once=work.timing == "first call")


def _bare_submit(device: Device, work: Step) -> Trial:
    round_trip = getattr(device.dispatcher, "round_trip", None)
    if round_trip is None:
        raise UnsupportedError(f"the {device.backend} back end has no bare submission")
    poll = work.kind == "bare submit and poll"
    return Trial(repeated(lambda: round_trip(poll)), 1, lambda: 0.0)


def _step(device: Device, work: Step) -> Trial:
    history, data = work.history, attention_data(work.history)
    cache = filled_cache(device, history, data, _STEPS)
    new = [normal(seed, data.k[:, :, :1].shape, history.dtype) for seed in (5, 6)]
    q, k, v, out = (vkattn.to_device(array, device) for array in (data.q, *new, np.full_like(data.q, np.nan)))

    def step() -> None:
        cache.append(k, v)
        cache.attend(q, out=out)

    launch: Callable[[], object] = step
    if work.kind == "replayed step":
        with device.capture() as graph:
            step()
        launch = graph.replay

    def step_and_wait() -> None:
        launch()
        device.synchronize()

    def run(rounds: int) -> float:
        seconds = 0.0
        for _ in range(rounds):
            cache.truncate(history.kv_len)
            device.synchronize()
            seconds += repeated(step_and_wait)(_STEPS)
        return seconds

    def error() -> float:
        whole = [np.concatenate([old, *[token] * _STEPS], 2) for old, token in zip((data.k, data.v), new, strict=True)]
        return reference.relative_error(out.numpy(), reference.attention(data.q, *whole))

    run(1)
    return Trial(run, _STEPS, error)
