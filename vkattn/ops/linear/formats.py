"""The weight formats: their blocks in a GGUF file, and their records on the device (shaders/ops/linear/layout.glsl)."""

from dataclasses import dataclass

import numpy as np

from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, HostArray
from vkattn.integers import ceil_div

GROUP = 32  # adjacent columns, which are decoded together
QUAD = 4  # adjacent rows, which are stored together as one record
MOST_DEPTH = 1 << 20  # weights in a row
FLOAT_FORMATS = {"F16": FLOAT16, "BF16": BFLOAT16, "F32": FLOAT32}  # the unquantized ones
_SCAN_BYTES = 1 << 24


@dataclass(frozen=True)
class BlockFormat:
    name: str
    id: int  # the shaders' FORMAT
    block_weights: int
    block_bytes: int
    bits: int  # of a weight as it is stored, without scales
    block_scale_bytes: int = 0  # on the device, for each block of a row
    group_scale_bytes: int = 0  # and for each group
    # A block's float scales, as (byte offset, the largest integer that multiplies it). They bound its weights.
    scale_fields: tuple[tuple[int, int], ...] = ((0, 1),)
    has_code_table: bool = False  # what is stored is an index into a table of 8-bit codes

    @property
    def code_bits(self) -> int:
        """The bits of a weight in a kernel's registers."""
        return 8 if self.has_code_table else self.bits

    def row_bytes(self, depth: int) -> int:
        """The size of a row in a GGUF file."""
        return depth // self.block_weights * self.block_bytes

    def record_bytes(self, depth: int) -> int:
        """The size of a quad of rows on the device."""
        groups = ceil_div(depth, GROUP)
        block_scales = ceil_div(depth // self.block_weights * self.block_scale_bytes * QUAD, 16)
        group_scales = ceil_div(groups * self.group_scale_bytes * QUAD, 16)
        return 16 * (groups * self.bits + block_scales + group_scales)

    def magnitude_bound(self, data: HostArray) -> float:
        """No finite weight in the contiguous bytes `data` is larger."""
        dtype = FLOAT_FORMATS.get(self.name, FLOAT16)
        patterns = data.reshape(-1, self.block_bytes).view(f"<u{dtype.itemsize}")
        step = _SCAN_BYTES // self.block_bytes
        bound = 0.0
        for offset, multiple in self.scale_fields:
            column = patterns[:, offset // dtype.itemsize]
            largest = max(_largest_finite(column[i : i + step], dtype) for i in range(0, len(column), step))
            bound += largest * multiple
        return bound


def _largest_finite(patterns: HostArray, dtype: DType) -> float:
    """Magnitudes of floats sort as their bits do, which is much faster for fp16."""
    magnitudes = patterns & (np.iinfo(patterns.dtype).max >> 1)
    infinity = np.array(np.inf, dtype).view(patterns.dtype)
    largest = magnitudes.max()
    if largest >= infinity:
        largest = magnitudes.max(where=magnitudes < infinity, initial=0)
    return float(np.array(largest, patterns.dtype).view(dtype))


BLOCK_FORMATS = {
    format.name: format
    for format in (
        BlockFormat("Q2_K", 11, 256, 84, 2, 4, 2, ((80, 15 * 3), (82, 15))),
        BlockFormat("Q3_K", 12, 256, 110, 3, 2, 2, ((108, 32 * 4),)),
        BlockFormat("Q4_K", 0, 256, 144, 4, 4, 2, ((0, 63 * 15), (2, 63))),
        BlockFormat("Q5_K", 1, 256, 176, 5, 4, 2, ((0, 63 * 31), (2, 63))),
        BlockFormat("Q6_K", 2, 256, 210, 6, 4, 2, ((208, 128 * 32),)),
        BlockFormat("IQ4_XS", 14, 256, 136, 4, 4, 1, ((0, 32 * 127),), has_code_table=True),
        BlockFormat("IQ4_NL", 13, 32, 18, 4, 0, 2, ((0, 127),), has_code_table=True),
        BlockFormat("Q4_0", 8, 32, 18, 4, 0, 2, ((0, 8),)),
        BlockFormat("Q4_1", 9, 32, 20, 4, 4, 0, ((0, 15), (2, 1))),
        BlockFormat("Q5_0", 10, 32, 22, 5, 0, 2, ((0, 16),)),
        BlockFormat("Q5_1", 3, 32, 24, 5, 4, 0, ((0, 31), (2, 1))),
        BlockFormat("Q8_0", 4, 32, 34, 8, 0, 2, ((0, 128),)),
        BlockFormat("F16", 5, 1, 2, 16),
        BlockFormat("BF16", 7, 1, 2, 16),
        BlockFormat("F32", 6, 1, 4, 32),
    )
}
