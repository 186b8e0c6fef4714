"""Writes new tokens with a norm and RoPE on the way in (shaders/ops/cache/append_rotary.comp)."""

from typing import NamedTuple

import numpy as np

from vkattn.core import prepared
from vkattn.core.arguments import flag, float_array, number
from vkattn.core.arrays import Array, ArrayLike, common_device, resident, upload
from vkattn.core.launch import specialize
from vkattn.core.splitting import Axes
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FLOAT64, FORMATS, NO_FORMAT, QUANTIZED, DType, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.integers import round_up
from vkattn.ops.cache.storage import Store
from vkattn.ops.cache.write import NEW, STORED, launch_part, parts_of, workgroup_threads, write
from vkattn.ops.layers.norms import rms_norm
from vkattn.ops.layers.rope import checked_frequencies, rates
from vkattn.runtime.device import Device

_CHUNK = 4
_THREADS = 128
_MEMBERS = 4  # a further axis of the work: the query heads of a KV head
_MOST_TABLES = 256


class Turning(NamedTuple):
    """The options of `KVCache.write`, as they were passed."""

    frequencies: ArrayLike
    interleaved: bool
    q_norm: ArrayLike
    k_norm: ArrayLike
    eps: float


class LayerWriter:
    """Writes the layers of one cache. Host frequencies and weights are known by their values, and so uploaded once."""

    def __init__(self, device: Device, head_dim: int, value_dim: int) -> None:
        self._device, self._head_dim = device, head_dim
        self._tables: dict[object, Tensor] = {}
        key_row, value_row = round_up(head_dim, 8), round_up(value_dim, 8)
        self._can_norm = value_row % key_row == 0 and key_row // _CHUNK <= workgroup_threads(device, _THREADS)

    def write(
        self,
        k: Tensor,
        v: Tensor,
        store: Store,
        lengths: Tensor,
        q: Tensor | None,
        q_dtype: DType,
        layout: str,
        turning: Turning,
    ) -> Tensor | None:
        """Fill the slots of the last `extend`, and return the turned q. All but that are in "bhsd" order."""
        device, frequencies, interleaved = self._device, turning.frequencies, flag("interleaved", turning.interleaved)
        q_norm, k_norm = self._checked_weight("q_norm", turning.q_norm), self._checked_weight("k_norm", turning.k_norm)
        if (eps := number("eps", turning.eps)) < 0:
            raise InvalidArgumentError(f"eps is {eps!r}; pass a number of at least 0")
        if q is None and q_norm is not None:
            raise InvalidArgumentError("q_norm is given without q; pass both, or neither")
        if q is None and frequencies is None and k_norm is None:
            prepared.call(device, write, k, v, *store, lengths)
            return None
        if frequencies is not None and (type(frequencies) is not np.ndarray or frequencies.dtype != FLOAT64):
            frequencies = checked_frequencies(frequencies, self._head_dim, "k")
        # The kernel finds the norms' weights behind the frequencies, in one table that the host makes.
        if not self._can_norm or Tensor in (type(frequencies), type(q_norm), type(k_norm)):
            q = q if q_norm is None else rms_norm(q, q_norm, eps)
            k = k if k_norm is None else rms_norm(k, k_norm, eps)
            q_norm = k_norm = None
        if isinstance(frequencies, Tensor):
            table = resident(frequencies, common_device(device, {"frequencies": frequencies}), "frequencies")
        else:
            table = self._table(frequencies, q_norm, k_norm)
        rope = (table, 0 if frequencies is None else frequencies.size, interleaved)
        call = (k, v, *store, lengths, q, q_dtype, layout, *rope, q_norm is not None, k_norm is not None, eps)
        return prepared.call(device, _write_turned, *call)

    def _checked_weight(self, name: str, weight: ArrayLike) -> Array | None:
        if weight is None:
            return None
        array = float_array(name, weight)
        if array.shape != (self._head_dim,):
            raise InvalidArgumentError(f"{name} has shape {array.shape}; it must be {(self._head_dim,)}, like a head")
        common_device(self._device, {name: array})
        return array

    def _table(self, *arrays: ArrayLike) -> Tensor:
        """Of the frequencies and the two norms' weights, each a host array or None."""
        identity = tuple([None if array is None else (array.dtype, array.shape, array.tobytes()) for array in arrays])
        if (table := self._tables.get(identity)) is None:
            frequencies, *weights = arrays
            words: list[HostArray] = []
            if frequencies is not None:
                exact = checked_frequencies(frequencies, self._head_dim, "k").astype(FLOAT64)
                words.append(rates(tuple(np.asarray(exact).tolist()))[: 2 * exact.size])
            for weight in weights:
                words.append((np.ones(self._head_dim) if weight is None else weight).astype(FLOAT32).view(np.uint32))
            if len(self._tables) >= _MOST_TABLES:
                del self._tables[next(iter(self._tables))]
            with self._device.unobserved():
                table = self._tables[identity] = upload(np.concatenate(words), self._device, "frequencies")
        return table


def _write_turned(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    key_reference: Tensor | None,
    first_keys: Tensor | None,
    lengths: Tensor,
    q: Tensor | None,
    q_dtype: DType,
    layout: str,
    table: Tensor,
    pairs: int,
    interleaved: bool,
    norms_query: bool,
    norms_key: bool,
    eps: float,
) -> Tensor | None:
    """As `write`, but k is turned, and so is q [B,H,S,D], which is returned in `layout`."""
    device = k.device
    items, heads, tokens, head_dim = k.shape
    staging, row = k_cache.dtype in QUANTIZED, round_up(head_dim, 8)
    keys = Tensor.empty(device, (items, heads, tokens, row), FLOAT32) if staging else k_cache
    whole: dict[str, tuple[Tensor, Axes]] = {"key": (k, NEW), "key_cache": (keys, NEW if staging else STORED)}
    if not staging:
        whole |= {"value": (v, NEW), "value_cache": (v_cache, STORED)}
    group, result, strides = 0, None, {}
    if q is not None:
        group, order = q.shape[1] // heads, ["bhsd".index(axis) for axis in layout]
        result = Tensor.empty(device, (*q.permute(*order).shape[:3], row), q_dtype)
        for name, array in (("query", q), ("result", result.permute(*order))):
            whole[name] = (_by_kv_head(array, group), (*NEW, _MEMBERS))
            strides[name + "_head"] = array.strides[1] * (array.shape[1] > 1)
    value_dim = 0 if staging else v.shape[3]
    threads, norms = workgroup_threads(device, _THREADS), norms_query or norms_key
    constants = {
        "THREADS": threads - threads % (row // _CHUNK) if norms else threads,
        "HEAD_DIM": head_dim,
        "VALUE_DIM": value_dim,
        "GROUP": group,
        "PAIRS": pairs,
        "INTERLEAVED": interleaved,
        "SOURCE_FORMAT": FORMATS[k.dtype],
        "CACHE_FORMAT": FORMATS[keys.dtype],
        "QUERY_FORMAT": NO_FORMAT if q is None else FORMATS[q.dtype],
        "RESULT_FORMAT": NO_FORMAT if q is None else FORMATS[q_dtype],
        "FREQUENCY_FORMAT": NO_FORMAT if table.dtype.kind == "u" else FORMATS[table.dtype],
        "STAGING": staging,
        "NORMS_QUERY": norms_query,
        "NORMS_KEY": norms_key,
        "EPS": eps if norms else 0.0,
    }
    shared = {"lengths": lengths, "frequencies": table if pairs or norms else None}
    for part in parts_of((items, heads, tokens, keys.shape[2], group), whole, device):
        members = part.shape[_MEMBERS]
        kernel = specialize("append_rotary", {**constants, "MEMBERS": members})
        chunks = ((members + 1) * row + round_up(value_dim, 8)) // _CHUNK
        launch_part(device, kernel, part, whole, shared, strides, chunks, chunks_each=1)
    if staging:
        write(keys.narrow(3, 0, head_dim), v, k_cache, v_cache, key_reference, first_keys, lengths)
    return None if result is None else result.narrow(3, 0, head_dim)


def _by_kv_head(array: Tensor, group: int) -> Tensor:
    """[B,H,S,D] as [B,Hk,S,group,D], so that a split keeps the query heads with their KV head."""
    (items, heads, tokens, columns), (item, head, token, column) = array.shape, array.strides
    return array.view((items, heads // group, tokens, group, columns), (item, head * group, token, head, column))
