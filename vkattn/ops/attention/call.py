"""An attention call once its arguments are checked and on the device. Every route takes one."""

from dataclasses import dataclass
from typing import NamedTuple

from vkattn.core.tensor import Shape, Tensor
from vkattn.ops.attention.functions import Function
from vkattn.ops.attention.plan.work_list import ListShape
from vkattn.runtime.device import Device


class Packing(NamedTuple):
    """Sequences that lie end to end in the call's one item. Its tables have an entry for each sequence."""

    q_starts: Tensor  # int32 [sequences + 1]
    key_starts: Tensor | None  # likewise; None with pages
    sequences: int
    queries: int  # before the call was cut
    lengths: range  # the numbers of queries, but for 0, that a sequence may have
    likely_keys: int  # about the most keys of a sequence; it only guides how work is divided


@dataclass(slots=True)
class AttentionCall:
    """The arrays are views in "bhsd" order, of any strides but with dense rows. No size is 0."""

    device: Device
    q: Tensor  # [B,H,Lq,D]
    k: Tensor  # [B,Hk,Lk,D], or a pool [pages,Hk,page_size,D]; a cache's may have another dtype, or quantized
    v: Tensor  # [B,Hk,Lk,Dv], or a pool
    out: Tensor  # [B,H,Lq,Dv], in q's dtype
    scale: float
    lse: Tensor | None = None  # fp32 [B,H,Lq]
    mask: Tensor | None = None  # bool or float, broadcast to [B,H,Lq,Lk] by zero strides
    bias: Tensor | None = None  # float, likewise
    causal: bool = False
    q_offset: int | Tensor | None = None  # int32 [B]; None puts the last query on the item's last key
    kv_lens: Tensor | None = None  # int32 [B]
    window: tuple[int | None, int | None] = (None, None)
    softcap: float | None = None
    sinks: Tensor | None = None  # fp32 [H]
    alibi_slopes: Tensor | None = None  # fp32 [H] or [B,H]
    block_table: Tensor | None = None  # int32 [B, pages per item]
    key_reference: Tensor | None = None  # fp32 [B,Hk,1,D]; k holds the keys less this
    score_mod: Function | None = None
    mask_mod: Function | None = None
    packing: Packing | None = None
    origin: Shape = (0, 0, 0)  # the first item, head and query, as counted in the user's call
    # Of the first query, less what `q_offset` or `kv_lens` add on the device. A large call is cut into parts.
    position: int = 0

    @property
    def keys(self) -> int:
        return self.k.shape[2] * (1 if self.block_table is None else self.block_table.shape[1])

    @property
    def bounds(self) -> tuple[int | None, int | None]:
        """The window, with causality as a right bound."""
        return self.window[0], 0 if self.causal else self.window[1]


class KeyPiece(NamedTuple):
    """The keys that one dispatch takes. With pages, only those in the given pages of the pool."""

    first_key: int
    keys: int
    splits: int
    first_page: int = 0
    pages: int = 0


class WorkList(NamedTuple):
    words: Tensor
    shape: ListShape
    one_block_each: bool  # no sequence has more rows
