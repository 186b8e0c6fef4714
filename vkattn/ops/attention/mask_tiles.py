"""Finds ahead of attention which tiles a mask or a `mask_mod` hides (shaders/ops/attention/tile_classes.glsl)."""

from typing import NamedTuple

from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS, INT32
from vkattn.integers import ceil_div
from vkattn.ops.attention.call import AttentionCall, KeyPiece, WorkList
from vkattn.ops.attention.parameter_blocks import parameter_block
from vkattn.ops.attention.plan.tiling import AttentionTiling

_THREADS = 128
_WORD_TILES = 16
_ROWS_AT_ONCE = 4
_FEWEST_TILES = 8  # fewer do not pay for the dispatch that classifies a mask
_MOST_CLASS_WORDS, _THREADS_PER_ROW, _VECTORS_IN_FLIGHT = 512, 16, 4  # as in classify_mask.comp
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


def classifies_mask(call: AttentionCall, tiling: AttentionTiling, keys: int) -> bool:
    """Whether the call's `mask` is read ahead. That pays where many rows share it, and it varies by query."""
    mask = call.mask
    if mask is None or call.mask_mod is not None:
        return False
    _, heads, queries, _ = call.q.shape
    is_shared = heads == 1 or mask.strides[1] == 0
    has_rows = mask.strides[2] != 0 and mask.strides[3] == 1 and queries * heads // call.k.shape[1] > tiling.rows
    fits = tiling.keys * mask.dtype.itemsize >= 16 and keys <= _MOST_CLASS_WORDS * _WORD_TILES * tiling.keys
    fits = fits and _loops_to_classify(call, tiling, keys) <= call.device.capabilities.limits.loop_iterations
    return is_shared and has_rows and fits and keys >= _FEWEST_TILES * tiling.keys


def _classifying_threads(call: AttentionCall) -> int:
    limits = call.device.capabilities.limits
    return min(512, limits.threads) // _THREADS_PER_ROW * _THREADS_PER_ROW


def _loops_to_classify(call: AttentionCall, tiling: AttentionTiling, keys: int) -> int:
    rounds = ceil_div((tiling.rows + 1) * _THREADS_PER_ROW, _classifying_threads(call))
    return 64 + rounds * (3 + keys // (4 * _THREADS_PER_ROW * _VECTORS_IN_FLIGHT))


def tile_layout(call: AttentionCall, tiling: AttentionTiling, keys: int, blocks: int) -> TileLayout:
    tiles = ceil_div(max(keys, 1), tiling.keys)
    class_words = ceil_div(tiles, _WORD_TILES)
    if call.mask is not None and classifies_mask(call, tiling, keys):
        items = call.q.shape[0] if call.mask.strides[0] else 1
        return TileLayout(items, 1, 0, class_words, 0, 0, blocks * class_words)
    if call.mask_mod is None:
        return NO_TILES
    items, heads, queries, _ = call.q.shape
    kv_heads = call.k.shape[1]
    planes = (kv_heads, heads // kv_heads) if _HEAD in call.mask_mod.used else (1, 1)
    span_words = 2 * queries * planes[1]
    plane_words = blocks * class_words + tiles * ceil_div(tiling.keys, 64) * span_words
    items = items if _ITEM in call.mask_mod.used else 1
    return TileLayout(items, *planes, class_words, blocks * class_words, span_words, plane_words)


def mask_tiles(
    call: AttentionCall, tiling: AttentionTiling, piece: KeyPiece, work_list: WorkList | None
) -> tuple[Tensor | None, TileLayout]:
    blocks = entries = ceil_div(call.q.shape[2] * call.q.shape[1] // call.k.shape[1], tiling.rows)
    if work_list is not None:
        blocks, entries = work_list.shape.blocks, work_list.shape.block_entries
    layout = tile_layout(call, tiling, piece.keys, blocks)
    if layout is NO_TILES:
        return None, layout
    tiles = Tensor.empty(call.device, (layout.words,), INT32)
    if call.mask_mod is None:
        _classify(call, tiling, piece, tiles, layout, blocks)
    else:
        _evaluate(call, tiling, piece, tiles, layout, entries, work_list)
    return tiles, layout


def _classify(
    call: AttentionCall, tiling: AttentionTiling, piece: KeyPiece, tiles: Tensor, layout: TileLayout, blocks: int
) -> None:
    assert call.mask is not None
    mask = call.mask.narrow(3, piece.first_key, piece.keys)
    others = (call.bias, call.alibi_slopes, call.score_mod, call.kv_lens, call.block_table, *call.bounds)
    constants = {"MASK_FORMAT": FORMATS[mask.dtype], "TILE_KEYS": tiling.keys, "BLOCK_ROWS": tiling.rows}
    sizes = {"group": call.q.shape[1] // call.k.shape[1], "queries": call.q.shape[2], "keys": piece.keys}
    launch(
        call.device,
        specialize("classify_mask", constants | {"local_size_x": _classifying_threads(call)}),
        (blocks, 1, layout.items),
        {"tiles": tiles, "mask": mask},
        row_strides("mask", mask) | layout._asdict() | sizes | {"hides_faint": all(x is None for x in others)},
        loops=_loops_to_classify(call, tiling, piece.keys),
        work=8 * layout.items * call.q.shape[2] * piece.keys,
    )


def _evaluate(
    call: AttentionCall,
    tiling: AttentionTiling,
    piece: KeyPiece,
    tiles: Tensor,
    layout: TileLayout,
    entries: int,
    work_list: WorkList | None,
) -> None:
    device, function = call.device, call.mask_mod
    assert function is not None
    queries, group = call.q.shape[2], call.q.shape[1] // call.k.shape[1]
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
