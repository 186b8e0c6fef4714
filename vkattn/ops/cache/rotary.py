"""Writes new tokens with RoPE on the way in (shaders/ops/cache/append_rotary.comp)."""

import numpy as np

from vkattn.core.arrays import ArrayLike, common_device, resident, upload
from vkattn.core.launch import specialize
from vkattn.core.splitting import Axes
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32, FLOAT64, FORMATS, NO_FORMAT, Q8_0, DType
from vkattn.integers import round_up
from vkattn.ops.cache.write import NEW, STORED, launch_part, parts_of, workgroup_threads, write
from vkattn.ops.layers.rope import checked_frequencies, rates
from vkattn.runtime.device import Device

_CHUNK = 4
_THREADS = 128
_MEMBERS = 4  # a further axis of the work: the query heads of a KV head
_MOST_TABLES = 256


class FrequencyTables:
    """Frequencies on the device. Those from the host are found again by their values, and so uploaded once."""

    def __init__(self, device: Device, head_dim: int) -> None:
        self._device, self._head_dim = device, head_dim
        self._known: dict[object, Tensor] = {}

    def find(self, frequencies: ArrayLike) -> tuple[Tensor | None, int]:
        """The table, of floats or else of rates, and its number of pairs."""
        if frequencies is None:
            return None, 0
        if type(frequencies) is np.ndarray and (table := self._known.get(_identity(frequencies))) is not None:
            return table, frequencies.size
        array = checked_frequencies(frequencies, self._head_dim, "k")
        if isinstance(array, Tensor):
            return resident(array, common_device(self._device, {"frequencies": array}), "frequencies"), array.size
        if (identity := _identity(array)) not in self._known:
            if len(self._known) >= _MOST_TABLES:
                del self._known[next(iter(self._known))]
            with self._device.unobserved():
                words = rates(tuple(array.astype(FLOAT64).tolist()))
                self._known[identity] = upload(words, self._device, "frequencies")
        return self._known[identity], array.size


def _identity(array: ArrayLike) -> object:
    return array.dtype, array.shape, array.tobytes()


def write_turned(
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
    table: Tensor | None,
    pairs: int,
    interleaved: bool,
) -> Tensor | None:
    """As `write`, but k is turned, and so is q [B,H,S,D], which is returned in `layout`."""
    device = k.device
    items, heads, tokens, head_dim = k.shape
    staging, row = k_cache.dtype == Q8_0, round_up(head_dim, 8)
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
    constants = {
        "local_size_x": workgroup_threads(device, _THREADS),
        "HEAD_DIM": head_dim,
        "VALUE_DIM": value_dim,
        "GROUP": group,
        "PAIRS": pairs,
        "INTERLEAVED": interleaved,
        "SOURCE_FORMAT": FORMATS[k.dtype],
        "CACHE_FORMAT": FORMATS[keys.dtype],
        "QUERY_FORMAT": NO_FORMAT if q is None else FORMATS[q.dtype],
        "RESULT_FORMAT": NO_FORMAT if q is None else FORMATS[q_dtype],
        "FREQUENCY_FORMAT": NO_FORMAT if table is None or table.dtype.kind == "u" else FORMATS[table.dtype],
        "STAGING": staging,
    }
    shared = {"lengths": lengths, "frequencies": table if pairs else None}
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
