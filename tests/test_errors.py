"""Whatever an argument is given, a refusal is a `VkattnError`."""

import contextlib
import copy
import inspect
import pickle

import numpy as np
import pytest
from attention_cases import FP32, normal, qkv
from public_calls import NAMES, filled_cache, public_calls

import vkattn
from vkattn.integrations import flash_attn

pytestmark = [pytest.mark.once, pytest.mark.filterwarnings("ignore")]

WRONG = [
    *(None, "x", b"ab", -1, 1.5, float("nan"), 2**70, 1j, object(), int, slice(1), {"a": 1}, {1}),
    *([], [[1], [1, 2]], [None], ["a"], (1,), (2**70, 2**70), np.ma.masked),
    *(np.ones(shape) for shape in ((), (2,), (0,), (0, 0, 0, 0), (1,) * 6)),
    *(np.array(value) for value in ([1, 2], ["a"], "a", None, [1j])),
    np.zeros(1, "i4,i4"),
]
# The names that `**options` stands for.
OPTIONS = {
    "KVCache.attend": ("mask", "bias", "scale", "q_offset", "window", "softcap", "sinks", "device", "unknown"),
    "qk_cross": ("path", "precision", "packed", "specialize", "out", "device", "unknown"),
}


def open_and_close(selector=None, backend=None, limits=None, without=()):
    vkattn.Device(selector, backend=backend, limits=limits, without=without).close()


def torch_layer():
    return pytest.importorskip("torch").nn.Linear(32, 4)


def quantized_linear():
    return pytest.importorskip("vkattn.integrations.torch").QuantizedLinear


def transformers():
    return pytest.importorskip("vkattn.integrations.transformers")


def extended_cache():
    cache = vkattn.KVCache(1, 2, 8)
    cache.extend(3)
    return cache


CALLS = {
    **{name: lambda name=name: public_calls()[name] for name in NAMES},
    "staged_attention": lambda: (
        vkattn.kernels.staged_attention,
        dict.fromkeys(("query", "key", "value"), normal(1, 4, 1, 4)) | dict(pipeline="short_prefill"),
    ),
    "embedding": lambda: (vkattn.embedding, dict(ids=np.array([[0, 2]]), weight=normal(3, 8))),
    "sample": lambda: (vkattn.sample, dict(logits=normal(2, 8))),
    "KVCache.extend": lambda: (vkattn.KVCache(1, 2, 8, capacity=64).extend, dict(tokens=1)),
    "KVCache.write": lambda: (extended_cache().write, dict(zip("qkv", qkv(queries=3, keys=3, dim=8), strict=True))),
    "write_pages' pools": lambda: (
        vkattn.write_pages,
        dict(zip(("k_pool", "v_pool"), vkattn.zeros((2, 1, 1, 1, 8)), strict=True))
        | dict(k=normal(1, 1, 8), v=normal(1, 1, 8), slots=[0]),
    ),
    "to_device": lambda: (vkattn.to_device, dict(array=normal(2))),
    "empty": lambda: (vkattn.empty, dict(shape=2)),
    "concatenate": lambda: (vkattn.concatenate, dict(arrays=[normal(2)] * 2)),
    "elementwise": lambda: (lambda x, out=None, device=None: vkattn.erf(x, out=out, device=device), dict(x=normal(2))),
    "operator": lambda: (lambda other: vkattn.zeros(2) * other, {"other": 1}),
    "assign": lambda: (vkattn.zeros(2).__setitem__, dict(key=..., value=0)),
    "reshape": lambda: (lambda shape: vkattn.zeros(2).reshape(shape), {"shape": 2}),
    "transpose": lambda: (lambda axes: vkattn.zeros(2).transpose(axes), {"axes": 0}),
    "astype": lambda: (vkattn.zeros(2).astype, dict(dtype="float16")),
    "Device": lambda: (open_and_close, {}),
    "KVCache": lambda: (vkattn.KVCache, dict(batch=1, kv_heads=1, head_dim=8)),
    "append": lambda: (filled_cache().append, dict(zip("kv", qkv(dtype=FP32)[1:], strict=True))),
    "truncate": lambda: (filled_cache().truncate, dict(length=1)),
    "reorder": lambda: (filled_cache().reorder, dict(indices=[0])),
    "read": lambda: (filled_cache().read, {}),
    "QuantizedWeight": lambda: (vkattn.QuantizedWeight, {}),
    "from_bytes": lambda: (vkattn.QuantizedWeight.from_bytes, dict(data=bytes(34), shape=(1, 32), format="Q8_0")),
    "from_parts": lambda: (vkattn.QuantizedWeight.from_parts, dict(parts=[bytes(34)], shape=(1, 32), format="Q8_0")),
    "empty weight": lambda: (vkattn.QuantizedWeight.empty, dict(shape=(1, 32), format="Q8_0")),
    "from_gguf": lambda: (vkattn.QuantizedWeight.from_gguf, dict(tensor=None)),
    "QuantizedLinear": lambda: (quantized_linear(), dict(weight=public_calls()["linear"][1]["w"])),
    "from_linear": lambda: (quantized_linear().from_linear, dict(layer=torch_layer())),
    "register": lambda: (transformers().register, dict(name="vkattn with wrong arguments")),
    "flash_attn_kvpacked_func": lambda: (
        flash_attn.flash_attn_kvpacked_func,
        dict(q=normal(1, 2, 1, 8), kv=normal(1, 2, 2, 1, 8)),
    ),
    "flash_attn_varlen_func": lambda: (
        flash_attn.flash_attn_varlen_func,
        dict(q=normal(2, 1, 8), k=normal(1, 2, 1, 8), v=normal(1, 2, 1, 8), block_table=np.array([[0]]))
        | dict(cu_seqlens_q=np.array([0, 2]), cu_seqlens_k=np.array([0, 2]), max_seqlen_q=2, max_seqlen_k=2),
    ),
    "flash_attn_with_kvcache": lambda: (
        flash_attn.flash_attn_with_kvcache,
        dict.fromkeys("qkv", normal(1, 1, 1, 8))
        | dict(k_cache=normal(1, 4, 1, 8), v_cache=normal(1, 4, 1, 8), cache_seqlens=np.array([1]))
        | dict.fromkeys(("rotary_cos", "rotary_sin"), normal(4, 2)),
    ),
    "DeviceCache": lambda: (transformers().DeviceCache, {}),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_other_error_escapes(name):
    function, valid = CALLS[name]()
    named = [each.name for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
    escaped = []
    for parameter in (*named, *OPTIONS.get(name, ())):
        array = valid.get(parameter)
        misshapen = [array[0], array[None], array[:0], array[..., :0]] if isinstance(array, np.ndarray) else []
        for value in (*WRONG, *misshapen, vkattn.to_device(np.ones(2))):
            try:
                with contextlib.suppress(vkattn.VkattnError):
                    function(**{**valid, parameter: value})
            except Exception as error:
                escaped.append(f"{parameter}={value!r}: {error!r}")
    assert escaped == []


def test_what_python_calls_a_type_error_is_one_too(device):
    for call in (
        lambda: vkattn.Device(without=None),
        lambda: vkattn.kernels.qk_cross(normal(1, 4, 4), normal(1, 4, 4), unknown=1),
        lambda: pickle.dumps(device),
        lambda: copy.deepcopy(filled_cache()),
        lambda: pickle.dumps(public_calls()["linear"][1]["w"]),
    ):
        with pytest.raises(TypeError) as raised:
            call()
        assert isinstance(raised.value, vkattn.VkattnError)
