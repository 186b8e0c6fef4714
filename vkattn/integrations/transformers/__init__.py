"""Hugging Face Transformers: after `register()`, models take `attn_implementation="vkattn"`."""

import functools
import sys
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from vkattn.errors import UnsupportedError
from vkattn.integrations._torch_calls import autocast, forward_only, refuse_dropout
from vkattn.integrations.transformers._cache import DeviceCache, cache_behind
from vkattn.ops.attention.api import attention
from vkattn.runtime.device import Device

__all__ = ["DeviceCache", "register"]

# Models pass their own inputs down to attention, which has no use for them. Any other tensor may be a term of the
# scores. These are the ends of their names.
_MODEL_INPUTS = (
    *("_ids", "labels", "_embeds", "_embeddings", "hidden_states", "_values", "_features", "_sizes", "_thw"),
    *("cache_position", "num_items_in_batch", "seq_idx", "logits_to_keep", "encoder_attention_mask"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
)
_UNSUPPORTED_SETTINGS = ("output_attentions", "alibi", "alibi_slopes", "window_size", "score_mod", "block_mask")


class _Settings(NamedTuple):
    device: Device | None
    kernel: str
    ignored: frozenset[str]


def register(
    name: str = "vkattn", *, device: Device | None = None, kernel: str = "auto", ignore: Iterable[str] = ()
) -> None:
    """Make `name` a value of `attn_implementation`.

    `device` and `kernel` are those of `vkattn.attention`. An argument that a model passes, that vkattn does not know
    and that could change the result is refused, unless `ignore` names it.
    """
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
    AttentionInterface.register(name, functools.partial(_attend, _Settings(device, kernel, ignored)))
    # An implementation with no mask function is given no mask, not even for padding.
    AttentionMaskInterface.register(name, _make_mask)


def _attend(
    settings: _Settings,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """[B,H,L,D] in, [B,Lq,H,Dv] out."""
    refuse_dropout(dropout or 0, "dropout")
    _refuse_unsupported(others, settings.ignored, masked=attention_mask is not None)
    options: dict[str, Any] = dict(layout="bshd", kernel=settings.kernel, causal=False)
    options |= dict(mask=attention_mask, bias=position_bias, scale=scaling, softcap=softcap, sinks=s_aux)
    if attention_mask is None:  # a mask holds causality and the window itself
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        if causal and query.shape[2] > 1:
            options |= dict(causal=True, q_offset=0)  # a static cache's empty slots come after the last query
        if sliding_window and key.shape[2] > sliding_window:
            options["window"] = (sliding_window - 1, sliding_window - 1)

    cache = cache_behind(key, value)
    if cache is not None:
        compute = functools.partial(cache.attend, autocast(query).transpose(1, 2), **options)
    else:
        batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]  # learned queries are shared by a batch
        q, k, v = (autocast(states).expand(batch, -1, -1, -1).transpose(1, 2) for states in (query, key, value))
        compute = functools.partial(attention, q, k, v, device=settings.device, **options)
    return forward_only("vkattn's attention", compute, query, key, value, attention_mask, position_bias, s_aux), None


def _refuse_unsupported(arguments: dict[str, Any], ignored: Collection[str], *, masked: bool) -> None:
    for name, value in arguments.items():
        if value is None or value is False or name in ignored:
            continue
        unknown_tensor = isinstance(value, torch.Tensor) and not name.endswith(_MODEL_INPUTS)
        packed = name in ("cu_seq_lens_q", "cu_seq_lens_k") and len(value) > 2 and not masked
        paged = type(value).__name__ == "PagedAttentionCache"
        if unknown_tensor or packed or paged or name in _UNSUPPORTED_SETTINGS:
            raise UnsupportedError(
                f'the model passes {name} to attention, which vkattn does not support; use attn_implementation="eager"'
                f", or register(ignore=[{name!r}]) if it does not affect the result"
            )


def _make_mask(*arguments: Any, **keywords: Any) -> torch.Tensor | None:
    """A bool mask, or None where causality alone says the same."""
    config = keywords.get("config")
    if config is not None and _has_own_attention(type(config).__module__.replace(".configuration_", ".modeling_")):
        raise UnsupportedError(
            f"{config.model_type} models compute attention themselves, so vkattn cannot replace it; "
            'use attn_implementation="eager"'
        )
    return sdpa_mask(*arguments, **keywords)


@functools.cache
def _has_own_attention(modeling_module: str) -> bool:
    """Such a model accepts any implementation's name, and would then misread its masks without a word."""
    if ".modeling_" not in modeling_module or modeling_module not in sys.modules:
        return False
    names = vars(sys.modules[modeling_module])
    defined = (name for name, value in names.items() if isinstance(value, type) and value.__module__ == modeling_module)
    return "ALL_ATTENTION_FUNCTIONS" not in names and any(name.endswith("Attention") for name in defined)
