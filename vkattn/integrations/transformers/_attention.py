"""The attention function that models call. It means what their `eager` one does."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch

from vkattn import (
    Device,
    DeviceInfo,
    InvalidArgumentError,
    KVCache,
    UnsupportedError,
    attention,
    merge_states,
    to_device,
)
from vkattn.core.torch_calls import autocast, forward_only, plain_arrays, refuse_dropout, to_torch
from vkattn.integrations.transformers import _packed
from vkattn.integrations.transformers._bool_masks import refuse_bool_mask_of_architecture
from vkattn.integrations.transformers._layers import cache_behind
from vkattn.integrations.transformers._masks import Visibility, only_selected, pad_keys, visibility_of
from vkattn.integrations.transformers._models import is_transformers_own, names_eager_reads
from vkattn.integrations.transformers._stand_in import materialized, shape_of

# Models pass their own inputs and flags down to attention, which has no use for them. Their names end in these.
_MODEL_INPUTS = (
    *("_ids", "labels", "_embeds", "_embeddings", "hidden_states", "_values", "_features", "_sizes", "_thw"),
    *("cache_position", "num_items_in_batch", "seq_idx", "logits_to_keep", "encoder_attention_mask"),
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"),
    *("use_cache", "return_dict", "router_logits", "deterministic", "layer_idx", "training"),
)
_UNSUPPORTED_SETTINGS = ("output_attentions", "alibi", "alibi_slopes", "window_size", "score_mod", "block_mask")
_KEY_STEP = 256  # a KVCache plans for lengths rounded up to this
_PACKING_KERNELS = ("auto", "decode", "coopmat", "portable")


class Settings(NamedTuple):
    device: Device | DeviceInfo | int | str | None
    kernel: str
    ignored: frozenset[str]
    bool_masks_hide: bool


@torch.compiler.disable
def attention_forward(
    settings: Settings,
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
    sinks: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """[B,H,L,D] in, [B,Lq,H,Dv] out."""
    eager_reads = names_eager_reads(module.__class__)
    refuse_dropout(dropout or 0, "dropout")
    q_shape, k_shape = query.shape, shape_of(key)
    batch = k_shape[0] if q_shape[0] == 1 else q_shape[0]  # learned queries are shared by a batch
    queries, keys = q_shape[-2], k_shape[-2]
    declared = _packed.declared(others, batch, queries, keys) if settings.ignored.isdisjoint(_packed.NAMES) else None
    if declared is not None:
        others = {name: value for name, value in others.items() if name not in _packed.NAMES}
    _refuse_unsupported(others, settings.ignored, eager_reads, masked=attention_mask is not None)
    if not settings.bool_masks_hide:
        refuse_bool_mask_of_architecture(module, attention_mask)
    if sinks is None:
        sinks = s_aux
    elif s_aux is not None and s_aux is not sinks:
        raise InvalidArgumentError("sinks and s_aux are two names of one argument; pass one of them")

    causal, packed = getattr(module, "is_causal", False) if is_causal is None else is_causal, None
    if attention_mask is not None:  # it holds causality and the window itself
        if others.get("indices") is not None and "indices" not in settings.ignored:
            attention_mask = only_selected(attention_mask, others["indices"], query.shape[:-1], keys)
        visibility = visibility_of(attention_mask, queries, keys)
        declared = declared if declared and declared.q_starts.equal(declared.k_starts) else None
        packed = visibility.packed(declared, batch * queries)
    elif declared is not None:  # a call that is meant for flash-attn
        reach = sliding_window - 1 if sliding_window else None
        visibility, declared = Visibility(), declared._replace(left=reach, right=0 if causal else reach)
        packed = declared
    elif eager_reads is None or not is_transformers_own(module.__class__):
        visibility = _declared_visibility(causal, sliding_window, queries, keys)
    else:  # what eager does not read is only a hint to other kernels, and may be wrong
        window = sliding_window if "sliding_window" in eager_reads else None
        visibility = _declared_visibility(bool(is_causal) and "is_causal" in eager_reads, window, queries, keys)

    bias = materialized(position_bias)
    cache, dropped = cache_behind(key, value)
    sink_per_query = sinks is not None and sinks.shape[2:] == (queries, 1)
    if cache is not None or bias is not None or sink_per_query or settings.kernel not in _PACKING_KERNELS:
        packed = None
    if packed is None and declared is not None:
        visibility = visibility.within(declared.mask(batch, queries, keys))
    if dropped:
        if attention_mask is None or shape_of(attention_mask)[-1] != dropped + keys:  # else a user's, over all tokens
            visibility = visibility.behind(dropped, queries, keys)
        bias = None if bias is None else pad_keys(bias, dropped, keys, 0)
    options: dict[str, Any] = dict(scale=scaling, softcap=softcap, sinks=sinks, layout="bshd", kernel=settings.kernel)
    rows, hiding = visibility.masked_rows, visibility.options(queries, dropped + keys) | dict(bias=bias)
    if cache is not None and rows is None and not sink_per_query:
        arrays = plain_arrays(autocast(query), visibility.mask, bias, sinks)
        if arrays is not None:
            return _attend_cached(cache, dropped + keys, options | hiding, *arrays), None
    if cache is not None:
        q, operands = autocast(query).transpose(1, 2), []
    else:
        q, *operands = (autocast(states).expand(batch, -1, -1, -1).transpose(1, 2) for states in (query, key, value))
        options["device"] = settings.device

    def compute() -> torch.Tensor:
        if packed is not None:
            return packed.run_varlen(q, *operands, **options)
        run: Callable[..., torch.Tensor] = attention if cache is None else cache.attend
        if sinks is not None and sink_per_query:
            # One for each query, [B,H,Lq,1]: that is one more set of keys, with the sink as its LSE and no value.
            with_lse = options | dict(sinks=None, return_lse=True)
            out, lse = run(q, *operands, **hiding, **with_lse)
            lses = [lse, sinks[..., 0].float().expand_as(lse)]
            device = settings.device if cache is None else cache.device
            return merge_states([out, torch.zeros_like(out)], lses, layout="bshd", device=device)[0]
        read_twice = rows is not None and q.dtype != torch.float64
        stored = [to_device(states, settings.device) for states in operands] if read_twice else operands
        out = run(q, *stored, **hiding, **options)
        if rows is None:
            return out
        # Eager's mask is finite, so a query with no key to see, such as padding, weighs all keys alike. Some models
        # go on to use that result.
        lowest = pad_keys(torch.tensor([torch.finfo(torch.float32).min]), dropped, keys, -torch.inf)
        return torch.where(rows[:, :, None, None], run(q[:, :1], *stored, mask=lowest, causal=False, **options), out)

    return forward_only("vkattn's attention", compute, query, key, value, visibility.mask, bias, sinks), None


def _attend_cached(cache: KVCache, keys: int, options: dict[str, Any], q: Any, *terms: Any) -> torch.Tensor:
    """On NumPy arrays, which need none of PyTorch's guards. Those take longer than a decode step does."""
    mask, bias, options["sinks"] = terms
    if mask is not None or bias is not None:
        options["mask"], options["bias"] = (_widened(term, keys) if q.shape[2] == 1 else term for term in (mask, bias))
    out: torch.Tensor = to_torch(cache.attend(q.swapaxes(1, 2), **options))
    return out


def _widened(term: Any, keys: int) -> Any:
    """With columns that no query reaches, so that many steps have one shape, and so one plan."""
    if term is None or term.shape[-1:] != (keys,) or keys == 1:
        return term
    wide = np.zeros((*term.shape[:-1], keys + -keys % _KEY_STEP), term.dtype)
    wide[..., :keys] = term
    return wide


def _declared_visibility(causal: bool, window: int | None, queries: int, keys: int) -> Visibility:
    """For a call with no mask. Causality is top-left, since a static cache's empty slots come after the last query."""
    reach = window - 1 if window else None
    if causal and queries > 1:
        return Visibility(None, 0, reach, 0)
    return Visibility(None, keys - queries, reach, reach)


def _refuse_unsupported(
    arguments: dict[str, Any], ignored: Collection[str], eager_reads: Collection[str] | None, *, masked: bool
) -> None:
    for name, value in arguments.items():
        if value is None or value is False or name in ignored:
            continue
        if eager_reads is not None and name in eager_reads:
            matters = True
        elif name == "indices":  # of sparse attention, which narrow the mask of a model that eager can run
            matters = eager_reads is None or not masked
        elif name.endswith(_MODEL_INPUTS):
            if name in _packed.NAMES and len(value) > 2 and not masked:
                raise UnsupportedError(
                    f"the model passes {name} to attention with no mask, but cu_seq_lens_q and cu_seq_lens_k do not "
                    "both rise from 0 to the batch's tokens, through the start of each item"
                )
            matters = False
        else:  # a tensor may take the place of a mask that the model makes only for eager
            matters = eager_reads is None or isinstance(value, torch.Tensor) or name in _UNSUPPORTED_SETTINGS
        if matters or type(value).__name__ == "PagedAttentionCache":
            raise UnsupportedError(
                f'the model passes {name} to attention, which vkattn does not support; use attn_implementation="eager"'
                f", or register(ignore=[{name!r}]) if it does not affect the result"
            )
