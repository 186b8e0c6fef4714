"""Shared by the tests of Tensors: arrays of every dtype, and views of a Tensor beside the same of a NumPy array."""

import functools

import numpy as np
from attention_cases import BF16, FP16, FP32
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import vkattn

INT32, BOOL = np.dtype(np.int32), np.dtype(bool)
DTYPES = (FP32, FP16, BF16, INT32, BOOL)
shapes = arrays.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=9)


def numbered(shape, dtype, seed=0):
    """Small values that every dtype holds exactly."""
    values = np.random.default_rng(seed).integers(-100, 100, shape)
    return np.asarray(values > 0 if dtype == BOOL else values).astype(dtype)


def assert_same(tensor, array):
    assert isinstance(tensor, vkattn.Tensor) and (tensor.shape, tensor.dtype) == (array.shape, array.dtype)
    assert tensor.numpy().tobytes() == array.tobytes(), (tensor.numpy(), array)


def draw_view(data, array, tensor):
    """The same indexing and transposing of both."""
    for _ in range(data.draw(st.integers(1, 2))):
        key = data.draw(arrays.basic_indices(array.shape, allow_newaxis=True, max_dims=5))
        key = key if isinstance(key, tuple) else (key,)
        array, tensor = array[key if ... in key else (*key, ...)], tensor[key]
        axes = data.draw(st.permutations(range(array.ndim)))
        array, tensor = array.transpose(axes), tensor.transpose(axes)
    return array, tensor


def awkward_views(array, device):
    """(name, a view that holds `array`, a check that it holds given values and that its neighbours are unharmed)."""
    odd, tail = (..., slice(1, -2)), array.shape[:-1]
    ways = {
        "offset": ((2, *array.shape), lambda base: base[1]),
        "odd start": ((*tail, array.shape[-1] + 3), lambda base: base[odd]),
        "spaced": ((*tail, 2 * array.shape[-1]), lambda base: base[..., 1::2]),
        "transposed": (array.shape[::-1], lambda base: base.transpose()),
        "reversed": (array.shape, lambda base: base[(slice(None, None, -1),) * array.ndim]),
    }
    for name, (shape, view_of) in ways.items():
        base = np.full(shape, 77).astype(array.dtype)
        view_of(base)[...] = array
        on_device = vkattn.to_device(base, device)
        yield name, view_of(on_device), functools.partial(_holds, on_device, base, view_of)


def _holds(on_device, base, view_of, values):
    view_of(base)[...] = values
    assert_same(on_device, base)
