"""PyTorch's functions, methods and ATen overloads inside `vkattn.elementwise`, against PyTorch."""

import math

import pytest

import vkattn
from vkattn.core.expressions import torch_functions

torch = pytest.importorskip("torch")
F, aten = torch.nn.functional, torch.ops.aten
pytestmark = pytest.mark.once

FLOATS = torch.tensor([0, 1, -1, 2.5, -0.5, 0.126, -3.3, 7, -12, 30, math.inf, -math.inf, math.nan])
INTS = torch.tensor([1, -1, 2, -2, 3, 7, -7, 100], dtype=torch.int32)
HALF = torch.tensor(0.5)
PER_DISPATCH = 6


@torch.library.custom_op("vkattn_tests::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.tensor(x.numpy() + 1)


@torch.library.custom_op("vkattn_tests::affine", mutates_args=())
def affine(x: torch.Tensor, factor: float, *, shift: int) -> torch.Tensor:
    return x * factor + shift


def assert_like_torch(device, functions, values):
    """A selector picks each function in turn, so that one pipeline serves several."""
    x, y = torch.broadcast_tensors(values[:, None], values)
    for first in range(0, len(functions), PER_DISPATCH):
        some = list(functions.items())[first : first + PER_DISPATCH]
        dtypes = {}

        def selected(which, x, y, some=some, dtypes=dtypes):
            result = 0.0
            for index, (name, function) in enumerate(some):
                value = function(x, y)
                dtypes[name] = f"torch.{value.dtype}"
                result = torch.where(which == index, value.float(), result)
            return result

        results = vkattn.elementwise(selected)(torch.arange(len(some))[:, None, None], x, y, device=device)
        for (name, function), got in zip(some, results, strict=True):
            want = function(x, y)
            assert dtypes[name] == str(want.dtype).replace("int64", "int32"), name
            torch.testing.assert_close(
                got, want.float(), rtol=1e-5, atol=1e-6, equal_nan=True, msg=f"{name}: {{}}".format
            )


def test_functions_of_floats(device):
    functions = {
        "renamed": lambda x, y: torch.abs(x) * torch.sigmoid(y) + torch.exp2(x.neg()) - torch.tanh(input=y),
        "comparisons": lambda x, y: (x.lt(y) | torch.ge(x, 7)) & torch.ne(x, y).logical_not().bitwise_not(),
        "alpha": lambda x, y: aten.add.Tensor(x, y, alpha=2) * torch.sub(x, y, alpha=3) + aten.rsub.Scalar(x, 1, 2),
        "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "floor": lambda x, y: aten.div.Tensor_mode(x.clamp(-50, 50), y, rounding_mode="floor"),
        "clamp": lambda x, y: torch.clamp(x, min=y) + x.clamp(3, -1) + x.clamp_max(2) + torch.max(x, y),
        "where": lambda x, y: aten.where.self(x > 0, x, y) + x.where(y > 0, 2.0),
        "masked_fill": lambda x, y: x.masked_fill(y < 0, -math.inf),
        "sign": lambda x, y: torch.sign(x),
        "round": lambda x, y: torch.round(x, decimals=2) + y.round() + x.frac(),
        "nan_to_num": lambda x, y: torch.nan_to_num(x, nan=3.0, neginf=-4.0),
        "operators": lambda x, y: (HALF + x) * (HALF - y) + HALF / x + (y > HALF) + HALF**x + y * HALF,
        "casts": lambda x, y: aten._to_copy.default(x, dtype=torch.bfloat16).to("cpu").type_as(y) + y.half().float(),
        "made": lambda x, y: x.new_ones((), dtype=torch.bool, device=x.device) * torch.full_like(y, 2) + x.rsqrt(),
    }
    assert_like_torch(device, functions, FLOATS)


def test_activations(device):
    functions = {
        name: lambda x, y, name=name: getattr(F, name)(x)
        for name in ("gelu", "silu", "relu", "relu6", "mish", "logsigmoid", "hardsigmoid", "hardswish")
    } | {
        "tanh gelu": lambda x, y: aten.gelu.default(x, approximate="tanh"),
        "softplus": lambda x, y: F.softplus(x, 2, 5),
        "elu": lambda x, y: F.elu(x, 0.5) + aten.elu.default(y, 2, 3, 0.5),
        "leaky": lambda x, y: F.leaky_relu(x, 0.2) + F.hardtanh(y),
        "lerp": lambda x, y: torch.lerp(x, y, 0.75) + torch.addcmul(x, x, y, value=2),
    }
    assert_like_torch(device, functions, FLOATS[:-3])


def test_functions_of_integers(device):
    two = torch.tensor(2)
    functions = {
        "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
        "floor": lambda x, y: torch.div(x, y, rounding_mode="floor") + 1000 * torch.remainder(x, y),
        "composite": lambda x, y: torch.ops.prims.div(x, y) + affine(x, 0.5, shift=1) * affine(y, 0.25, shift=1),
        "true": lambda x, y: torch.div(x, y) + torch.reciprocal(x),
        "operators": lambda x, y: (two // x) + (two % y) + (two & x) + (two << y.abs().clamp(max=4)) + (two == y),
        "promotion": lambda x, y: torch.mul(x.half(), y),
        "casts": lambda x, y: (x / 2).long() + y.to(torch.bool).int() + torch.sign(x),
    }
    assert_like_torch(device, functions, INTS)


def test_backward_raises_for_a_tensor_that_the_function_closes_over(device):
    x, weight = torch.ones(2), torch.full((2,), 3.0, requires_grad=True)
    weighted = vkattn.elementwise(lambda x: x * weight)
    got = weighted(x, device=device)
    assert got.tolist() == [3, 3]
    with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
        got.sum().backward()
    with torch.no_grad():
        assert not weighted(x, device=device).requires_grad


def test_every_name_is_pytorchs():
    owners = (aten, torch.ops.prims, torch.Tensor, torch.special)
    names = set(torch_functions.TORCH) - {"where_method"}
    assert {name for name in names if not any(hasattr(o, name) or hasattr(o, f"__{name}__") for o in owners)} == set()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: torch.atan(x), "atan is unknown"),
        (lambda x: aten.cumsum.default(x, 0), "cumsum is unknown"),
        (lambda x: through_numpy(x), "vkattn_tests.through_numpy is unknown"),
        (lambda x: torch.max(x, 0), "max along an axis"),
        (lambda x: x.max(), "arguments of max"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: F.relu(x, inplace=True), "in place"),
        (lambda x: torch.exp(x, out=x), "takes no out="),
        (lambda x: x.new_ones(3), "only one number"),
        (lambda x: x.to(torch.uint8), "only floats, int32 and bool"),
        (lambda x: x + torch.ones(2, dtype=torch.int8), "only floats, int32 and bool"),
        (lambda x: FLOATS[x.int()], "only score_mod and mask_mod"),
    ],
)
def test_what_cannot_run_says_why(device, function, words):
    with pytest.raises(vkattn.VkattnError, match=words):
        vkattn.elementwise(function)(torch.ones(2), device=device)
