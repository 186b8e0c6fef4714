"""Fits attention's optional inputs into three bindings, as shaders/ops/attention/side_inputs.glsl reads them."""

import itertools
from typing import NamedTuple

from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FORMATS, INT32
from vkattn.integers import ceil_div, spans
from vkattn.ops.attention.call import AttentionCall, KeyPiece, WorkList
from vkattn.ops.attention.mask_tiles import TileLayout
from vkattn.ops.attention.parameter_blocks import parameter_block

_IN_SIDE0, _BEHIND_PARAMETERS = 1, 3
_MOST_SOURCES = 7  # of pack_tables.comp
_THREADS = 128


class SideInputs(NamedTuple):
    bindings: dict[str, Tensor | None]
    table_places: int


def side_inputs(
    call: AttentionCall,
    piece: KeyPiece,
    lse: Tensor | None,
    sinks: Tensor | None,
    work_list: WorkList | None,
    tiles: Tensor | None,
    tile_layout: TileLayout,
) -> SideInputs:
    """For one dispatch. `lse` and `sinks` are the call's, unless the merge of partial results sees to them."""
    score_mod, slopes = call.score_mod, call.alibi_slopes
    if slopes is not None and not slopes.is_dense:  # some heads of each item
        slopes = slopes.copy()
    q_offsets = call.q_offset if isinstance(call.q_offset, Tensor) else None
    # In the order of the shader's TABLE_* numbers: the largest first, so that they are seldom copied.
    tables = (
        tiles,
        None if score_mod is None else score_mod.tables,
        None if work_list is None else work_list.words,
        call.block_table,
        *((call.kv_lens, q_offsets) if work_list is None else (None, None)),
        slopes,
        sinks,
        _score_offsets(call),
    )
    sides = [None if term is None else term.narrow(3, piece.first_key, piece.keys) for term in (call.mask, call.bias)]
    packed: dict[int, Tensor] = {}
    places = 0
    for number, table in enumerate(tables):
        if table is None:
            continue
        free = next((index for index, side in enumerate(sides) if side is None), None)
        if free is None:
            packed[number] = table
        else:
            sides[free] = table
        places |= (_BEHIND_PARAMETERS if free is None else _IN_SIDE0 + free) << 2 * number

    parameters = None
    if packed or any(
        array is not None for array in (call.mask, call.bias, call.block_table, lse, slopes, tiles, score_mod)
    ):
        header = () if score_mod is None else score_mod.header
        sizes = [packed[number].size if number in packed else 0 for number in range(len(tables))]
        parameters = parameter_block(
            call.device,
            *used_strides(call.mask, 4),
            *used_strides(call.bias, 4),
            *used_strides(lse, 2),
            0 if call.block_table is None else call.block_table.shape[1],
            piece.first_page,
            piece.pages,
            slopes.shape[1] if slopes is not None and slopes.ndim == 2 else 0,
            *tile_layout.parameters,
            *((0, 0, 0) if score_mod is None else call.origin),
            *itertools.accumulate(sizes[:-1], initial=len(header)),
            *header,
        )
        if packed:
            parameters = _joined(parameters, *packed.values())
    return SideInputs({"side0": sides[0], "side1": sides[1], "parameters": parameters}, places)


def _score_offsets(call: AttentionCall) -> Tensor | None:
    """scale × q·reference for each row, where K is stored less a reference key and an option needs the true scores."""
    q, reference = call.q, call.key_reference
    if reference is None or all(option is None for option in (call.score_mod, call.softcap, call.sinks, call.lse)):
        return None
    items, heads, queries, head_dim = q.shape
    kv_heads = reference.shape[1]
    rows = queries * heads // kv_heads
    groups = min(ceil_div(rows, _THREADS), call.device.capabilities.limits.workgroup_count[0])
    offsets = Tensor.empty(call.device, (items, kv_heads, rows), FLOAT32)
    constants = {"HEAD_DIM": head_dim, "GROUP": heads // kv_heads, "QUERY_FORMAT": FORMATS[q.dtype]}
    launch(
        call.device,
        specialize("score_offsets", constants | {"local_size_x": _THREADS}),
        (groups, kv_heads, items),
        {"query": q, "reference": reference, "offsets": offsets},
        row_strides("query", q) | row_strides("reference", reference) | {"rows": rows, "scale": call.scale},
        loops=ceil_div(rows, groups * _THREADS) * head_dim,
        work=4 * q.size,
    )
    return offsets


def used_strides(tensor: Tensor | None, axes: int) -> list[int]:
    """The stride of an axis of one is never used, and may not fit 32 bits."""
    return [0 if tensor is None or tensor.shape[axis] == 1 else tensor.strides[axis] for axis in range(axes)]


def _joined(*sources: Tensor) -> Tensor:
    """The dense `sources`, one after another. They are copied on the device, so a replay sees their new values."""
    device = sources[0].device
    starts = list(itertools.accumulate((source.size for source in sources), initial=0))
    joined = Tensor.empty(device, (starts[-1],), INT32)
    for first, count in spans(len(sources), _MOST_SOURCES):
        ends = [starts[first + min(number + 1, count)] - starts[first] for number in range(_MOST_SOURCES)]
        groups = min(ceil_div(ends[-1], _THREADS), device.capabilities.limits.workgroup_count[0])
        launch(
            device,
            specialize("pack_tables", {"local_size_x": _THREADS}),
            (groups, 1, 1),
            {"joined": joined.narrow(0, starts[first], ends[-1])}
            | {f"source{number}": sources[first + number] for number in range(count)},
            {f"end{number}": end for number, end in enumerate(ends)},
            loops=ceil_div(ends[-1], max(groups, 1) * _THREADS),
            work=16 * ends[-1],
        )
    return joined
