"""Tiny random instances of Transformers architectures."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

LAYERS = 4
IMAGE_TOKEN = 120  # prompts use the tokens below 100
MOST_PARAMETERS = 50_000_000


def _table(*rows: tuple[int, str]) -> dict[str, int]:
    return {name: size for size, names in rows for name in names.split()}


# What can shrink whatever a model's width is.
_LENGTHS = _table(
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers depth"),
    (LAYERS, "num_spatial_layers num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers"),
    (128, "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size"),
    (256, "max_position_embeddings n_positions"),
    (16, "max_source_positions num_queries"),
    (4, "num_frames frames_per_clip"),
    (128, "unpadded_vocab_size encoder_hash_byte_group_vocab"),
    (5, "sliding_window attention_chunk_size attention_window_size sliding_window_size keep_window_size"),
    (6, "local_attention"),
    (4, "mm_tokens_per_image"),
    (2, "pooling_kernel_size"),
)
_WIDTHS = _table(
    (64, "hidden_size n_embd d_model embed_dim embedding_size word_embed_proj_dim emb_dim dim hidden_dim lru_width"),
    (64, "input_embedding_size output_embedding_size block_dim out_hidden_size projection_dim encoder_hidden_size"),
    (64, "text_hidden_size vision_hidden_size cross_attention_hidden_size output_dim projector_hidden_size"),
    (64, "projector_input_dim projector_output_dim vision_output_dim pooler_hidden_size output_hidden_size"),
    (96, "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner mlp_dim"),
    (96, "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size"),
    (96, "block_ff_dim"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (32, "moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank expert_intermediate_size"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads"),
    (4, "index_topk zero_expert_num swa_num_attention_heads encoder_num_attention_heads decoder_num_attention_heads"),
    (2, "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts linear_num_key_heads"),
    (2, "index_n_heads index_num_heads index_kpool swa_num_key_value_heads num_experts_per_token"),
    (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    (16, "head_dim d_kv v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim kv_channels"),
    (16, "index_head_dim global_head_dim state_size mamba_d_state ssm_state_size mamba_d_head mamba_head_dim"),
    (16, "swa_head_dim qk_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input laurel_rank mamba_n_heads"),
    (8, "mamba_num_heads mamba_chunk_size chunk_size"),
    (128, "mamba_d_ssm"),
)
_OFTEN_UNSET = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "vocab_size")
_ROPE = dict(rope_type="default", rope_theta=1e4)
# What the defaults of one config leave unset, or tie to another size.
_OWN: dict[str, dict[str, Any]] = {
    "bailing_hybrid": dict(num_expert_group=1),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "chameleon": dict(vocabulary_map={"<image>": IMAGE_TOKEN}),
    "cohere_compass_text": dict(rope_parameters={"full_attention": _ROPE | dict(mrope_section=[2, 2, 4])}),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=1e4, clip_qkv=8.0)),
    "diffusion_gemma_text": dict(num_experts=4, top_k_experts=2, moe_intermediate_size=32),
    "dory": dict(n_input_layers=1, n_recurrent_layers=2, n_output_layers=1),
    "dots1": dict(n_shared_experts=1),
    "dots3_note_text": dict(per_layer_config={}, shared_experts_intermediate_size=32, head_dim=16),
    "emu3_vqgan": dict(base_channels=32, channel_multiplier=[1, 1], codebook_size=64, hidden_size=32),
    "emu3": dict(vocabulary_map={"<image>": IMAGE_TOKEN, "<|extra_200|>": 101}),
    "esmc": dict(num_key_value_heads=4),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"] * 2),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "llama4_vision_model": dict(intermediate_size=256, projector_input_dim=64),
    "mamba2": dict(num_heads=8),
    "mimi": dict(upsample_groups=64, codebook_size=64, num_filters=8),
    "mistral4": dict(head_dim=16),
    "mllama_vision_model": dict(num_global_layers=2, vision_output_dim=192),
    "qwen4_exp_text": dict(indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=4)
    | dict(indexer_compress_ratio=2),
    "step3p5": dict(sliding_window=5),
    "xmod": dict(default_language="en_XX"),
    "zaya": dict(num_experts_per_tok=1),
}
_ENCODERS = {"encoder-decoder": "bert", "vision-encoder-decoder": "vit", "speech-encoder-decoder": "wav2vec2"}
_IMAGE_TOKENS = ("image_token_id", "image_token_index")


def configs(model_type: str, **overrides: Any) -> Iterator[PreTrainedConfig | Exception]:
    """Ever less shrunk configs, or what making them raised: not every architecture's sizes can change freely."""
    kind = CONFIG_MAPPING[model_type]
    for sizes in (_LENGTHS | _WIDTHS, _LENGTHS, {}):
        try:
            if model_type in _ENCODERS:
                parts = (next(configs(_ENCODERS[model_type])), next(configs("bert")))
                yield kind.from_encoder_decoder_configs(*parts, pad_token_id=0)
            else:
                yield kind(**_shrunk(kind(), sizes, overrides))
        except Exception as error:
            yield error


def build(kind: type[PreTrainedModel], config: PreTrainedConfig, implementation: str) -> PreTrainedModel:
    torch.manual_seed(0)
    return kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()


def check_size(kind: type[PreTrainedModel], config: PreTrainedConfig) -> None:
    with torch.device("meta"):
        count = sum(weight.numel() for weight in build(kind, config, "eager").parameters())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"{count:,} parameters")


@torch.no_grad()
def randomize(model: PreTrainedModel) -> PreTrainedModel:
    """Weights under which attention is far from uniform, and no gate that starts at zero hides its result."""
    torch.manual_seed(1)
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not weight.is_floating_point() or not weight.numel():
                continue
            if weight.ndim < 2:
                weight.add_(torch.rand_like(weight) * torch.where(weight.abs() < 0.01, 1, weight), alpha=0.3)
            else:
                convolves = hasattr(module, "kernel_size")
                weight.normal_(0, (weight[0].numel() if convolves else weight.shape[-1]) ** -0.5)
    return model


def _shrunk(default: PreTrainedConfig, sizes: dict[str, int], overrides: dict[str, Any]) -> dict[str, Any]:
    given, options = default.to_dict(), {}
    depth = getattr(default, "num_hidden_layers", None) if sizes else None
    narrow = "hidden_size" in sizes
    if "depths" in given:  # the widths of a model in stages depend on each other
        sizes = {name: size for name, size in sizes.items() if name not in _WIDTHS}
    for name, value in given.items():
        child = vars(default).get(name)
        if child is None and name == "vision_config" and narrow:  # a tower that is off by default
            child = _default_of(default.sub_configs.get(name))
        if isinstance(child, PreTrainedConfig):
            own = {key: each for key, each in child.to_dict().items() if key in ("model_type", "is_decoder")}
            options[name] = (own | _shrunk(child, sizes, {})) if sizes else child
        elif name in overrides:
            options[name] = overrides[name]
        elif name in sizes and (type(value) is int and value > 0 or value is None and name in _OFTEN_UNSET):
            options[name] = sizes[name]
        elif not sizes:
            continue
        elif name in _IMAGE_TOKENS:
            options[name] = IMAGE_TOKEN
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            options[name] = 0 if name == "pad_token_id" else 1
        elif name.endswith(("_token_id", "_token_index")) and type(value) is int:
            options[name] = 101 + len(options) % 19
        elif isinstance(value, list) and len(value) == depth and depth > LAYERS:
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            options[name] = [sizes[name]] * LAYERS if name in sizes else (kinds * LAYERS)[:LAYERS]
        elif name == "num_kv_shared_layers":
            options[name] = 2
        elif name in ("image_size", "crop_size") and type(value) is int and "depths" not in given:
            patch = given.get("patch_size") or (given.get("tubelet_size") or [None])[-1]
            options[name] = (
                min(value, 4 * patch) if type(patch) is int and (depth or "tubelet_size" in given) else value
            )
        elif name == "image_embedding_size":  # the patches along a side of that image
            options[name] = 4
        elif name in ("out_indices", "out_features", "stage_names"):
            options |= {name: value} if name == "out_indices" and not (depth and "depths" not in given) else {}
        elif name in _LAYER_INDICES and isinstance(value, list) and all(type(each) is int for each in value):
            options[name] = [1, 3][: len(value)]
    if narrow and "kv_lora_rank" in options:
        options |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in options else {})
    if narrow and _has_sections(default):
        options["rope_parameters"] = given["rope_parameters"] | _sections(given["rope_parameters"], options)
    return options | (_OWN.get(default.model_type, {}) if narrow else {})


def _default_of(kind: Any) -> PreTrainedConfig | None:
    return kind() if isinstance(kind, type) and issubclass(kind, PreTrainedConfig) else None


_LAYER_INDICES = (
    *("deepstack_visual_indexes", "fullatt_block_indexes", "cross_attention_layers", "global_attn_indexes"),
    *("intermediate_layers_indices", "attn_layer_indices", "full_attn_idxs", "moe_layers"),
    "vision_feature_layer",
)


def _has_sections(config: PreTrainedConfig) -> bool:
    """Whether the model splits its rotary frequencies among time, height and width."""
    rope = getattr(config, "rope_parameters", None)
    if not isinstance(rope, dict) or "rope_type" not in rope:
        return False
    return "mrope_section" in rope or "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())


def _sections(rope: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    pairs = int(options.get("head_dim", 16) * rope.get("partial_rotary_factor", 1)) // 2
    return {"mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]}
