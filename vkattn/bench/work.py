"""What gets timed, as plain data that every implementation reads."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from vkattn.ops.linear.formats import BLOCK_FORMATS

Unit = Literal["TFLOP/s", "GB/s", "tokens/s"]

# From this many query tokens, arithmetic takes longer than reading.
_MANY_TOKENS = 16
_ELEMENT_BYTES = {"float32": 4.0, "float16": 2.0, "bfloat16": 2.0}
_Q8_0_BYTES = 36 / 32  # a cache's scales are fp32


class Cost(NamedTuple):
    """Of one call."""

    flops: int  # or tokens, for a model
    nbytes: int  # that it must move
    unit: Unit | None  # of its rate; None where only the time matters


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    causal: bool = False
    dtype: str = "float16"
    layout: Literal["bhsd", "bshd"] = "bhsd"
    window: int | None = None  # keys that a causal query sees
    padded: bool = False  # a [B,1,1,Lk] mask hides the keys past `visible_keys`
    keys: Literal["tensor", "cache", "paged", "q8_0"] = "tensor"  # how K and V are held
    timing: Literal["device", "peak memory", "whole call", "first call"] = "device"
    mask: Literal["bool", "float"] | None = None  # `causal` is passed as a [B,1,Lq,Lk] mask of this kind
    documents: int = 1  # of equal length, which that mask keeps apart
    kv_lens: tuple[int, ...] = ()  # on the device, if the items have different numbers of keys
    value_dim: int | None = None  # if it is not `head_dim`
    values_in_keys: bool = False  # V is a view of the first columns of K, as in MLA
    score_term: Literal["softcap", "ALiBi", "bias"] | None = None  # the bias is [1,H,Lq,Lk], as T5's
    score_gain: int = 1  # multiplies Q
    first_key_lead: int = 0  # of its scores over the others, as trained models have it
    kernel: str = "auto"

    @property
    def name(self) -> str:
        size = f"{self.batch}x{self.kv_len} {self.heads}:{self.kv_heads} heads D{self.head_dim}"
        traits = {
            "causal": self.causal,
            self.dtype: self.dtype != "float16",
            self.layout: self.layout != "bhsd",
            f"window {self.window}": self.window is not None,
            "padded": self.padded,
            self.keys: self.keys in ("paged", "q8_0"),
            self.timing: self.timing != "device",
            f"{self.q_len} queries": self.q_len not in (1, self.kv_len),
            f"{self.mask} mask": self.mask is not None,
            f"{self.documents} documents": self.documents > 1,
            f"{sum(self.kv_lens)} keys in all": bool(self.kv_lens),
            f"Dv{self.value_dim}": self.value_dim is not None,
            "V in K": self.values_in_keys,
            str(self.score_term): self.score_term is not None,
            f"scores x{self.score_gain}": self.score_gain != 1,
            f"first key +{self.first_key_lead}": bool(self.first_key_lead),
            self.kernel: self.kernel != "auto",
        }
        return " ".join(
            ["decode" if self.q_len == 1 else "prefill", size, *(trait for trait in traits if traits[trait])]
        )

    @property
    def visible_keys(self) -> list[int]:
        """Per item. Padding ends inside a tile, and hides too little for skipped tiles to flatter the time."""
        step = self.kv_len // (32 * self.batch) + 1 if self.padded else 0
        return list(self.kv_lens) or [self.kv_len - (item + 1) * step for item in range(self.batch)]

    @property
    def cost(self) -> Cost:
        pairs = self.q_len * sum(self.visible_keys)
        if self.causal:  # half of the square, by FlashAttention's convention, less what a window cuts off
            pairs = self.batch * (self.kv_len**2 - (self.kv_len - (self.window or self.kv_len)) ** 2) // 2
            pairs //= self.documents
        query_bytes = _ELEMENT_BYTES[self.dtype]
        key_bytes = _Q8_0_BYTES if self.keys == "q8_0" else query_bytes
        widths = self.head_dim + (self.value_dim or self.head_dim)  # of a query and its result, or a key and its value
        queries = self.batch * self.heads * self.q_len
        keys = self.kv_heads * (sum(self.kv_lens) or self.batch * self.kv_len)
        unit: Unit = "TFLOP/s" if self.q_len >= _MANY_TOKENS else "GB/s"
        return Cost(
            2 * self.heads * pairs * widths,
            int(queries * widths * query_bytes + keys * (self.head_dim if self.values_in_keys else widths) * key_bytes),
            unit if self.timing in ("device", "peak memory") else None,
        )


@dataclass(frozen=True)
class Packed:
    """Causal attention over sequences of different lengths."""

    heads: int
    kv_heads: int
    head_dim: int
    q_lens: tuple[int, ...]
    paged_lens: tuple[int, ...] = ()  # of the keys, in a pool of pages. With none, they are packed like the queries
    apart: bool = False  # one call of `attention` for each run of equal `q_lens`, and not one of `attention_varlen`
    dtype: str = "float16"

    @property
    def name(self) -> str:
        size = f"{sum(self.q_lens)} tokens of {len(self.q_lens)} {self.heads}:{self.kv_heads} heads D{self.head_dim}"
        return f"packed {size}{' paged' * bool(self.paged_lens)}{' apart' * self.apart}"

    @property
    def kv_lens(self) -> tuple[int, ...]:
        return self.paged_lens or self.q_lens

    @property
    def cost(self) -> Cost:
        pairs = sum(q * (2 * keys - q) for q, keys in zip(self.q_lens, self.kv_lens, strict=True)) // 2
        rows = self.heads * sum(self.q_lens) + self.kv_heads * sum(self.kv_lens)
        return _fused_cost(self, pairs, rows)


@dataclass(frozen=True)
class Flex:
    """Causal attention on one sequence, with its mask as a `mask_mod`, and ALiBi or softcap as a `score_mod`."""

    function: Literal["causal", "documents", "window", "ALiBi", "softcap"]
    heads: int
    kv_heads: int
    length: int
    head_dim: int
    first_call: bool = False
    dtype: str = "float16"

    @property
    def name(self) -> str:
        size = f"1x{self.length} {self.heads}:{self.kv_heads} heads D{self.head_dim}"
        return f"function {self.function} {size}{' first call' * self.first_call}"

    @property
    def window(self) -> int:
        return self.length // 8 if self.function == "window" else self.length

    @property
    def documents(self) -> list[int]:
        """Their lengths, which are unequal and end inside tiles."""
        shares = (0, 3, 4, 9, 11, 18, 22, 28, 37) if self.function == "documents" else (0, 1)
        return [end - start for start, end in itertools.pairwise(self.length * each // shares[-1] for each in shares)]

    @property
    def cost(self) -> Cost:
        pairs = sum(length**2 - max(length - self.window, 0) ** 2 for length in self.documents) // 2
        cost = _fused_cost(self, pairs, (self.heads + self.kv_heads) * self.length)
        return cost._replace(unit=None) if self.first_call else cost


def _fused_cost(work: Packed | Flex, pairs: int, rows: int) -> Cost:
    """Of `pairs` of a query and a key in each head, and `rows` of Q and K in all."""
    nbytes = 2 * rows * work.head_dim * _ELEMENT_BYTES[work.dtype]
    return Cost(4 * work.heads * pairs * work.head_dim, int(nbytes), "TFLOP/s")


@dataclass(frozen=True)
class Linear:
    """fp32 activations in and out, as in ggml."""

    format: str
    rows: int
    depth: int
    tokens: int
    kernel: str = "auto"

    @property
    def name(self) -> str:
        route = f" {self.kernel}" * (self.kernel != "auto")
        return f"{self.format} {self.rows}x{self.depth} {self.tokens} token{'s' * (self.tokens > 1)}{route}"

    @property
    def cost(self) -> Cost:
        return Cost(
            2 * self.rows * self.depth * self.tokens,
            self.rows * BLOCK_FORMATS[self.format].row_bytes(self.depth),
            "TFLOP/s" if self.tokens >= _MANY_TOKENS else "GB/s",
        )


@dataclass(frozen=True)
class Stream:
    """Work that reads and writes each element once."""

    function: Literal["add", "swiglu", "gelu", "cast", "rms_norm", "layer_norm"]
    dtype: str
    rows: int
    columns: int

    @property
    def name(self) -> str:
        return f"{self.function} {self.rows}x{self.columns} {self.dtype}"

    @property
    def inputs(self) -> int:
        return 2 if self.function in ("add", "swiglu") else 1

    @property
    def result_dtype(self) -> str:
        return self.dtype if self.function != "cast" else "float16" if self.dtype == "float32" else "float32"

    @property
    def cost(self) -> Cost:
        element_bytes = self.inputs * _ELEMENT_BYTES[self.dtype] + _ELEMENT_BYTES[self.result_dtype]
        return Cost(1, int(self.rows * self.columns * element_bytes), "GB/s")


@dataclass(frozen=True)
class Inference:
    """A GGUF file's model. "first token" is a new process with empty caches, from its start."""

    path: str
    phase: Literal["prompt", "generate", "first token"]
    prompt: int  # tokens of each sequence
    generated: int = 0  # after the first
    sequences: int = 1

    @property
    def name(self) -> str:
        return f"{Path(self.path).stem} {self.phase} {self.sequences}x({self.prompt}+{self.generated})"

    @property
    def cost(self) -> Cost:
        tokens = self.sequences * (self.generated or self.prompt)
        return Cost(tokens, Path(self.path).stat().st_size, None if self.phase == "first token" else "tokens/s")


@dataclass(frozen=True)
class Forward:
    """One call of a Transformers encoder with random weights, from CPU tensors to CPU tensors."""

    model: Literal["ViT", "BERT", "Whisper"]
    batch: int
    tokens: int  # of each item; for ViT, its patches
    width: int
    layers: int

    @property
    def name(self) -> str:
        return f"{self.model} {self.layers}x{self.width} on {self.batch}x{self.tokens}"

    @property
    def cost(self) -> Cost:
        weights = 12 * self.layers * self.width**2
        return Cost(2 * weights * self.batch * self.tokens, 2 * weights, None)


@dataclass(frozen=True)
class Generation:
    """One call of `generate` on a Llama in Transformers, whose products run on the CPU."""

    width: int
    layers: int
    vocabulary: int
    prompt: int
    generated: int

    @property
    def name(self) -> str:
        return f"Llama {self.layers}x{self.width}, {self.generated} tokens after {self.prompt}"

    @property
    def cost(self) -> Cost:
        weights = (32 * self.layers * self.width // 3 + self.vocabulary) * self.width
        return Cost(2 * weights * (self.prompt + self.generated), 4 * weights, None)


@dataclass(frozen=True)
class Step:
    """Append one token to a short cache, attend, and wait, from Python; or only submit and wait."""

    kind: Literal["replayed step", "plain step", "bare submit and wait", "bare submit and poll"]
    history: Attention

    @property
    def name(self) -> str:
        return self.kind

    @property
    def cost(self) -> Cost:
        return self.history.cost._replace(unit=None)


@dataclass(frozen=True)
class Limit:
    name: Literal["plain read", "matrix units alone"]
    cost: Cost


Work = Attention | Packed | Flex | Linear | Stream | Inference | Forward | Generation | Step | Limit


def on_device_time(work: Work) -> bool:
    """Whether timing it keeps the device busy."""
    return work.cost.unit is not None


def forces_a_route(work: Work) -> bool:
    return isinstance(work, Attention | Linear) and work.kernel != "auto"


def held_bytes(work: Work) -> int:
    """Of one copy of its inputs, with the slots that hold no key."""
    return (replace(work, kv_lens=()) if isinstance(work, Attention) else work).cost.nbytes


def family(work: Work) -> Hashable:
    """Equal for works that share pipelines or weights, and so are best prepared by one process."""
    if isinstance(work, Inference | Forward | Packed | Flex):
        return work
    if isinstance(work, Linear):
        return work.format
    if isinstance(work, Attention) and work.timing != "first call":
        options = work.causal, work.window, work.padded, work.mask, work.score_term, bool(work.kv_lens), work.kernel
        return work.head_dim, work.dtype, work.keys, work.heads // work.kv_heads, options
    return work.function if isinstance(work, Stream) else type(work).__name__
