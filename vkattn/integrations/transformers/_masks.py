"""Masks. A model always gets the one that `eager` would, and attention takes a shortcut only past an untouched one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from vkattn import InvalidArgumentError, UnsupportedError
from vkattn.integrations.transformers._models import refuse_own_attention
from vkattn.integrations.transformers._packed import Sequences, found_in
from vkattn.integrations.transformers._stand_in import StandIn, materialized

_ELEMENTS_AT_ONCE = 1 << 22  # of a mask that is compared with a band
_NO_SKIP = dict(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)


class Visibility(NamedTuple):
    """Query i sees key j if `mask` lets it, and `q_offset + i - left <= j <= q_offset + i + right`."""

    mask: torch.Tensor | None = None  # bool, or added to the scores
    q_offset: int = 0
    left: int | None = None
    right: int | None = None
    masked_rows: torch.Tensor | None = None  # bool [B,Lq]: the queries that this leaves no key, if there are any
    sequences: Sequences | None = None  # what `mask` amounts to, if it only keeps packed sequences apart

    def options(self, queries: int, keys: int) -> dict[str, Any]:
        """As arguments of `attention`, without the bounds that hide nothing."""
        left = None if self.left is None or self.left >= self.q_offset + queries - 1 else self.left
        right = None if self.right is None or self.q_offset + self.right >= keys - 1 else self.right
        options: dict[str, Any] = dict(mask=self.mask, causal=right == 0)
        if left is not None or right:
            options["window"] = (left, right or None)
        if (left, right) != (None, None) and self.q_offset != keys - queries:
            options["q_offset"] = self.q_offset
        return options

    def packed(self, declared: Sequences | None, tokens: int) -> Sequences | None:
        """Self-attention over `tokens`, within any `declared` sequences, if packed sequences can express it."""
        if self.sequences is not None and self.sequences.q_starts[-1] == tokens:
            return self.sequences if declared is None else self.sequences.cut_at(declared.q_starts)
        is_band = self.mask is None and self.q_offset == 0
        return declared._replace(left=self.left, right=self.right) if declared and is_band else None

    def within(self, visible: torch.Tensor) -> Visibility:
        """Less the keys where `visible` is False."""
        if self.mask is None or self.mask.dtype == torch.bool:
            return self._replace(mask=visible if self.mask is None else self.mask & visible)
        return self._replace(mask=torch.where(visible, self.mask, -torch.inf))

    def behind(self, hidden: int, queries: int, keys: int) -> Visibility:
        """The same, with `hidden` more keys in front of the `keys`, which no query sees."""
        mask, left = self.mask, self.left
        banded = left is not None and left <= self.q_offset
        if not banded and queries == 1 and self.q_offset >= 0:
            left = self.q_offset
        elif not banded and mask is None:
            mask = torch.ones(keys, dtype=torch.bool)
        if mask is not None:
            mask = pad_keys(mask, hidden, keys, False if mask.dtype == torch.bool else -torch.inf)
        return self._replace(mask=mask, q_offset=self.q_offset + hidden, left=left)


def pad_keys(term: torch.Tensor, count: int, keys: int, value: float) -> torch.Tensor:
    """A mask or a bias over `keys` keys, with `count` times `value` in front."""
    if term.shape[-1] not in (1, keys):
        raise InvalidArgumentError(f"a mask or bias covers {term.shape[-1]} keys, but this layer's window holds {keys}")
    return torch.nn.functional.pad(term.expand(*term.shape[:-1], keys), (count, 0), value=value)


class _LazyMask(StandIn):
    """Eager's mask, which takes queries × keys floats, and is made only if the model reads or writes it."""

    visibility: Visibility
    make: Callable[[], torch.Tensor]
    made: torch.Tensor | None = None

    def materialize(self) -> torch.Tensor:
        if self.made is None:
            self.made = self.make()
        return self.made


def visibility_of(mask: torch.Tensor, queries: int, keys: int) -> Visibility:
    if isinstance(mask, _LazyMask) and mask.made is None and mask.sizes[2:] == (queries, keys):
        return mask.visibility
    mask = materialized(mask)
    return Visibility(mask if mask.dtype == torch.bool or mask.is_floating_point() else mask.float())


def only_selected(mask: torch.Tensor, indices: Any, rows: torch.Size, keys: int) -> torch.Tensor:
    """`mask` for `rows` [B,H,Lq], less the keys that sparse attention's `indices` do not list. -1 lists none.

    Some releases of Transformers put them in the mask only for the names "eager" and "sdpa". Twice does no harm.
    """
    are_integers = isinstance(indices, torch.Tensor) and indices.dtype in (torch.int32, torch.int64)
    if are_integers and indices.ndim == 3:
        indices = indices[:, None]
    fits = are_integers and indices.ndim == 4 and mask.shape[-1] in (1, keys)
    if not fits or any(size not in (1, wanted) for size, wanted in zip(indices.shape[:3], rows, strict=True)):
        raise UnsupportedError(
            f"the model passes indices to attention that are not integers [B,Lq,n] or [B,H,Lq,n] into its {keys} keys; "
            'use attn_implementation="eager"'
        )
    columns = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    selected = indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool).scatter_(-1, columns, True)
    mask, selected = materialized(mask), selected[..., :keys]
    if mask.dtype == torch.bool:
        return mask & selected
    mask = mask if mask.is_floating_point() else mask.float()
    return torch.where(selected, mask, torch.finfo(mask.dtype).min)


@torch.compiler.disable
def make_mask(batch_size: int, q_length: int, kv_length: int, **keywords: Any) -> torch.Tensor | None:
    """What `eager_mask` returns."""
    refuse_own_attention(keywords.get("config"))
    keywords |= dict(batch_size=batch_size, q_length=q_length, kv_length=kv_length)
    if is_tracing(keywords.get("attention_mask")) or torch.device(keywords.get("device", "cpu")).type != "cpu":
        return masking_utils.eager_mask(**keywords)
    if keywords.get("allow_is_bidirectional_skip") and masking_utils.eager_mask(**keywords | {"q_length": 0}) is None:
        return None
    # A static cache advances its length in place, and callers reuse their padding mask.
    keywords |= {name: int(keywords.get(name, 0)) for name in ("q_offset", "kv_offset")} | _NO_SKIP
    if keywords.get("attention_mask") is not None:
        keywords["attention_mask"] = keywords["attention_mask"].clone()
    visibility = _band(keywords)
    if visibility is None:
        visible = masking_utils.sdpa_mask(**keywords)
        if visible.shape[1] != 1:
            return masking_utils.eager_mask(**keywords)
        sequences = found_in(visible, keywords.get("local_size"))
        visibility = Visibility(visible, masked_rows=_if_any(~visible[:, 0].any(-1)), sequences=sequences)
    mask: _LazyMask = _LazyMask.shaped((batch_size, 1, q_length, kv_length), keywords.get("dtype", torch.float32))
    mask.visibility, mask.make = visibility, functools.partial(masking_utils.eager_mask, **keywords)
    return mask


def _band(keywords: dict[str, Any]) -> Visibility | None:
    """The mask as a band about the diagonal and one row of padding per item, if it is one."""
    function, size = keywords.get("mask_function", masking_utils.causal_mask_function), keywords.get("local_size")
    q_offset = keywords["q_offset"] - keywords["kv_offset"]
    band: Visibility | None = None
    if function is masking_utils.causal_mask_function:
        band = Visibility(None, q_offset, None, 0)
    elif function is masking_utils.bidirectional_mask_function:
        band = Visibility()
    elif size:
        windows = (Visibility(None, q_offset, size - 1, 0), Visibility(None, q_offset, size, size))
        band = next((window for window in windows if _is_window(window, keywords)), None)
    return None if band is None else _with_padding(band, keywords)


def _with_padding(band: Visibility, keywords: dict[str, Any]) -> Visibility | None:
    batch, keys, first = keywords["batch_size"], keywords["kv_length"], keywords["kv_offset"]
    real = masking_utils.prepare_padding_mask(keywords.get("attention_mask"), keys, first)
    if real is not None and (real.dtype != torch.bool or real.ndim != 2 or len(real) != batch):
        return None
    if band.q_offset >= 0 and band.q_offset + keywords["q_length"] <= keys and (real is None or real.all()):
        return band  # each query sees its own key
    real = torch.ones(batch, keys, dtype=torch.bool) if real is None else real[:, first : first + keys]
    positions = torch.arange(keywords["q_length"]) + band.q_offset
    starts = torch.zeros_like(positions) if band.left is None else (positions - band.left).clamp(0, keys)
    stops = torch.full_like(positions, keys) if band.right is None else (positions + band.right + 1).clamp(0, keys)
    real_before = torch.nn.functional.pad(real.cumsum(-1), (1, 0))
    seen = real_before[:, stops] - real_before[:, starts]
    hides_nothing = bool((seen == stops - starts).all())
    return band._replace(mask=None if hides_nothing else real[:, None, None], masked_rows=_if_any(seen == 0))


def _if_any(rows: torch.Tensor) -> torch.Tensor | None:
    return rows if rows.any() else None


def _is_window(window: Visibility, keywords: dict[str, Any]) -> bool:
    """Whether the mask, but for its padding, is `window` in every element."""
    queries, keys = keywords["q_length"], keywords["kv_length"]
    step = max(_ELEMENTS_AT_ONCE // max(keys * keywords["batch_size"], 1), 1)
    for first in range(0, queries, step):
        rows = min(step, queries - first)
        part = dict(q_length=rows, q_offset=keywords["q_offset"] + first, attention_mask=None)
        diagonal = window.q_offset + first
        wanted = torch.ones(rows, keys, dtype=torch.bool)
        wanted = wanted.tril_(diagonal + (window.right or 0)).triu_(diagonal - (window.left or 0))
        visible = masking_utils.sdpa_mask(**keywords | part)
        if visible.shape[1] != 1 or not torch.equal(visible, wanted.expand_as(visible)):
            return False
    return True
