"""`rms_norm` and `layer_norm` against float64."""

import dataclasses

import numpy as np
import pytest
from layer_cases import BF16, FLOATS, Embedded, assert_close, kernels_of, normal
from made_up_devices import DEVICES

import vkattn
from vkattn import InvalidArgumentError, layer_norm, rms_norm, to_device
from vkattn.ops.layers import plan, reference

both = pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])


def compare(name, x, *parameters, **options):
    parameters = parameters[: 1 if name == "rms_norm" else 2]
    got = getattr(vkattn, name)(x, *parameters, **options)
    assert got.dtype == x.dtype
    assert_close(got, getattr(reference, name)(x, *parameters))


@both
@pytest.mark.parametrize("turn", range(3), ids=[dtype.name for dtype in FLOATS])
def test_each_dtype_with_parameters_of_the_others(name, turn):
    dtypes = FLOATS[turn:] + FLOATS[:turn]
    compare(name, normal(3, 7, 576, dtype=dtypes[0]), *(normal(576, dtype=dtypes[i], seed=i) for i in (1, 2)))


@both
@pytest.mark.parametrize("columns", [1, 2, 3, 15, 17, 64, 255, 257, 1024, 1028, 4099])
def test_rows_of_any_length(name, columns):
    compare(name, normal(37, columns) + 1, normal(columns, seed=1), normal(columns, seed=2))


@both
def test_a_row_of_millions(name):
    x = normal(3_000_004) + np.linspace(5_000, 5_010, 3_000_004, dtype=np.float32)
    compare(name, x, normal(x.size, seed=1), normal(x.size, seed=2))


def test_parameters_are_optional_and_eps_counts():
    x, bias = normal(5, 64), normal(64)
    assert_close(rms_norm(x, eps=0.5), reference.rms_norm(x, eps=0.5))
    assert_close(layer_norm(x, None, None, 0.5), reference.layer_norm(x, eps=0.5))
    assert_close(layer_norm(x, bias=bias), reference.layer_norm(x, bias=bias))
    compare("rms_norm", x * np.float32(1e-3))
    compare("layer_norm", x * np.float32(1e-3))
    assert not rms_norm(np.zeros_like(x)).any()


@pytest.mark.parametrize("columns", [1000, 70_000])
def test_a_large_mean_or_an_outlier_costs_no_accuracy(columns):
    x = normal(5, columns) + np.array([[1e3], [-1e5], [3e6], [0], [0]], np.float32)
    x[3, 0] = x[4, -1] = 24_000
    for got, want in zip(layer_norm(x), reference.layer_norm(x), strict=True):
        assert_close(got[1:-1], want[1:-1])
    assert np.abs(layer_norm(np.full((2, columns), 12345.678, np.float32))).max() < 1e-5


@both
def test_fp16_at_the_end_of_its_range(name):
    x = np.stack([65_504 - 32 * np.abs(normal(576) * 9).round(), 65_504 * np.sign(normal(576))]).astype(np.float16)
    compare(name, x, normal(576, dtype=BF16), normal(576))


@both
@pytest.mark.parametrize("columns", [12, 1028])
def test_a_row_is_the_same_whatever_the_others_hold(name, columns):
    x, weight = normal(40, columns), normal(columns)
    function, others = getattr(vkattn, name), [weight] * (1 if name == "rms_norm" else 2)
    alone = function(x[20], *others)
    x[:20, 0], x[21:, -1] = np.nan, np.inf
    together = function(x, *others)
    assert together[20].tobytes() == alone.tobytes() and np.isnan(together[:20, 0]).all()


@pytest.mark.parametrize(
    ("shape", "margin", "order", "out_order"),
    [
        ((3, 5, 16), 8, (1, 0, 2), None),
        ((3, 5, 14), 2, None, (1, 0, 2)),
        ((3, 5, 13), 1, None, None),
        ((3, 5, 16), 1, (2, 0, 1), (0, 2, 1)),
        ((2, 3, 2, 3, 2, 13), 1, (3, 1, 4, 0, 2, 5), None),
        ((2, 3, 2, 3, 2, 13), 1, (5, 3, 1, 4, 0, 2), (0, 1, 2, 3, 5, 4)),
        ((2, 3, 301), 1, (1, 0, 2), None),
    ],
)
def test_views_in_and_out(device, shape, margin, order, out_order):
    x, (weight, bias) = normal(*shape, dtype=np.float16), normal(2, shape[-1], dtype=BF16, seed=1)
    out = Embedded(np.zeros_like(x), device, margin, out_order)
    views = [Embedded(x, device, margin, order).view, *(Embedded(each, device, margin).view for each in (weight, bias))]
    assert layer_norm(*views, out=out.view) is out.view
    assert_close(out.view, reference.layer_norm(x, weight, bias))
    assert out.surroundings_are_intact()


def test_broadcast_inputs():
    row, number = normal(64), normal(1, seed=1)
    want = reference.rms_norm(np.broadcast_to(row, (3, 5, 64)), number)
    assert_close(rms_norm(np.broadcast_to(row, (3, 5, 64)), np.broadcast_to(number, 64)), want)
    assert_close(rms_norm(to_device(row).broadcast_to((3, 5, 64)), to_device(number).broadcast_to((64,))), want)


@pytest.mark.parametrize(
    "limit",
    [("workgroup_count", 2), ("buffer_range", 8192), ("submission_work", 10**5), ("workgroup_invocations", 16)],
    ids=str,
)
def test_work_is_split_to_fit(make_device, limit):
    device = make_device(limits=dict([limit]))
    for shape in ((7, 9, 100), (2, 9_004)):
        compare("layer_norm", normal(*shape) + 100, *normal(2, shape[-1], seed=1), device=device)


@pytest.mark.once
@pytest.mark.parametrize(("columns", "dtype"), [(64, np.float16), (5120, BF16), (16_384, np.float32)])
def test_a_gpus_tiles(make_device, columns, dtype):
    device = make_device()
    device.capabilities = dataclasses.replace(device.capabilities, type="discrete")
    x, weight = normal(3, columns, dtype=dtype), normal(columns)
    got, kernels = kernels_of(device, lambda: layer_norm(x, weight, weight, device=device))
    assert kernels == ["norm"]
    assert_close(got, reference.layer_norm(x, weight, weight))


@pytest.mark.once
@pytest.mark.parametrize("capabilities", DEVICES, ids=lambda capabilities: capabilities.name)
def test_tiles_fit_the_device_and_hold_a_models_rows(capabilities):
    limits = capabilities.limits
    for width in (1, 2, 4, 8):
        for columns in (width * vectors for vectors in (1, 3, 8, 72, 500, 2048, 4096, 10**6)):
            tile = plan.norm_tile(capabilities, columns, width)
            assert tile.threads <= limits.workgroup_invocations and tile.threads % tile.row_threads == 0
            assert 1 <= tile.vectors * width <= min(64, capabilities.registers // 2)
            if (
                capabilities.type == "discrete"
                and width >= 4
                and columns <= (16_384 if "Intel" in capabilities.name else 32_768)
            ):
                assert columns <= tile.columns < 2 * columns


def test_a_graph_and_a_repeated_call_see_new_values(device):
    x, weight = to_device(normal(2, 64)), to_device(normal(64))
    with device.capture() as graph:
        result = rms_norm(x, weight)
    for seed in (1, 2):
        new = normal(2, 64, seed=seed)
        to_device(new, out=x)
        graph.replay()
        assert_close(result, reference.rms_norm(new, normal(64)))
        assert_close(rms_norm(to_device(new), weight, seed), reference.rms_norm(new, normal(64), seed))
        assert_close(rms_norm(to_device(new), weight), reference.rms_norm(new, normal(64)))


def test_float64_and_a_host_out():
    x, weight = normal(4, 64, dtype=np.float64), normal(64, dtype=np.float64)
    compare("rms_norm", x, weight)
    out = np.zeros((64, 4)).T
    assert rms_norm(x, weight, out=out) is out
    assert_close(out, reference.rms_norm(x, weight))


@pytest.mark.once
def test_pytorch_tensors_give_what_pytorch_does():
    torch = pytest.importorskip("torch")
    x, weight, bias = (torch.from_numpy(normal(*shape, seed=len(shape))) for shape in ((4, 64), (64,), (64,)))
    torch.testing.assert_close(layer_norm(x, weight, bias), torch.nn.functional.layer_norm(x, (64,), weight, bias))
    torch.testing.assert_close(rms_norm(x, weight), torch.nn.functional.rms_norm(x, (64,), weight, 1e-6))


@both
@pytest.mark.parametrize("shape", [(0, 8), (3, 0), (0,)])
def test_empty_arrays(name, shape):
    x, weight = np.zeros(shape, np.float16), np.ones(shape[-1])
    assert getattr(vkattn, name)(x, weight).shape == getattr(vkattn, name)(to_device(x), weight).shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.float32(1)}, "x has no axis"),
        ({"x": np.ones((2, 8), int)}, "x is int64"),
        ({"weight": np.ones(7)}, r"weight has shape \(7,\)"),
        ({"bias": np.ones((1, 8))}, r"bias has shape \(1, 8\)"),
        ({"eps": -1e-5}, "eps is -1e-05"),
        ({"eps": np.nan}, "eps is nan"),
        ({"out": np.ones((2, 8), np.float16)}, "out is float16"),
        ({"device": 0.5}, "device is 0.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        layer_norm(**{"x": normal(2, 8), **arguments})


def test_bad_tensors(device, make_device):
    x = to_device(normal(2, 8))
    with pytest.raises(InvalidArgumentError, match="out overlaps x"):
        rms_norm(x, out=x)
    with pytest.raises(InvalidArgumentError, match="broadcast"):
        rms_norm(x, out=to_device(normal(8)).broadcast_to((2, 8)))
    with pytest.raises(InvalidArgumentError, match="weight is on another Device"):
        rms_norm(x, to_device(normal(8), make_device()))
    with pytest.raises(InvalidArgumentError, match="x is a host array"), device.capture():
        rms_norm(normal(2, 8))
