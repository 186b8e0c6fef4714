"""Objects that look like arrays are read rightly, or refused."""

import collections

import numpy as np
import pytest
from attention_cases import FP32, assert_close, normal, qkv
from public_calls import NAMES, of_first_argument

import vkattn
from vkattn import reference

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore::UserWarning")]
Q, K, V = qkv(dtype=FP32)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def masked(array):
    return np.ma.masked_array(array, np.arange(array.size).reshape(array.shape) == 1)


class Doubled(np.ndarray):
    def __array_ufunc__(self, function, method, *inputs, **options):
        return function(*(2 * np.asarray(each) if each is self else each for each in inputs), **options)


class Logged(np.ndarray):
    def __array_ufunc__(self, function, method, *inputs, **options):
        return function(*map(np.asarray, inputs), **options)


class Wrapper:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.mark.parametrize("name", NAMES)
def test_numpy_look_alikes(name, tmp_path):
    function, x = of_first_argument(name)
    np.save(tmp_path / "x.npy", x)
    want = function(x)
    for harmless in (np.load(tmp_path / "x.npy", "r"), np.ma.masked_array(x), x.view(Logged), list(x), x.astype(">f4")):
        assert np.array_equal(function(harmless), want)
    for hidden in (masked(x), list(masked(x)), collections.deque(masked(x)), [Wrapper(row) for row in masked(x)]):
        with pytest.raises(vkattn.InvalidArgumentError, match="masked array"):
            function(hidden)
    with pytest.raises(vkattn.InvalidArgumentError, match="Doubled"):
        function(x.view(Doubled))


def test_masked_options_and_out():
    for option in ({"out": masked(Q.copy())}, {"bias": masked(normal(21))}, {"sinks": [0.0, np.ma.masked]}):
        with pytest.raises(vkattn.InvalidArgumentError, match=f"^{next(iter(option))} .*masked array"):
            vkattn.attention(Q, K, V, **option)
    with pytest.raises(vkattn.InvalidArgumentError, match="^window"):
        vkattn.attention(Q, K, V, window=(np.ma.masked_array(3, True), 0))


def test_out_in_the_other_byte_order():
    out = np.zeros(Q.shape, ">f4")
    assert_close(vkattn.attention(Q, K, V, out=out), reference.attention(Q, K, V), FP32)
    out.flags.writeable = False
    with pytest.raises(vkattn.InvalidArgumentError, match="read-only"):
        vkattn.attention(Q, K, V, out=out)


def overriding(torch, factor):
    class Scaled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*(each * factor if isinstance(each, cls) else each for each in args), **kwargs or {})

    return Scaled


def test_harmless_tensor_subclasses(torch):
    class Tagged(torch.Tensor):
        pass

    q = torch.from_numpy(Q)
    for kind in (torch.nn.Parameter(q), q.as_subclass(Tagged), q.as_subclass(overriding(torch, 1))):
        assert np.array_equal(vkattn.attention(kind, K, V).detach(), vkattn.attention(Q, K, V))


def without_storage(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


UNREADABLE = {
    "meta": lambda torch, x: x.to("meta"),
    "FakeTensor": lambda torch, x: torch._subclasses.FakeTensorMode().from_tensor(x),
    "sparse": lambda torch, x: x.to_sparse(),
    "nested": lambda torch, x: torch.nested.nested_tensor(list(x)),
    "NestedTensor": lambda torch, x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
    "quantized": lambda torch, x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "MaskedTensor": lambda torch, x: torch.masked.masked_tensor(x, x > 0),
    "negated": lambda torch, x: torch.complex(x, x).conj().imag,
    "functionalize": lambda torch, x: torch._to_functional_tensor(x),
    "lost its storage": lambda torch, x: without_storage(x),
    "uninitialized": lambda torch, x: torch.nn.UninitializedParameter(),
    "Scaled": lambda torch, x: x.as_subclass(overriding(torch, 2)),
    "Float8": lambda torch, x: x.to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_tensors_with_no_plain_values(torch, kind):
    odd = UNREADABLE[kind](torch, torch.from_numpy(Q))
    for name, call in (
        ("q", lambda: vkattn.attention(odd, K, V)),
        ("out", lambda: vkattn.attention(Q, K, V, out=odd)),
        ("array", lambda: vkattn.to_device([odd])),
        ("data", lambda: vkattn.QuantizedWeight.from_bytes(odd, (18, 8), "F32")),
    ):
        with pytest.raises(vkattn.InvalidArgumentError, match=f"^{name} .*{kind}"):
            call()


@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 7), (7, 3), (1, 7)])
def test_causal_bias_is_a_mask(torch, variant, queries, keys):
    bias = getattr(pytest.importorskip("torch.nn.attention.bias"), variant)(queries, keys)
    q, k, v = qkv(queries=queries, keys=keys, dtype=FP32)
    offset = keys - queries if variant == "causal_lower_right" else 0
    want = reference.attention(q, k, v, causal=True, q_offset=offset)
    assert_close(
        torch.nn.functional.scaled_dot_product_attention(*map(torch.from_numpy, (q, k, v)), bias).numpy(), want
    )
    cache = vkattn.KVCache(1, 2, 8, dtype="float32")
    cache.append(k, v)
    assert_close(vkattn.scaled_dot_product_attention(q, k, v, bias), want)
    assert_close(vkattn.attention(q, k, v, mask=bias), want)
    assert_close(cache.attend(q, causal=False, mask=bias), want)
    layer = dict.fromkeys(("q_weight", "k_weight", "v_weight", "out_weight"), np.eye(8, dtype=FP32))
    assert_close(vkattn.multihead_attention(q[0], k[0], v[0], num_heads=1, mask=bias, **layer), want[0])
    both = reference.attention(q, k, v, causal=True, q_offset=min(offset, 0))
    assert_close(vkattn.scaled_dot_product_attention(q, k, v, bias, is_causal=True), both)


def test_causal_bias_of_other_lengths_or_in_other_places(torch):
    biases = pytest.importorskip("torch.nn.attention.bias")
    sdpa, bias = vkattn.scaled_dot_product_attention, biases.causal_lower_right(9, 21)
    assert np.array_equal(sdpa(Q, K, V, biases.causal_upper_left(2, 3)), sdpa(Q, K, V, is_causal=True))
    with pytest.raises(vkattn.InvalidArgumentError, match=r"attn_mask has shape \(2, 3\)"):
        sdpa(Q, K, V, biases.causal_lower_right(2, 3))
    for call in (
        lambda: sdpa(Q, K, V, bias[None]),
        lambda: vkattn.attention(Q, K, V, bias=bias),
        lambda: vkattn.to_device(bias),
        lambda: vkattn.kernels.qk_cross(normal(2, 4, 9), normal(2, 4, 21), bias),
    ):
        with pytest.raises(vkattn.InvalidArgumentError, match="is a CausalBias"):
            call()
