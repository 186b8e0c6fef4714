"""Launches the fused attention kernels, and the merge of their partial results."""

import math

from vkattn.compiler.module import Scalar
from vkattn.core.arrays import is_first_columns
from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS, NO_FORMAT, QUANTIZED
from vkattn.integers import ceil_div, round_up
from vkattn.ops.attention.call import AttentionCall, KeyPiece, WorkList
from vkattn.ops.attention.mask_tiles import mask_tiles
from vkattn.ops.attention.plan.splits import FEWEST_SPLIT_KEYS
from vkattn.ops.attention.plan.tiling import AttentionTiling
from vkattn.ops.attention.side_inputs import side_inputs, used_strides
from vkattn.ops.attention.variants import PLAIN

UNBOUNDED = 2**30  # a side of a window that no distance reaches
_L2_ELEMENTS = 1 << 24  # of K and V; about what a large GPU's L2 cache holds

# As problem.glsl and matrix_tiles.glsl number them.
_POSITIONS_FIXED, _POSITIONS_FROM_LENGTHS, _POSITIONS_PER_ITEM = range(3)
_NO_SOFTCAP, _ANY_SOFTCAP, _LOW_SOFTCAP = range(3)
_MASK_UNKNOWN, _MASK_PER_KEY, _MASK_CLASSIFIED = range(3)
_BIAS_BY_ELEMENT, _BIAS_BY_WORD, _BIAS_BY_VECTOR = range(3)


def record_floats(value_dim: int) -> int:
    """The size of one row's partial result: its accumulator, row_max, row_sum and two words for dealing."""
    return round_up(value_dim, 4) + 4


def _is_multiple(tensor: Tensor, row: int, unit: int) -> bool:
    """Whether every row starts and ends on a multiple of `unit` elements."""
    (items, heads, rows, _), strides = tensor.shape, tensor.strides
    steps = (strides[0] * (items > 1), strides[1] * (heads > 1), strides[2] * (rows > 1))
    return math.gcd(row, tensor.offset, *steps) % unit == 0


def _bias_loads(bias: Tensor | None, tiling: AttentionTiling, piece: KeyPiece) -> int:
    if bias is None or bias.dtype.itemsize != 2 or bias.strides[3] != 1 or not tiling.own_constants["KEY_ORDER"]:
        return _BIAS_BY_ELEMENT
    is_aligned = _is_multiple(bias.narrow(3, piece.first_key, piece.keys), piece.keys, 8)
    return _BIAS_BY_VECTOR if is_aligned else _BIAS_BY_WORD


def _result_constants(
    result: Tensor, value_dim: int, partial: bool, lse: Tensor | None, sinks: Tensor | None
) -> dict[str, Scalar]:
    """The specialization constants of shaders/ops/attention/result.glsl."""
    return {
        "VALUE_DIM": value_dim,
        "RESULT_FORMAT": FORMATS[result.dtype],
        "RESULT_IN_PAIRS": partial or _is_multiple(result, value_dim, 2),
        "PARTIAL": partial,
        "HAS_LSE": lse is not None,
        "HAS_SINKS": sinks is not None,
    }


def window_bounds(call: AttentionCall) -> dict[str, int]:
    sides = zip(("window_left", "window_right"), call.bounds, strict=True)
    return {name: UNBOUNDED if side is None else min(side, UNBOUNDED) for name, side in sides}


def _positions(call: AttentionCall, work_list: WorkList | None) -> int:
    if work_list is not None:  # which has each sequence's position
        return _POSITIONS_FIXED
    if isinstance(call.q_offset, Tensor):
        return _POSITIONS_PER_ITEM
    return _POSITIONS_FROM_LENGTHS if call.q_offset is None and call.kv_lens is not None else _POSITIONS_FIXED


def _softcap_kind(softcap: float | None, tiling: AttentionTiling) -> int:
    if softcap is None:
        return _NO_SOFTCAP
    return _LOW_SOFTCAP if tiling.uses_matrix_units and 1 <= softcap <= 64 else _ANY_SOFTCAP


def _mask_kind(call: AttentionCall, tiles: Tensor | None) -> int:
    if call.mask is not None and call.mask.strides[1:3] == (0, 0):
        return _MASK_PER_KEY
    return _MASK_CLASSIFIED if tiles is not None and call.mask_mod is None else _MASK_UNKNOWN


def _section_heads(
    call: AttentionCall, tiling: AttentionTiling, keys: int, work_list: WorkList | None, skips_tiles: bool
) -> int:
    """How many heads take their longest blocks first together: as many as have their K and V in L2 at once."""
    items, heads, queries, head_dim = call.q.shape
    kv_heads, right = call.k.shape[1], call.bounds[1]
    if work_list is None:
        blocks_differ = skips_tiles or (right is not None and right < keys)
        if queries * heads // kv_heads <= tiling.rows or not blocks_differ:
            return 1
    elif work_list.one_block_each:  # no two workgroups read the same keys
        return kv_heads
    return min(max(_L2_ELEMENTS // (head_dim + call.out.shape[3]) // max(keys, 1), 1), items * kv_heads)


def launch_fused(
    call: AttentionCall,
    tiling: AttentionTiling,
    piece: KeyPiece,
    partials: Tensor | None,
    *,
    loops: int,
    work: int,
    work_list: WorkList | None = None,
    exchange: Tensor | None = None,
    dealt_splits: int = 0,
) -> None:
    """One dispatch: into `partials`, or else into the call's outputs, its splits merged through `exchange`.

    `partials` is [B,H,Lq,splits × record], or with a work list [1,H,its records,record], or
    [B + `dealt_splits`,H,Lq,record].
    """
    q, k, v, mask, bias = call.q, call.k, call.v, call.mask, call.bias
    items, heads, queries, head_dim = q.shape
    value_dim = call.out.shape[3]
    if call.block_table is not None:
        k, v = k.narrow(0, piece.first_page, piece.pages), v.narrow(0, piece.first_page, piece.pages)
    elif piece.keys != k.shape[2]:
        k, v = k.narrow(2, piece.first_key, piece.keys), v.narrow(2, piece.first_key, piece.keys)
    result, lse, sinks = (call.out, call.lse, call.sinks) if partials is None else (partials, None, None)
    group = heads // k.shape[1]
    tiles, tile_layout = mask_tiles(call, tiling, piece, work_list)
    side = side_inputs(call, piece, lse, sinks, work_list, tiles, tile_layout)

    constants = _result_constants(result, value_dim, partials is not None, lse, sinks)
    constants |= tiling.constants
    constants |= {
        "TABLE_PLACES": side.table_places,
        "HEAD_DIM": head_dim,
        "GROUP": group,
        "QUERY_FORMAT": FORMATS[q.dtype],
        "KV_FORMAT": FORMATS[k.dtype],
        "QUERY_IN_CHUNKS": _is_multiple(q, head_dim, 8),
        "KV_IN_CHUNKS": k.dtype in QUANTIZED or _is_multiple(k, head_dim, 8) and _is_multiple(v, value_dim, 8),
        "POSITIONS": _positions(call, work_list),
        "HAS_LEFT_BOUND": call.window[0] is not None,
        "SOFTCAP": _softcap_kind(call.softcap, tiling),
        "MASK_FORMAT": NO_FORMAT if mask is None else FORMATS[mask.dtype],
        "MASK_KIND": _mask_kind(call, tiles),
        "BIAS_FORMAT": NO_FORMAT if bias is None else FORMATS[bias.dtype],
        "PAGE_SIZE": 0 if call.block_table is None else k.shape[2],
        "PART_OF_POOL": call.block_table is not None and piece.pages < call.k.shape[0],
    }
    if tiling.stores_chunks:
        constants["RESULT_IN_CHUNKS"] = _is_multiple(result, value_dim, 8)
        constants["BIAS_LOADS"] = _bias_loads(bias, tiling, piece)
    if exchange is not None:  # it takes the binding of the LSE, which such a call lacks
        constants["MERGES_SPLITS"], lse = True, exchange
    if dealt_splits:
        constants["DEALT_SPLITS"] = dealt_splits
        constants["FEWEST_DEALT_TILES"] = ceil_div(FEWEST_SPLIT_KEYS, tiling.keys)
    if tiling.finds_values_in_keys:
        constants["VALUES_IN_KEYS"] = k.dtype not in QUANTIZED and is_first_columns(v, k)
    push = row_strides("result", result) | row_strides("query", q) | row_strides("key", k) | row_strides("value", v)
    push |= {
        "rows": queries * group,
        "section_heads": 1 if dealt_splits else _section_heads(call, tiling, piece.keys, work_list, tiles is not None),
        "first_key": piece.first_key,
        "keys": piece.keys,
        "all_keys": call.keys,
        "position": call.position,
        **window_bounds(call),
        "scale": call.scale,
        "softcap": call.softcap or 0.0,
    }
    bindings = {"result": result, "lse": lse, "query": q, "key": k, "value": v, **side.bindings}
    shader = tiling.shader
    if call.score_mod is not None:
        shader += ".score_mod"
        constants |= call.score_mod.program.constants
    elif (plain := PLAIN.get(shader)) and plain.baked.items() <= constants.items():
        shader = plain.name
        constants = {name: value for name, value in constants.items() if name not in plain.baked}
    entries = ceil_div(queries * group, tiling.rows) * piece.splits
    if work_list is not None:
        entries, items = work_list.shape.block_entries, 1
    groups = (entries * ceil_div(value_dim, tiling.columns), k.shape[1], items + dealt_splits)
    kernel = specialize(shader, constants, tiling.subgroup_size)
    launch(call.device, kernel, groups, bindings, push, loops=loops, work=work)


def launch_merge(
    partials: Tensor,
    out: Tensor,
    lse: Tensor | None,
    shape: tuple[int, int, int],
    *,
    sinks: Tensor | None = None,
    from_lse: bool = False,
    work_list: WorkList | None = None,
    dealt_splits: int = 0,
) -> None:
    """Join `partials` into `out`. `shape` is the planner's `MergeShape`.

    `partials` is [B,H,Lq,partial results × record], or with a work list [1,H,its records,pieces × record], or
    [B + `dealt_splits`,H,Lq,pieces × record].
    """
    items, heads, queries, value_dim = out.shape
    first_entry, splits = 0, max(dealt_splits, 1)
    if work_list is not None:
        listed = work_list.shape
        items, queries, first_entry, splits = 1, listed.queries, listed.block_entries, listed.most_splits
    threads_per_quad, quads, partials_in_flight = shape
    partial_count = partials.shape[3] // record_floats(value_dim)
    lse_batch, lse_head = used_strides(lse, 2)
    push = row_strides("result", out) | row_strides("partials", partials)
    constants = _result_constants(out, value_dim, False, lse, sinks)
    threads = threads_per_quad * quads
    constants |= {
        "local_size_x": threads,
        "THREADS": threads,
        "THREADS_PER_QUAD": threads_per_quad,
        "PARTIALS_IN_FLIGHT": partials_in_flight,
        "FROM_LSE": from_lse,
        "IS_LISTED": work_list is not None,
        "IS_DEALT": dealt_splits > 0,
    }
    launch(
        out.device,
        specialize("merge", constants),
        (queries * ceil_div(value_dim, 4 * quads), heads, items),
        {
            "result": out,
            "lse": lse,
            "sinks": sinks,
            "partials": partials,
            "list": None if work_list is None else work_list.words,
        },
        push
        | {"lse_batch": lse_batch, "lse_head": lse_head, "first_entry": first_entry, "partial_count": partial_count},
        loops=64 + ceil_div(partial_count * splits, threads_per_quad),
        work=8 * partials.size,
    )
