"""ncnn's arrays: stacks of matrices, in buffers or images, with one or four rows in a texel."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, FLOAT32, FORMATS, DType
from vkattn.errors import UnsupportedError
from vkattn.integers import ceil_div
from vkattn.ports.ncnn.budget import SIDE
from vkattn.ports.ncnn.variants import HALF_PRECISIONS, PRECISIONS
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Image, TexelFormat


class Form(NamedTuple):
    """How a pipeline's arrays are held: the tags of its shaders' variants."""

    precision: str
    path: str  # "buffer", "image", or "storage_image" on a device without samplers

    @staticmethod
    def on(device: Device, precision: str, images: bool, what: str) -> Form:
        if not images:
            return Form(precision, "buffer")
        device.require(frozenset({"storage_images"}), what)
        return Form(precision, "image" if "sampled_images" in device.capabilities.features else "storage_image")

    def variant(self, kernel: str) -> str:
        return f"{kernel}.{self.precision}.{self.path}"

    def dtype(self, pack: int) -> DType:
        switches = PRECISIONS[self.precision]
        half = "PRECISION_FP16_STORAGE" in switches or (pack == 4 and "PRECISION_FP16_PACKED" in switches)
        return FLOAT16 if half else FLOAT32

    def image_side(self, device: Device) -> int | None:
        """The most texels along an axis, or None for buffers."""
        limits = device.capabilities.limits
        return {"image": limits.image_size_3d, "storage_image": limits.image_size_2d}.get(self.path)


@dataclass(frozen=True)
class Stack:
    """`count` matrices of `height` by `width` texels."""

    device: Device
    storage: Tensor | Image
    form: Form
    pack: int
    count: int
    height: int
    width: int
    planar: bool = False  # in an image, each matrix has a plane of its own; otherwise they follow one another in y

    @staticmethod
    def empty(device: Device, name: str, form: Form, pack: int, shape: tuple[int, ...], planar: bool = False) -> Stack:
        """Room for `shape`, which is [matrices, rows, columns] in elements."""
        count, rows, width = shape
        height, dtype = ceil_div(rows, pack), form.dtype(pack)
        storage: Tensor | Image
        if (side := form.image_side(device)) is None:
            storage = Tensor.empty(device, (count, height, width, pack), dtype)
        else:
            extent = (width, height, count) if planar and form.path == "image" else (width, count * height, 1)
            if max(extent) > side:
                raise UnsupportedError(
                    f"{name} needs an image of {' × '.join(map(str, extent))} texels; {device.name} allows {side:,} "
                    "along an axis. Use the buffer path"
                )
            if dtype == FLOAT16 and form.path == "storage_image":
                dtype = np.dtype(np.uint16)
            storage = device.create_image(extent, TexelFormat(dtype, pack))
        return Stack(device, storage, form, pack, count, height, width, planar)

    def holding(self, count: int, rows: int, columns: int) -> Stack:
        """The same storage, for as much or less."""
        return replace(self, count=count, height=ceil_div(rows, self.pack), width=columns)

    def fill(self, array: Tensor, *, group: int = 1, scale: float = 1.0) -> Stack:
        """Copy `array` × `scale` in, with zeros beyond it. `group` matrices in a row take the same head.

        `array` is [items, heads, rows, columns], or [items, heads, height, pack, columns], of any strides.
        """
        self._repack("cross_pack", array, group, scale)
        return self

    def copy_to(self, array: Tensor) -> None:
        """The reverse of `fill`."""
        self._repack("cross_unpack", array, 1, 1.0)

    def _repack(self, kernel: str, array: Tensor, group: int, scale: float) -> None:
        precision = "fp32" if self.form.dtype(self.pack) == FLOAT32 else HALF_PRECISIONS[self.pack]
        variant = Form(precision, self.form.path).variant(f"{kernel}{self.pack}")
        split_rows = array.ndim == 5
        push = {
            "width": self.width,
            "height": self.height,
            "plane_height": self.height if self.planar else self.count * self.height,
            "heads": self.count // array.shape[0],
            "group": group,
            "rows": array.shape[2] * (self.pack if split_rows else 1),
            "columns": array.shape[-1],
            "item_stride": array.strides[0],
            "head_stride": array.strides[1],
            "row_stride": array.strides[-2],
            "row_group_stride": array.strides[2] * (1 if split_rows else self.pack),
            "column_stride": array.strides[-1],
        }
        launch(
            self.device,
            specialize(variant, {"FORMAT": FORMATS[array.dtype]}),
            (ceil_div(self.width, SIDE), ceil_div(self.height, SIDE), self.count),
            {"array": array, "stack": self.storage},
            # The stride of an axis of one element is never used, and may not fit in 32 bits.
            {name: value % 2**31 for name, value in push.items()} | {"scale": scale},
            loops=self.pack + 1,
            work=16 * self.count * self.height * self.width * self.pack,
        )
