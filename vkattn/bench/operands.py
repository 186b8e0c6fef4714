"""A work's inputs on the device, and the call of vkattn's public API that does it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import vkattn
from vkattn.bench.data import AttentionData, attention_data, causal_mask, linear_data, score_terms
from vkattn.bench.timing import Call
from vkattn.bench.work import Attention, Linear
from vkattn.core.tensor import Tensor
from vkattn.dtypes import HostArray
from vkattn.runtime.device import Device

PAGE_SIZE = 16


class Operands(NamedTuple):
    call: Call  # writes `out`
    out: Tensor  # NaN until then
    error: Callable[[], float]  # of `out`


def attention_operands(device: Device, work: Attention, copies: int) -> Operands:
    data = attention_data(work)
    q = vkattn.to_device(_in_layout(data.q, work), device)
    out = vkattn.to_device(np.full((*q.shape[:3], data.v.shape[3]), np.nan, q.dtype), device)
    attend = [_attend(device, work, data) for _ in range(copies)]
    check = data.error  # so that the host's arrays can go
    return Operands(
        lambda index: attend[index % copies](q, out=out, kernel=work.kernel),
        out,
        lambda: check(_in_layout(out.numpy(), work)),
    )


def filled_cache(device: Device, work: Attention, data: AttentionData, spare: int = 0) -> vkattn.KVCache:
    dtype = "q8_0" if work.keys == "q8_0" else work.dtype
    cache = vkattn.KVCache(
        work.batch, work.kv_heads, work.head_dim, dtype=dtype, capacity=work.kv_len + spare, device=device
    )
    cache.append(data.k, data.v)
    return cache


def _in_layout(array: HostArray, work: Attention) -> HostArray:
    return array.swapaxes(1, 2) if work.layout == "bshd" else array


def _attend(device: Device, work: Attention, data: AttentionData) -> Callable[..., object]:
    """Attention over a new copy of the keys and values."""
    if work.keys in ("cache", "q8_0"):
        return filled_cache(device, work, data).attend
    arrays = {"k": _in_layout(data.k, work), "v": _in_layout(data.v, work)}
    if work.keys == "paged":
        order = np.random.default_rng(0).permutation(work.batch * work.kv_len // PAGE_SIZE)
        arrays = {name: _pages(array)[order] for name, array in arrays.items()}
        arrays |= {"block_table": np.argsort(order).reshape(work.batch, -1), "kv_lens": np.array(work.visible_keys)}
    if work.padded:
        arrays["mask"] = np.arange(work.kv_len) < np.reshape(work.visible_keys, (-1, 1, 1, 1))
    if work.mask:
        arrays["mask"] = causal_mask(work)
    options: dict[str, Any] = score_terms(work)
    arrays |= {name: term for name, term in options.items() if isinstance(term, np.ndarray)}
    if work.values_in_keys:
        del arrays["v"]
    if work.kv_lens:
        options |= {name: _ragged(device, arrays.pop(name), work.kv_lens) for name in ("k", "v") if name in arrays}
        arrays["kv_lens"] = np.array(work.kv_lens)
    options |= {name: vkattn.to_device(array, device) for name, array in arrays.items()}
    if work.values_in_keys:
        options["v"] = options["k"][..., : work.value_dim]
    window, causal = None if work.window is None else (work.window - 1, 0), work.causal and not work.mask
    return functools.partial(vkattn.attention, **options, causal=causal, window=window, layout=work.layout)


def _ragged(device: Device, array: HostArray, lengths: tuple[int, ...]) -> Tensor:
    """Only the slots that hold keys are uploaded. The others may hold anything."""
    tensor = vkattn.empty(array.shape, array.dtype, device)
    for item, length in enumerate(lengths):
        tensor[item, :, :length] = array[item, :, :length]
    return tensor


def _pages(array: HostArray) -> HostArray:
    batch, heads, _, size = array.shape
    return array.reshape(batch, heads, -1, PAGE_SIZE, size).swapaxes(1, 2).reshape(-1, heads, PAGE_SIZE, size)


def linear_operands(device: Device, work: Linear, copies: int, weights: list[vkattn.QuantizedWeight]) -> Operands:
    """`weights` holds the copies of this matrix, and is filled if it is empty: works of any token count share it."""
    blocks, x, check = linear_data(work)
    while len(weights) < copies:
        weights.append(vkattn.QuantizedWeight.from_bytes(blocks, (work.rows, work.depth), work.format, device=device))
    activations = vkattn.to_device(x, device)
    out = vkattn.to_device(np.full((work.tokens, work.rows), np.nan, np.float32), device)
    return Operands(
        lambda index: vkattn.linear(activations, weights[index % copies], out=out, kernel=work.kernel),
        out,
        lambda: check(out.numpy()),
    )
