"""Attention over what a KV cache holds."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import float_array, head_major
from vkattn.core.arrays import Array, ArrayLike, common_device
from vkattn.core.tensor import Tensor
from vkattn.errors import InvalidArgumentError
from vkattn.integers import round_up
from vkattn.ops.attention.api import is_fused, run_checked
from vkattn.ops.attention.arguments import check_options
from vkattn.ops.attention.functions import traced
from vkattn.ops.cache.lengths import CacheLengths
from vkattn.ops.cache.storage import Store, first_slots

_KEY_STEP = 256  # plans are made for lengths rounded up to this, and so serve many steps
_OPTIONS = ("mask", "bias", "scale", "q_offset", "window", "softcap", "sinks", "alibi_slopes", "score_mod", "mask_mod")


def attend_cached(
    store_of: Callable[[int], Store],
    layer: int,
    lengths: CacheLengths,
    head_sizes: tuple[int, int],
    q: ArrayLike,
    out: ArrayLike,
    causal: bool,
    layout: str,
    return_lse: bool,
    kernel: str,
    options: dict[str, Any],
) -> Any:
    """`KVCache.attend`. `head_sizes` are those of k and v."""
    fused, device = is_fused(kernel), lengths.device
    if options:
        options = _own_options(options, lengths)
    with device.operation():
        graph, store = device.capturing, store_of(layer)
        # The ported kernels take no lengths, so they serve a cache whose items are equally long.
        uniform = not fused and graph is None and np.ptp(lengths.read()) == 0
        if graph is not None:
            keys = lengths.capacity
        else:
            keys = min(lengths.capacity, round_up(lengths.longest_bound, 1 if uniform else _KEY_STEP))
        if options:
            keys = _fit_terms(options, keys, lengths)
        stored = (
            store.k,
            store.v,
            store.key_reference,
            None if uniform else lengths.on_device,
            keys,
            *head_sizes,
        )
        call = (q, out, causal, layout, return_lse, kernel)
        if fused:
            result = prepared.call(device, _attend_stored, *stored, *call, **options)
        else:
            result = _attend_stored(*stored, *call, **options)
        if graph is not None:
            lengths.join(graph)
        return result


def _attend_stored(
    k: Tensor,
    v: Tensor,
    key_reference: Tensor | None,
    lengths: Tensor | None,
    keys: int,
    head_dim: int,
    value_dim: int,
    like: ArrayLike,
    out: ArrayLike,
    causal: bool,
    layout: str,
    return_lse: bool,
    kernel: str,
    **options: Any,
) -> Any:
    """The part that depends on its arguments alone. It covers the first `keys` slots."""
    q = head_major(like, "q", layout)
    batch, heads, queries, _ = q.shape
    if batch != k.shape[0] or heads % k.shape[1] or q.shape[3] != head_dim:
        raise InvalidArgumentError(
            f"q has {batch} items and {heads} heads of size {q.shape[3]}; this cache needs {k.shape[0]} items and "
            f"a multiple of {k.shape[1]} heads of size {head_dim}"
        )
    checked = check_options((batch, heads, queries, keys), head_dim, causal=causal, **options)
    checked.kv_lens, checked.key_reference = lengths, key_reference
    common_device(None, {"the cache": k, "q": q, "out": out, **checked.arrays()})
    k, v = first_slots(k, keys, head_dim), first_slots(v, keys, value_dim)
    return run_checked(like, q, k, v, value_dim, keys, checked, layout, return_lse, out, kernel, k.device)


def _own_options(options: dict[str, Any], lengths: CacheLengths) -> dict[str, Any]:
    """Those that are set, once it is certain that a cache takes them."""
    for name, value in options.items():
        if name == "device":
            common_device(value, {"the cache": lengths.state})
        elif name in ("kv_lens", "block_table"):
            if value is not None:
                raise InvalidArgumentError(f"{name} is given, but a KVCache knows its own tokens; leave it out")
        elif name not in _OPTIONS:
            raise InvalidArgumentError(f"{name} is not an option of attend; its others are {', '.join(_OPTIONS)}")
    own = {name: value for name, value in options.items() if name in _OPTIONS and value is not None}
    if functions := traced(own.pop("score_mod", None), own.pop("mask_mod", None)):
        own["functions"] = functions
    return own


def _fit_terms(options: dict[str, Any], keys: int, lengths: CacheLengths) -> int:
    """Bring `keys`, and the mask and bias among `options`, to the width of the narrowest, and return it."""
    terms = {
        name: float_array(name, options[name], is_mask=name == "mask") for name in ("mask", "bias") if name in options
    }
    for name, term in terms.items():
        if term.ndim and term.shape[-1] != 1 and term.shape[-1] < keys:
            keys = term.shape[-1]
            least = lengths.capacity if lengths.device.capturing else int(lengths.read().max())
            if keys < least:
                raise InvalidArgumentError(f"{name} covers {keys:,} keys; this cache needs at least {least:,}")
    for name, term in terms.items():
        options[name] = _first_keys(term, keys)
    return keys


def _first_keys(term: Array, keys: int) -> Array:
    if not term.ndim or term.shape[-1] in (1, keys):
        return term
    return term.narrow(term.ndim - 1, 0, keys) if isinstance(term, Tensor) else term[..., :keys]
