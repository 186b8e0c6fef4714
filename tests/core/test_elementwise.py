"""Operators, NumPy's functions and `vkattn.elementwise` on Tensors, against NumPy."""

import copy
import math
import operator
import re
from pathlib import Path

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, normal, once
from hypothesis import given, settings
from hypothesis import strategies as st
from view_cases import BOOL, INT32, assert_same, awkward_views, draw_view, numbered, shapes

import vkattn
from vkattn.core.expressions import functions, program

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on the edge values

EDGES = [0, -0.0, 1, -1, 2, -2, 3, -3, 6, 0.5, -0.5, 1.5, 2.5, 0.1, 49, np.inf, -np.inf, np.nan]
FLOATS = np.array([*EDGES, *normal(40), *(sign * 10 ** (n / 3) for n in range(-90, 114, 7) for sign in (1, -1))], FP32)
INTS = np.array([0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 100, -1000, 2**24 + 1, 2**31 - 1, -(2**31)], INT32)
NUMPYS = sorted(name for name in functions.UFUNCS if hasattr(np, name))
EXACT = {"add", "subtract", "multiply", "square", "positive", "negative", "absolute", "fabs", "sign", "copysign"}
EXACT |= {"minimum", "maximum", "fmin", "fmax", "floor", "ceil", "trunc", "rint", "fmod", "remainder"}
swiglu = vkattn.elementwise(lambda gate, up: gate / (1 + np.exp(-gate)) * up)


def operands_of(ufunc, values):
    return (values,) if ufunc.nin == 1 else (values[:, None], values)


def assert_near(got, want, ulps, atol=2.0**-125):
    """A driver may flush subnormals to zero."""
    np.testing.assert_allclose(got, want.astype(FP32), rtol=ulps * 2.0**-23, atol=atol)


ON_FLOATS = [name for name in NUMPYS if "f" in {kinds[0] for kinds in getattr(np, name).types}]
# The others are made of these, or of operations that no driver can get wrong.
ON_EVERY_DRIVER = ("divide", "remainder", "power", "sqrt", "exp", "log", "cos", "tanh", "rint", "maximum", "less_equal")


@pytest.mark.parametrize("name", [name if name in ON_EVERY_DRIVER else once(name) for name in ON_FLOATS])
def test_each_ufunc_on_floats(device, name):
    ufunc = getattr(np, name)
    operands = operands_of(ufunc, FLOATS)
    results = ufunc(*(vkattn.to_device(each, device) for each in operands))
    exact = ufunc(*(each.astype(np.float64) for each in operands))
    for got, want in zip(*(each if ufunc.nout > 1 else (each,) for each in (results, exact)), strict=True):
        assert got.dtype == (BOOL if want.dtype == BOOL else FP32)
        if name in ("exp", "expm1", "power", "sinh", "cosh"):  # they magnify the rounding of an exponent of up to 128
            assert_near(got.numpy(), want, 128)
        elif name == "logaddexp":  # near 0 it is a difference of terms of up to log 2, in NumPy too
            assert_near(got.numpy(), want, 8, atol=2.0**-22)
        else:
            assert_near(got.numpy(), want, 0 if name in EXACT else 8)


@pytest.mark.once
@pytest.mark.parametrize(("dtype", "values"), [(INT32, INTS), (BOOL, np.array([False, True]))], ids=["int32", "bool"])
def test_each_ufunc_that_is_exact_on_integers(device, dtype, values):
    for name in NUMPYS:
        ufunc = getattr(np, name)
        operands = operands_of(ufunc, values)
        if name == "power":
            operands = (operands[0], operands[1][operands[1] >= 0])
        tensors = [vkattn.to_device(each, device) for each in operands]
        try:
            want = ufunc(*operands)
        except TypeError:
            with pytest.raises(vkattn.InvalidArgumentError, match="bool"):
                ufunc(*tensors)
            continue
        if ufunc.nout == 1 and want.dtype.kind in "bi" and name != "reciprocal":  # NumPy's 1 // 0 is undefined
            got = ufunc(*tensors)
            assert got.dtype == (BOOL if want.dtype == BOOL else INT32), name
            np.testing.assert_array_equal(got.numpy(), want, name)


def test_results_that_must_be_exact(device):
    whole = np.arange(1, 2001, dtype=FP32)
    tensor = vkattn.to_device(whole, device)
    assert_same(np.sqrt(tensor * tensor), whole)
    assert_same(tensor * 7 / tensor, np.full_like(whole, 7))
    assert_same(tensor // 0.1, whole // FP32.type(0.1))
    assert_same((-tensor) ** 2, whole**2)


def test_erf_sine_and_logarithm_over_their_range(device):
    x = np.linspace(-6, 6, 4001, dtype=FP32)
    assert_near(vkattn.erf(x, device=device), np.vectorize(math.erf)(x.astype(float)), 8)
    angles = (np.arange(-2000, 2000) * np.pi / 2).astype(FP32)  # where the result is all rounding error
    assert_near(np.sin(vkattn.to_device(angles, device)).numpy(), np.sin(angles.astype(float)), 8, atol=1e-11)
    near_one = 1 + x / 1000
    assert_near(np.log(vkattn.to_device(near_one, device)).numpy(), np.log(near_one.astype(float)), 8)


@pytest.mark.once
@pytest.mark.parametrize(
    ("a", "b", "function", "dtype"),
    [
        (FP16, 0.5, operator.mul, FP16),
        (BF16, 3, operator.add, BF16),
        (FP16, FP32, operator.add, FP32),
        (FP16, BF16, operator.sub, FP32),
        (FP16, np.float32(2), operator.mul, FP32),
        (FP16, INT32, operator.mul, FP32),
        (FP16, BOOL, operator.mul, FP16),
        (INT32, 2, operator.truediv, FP32),
        (INT32, 0.5, operator.mul, FP32),
        (INT32, np.int64(-7), operator.floordiv, INT32),
        (BOOL, 1, operator.add, INT32),
        (FP32, 2**40, operator.mul, FP32),
        (FP16, INT32, operator.lt, BOOL),
    ],
)
def test_dtypes_combine_as_in_numpy(device, a, b, function, dtype):
    x, y = numbered(9, a), numbered(9, b, seed=1) if isinstance(b, np.dtype) else b
    want = function(x.astype(float), np.asarray(y).astype(float)).astype(dtype)
    assert_same(function(vkattn.to_device(x, device), y), want)


@pytest.mark.once
def test_a_number_is_compared_in_the_arrays_dtype(device):
    tensor = vkattn.to_device(np.array([0.1, 0.2], FP16), device)
    assert (tensor == 0.1).numpy().tolist() == [True, False]


@pytest.mark.once
def test_where_clip_and_reflected_operators(device):
    x = normal(3, 5, dtype=FP16)
    tensor = vkattn.to_device(x, device)
    assert_same(np.where(tensor > 0, tensor, 0), np.where(x > 0, x, 0))
    assert_same(np.where(x[0] > 0, -np.inf, tensor), np.where(x[0] > 0, -np.inf, x))
    assert_same(np.clip(tensor, -0.5, 1), x.clip(-0.5, 1))
    assert_same(np.clip(tensor, None, 0), x.clip(None, 0))
    assert_same(x[:, :1] - (2 - tensor), x[:, :1] - (2 - x))


@pytest.mark.once
def test_broadcast_views_as_operands(device):
    @settings(max_examples=15 if device.capabilities.type == "software" else 100)
    @given(shapes, st.sampled_from([FP32, FP16, INT32]), st.data())
    def check(shape, dtype, data):
        a = numbered(shape, dtype)
        a, a_tensor = draw_view(data, a, vkattn.to_device(a, device))
        b = numbered([size if data.draw(st.booleans()) else 1 for size in (2, *a.shape)], dtype, seed=1)
        assert_same(a_tensor - vkattn.to_device(b, device), a - b)

    check()


@pytest.mark.parametrize("dtype", [once(FP16), BOOL], ids=str)
def test_any_view_as_out_and_in_place(device, dtype):
    x, y = numbered((3, 19), dtype), numbered((3, 19), dtype, seed=1)
    for _, view, holds in awkward_views(x, device):
        assert np.multiply(view, y, out=view) is view
        holds(x * y)


@pytest.mark.once
def test_in_place_operators_with_overlap(device):
    array = numbered((70, 70), FP32)
    tensor = vkattn.to_device(array, device)
    for each in (array, tensor):
        each += each.T
        each[1:] -= each[:-1]
        each *= each[3]
    assert_same(tensor, array)


@pytest.mark.kompute
def test_a_function_is_one_dispatch_in_fp32_with_no_compiler(device, monkeypatch):
    monkeypatch.setenv("PATH", "")
    gate, up = 20 * normal(4, 37, dtype=FP16), normal(37, dtype=FP16)
    tensors = [vkattn.to_device(each, device) for each in (gate, up)]
    with device.profile() as profile:
        got = swiglu(*tensors)
    assert [record.kernel for record in profile.records] == ["elementwise"] and got.dtype == FP16
    exact = gate.astype(float) / (1 + np.exp(-gate.astype(float))) * up
    np.testing.assert_allclose(got.numpy(), exact, rtol=2**-11 * 1.01, atol=2**-25)
    assert np.array_equal(swiglu(gate, up=up, device=device), got.numpy())


@pytest.mark.once
def test_closures_tuples_nesting_and_casts(device):
    x, table, factor = normal(2, 6), vkattn.to_device(numbered(6, INT32), device), 2

    @vkattn.elementwise
    def function(x, shift=1):
        x += shift
        return (x * factor).astype("int32") % 3 + table, swiglu(x, 2), x.astype(FP16).astype(FP32)

    for factor in (2, 5):  # noqa: B007
        tensor = vkattn.to_device(x, device)
        whole, gated, rounded = function(tensor)
        assert_same(whole, ((x + 1) * factor).astype(INT32) % 3 + table.numpy())
        np.testing.assert_allclose(gated.numpy(), 2 * (x + 1) / (1 + np.exp(-x - 1)), rtol=1e-6)
        assert_same(rounded, (x + 1).astype(FP16).astype(FP32))
        assert_same(tensor, x)


@pytest.mark.once
@pytest.mark.parametrize(
    ("function", "number"),
    [
        (lambda x, n: x * 2**-n, 3),
        (lambda x, n: x / (n * n), 100_000),
        (lambda x, n: x * (n + n), True),
        (lambda x, n: x * (n - 1e8), 1e8 + 1),
        (lambda x, n: np.where(n > 2**40, x, 7 - n // 3), -5),
    ],
)
def test_arithmetic_among_numbers_is_pythons(device, function, number):
    x = normal(8)
    assert_near(vkattn.elementwise(function)(x, number, device=device), function(x, number), 2)


@pytest.mark.once
def test_numbers_that_have_no_result(device):
    ints = vkattn.zeros(2, "int32", device)
    for function, words in ((lambda x, n: x**n, "negative power"), (lambda x, n: x * (1 / (n + 1)), "by zero")):
        with pytest.raises(vkattn.InvalidArgumentError, match=words):
            vkattn.elementwise(function)(ints, -1)


@pytest.mark.once
def test_arguments_by_name(device):
    def function(x, unused=None, factor=1, *, shift):
        total = np.zeros(8, FP32)
        total += x * factor
        return total + shift

    x = numbered(8, FP32)
    assert_same(vkattn.elementwise(function)(vkattn.to_device(x, device), shift=x, factor=3), 4 * x)


@pytest.mark.once
def test_pythons_copy_and_numpys_helpers(device):
    tensor = vkattn.zeros(2, device=device)
    copy.copy(tensor)[...] = 1
    np.testing.assert_almost_equal(tensor, np.zeros(2))
    assert_same(np.stack([tensor, [1.0, 2.0]]), np.array([[0, 0], [1, 2]], FP32))


@pytest.mark.once
def test_new_numbers_and_sizes_compile_nothing(vulkan_only, device):
    scaled = vkattn.elementwise(lambda x, factor: x * (factor * 2 / 2))
    for size, factor in ((8, 2.0), (4000, -0.0), (64, 0.0), (64, 1e-3)):
        array = normal(size)
        tensor = vkattn.to_device(array, device)
        for got in (tensor * factor, scaled(tensor, factor)):
            assert_same(got, array * FP32.type(factor))
        compiled = device.statistics().pipelines_compiled if size == 8 else compiled  # noqa: F821
    assert device.statistics().pipelines_compiled == compiled


@pytest.mark.kompute
def test_functions_replay(device):
    x = vkattn.zeros(50, device=device)
    with device.capture() as graph:
        x += 1
        y = np.where(x > 2, x * x, -x)
    for step in (1, 2, 3):
        graph.replay()
        assert (y.numpy() == (9 if step == 3 else -step)).all()


@pytest.mark.once
def test_the_longest_function_of_the_most_arrays(make_device):
    def function(*operands):
        total = sum(operands[1:], operands[0])
        for _ in range((program.MOST_STEPS - 15) // 2):
            total = total * 3 ^ 5
        return total

    arrays = [numbered((2, 3, 2, 3), INT32, seed).transpose(np.roll(range(4), 2 * (seed % 2))) for seed in range(7)]
    device = make_device(limits={"storage_buffers": 8})
    tensors = [vkattn.to_device(array.T.copy(), device).T for array in arrays]
    assert_same(vkattn.elementwise(function)(*tensors, *range(9)), function(*arrays, *range(9)))


@pytest.mark.once
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x > 0 else 0, "branches on a value"),
        (lambda x: max(x, 0), "branches on a value"),
        (lambda x: 0 < x < 1, "branches on a value"),
        (lambda x: math.exp(x), "math module"),
        (lambda x: x[0], "indexing"),
        (lambda x: np.arctan(x), "arctan is unknown"),
        (lambda x: np.sum(x), "sum is unknown"),
        (lambda x: x.mean(), r"\.mean"),
        (lambda x: x + "text", "str"),
        (lambda x: x & x, "not defined on float32"),
        (lambda x: x.astype(int) + 2**40, "32 bits"),
        (lambda x: x.astype(int) ** -1, "negative power"),
        (lambda x: np.add(x, 1, where=x > 0), "where="),
        (lambda x: (np.exp(x, out=x), x)[1], "exp takes no out="),
        (lambda x: (swiglu(x, x, out=x), x)[1], "takes no out="),
        (lambda x: vkattn.elementwise(lambda y: y + x)(np.ones(2)), "another traced call"),
        (lambda x: None, "returns None"),
        (lambda x, y: x, "missing"),
        (lambda x: x + np.zeros(3), "do not broadcast"),
        (lambda x: sum([x] * 5000), "too long: it has 5,000 steps"),
        (lambda x: sum(range(60), x), "too long: it has 60 different constants"),
        (lambda x: sum((np.zeros(2) for _ in range(7)), x), "reads 8 arrays"),
    ],
)
def test_a_function_that_cannot_run_says_why(device, function, words):
    tensor = vkattn.zeros(2, device=device)
    with device.profile() as profile, pytest.raises(vkattn.VkattnError, match=words):
        vkattn.elementwise(function)(tensor)
    assert not profile.records


@pytest.mark.once
def test_bad_operands_and_outs(device, make_device):
    ints = vkattn.zeros(2, "int32", device)
    for action, words in (
        (lambda: operator.iadd(ints, 0.5), "out is int32"),
        (lambda: operator.iadd(ints, np.zeros((2, 2), int)), "broadcast"),
        (lambda: ints + vkattn.zeros(2, device=make_device()), "another Device"),
        (lambda: ints.astype("uint8") + 1, "astype"),
        (lambda: ints + 1j, "complex"),
        (lambda: ints**-5, "negative power"),
        (lambda: np.arctan(ints), "nothing falls back"),
    ):
        with pytest.raises(vkattn.VkattnError, match=words):
            action()


@pytest.mark.once
def test_the_host_and_the_shader_number_the_operations_alike():
    source = (Path(__file__).parents[2] / "shaders/include/program.glsl").read_text(encoding="utf-8")
    assert dict(re.findall(r"\bOP_(\w+) = (\d+)", source)) == {op.name: str(op.value) for op in program.Op}


@pytest.mark.parametrize("lowest", [np.finfo(np.float64).min, -1e300])
def test_a_finite_number_past_float32_stays_finite(lowest):
    visible, want = vkattn.to_device(np.array([True, False])), [0, np.finfo(np.float32).min]
    assert np.where(visible, 0, lowest).numpy().tolist() == want
    assert vkattn.elementwise(lambda each: np.where(each, 0, lowest))(visible).numpy().tolist() == want
