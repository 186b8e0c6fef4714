"""Sequences that run together: their cache, what passes from step to step on the device, and the steps' graphs."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import vkattn
from vkattn.dtypes import HostArray
from vkattn.integers import next_power_of_two, previous_power_of_two, spans
from vkattn.models.config import Config
from vkattn.models.decoder import Decoder
from vkattn.models.weights import Progress

_FEWEST_CHUNK_TOKENS = 16
_COMMON_CHUNK_TOKENS = (16, 32, 64)
_MOST_CHUNK_ROWS = 2048
_CHUNK_BYTES = 128 << 20  # for the widest chunk's graph. All the narrower ones together take as much again
_LOGITS_BYTES = 64 << 20
_DRAWS_KEPT = 8
_FEW_KEYS = 384  # up to so many, attention is faster if it does not split the keys among workgroups


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None


class _Draw(NamedTuple):
    """The drawing of one token for each sequence. Draws that differ in these have graphs of their own."""

    sampling: Sampling
    keys: int | None  # that its attention plans for. None for the first token, which needs no pass through the layers


def _chunk_rows(config: Config) -> int:
    """The tokens of all sequences that go through the model at once. A graph holds about one layer's activations."""
    gate_and_up = 2 * np.dtype(config.architecture.feed_forward_dtype).itemsize
    heads = (config.heads + 2 * config.kv_heads) * config.head_dim
    row_bytes = (gate_and_up + 2) * config.feed_forward + 4 * heads + 4 * config.width
    return previous_power_of_two(min(_CHUNK_BYTES // row_bytes, _MOST_CHUNK_ROWS))


class _Chunk:
    """The graph that reads up to `tokens` more of each prompt, and leaves in `last` the state after the last."""

    def __init__(self, decoder: Decoder, cache: vkattn.KVCache, last: vkattn.Tensor, tokens: int) -> None:
        self._decoder, self._cache, self._last, self._tokens = decoder, cache, last, tokens
        self._inputs = vkattn.empty(cache.batch * (tokens + 2), "int32", decoder.device)  # one upload serves all three
        self._keep_unless_read = vkattn.elementwise(lambda count, new, old: np.where(count > 0, new, old))
        self.graph: Any = None

    def calls(self) -> None:
        batch, inputs = self._cache.batch, self._inputs
        ids, counts, rows = inputs[: -2 * batch], inputs[-2 * batch : -batch], inputs[-batch:]
        new = self._decoder.hidden(ids.reshape(batch, self._tokens), self._cache, counts, rows.reshape(batch, 1))
        self._keep_unless_read(counts.reshape(batch, 1, 1), new, self._last, out=self._last)

    def run(self, pieces: Sequence[Sequence[int]]) -> None:
        if self.graph is None:
            with self._decoder.device.capture() as graph:
                self.calls()
            self.graph = graph
        ids, counts = np.zeros((len(pieces), self._tokens), np.int32), np.array([len(piece) for piece in pieces])
        for row, piece in zip(ids, pieces, strict=True):
            row[: len(piece)] = piece
        rows = np.arange(len(pieces)) * self._tokens + np.maximum(counts - 1, 0)
        vkattn.to_device(np.concatenate([ids.ravel(), counts, rows], dtype=np.int32), out=self._inputs)
        self.graph.replay()


class Batch:
    def __init__(self, decoder: Decoder, size: int, context: int, cache_dtype: Any) -> None:
        config, device = decoder.config, decoder.device
        self._decoder, self.size = decoder, size
        self._cache = vkattn.KVCache(
            size,
            config.kv_heads,
            config.head_dim,
            layers=len(decoder.layers),
            dtype=cache_dtype,
            capacity=context,
            device=device,
        )
        self.ids = vkattn.zeros((size, 1), "int32", device)  # the tokens drawn last, which the next step reads
        self._seeds = vkattn.zeros((size, 2), "int32", device)  # each with the number of its draws
        self._last = vkattn.zeros((size, 1, config.width), "float32", device)
        self._chunk_tokens = min(previous_power_of_two(_chunk_rows(config) // size), next_power_of_two(context))
        self._lengths = [0] * size  # the cache's own would have to be asked for
        self._chunks: dict[int, _Chunk] = {}  # by their tokens, a power of two
        self._draws: OrderedDict[_Draw, Any] = OrderedDict()

    def logits(self, ids: Sequence[int]) -> HostArray:
        """Those of every token of one sequence, from an empty cache."""
        decoder = self._decoder
        self._cache.reset()
        result = np.empty((len(ids), decoder.vocabulary), np.float32)
        step = min(self._chunk_tokens, previous_power_of_two(_LOGITS_BYTES // result[0].nbytes))
        for start, count in spans(len(ids), step):
            piece = vkattn.to_device(np.array([ids[start : start + count]], np.int32), decoder.device)
            result[start : start + count] = decoder.logits(decoder.hidden(piece, self._cache)).numpy()[0]
        return result

    def truncate(self, lengths: Sequence[int]) -> None:
        """Keep so many tokens of each sequence, which has at least that many."""
        self._cache.truncate(lengths)
        self._lengths = list(lengths)

    def precompile(self, longest: int, sampling: Sampling, keys: int | None) -> None:
        """Compile side by side what these prompts and draws lack. Their captures would do it a pipeline at a time.

        `keys` is that of `draw_next`, or None if no token follows the first.
        """
        chunks = dict.fromkeys(self._chunk(count) for _, count in spans(longest, self._chunk_tokens))
        missing = [chunk.calls for chunk in chunks if chunk.graph is None]
        draws = [_Draw(sampling, None), *([] if keys is None else [self._next_draw(sampling, keys)])]
        missing += [functools.partial(self._draw, draw) for draw in draws if draw not in self._draws]
        if missing:
            with self._decoder.abridged(), self._decoder.device.precompile():
                for calls in missing:
                    calls()

    def rehearse_common_calls(self) -> None:
        """Inside `precompile()`: those of prompts of up to a line or two, and of greedy draws."""
        for chunk in dict.fromkeys(map(self._chunk, _COMMON_CHUNK_TOKENS)):
            chunk.calls()
        self._draw(self._next_draw(Sampling(0.0, None, None), _FEW_KEYS))

    def read(self, prompts: Sequence[Sequence[int]], progress: Progress | None) -> None:
        """Add one token or more to each sequence."""
        longest = max(map(len, prompts))
        for start, count in spans(longest, self._chunk_tokens):
            self._chunk(count).run([prompt[start : start + count] for prompt in prompts])
            if progress is not None:
                self._decoder.device.synchronize()
                progress(start + count, longest)
        self._lengths = [length + len(prompt) for length, prompt in zip(self._lengths, prompts, strict=True)]

    def draw_first(self, sampling: Sampling, seeds: HostArray) -> None:
        """Draw the token after each prompt into `ids`."""
        if sampling.temperature:
            pairs = np.stack([seeds.astype(np.uint32).view(np.int32), np.zeros(self.size, np.int32)], axis=1)
            vkattn.to_device(pairs, out=self._seeds)
        self._graph(_Draw(sampling, None)).replay()

    def draw_next(self, sampling: Sampling, keys: int) -> None:
        """Add `ids` to the sequences, none of which will outgrow `keys`, and draw the next into it, in one replay."""
        if self._cache.capacity in self._lengths:  # such a sequence has ended, but takes part in each step
            self.truncate([length % self._cache.capacity for length in self._lengths])
        self._graph(self._next_draw(sampling, keys)).replay()
        self._lengths = [length + 1 for length in self._lengths]

    def _chunk(self, count: int) -> _Chunk:
        tokens = min(next_power_of_two(max(count, _FEWEST_CHUNK_TOKENS)), self._chunk_tokens)
        if tokens not in self._chunks:
            self._chunks[tokens] = _Chunk(self._decoder, self._cache, self._last, tokens)
        return self._chunks[tokens]

    def _next_draw(self, sampling: Sampling, keys: int) -> _Draw:
        capacity = self._cache.capacity
        return _Draw(sampling, min(_FEW_KEYS, capacity) if keys <= _FEW_KEYS else capacity)

    def _draw(self, draw: _Draw) -> None:
        hidden = self._last
        if draw.keys is not None:
            if draw.sampling.temperature:
                draws = self._seeds[:, 1]
                draws += 1
            hidden = self._decoder.hidden(self.ids, self._cache, keys=draw.keys)
        logits = self._decoder.logits(hidden)[:, 0]
        vkattn.sample(logits, **draw.sampling._asdict(), seed=self._seeds, out=self.ids[:, 0])

    def _graph(self, draw: _Draw) -> Any:
        if draw not in self._draws:
            if len(self._draws) >= _DRAWS_KEPT:
                self._draws.popitem(last=False)
            with self._decoder.device.capture() as graph:
                self._draw(draw)
            self._draws[draw] = graph
        self._draws.move_to_end(draw)
        return self._draws[draw]
