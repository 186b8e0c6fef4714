"""Operations and ports take the same spellings of a flag, a number and an integer."""

import numpy as np
import pytest
from attention_cases import FP32, assert_close, normal, qkv

import vkattn
from vkattn import reference

pytestmark = pytest.mark.once


@pytest.mark.parametrize("yes", [1, 1.0, np.True_, np.int64(1), np.array(True)], ids=repr)
def test_flags(yes):
    arrays, matrix = qkv(dtype=FP32), normal(4, 8)
    assert_close(vkattn.attention(*arrays, causal=yes), reference.attention(*arrays, causal=True))
    assert (vkattn.kernels.transpose_32(matrix, specialize=yes) == matrix.T).all()


@pytest.mark.parametrize("one", [1, True, np.float16(1), np.array(1.0)], ids=repr)
def test_numbers(one):
    arrays = qkv(dtype=FP32)
    want = reference.attention(*arrays, scale=1.0)
    assert_close(vkattn.attention(*arrays, scale=one), want)
    staged = vkattn.kernels.staged_attention(
        *(each.swapaxes(1, 2) for each in arrays), pipeline="short_prefill", mask_mode="none", scale=one
    )
    assert_close(staged.reshape(1, 9, 2, 8).swapaxes(1, 2), want)


@pytest.mark.parametrize("three", [np.uint8(3), np.array(3)], ids=repr)
def test_integers(three):
    arrays = qkv(dtype=FP32)
    assert_close(vkattn.attention(*arrays, window=(three, 0)), reference.attention(*arrays, window=(3, 0)))
    assert vkattn.KVCache(1, 1, 8, capacity=three).capacity == 3


def test_a_captured_call_needs_only_its_results_on_the_device(device):
    q, k, v = qkv(dtype=FP32)
    out = vkattn.to_device(np.zeros_like(q))
    with device.capture() as graph:
        vkattn.attention(q, k, v, out=out)
        with pytest.raises(vkattn.InvalidArgumentError, match="q is a host array"):
            vkattn.attention(q, k, v, out=out, return_lse=True)
    graph.replay()
    assert_close(out.numpy(), reference.attention(q, k, v))
