"""The GPUs that are compiled for."""

from typing import NamedTuple

from tools.vendors.mesa import ANV, HONEYKRISP, RADV, TURNIP, Driver


class GPU(NamedTuple):
    driver: Driver
    id: str  # as its shim takes it
    fragments: str | None = None  # a key of `fake_device.FRAGMENTS`, if it has cooperative matrices


GPUS = {
    "gcn4": GPU(RADV, "polaris10"),
    "vega-apu": GPU(RADV, "renoir"),
    "rdna2": GPU(RADV, "navi21"),
    "rdna2-apu": GPU(RADV, "vangogh"),
    "rdna3": GPU(RADV, "navi31", "rdna3"),
    "rdna3-apu": GPU(RADV, "phoenix", "rdna3"),
    "rdna4": GPU(RADV, "gfx1201", "rdna4"),
    "iris-xe": GPU(ANV, "9a49"),
    "meteor-lake": GPU(ANV, "7d55"),
    "arc-a770": GPU(ANV, "56a0", "intel"),
    "arc-b580": GPU(ANV, "e20b", "intel"),
    "lunar-lake": GPU(ANV, "64a0", "intel"),
    "panther-lake": GPU(ANV, "b080", "intel"),
    "adreno-750": GPU(TURNIP, "750"),
    "apple-m1": GPU(HONEYKRISP, ""),
}
