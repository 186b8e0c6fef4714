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


def test_a_device_may_be_named(device, make_device):
    info, arrays = vkattn.devices()[device.index], qkv(dtype=FP32)
    own = make_device(info)
    for name in (device.index, np.int64(device.index), str(device.index), device.name.upper(), info):
        q = vkattn.to_device(arrays[0], name)
        assert q.device is device and vkattn.to_device(q, name) is q
        assert vkattn.KVCache(1, 1, 8, device=name).device is device
        assert vkattn.QuantizedWeight.from_bytes(bytes(4), (1, 1), "F32", name).device is device
        assert vkattn.kernels.transpose_32(vkattn.to_device(normal(4, 8)), device=name).device is device
        assert_close(vkattn.attention(*arrays, device=name), reference.attention(*arrays))
    assert vkattn.attention(*(vkattn.to_device(each, own) for each in arrays), device=info).device is own
    with pytest.raises(vkattn.NoDeviceError, match="^device is 99"):
        vkattn.to_device(arrays[0], 99)


def test_a_device_that_was_named_first_becomes_the_default_and_is_replaced_once_closed(run_python):
    run_python("""
        import os, vkattn
        os.environ["VKATTN_DEVICE"] = "0"
        named = vkattn.to_device([1.0], 0).device
        assert named is vkattn.default_device()
        named.close()
        assert named is not vkattn.to_device([1.0], 0).device is vkattn.default_device()
    """)
