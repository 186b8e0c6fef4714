"""Checks what a user binds to a shader, and gives the shader each tensor's elements in C order from index 0.

A tensor is bound where it is if it can be. Otherwise a copy is bound, and copied back if the shader writes it.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from vkattn.compiler.slots import Slot, Texels
from vkattn.compiler.user_module import UserModule
from vkattn.core.arrays import is_broadcast
from vkattn.core.copy import copy
from vkattn.core.images import Image, check_image_shape, copy_texels, image_for
from vkattn.core.launch import Bindable, TexelBuffer
from vkattn.core.shader_values import by_name, unknown
from vkattn.core.tensor import Tensor
from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT32, UINT32, DType
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integers import round_up
from vkattn.runtime import dispatcher
from vkattn.runtime.dispatcher import BufferRange, TexelFormat

# An unsigned element takes any dtype, as bits: that is how shaders/include reads 16-bit floats on every device.
_DTYPES: Mapping[str, tuple[DType, ...]] = {
    "float": (FLOAT32,),
    "float16_t": (FLOAT16,),
    "bfloat16_t": (BFLOAT16,),
    "int": (INT32, UINT32),
    "int16_t": (np.dtype(np.int16),),
    "int8_t": (np.dtype(np.int8),),
}


def checked_bindings(user: UserModule, given: object) -> dict[str, Tensor | Image]:
    """By each binding's own name. Those that the shader never touches may be left out, or be None."""
    shader = user.module.name
    bound: dict[str, Tensor | Image] = {}
    for key, value in by_name("bindings", given).items():
        slots = user.slots_by_name.get(key, [])
        if not slots:
            raise unknown(shader, "binding", key, (slot.name for slot in user.slots))
        if len(slots) > 1:
            names = " and ".join(slot.name for slot in slots)
            raise InvalidArgumentError(f"in {shader}, {key} could mean the bindings {names}; use those names")
        if slots[0].name in bound:
            raise InvalidArgumentError(f"the binding {slots[0].name} is given twice, once as {key}; pass it once")
        if isinstance(value, Tensor | Image):
            bound[slots[0].name] = value
        elif value is not None:
            raise InvalidArgumentError(
                f"the binding {key} is {type(value).__name__}; pass a Tensor, from vkattn.to_device"
            )
    missing = [binding.name for binding in user.module.bindings if binding.name not in bound]
    if missing:
        raise InvalidArgumentError(f"bindings lacks {', '.join(missing)}, which {shader} uses")
    return bound


class _Placed(NamedTuple):
    slot: Slot
    tensor: Tensor
    dense: Tensor  # `tensor`, or room for its copy
    image: dispatcher.Image | None = None

    @property
    def is_copied(self) -> bool:
        return self.dense is not self.tensor or self.image is not None


class Bindings:
    """The resources of one call. Making them checks them and allocates, but runs nothing."""

    def __init__(self, user: UserModule, bound: Mapping[str, Tensor | Image], least_bytes: Mapping[str, int]) -> None:
        self.resources: dict[str, Bindable] = {}
        self.nbytes: dict[str, int] = {}  # of each buffer, as the shader sees it
        self._placed: list[_Placed] = []
        for slot in user.slots:
            if slot.used:
                value = bound[slot.name]
                if isinstance(value, Image):
                    self.resources[slot.name] = _storage_of(slot, value)
                elif slot.texels is None:
                    self.resources[slot.name] = self._buffer(slot, value, least_bytes[slot.name])
                else:
                    self.resources[slot.name] = self._texels(slot, slot.texels, value)
        self._written = [placed for placed in self._placed if placed.slot.written]
        self._check_writes()

    def copy_in(self) -> None:
        """Outputs too, so that what the shader leaves unwritten stays as it was."""
        for slot, tensor, dense, image in self._placed:
            if dense is not tensor:
                copy(tensor, dense)
            if image is not None and slot.texels is not None:
                copy_texels(dense, image, slot.texels.axes, to_image=True)

    def copy_back(self) -> None:
        for slot, tensor, dense, image in self._written:
            if image is not None and slot.texels is not None:
                copy_texels(dense, image, slot.texels.axes, to_image=False)
            if dense is not tensor:
                copy(dense, tensor)

    def _buffer(self, slot: Slot, tensor: Tensor, least_bytes: int) -> BufferRange | None:
        elements = sorted({element for block in slot.blocks for element in block.elements})
        if not any(each.startswith("uint") or tensor.dtype in _DTYPES.get(each, ()) for each in elements):
            raise InvalidArgumentError(
                f"the binding {slot.name} is {tensor.dtype}, but the shader declares {' and '.join(elements)}; "
                "convert it, or declare uint to get its bits"
            )
        own_bytes = tensor.nbytes
        nbytes = self.nbytes[slot.name] = round_up(own_bytes, slot.granule)
        if nbytes < least_bytes:
            raise InvalidArgumentError(
                f"the binding {slot.name} has {own_bytes:,} bytes, but the shader declares {least_bytes:,}"
            )
        most = tensor.device.capabilities.limits.window_bytes
        if nbytes > most:
            raise UnsupportedError(f"{slot.name} has {nbytes:,} bytes; {tensor.device.name} binds at most {most:,}")
        if not nbytes:
            return None
        # The rest of a last word or vector must not be another tensor's.
        spills = nbytes > own_bytes and tensor.offset * tensor.dtype.itemsize + own_bytes < tensor.buffer.requested
        dense = self._place(slot, tensor, _can_be_bound(tensor) and not (spills and slot.written))
        return BufferRange(dense.buffer, dense.offset * dense.dtype.itemsize, nbytes)

    def _texels(self, slot: Slot, declared: Texels, tensor: Tensor) -> Bindable:
        what = f"the binding {slot.name}"
        if declared.axes == 1:
            if tensor.shape[-1:] not in ((1,), (4,)) or not tensor.size:
                raise InvalidArgumentError(f"{what} has shape {tensor.shape}; texels are a non-empty [..., 1 or 4]")
            texels = _texel_format(what, declared, tensor.dtype, tensor.shape[-1])
            return TexelBuffer(self._place(slot, tensor, _can_be_bound(tensor)), texels)
        check_image_shape(what, tensor.shape)
        texels = _texel_format(what, declared, tensor.dtype, tensor.shape[3])
        if texels.dtype.itemsize == 1:
            raise UnsupportedError(f"{what} is an image of 8-bit channels; use 16 or 32 bits, or a buffer")
        if declared.axes == 3:
            tensor.device.require(("sampled_images",), f"{what}, a 3-D image,")
        image = image_for(what, tensor, texels, declared.axes)
        self._place(slot, tensor, tensor.is_dense, image)
        return image

    def _place(self, slot: Slot, tensor: Tensor, in_place: bool, image: dispatcher.Image | None = None) -> Tensor:
        """The tensor, or room for its copy. Bindings of one view share a copy, as they would share its memory."""
        dense = tensor
        if not in_place:
            twins = (
                each.dense
                for each in self._placed
                if each.dense is not each.tensor and each.tensor.is_same_view(tensor)
            )
            twin = next(twins, None)
            dense = Tensor.empty(tensor.device, tensor.shape, tensor.dtype) if twin is None else twin
        self._placed.append(_Placed(slot, tensor, dense, image))
        return dense

    def _check_writes(self) -> None:
        for slot, tensor, dense, _ in self._written:
            if dense is not tensor and is_broadcast(tensor):
                raise InvalidArgumentError(f"the shader writes {slot.name}, which is broadcast; pass a copy of it")
        for one, other in itertools.combinations(self._written, 2):
            shared = one.dense is other.dense and one.image is other.image
            if (one.is_copied or other.is_copied) and not shared and one.tensor.overlaps(other.tensor):
                raise InvalidArgumentError(
                    f"the shader writes {one.slot.name} and {other.slot.name}, which overlap and cannot both be bound "
                    "where they are; pass tensors of their own"
                )


def _can_be_bound(tensor: Tensor) -> bool:
    alignment = max(tensor.device.capabilities.limits.buffer_alignment, 16)
    return tensor.offset * tensor.dtype.itemsize % alignment == 0 and tensor.is_dense


def _texel_format(what: str, declared: Texels, dtype: DType, channels: int) -> TexelFormat:
    """Unsigned texels take the bits of any dtype of their size."""
    bits = 8 * dtype.itemsize
    if (declared.is_float and dtype not in (FLOAT32, FLOAT16)) or declared.bits not in (None, bits):
        width = f"{declared.bits}-bit " if declared.bits else ""
        kind = "float" if declared.is_float else "unsigned"
        raise InvalidArgumentError(f"{what} is {dtype}, but the shader declares {width}{kind} texels")
    if declared.channels not in (None, channels):
        raise InvalidArgumentError(f"{what} has a last axis of {channels}, but its texels have {declared.channels}")
    return TexelFormat(dtype if declared.is_float else np.dtype(f"uint{bits}"), channels)


def _storage_of(slot: Slot, image: Image) -> dispatcher.Image:
    what, declared = f"the binding {slot.name}", slot.texels
    if declared is None or declared.axes == 1:
        raise InvalidArgumentError(f"{what} is an Image, but the shader declares a buffer; pass image.tensor()")
    texels = _texel_format(what, declared, image.dtype, image.shape[3])
    if (declared.axes, texels) != (image._axes, image._storage.format):
        raise InvalidArgumentError(
            f"{what} is a {image._axes}-D Image of {image._storage.format.dtype}, but the shader declares a "
            f"{declared.axes}-D image of {texels.dtype}; pass image.tensor()"
        )
    return image._storage
