"""What the routes that hold scores in memory share: the options they refuse, and their masks as one dense array."""

from collections.abc import Collection

from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FORMATS, QUANTIZED
from vkattn.errors import UnsupportedError
from vkattn.ops.attention.call import AttentionCall
from vkattn.ports.mnn.grid import run
from vkattn.ports.scratch import Scratch
from vkattn.ports.workgroups import Slice

# An absent array's format, and an unbounded side of the window.
_NONE = 2**32 - 1


def refuse_options(call: AttentionCall, route: str, supported: Collection[str] = ()) -> None:
    """Raise for the options that `dense_mask` cannot express, unless the route has `supported` them itself."""
    options = {
        "block_table": call.block_table,
        f"a {QUANTIZED.get(call.k.dtype)} cache": QUANTIZED.get(call.k.dtype),
        "kv_lens": call.kv_lens,
        "softcap": call.softcap,
        "sinks": call.sinks,
        "return_lse": call.lse,
        "alibi_slopes for each item": call.alibi_slopes if getattr(call.alibi_slopes, "ndim", 0) == 2 else None,
        "score_mod": call.score_mod,
        "mask_mod": call.mask_mod,
    }
    refused = [name for name, value in options.items() if value is not None and name not in supported]
    reach = call.device.capabilities.limits.binding_reach
    for name, array in (("mask", call.mask), ("bias", call.bias)):
        if array is not None and array.span_bytes > reach:
            refused.append(f"a {name} of more than {reach:,} bytes on this device")
    if any(side is not None and side < 0 for side in call.window):
        refused.append("a negative window")
    if refused:
        raise UnsupportedError(f'kernel="{route}" does not support {" or ".join(refused)}; use kernel="auto"')


def needs_mask(call: AttentionCall) -> bool:
    """Whether any score is hidden, or has something added."""
    if any(array is not None for array in (call.mask, call.bias, call.alibi_slopes, call.kv_lens)):
        return True
    left, right = _reach(call)
    if isinstance(call.q_offset, Tensor):
        return (left, right) != (_NONE, _NONE)
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    first = kv_len - q_len if call.q_offset is None else call.q_offset
    return first + q_len - 1 > left or kv_len - 1 - first > right


def diagonal_of(call: AttentionCall) -> int | None:
    """A key past which query 0 sees none, and query i none past it + i. None where that would rule out no key."""
    if isinstance(call.q_offset, Tensor):
        return None
    q_len, kv_len = call.q.shape[2], call.k.shape[2]
    # `kv_lens` can only move the queries back.
    diagonal = (kv_len - q_len if call.q_offset is None else call.q_offset) + _reach(call)[1]
    return diagonal if diagonal < kv_len - 1 else None


def mask_planes(call: AttentionCall, items: int, heads: int) -> tuple[int, int]:
    """The first two sizes of `dense_mask` for so many items and heads: 1 where the mask does not vary."""
    arrays = [array for array in (call.mask, call.bias) if array is not None]
    by_item = call.kv_lens is not None or isinstance(call.q_offset, Tensor) or any(a.strides[0] for a in arrays)
    by_head = call.alibi_slopes is not None or any(a.strides[1] for a in arrays)
    return items if by_item else 1, heads if by_head else 1


def dense_mask(
    call: AttentionCall,
    items: range,
    heads: range,
    part: Slice,
    *,
    per_head: bool = False,
    scratch: Scratch | None = None,
) -> Tensor | None:
    """fp32 [items, heads, queries, keys] to add to the scores, with -inf for hidden keys; None if it would be all 0.

    The first two sizes are those of `mask_planes`, unless `per_head`. With `scratch`, calls share one buffer.
    """
    if not needs_mask(call):
        return None
    planes = (len(items), len(heads)) if per_head else mask_planes(call, len(items), len(heads))
    queries = part.queries
    shape = (*planes, len(queries), part.keys)
    result = (scratch or Scratch(call.device)).take("dense_mask", shape, FLOAT32)

    push = dict(zip(("items", "heads", "queries", "keys", "left", "right"), (*shape, *_reach(call)), strict=True))
    push |= {"kv_len": call.k.shape[2], "first_query": queries.start, "from_last_key": call.q_offset is None}
    push["origin"] = call.q_offset if isinstance(call.q_offset, int) else -call.q.shape[2]
    bindings: dict[str, Tensor | None] = {"result": result}
    for name, array in (("mask", call.mask), ("bias", call.bias)):
        push[f"{name}_format"] = _NONE if array is None else FORMATS[array.dtype]
        push |= {f"{name}_stride{axis}": 0 if array is None else array.strides[axis] for axis in range(4)}
        if array is not None:
            for axis, span in enumerate((items, heads, queries)):
                array = array.narrow(axis, span.start, shape[axis])
            bindings[name] = array
    q_offsets = call.q_offset if isinstance(call.q_offset, Tensor) else None
    for name, vector, span in (
        ("slopes", call.alibi_slopes, heads),
        ("kv_lens", call.kv_lens, items),
        ("q_offsets", q_offsets, items),
    ):
        push[f"has_{name}"] = vector is not None
        bindings[name] = None if vector is None else vector.narrow(0, span.start, len(span))
    run("dense_mask", bindings, result.size, push=push, work=64)
    return result


def _reach(call: AttentionCall) -> tuple[int, int]:
    """How far behind and ahead of itself a query sees."""
    left, right = (_NONE if side is None else min(side, _NONE) for side in call.window)
    return left, 0 if call.causal else right
