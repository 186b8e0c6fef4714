"""What a model is asked to do. A step returns tensors, and the same ones for either implementation."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from tools.transformers_sweep.inputs import Inputs, padded
from vkattn.integrations.transformers import DeviceCache

Run = Callable[[PreTrainedModel], list[torch.Tensor]]


def steps(model: PreTrainedModel, inputs: Inputs, generates: bool) -> Iterator[tuple[str, Run, Run]]:
    """(name, what the eager model runs, what vkattn's runs)"""
    left, right = padded(model, inputs, "left"), padded(model, inputs, "right")
    for name, given in (("forward", inputs), ("left padding", left), ("right padding", right)):
        if given is not None:
            run = functools.partial(forward, inputs=given)
            yield name, run, run
    if not generates:
        return
    ragged = right if model.config.is_encoder_decoder else left
    for suffix, given in (("", inputs), (", padded", ragged)):
        if given is not None:
            run = functools.partial(_generate, inputs=given)
            yield f"generate{suffix}", run, run
            yield f"DeviceCache{suffix}", run, functools.partial(run, on_device=True)
    if not model.config.is_encoder_decoder and "input_ids" in inputs:
        run = functools.partial(_in_chunks, ids=inputs["input_ids"].clamp(max=99))
        yield "DeviceCache, in chunks", run, functools.partial(run, on_device=True)


def forward(model: PreTrainedModel, inputs: Inputs) -> list[torch.Tensor]:
    """Every float output, those of padding tokens too."""
    torch.manual_seed(3)
    return _floats(model(**_copied(inputs)))


def _generate(model: PreTrainedModel, inputs: Inputs, on_device: bool = False) -> list[torch.Tensor]:
    torch.manual_seed(3)
    options = {name: value for name, value in _copied(inputs).items() if not name.startswith("decoder_")}
    if "input_ids" in options:
        options.setdefault("attention_mask", torch.ones_like(options["input_ids"]))
    if model.config.is_encoder_decoder:
        options |= dict(decoder_start_token_id=1, max_new_tokens=7)  # past the window
    if on_device:
        pair = model.config.is_encoder_decoder
        options["past_key_values"] = EncoderDecoderCache(DeviceCache(), DeviceCache()) if pair else DeviceCache()
    fixed = dict(max_new_tokens=3, do_sample=False, num_beams=1, use_cache=True, cache_implementation=None)
    fixed |= dict(pad_token_id=0, eos_token_id=None, forced_eos_token_id=None)
    return list(model.generate(**fixed | options, output_logits=True, return_dict_in_generate=True).logits)


def _in_chunks(model: PreTrainedModel, ids: torch.Tensor, on_device: bool = False) -> list[torch.Tensor]:
    """Several queries on a cache that is past its window."""
    torch.manual_seed(3)
    cache = DeviceCache() if on_device else DynamicCache(config=model.config)
    chunks = ids[:, :8], ids[:, 8:12]
    return [model(input_ids=chunk, past_key_values=cache, use_cache=True).logits for chunk in chunks]


def _copied(inputs: Inputs) -> Inputs:
    return {name: value.clone() for name, value in inputs.items()}


def _floats(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value] if value.is_floating_point() and value.numel() else []
    if isinstance(value, dict):
        value = [item for name, item in value.items() if not name.endswith("attentions")]  # only eager has them
    return [each for item in value for each in _floats(item)] if isinstance(value, list | tuple) else []
