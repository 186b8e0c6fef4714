"""The weight formats: their blocks in a GGUF file, and their records on the device (shaders/ops/linear/layout.glsl)."""

from dataclasses import dataclass

import numpy as np

from vkattn.dtypes import HostArray
from vkattn.integers import ceil_div

GROUP = 32  # adjacent columns, which are decoded together
QUAD = 4  # adjacent rows, which are stored together as one record
_SCAN_BYTES = 1 << 24


@dataclass(frozen=True)
class BlockFormat:
    name: str
    id: int  # the shaders' FORMAT
    block_weights: int
    block_bytes: int
    bits: int  # of a code
    has_block_scales: bool = False
    has_group_scales: bool = False
    # A block's float scales, as (byte offset, the largest integer that multiplies it). They bound its weights.
    scale_fields: tuple[tuple[int, int], ...] = ((0, 1),)

    def row_bytes(self, depth: int) -> int:
        """The size of a row in a GGUF file."""
        return depth // self.block_weights * self.block_bytes

    def record_bytes(self, depth: int) -> int:
        """The size of a quad of rows on the device."""
        groups = ceil_div(depth, GROUP)
        block_scales = depth // self.block_weights if self.has_block_scales else 0
        group_scales = ceil_div(groups, 2) if self.has_group_scales else 0
        return 16 * (groups * self.bits + block_scales + group_scales)

    def magnitude_bound(self, data: HostArray) -> float:
        """No finite weight in the contiguous bytes `data` is larger."""
        dtype = np.dtype("<f4" if self.bits == 32 else "<f2")
        patterns = data.reshape(-1, self.block_bytes).view(f"<u{dtype.itemsize}")
        step = _SCAN_BYTES // self.block_bytes
        bound = 0.0
        for offset, multiple in self.scale_fields:
            column = patterns[:, offset // dtype.itemsize]
            largest = max(_largest_finite(column[i : i + step], dtype) for i in range(0, len(column), step))
            bound += largest * multiple
        return bound


def _largest_finite(patterns: HostArray, dtype: np.dtype[np.floating]) -> float:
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
        BlockFormat("Q4_K", 0, 256, 144, 4, True, True, ((0, 63 * 15), (2, 63))),
        BlockFormat("Q5_K", 1, 256, 176, 5, True, True, ((0, 63 * 31), (2, 63))),
        BlockFormat("Q6_K", 2, 256, 210, 6, True, True, ((208, 128 * 32),)),
        BlockFormat("Q5_1", 3, 32, 24, 5, True, False, ((0, 31), (2, 1))),
        BlockFormat("Q8_0", 4, 32, 34, 8, False, True, ((0, 128),)),
        BlockFormat("F16", 5, 1, 2, 16),
        BlockFormat("F32", 6, 1, 4, 32),
    )
}
