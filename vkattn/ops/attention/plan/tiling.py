"""How a fused kernel's workgroup is laid out, and whether a device can hold it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vkattn.compiler.library import load_module
from vkattn.dtypes import DType
from vkattn.runtime.capabilities import Capabilities


class Heads(NamedTuple):
    """What tiles depend on. Lengths enter only through the last two, so a new length seldom needs a new pipeline."""

    head_dim: int
    value_dim: int
    q_dtype: DType
    kv_dtype: DType
    rows: int  # queries × heads per KV head, as `row_class` rounds it
    tile_keys: int = 64  # the most that suit the call's keys, on the matrix units


def row_class(route: str, rows: int) -> int:
    if route == "decode":
        return 1 if rows == 1 else 2 if rows == 2 else 4 if rows <= 4 else 8 if rows <= 8 else 16 if rows <= 16 else 32
    return 32 if rows <= 32 else 128


@dataclass(frozen=True, eq=False)
class AttentionTiling:
    shader: str
    threads: int
    rows: int
    keys: int
    columns: int
    own_constants: Mapping[str, int]  # those that this shader alone has
    loops_per_tile: int
    resident: int  # about how many such workgroups a compute unit runs at once
    subgroup_size: int | None = None
    uses_matrix_units: bool = False
    relayouts_fragments: bool = False  # through shared memory, which works with any fragment layout
    stores_chunks: bool = False  # it writes results 16 bytes at a time where their rows allow it
    finds_values_in_keys: bool = False  # it reads only K where V is a view of K's first columns
    merges_splits: bool = False  # it can do without merge.comp
    deals_splits: bool = False  # it can give longer items more splits
    takes_score_mod: bool = True

    @property
    def constants(self) -> dict[str, int]:
        return {
            "local_size_x": self.threads,
            "THREADS": self.threads,
            "BLOCK_ROWS": self.rows,
            "TILE_KEYS": self.keys,
            "SLICE_COLUMNS": self.columns,
            **self.own_constants,
        }

    def fits(self, capabilities: Capabilities, heads: Heads) -> bool:
        limits = capabilities.limits
        constants = {**self.constants, "HEAD_DIM": heads.head_dim, "VALUE_DIM": heads.value_dim}
        return (
            self.threads <= limits.threads and load_module(self.shader).shared_bytes(constants) <= limits.shared_bytes
        )
