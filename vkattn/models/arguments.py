"""Checks of what `Model`'s methods are given."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vkattn.core.arguments import as_integer, integer, number
from vkattn.dtypes import HostArray
from vkattn.errors import ArgumentTypeError, InvalidArgumentError
from vkattn.models.batch import Sampling

_MOST_SEED = 2**32 - 1


def _as_list(value: Any) -> Any:
    """Arrays and tuples become lists, and the rest stays."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def as_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list of them. A list of ids or of messages is one prompt."""
    prompt = _as_list(prompt)
    several = isinstance(prompt, list) and bool(prompt) and isinstance(_as_list(prompt[0]), str | list)
    return list(map(_as_list, prompt)) if several else [prompt], several


def prompt_ids(name: str, prompt: Any, encode: Callable[[Any], list[int]], vocabulary: int, context: int) -> list[int]:
    if not isinstance(prompt, str | list):
        raise ArgumentTypeError(f"{name} is {type(prompt).__name__}; pass text, a list of messages or a list of ids")
    ids = encode(prompt) if isinstance(prompt, str) or (prompt and isinstance(prompt[0], Mapping)) else prompt
    if not ids:
        raise InvalidArgumentError(f"{name} is empty; pass at least one token")
    if len(ids) > context:
        raise InvalidArgumentError(
            f"{name} has {len(ids):,} tokens, past the context of {context:,}; shorten it, or raise the context"
        )
    if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= vocabulary:
        return [integer(f"an id of {name}", id, 0, vocabulary - 1) for id in ids]
    return list(ids)


def sampling_of(temperature: Any, top_k: Any, top_p: Any) -> Sampling:
    temperature = number("temperature", temperature)
    if temperature < 0:
        raise InvalidArgumentError(f"temperature is {temperature}; pass 0 for the likeliest token, or more")
    top_k = None if top_k is None else integer("top_k", top_k)
    top_p = None if top_p is None else number("top_p", top_p)
    if top_p is not None and not 0 < top_p <= 1:
        raise InvalidArgumentError(f"top_p is {top_p}; pass a number above 0 and up to 1")
    return Sampling(temperature, top_k, top_p) if temperature else Sampling(0.0, None, None)


def seeds_of(seed: Any, count: int) -> HostArray:
    if seed is None:
        return np.array([secrets.randbelow(_MOST_SEED + 1) for _ in range(count)])
    seeds = [seed] * count if as_integer(seed) is not None else _as_list(seed)
    if not isinstance(seeds, list) or len(seeds) != count:
        raise InvalidArgumentError(f"seed is {seed!r}; pass an integer, or one for each of {count} prompts")
    return np.array([integer("seed", each, 0, _MOST_SEED) for each in seeds])
