"""A Transformers cache whose keys and values stay on the device."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from vkattn.core.arrays import deliver
from vkattn.ops.cache.api import KVCache, stored_tokens
from vkattn.runtime.device import Device

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel),
}


class DeviceCache(Cache):
    """For `past_key_values=`: one `KVCache` per layer, so that a step uploads only its new tokens.

    Args:
        dtype: How tokens are stored, as in `KVCache`. By default, as the model makes them.
        capacity: The most tokens per item. Without it the cache grows.
        device: By default `default_device()`.
    """

    def __init__(self, *, dtype: Any = None, capacity: int | None = None, device: Device | None = None) -> None:
        super().__init__(layer_class_to_replicate=functools.partial(_Layer, dtype, capacity, device))

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceCache:
        """Copies on the device, as reusing a prompt's cache needs."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, layers=[layer.copy() for layer in self.layers])
        return twin


class _Resident(torch.Tensor):
    """What a model gets in place of cached keys or values. It has their shape, and is downloaded only if used."""

    cache: KVCache
    part: int  # 0 for keys, 1 for values

    @staticmethod
    def of(cache: KVCache, part: int, tokens: int, dtype: torch.dtype) -> _Resident:
        shape = (cache.batch, cache.kv_heads, tokens, (cache.head_dim, cache.value_dim)[part])
        stand_in: _Resident = torch.full((), torch.nan, dtype=dtype).expand(shape).as_subclass(_Resident)
        stand_in.cache, stand_in.part = cache, part
        return stand_in

    def download(self) -> torch.Tensor:
        return deliver(stored_tokens(self.cache, self.shape[2])[self.part], self).to(self.dtype)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _NEED_NO_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        warnings.warn(
            "the keys or values in a DeviceCache are used outside vkattn's attention, so each use downloads them. "
            'Set attn_implementation="vkattn"; if it is set, this model is faster with its default cache',
            RuntimeWarning,
            stacklevel=1,
        )
        return function(*_downloaded(args), **{name: _downloaded(value) for name, value in (kwargs or {}).items()})


def _downloaded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_downloaded(item) for item in value])
    return value.download() if isinstance(value, _Resident) else value


def cache_behind(key: torch.Tensor, value: torch.Tensor) -> KVCache | None:
    """The cache whose whole contents `key` and `value` stand for, if there is one."""
    if not (isinstance(key, _Resident) and isinstance(value, _Resident)):
        return None
    whole = key.cache is value.cache and (key.part, value.part) == (0, 1) and key.shape[2] == key.cache.lengths[0]
    return key.cache if whole else None


class _Layer(CacheLayerMixin):
    """It keeps every token, also in a sliding-window layer: the model's mask hides the old ones."""

    is_sliding = False
    is_croppable = True
    keys: Any
    values: Any

    def __init__(self, dtype: Any, capacity: int | None, device: Device | None) -> None:
        super().__init__()
        self._settings = dtype, capacity, device
        self._cache: KVCache | None = None

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batch, heads, _, head_dim = key_states.shape
        stored, capacity, device = self._settings
        self.dtype, self.device = key_states.dtype, key_states.device
        stored = stored or (torch.float32 if self.dtype == torch.float64 else self.dtype)
        value_dim = value_states.shape[3]
        self._hold(KVCache(batch, heads, head_dim, value_dim=value_dim, dtype=stored, capacity=capacity, device=device))

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._cache is None:
            self.lazy_initialization(key_states, value_states)
        assert self._cache is not None
        self._cache.append(key_states, value_states.to(key_states.dtype))
        self._hold(self._cache)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return 0 if self._cache is None else int(self._cache.lengths[0])

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return self._settings[1] or -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self._cache = self.keys = self.values = None
        self.is_initialized = False

    def crop(self, tokens: int) -> None:
        """Drop that many tokens if negative, or keep that many if positive."""
        if self._cache is not None and tokens:
            self._cache.truncate(int(tokens if tokens > 0 else max(self.get_seq_length() + tokens, 0)))
            self._hold(self._cache)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._cache is not None:
            self.batch_select_indices(torch.arange(self._cache.batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._cache is None:
            return
        items = torch.arange(self._cache.batch)[indices]
        if len(items) == self._cache.batch:
            self._cache.reorder(items)
        else:  # a KVCache's batch is fixed
            keys, values = self.keys.download()[items], self.values.download()[items]
            self.reset()
            self.update(keys, values)

    def copy(self) -> _Layer:
        twin = _Layer(*self._settings)
        if self._cache is not None:
            twin.lazy_initialization(self.keys, self.values)
            assert twin._cache is not None
            twin._cache.append(*stored_tokens(self._cache, self.get_seq_length()))
            twin._hold(twin._cache)
        return twin

    def _hold(self, cache: KVCache) -> None:
        self._cache, self.is_initialized = cache, True
        self.keys, self.values = (_Resident.of(cache, part, self.get_seq_length(), self.dtype) for part in (0, 1))
