"""How `score_mod` and `mask_mod` may use the arrays that they close over, and what they are told otherwise."""

import numpy as np
import pytest
from flex_cases import BATCH, HEADS, LENGTH, assert_close, integers, qkv, random, torch

import vkattn

pytestmark = pytest.mark.once

FLOATS, SMALL = random(LENGTH, 3), integers(LENGTH, HEADS, 3).to(torch.uint8)
WEIGHTS = torch.tensor([1.0, -2.0, 0.5])
QUERY, KEY = FLOATS[:, None], FLOATS[None]  # the rows of each pair
DISTANCE = torch.arange(LENGTH)[:, None] - torch.arange(LENGTH)


def assert_adds(term, bias):
    q, k, v = qkv()
    got = vkattn.attention(q, k, v, score_mod=lambda score, b, h, q_idx, kv_idx: score + term(b, h, q_idx, kv_idx))
    assert_close(got, torch.nn.functional.scaled_dot_product_attention(q, k, v, bias.float()))


def test_the_forms_of_an_index(device):
    on_device = vkattn.to_device(FLOATS.half(), device)[::-1].T
    shared = random(1, LENGTH).expand(BATCH, LENGTH)

    def term(b, h, q_idx, kv_idx):
        first, _, third = FLOATS[kv_idx]
        chained = FLOATS[:, h][q_idx - kv_idx] + on_device[..., kv_idx][-1]
        return first * third + chained + shared[b, 3 * kv_idx] + SMALL[h, 1] / (1 + kv_idx)

    keys = torch.arange(LENGTH)
    bias = KEY[..., 0] * KEY[..., 2] + FLOATS[DISTANCE, :HEADS].permute(2, 0, 1) + FLOATS.half().flip(0)[:, -1]
    assert_adds(term, bias + shared[0, (3 * keys).clamp(max=LENGTH - 1)] + SMALL[:, 1, None, None] / (1 + keys))


def test_work_on_rows():
    def term(b, h, q_idx, kv_idx):
        query, key = FLOATS[q_idx], FLOATS[kv_idx]
        counts = np.sum(query > key) + (SMALL[h] == kv_idx[..., None]).any(-1) + torch.all(key < 0.5, dim=0)
        return query @ key + (WEIGHTS * key).amax() - np.minimum(query, key).amin(dim=-1) + counts + (key * 2)[1]

    listed = (SMALL[:, None, None] == torch.arange(LENGTH)[:, None]).any(-1)
    counts = (QUERY > KEY).sum(-1) + listed + (KEY < 0.5).all(-1)
    extremes = (WEIGHTS * KEY).amax(-1) - torch.minimum(QUERY, KEY).amin(-1)
    assert_adds(term, FLOATS @ FLOATS.T + extremes + counts + KEY[..., 1] * 2)


@pytest.mark.parametrize("packed", [False, True])
def test_backward_raises_if_only_a_table_requires_grad(packed):
    inputs, table = qkv(), random(HEADS, LENGTH).requires_grad_()
    if packed:
        inputs = (*(each[0].swapaxes(0, 1) for each in inputs), [0, LENGTH])
    attend = vkattn.attention_varlen if packed else vkattn.attention
    got = attend(*inputs, score_mod=lambda score, b, h, q_idx, kv_idx: score + (2 * table)[h, kv_idx])
    with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
        got.sum().backward()


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda i: FLOATS.numpy()[i, 0], "make it a Tensor"),
        (lambda i: [1, 2][i], "make it a Tensor"),
        (lambda i: FLOATS[i / 2, 0], "convert it to an integer"),
        (lambda i: FLOATS[i, 3], "outside axis 1"),
        (lambda i: FLOATS[i, 0, 0], "too many indices"),
        (lambda i: FLOATS[i, 1:], "take any other view first"),
        (lambda i: WEIGHTS * i, "as a number; index it"),
        (lambda i: FLOATS[i], "a row of an array as one value"),
        (lambda i: WEIGHTS[SMALL[i]].sum(), "a row of an array as one value"),
        (lambda i: (FLOATS[i] * 2)[i], "only a constant"),
        (lambda i: FLOATS[None][i].sum(), r"has the shape \(64, 3\)"),
        (lambda i: FLOATS[i].sum(keepdim=True), "no argument but its one axis"),
        (lambda i: FLOATS[i].unsqueeze(0), "second axis"),
        (lambda i: FLOATS[i] @ FLOATS[:, :2][i], "rows of 2 and 3"),
        (lambda i: torch.tensor([2**40])[i], "do not fit in 32 bits"),
        (lambda i: sum(torch.ones(2, 2)[i, 0] for _ in range(11)), "too many arrays"),
        (lambda i: torch.iinfo(i.dtype).min, "write torch.float32 or torch.int32"),
    ],
)
def test_what_cannot_run_says_why(term, words):
    with pytest.raises(vkattn.VkattnError, match=words):
        vkattn.attention(*qkv(), score_mod=lambda score, b, h, q_idx, kv_idx: score + term(kv_idx))
