"""One small call each of attention, the cache and `linear`, whose every result is a chosen value."""

import numpy as np

import vkattn


def attention(device, value):
    q = vkattn.to_device(np.zeros((1, 2, 1, 8), np.float32), device)
    k = vkattn.to_device(np.zeros((1, 2, 20, 8), np.float32), device)
    v = vkattn.to_device(np.full((1, 2, 20, 8), value, np.float32), device)
    return lambda: vkattn.attention(q, k, v)


def cache(device, value):
    history = vkattn.KVCache(1, 2, 8, dtype="float32", capacity=32, device=device)
    history.append(np.zeros((1, 2, 20, 8), np.float32), np.full((1, 2, 20, 8), value, np.float32))
    q = vkattn.to_device(np.zeros((1, 2, 1, 8), np.float32), device)
    return lambda: history.attend(q)


def averaging_weight(device, rows=16, depth=256):
    """Q8_0, with every element 1 / depth."""
    block = np.concatenate([np.array([1 / depth], np.float16).view(np.uint8), np.ones(32, np.uint8)])
    return vkattn.QuantizedWeight.from_bytes(np.tile(block, rows * depth // 32), (rows, depth), "Q8_0", device=device)


def linear(device, value):
    weight = averaging_weight(device)
    x = vkattn.to_device(np.full((1, 256), value, np.float32), device)
    return lambda: vkattn.linear(x, weight)


WORKLOADS = (attention, cache, linear)


def assert_all(result, value):
    array = result.numpy() if isinstance(result, vkattn.Tensor) else result
    assert array.size
    np.testing.assert_allclose(array, value, rtol=1e-5)
