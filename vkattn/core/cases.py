"""The cases of `vkattn check` for the images of users' shaders."""

from collections.abc import Iterator
from functools import partial

from vkattn.core.arrays import to_device
from vkattn.core.case import Case, Pairs, normal
from vkattn.core.images import Image
from vkattn.dtypes import FLOAT16, FLOAT32, DType
from vkattn.runtime.device import Device


def cases(device: Device) -> Iterator[Case]:
    if "storage_images" in device.capabilities.features:
        for dtype in (FLOAT32, FLOAT16):
            for channels in (1, 4):
                yield Case("Image", f"{dtype} × {channels}", 0, partial(_round_trip, dtype, channels))


def _round_trip(dtype: DType, channels: int, device: Device) -> Pairs:
    [array] = normal(dtype, (3, 9, 11, channels))
    return [(Image(to_device(array, device)).numpy(), array)]
