"""Fits attention's optional inputs into three bindings, as shaders/ops/attention/side_inputs.glsl reads them."""

import itertools
from typing import NamedTuple

import numpy as np

from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FORMATS, INT32
from vkattn.integers import ceil_div
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer

_IN_SIDE0, _BEHIND_PARAMETERS = 1, 3
_KEPT_PARAMETER_BLOCKS = 256
_THREADS = 128


class SideInputs(NamedTuple):
    bindings: dict[str, Tensor | None]
    table_places: int


def side_inputs(call: AttentionCall, piece: KeyPiece, lse: Tensor | None, sinks: Tensor | None) -> SideInputs:
    """For one dispatch. `lse` and `sinks` are the call's, unless the merge of partial results sees to them."""
    q_offsets = call.q_offset if isinstance(call.q_offset, Tensor) else None
    # In the order of the shader's TABLE_* numbers.
    tables = (call.block_table, call.kv_lens, q_offsets, call.alibi_slopes, sinks, _score_offsets(call))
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
    if packed or any(array is not None for array in (call.mask, call.bias, call.block_table, lse)):
        sizes = [packed[number].size if number in packed else 0 for number in range(len(tables))]
        parameters = _parameter_block(
            call.device,
            *used_strides(call.mask, 4),
            *used_strides(call.bias, 4),
            *used_strides(lse, 2),
            0 if call.block_table is None else call.block_table.shape[1],
            piece.first_page,
            piece.pages,
            *itertools.accumulate(sizes[:-1], initial=0),
        )
        if packed:
            parameters = _joined(parameters, *map(packed.get, range(len(tables))))
    return SideInputs({"side0": sides[0], "side1": sides[1], "parameters": parameters}, places)


def _score_offsets(call: AttentionCall) -> Tensor | None:
    """scale × q·reference for each row, where K is stored less a reference key and an option needs the true scores."""
    q, reference = call.q, call.key_reference
    if reference is None or (call.softcap is None and call.sinks is None and call.lse is None):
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


def _parameter_block(device: Device, *words: int) -> Tensor:
    """The device remembers only buffers: a `Tensor` would refer back to it, and keep it open once it is dropped."""
    blocks: dict[tuple[int, ...], Buffer] = device.memo("parameter blocks", dict)
    buffer = blocks.pop(words, None)
    if buffer is None:
        buffer = device.allocate(len(words) * INT32.itemsize)
        device.upload(buffer, 0, np.array(words), INT32)
    blocks[words] = buffer  # the most recently used is last
    if len(blocks) > _KEPT_PARAMETER_BLOCKS:
        del blocks[next(iter(blocks))]
    return Tensor(device, buffer, INT32, (len(words),), (1,), 0)


def _joined(block: Tensor, *tables: Tensor | None) -> Tensor:
    """The block, and then the dense `tables`. They are copied on the device, so a replay sees their new values."""
    device, sources = block.device, (block, *tables)
    ends = list(itertools.accumulate(0 if source is None else source.size for source in sources))
    joined = Tensor.empty(device, (ends[-1],), INT32)
    groups = min(ceil_div(joined.size, _THREADS), device.capabilities.limits.workgroup_count[0])
    launch(
        device,
        specialize("pack_tables", {"local_size_x": _THREADS}),
        (groups, 1, 1),
        {"joined": joined} | {f"source{number}": source for number, source in enumerate(sources)},
        {f"end{number}": end for number, end in enumerate(ends)},
        loops=ceil_div(joined.size, groups * _THREADS),
        work=16 * joined.size,
    )
    return joined
