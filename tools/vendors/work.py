"""The calls that are compiled, at the sizes of Llama 3 8B, and the program that compiles them for one GPU.

It runs on the fake GPU, and prints a line of JSON for each pipeline.
"""

import argparse
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import vkattn
from tools.vendors import fake_device
from vkattn.models.batch import Batch, Sampling
from vkattn.models.config import Config
from vkattn.models.decoder import Decoder, expected_tensors
from vkattn.models.weights import StandIns

_WIDTH, _FEED_FORWARD, _HEADS, _KV_HEADS, _VOCABULARY, _CONTEXT = 4096, 14336, 32, 8, 128256, 8192
Calls = Callable[[], object]


def _attention(dtype: str, queries: int, keys: int, head_dim: int, device: vkattn.Device) -> Calls:
    q = vkattn.empty((1, _HEADS, queries, head_dim), dtype, device)
    k, v = (vkattn.empty((1, _KV_HEADS, keys, head_dim), dtype, device) for _ in "kv")
    return lambda: vkattn.attention(q, k, v, causal=queries > 1)


def _linear(format: str, tokens: int, device: vkattn.Device) -> Calls:
    x = vkattn.empty((tokens, _WIDTH), "float32", device)
    weight = vkattn.QuantizedWeight.empty((_WIDTH, _WIDTH), format, device)
    return lambda: vkattn.linear(x, weight)


def _token(device: vkattn.Device) -> Calls:
    """One layer and the sampling, with the formats of a Q4_K_M file."""
    sizes = {"block_count": 1, "context_length": _CONTEXT, "embedding_length": _WIDTH}
    sizes |= {"feed_forward_length": _FEED_FORWARD, "attention.head_count": _HEADS}
    sizes |= {"attention.head_count_kv": _KV_HEADS, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {"general.architecture": "llama"} | {f"llama.{key}": value for key, value in sizes.items()}
    table = {"token_embd.weight": SimpleNamespace(shape=(_VOCABULARY, _WIDTH))}
    file = SimpleNamespace(metadata=metadata, tensors=table, nbytes=0)
    config = Config(file)
    for name, shape, required in list(expected_tensors(config, file)):
        if required or name == "output.weight":
            finer = name.endswith(("attn_v.weight", "ffn_down.weight")) or name == "output.weight"
            table[name] = SimpleNamespace(shape=shape, format="Q6_K" if finer else "Q4_K", data=np.empty(0))
    batch = Batch(Decoder(config, StandIns(file, device)), 1, _CONTEXT, "float16")
    return functools.partial(batch._draw, batch._next_draw(Sampling(0.8, 40, 0.95), _CONTEXT))


WORK: dict[str, Callable[[vkattn.Device], Calls]] = {
    "prefill-64": functools.partial(_attention, "float16", 2048, 2048, 64),
    "prefill-128": functools.partial(_attention, "float16", 2048, 2048, 128),
    "prefill-256": functools.partial(_attention, "float16", 2048, 2048, 256),
    "prefill-fp32": functools.partial(_attention, "float32", 2048, 2048, 128),
    "decode": functools.partial(_attention, "float16", 1, _CONTEXT, 128),
    "linear-1": functools.partial(_linear, "Q5_K", 1),
    "linear-512": functools.partial(_linear, "Q5_K", 512),
    "token": _token,
}


@contextlib.contextmanager
def _stderr_to(path: Path) -> Iterator[None]:
    """Mesa prints machine code there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    saved = os.dup(2)
    with path.open("w") as file:
        os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("work", nargs="*")
    parser.add_argument("--listings", type=Path)
    parser.add_argument("--profile", type=Path)
    arguments = parser.parse_args()
    device, seen = fake_device.open_device(), set()
    if arguments.profile:
        arguments.profile.write_text(fake_device.profile_of(device))
    for work in arguments.work:
        for index, kernel in enumerate(fake_device.kernels_of(device, WORK[work](device))):
            if kernel not in seen:
                seen.add(kernel)
                listing = arguments.listings and arguments.listings / f"{work}.{index}.{kernel.module.name}.txt"
                with _stderr_to(listing) if listing else contextlib.nullcontext():
                    figures = fake_device.compiled(device, kernel)
                print(json.dumps({"work": work, "listing": listing and str(listing), **figures}), flush=True)


if __name__ == "__main__":
    main()
