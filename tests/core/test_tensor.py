"""Tensors follow NumPy: views, assignment, copies and joining."""

import math

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, once
from hypothesis import given, settings
from hypothesis import strategies as st
from view_cases import BOOL, DTYPES, INT32, assert_same, draw_view, numbered, shapes

import vkattn

each_dtype = pytest.mark.parametrize("dtype", [dtype if dtype == FP16 else once(dtype) for dtype in DTYPES], ids=str)
each_size = pytest.mark.parametrize("dtype", [once(FP32), FP16, once(BOOL)], ids=str)


def examples(device, software=12):
    """Each layout is a pipeline, which a software driver is slow to compile."""
    return settings(max_examples=software if device.capabilities.type == "software" else 60)


def pair(device, shape, dtype=FP32, seed=0):
    array = numbered(shape, dtype, seed)
    return array, vkattn.to_device(array, device)


@each_dtype
def test_views_read_as_numpy_does(device, dtype):
    @settings(max_examples=100)
    @given(shapes, st.data())
    def check(shape, data):
        array, tensor = draw_view(data, *pair(device, shape, dtype))
        assert_same(tensor, array)
        assert (tensor.size, tensor.nbytes, tensor.ndim) == (array.size, array.nbytes, array.ndim)

    check()


@pytest.mark.once
def test_reshape_is_a_view_where_numpy_has_one(device):
    @examples(device, 60)
    @given(shapes, st.data())
    def check(shape, data):
        base, base_tensor = pair(device, shape)
        array, tensor = draw_view(data, base, base_tensor)
        new_shape, left = [], array.size
        while left > 1 and len(new_shape) < 4:
            new_shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0])))
            left //= new_shape[-1]
        array, tensor = array.reshape(*new_shape, -1), tensor.reshape(*new_shape, -1)
        assert_same(tensor, array)
        base[...] = -base - 1  # shows through a view, and not through a copy
        vkattn.to_device(base, out=base_tensor)
        assert_same(tensor, array)

    check()


@each_size
def test_assignment_changes_the_view_and_nothing_else(device, dtype):
    @examples(device)
    @given(shapes, st.data())
    def check(shape, data):
        base, base_tensor = pair(device, shape, dtype)
        array, tensor = draw_view(data, base, base_tensor)
        shape = [size if data.draw(st.integers(0, 3)) else 1 for size in array.shape[data.draw(st.integers(0, 1)) :]]
        value, value_tensor = pair(device, shape, data.draw(st.sampled_from(DTYPES)), seed=1)
        way = data.draw(st.sampled_from(["tensor", "host", "number"]))
        array[...] = -3 if way == "number" else value
        tensor[...] = {"tensor": value_tensor, "host": value, "number": -3}[way]
        assert_same(base_tensor, base)

    check()


@each_size
@pytest.mark.once
def test_copies_and_uploads_of_views(device, dtype):
    @examples(device)
    @given(shapes, st.data())
    def check(shape, data):
        base, base_tensor = pair(device, shape, dtype)
        array, tensor = draw_view(data, base, base_tensor)
        saved, saved_tensor = array.copy(), tensor.copy()
        array[...] = numbered(array.shape, dtype, seed=1)
        assert vkattn.to_device(array, out=tensor) is tensor
        assert_same(base_tensor, base)
        assert_same(saved_tensor, saved)

    check()


@each_size
@pytest.mark.parametrize(
    ("target", "source"), [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[:], np.s_[::-1]), (np.s_[:], 7)]
)
@pytest.mark.once
def test_assignment_from_an_overlapping_view(device, dtype, target, source):
    array, tensor = pair(device, 5001, dtype)
    array[target], tensor[target] = array[source].copy(), tensor[source]
    assert_same(tensor, array)


@pytest.mark.once
@pytest.mark.parametrize("source", [*DTYPES, np.dtype(np.int8), np.dtype(np.uint8), np.dtype(np.int16)], ids=str)
def test_astype_converts_as_numpy_does(device, source):
    values = np.array([0, -0.0, 0.4, -0.6, 1, 2.5, -7.75, 100.3, -120, 1e-6, 1 + 2**-11, 1 + 3 * 2**-8])
    array = (abs(values) if source.kind == "u" else values).astype(source)
    for target in DTYPES:
        assert_same(vkattn.to_device(array, device).astype(target), array.astype(FP32).astype(target))


def test_astype_at_the_edges(device):
    values = np.array([np.nan, np.inf, -np.inf, 3e9, -3e9, 65519, 65520, 3.4e38, 6e-8], FP32)
    tensor = vkattn.to_device(values, device)
    for dtype in (FP16, BF16, BOOL):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(tensor.astype(dtype).numpy().astype(FP32), values.astype(dtype).astype(FP32))
    assert tensor.astype("int64").numpy().tolist()[:5] == [0, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31)]
    assert tensor.astype(FP32, copy=False) is tensor and tensor.astype(float).dtype == FP32


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("limits", [{}, {"buffer_range": 4096}, {"workgroup_count": (2, 1, 1)}], ids=str)
def test_many_axes_and_small_limits(make_device, limits):
    device = make_device(limits=limits)
    array, tensor = pair(device, (2,) * 9 + (3,), FP16)
    assert_same(tensor.T.copy(), array.T)
    array, tensor = pair(device, (5, 1000), FP32)
    assert_same(tensor[::-1, ::-3].astype(FP16), array[::-1, ::-3].astype(FP16))


@pytest.mark.once
def test_a_sparse_view_downloads_only_its_elements(device):
    array, tensor = pair(device, (3, 200_000))
    with device.profile() as profile:
        assert_same(tensor[::-1, 5], array[::-1, 5])
    assert len(profile.records) == 1


@each_dtype
def test_empty_and_zeros(device, dtype):
    vkattn.to_device(numbered(37, dtype), device)  # leaves its values in the pool
    for shape in (37, (), (2, 0, 3)):
        assert_same(vkattn.zeros(shape, dtype, device), np.zeros(shape, dtype))
    tensor = vkattn.empty([2, 3], dtype.name, device=device)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((2, 3), dtype, device)


@pytest.mark.once
def test_concatenate(device):
    (a, a_tensor), (b, b_tensor) = pair(device, (2, 3), FP16), pair(device, (5, 2), FP16, seed=1)
    assert_same(vkattn.concatenate([a_tensor, b_tensor.T, a, a_tensor[:, :0]], axis=-1), np.concatenate([a, b.T, a], 1))
    assert_same(np.concatenate((b, b_tensor.astype(FP32))), np.concatenate([b, b.astype(FP32)]))
    assert_same(vkattn.concatenate([a_tensor, b_tensor], None), np.concatenate([a, b], None))
    assert_same(np.stack([a_tensor, a_tensor[::-1]], axis=1), np.stack([a, a[::-1]], axis=1))
    assert np.array_equal(vkattn.concatenate([a, a], device=device), np.concatenate([a, a]))


@pytest.mark.once
def test_python_and_numpy_protocols(device):
    array, tensor = pair(device, (3, 2), INT32)
    assert len(tensor) == 3 and [row.numpy().tolist() for row in tensor] == array.tolist()
    assert np.array_equal(np.asarray(tensor), array) and np.array(tensor, float).dtype == np.float64
    assert (int(tensor[1, 1]), float(tensor[0, :1]), tensor[2, 0].item()) == (array[1, 1], array[0, 0], array[2, 0])
    assert tensor[0, 0] == int(array[0, 0]) and not tensor[0, 0] != int(array[0, 0])  # noqa: SIM202
    assert {tensor: 1}[tensor] == 1 and tensor not in (None, "text")
    assert np.shape(tensor) == (3, 2) and np.allclose(tensor, array)
    assert_same(np.swapaxes(np.reshape(tensor, (1, -1)), 0, -1), array.reshape(-1, 1))
    assert_same(np.broadcast_to(tensor, (4, 3, 2)), np.broadcast_to(array, (4, 3, 2)))


@pytest.mark.kompute
def test_copies_and_assignments_replay(device):
    source, target = vkattn.zeros(7, FP16, device), vkattn.zeros((2, 7), FP16, device)
    with device.capture() as graph:
        vkattn.to_device(source, out=target[1])
        target[0, 1::2] = np.arange(3)
        total = vkattn.zeros(7, FP16, device)
        total += source
    for seed in range(2):
        values = numbered(7, FP16, seed)
        source[:], target[...] = values, 9
        uploaded = device.statistics().bytes_uploaded
        graph.replay()
        assert device.statistics().bytes_uploaded == uploaded
        assert_same(target, np.array([[9, 0, 9, 1, 9, 2, 9], values], FP16))
        assert_same(total, values)


@pytest.mark.once
@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (lambda t: t[2], IndexError, "outside axis 0"),
        (lambda t: t[0, -4], IndexError, "outside axis 1"),
        (lambda t: t[0, 0, 0], IndexError, "too many"),
        (lambda t: t[..., ...], IndexError, "ellipsis"),
        (lambda t: t[::0], ValueError, "step"),
        (lambda t: t[0.5:], IndexError, "slice"),
        (lambda t: t[[0, 1]], IndexError, "list"),
        (lambda t: t[t > 0], IndexError, "np.where"),
        (lambda t: t[True], IndexError, "bool"),
        (lambda t: t.narrow(1, 2, 2), IndexError, "outside axis 1"),
        (lambda t: t.narrow(1, -1, 1), IndexError, "outside axis 1"),
        (lambda t: t.reshape(4, -1), ValueError, "cannot take"),
        (lambda t: t.reshape(-1, -1), ValueError, "cannot take"),
        (lambda t: t.reshape(-2, -3), ValueError, "cannot take"),
        (lambda t: t.reshape(2.0, 3), ValueError, "integers"),
        (lambda t: t.transpose(0, 0), ValueError, "once"),
        (lambda t: t.swapaxes(0, 2), IndexError, "2 axes"),
        (lambda t: t.astype("complex64"), ValueError, "complex64"),
        (lambda t: len(t[0, 0]), TypeError, "no axes"),
        (lambda t: bool(t), ValueError, "truth"),
        (lambda t: t.__setitem__(0, np.zeros(2)), ValueError, "broadcast"),
        (lambda t: t.__setitem__(0, 2**31), ValueError, "does not fit"),
        (lambda t: t.__setitem__(0, math.nan), ValueError, "does not fit"),
        (lambda t: t.__setitem__(0, "text"), ValueError, "str"),
        (lambda t: np.broadcast_to(t, (2, 2, 3)).__setitem__(..., 0), ValueError, "broadcast"),
        (lambda t: vkattn.concatenate([t, t.T]), ValueError, "only axis 0"),
        (lambda t: vkattn.concatenate([]), ValueError, "one array or more"),
        (lambda t: vkattn.concatenate([t], 2), IndexError, "axis is 2"),
        (lambda t: vkattn.empty((2, -1)), ValueError, "negative"),
        (lambda t: vkattn.zeros(2, "text"), ValueError, "dtype"),
        (lambda t: vkattn.zeros((2**40, 2**40)), vkattn.OutOfMemoryError, "bytes"),
        (lambda t: np.sum(t), vkattn.UnsupportedError, "sum"),
        (lambda t: np.add.reduce(t), vkattn.UnsupportedError, "add.reduce"),
        (lambda t: t @ t.T, vkattn.UnsupportedError, "linear"),
    ],
)
def test_refusals(device, action, error, words):
    array, tensor = pair(device, (2, 3), INT32)
    with pytest.raises(error, match=words) as raised:
        action(tensor)
    assert isinstance(raised.value, vkattn.VkattnError)
    assert_same(tensor, array)


def test_a_later_read_gives_what_the_tensor_held_when_it_began(device):
    """Whatever is written, uploaded or read in between, and in whichever order they are asked for."""
    values = np.arange(24, dtype=np.int32).reshape(4, 6)
    tensor, reads = vkattn.to_device(values, device), []
    for step in range(40):
        reads += [(tensor.numpy_later(), values + step), (tensor[::-1, 2].numpy_later(), values[::-1, 2] + step)]
        tensor += 1
        if step % 8 == 0:
            assert vkattn.to_device(np.full(4096, -1, np.int32), device).numpy().max() == -1
    for read, wanted in [*reversed(reads), reads[-1]]:
        np.testing.assert_array_equal(read(), wanted, strict=True)


@pytest.mark.parametrize("size", [0, 5 << 20])
def test_a_later_read_may_have_any_size(device, size):
    values = np.arange(size, dtype=np.int32)
    np.testing.assert_array_equal(vkattn.to_device(values, device).numpy_later()(), values)


def test_a_later_read_raises_in_a_capture_and_once_the_device_is_closed(make_device):
    device = make_device()
    tensor = vkattn.zeros(4, device=device)
    with pytest.raises(vkattn.InvalidArgumentError, match="inside capture"), device.capture():
        tensor.numpy_later()
    read = tensor.numpy_later()
    device.close()
    with pytest.raises(vkattn.InvalidArgumentError, match="closed"):
        read()
