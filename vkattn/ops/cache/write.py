"""Writes new tokens into a KV cache's storage. It keeps no state: all that it reads and changes is an argument."""

from typing import NamedTuple

from vkattn.compiler.module import Scalar
from vkattn.core.copy import dense
from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS, Q8_0
from vkattn.integers import ceil_div, halves

_UNITS_EACH = 4  # that an invocation takes before another workgroup is worth it


class _Part(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    first_item: int = 0
    first_token: int = 0
    first_slot: int = 0


def append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, counts: Tensor | None) -> None:
    """Write the first `counts` of k and v [B,Hk,S,·] at `lengths`, and advance those.

    An item without room is left alone, and sets the flag that follows the B lengths.
    """
    device, counts = k.device, counts and dense(counts)
    limits = device.capabilities.limits
    items, _, tokens, head_dim = k.shape
    threads = min(256, limits.workgroup_invocations, limits.workgroup_size[0])
    kernel = specialize(
        "append",
        {
            "local_size_x": threads,
            "HEAD_DIM": head_dim,
            "VALUE_DIM": v.shape[3],
            "SOURCE_FORMAT": FORMATS[k.dtype],
            "CACHE_FORMAT": FORMATS[k_cache.dtype],
        },
    )
    unit = 32 if k_cache.dtype == Q8_0 else 8
    row_units = ceil_div(head_dim, unit) + ceil_div(v.shape[3], unit)

    def run(part: _Part, advance: bool) -> None:
        part_items, heads, part_tokens, _ = part.k.shape
        units = heads * part_tokens * row_units
        groups = min(ceil_div(max(units, 1), threads * _UNITS_EACH), limits.workgroup_count[0])
        arrays = {"key": part.k, "value": part.v, "key_cache": part.k_cache, "value_cache": part.v_cache}
        push: dict[str, Scalar] = {
            "first_item": part.first_item,
            "heads": heads,
            "first_token": part.first_token,
            "tokens": part_tokens,
            "first_slot": part.first_slot,
            "slots": part.k_cache.shape[2],
            "items": items,
            "new_tokens": tokens,
            "capacity": k_cache.shape[2],
            "has_counts": counts is not None,
            "advance": advance,
        }
        for name, array in arrays.items():
            push |= row_strides(name, array)
        bindings = {**arrays, "lengths": lengths, "counts": counts}
        loops = 2 * ceil_div(units, groups * threads) + 2
        launch(device, kernel, (groups, part_items, 1), bindings, push, loops=loops, work=64 * part_items * units)

    whole = _Part(k, v, k_cache, v_cache)
    parts = _bindable(whole)
    if len(parts) == 1 and k.shape[1] * tokens * row_units <= threads * _UNITS_EACH:
        run(whole, advance=True)
        return
    for part in parts:
        run(part, advance=False)
    no_heads = [array.narrow(1, 0, 0) for array in (k, v, k_cache, v_cache)]
    for part in _bindable(_Part(no_heads[0], no_heads[1], no_heads[2], no_heads[3])):
        run(part, advance=True)


def _bindable(part: _Part) -> list[_Part]:
    """`part`, cut until the device can bind each array. Where a token lands is known only there, hence all slots."""
    limits = part.k.device.capabilities.limits
    arrays = (part.k, part.v, part.k_cache, part.v_cache)
    index = max(range(4), key=lambda index: arrays[index].span_bytes)
    widest, axis = arrays[index], 0
    if widest.span_bytes > limits.binding_reach:
        axis = widest.narrow(3, 0, 1).widest_axis
    elif widest.shape[0] <= limits.workgroup_count[1]:
        return [part]
    if widest.shape[axis] == 1:
        return [part]
    cuts_source, cuts_cache = axis < 2 or index < 2, axis < 2 or index >= 2
    parts = []
    for start, length in halves(widest.shape[axis]):
        k, v = (array.narrow(axis, start, length) if cuts_source else array for array in arrays[:2])
        k_cache, v_cache = (array.narrow(axis, start, length) if cuts_cache else array for array in arrays[2:])
        firsts = (
            part.first_item + start * (axis == 0),
            part.first_token + start * (not cuts_cache),
            part.first_slot + start * (not cuts_source),
        )
        parts += _bindable(_Part(k, v, k_cache, v_cache, *firsts))
    return parts
