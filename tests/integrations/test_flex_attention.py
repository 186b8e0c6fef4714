"""`flex_attention`'s arguments and block masks, against PyTorch's."""

import inspect

import pytest
from flex_cases import BATCH, HEADS, LENGTH, assert_close, blocks_of, eager, flex, qkv, random, torch

import vkattn
from vkattn.integrations.torch import flex_attention

pytestmark = pytest.mark.once

BIAS = random(4, LENGTH)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def biased(score, b, h, q_idx, kv_idx):
    return score + BIAS[h, kv_idx]


def listed(chosen):
    """(counts, indices) of a bool for each block. Beyond its count, a list names the blocks that are not chosen."""
    return chosen.sum(-1, dtype=torch.int32), chosen.int().argsort(dim=-1, descending=True).int()


def test_the_signature_is_pytorchs():
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (flex_attention, flex.flex_attention)
    )
    assert ours == theirs


def test_grouped_heads_a_scale_and_both_functions():
    inputs = qkv(heads=4, queries=37, keys=50)
    blocks = blocks_of(lambda b, h, q_idx, kv_idx: q_idx + 9 * h - 20 * b >= kv_idx, 37, 50, (16, 8), heads=4)
    options = dict(score_mod=biased, block_mask=blocks, scale=0.7, enable_gqa=True, kernel_options={"BLOCK_M": 16})
    want = eager(*inputs, **options)
    assert want[1].isinf().any()
    assert_close(flex_attention(*inputs, **options, return_lse=True), want)
    result, aux = flex_attention(*inputs, **options, return_aux=flex.AuxRequest(lse=True))
    assert_close((result, aux.lse), want)
    result, aux = flex_attention(*inputs, **options, return_aux=flex.AuxRequest())
    assert_close(result, want[0])
    assert aux == flex.AuxOutput()


@pytest.mark.parametrize("leading", [(BATCH, HEADS), (1, HEADS), (BATCH, 1), (1, 1), (HEADS,), ()])
def test_only_listed_blocks_are_visible_and_the_mask_mod_decides_in_the_partial_ones(leading):
    """This is the compiled kernel's meaning. The eager one reads no list, and so gets the mask element by element."""
    inputs, scores = qkv(queries=60, keys=50), random(*leading, 4, 7)
    partial, full = scores.abs() < 0.5, scores > 0.5
    blocks = flex.BlockMask.from_kv_blocks(*listed(partial), *listed(full), (16, 8), causal, (60, 50), False)
    rows, columns = torch.arange(60)[:, None], torch.arange(50)
    partial, full = (each[..., rows // 16, columns // 8] for each in (partial, full))
    visible = (full | partial & (rows >= columns)).expand(BATCH, HEADS, 60, 50)
    want = eager(*inputs, block_mask=blocks_of(lambda b, h, q_idx, kv_idx: visible[b, h, q_idx, kv_idx], 60, 50))
    assert_close(flex_attention(*inputs, block_mask=blocks, return_lse=True), want)


def test_lists_with_no_mask_mod():
    inputs, diagonal = qkv(), torch.eye(4, dtype=torch.bool)[None, None]
    blocks = flex.BlockMask.from_kv_blocks(*listed(diagonal), BLOCK_SIZE=16)
    want = eager(*inputs, block_mask=blocks_of(lambda b, h, q_idx, kv_idx: q_idx // 16 == kv_idx // 16))
    assert_close(flex_attention(*inputs, block_mask=blocks), want[0])


@pytest.mark.parametrize("mask_mod", [flex.noop_mask, lambda b, h, q_idx, kv_idx: q_idx >= 0])
def test_blocks_that_hide_nothing_run_plain_attention(device, mask_mod):
    inputs, blocks = qkv(), blocks_of(mask_mod, size=128 if mask_mod is flex.noop_mask else 16)
    with device.profile() as profile:
        assert torch.equal(flex_attention(*inputs, block_mask=blocks), vkattn.attention(*inputs))
    kernels = [(record.kernel, record.constants) for record in profile.records]
    assert kernels[: len(kernels) // 2] == kernels[len(kernels) // 2 :]


def test_decoding_from_a_slice_of_the_blocks():
    (q, k, v), position = qkv(), torch.tensor(37)
    want = eager(q, k, v, block_mask=blocks_of(causal))[0]
    blocks = blocks_of(causal, size=16)[:, :, 37 // 16]
    blocks.seq_lengths = (1, LENGTH)
    with pytest.raises(vkattn.InvalidArgumentError, match="was sliced"):
        flex_attention(q[:, :, 37:38], k, v, block_mask=blocks)
    blocks.mask_mod = lambda b, h, q_idx, kv_idx: q_idx + position >= kv_idx
    for step in (37, 38):
        position.fill_(step)
        assert_close(flex_attention(q[:, :, step, None], k, v, block_mask=blocks), want[:, :, step, None])


def test_pytorchs_paged_attention_whose_items_share_one_pool():
    paging = pytest.importorskip("torch.nn.attention.experimental._paged_attention")
    (q, k, v), pages, items = qkv(), paging.PagedAttention(10, 16, BATCH, "cpu"), torch.arange(BATCH)
    for length in (16, LENGTH):
        for item in items:
            pages.reserve(item, torch.tensor(length))
    pools = random(2, 1, HEADS, 160, 8)
    pages.assign(items, torch.arange(LENGTH).expand(BATCH, -1), k, v, *pools)
    blocks = pages.convert_logical_block_mask(blocks_of(causal, size=16))
    got = flex_attention(q, *pools, pages.get_score_mod(biased), blocks, return_lse=True)
    assert_close(got, eager(q, k, v, biased, blocks_of(causal)))


def test_it_runs_under_autocast_and_inside_compiled_code():
    inputs = qkv()
    want = eager(*inputs, biased)[0]
    assert_close(torch.compile(flex_attention, backend="eager")(*inputs, biased), want)
    with torch.autocast("cpu", torch.bfloat16):
        got = flex_attention(*inputs)
    assert torch.equal(got, vkattn.attention(*(each.bfloat16() for each in inputs)))


@pytest.mark.parametrize("trained", ["query", "table"])
def test_backward_raises(trained):
    (q, k, v), table = qkv(), BIAS.clone().requires_grad_(trained == "table")
    q.requires_grad_(trained == "query")
    got = flex_attention(q, k, v, lambda score, b, h, q_idx, kv_idx: score + table[h, kv_idx])
    assert_close(got.detach(), eager(q.detach(), k, v, biased)[0])
    with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
        got.sum().backward()


def from_lists(counts, indices, mask_mod=None):
    counts, indices = torch.tensor([[counts]]), torch.tensor([[indices]])
    return flex.BlockMask.from_kv_blocks(counts, indices, None, None, 32, mask_mod, (LENGTH, LENGTH), False)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(query=random(HEADS, LENGTH, 8)), "query must be a PyTorch tensor of"),
        (dict(query=random(BATCH, 4, LENGTH, 8)), "pass enable_gqa=True"),
        (dict(return_lse=True, return_aux=flex.AuxRequest(lse=True)), "both given"),
        (dict(return_aux=True), "pass an AuxRequest"),
        (dict(return_aux=flex.AuxRequest(max_scores=True)), "max_scores"),
        (dict(block_mask=causal), "pass a BlockMask"),
        (dict(block_mask=blocks_of(causal, keys=70)), "is for 64 queries and 70 keys"),
        (dict(block_mask=blocks_of(causal, heads=3)), "3 heads"),
        (dict(block_mask=from_lists([1], [[0, 1]])), r"needs \[B, H, 2, blocks\]"),
        (dict(block_mask=from_lists([2, 1], [[0, -1], [1, -1]])), "negative block"),
        (dict(block_mask=from_lists([1, 2], [[0, 0], [1, 1]])), "twice"),
        (dict(block_mask=from_lists([1, 1], [[0], [1]], biased)), "must take 4 arguments"),
        (dict(block_mask=from_lists([1, 1], [[0], [1]], lambda b, h, q_idx, kv_idx: None)), "NoneType"),
        (dict(block_mask=from_lists([1, 1], [[0], [1]], lambda b, h, q_idx, kv_idx: q_idx / 2)), "return a bool"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(vkattn.VkattnError, match=words):
        flex_attention(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | options)
