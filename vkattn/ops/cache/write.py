"""Writes new tokens into a KV cache's storage. It keeps no state: all that it reads and changes is an argument."""

from vkattn.compiler.module import Scalar
from vkattn.core.copy import dense
from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.splitting import Axes, Part, split
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FORMATS, Q8_0
from vkattn.integers import ceil_div

_UNITS_EACH = 4  # that an invocation takes before another workgroup is worth it
# The work is [items, heads, tokens, slots]. Only the device knows where a token lands, so each meets all slots.
_NEW, _STORED, _HEADS = (0, 1, 2), (0, 1, 3), (0, 1)


def append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    key_reference: Tensor | None,
    first_keys: Tensor | None,
    lengths: Tensor,
    counts: Tensor | None,
) -> None:
    """Write the first `counts` of k and v [B,Hk,S,·] at `lengths`, and advance those.

    An item without room is left alone, and sets the flag that follows the B lengths.
    """
    device, counts = k.device, None if counts is None else dense(counts)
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

    whole: dict[str, tuple[Tensor, Axes]] = {
        "key": (k, _NEW),
        "value": (v, _NEW),
        "key_cache": (k_cache, _STORED),
        "value_cache": (v_cache, _STORED),
    }
    if key_reference is not None and first_keys is not None:
        _choose_reference(k, k_cache, key_reference, first_keys, lengths, counts)
        whole["reference"] = (key_reference, _HEADS)

    def too_many_items(part: Part) -> int | None:
        return 0 if part.shape[0] > limits.workgroup_count[1] else None

    def run(part: Part, advance: bool) -> None:
        part_items, heads, part_tokens, slots = part.shape
        units = heads * part_tokens * row_units
        groups = min(ceil_div(max(units, 1), threads * _UNITS_EACH), limits.workgroup_count[0])
        arrays = {name: part.of(*array) for name, array in whole.items()}
        push: dict[str, Scalar] = {
            "first_item": part.origin[0],
            "heads": heads,
            "first_token": part.origin[2],
            "tokens": part_tokens,
            "first_slot": part.origin[3],
            "slots": slots,
            "items": items,
            "new_tokens": tokens,
            "capacity": k_cache.shape[2],
            "has_counts": counts is not None,
            "advance": advance,
            "reference_batch": 0,
            "reference_head": 0,
        }
        for name, array in arrays.items():
            push |= row_strides(name, array)
        bindings = {**arrays, "lengths": lengths, "counts": counts}
        loops = 2 * ceil_div(units, groups * threads) + 2
        launch(device, kernel, (groups, part_items, 1), bindings, push, loops=loops, work=64 * part_items * units)

    shape = (*k.shape[:3], k_cache.shape[2])
    parts = list(split(shape, list(whole.values()), too_many_items))
    at_once = len(parts) == 1 and k.shape[1] * tokens * row_units <= threads * _UNITS_EACH
    for part in parts:
        run(part, advance=at_once)
    if not at_once:  # the lengths advance last, in dispatches that write no head
        for part in split((items, 0, *shape[2:]), [], too_many_items):
            run(part._replace(whole=shape), advance=True)


def _choose_reference(
    k: Tensor, k_cache: Tensor, reference: Tensor, first_keys: Tensor, lengths: Tensor, counts: Tensor | None
) -> None:
    """Update the reference key of the items that still have fewer keys than it is chosen from."""
    items, heads, samples, head_dim = first_keys.shape
    _, most_heads, most_items = k.device.capabilities.limits.workgroup_count
    kernel = specialize("key_reference", {"HEAD_DIM": head_dim, "SOURCE_FORMAT": FORMATS[k.dtype], "SAMPLES": samples})
    whole = {"key": k, "key_cache": k_cache, "first_keys": first_keys, "reference": reference}
    whole = {name: array.narrow(2, 0, min(array.shape[2], samples)) for name, array in whole.items()}

    def axis_over_limit(part: Part) -> int | None:
        return 0 if part.shape[0] > most_items else 1 if part.shape[1] > most_heads else None

    for part in split((items, heads), [(array, _HEADS) for array in whole.values()], axis_over_limit):
        arrays = {name: part.of(array) for name, array in whole.items()}
        push: dict[str, Scalar] = {"first_item": part.origin[0], "new_tokens": k.shape[2]}
        push |= {"capacity": k_cache.shape[2], "has_counts": counts is not None}
        for name, array in arrays.items():
            push |= row_strides(name, array)
        groups = (ceil_div(head_dim, 32), part.shape[1], part.shape[0])
        bindings = {**arrays, "lengths": lengths, "counts": counts}
        launch(k.device, kernel, groups, bindings, push, loops=2 * samples, work=16 * arrays["first_keys"].size)
