"""What the compilers' statistics must meet."""

from collections.abc import Iterator, Sequence
from typing import Any

from tools.vendors.gpus import GPUS
from tools.vendors.mesa import ANV

Pipeline = dict[str, Any]  # as `fake_device.compiled` gives it, with its "work"

WORK = ("prefill-64", "prefill-128", "prefill-256", "prefill-fp32", "decode", "linear-1", "linear-512", "token")
UNTIMED_WORK = ("prefill-256", "token")  # which MOST_SECONDS does not count
MOST_SECONDS = 10
LOOP_WORK = "prefill-128"
MOST_PER_PRODUCT = {"rdna3": 16, "rdna3-apu": 16, "rdna4": 11}  # instructions in the tightest loop of LOOP_WORK
_MOST_INTEL_SPILLS = 50
_MOST_SPILLS_AT_256 = {"rdna3": 38, "rdna3-apu": 38}


def seconds(pipelines: Sequence[Pipeline]) -> float:
    return sum(pipeline["seconds"] for pipeline in pipelines if pipeline["work"] not in UNTIMED_WORK)


def misses(gpu: str, pipelines: Sequence[Pipeline], per_product: float | None) -> Iterator[str]:
    for pipeline in pipelines:
        most, spills = _most_spills(gpu, pipeline["work"]), pipeline["spills"]
        if spills is None:
            yield f"the driver gives no count of spills for {pipeline['shader']}"
        elif most is not None and spills > most:
            yield f"{pipeline['shader']} has {spills} spills in {pipeline['work']}; the most is {most}"
    if seconds(pipelines) > MOST_SECONDS:
        yield f"compiling takes {seconds(pipelines):.1f} s; the most is {MOST_SECONDS}"
    if per_product is not None and per_product > MOST_PER_PRODUCT[gpu]:
        yield f"the prefill loop has {per_product:.1f} instructions per product; the most is {MOST_PER_PRODUCT[gpu]}"


def _most_spills(gpu: str, work: str) -> int | None:
    if GPUS[gpu].driver == ANV:
        return None if work == "prefill-256" else _MOST_INTEL_SPILLS
    return _MOST_SPILLS_AT_256.get(gpu, 0) if work == "prefill-256" else 0
