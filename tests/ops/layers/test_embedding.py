"""`embedding` against NumPy's indexing, and against what the gguf package decodes."""

import numpy as np
import pytest
from layer_cases import FLOATS, Embedded, normal
from quantized import FORMATS, random_weight

from vkattn import InvalidArgumentError, UnsupportedError, embedding, to_device

WILD = np.int32([-1, -(2**31), 3, 10**6, 2**31 - 1])


def all_ids(rows):
    return np.random.default_rng(0).permutation(rows)


def assert_decoded(got, want):
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("columns", [1, 6, 64])
def test_rows_are_copied_bit_for_bit(dtype, columns):
    table = np.random.default_rng(0).integers(0, 256, (300, columns * dtype.itemsize), np.uint8).view(dtype)
    ids = all_ids(300).reshape(2, 3, 50)
    got = embedding(ids, table)
    assert (got.dtype, got.shape, got.tobytes()) == (dtype, (2, 3, 50, columns), table[ids].tobytes())


@pytest.mark.parametrize("ids", [3, [], [[1, 1]], np.uint8([9, 0]), np.broadcast_to([[2], [5]], (2, 3))], ids=repr)
def test_ids_of_any_shape_and_type(ids):
    table = normal(10, 8).astype(np.float64)
    np.testing.assert_array_equal(embedding(ids, table), table[np.asarray(ids, int)], strict=True)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(device, format):
    depth = {"F16": 77, "BF16": 77, "F32": 36, "Q8_0": 160, "Q5_1": 96, "IQ4_NL": 96}.get(format, 768)
    weight, values = random_weight(device, format, 71, depth)
    ids = all_ids(71)
    assert_decoded(embedding(ids, weight), values[ids])


@pytest.mark.parametrize(
    ("margin", "order", "out_order"), [(8, None, (1, 0, 2)), (1, None, None), (1, (1, 0), (2, 0, 1))]
)
def test_views_in_and_out(device, margin, order, out_order):
    ids = all_ids(12).astype(np.int32).reshape(3, 4)
    id_view, table = Embedded(ids, device, 1, (1, 0)).view, normal(12, 32, dtype=np.float16)
    for weight, values in ((Embedded(table, device, margin, order).view, table), random_weight(device, "Q8_0", 12, 32)):
        out = Embedded(np.zeros((3, 4, 32), table.dtype if values is table else np.float32), device, margin, out_order)
        assert embedding(id_view, weight, out=out.view) is out.view
        assert_decoded(out.view.numpy().astype(np.float32), values[ids].astype(np.float64))
        assert out.surroundings_are_intact()


@pytest.mark.parametrize(
    "limit", [("workgroup_count", 1), ("buffer_range", 32768), ("submission_work", 10**5)], ids=str
)
def test_work_is_split_to_fit_and_ids_on_the_device_are_clamped(make_device, limit):
    device = make_device(limits=dict([limit]))
    tall, wide = normal(300, 64), normal(5, 20_000)
    quantized = random_weight(device, "Q5_K", 140, 768)
    assert len(quantized[0].pieces) > 1 or limit[0] != "buffer_range"
    transposed = Embedded(tall, device, 0, (1, 0)).view
    for weight, values in ((tall, tall), (wide, wide), (transposed, tall), quantized):
        ids = np.concatenate([all_ids(len(values)), WILD])
        assert_decoded(embedding(to_device(ids, device), weight).numpy(), values[ids.clip(0, len(values) - 1)])


def test_a_graph_and_a_repeated_call_see_new_ids(device):
    table = normal(40, 64)
    tables = [(to_device(table), table), random_weight(device, "Q8_0", 40, 64), random_weight(device, "Q8_0", 39, 64)]
    ids = to_device([0, 0])
    with device.capture() as graph:
        results = [embedding(ids, weight) for weight, _ in tables]
    for new in ([5, 38], [39, 1]):
        to_device(new, out=ids)
        graph.replay()
        for result, (weight, values) in zip(results, tables, strict=True):
            want = values[np.minimum(new, len(values) - 1)]
            assert_decoded(result.numpy(), want)
            assert_decoded(embedding(to_device(new), weight).numpy(), want)


@pytest.mark.once
def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    table, ids = torch.from_numpy(normal(10, 64)).bfloat16(), torch.tensor([[9, 0, 4]])
    assert torch.equal(embedding(ids, table), table[ids])
    with pytest.raises(UnsupportedError, match="embedding has no backward pass"):
        embedding(ids, table.requires_grad_()).sum().backward()


def test_empty_tables():
    assert embedding([1, 2], np.zeros((3, 0), np.float32)).shape == (2, 0)
    assert embedding([], np.zeros((0, 4), np.float32)).shape == (0, 4)
    with pytest.raises(InvalidArgumentError, match="no id is in range"):
        embedding(to_device([0]), np.zeros((0, 4), np.float32))


@pytest.mark.parametrize("wrong", [-1, 12, 2**32])
def test_an_id_out_of_range_raises_on_the_host(device, wrong):
    for weight in (normal(12, 32), to_device(normal(12, 32)), random_weight(device, "Q8_0", 12, 32)[0]):
        with pytest.raises(InvalidArgumentError, match=f"ids holds {wrong}; each must be from 0 to 11"):
            embedding([0, wrong], weight)


def test_bad_arguments(device, make_device):
    for ids, weight, message in (
        ([0.0], normal(3, 4), "ids is float64"),
        ([True], normal(3, 4), "ids is bool"),
        ([0], normal(3), r"weight has shape \(3,\)"),
        ([0], np.ones((3, 4), int), "weight is int64"),
        (to_device([0], make_device()), random_weight(device, "Q8_0", 4, 32)[0], "weight is on another Device"),
    ):
        with pytest.raises(InvalidArgumentError, match=message):
            embedding(ids, weight)
