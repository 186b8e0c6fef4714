"""Writes new tokens into a KV cache's storage. It keeps no state: all that it reads and changes is an argument."""

from collections.abc import Mapping

from vkattn.compiler.module import Scalar
from vkattn.core.arrays import resident
from vkattn.core.copy import dense
from vkattn.core.launch import launch, row_strides, specialize
from vkattn.core.splitting import Axes, Part, split
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import FORMATS, INT32, QUANTIZED
from vkattn.integers import ceil_div
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Kernel

_THREADS = 256
_CHUNKS_EACH = 4  # that an invocation takes before another workgroup is worth it
# The work is [items, heads, tokens, slots]. Only the device knows where a token lands, so each meets all slots.
NEW, STORED, _HEADS = (0, 1, 2), (0, 1, 3), (0, 1)
_NO_STRIDES = {
    f"{name}_{axis}": 0
    for name in ("value", "value_cache", "query", "result", "reference")
    for axis in ("batch", "head", "row")
}

Arrays = Mapping[str, tuple[Tensor, Axes]]


def extend(lengths: Tensor, counts: Tensor | None, items: int, tokens: int, capacity: int) -> Tensor:
    """Advance `lengths` (shaders/ops/cache/lengths.glsl) by `counts` of `tokens`, and return the old ones."""
    device = lengths.device
    counts = None if counts is None else resident(counts, device, "counts", dense_rows=False)
    positions, threads = Tensor.empty(device, (items,), INT32), workgroup_threads(device, 64)
    groups = min(ceil_div(items, threads), device.capabilities.limits.workgroup_count[0])
    push: dict[str, Scalar] = {"items": items, "new_tokens": tokens, "capacity": capacity}
    push |= {"has_counts": counts is not None, "counts_stride": 0 if counts is None else counts.strides[0]}
    kernel = specialize("extend", {"local_size_x": threads})
    bindings = {"lengths": lengths, "counts": counts, "positions": positions}
    launch(device, kernel, (groups, 1, 1), bindings, push, loops=ceil_div(items, groups * threads) + 1, work=items)
    return positions


def write(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    key_reference: Tensor | None,
    first_keys: Tensor | None,
    lengths: Tensor,
    counts: Tensor | None = None,
    extended: bool = True,
) -> None:
    """Write k and v [B,Hk,S,·] in the slots of the last `extend`. Without `first_keys`, the reference key stays.

    If not `extended`, write their first `counts` at `lengths`, and advance those. An item without room is left alone,
    and sets the flag.
    """
    device, counts = k.device, None if counts is None else dense(counts)
    items, heads, tokens, head_dim = k.shape
    threads = workgroup_threads(device, _THREADS)
    kernel = specialize(
        "append",
        {
            "THREADS": threads,
            "HEAD_DIM": head_dim,
            "VALUE_DIM": v.shape[3],
            "KEY_FORMAT": FORMATS[k.dtype],
            "VALUE_FORMAT": FORMATS[v.dtype],
            "CACHE_FORMAT": FORMATS[k_cache.dtype],
        },
    )
    chunk = 32 if k_cache.dtype in QUANTIZED else 8
    chunks = ceil_div(head_dim, chunk) + ceil_div(v.shape[3], chunk)
    shared = {"lengths": lengths, "counts": counts}
    push: dict[str, Scalar] = {"items": items, "new_tokens": tokens, "capacity": k_cache.shape[2]}
    push |= {"has_counts": counts is not None, "extended": extended}

    whole: dict[str, tuple[Tensor, Axes]] = {
        "key": (k, NEW),
        "value": (v, NEW),
        "key_cache": (k_cache, STORED),
        "value_cache": (v_cache, STORED),
    }
    if key_reference is not None:
        whole["reference"] = (key_reference, _HEADS)
        if first_keys is not None:
            _choose_reference(k, k_cache, key_reference, first_keys, shared, push)

    shape = (items, heads, tokens, k_cache.shape[2])
    parts = parts_of(shape, whole, device)
    at_once = not extended and len(parts) == 1 and heads * tokens * chunks <= threads * _CHUNKS_EACH
    for part in parts:
        launch_part(
            device, kernel, part, whole, shared, push | {"advance": at_once}, chunks, 1 if extended else _CHUNKS_EACH
        )
    if not (at_once or extended):  # the lengths advance last, in dispatches that write no head
        for part in parts_of((items, 0, *shape[2:]), {}, device):
            launch_part(device, kernel, part._replace(whole=shape), whole, shared, push | {"advance": True}, chunks, 1)


def workgroup_threads(device: Device, wanted: int) -> int:
    limits = device.capabilities.limits
    return min(wanted, limits.threads)


def parts_of(shape: Shape, whole: Arrays, device: Device) -> list[Part]:
    most_items = device.capabilities.limits.workgroup_count[1]
    return list(split(shape, list(whole.values()), lambda part: 0 if part.shape[0] > most_items else None))


def launch_part(
    device: Device,
    kernel: Kernel,
    part: Part,
    whole: Arrays,
    shared: Mapping[str, Tensor | None],
    push: Mapping[str, Scalar],
    chunks: int,
    chunks_each: int,
) -> None:
    """One dispatch of either form of append. A KV head has `chunks` for each token, and `shared` are bound whole."""
    items, heads, tokens, slots = part.shape[:4]
    threads, total = int(kernel.constants["THREADS"]), heads * tokens * chunks
    groups = min(ceil_div(max(total, 1), threads * chunks_each), device.capabilities.limits.workgroup_count[0])
    arrays = {name: part.of(*array) for name, array in whole.items()}
    values: dict[str, Scalar] = {
        **_NO_STRIDES,
        "items": part.whole[0],
        "first_item": part.origin[0],
        "heads": heads,
        "first_token": part.origin[2],
        "tokens": tokens,
        "first_slot": part.origin[3],
        "slots": slots,
    }
    for name, array in arrays.items():
        values |= row_strides(name, array)
    loops, work = 2 * ceil_div(total, groups * threads) + 2, 64 * items * total
    launch(device, kernel, (groups, items, 1), {**arrays, **shared}, {**values, **push}, loops=loops, work=work)


def _choose_reference(
    k: Tensor,
    k_cache: Tensor,
    reference: Tensor,
    first_keys: Tensor,
    shared: Mapping[str, Tensor | None],
    sizes: Mapping[str, Scalar],
) -> None:
    """Update the reference key of the items that still have fewer keys than it is chosen from."""
    items, heads, samples, head_dim = first_keys.shape
    _, most_heads, most_items = k.device.capabilities.limits.workgroup_count
    formats = {"SOURCE_FORMAT": FORMATS[k.dtype], "CACHE_FORMAT": FORMATS[k_cache.dtype]}
    kernel = specialize("key_reference", {"HEAD_DIM": head_dim, "SAMPLES": samples, **formats})
    whole = {"key": k, "key_cache": k_cache, "first_keys": first_keys, "reference": reference}
    whole = {name: array.narrow(2, 0, min(array.shape[2], samples)) for name, array in whole.items()}

    def axis_over_limit(part: Part) -> int | None:
        return 0 if part.shape[0] > most_items else 1 if part.shape[1] > most_heads else None

    for part in split((items, heads), [(array, _HEADS) for array in whole.values()], axis_over_limit):
        arrays = {name: part.of(array) for name, array in whole.items()}
        push = {**sizes, "first_item": part.origin[0]}
        for name, array in arrays.items():
            push |= row_strides(name, array)
        groups = (ceil_div(head_dim, 32), part.shape[1], part.shape[0])
        bindings = {**arrays, **shared}
        launch(k.device, kernel, groups, bindings, push, loops=2 * samples, work=16 * arrays["first_keys"].size)
