"""Images for users' shaders, and the copies between them and tensors."""

from __future__ import annotations

import numpy as np

from vkattn.core.copy import dense
from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.variants import image_copy_variant
from vkattn.dtypes import FLOAT16, FLOAT32, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.runtime import dispatcher
from vkattn.runtime.dispatcher import TexelFormat

_SIDE = 8  # of a workgroup of shaders/core/image_copy.comp


class Image:
    """A copy of a float32 or float16 tensor [planes, rows, columns, 1 or 4] in an image, with one texel to a column.

    A `Shader` on the image path takes it in place of a `Tensor`, and then copies nothing.
    """

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor):
            raise InvalidArgumentError(f"tensor is {type(tensor).__name__}; pass a Tensor, from vkattn.to_device")
        if tensor.dtype not in (FLOAT32, FLOAT16):
            raise InvalidArgumentError(f"tensor is {tensor.dtype}; an Image holds float32 or float16")
        check_image_shape("tensor", tensor.shape)
        self.device, self.shape, self.dtype = tensor.device, tensor.shape, tensor.dtype
        # The forms of shaders/include/access.glsl.
        self._axes = 3 if "sampled_images" in self.device.capabilities.features else 2
        channel = np.dtype(np.uint16) if self._axes == 2 and self.dtype == FLOAT16 else self.dtype
        with self.device.operation():
            self._storage = image_for("an Image", tensor, TexelFormat(channel, self.shape[3]), self._axes)
            copy_texels(tensor if tensor.is_dense else dense(tensor), self._storage, self._axes, to_image=True)

    def tensor(self) -> Tensor:
        """A copy, made on the device."""
        with self.device.operation():
            result = Tensor.empty(self.device, self.shape, self.dtype)
            copy_texels(result, self._storage, self._axes, to_image=False)
        return result

    def numpy(self) -> HostArray:
        return self.tensor().numpy()

    def __repr__(self) -> str:
        return f"Image(shape={self.shape}, dtype={self.dtype.name}, device={self.device.name!r})"


def check_image_shape(name: str, shape: Shape) -> None:
    if len(shape) != 4 or shape[3] not in (1, 4) or 0 in shape:
        raise InvalidArgumentError(f"{name} has shape {shape}; an image is a non-empty [planes, rows, columns, 1 or 4]")


def image_for(what: str, tensor: Tensor, texels: TexelFormat, axes: int) -> dispatcher.Image:
    """An image of the tensor's size, with any contents."""
    planes, rows, columns, _ = tensor.shape
    tensor.device.require(("storage_images",), what)
    return tensor.device.create_image((columns, rows, planes), texels, flat=axes == 2)


def copy_texels(tensor: Tensor, image: dispatcher.Image, axes: int, *, to_image: bool) -> None:
    """Move the bits of a dense tensor into an image of its size, or back."""
    planes, rows, columns, channels = tensor.shape
    channel = image.format.dtype
    variant = image_copy_variant(channel.kind == "f", 8 * channel.itemsize, channels, axes)
    launch(
        tensor.device,
        specialize(variant.name, {"TO_IMAGE": to_image}),
        (ceil_div(columns, _SIDE), ceil_div(rows, _SIDE), planes),
        {"array": tensor, "image": image},
        {"columns": columns, "rows": rows},
        loops=2 * channels,
        work=16 * tensor.size,
    )
