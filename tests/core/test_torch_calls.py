"""On PyTorch tensors, no trace keeps a result as a constant and no gradient is dropped in silence."""

import copy
import inspect
import io

import numpy as np
import pytest
from attention_cases import FP32, qkv
from public_calls import NAMES, of_first_argument

import vkattn

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore:.*torch.jit")]


@pytest.fixture(params=NAMES)
def call(request):
    function, x = of_first_argument(request.param)
    return function, torch.from_numpy(x)


def tensors():
    return [torch.from_numpy(array) for array in qkv(dtype=FP32)]


def fails_backward(result):
    with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
        result.sum().backward()


def test_forward_works_with_grad_and_backward_raises(call):
    function, x = call
    want, x = function(x), x.clone().requires_grad_()
    got = function(x)
    assert torch.equal(got, want)
    fails_backward(got.mul_(2) + x.sum())
    with torch.no_grad():
        assert not function(x).requires_grad


def test_a_result_that_requires_grad_converts_until_a_true_gradient_joins_in():
    q, k, v = tensors()
    want, got = vkattn.attention(q, k, v), vkattn.attention(q.requires_grad_(), k, v)
    saved = io.BytesIO()
    torch.save(got, saved)
    saved.seek(0)
    for each in (got, got.double(), torch.cat(got.split(4, 2), 2), copy.deepcopy(got), torch.load(saved)):
        assert np.array_equal(each.numpy(), want) and np.array_equal(np.asarray(each), want)
    assert np.array_equal(vkattn.attention(got, k, v).numpy(), vkattn.attention(want, k, v))
    assert type(got.detach()) is type(got * q) is torch.Tensor
    fails_backward(got * q)
    causal = pytest.importorskip("torch.nn.attention.bias").causal_lower_right(9, 21)
    sdpa = torch.nn.functional.scaled_dot_product_attention
    assert torch.allclose(sdpa(got, k, v, causal), sdpa(want, k, v, causal), atol=1e-6)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_compiled_code_with_grad():
    q, k, v = tensors()
    got = torch.compile(lambda q: vkattn.attention(q * 2, k, v) + 1, backend="eager")(q.clone().requires_grad_())
    assert torch.equal(got, vkattn.attention(q * 2, k, v) + 1)
    fails_backward(got)


def test_forward_mode_raises(call):
    function, x = call
    with torch.autograd.forward_ad.dual_level():
        function(x)
        with pytest.raises(vkattn.UnsupportedError, match="forward-mode"):
            function(torch.autograd.forward_ad.make_dual(x, x))


def test_tracing_raises(call):
    from torch.fx.experimental.proxy_tensor import make_fx

    function, x = call

    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    for trace in (
        lambda: torch.jit.trace(function, x),
        lambda: torch.fx.symbolic_trace(Model()),
        lambda: make_fx(function)(x),
        lambda: make_fx(function, pre_dispatch=True)(x),
        lambda: torch.export.export(Model(), (x,), strict=False),
    ):
        with pytest.raises(vkattn.UnsupportedError, match="cannot be traced"):
            trace()


def test_function_transforms_raise(call):
    function, x = call
    for transform in (
        lambda: torch.vmap(function)(x[None]),
        lambda: torch.func.grad(lambda x: function(x).sum())(x),
        lambda: torch.func.jvp(function, (x,), (x,)),
        lambda: torch.func.functionalize(function)(x),
    ):
        with pytest.raises(vkattn.VkattnError, match="wrapped by|forward-mode"):
            transform()


def test_compiled_code_calls_it_each_time(call):
    function, x = call
    compiled = torch.compile(lambda x: function(x * 2) + 1, backend="eager")
    for each in (x, x.flip(-1)):
        assert torch.equal(compiled(each), function(each * 2) + 1)
    torch.compiler.reset()


def test_storing_on_the_device_is_not_traced_either():
    _, k, v = tensors()
    for store in (
        vkattn.to_device,
        lambda k: vkattn.KVCache(1, 2, 8).append(k, v),
        lambda k: vkattn.QuantizedWeight.from_bytes(k, (42, 8), "F32"),
    ):
        with pytest.raises(vkattn.UnsupportedError, match="cannot be traced"):
            torch.jit.trace(store, k)
        store(k.clone().requires_grad_())


@pytest.mark.parametrize("name", vkattn.kernels.__all__)
def test_every_port_refuses_a_trace(name):
    function = getattr(vkattn.kernels, name)
    required = [each.name for each in inspect.signature(function).parameters.values() if each.default is each.empty]
    with pytest.raises(vkattn.UnsupportedError, match=f"{name} cannot be traced"):
        torch.jit.trace(lambda x: function(**dict.fromkeys(required, x)), torch.ones(4))


@pytest.mark.parametrize("name", ["k", "bias", "sinks", "scale"])
def test_any_argument_may_be_the_one_that_requires_grad(name):
    q, k, v = tensors()
    arguments = dict(k=k, v=v, bias=torch.zeros(21), sinks=torch.zeros(2), scale=torch.tensor(0.5))
    arguments[name].requires_grad_()
    for result in vkattn.attention(q, **arguments, return_lse=True):
        fails_backward(result)


def test_parts_in_a_list_and_tokens_in_a_cache():
    q, k, v = tensors()
    fails_backward(vkattn.merge_states([q, q.clone().requires_grad_()], [q[..., 0]] * 2)[0])
    cache = vkattn.KVCache(1, 2, 8, dtype="float32")
    cache.append(k.clone().requires_grad_(), v)
    fails_backward(cache.attend(q))
    cache.reset()
    cache.append(k, v)
    assert not cache.attend(q).requires_grad


def test_out_of_any_history():
    q, k, v = tensors()
    want, leaf = vkattn.attention(q, k, v), torch.zeros_like(q).requires_grad_()
    for out in (torch.zeros_like(q), torch.zeros(2, *q.shape)[1], leaf * 2):
        assert vkattn.attention(q, k.clone().requires_grad_(), v, out=out) is out and torch.equal(out, want)
        fails_backward(out)
    fails_backward(vkattn.attention(q, k, v, out=leaf * 2))
    for out in (leaf, torch.zeros(2, *q.shape).unbind()[0]):  # autograd lets no operation change these
        fails_backward(vkattn.attention(q, k.clone().requires_grad_(), v, out=out))
        assert torch.equal(out + 0, want)


def test_autograd_sees_that_a_saved_tensor_was_overwritten():
    q, k, v = tensors()
    out = torch.zeros_like(q)
    loss = (out * torch.ones(1, requires_grad=True)).sum()
    vkattn.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_result_that_is_no_pytorch_tensor_has_no_gradient_to_lose():
    q, k, v = tensors()
    assert np.array_equal(vkattn.attention(q.numpy(), k.clone().requires_grad_(), v), vkattn.attention(q, k, v))


def test_a_number_from_a_result_that_requires_grad_can_be_formatted():
    q, k, v = tensors()
    want = f"{vkattn.attention(q, k, v).mean():.3e}"
    assert f"{vkattn.attention(q.requires_grad_(), k, v).mean():.3e}" == want


def test_a_trace_of_an_operator_is_refused_by_name():
    q, k, _ = tensors()
    on_device = vkattn.to_device(k)
    with pytest.raises(vkattn.UnsupportedError, match="^an operation on a Tensor cannot be traced"):
        torch.jit.trace(lambda x: torch.from_numpy((on_device * x).numpy()), q.mean())
