"""A Transformers cache whose keys and values stay on the device."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedConfig, PreTrainedModel

from vkattn import ArgumentTypeError, Device, DeviceInfo, InvalidArgumentError, UnsupportedError
from vkattn.integrations.transformers._layers import DeviceLayer, Storage, on_device


class DeviceCache(Cache):
    """For `past_key_values=`: one `KVCache` per attention layer, so that a step uploads only its new tokens.

    Args:
        dtype: How tokens are stored, as in `KVCache`. By default, as the model makes them.
        capacity: The most tokens per item. Without it the cache grows.
        device: By default `default_device()`.
        config: The model's, which says what each layer keeps. By default, that of the first model to use the cache.
        offloading: Only False. Some models make another cache of this class, with `DynamicCache`'s arguments.
    """

    def __init__(
        self,
        *,
        dtype: Any = None,
        capacity: int | None = None,
        device: Device | DeviceInfo | int | str | None = None,
        config: PreTrainedConfig | None = None,
        offloading: bool = False,
    ) -> None:
        if offloading is not False and offloading is not None:
            raise UnsupportedError(
                f"offloading is {offloading!r}, but a DeviceCache stays on the device; use a DynamicCache"
            )
        if config is not None and not isinstance(config, PreTrainedConfig):
            raise ArgumentTypeError(f"config is {type(config).__name__}; pass the model's config")
        self._storage, self._config = Storage(dtype, capacity, device), config
        super().__init__(layer_class_to_replicate=self._storage.layer)
        self.reset()

    @property
    def layers(self) -> list[Any]:
        if not self._laid_out:
            self._lay_out_for_caller()
        return self._layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._layers = layers

    def reset(self) -> None:
        """Drop all tokens. Unless it was given a config, the cache can then serve another model."""
        self._layers, self._laid_out = [], False
        if self._config is not None:
            self._lay_out(self._config)

    @torch.compiler.disable
    def _lay_out_for_caller(self) -> None:
        model, pair = _callers(self)
        if model is None:
            return
        if pair is not None and pair.cross_attention_cache is self:  # it holds the encoder's tokens, all of them
            self._laid_out = True
            return
        if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
            raise UnsupportedError(f"{type(model).__name__} needs a cache of its own kind; pass no DeviceCache")
        if pair is None and model.config.is_encoder_decoder:
            raise InvalidArgumentError(
                f"{type(model).__name__} has cross-attention; pass EncoderDecoderCache(DeviceCache(), DeviceCache())"
            )
        self._lay_out(model.config)

    def _lay_out(self, config: PreTrainedConfig) -> None:
        """Take the layers of the model's default cache, and move those that hold only keys and values to the device."""
        layers = [on_device(layer, self._storage) for layer in DynamicCache(config=config).layers]
        for layer, filled in zip(layers, self._layers, strict=False):  # a caller may have written tokens by hand
            if isinstance(layer, DeviceLayer):
                layer.take_tokens_of(filled)
            elif filled.get_seq_length():
                layer.update(filled.keys, filled.values)
        self._layers, self._laid_out = layers + self._layers[len(layers) :], True


def _callers(cache: DeviceCache) -> tuple[PreTrainedModel | None, EncoderDecoderCache | None]:
    """The innermost model on the call stack, and the pair that `cache` is part of there.

    Transformers tells a cache nothing about the model, which asks it for masks and states before any attention runs.
    """
    frame, scopes = inspect.currentframe(), []
    while frame is not None and (frame := frame.f_back) is not None:
        scopes.append(frame.f_locals)
        if isinstance(model := scopes[-1].get("self"), PreTrainedModel):
            values = [value for scope in scopes for value in scope.values()]
            values += [item for keywords in values if type(keywords) is dict for item in keywords.values()]
            pairs = (value for value in values if issubclass(type(value), EncoderDecoderCache))
            return model, next((pair for pair in pairs if any(part is cache for part in vars(pair).values())), None)
    return None, None
