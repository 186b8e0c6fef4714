"""`load`, and the `Model` that it gives: prompts in, tokens or text out."""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import vkattn
from vkattn.core.arguments import MOST_TOKENS, flag, integer, one_of
from vkattn.dtypes import DEVICE_FLOATS, QUANTIZED, HostArray
from vkattn.errors import InvalidArgumentError, OutOfMemoryError
from vkattn.models.arguments import as_prompts, prompt_ids, sampling_of, seeds_of
from vkattn.models.batch import Batch, Sampling
from vkattn.models.config import Config
from vkattn.models.decoder import Decoder, expected_tensors
from vkattn.models.gguf_file import GGUFFile
from vkattn.models.tokenizer import Tokenizer
from vkattn.models.weights import Progress, StandIns, Uploader, check_tensors
from vkattn.ops.cache.storage import row_size, storage_dtype

DEFAULT_CONTEXT = 4096
_SLOW_UPLOAD_BYTES = 256 << 20  # a smaller file is uploaded too soon for any compiling to overlap with it
_CACHE_DTYPES = (*(dtype.name for dtype in DEVICE_FLOATS), *QUANTIZED.values())

Step = list[int | None]  # a token for each sequence, or None for one that has ended


def load(
    path: str | os.PathLike[str],
    context: int | None = None,
    cache_dtype: str = "float16",
    device: Any = None,
    *,
    progress: Progress | None = None,
) -> Model:
    """Put a GGUF file's model on a device. All that can be checked is checked before the first upload.

    Args:
        context: The most tokens of a sequence: by default 4,096, or what the model was trained on if that is less.
        cache_dtype: The name of one of `KVCache`'s dtypes.
        progress: Is called with the bytes that are uploaded and their total.
    """
    context = None if context is None else integer("context", context, high=MOST_TOKENS)
    return Model(GGUFFile(path), context, one_of("cache_dtype", cache_dtype, _CACHE_DTYPES), device, progress)


class Model:
    """What `load` gives. A prompt is text, a list of chat messages, or a list of token ids.

    It has one cache, so it runs one call at a time: a call ends any stream that is still open.
    """

    def __init__(
        self, file: GGUFFile, context: int | None, cache_dtype: str, device: Any, progress: Progress | None
    ) -> None:
        self._file, self._config, self._cache_dtype = file, Config(file), cache_dtype
        check_tensors(file, expected_tensors(self._config, file))
        self.architecture = self._config.name
        self.context = context or min(self._config.trained_context, DEFAULT_CONTEXT)
        self.device = vkattn.empty(1, device=device).device
        self._check_memory(1)
        self._upload(progress)
        self.vocabulary_size = self._decoder.vocabulary
        self._lock = threading.RLock()
        self._batch: Batch | None = None
        self._cached: list[int] = []  # ids that the cache of a single sequence certainly starts with
        self._calls = 0

    def __repr__(self) -> str:
        return f"Model({str(self._file.path)!r}, context={self.context}, device={self.device.name!r})"

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The file's, which is loaded when it is first needed."""
        return Tokenizer(self._file)

    def logits(self, token_ids: Any) -> HostArray:
        """float32 [tokens, vocabulary]: the scores of the token after each, from an empty cache."""
        prompts, several = self._prompts(token_ids, "token_ids")
        if several:
            raise InvalidArgumentError("token_ids is a list of sequences; pass one")
        with self._lock:
            return self._take_batch(1).logits(prompts[0])

    def generate(
        self,
        prompt: Any,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: Any = None,
        *,
        reuse: bool = False,
    ) -> Any:
        """The text that follows `prompt`, up to an end token. A list of prompts runs together, and gives a list.

        The arguments are those of `tokens`.
        """
        tokenizer, (_, several) = self.tokenizer, as_prompts(prompt)
        with self._lock:
            steps = list(
                self.tokens(prompt, max_tokens, temperature, top_k, top_p, seed, stop=tokenizer.end_ids, reuse=reuse)
            )
        if not several:
            return tokenizer.decode(steps)
        return [tokenizer.decode(step[item] for step in steps if step[item] is not None) for item in range(len(prompt))]

    def stream(
        self,
        prompt: Any,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: Any = None,
        *,
        reuse: bool = False,
    ) -> Iterator[str]:
        """What `generate` gives for one prompt, as it comes, in pieces of whole characters."""
        if as_prompts(prompt)[1]:
            raise InvalidArgumentError("prompt is a list of prompts; stream one, or use generate or tokens")
        tokenizer = self.tokenizer
        ids = self.tokens(prompt, max_tokens, temperature, top_k, top_p, seed, stop=tokenizer.end_ids, reuse=reuse)
        return tokenizer.pieces(ids)

    def tokens(
        self,
        prompt: Any,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: Any = None,
        *,
        stop: Collection[int] = (),
        reuse: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[Any]:
        """The ids that follow `prompt`, as they come. A list of prompts gives lists, with None for one that has ended.

        Args:
            max_tokens: A sequence ends after so many, or when it fills the context.
            temperature, top_k, top_p: As in `sample`. At 0 it takes the likeliest token.
            seed: One integer, or one per prompt. A sequence draws as it would alone with that seed.
            stop: Ids that end a sequence, and are not given. By default there are none.
            reuse: Skip the start of a single prompt that the last call left in the cache, as in the turns of a chat.
            progress: Is called with the tokens of the longest prompt that have been read, and their total.
        """
        prompts, several = self._prompts(prompt, "prompt")
        if flag("reuse", reuse) and len(prompts) > 1:
            raise InvalidArgumentError(f"reuse is for one prompt, and there are {len(prompts)}")
        most = self.context if max_tokens is None else integer("max_tokens", max_tokens, 0)
        budgets = [min(most, self.context - len(ids) + 1) for ids in prompts]  # the last token needs no slot
        sampling, seeds = sampling_of(temperature, top_k, top_p), seeds_of(seed, len(prompts))
        if not isinstance(stop, Collection):
            raise InvalidArgumentError(f"stop is {stop!r}; pass a collection of ids")
        ends = {integer("an id of stop", id, 0) for id in stop}
        steps = self._steps(prompts, budgets, sampling, seeds, ends, reuse, progress)
        return steps if several else (step[0] for step in steps)

    def _upload(self, progress: Progress | None) -> None:
        """Other cores meanwhile compile what the first call is likely to need."""

        def upload() -> None:
            self._decoder = Decoder(self._config, Uploader(self._file, self.device, progress))

        if self._file.nbytes < _SLOW_UPLOAD_BYTES:
            upload()
            return
        with self.device.precompile(meanwhile=upload):
            decoder = Decoder(self._config, StandIns(self._file, self.device))
            with decoder.abridged():
                Batch(decoder, 1, min(self.context, DEFAULT_CONTEXT), self._cache_dtype).rehearse_common_calls()
            del decoder  # the weights take its memory

    def _prompts(self, prompt: Any, name: str) -> tuple[list[list[int]], bool]:
        def encode(text: Any) -> list[int]:
            return self.tokenizer.encode(text)

        prompts, several = as_prompts(prompt)
        names = [f"{name}[{item}]" for item in range(len(prompts))] if several else [name]
        limits = self.vocabulary_size, self.context
        return [prompt_ids(*named, encode, *limits) for named in zip(names, prompts, strict=True)], several

    def _steps(
        self,
        prompts: list[list[int]],
        budgets: list[int],
        sampling: Sampling,
        seeds: HostArray,
        stop: set[int],
        reuse: bool,
        progress: Progress | None,
    ) -> Iterator[Step]:
        """After the first token, the device is a step ahead: it has the next before the host waits for this one.

        So it never idles, and a sequence that meets a `stop` costs one step in vain.
        """
        if not any(budgets):
            return
        keys = max(map(len, prompts)) + max(budgets) - 1
        with self._lock:
            kept = _common_length(self._cached, prompts[0][:-1]) if reuse else 0  # the last token gives the logits
            batch, call = self._take_batch(len(prompts)), self._calls
            batch.truncate([kept] * len(prompts))
            batch.precompile(max(map(len, prompts)) - kept, sampling, keys if max(budgets) > 1 else None)
            batch.read([ids[kept:] for ids in prompts], progress)
            self._refuse_if_taken(call)  # by `progress`
            self._cached = list(prompts[0]) if len(prompts) == 1 else []
            batch.draw_first(sampling, seeds)
            pending = deque([batch.ids.numpy_later()])
        step: Step = [None] * len(prompts)
        for count in itertools.count(1):
            with self._lock:
                self._refuse_if_taken(call)
                while count > 1 and len(pending) < min(2, max(budgets) - count + 1):
                    batch.draw_next(sampling, keys)
                    pending.append(batch.ids.numpy_later())
                if len(step) == 1 and step[0] is not None:
                    self._cached.append(step[0])
                drawn = pending.popleft()().ravel().tolist()
            step = [None if count > budget or id in stop else id for id, budget in zip(drawn, budgets, strict=True)]
            budgets = [0 if id is None else budget for id, budget in zip(step, budgets, strict=True)]
            if any(budgets):
                yield step
            if max(budgets) <= count:
                return

    def _refuse_if_taken(self, call: int) -> None:
        if self._calls != call:
            self._cached = []
            raise InvalidArgumentError("a later call has taken this model's cache; finish one before the next")

    def _take_batch(self, size: int) -> Batch:
        """The cache and the graphs last from call to call, while the number of sequences stays."""
        self._calls += 1
        self._cached = []
        if self._batch is None or self._batch.size != size:
            self._check_memory(size)
            self._batch = None  # its memory goes first
            self._batch = Batch(self._decoder, size, self.context, self._cache_dtype)
        return self._batch

    def _check_memory(self, sequences: int) -> None:
        config, weights, dtype = self._config, self._file.nbytes, storage_dtype(self._cache_dtype)
        rows = sequences * self.context * config.layers * 2 * config.kv_heads
        cache = rows * row_size(config.head_dim, dtype) * dtype.itemsize
        memory = vkattn.devices()[self.device.index].limits.memory_bytes
        if weights + cache > memory:
            advice = "use a smaller model or format" if weights > memory else "use a smaller context or cache dtype"
            raise OutOfMemoryError(
                f"{self._file.path} needs {weights >> 20:,} MiB for its weights and {cache >> 20:,} MiB for a cache of "
                f"{sequences} × {self.context:,} tokens, and {self.device.name} has {memory >> 20:,} MiB; {advice}"
            )


def _common_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
