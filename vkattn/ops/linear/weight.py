"""A weight matrix that stays quantized on a device."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vkattn.core.arrays import DeviceLike, common_device
from vkattn.core.host_arrays import host_array, is_torch
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import HostArray
from vkattn.errors import ArgumentTypeError, InvalidArgumentError, OutOfMemoryError
from vkattn.integers import ceil_div, spans
from vkattn.ops.linear.formats import BLOCK_FORMATS, FLOAT_FORMATS, QUAD, BlockFormat
from vkattn.ops.linear.packed import PackedRows
from vkattn.ops.linear.plan.plans import band_rows, piece_rows
from vkattn.ops.linear.repack import empty_rows, rehearse_repack, repack, rows_among
from vkattn.runtime.device import Device


class QuantizedWeight:
    """An [out, in] matrix for `linear`, in a GGUF format. Make one with `from_bytes`, `from_parts` or `from_gguf`.

    `shape`, `format`, `device` and `nbytes` are public. `pieces` are consecutive rows, each in a buffer of its own.
    """

    __slots__ = ("__weakref__", "device", "format", "pieces", "shape")

    def __init__(self, pieces: tuple[PackedRows, ...]) -> None:
        if not (isinstance(pieces, tuple) and pieces and isinstance(pieces[0], PackedRows)):
            raise ArgumentTypeError("a QuantizedWeight is made by QuantizedWeight.from_bytes or from_gguf")
        self.pieces = pieces
        self.shape = (sum(piece.rows for piece in pieces), pieces[0].depth)
        self.format = pieces[0].format.name
        self.device = pieces[0].records.device

    @classmethod
    @torch_guarded
    def from_bytes(
        cls, data: Any, shape: Sequence[int], format: str, device: DeviceLike | None = None
    ) -> QuantizedWeight:
        """Load rows as a GGUF file holds them.

        `data` is bytes, or an array whose bytes in C order are meant; it is free on return. An array of floats must
        have the format's own type. `shape` is (out, in), and `format` is "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
        "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16", "BF16" or "F32".
        """
        block_format = _block_format(format)
        rows, depth = _matrix_shape(shape, block_format)
        array = _array_of(data)
        _check_elements(array, block_format, (rows, depth))
        row_bytes = block_format.row_bytes(depth)
        if array.nbytes != rows * row_bytes:
            raise InvalidArgumentError(
                f"data has a length of {array.nbytes:,} bytes, but {block_format.name} weights of shape "
                f"{(rows, depth)} take {rows * row_bytes:,}; check the shape and the format"
            )
        return cls(_load([array], [rows], depth, block_format, common_device(device, {})))

    @classmethod
    @torch_guarded
    def from_parts(
        cls, parts: Sequence[Any], shape: Sequence[int], format: str, device: DeviceLike | None = None
    ) -> QuantizedWeight:
        """As `from_bytes` of the concatenated `parts`, each of which holds whole rows, with no copy on the host."""
        block_format = _block_format(format)
        rows, depth = _matrix_shape(shape, block_format)
        if not isinstance(parts, list | tuple):
            raise ArgumentTypeError(f"parts is {type(parts).__name__}; pass a list of what from_bytes takes as data")
        arrays, row_bytes = [_array_of(part) for part in parts], block_format.row_bytes(depth)
        heights = [array.nbytes // row_bytes for array in arrays]
        for array, height in zip(arrays, heights, strict=True):
            _check_elements(array, block_format, (height, depth))
        if sum(heights) != rows or any(array.nbytes % row_bytes or not array.size for array in arrays):
            raise InvalidArgumentError(
                f"parts have lengths of {[array.nbytes for array in arrays]} bytes, but each must be one or more "
                f"{block_format.name} rows of {row_bytes:,} bytes, {rows:,} in all; check the shape and the format"
            )
        return cls(_load(arrays, heights, depth, block_format, common_device(device, {})))

    @classmethod
    def empty(cls, shape: Sequence[int], format: str, device: DeviceLike | None = None) -> QuantizedWeight:
        """One of undefined values. In `precompile()` it stands in for a weight that is not loaded yet."""
        block_format = _block_format(format)
        rows, depth = _matrix_shape(shape, block_format)
        pieces = tuple(_allocate(rows, depth, block_format, common_device(device, {})).values())
        rehearse_repack(pieces[0])
        return cls(pieces)

    @classmethod
    def from_gguf(cls, tensor: Any, device: DeviceLike | None = None) -> QuantizedWeight:
        """Load one of the `tensors` of a `gguf.GGUFReader`."""
        try:
            name, data, format, sizes = tensor.name, tensor.data, tensor.tensor_type.name, list(map(int, tensor.shape))
        except AttributeError:
            raise InvalidArgumentError(
                f"tensor is {type(tensor).__name__}; pass an item of gguf.GGUFReader(path).tensors"
            ) from None
        while len(sizes) > 2 and sizes[-1] == 1:
            sizes.pop()
        try:
            # The reader gives the other formats as bytes, which have no byte order to go by.
            if not np.asarray(tensor.shape).dtype.isnative and _block_format(format).name not in ("F16", "F32"):
                raise InvalidArgumentError("its blocks are big-endian; convert the file with gguf-convert-endian")
            return cls.from_bytes(data, tuple(reversed(sizes)), format, device)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"tensor {name!r}: {error}") from None

    @property
    def nbytes(self) -> int:
        """Its size on the device."""
        return sum(piece.records.span_bytes for piece in self.pieces)

    def __repr__(self) -> str:
        return f"QuantizedWeight(shape={self.shape}, format={self.format!r}, device={self.device.name!r})"


def _allocate(rows: int, depth: int, format: BlockFormat, device: Device) -> dict[int, PackedRows]:
    """The pieces, by their first rows."""
    limits = device.capabilities.limits
    most_rows = piece_rows(limits, format, depth)
    nbytes = ceil_div(rows, QUAD) * format.record_bytes(depth)
    if nbytes > limits.memory_bytes:
        raise OutOfMemoryError(f"the weight takes {nbytes:,} bytes, and {device.name} has {limits.memory_bytes:,}")
    band = band_rows(device.capabilities, format)
    with device.unobserved():
        return {first: empty_rows(device, format, count, depth, band) for first, count in spans(rows, most_rows)}


def _load(
    arrays: list[HostArray], heights: list[int], depth: int, format: BlockFormat, device: Device
) -> tuple[PackedRows, ...]:
    with device.unobserved():
        targets = _allocate(sum(heights), depth, format, device)
        parts = list(map(_rows_of_bytes, arrays, heights))
        return tuple(repack(rows_among(parts, first, target.rows), target) for first, target in targets.items())


def _block_format(format: object) -> BlockFormat:
    name = getattr(format, "name", format)  # a gguf.GGMLQuantizationType will do
    if not isinstance(name, str) or name not in BLOCK_FORMATS:
        raise InvalidArgumentError(f"format is {name!r}, which is unknown; use one of {', '.join(BLOCK_FORMATS)}")
    return BLOCK_FORMATS[name]


def _matrix_shape(shape: Sequence[int], format: BlockFormat) -> tuple[int, int]:
    try:
        rows, depth = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = depth = 0
    if min(rows, depth) < 1:
        raise InvalidArgumentError(f"shape is {shape!r}; pass two positive integers, (out, in)")
    if depth % format.block_weights:
        raise InvalidArgumentError(
            f"shape is {(rows, depth)}, but the row length of {format.name} weights must be a multiple of its block "
            f"size, {format.block_weights}; shape is (out, in)"
        )
    return rows, depth


def _view_of(data: Any) -> memoryview:
    try:
        return memoryview(data)
    except (ValueError, BufferError) as error:  # such as a released memoryview, or a closed mmap
        raise InvalidArgumentError(f"data cannot be read: {error}") from None


def _array_of(data: Any) -> HostArray:
    try:
        array = host_array(data if is_torch(data) or isinstance(data, np.ndarray) else _view_of(data), "data")
    except TypeError:
        array = None
    if array is None or array.dtype.kind not in "iufV" or array.dtype.hasobject:
        what = data.dtype if isinstance(data, np.ndarray) else type(data).__name__
        raise InvalidArgumentError(f"data is {what}; pass bytes or a NumPy array of the blocks")
    return array


def _check_elements(array: HostArray, format: BlockFormat, shape: tuple[int, int]) -> None:
    """Bytes, unsigned words and records may hold any format. Other elements are numbers of the format's type."""
    dtype, own = array.dtype, FLOAT_FORMATS.get(format.name)
    is_raw = dtype.kind == "u" or issubclass(dtype.type, np.void)
    if is_raw or (dtype.kind == "i" and (own is None or dtype.itemsize == 1)):
        return
    if own is None or dtype.type is not own.type:
        advice = "quantize it first" if own is None else f"convert it to {own.name}"
        raise InvalidArgumentError(
            f"data is {dtype.name}, which contradicts the format {format.name}; {advice}, or if its bytes are meant, "
            "view it as uint8"
        )
    if array.shape == shape[::-1] != shape and 1 not in shape:
        raise InvalidArgumentError(f"data has shape {array.shape}, but shape is {shape}; both are (out, in)")


def _rows_of_bytes(array: HostArray, rows: int) -> HostArray:
    """uint8 [rows, bytes], with no copy if each row is contiguous. An element may straddle two rows."""
    matrix = array.reshape(1 if array.size % rows else rows, -1)
    if matrix.strides[1] != matrix.itemsize or not matrix.dtype.isnative:
        matrix = np.ascontiguousarray(matrix, matrix.dtype.newbyteorder("="))
    return matrix.view(np.uint8).reshape(rows, -1)
