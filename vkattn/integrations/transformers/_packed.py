"""Sequences that are packed end to end in the rows of a batch, which `attention_varlen` takes with no mask."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from vkattn import attention_varlen

NAMES = ("cu_seq_lens_q", "cu_seq_lens_k")


class Sequences(NamedTuple):
    """The starts count tokens through the whole batch. A query sees the keys of its sequence within a band."""

    q_starts: torch.Tensor
    k_starts: torch.Tensor
    left: int | None = None
    right: int | None = None

    def run_varlen(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
        """All are [B,L,H,·]."""
        if self.left is not None or self.right:
            options["window"] = (self.left, self.right or None)
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out: torch.Tensor = attention_varlen(*packed, self.q_starts, self.k_starts, causal=self.right == 0, **options)
        return out.reshape(*q.shape[:3], v.shape[3])

    def mask(self, batch: int, queries: int, keys: int) -> torch.Tensor:
        """The same as bools [B,1,Lq,Lk]."""
        rows, columns = torch.arange(batch * queries), torch.arange(batch * keys).view(batch, 1, 1, keys)
        own = torch.searchsorted(self.q_starts, rows, right=True) - 1
        first, last = self.k_starts[own], self.k_starts[own + 1] - 1
        position = rows + last + 1 - self.q_starts[own + 1]
        first = first if self.left is None else first.maximum(position - self.left)
        last = last if self.right is None else last.minimum(position + self.right)
        return (columns >= first.view(batch, 1, queries, 1)) & (columns <= last.view(batch, 1, queries, 1))

    def cut_at(self, starts: torch.Tensor) -> Sequences:
        """For self-attention."""
        merged = torch.cat([self.q_starts, starts]).unique()
        return self._replace(q_starts=merged, k_starts=merged)


def declared(arguments: Mapping[str, Any], batch: int, queries: int, keys: int) -> Sequences | None:
    """What flash-attn's arguments say, if they cut these very tokens into more sequences than there are items."""
    if NAMES[0] not in arguments or not all(isinstance(arguments.get(name), torch.Tensor) for name in NAMES):
        return None
    q_starts, k_starts = (arguments[name] for name in NAMES)
    if q_starts.ndim != 1 or q_starts.shape != k_starts.shape or len(q_starts) < max(batch + 1, 3):
        return None
    starts = torch.stack([q_starts, k_starts], dim=1)
    items = torch.arange(batch + 1)[:, None] * torch.tensor([queries, keys])
    rises = not starts.is_floating_point() and (starts.diff(dim=0) >= 0).all()
    if not (
        rises and starts[[0, -1]].equal(items[[0, -1]].to(starts)) and (starts == items[:, None]).all(2).any(1).all()
    ):
        return None
    return Sequences(q_starts.long(), k_starts.long())


def found_in(visible: torch.Tensor, window: int | None) -> Sequences | None:
    """The sequences that a bool mask [B,1,L,L] is, in every element. Transformers makes one from `position_ids`."""
    batch, _, queries, keys = visible.shape
    if queries != keys or queries < 2 or not visible.diagonal(0, 2, 3).all():
        return None
    continues = torch.nn.functional.pad(visible[:, 0].diagonal(-1, 1, 2), (1, 0)).flatten()
    starts = torch.cat([(~continues).nonzero()[:, 0], torch.tensor([batch * queries])])
    blocks = []
    for start, stop in pairwise(starts.tolist()):
        item, first = divmod(start, queries)
        blocks.append(visible[item, 0, first : first + stop - start, first : first + stop - start])
    if sum(int(block.count_nonzero()) for block in blocks) != visible.count_nonzero():
        return None
    longest = torch.tensor([0, max(map(len, blocks))])
    for band in ((None, 0), (None, None), *(((window - 1, 0), (window, window)) if window else ())):
        wanted = Sequences(longest, longest, *band).mask(1, int(longest[1]), int(longest[1]))[0, 0]
        if all(block.equal(wanted[: len(block), : len(block)]) for block in blocks):
            return Sequences(starts, starts, *band)
    return None
