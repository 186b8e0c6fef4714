"""Cuts an attention call into parts that a device can bind, count and finish in time."""

import dataclasses
from collections.abc import Iterator

from vkattn.core.tensor import Tensor, span_of
from vkattn.integers import halves
from vkattn.ops.attention.call import AttentionCall

ITEMS, HEADS, QUERIES = 0, 1, 2


def cut(call: AttentionCall, axis: int, query_unit: int) -> Iterator[AttentionCall]:
    """The call as two, along an axis of q. Heads are cut between KV heads while there are several."""
    group = call.q.shape[1] // call.k.shape[1]
    unit = {ITEMS: 1, HEADS: group if call.k.shape[1] > 1 else 1, QUERIES: query_unit}[axis]
    for start, length in halves(call.q.shape[axis], unit):
        k, v = call.k, call.v
        if (axis == ITEMS and call.block_table is None) or (axis == HEADS and k.shape[1] > 1):
            k, v = (pair.narrow(axis, start // unit, length // unit) for pair in (k, v))
        yield dataclasses.replace(
            call,
            q=call.q.narrow(axis, start, length),
            k=k,
            v=v,
            out=call.out.narrow(axis, start, length),
            lse=call.lse and call.lse.narrow(axis, start, length),
            mask=call.mask and call.mask.narrow(axis, start, length),
            bias=call.bias and call.bias.narrow(axis, start, length),
            first_item=call.first_item + start * (axis == ITEMS),
            first_head=call.first_head + start * (axis == HEADS),
            position=call.position + start * (axis == QUERIES),
        )


def axis_too_wide(call: AttentionCall, keys: int, pages: int) -> int | None:
    """The axis to cut if one of the arrays cannot be bound, when `keys` keys or `pages` pages are bound at a time."""
    reach = call.device.capabilities.limits.binding_reach
    rows = (ITEMS, HEADS, QUERIES)
    # Each array, the axis along which it is bound in pieces, their size, and the axes that a cut shortens.
    pool_axis, pool_size, pool_axes = (0, pages, (HEADS,)) if call.block_table else (2, keys, (ITEMS, HEADS))
    arrays: tuple[tuple[Tensor | None, int, int, tuple[int, ...]], ...] = (
        *((tensor, 0, call.q.shape[0], rows) for tensor in (call.q, call.out, call.lse)),
        *((tensor, 3, keys, rows) for tensor in (call.mask, call.bias)),
        *((tensor, pool_axis, pool_size, pool_axes) for tensor in (call.k, call.v)),
    )
    for tensor, piece_axis, piece_size, axes in arrays:
        if tensor is None or tensor.buffer.nbytes <= reach:
            continue
        shape = tuple(min(size, piece_size) if axis == piece_axis else size for axis, size in enumerate(tensor.shape))
        extent, axis = max(((shape[axis] - 1) * tensor.strides[axis], axis) for axis in axes)
        if extent and span_of(shape, tensor.strides) * tensor.dtype.itemsize > reach:
            return axis
    return None
