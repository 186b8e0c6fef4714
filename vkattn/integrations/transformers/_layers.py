"""The layers of a `DeviceCache`, each the counterpart of one of `DynamicCache`'s."""

from __future__ import annotations

import contextlib
import copy
import warnings
import weakref
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from transformers import cache_utils

from vkattn import Device, DeviceInfo, KVCache, UnsupportedError
from vkattn.core.torch_calls import plain_arrays
from vkattn.integrations.transformers._stand_in import StandIn, materialized


class Storage(NamedTuple):
    """The arguments of each layer's `KVCache`."""

    dtype: Any
    capacity: int | None
    device: Device | DeviceInfo | int | str | None

    def layer(self) -> DeviceLayer:
        return DeviceLayer(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Storage:
        return self


def on_device(layer: Any, storage: Storage) -> Any:
    """The counterpart of a default layer. One with no keys, or with a meaning of its own for them, stays as it is."""
    kind, window = type(layer), getattr(layer, "sliding_window", None)
    if kind in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer):
        return DeviceLayer(storage, window)
    if kind in (
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    ):
        return _HybridLayer(storage, window, layer.number_of_states)
    return layer


class _Tokens(KVCache):
    """Its items are equally long."""

    length = 0


class _Resident(StandIn):
    """What a model gets in place of cached keys or values. It is downloaded only if used."""

    cache: _Tokens
    part: int  # 0 for keys, 1 for values
    first: int  # of the cache's tokens
    loan: _Loan | None = None  # if it is a layer's `keys` or `values`

    def materialize(self) -> torch.Tensor:
        warnings.warn(
            "the keys or values in a DeviceCache are used outside vkattn's attention, so each use downloads them. "
            'Set attn_implementation="vkattn"; if it is set, this model is faster with its default cache',
            RuntimeWarning,
            stacklevel=1,
        )
        return self.download() if self.loan is None else self.loan.values_of(self)

    def download(self) -> torch.Tensor:
        return _download(self.cache, self.part, self.first, self.first + self.sizes[2]).to(self.dtype)

    def before_write(self) -> NoReturn:
        _refuse_write()


class _Loan:
    """A layer's `keys` and `values` between two of its changes. A user may hold on to them, or write through a view."""

    def __init__(self) -> None:
        self.is_outdated = False  # the cache no longer has their tokens in those places
        self._lent: list[weakref.ref[_Resident]] = []
        self._downloads: dict[int, tuple[torch.Tensor, int]] = {}  # by part, with PyTorch's count of its writes

    def lend(self, resident: _Resident | None) -> _Resident | None:
        if resident is not None:
            resident.loan = self
            self._lent.append(weakref.ref(resident))
        return resident

    def values_of(self, resident: _Resident) -> torch.Tensor:
        if resident.part not in self._downloads:
            with torch.inference_mode(False):  # which counts no writes
                values = resident.download()
            self._downloads[resident.part] = values, values._version
        return self._downloads[resident.part][0]

    def was_written(self) -> bool:
        return any(values._version != version for values, version in self._downloads.values())

    def is_unused(self) -> bool:
        return not self._lent

    def is_held(self) -> bool:
        return any(lent() is not None for lent in self._lent)

    def outdate(self) -> None:
        """Save what is still held."""
        for resident in (lent() for lent in self._lent):
            if resident is not None:
                with contextlib.suppress(UnsupportedError):  # a quantized cache, which raises again on any use
                    self.values_of(resident)
        self.is_outdated = True


def cache_behind(key: torch.Tensor, value: torch.Tensor) -> tuple[KVCache | None, int]:
    """The cache whose newest tokens `key` and `value` stand for, if there is one, and how many come before them."""
    if not (isinstance(key, _Resident) and isinstance(value, _Resident)):
        return None, 0
    if (key.loan is not None and key.loan.is_outdated) or (value.loan is not None and value.loan.is_outdated):
        return None, 0
    paired = key.cache is value.cache and (key.part, value.part) == (0, 1) and key.first == value.first
    newest = key.sizes[2] == value.sizes[2] == key.cache.length - key.first
    return (key.cache, key.first) if paired and newest else (None, 0)


class DeviceLayer(cache_utils.CacheLayerMixin):
    """It stores every token. With a `sliding_window`, it shows a model only those that the default layer would."""

    is_croppable = True
    _cache: _Tokens | None
    _loans: list[_Loan]  # the last is of the tokens as they are now

    def __init__(self, storage: Storage, sliding_window: int | None = None) -> None:
        self._storage, self.is_sliding = storage, sliding_window is not None
        if sliding_window is not None:
            self.sliding_window = sliding_window
        self._drop_tokens()

    @property
    def keys(self) -> torch.Tensor | None:
        return self._loans[-1].lend(self._resident(0, self._first_kept()))

    @keys.setter
    def keys(self, keys: torch.Tensor | None) -> None:
        _refuse_write()

    @property
    def values(self) -> torch.Tensor | None:
        return self._loans[-1].lend(self._resident(1, self._first_kept()))

    @values.setter
    def values(self, values: torch.Tensor | None) -> None:
        _refuse_write()

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if key_states.ndim != 4 or value_states.ndim != 4:
            raise UnsupportedError(
                f"the model caches keys of shape {tuple(key_states.shape)}, not [batch, heads, tokens, size]; "
                "pass no DeviceCache"
            )
        batch, heads, _, head_dim = key_states.shape
        stored, capacity, device = self._storage
        self.dtype, self.device = key_states.dtype, key_states.device
        self._key_dtype = self.dtype  # a hybrid layer's `dtype` may be that of its recurrent states
        stored = stored or (torch.float32 if self.dtype == torch.float64 else self.dtype)
        self._cache = _Tokens(
            batch, heads, head_dim, value_dim=value_states.shape[3], dtype=stored, capacity=capacity, device=device
        )
        self.is_initialized = True

    @torch.compiler.disable
    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self._cache is None:
            self.lazy_initialization(key_states, value_states)
        assert self._cache is not None
        self._before_change(moves_tokens=False)
        first = self._first_kept()
        tokens = plain_arrays(key_states, value_states)
        if tokens is None or tokens[0].dtype != tokens[1].dtype:
            tokens = [materialized(key_states), materialized(value_states).to(key_states.dtype)]
        self._cache.append(*tokens)
        self._cache.length += tokens[0].shape[2]
        return self._resident(0, first), self._resident(1, first)

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_kept()
        return self._length - first + query_length, first

    def get_max_length(self) -> int:
        return self._storage.capacity or -1

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self._drop_tokens()

    def crop(self, tokens: int) -> None:
        """Drop that many tokens if negative, or keep that many if positive."""
        if self._cache is not None and tokens:
            self._before_change(moves_tokens=True)
            self._cache.length = int(min(tokens, self._length) if tokens > 0 else max(self._length + tokens, 0))
            self._cache.truncate(self._length)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._cache is not None:
            self.batch_select_indices(torch.arange(self._cache.batch).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)

    def take_tokens_of(self, other: DeviceLayer) -> None:
        if other._cache is not None:
            self._cache, self.is_initialized = other._cache, True
            self._key_dtype, self.dtype, self.device = other._key_dtype, other.dtype, other.device

    def __deepcopy__(self, memo: dict[int, Any]) -> DeviceLayer:
        """Copies on the device, as reusing a prompt's cache needs."""
        twin = copy.copy(self)
        twin.__dict__ = copy.deepcopy(vars(self) | {"_cache": None, "_loans": [_Loan()]}, memo)
        if self._cache is not None:
            twin.lazy_initialization(self.keys, self.values)
            assert twin._cache is not None
            twin._cache.append(*self._cache.read())
            twin._cache.length = self._length
        return twin

    @property
    def _length(self) -> int:
        return 0 if self._cache is None else self._cache.length

    def _drop_tokens(self) -> None:
        self._cache, self.is_initialized = None, False
        self._loans = [_Loan()]

    def _before_change(self, *, moves_tokens: bool) -> None:
        loans = self._loans
        if len(loans) == 1 and loans[0].is_unused():
            return
        if moves_tokens:
            for loan in loans:
                loan.outdate()
        self._loans = [*(loan for loan in loans if loan.is_held() and not loan.is_outdated), _Loan()]
        if loans[-1].was_written():
            _refuse_write()

    def _first_kept(self) -> int:
        """The oldest token that the default layer would hold now."""
        return max(self._length - self.sliding_window + 1, 0) if self.is_sliding else 0

    def _resident(self, part: int, first: int) -> _Resident | None:
        if (cache := self._cache) is None:
            return None
        shape = (cache.batch, cache.kv_heads, cache.length - first, (cache.head_dim, cache.value_dim)[part])
        resident: _Resident = _Resident.shaped(shape, self._key_dtype)
        resident.cache, resident.part, resident.first = cache, part, first
        return resident

    def _select(self, indices: torch.Tensor) -> None:
        if self._cache is None:
            return
        self._before_change(moves_tokens=True)
        items = torch.arange(self._cache.batch)[indices]
        if len(items) == self._cache.batch:
            self._cache.reorder(items)
        else:  # a KVCache's batch is fixed
            keys, values = (_download(self._cache, part, 0, self._length)[items].to(self._key_dtype) for part in (0, 1))
            self._drop_tokens()
            self.update(keys, values)


class _HybridLayer(cache_utils.LinearAttentionLayer, DeviceLayer):
    """Keys and values on the device, beside recurrent states that are Transformers' own."""

    is_compileable = False
    get_seq_length = DeviceLayer.get_seq_length
    get_max_length = DeviceLayer.get_max_length

    def __init__(self, storage: Storage, sliding_window: int | None, number_of_states: int) -> None:
        DeviceLayer.__init__(self, storage, sliding_window)
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=number_of_states)

    def lazy_initialization(self, *keys_and_values: torch.Tensor, **states: Any) -> None:
        if keys_and_values:
            DeviceLayer.lazy_initialization(self, *keys_and_values)
        else:
            super().lazy_initialization(**states)

    def reset(self) -> None:
        super().reset()
        DeviceLayer.reset(self)

    def crop(self, tokens: int) -> None:
        super().crop(tokens)
        DeviceLayer.crop(self, tokens)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        super().reorder_cache(beam_idx)
        DeviceLayer.reorder_cache(self, beam_idx)


def _download(cache: KVCache, part: int, start: int, stop: int) -> torch.Tensor:
    return torch.from_numpy(cache.read(start, stop)[part].numpy().astype(np.float32, copy=False))


def _refuse_write() -> NoReturn:
    raise UnsupportedError("the keys and values in a DeviceCache cannot be overwritten; use the model's default cache")
