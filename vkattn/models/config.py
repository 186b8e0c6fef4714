"""What a file's metadata says about its model, and what each architecture leaves unsaid."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

from vkattn.errors import UnsupportedError
from vkattn.models.gguf_file import GGUFFile, StoredArray

T = TypeVar("T", int, float)


@dataclass(frozen=True)
class Architecture:
    interleaved_rope: bool = False  # the file's Q and K rows are ordered so that neighbours turn together
    head_norms: bool = False  # each head of q and k is normalized before RoPE
    output_norms: bool = False  # what attention and the feed-forward add to the residual stream is normalized
    scales_embeddings: bool = False  # by the square root of the width
    activation: str = "silu"
    feed_forward_dtype: str = "float16"  # of the gate and up projections; their product is always fp32
    global_every: int = 1  # the last of each so many layers sees all keys, and the others a window


ARCHITECTURES = {
    "llama": Architecture(interleaved_rope=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(head_norms=True),
    "gemma3": Architecture(
        head_norms=True,
        output_norms=True,
        scales_embeddings=True,
        activation="gelu_tanh",
        feed_forward_dtype="float32",
        global_every=6,
    ),
}
_GEMMA3_27B_LAYERS = 62  # it alone scales scores by the width per head, which no key of the file tells
# Keys that change a model's arithmetic in a way that `Decoder` lacks, and the values at which they change nothing.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0, 1),
}


class Config:
    def __init__(self, file: GGUFFile) -> None:
        self._file = file
        name = file.metadata.get("general.architecture")
        if not isinstance(name, str):
            raise file.damaged("it names no architecture")
        if name not in ARCHITECTURES:
            raise UnsupportedError(f"{file.path} has the architecture {name!r}; vkattn runs {', '.join(ARCHITECTURES)}")
        self.name, self.architecture = name, ARCHITECTURES[name]
        if self._get("expert_count"):
            raise UnsupportedError(f"{file.path} is a mixture of experts, which vkattn does not run")
        for key, neutral in _NEUTRAL.items():
            if self._get(key) not in (None, *neutral):
                raise self._lacks(key)

        self.layers = self._positive("block_count", int)
        self.trained_context = self._positive("context_length", int)
        self.width = self._positive("embedding_length", int)
        self.feed_forward = self._positive("feed_forward_length", int)
        self.heads = self._positive("attention.head_count", int)
        self.kv_heads = self._positive("attention.head_count_kv", int, self.heads)
        self.head_dim = self._positive("attention.key_length", int, self.width // self.heads)
        self.eps = self._positive("attention.layer_norm_rms_epsilon", float)
        self.rotary_dim = self._positive("rope.dimension_count", int, self.head_dim)
        if self.heads % self.kv_heads:
            raise file.damaged(f"its {self.kv_heads} KV heads do not divide its {self.heads} heads")
        if self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            raise file.damaged(f"RoPE cannot turn {self.rotary_dim} channels of a head of {self.head_dim}")

        self.rope_base = self._positive("rope.freq_base", float, 10000.0)
        self.rope_stretch = self._rope_stretch()
        self.window_rope_base = self._positive("rope.freq_base_swa", float, 10000.0)
        self._window, self._global_every = 0, 1
        if self.architecture.global_every > 1 and self._get("attention.sliding_window"):
            self._window = self._positive("attention.sliding_window", int)
            self._global_every = self._positive("attention.sliding_window_pattern", int, self.architecture.global_every)
        elif (self._optional("attention.sliding_window") or math.inf) < self.trained_context:
            raise self._lacks("attention.sliding_window")
        by_width = name == "gemma3" and self.layers == _GEMMA3_27B_LAYERS
        self.scale = (
            self._optional("attention.scale") or (self.width / self.heads if by_width else self.head_dim) ** -0.5
        )
        self.logit_cap = self._optional("final_logit_softcapping")

    def window(self, layer: int) -> int | None:
        """How many keys a query of this layer sees, its own included, or None for all."""
        return self._window if (layer + 1) % self._global_every else None

    def _rope_stretch(self) -> float:
        """What linear scaling divides positions by. Llama 3's factors, one per frequency, are a tensor."""
        kind = self._get("rope.scaling.type", "linear")
        if kind not in ("none", "linear") or self._optional("rope.scaling.attn_factor") not in (None, 1):
            raise UnsupportedError(
                f"{self._file.path} has the RoPE scaling {kind!r}"
                f"{' with an attention factor' if kind in ('none', 'linear') else ''}; "
                "vkattn has only linear scaling and Llama 3's factors"
            )
        factor = self._optional("rope.scaling.factor") or self._optional("rope.scale_linear")
        return factor if factor and kind == "linear" else 1.0

    def _lacks(self, key: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._file.path} sets {self.name}.{key} to {self._get(key)!r}, which vkattn's {self.name} does not apply"
        )

    def _get(self, key: str, default: Any = None) -> Any:
        return self._file.metadata.get(f"{self.name}.{key}", default)

    def _optional(self, key: str) -> float | None:
        """A file leaves such a number out, or gives 0."""
        return self._positive(key, float) if self._get(key) else None

    def _positive(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self._get(key, default)
        if isinstance(value, StoredArray):
            raise UnsupportedError(f"{self._file.path} gives {self.name}.{key} per layer, and vkattn takes one for all")
        if not isinstance(value, (int, kind)) or not 0 < value < math.inf:
            raise self._file.damaged(f"{self.name}.{key} is {'missing' if value is None else repr(value)}")
        return kind(value)
