"""Inputs for a model, guessed from its signature and config. Each guess is tried until `eager` takes one."""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from tools.transformers_sweep.tiny import IMAGE_TOKEN

Inputs = dict[str, Any]
BATCH, TOKENS, PADDING = 2, 12, 3
_GRID = 4  # patches along each side of an image of any size


def parameters(model: PreTrainedModel) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def guesses(model: PreTrainedModel, generates: bool) -> Iterator[Inputs]:
    """The richest first, so that as much of the model runs as can."""
    torch.manual_seed(2)
    names = parameters(model)
    text = {"input_ids": torch.randint(3, 100, (BATCH, TOKENS))} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": torch.randint(3, 100, (BATCH, 7))} if "decoder_input_ids" in names else {}
    for media in itertools.chain(_images(model, names), _sounds(model, names)):
        media |= _companions(media, names)
        if text and any(hasattr(model.config, name) for name in ("image_token_id", "image_token_index")):
            yield from (media | prompt | decoder for prompt in _prompts_with_images(model, media, text["input_ids"]))
        else:
            yield media | text | decoder
            if text and not generates:
                yield media | decoder
    if text:
        yield text | decoder
        yield text | {"bbox": torch.randint(0, 50, (BATCH, TOKENS, 4)).sort().values}
    if "past_values" in names:
        length = _setting(model, "context_length", default=64)
        yield {"past_values": torch.randn(BATCH, length, _setting(model, "num_input_channels", default=1))}
        series = dict(past_values_padding=torch.zeros(BATCH, length).long(), freq=torch.zeros(BATCH, 1).long())
        yield {"past_values": torch.randn(BATCH, length)} | {name: series[name] for name in series if name in names}
    for name in {"inputs_embeds", "hidden_states"} & set(names[:2]):
        yield {name: torch.randn(BATCH, TOKENS, _setting(model, "hidden_size", default=64))}


def padded(model: PreTrainedModel, inputs: Inputs, side: str) -> Inputs | None:
    """With the first item padded on that side, if the model takes a mask for these inputs."""
    names = parameters(model)
    masks = {}
    if "pixel_attention_mask" in inputs:
        masks["pixel_attention_mask"] = inputs["pixel_attention_mask"].clone()
    for mask, source in _MASKED:
        if mask in names and source in inputs and mask not in masks:
            shape = inputs[source].shape
            tokens = shape[-1] if source == "input_features" and shape[1] == _bins(model) else shape[1]
            masks[mask] = torch.ones(BATCH, tokens, dtype=torch.long)
    for name, mask in masks.items():
        count = PADDING if name.endswith("attention_mask") and mask.shape[1] < 100 else mask.shape[1] // 4
        mask[0, slice(count) if side == "left" else slice(-count, None)] = 0
    if "pixel_mask" in names and "pixel_values" in inputs:
        height, width = inputs["pixel_values"].shape[-2:]
        masks["pixel_mask"] = torch.ones(BATCH, height, width, dtype=torch.long)
        masks["pixel_mask"][0, :, width // 2 :] = 0
    return inputs | masks if masks else None


_MASKED = (
    *(("attention_mask", source) for source in ("input_ids", "inputs_embeds", "input_values", "input_features")),
    ("decoder_attention_mask", "decoder_input_ids"),
)


def _setting(model: PreTrainedModel, *names: str, default: Any) -> Any:
    config = model.config
    parts = (getattr(config, part, None) for part in ("vision_config", "audio_config", "encoder_config", "encoder"))
    found = (getattr(part, name, None) for part in (*parts, config) for name in names)
    value = next((each for each in found if each), default)
    return value[-1] if isinstance(value, list | tuple) else value


def _bins(model: PreTrainedModel) -> int:
    names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", "input_feat_size", "input_dim")
    return _setting(model, *names, "feature_size", default=80)


def _images(model: PreTrainedModel, names: list[str]) -> Iterator[Inputs]:
    grid_name = next((name for name in ("grid_thw", "image_grid_thw") if name in names), None)
    name = next((name for name in ("pixel_values", "pixel_values_videos", "flattened_patches") if name in names), None)
    if name is None and grid_name is None:
        return
    name = name or names[0]
    channels = _setting(model, "num_channels", "in_channels", default=3)
    side, patch = _setting(model, "image_size", "crop_size", default=64), _setting(model, "patch_size", default=16)
    if not isinstance(side, int) or not isinstance(patch, int) or side > 512:
        side, patch = 64, patch if isinstance(patch, int) else 16
    patches, pixels = _GRID * _GRID, channels * patch * patch
    if grid_name:
        grid = {grid_name: torch.tensor([[1, _GRID, _GRID]] * BATCH)}
        frames = _setting(model, "temporal_patch_size", default=1)
        for shape in ((frames * pixels,), (pixels,), (2 * pixels,), (channels, patch, patch)):
            yield {name: torch.randn(BATCH * patches, *shape)} | grid
        return
    positions = torch.cartesian_prod(torch.arange(_GRID), torch.arange(_GRID)).expand(BATCH, -1, -1)
    if "spatial_shapes" in names:
        shapes, mask = torch.full((BATCH, 2), _GRID), torch.ones(BATCH, patches, dtype=torch.long)
        yield {name: torch.randn(BATCH, patches, pixels), "spatial_shapes": shapes, "pixel_attention_mask": mask}
    for each in {"pixel_position_ids", "image_position_ids"} & set(names):
        yield {name: torch.rand(BATCH, patches, pixels), each: positions}
    if name == "flattened_patches":
        size = _setting(model, "patch_embed_hidden_size", default=pixels)
        yield {name: torch.cat([positions + 1.0, torch.randn(BATCH, patches, size)], -1)}
        return
    if "aspect_ratio_ids" in names:
        tiles = _setting(model, "max_num_tiles", default=4)
        ratios = dict(
            aspect_ratio_ids=torch.ones(BATCH, 1).long(), aspect_ratio_mask=torch.ones(BATCH, 1, tiles).long()
        )
        yield {name: torch.randn(BATCH, 1, tiles, channels, side, side)} | ratios
    frames = min(_setting(model, "num_frames", "frames_per_clip", default=2), 32)
    for axes in ((channels,), (frames, channels), (1, channels), (channels, frames)):
        images = {name: torch.randn(BATCH, *axes, side, side)}
        yield images
        if "image_sizes" in names:
            yield images | {"image_sizes": torch.full((BATCH, 2), side)}


def _sounds(model: PreTrainedModel, names: list[str]) -> Iterator[Inputs]:
    if "input_ids" in names[:1]:  # where the sound goes in a prompt is the processor's business
        return
    if "input_features" in names:
        bins, frames = _bins(model), 2 * _setting(model, "max_source_positions", default=32)
        for shape in ((bins, frames), (frames, bins), (frames, 128), (frames, 320)):
            yield {"input_features": torch.randn(BATCH, *shape)}
    if "input_values" in names:
        spectrogram = (_setting(model, "max_length", default=32), _bins(model))
        yield from ({"input_values": torch.randn(BATCH, *shape)} for shape in ((4000,), (1, 16000), spectrogram))


def _companions(media: Inputs, names: list[str]) -> Inputs:
    """Further inputs that some models cannot do without."""
    known = dict(merge_sizes=torch.full((BATCH,), 2), qformer_input_ids=torch.randint(3, 100, (BATCH, 4)))
    if "input_features" in media:
        known["input_features_mask"] = torch.ones(BATCH, max(media["input_features"].shape[1:]), dtype=torch.long)
    return {name: value for name, value in known.items() if name in names}


def _prompts_with_images(model: PreTrainedModel, media: Inputs, ids: torch.Tensor) -> Iterator[Inputs]:
    """With as many placeholders as the model makes tokens of an image, and marked as an image's where it asks."""
    try:
        features = model.get_image_features(**media)
        features = getattr(features, "pooler_output", features)
        parts = features if isinstance(features, list | tuple) else [features]
        count = sum(math.prod(part.shape[:-1]) for part in parts) // BATCH
    except Exception:
        count = 1
    if count > 300:
        return
    ids = torch.cat([ids[:, :5], torch.full((BATCH, count), IMAGE_TOKEN), ids[:, 5:]], 1)
    marks = {"token_type_ids", "mm_token_type_ids"} & set(parameters(model))
    yield {"input_ids": ids} | dict.fromkeys(marks, (ids == IMAGE_TOKEN).long())
