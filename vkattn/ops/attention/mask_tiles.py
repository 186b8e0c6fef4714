"""Evaluates a `mask_mod` into the bits and tile classes of shaders/ops/attention/tile_classes.glsl."""

from typing import NamedTuple

from vkattn.core.launch import launch, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import INT32
from vkattn.integers import ceil_div
from vkattn.ops.attention.call import AttentionCall, KeyPiece, WorkList
from vkattn.ops.attention.parameter_blocks import parameter_block
from vkattn.ops.attention.plan.tiling import AttentionTiling

_THREADS = 128
_WORD_TILES = 16
_ROWS_AT_ONCE = 4
_ITEM, _HEAD = 0, 1  # among the function's arguments


class TileLayout(NamedTuple):
    """There is a plane for each of `items` × `kv_heads`: one along an axis that the mask does not vary along."""

    items: int
    kv_heads: int
    heads: int  # of a group, that have bits of their own
    class_words: int  # of a block
    bits_start: int
    span_words: int
    plane_words: int

    @property
    def words(self) -> int:
        return self.items * self.kv_heads * self.plane_words

    @property
    def parameters(self) -> tuple[int, ...]:
        """As side_inputs.glsl has them."""
        strides = (self.kv_heads * self.plane_words * (self.items > 1), self.plane_words * (self.kv_heads > 1))
        return *strides, self.class_words, self.bits_start, self.heads, self.span_words


NO_TILES = TileLayout(0, 0, 0, 0, 0, 0, 0)


def tile_layout(call: AttentionCall, tiling: AttentionTiling, keys: int, blocks: int) -> TileLayout:
    if call.mask_mod is None:
        return NO_TILES
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    planes = (kv_heads, heads // kv_heads) if _HEAD in call.mask_mod.used else (1, 1)
    tiles = ceil_div(max(keys, 1), tiling.keys)
    class_words = ceil_div(tiles, _WORD_TILES)
    span_words = 2 * queries * planes[1]
    plane_words = blocks * class_words + tiles * ceil_div(tiling.keys, 64) * span_words
    items = items if _ITEM in call.mask_mod.used else 1
    return TileLayout(items, *planes, class_words, blocks * class_words, span_words, plane_words)


def mask_tiles(
    call: AttentionCall, tiling: AttentionTiling, piece: KeyPiece, work_list: WorkList | None
) -> tuple[Tensor | None, TileLayout]:
    device, function = call.device, call.mask_mod
    if function is None:
        return None, NO_TILES
    queries, group = call.q.shape[2], call.q.shape[1] // call.k.shape[1]
    blocks = entries = ceil_div(queries * group, tiling.rows)
    if work_list is not None:
        blocks, entries = work_list.shape.blocks, work_list.shape.block_entries
    layout = tile_layout(call, tiling, piece.keys, blocks)
    tiles = Tensor.empty(device, (layout.words,), INT32)
    planes = layout.items * layout.kv_heads
    shares = planes * entries * layout.class_words
    groups = min(shares, device.capabilities.limits.workgroup_count[0])
    words_of_share = ceil_div(tiling.rows + 1, _ROWS_AT_ONCE) * _WORD_TILES * ceil_div(tiling.keys, 32)
    constants = {
        "local_size_x": _THREADS,
        "GROUP": group,
        "BLOCK_ROWS": tiling.rows,
        "TILE_KEYS": tiling.keys,
        "PER_HEAD": _HEAD in function.used,
        "IS_LISTED": work_list is not None,
    }
    push = dict(zip(("first_item", "first_head", "first_query"), call.origin, strict=True)) | layout._asdict()
    launch(
        device,
        specialize("mask_tiles", constants | function.program.constants),
        (groups, 1, 1),
        {
            "tiles": tiles,
            "list": None if work_list is None else work_list.words,
            "header": parameter_block(device, *function.header),
            "tables": function.tables,
        },
        push | {"entries": entries, "queries": queries, "first_key": piece.first_key, "keys": piece.keys},
        loops=ceil_div(shares, groups) * (2 + 35 * ceil_div(words_of_share, _THREADS)),
        work=planes * queries * layout.heads * piece.keys * (4 + 2 * len(function.program.steps)),
    )
    return tiles, layout
