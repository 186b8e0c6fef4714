"""How the arrays of an attention call follow a cut along q's items, heads or queries."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator

from vkattn.core.splitting import Axes, Part, split
from vkattn.core.tensor import Tensor
from vkattn.ops.attention.call import AttentionCall

ITEMS, HEADS, QUERIES = _ROWS = (0, 1, 2)


def cut(
    call: AttentionCall, keys: int, pages: int, query_unit: int, axis_over_limit: Callable[[AttentionCall], int | None]
) -> Iterator[AttentionCall]:
    """The call in parts that can be bound, `keys` keys or `pages` pages at a time, and are over no other limit."""
    kv_piece = (2, 0, keys) if call.block_table is None else (0, 0, pages)
    bound: list[tuple[Tensor | None, Axes]] = [(tensor, _ROWS) for tensor in (call.q, call.out, call.lse)]
    bound += [(term.narrow(3, 0, keys), _ROWS) for term in (call.mask, call.bias) if term is not None]
    bound += [(call.key_reference, (ITEMS, HEADS))]
    bound += [(tensor.narrow(*kv_piece), _kv_axes(call)) for tensor in (call.k, call.v)]
    call_for = functools.partial(_call_for, call)
    units = (1, call.q.shape[1] // call.k.shape[1], query_unit)
    return map(call_for, split(call.q.shape[:3], bound, lambda part: axis_over_limit(call_for(part)), units))


def cut_queries(call: AttentionCall, first: int) -> list[AttentionCall]:
    """The call's `first` queries, and the rest if there are any."""
    items, heads, queries = whole = call.q.shape[:3]
    spans = ((0, first), (first, queries - first))
    return [_call_for(call, Part((0, 0, start), (items, heads, count), whole)) for start, count in spans if count]


def _kv_axes(call: AttentionCall) -> Axes:
    return ITEMS if call.block_table is None else None, HEADS


def _call_for(call: AttentionCall, part: Part) -> AttentionCall:
    if part.shape == part.whole:
        return call

    def cut_along(array: Tensor | None, *axes: int) -> Tensor | None:
        return None if array is None else part.of(array, axes)

    slopes = call.alibi_slopes
    if slopes is not None:
        slopes = part.of(slopes, (ITEMS, HEADS)[-slopes.ndim :])
    return dataclasses.replace(
        call,
        q=part.of(call.q),
        k=part.of(call.k, _kv_axes(call)),
        v=part.of(call.v, _kv_axes(call)),
        out=part.of(call.out),
        lse=cut_along(call.lse, *_ROWS),
        mask=cut_along(call.mask, *_ROWS),
        bias=cut_along(call.bias, *_ROWS),
        q_offset=cut_along(call.q_offset, ITEMS) if isinstance(call.q_offset, Tensor) else call.q_offset,
        kv_lens=cut_along(call.kv_lens, ITEMS),
        block_table=cut_along(call.block_table, ITEMS),
        sinks=cut_along(call.sinks, HEADS),
        alibi_slopes=slopes,
        key_reference=cut_along(call.key_reference, ITEMS, HEADS),
        origin=tuple(map(operator.add, call.origin, part.origin)),
        position=call.position + part.origin[QUERIES],
    )
