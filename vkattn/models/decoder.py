"""The model's definition: a decoder of Llama's kind, with the variations that `Architecture` lists.

The residual stream is fp32, since real models outgrow fp16 there. A layer is four products, one write to the cache and
attention; the norms, the activation and the residual sums are inside the products.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator

import numpy as np

import vkattn
from vkattn.dtypes import QUANTIZED, HostArray
from vkattn.models.config import Config
from vkattn.models.gguf_file import GGUFFile
from vkattn.models.weights import Expected, Projection, Uploader, project


def expected_tensors(config: Config, file: GGUFFile) -> Iterator[Expected]:
    table = file.tensors.get("token_embd.weight")
    width, vocabulary = config.width, max(table.shape[0], 1) if table else 1
    q_width, kv_width = config.heads * config.head_dim, config.kv_heads * config.head_dim
    matrices = {
        "attn_q": (q_width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, q_width),
        "ffn_gate": (config.feed_forward, width),
        "ffn_up": (config.feed_forward, width),
        "ffn_down": (width, config.feed_forward),
    }
    norms = {"attn_norm": width, "ffn_norm": width}
    if config.architecture.head_norms:
        norms |= {"attn_q_norm": config.head_dim, "attn_k_norm": config.head_dim}
    if config.architecture.output_norms:
        norms |= {"post_attention_norm": width, "post_ffw_norm": width}

    yield "token_embd.weight", (vocabulary, width), True
    yield "output_norm.weight", (width,), True
    yield "output.weight", (vocabulary, width), False
    yield "rope_freqs.weight", (config.rotary_dim // 2,), False
    for index in range(config.layers):
        for name, shape in matrices.items():
            yield f"blk.{index}.{name}.weight", shape, True
            yield f"blk.{index}.{name}.bias", shape[:1], False
        for name, size in norms.items():
            yield f"blk.{index}.{name}.weight", (size,), True


def _frequencies(config: Config, base: float) -> HostArray:
    return base ** (-np.arange(0, config.rotary_dim, 2, dtype=np.float64) / config.rotary_dim)


def _pick(x: vkattn.Tensor, rows: vkattn.Tensor) -> vkattn.Tensor:
    """[B,1,·] from [B,T,·], where `rows` [B,1] count through all B × T."""
    picked: vkattn.Tensor = vkattn.embedding(rows, x.reshape(-1, x.shape[-1]))
    return picked


class Layer:
    def __init__(self, config: Config, index: int, weights: Uploader, global_frequencies: HostArray) -> None:
        self.config = config
        architecture, block, window = config.architecture, f"blk.{index}", config.window(index)
        self.window = window
        self.frequencies = global_frequencies if window is None else _frequencies(config, config.window_rope_base)

        def norm(name: str, present: bool = True) -> vkattn.Tensor | None:
            return weights.vector(f"{block}.{name}") if present else None

        self.attention_norm = norm("attn_norm")
        self.qkv = weights.projections(f"{block}.attn_q", f"{block}.attn_k", f"{block}.attn_v")
        self.q_norm, self.k_norm = (
            weights.host_vector(f"{block}.attn_{name}_norm") if architecture.head_norms else None for name in "qk"
        )
        self.output = weights.projection(f"{block}.attn_output")
        self.output_norm = norm("post_attention_norm", architecture.output_norms)
        self.feed_forward_norm = norm("ffn_norm")
        self.gate_up = weights.projections(f"{block}.ffn_gate", f"{block}.ffn_up")
        self.down = weights.projection(f"{block}.ffn_down")
        self.down_norm = norm("post_ffw_norm", architecture.output_norms)

    @property
    def kind(self) -> Hashable:
        """Layers of one kind run the same kernels."""
        products = (*self.qkv, self.output, *self.gate_up, self.down)
        return self.window, *((product.weight.format, product.sizes) for product in products)

    def self_attention(
        self, x: vkattn.Tensor, cache: vkattn.KVCache, index: int, first: vkattn.Tensor, keys: int
    ) -> vkattn.Tensor:
        """Store the keys and values of x [B,T,width], whose positions start at `first`, and give the heads' results."""
        config, (batch, tokens, _) = self.config, x.shape
        projected = project(x, self.qkv, norm=self.attention_norm, eps=config.eps)
        q, k, v = (each.reshape(batch, tokens, -1, config.head_dim) for each in projected)
        turned = cache.write(
            k,
            v,
            layer=index,
            layout="bshd",
            q=q,
            frequencies=self.frequencies,
            interleaved=config.architecture.interleaved_rope,
            q_dtype="float16" if cache.dtype in QUANTIZED.values() else cache.dtype,
            q_norm=self.q_norm,
            k_norm=self.k_norm,
            eps=config.eps,
        )
        # A captured call splits the keys among workgroups as if the cache were full. No sequence outgrows `keys`, so a
        # window of that size hides none of them, and tells the planner that there are too few to split.
        reach = min(self.window or keys, keys)
        window = None if reach >= cache.capacity else (reach - 1, 0)
        heads: vkattn.Tensor = cache.attend(
            turned, layer=index, layout="bshd", q_offset=first, window=window, scale=config.scale
        )
        return heads.reshape(batch, tokens, -1)

    def add_attended(self, x: vkattn.Tensor, attended: vkattn.Tensor) -> vkattn.Tensor:
        """From here to the end of the layer, each token is on its own."""
        return self._add(x, self.output, attended, self.output_norm)

    def add_feed_forward(self, x: vkattn.Tensor) -> vkattn.Tensor:
        config, architecture = self.config, self.config.architecture
        dtype = architecture.feed_forward_dtype
        gate, up = project(x, self.gate_up, norm=self.feed_forward_norm, eps=config.eps, dtype=dtype)
        return self._add(x, self.down, up, self.down_norm, gate=gate, activation=architecture.activation)

    def _add(
        self,
        x: vkattn.Tensor,
        projection: Projection,
        source: vkattn.Tensor,
        norm: vkattn.Tensor | None,
        **gating: object,
    ) -> vkattn.Tensor:
        if norm is None:
            return projection(source, residual=x, dtype="float32", **gating)
        total: vkattn.Tensor = x + vkattn.rms_norm(projection(source, dtype="float32", **gating), norm, self.config.eps)
        return total


class Decoder:
    def __init__(self, config: Config, weights: Uploader) -> None:
        self.config = config
        self.table = weights.projection("token_embd").weight
        self.vocabulary, self.device = self.table.shape[0], self.table.device
        frequencies = _frequencies(config, config.rope_base) / config.rope_stretch
        if weights.has("rope_freqs"):
            frequencies /= weights.host_vector("rope_freqs")
        self.layers = [Layer(config, index, weights, frequencies) for index in range(config.layers)]
        self.norm = weights.vector("output_norm")
        self.output = weights.projection("output").weight if weights.has("output") else self.table

    @contextlib.contextmanager
    def abridged(self) -> Iterator[None]:
        """With only the last layer and one other of each kind, which is enough to precompile it."""
        layers = self.layers
        try:
            self.layers = [*{layer.kind: layer for layer in layers[:-1]}.values(), layers[-1]]
            yield
        finally:
            self.layers = layers

    def hidden(
        self,
        ids: vkattn.Tensor,
        cache: vkattn.KVCache,
        counts: vkattn.Tensor | None = None,
        rows: vkattn.Tensor | None = None,
        keys: int | None = None,
    ) -> vkattn.Tensor:
        """The residual stream [B,T,width] after `ids` [B,T], of which the cache takes each sequence's first `counts`.

        With `rows` [B,1], it is only that of those tokens, and the last layer spends nothing on the others.
        `keys` is a length that no sequence will outgrow, by default the cache's capacity.
        """
        first = cache.extend(ids.shape[1], counts)
        x: vkattn.Tensor = vkattn.embedding(ids, self.table)
        if self.config.architecture.scales_embeddings:
            x = x * self.config.width**0.5
        for index, layer in enumerate(self.layers):
            attended = layer.self_attention(x, cache, index, first, keys or cache.capacity)
            if rows is not None and layer is self.layers[-1]:
                x, attended = _pick(x, rows), _pick(attended, rows)
            x = layer.add_attended(x, attended)
            del attended  # the feed-forward network takes its memory
            x = layer.add_feed_forward(x)
        return x

    def logits(self, hidden: vkattn.Tensor) -> vkattn.Tensor:
        logits: vkattn.Tensor = vkattn.linear(hidden, self.output, norm=self.norm, eps=self.config.eps)
        if (cap := self.config.logit_cap) is not None:
            vkattn.elementwise(lambda logit: cap * np.tanh(logit / cap))(logits, out=logits)
        return logits
