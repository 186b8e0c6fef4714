"""examples/continuous_batching.py gives each request the tokens that its model gives for that request alone."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from vkattn import reference
from vkattn.ops.layers import reference as exact

pytestmark = [pytest.mark.once, pytest.mark.kompute]


def likeliest(example, tokens):
    """After each token, in float64 and with no cache."""
    embeddings, head, *projections = example.weights
    x = embeddings[tokens].astype(np.float64)
    for to_qkv, to_x in zip(projections[::2], projections[1::2], strict=True):
        qkv = (exact.rms_norm(x, np.ones(example.WIDTH)) @ to_qkv.T).reshape(1, len(tokens), -1, example.DIM)
        q, k, v = np.split(qkv.swapaxes(1, 2), [example.HEADS, example.HEADS + example.KV_HEADS], axis=1)
        frequencies = 10000.0 ** (-np.arange(0, example.DIM, 2) / example.DIM)
        q, k = (exact.rope(each, np.arange(len(tokens)), frequencies=frequencies) for each in (q, k))
        x = x + reference.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(len(tokens), -1) @ to_x.T
    return (x @ head.T).argmax(axis=1).tolist()


def test_the_example(device):
    example = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "examples/continuous_batching.py")))
    stored = sum(len(example.prefix + prompt) for prompt in example.prompts)
    assert stored > example.PAGES * example.PAGE_SIZE, "pages are shared and reused"
    assert len({tuple(answer) for answer in example.answers}) == len(example.prompts)
    for prompt, answer in zip(example.prompts, example.answers, strict=True):
        assert likeliest(example, example.prefix + prompt + answer[:-1])[-len(answer) :] == answer
