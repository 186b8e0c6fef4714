"""`vkattn.scaled_dot_product_attention`, against PyTorch's MATH back end. Head sizes repeat, to share pipelines."""

import copy
import inspect

import numpy as np
import pytest

import vkattn
from vkattn import reference
from vkattn import scaled_dot_product_attention as sdpa

once = pytest.mark.once


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


def math_back_end(torch, *arguments, **options):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def assert_close(got, want, limit=1e-5):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert reference.relative_error(got.detach().double(), want.detach().double()) <= limit


# The axes before [tokens, head size] of query, key and value, the mask's shape, and options.
SHAPES = {
    "2-D": ((), (), (), None, {}),
    "3-D": ((3,), (3,), (3,), (3, 4, 6), {}),
    "4-D": ((2, 3), (2, 3), (2, 3), (2, 1, 1, 6), dict(scale=0.7)),
    "5-D": ((2, 2, 3), (2, 2, 3), (2, 2, 3), (4, 6), {}),
    "5-D, unmergeable mask": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 1, 4, 6), {}),
    "5-D, crossed broadcast": ((3, 1, 2), (1, 2, 2), (3, 2, 1), (2, 2, 4, 6), {}),
    "6-D": ((2, 1, 2, 2), (2, 2, 1, 2), (2,), None, {}),
    "shared keys": ((2, 3), (1, 3), (1, 3), None, {}),
    "shared query": ((1, 1), (2, 3), (2, 3), None, {}),
    "fewer axes": ((2, 3), (), (3,), None, {}),
    "batch from value": ((3,), (3,), (2, 3), None, {}),
    "causal": ((2, 3), (2, 3), (2, 3), None, dict(is_causal=True)),
    "grouped": ((2, 6), (2, 2), (2, 2), (6, 4, 6), dict(enable_gqa=True)),
    "grouped 3-D": ((6,), (2,), (2,), None, dict(enable_gqa=True)),
    "grouped unequally": ((1, 12), (1, 2), (1, 3), (12, 4, 6), dict(enable_gqa=True)),
}


@once
@pytest.mark.parametrize("kind", ["torch", "numpy", "device"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_mean_what_they_do_in_pytorch(torch, name, kind):
    q_axes, k_axes, v_axes, mask, options = SHAPES[name]
    inputs = [torch.randn(*q_axes, 4, 8), torch.randn(*k_axes, 6, 8), torch.randn(*v_axes, 6, 10)]
    inputs += [torch.randn(mask)] if mask else []
    convert = {"torch": torch.clone, "numpy": torch.Tensor.numpy, "device": vkattn.to_device}[kind]
    got = sdpa(*map(convert, inputs), **options)
    assert type(got) is type(convert(inputs[0]))
    assert_close(torch.as_tensor(got.numpy() if kind == "device" else got), math_back_end(torch, *inputs, **options))


@once
@pytest.mark.parametrize(("queries", "keys"), [(1, 6), (6, 4)])
def test_causality_is_top_left(torch, queries, keys):
    inputs = [torch.randn(2, 3, tokens, 8) for tokens in (queries, keys, keys)]
    assert_close(sdpa(*inputs, is_causal=True), math_back_end(torch, *inputs, is_causal=True))


@once
def test_a_bool_mask_may_hide_a_row_and_combines_with_causality(torch):
    inputs, mask = torch.randn(3, 2, 3, 4, 8), torch.rand(4, 4) < 0.7
    mask[2] = False
    assert_close(sdpa(*inputs, mask), math_back_end(torch, *inputs, mask))
    assert_close(sdpa(*inputs, mask, 0.0, True), math_back_end(torch, *inputs, mask.tril()))


@once
@pytest.mark.parametrize(("dtype", "limit"), [("float16", 1e-3), ("bfloat16", 8e-3)])
def test_an_fp32_mask_keeps_its_range_beside_half_inputs(torch, dtype, limit):
    inputs, mask = torch.randn(3, 2, 3, 4, 8).to(getattr(torch, dtype)), torch.randn(4, 4)
    mask[1] = torch.finfo(torch.float32).min
    assert_close(sdpa(*inputs, mask), math_back_end(torch, *inputs, mask), limit)


@once
def test_float64_empty_and_strided_inputs(torch):
    q, k, v = torch.randn(2, 4, 3, 3, 8, dtype=torch.float64).permute(2, 0, 3, 1, 4)
    for inputs in ((q, k, v), (q[:0], k[:0], v[:0]), (q[:, :, :0], k, v), (q, k[:, :, :0], v[:, :, :0])):
        assert_close(sdpa(*inputs), math_back_end(torch, *inputs))


@once
@pytest.mark.parametrize("trained", range(4))
def test_forward_works_with_grad_and_backward_raises(torch, trained):
    inputs = [*torch.randn(3, 2, 3, 4, 8), torch.randn(4, 4)]
    inputs[trained] = inputs[trained].clone().requires_grad_()
    got = sdpa(*inputs)
    assert_close(got, math_back_end(torch, *inputs))
    with pytest.raises(vkattn.UnsupportedError, match="scaled_dot_product_attention has no backward"):
        got.mul_(2).sum().backward()
    with torch.inference_mode():
        assert not sdpa(*inputs).requires_grad


@once
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_autocast_and_compile_work_and_tracing_is_refused(torch):
    q, k, v = torch.randn(3, 2, 3, 4, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(sdpa(q, k, v.bfloat16()), math_back_end(torch, q, k, v.bfloat16()), 8e-3)
    compiled = torch.compile(lambda q: sdpa(q * 2, k, v) + 1, backend="eager")
    for query in (q, -q):
        assert_close(compiled(query), math_back_end(torch, query * 2, k, v) + 1)
    with pytest.raises(vkattn.UnsupportedError, match="cannot be traced"):
        torch.jit.trace(lambda q: sdpa(q, k, v), q)


def test_arrays_need_no_pytorch_and_a_call_on_tensors_can_be_captured(device):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 3, 4, 8), np.float32)
    want = [reference.attention(q[i], k[i, :1].repeat(2, 0), v[i], causal=True, q_offset=0) for i in range(2)]
    assert reference.relative_error(sdpa(q, k[:, :1], v, is_causal=True), want) < 1e-5
    tensors = [vkattn.to_device(array) for array in (q, k[:, :1], v)]
    with device.capture() as graph:
        got = sdpa(*tensors, is_causal=True)
    graph.replay()
    assert reference.relative_error(got.numpy(), want) < 1e-5


@once
def test_the_signature_is_pytorchs(torch):
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    theirs = [
        (each.name, each.default_value if each.has_default_value() else inspect.Parameter.empty) for each in schema
    ]
    assert [(each.name, each.default) for each in inspect.signature(sdpa).parameters.values()] == theirs


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict(dropout_p=0.1), vkattn.UnsupportedError, "dropout_p is 0.1"),
        (dict(query=np.zeros((1, 4, 4, 8))), ValueError, "enable_gqa=True"),
        (dict(query=np.zeros((1, 3, 4, 8)), enable_gqa=True), ValueError, "must divide"),
        (dict(query=np.zeros(8)), ValueError, r"query is \(8,\)"),
        (dict(key=np.zeros((1, 2, 5, 8))), ValueError, "as many tokens as value"),
        (dict(value=np.zeros((1, 2, 4, 8), np.float16)), ValueError, "value is float16 and query is float64"),
        (dict(attn_mask=np.zeros((3, 1, 4, 4))), ValueError, "attn_mask has shape"),
        (dict(attn_mask=np.zeros((4, 4), int)), ValueError, "attn_mask is int"),
        (dict(is_causal="no"), ValueError, "is_causal"),
    ],
)
def test_a_wrong_call_names_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        sdpa(**dict.fromkeys(["query", "key", "value"], np.zeros((1, 2, 4, 8))) | changes)


@once
def test_importing_vkattn_imports_no_optional_library(run_python):
    run_python("""
        import sys, vkattn, vkattn.cli
        assert not {"torch", "transformers", "onnx", "safetensors", "gguf"} & set(sys.modules)
        sys.modules["torch"] = sys.modules["transformers"] = None
        try:
            vkattn.integrations.transformers
        except ImportError as error:
            assert "pip install torch transformers" in str(error) and isinstance(error, vkattn.VkattnError), error
        else:
            raise AssertionError
    """)


@once
@pytest.mark.parametrize(("format", "limit"), [("F32", 1e-5), ("F16", 1e-3), ("Q8_0", 1e-2), ("Q5_1", 6e-2)])
def test_quantized_linear_stands_in_for_a_layer(torch, device, format, limit):
    pytest.importorskip("gguf")
    layer, x = torch.nn.Linear(64, 24, bias=format != "F16"), torch.randn(1, 1, 64)
    model = copy.deepcopy(torch.nn.Sequential(vkattn.integrations.torch.QuantizedLinear.from_linear(layer, format)))
    with device.profile() as profile:
        assert_close(model(x), layer(x), limit)
    assert any(record.kernel.startswith("linear") for record in profile.records)
    assert f"in_features=64, out_features=24, bias={format != 'F16'}, format={format}" in repr(model)
    with pytest.raises(vkattn.UnsupportedError, match="QuantizedLinear has no backward"):
        model(x.requires_grad_()).sum().backward()


@once
def test_quantized_linear_follows_the_models_dtype_and_checks_its_arguments(torch):
    QuantizedLinear = vkattn.integrations.torch.QuantizedLinear
    layer, x = torch.nn.Linear(40, 24), torch.randn(1, 40)
    ours = QuantizedLinear.from_linear(layer, "F32").to(torch.bfloat16)
    assert_close(ours(x.bfloat16()), layer(x).bfloat16(), 8e-3)
    for make, message in (
        (lambda: QuantizedLinear.from_linear(layer, "Q5_K"), "from_gguf"),
        (lambda: QuantizedLinear.from_linear(layer, "Q8_0"), "multiple of 32"),
        (lambda: QuantizedLinear(layer.weight), "pass a QuantizedWeight"),
        (lambda: QuantizedLinear(ours.weight, torch.zeros(3)), "bias has shape"),
    ):
        with pytest.raises(vkattn.InvalidArgumentError, match=message):
            make()
