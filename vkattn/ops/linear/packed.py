"""Rows of weights in the layout that the kernels read."""

from __future__ import annotations

from typing import NamedTuple

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ops.linear.formats import GROUP, QUAD, BlockFormat


class PackedRows(NamedTuple):
    records: Tensor  # uint32 [quads, words], interleaved within each band; one binding reaches all of it
    format: BlockFormat
    rows: int
    depth: int
    band_rows: int  # the rows that are interleaved: see shaders/ops/linear/layout.glsl
    prescale: float  # the power of two that brings these weights into the range of fp16

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, GROUP)

    @property
    def layout_constants(self) -> dict[str, int]:
        return {"FORMAT": self.format.id, "BAND_QUADS": self.band_rows // QUAD}

    def narrow(self, first_row: int, rows: int) -> PackedRows:
        """A view of some rows. `first_row` must be the first of a band."""
        if rows == self.rows:
            return self
        return self._replace(records=self.records.narrow(0, first_row // QUAD, ceil_div(rows, QUAD)), rows=rows)
