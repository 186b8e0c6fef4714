"""A model of a real size on a made-up GPU, with a sparse file: memory and workgroups are counted, and nothing runs."""

import dataclasses
import math
import os

import gguf
import numpy as np
import pytest
from made_up_devices import H100

import vkattn
from vkattn.ops.linear import weight

pytestmark = pytest.mark.once
T = gguf.GGMLQuantizationType
LAYERS, WIDTH, FEED_FORWARD, HEADS, KV_HEADS, VOCABULARY = 32, 4096, 14336, 32, 8, 128256  # Llama 3 8B
KV_WIDTH = WIDTH // HEADS * KV_HEADS


def tensors_of_q4_k_m():
    yield "token_embd", (VOCABULARY, WIDTH), T.Q4_K
    for layer in range(LAYERS):
        finer = T.Q6_K if layer % 2 else T.Q4_K
        yield from ((f"blk.{layer}.{name}_norm", (WIDTH,), T.F32) for name in ("attn", "ffn"))
        yield from ((f"blk.{layer}.attn_{name}", (WIDTH, WIDTH), T.Q4_K) for name in ("q", "output"))
        yield f"blk.{layer}.attn_k", (KV_WIDTH, WIDTH), T.Q4_K
        yield f"blk.{layer}.attn_v", (KV_WIDTH, WIDTH), finer
        yield from ((f"blk.{layer}.ffn_{name}", (FEED_FORWARD, WIDTH), T.Q4_K) for name in ("gate", "up"))
        yield f"blk.{layer}.ffn_down", (WIDTH, FEED_FORWARD), finer
    yield "output_norm", (WIDTH,), T.F32
    yield "output", (VOCABULARY, WIDTH), T.Q6_K


@pytest.fixture
def path(tmp_path):
    writer, nbytes = gguf.GGUFWriter(tmp_path / "8b.gguf", "llama"), 0
    writer.add_block_count(LAYERS)
    writer.add_context_length(32768)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, shape, format in tensors_of_q4_k_m():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, format))
        writer.add_tensor_info(f"{name}.weight", shape, None, size, format)
        nbytes += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(writer.path, writer.path.stat().st_size + writer.data_alignment + nbytes)
    return writer.path


@pytest.fixture
def gpu(pretend, monkeypatch):
    limits = dataclasses.replace(H100.limits, memory_bytes=80 << 30, submission_work=10**12)
    device = pretend(dataclasses.replace(H100, limits=limits))
    monkeypatch.setattr(vkattn, "devices", lambda: [device.capabilities])
    monkeypatch.setattr(weight, "repack", lambda parts, target: target)  # which would read the whole file
    return device


@pytest.mark.parametrize(("sequences", "context"), [(1, 16513), (16, 5000)])
def test_the_peak_is_within_512_mb_of_the_file_and_the_cache(gpu, path, sequences, context):
    """After prompts of every length that has a graph of its own, as a long chat has. The pool counts too."""
    model = vkattn.models.load(path, context, device=gpu)
    for bits in range(context.bit_length()):
        list(model.tokens([[1] * 2**bits] * sequences, 3, temperature=0.8))
    cache = sequences * context * LAYERS * 2 * KV_WIDTH * np.dtype(np.float16).itemsize
    assert 0 < gpu.dispatcher.memory.peak_allocated - path.stat().st_size - cache <= 512e6


@pytest.mark.parametrize(("new_tokens", "is_split"), [(384, False), (385, True)])
def test_a_short_call_does_not_split_its_keys_as_if_the_cache_were_full(gpu, path, monkeypatch, new_tokens, is_split):
    steps, dispatched = vkattn.models.load(path, device=gpu).tokens([1], new_tokens), []
    next(steps)
    monkeypatch.setattr(gpu.dispatcher, "dispatch", dispatched.append)
    next(steps)
    [splits] = {each.groups[0] for each in dispatched if each.kernel.module.name.startswith("decode")}
    assert (splits > 1) == is_split
