"""Attention over what a KV cache holds."""

from typing import Any, NamedTuple

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import float_array, head_major
from vkattn.core.arrays import Array, ArrayLike, common_device, is_broadcast
from vkattn.core.host_arrays import host_array, is_torch, to_torch
from vkattn.core.host_calls import HostCall
from vkattn.core.tensor import Tensor
from vkattn.dtypes import DEVICE_FLOATS, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.integers import round_up
from vkattn.ops.attention.api import is_fused, run_checked
from vkattn.ops.attention.arguments import check_options
from vkattn.ops.attention.functions import traced
from vkattn.ops.cache.lengths import CacheLengths
from vkattn.ops.cache.storage import Store, first_slots

_KEY_STEP = 256  # plans are made for lengths rounded up to this, and so serve many steps
_MOST_KEYS_IN_PLACE = 1024  # up to here few workgroups read a query, so it may stay in the mailbox
_TERMS = ("mask", "bias", "sinks")
_OPTIONS = ("mask", "bias", "scale", "q_offset", "window", "softcap", "sinks", "alibi_slopes", "score_mod", "mask_mod")


class _Stored(NamedTuple):
    """What a call reads of the cache: the first arguments of `_attend_stored`."""

    k: Tensor
    v: Tensor
    key_reference: Tensor | None
    lengths: Tensor | None
    keys: int
    head_dim: int
    value_dim: int


def attend_cached(
    store: Store,
    layer: int,
    lengths: CacheLengths,
    head_sizes: tuple[int, int],
    host: HostCall,
    q: ArrayLike,
    out: ArrayLike,
    causal: bool,
    layout: str,
    return_lse: bool,
    kernel: str,
    options: dict[str, Any],
) -> Any:
    """`KVCache.attend`, with its `own_options`, inside `device.operation()`. `head_sizes` are those of k and v."""
    fused, device = is_fused(kernel), lengths.device
    graph = device.capturing
    # The ported kernels take no lengths, so they serve a cache whose items are equally long.
    uniform = not fused and graph is None and np.ptp(lengths.read()) == 0
    if graph is not None:
        keys = lengths.capacity
    else:
        keys = min(lengths.capacity, round_up(lengths.longest_bound, 1 if uniform else _KEY_STEP))
    if "mask" in options or "bias" in options:
        keys = _fit_terms(options, keys, lengths)
    stored = _Stored(store.k, store.v, store.key_reference, None if uniform else lengths.on_device, keys, *head_sizes)
    if fused and type(q) is not Tensor and out is None and return_lse is False:
        array = host_array(q, "q") if type(q) is not np.ndarray and is_torch(q) else q
        result = _attend_by_mailbox(host, layer, stored, array, causal, layout, kernel, options)
        if result is not None:
            return result if array is q else to_torch(result)
    call = (q, out, causal, layout, return_lse, kernel)
    if fused:
        result = prepared.call(device, _attend_stored, *stored, *call, **options)
    else:
        result = _attend_stored(*stored, *call, **options)
    if graph is not None:
        lengths.join(graph)
    return result


def _attend_by_mailbox(
    host: HostCall, layer: int, stored: _Stored, q: Any, causal: bool, layout: str, kernel: str, options: dict[str, Any]
) -> HostArray | None:
    """For a small q on the host, and options that are there too. None if the call has to take the usual path."""
    device, value_dim = stored.k.device, stored.value_dim
    # Rows of part of a word are stored with atomics, which not every bus carries.
    if type(q) is not np.ndarray or q.ndim != 4 or q.dtype not in DEVICE_FLOATS or value_dim * q.itemsize % 8:
        return None
    terms, constants = {}, {}
    for name, value in options.items():
        if name in _TERMS and (type(value) is np.ndarray or is_torch(value)):
            terms[name] = host_array(value, name)
        else:
            constants[name] = value
    signature = prepared.constants_signature(device, (causal, layout, kernel, *constants.values()))
    if signature is None or (terms and any(map(is_broadcast, terms.values()))):
        return None
    result = ((*q.shape[:3], value_dim), q.dtype)
    if not host.stage((layer, stored.keys, signature, *constants, *terms), (q, *terms.values()), result):
        return None

    def dispatch(*tensors: Tensor) -> None:
        q, *others, out = tensors
        named = dict(zip(terms, others, strict=True))
        prepared.call(device, _attend_in_mailbox, stored, q, out, causal, layout, kernel, **named, **constants)

    host.run(dispatch)
    return host.result()


def _attend_in_mailbox(
    stored: _Stored, q: Tensor, out: Tensor, causal: bool, layout: str, kernel: str, **options: Any
) -> None:
    """What a kernel may read many times crosses the bus once, into a copy."""
    queries = q.shape[2 if layout == "bhsd" else 1]
    if queries > 1 or stored.keys > _MOST_KEYS_IN_PLACE:
        q = q.copy()
    options = {name: value.copy() if isinstance(value, Tensor) else value for name, value in options.items()}
    _attend_stored(*stored, q, out, causal, layout, False, kernel, **options)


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


def own_options(options: dict[str, Any], lengths: CacheLengths) -> dict[str, Any]:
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
    if "score_mod" in own or "mask_mod" in own:
        own["functions"] = traced(own.pop("score_mod", None), own.pop("mask_mod", None))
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
