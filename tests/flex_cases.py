"""PyTorch's eager FlexAttention, as the reference of vkattn's."""

from unittest import mock

import pytest

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

BATCH, HEADS, LENGTH = 2, 2, 64


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def integers(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(0))


def qkv(heads=HEADS, queries=LENGTH, keys=LENGTH):
    return random(BATCH, heads, queries, 8), *(random(BATCH, HEADS, keys, 8, seed=seed) for seed in (1, 2))


def blocks_of(mask_mod, queries=LENGTH, keys=LENGTH, size=128, heads=HEADS):
    return flex.create_block_mask(mask_mod, BATCH, heads, queries, keys, "cpu", size)


def eager(*args, **kwargs):
    """(result, lse). It ignores a BlockMask's blocks, and applies its mask_mod everywhere."""
    with mock.patch.object(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True), torch.no_grad():
        result, aux = flex.flex_attention(*args, **kwargs, return_aux=flex.AuxRequest(lse=True))
    return result, aux.lse


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-5, atol=2e-5)
