"""Every public function takes any view of a Tensor, as an input and as `out=`, and harms none of its neighbours."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from attention_cases import FP16, FP32, assert_close, every_option, normal, paged, qkv
from public_calls import NAMES, public_calls
from quantized import random_blocks
from view_cases import awkward_views

import vkattn
from vkattn import reference

pytestmark = pytest.mark.once


def first_result(result):
    result = result[0] if isinstance(result, tuple) else result
    return np.asarray(result)


def with_each_view(device, arguments):
    """All the arrays among `arguments` as views of one kind, for each kind."""
    arrays = {name: awkward_views(x, device) for name, x in arguments.items() if isinstance(x, np.ndarray)}
    for views in zip(*arrays.values(), strict=True):
        yield arguments | {name: view for name, (_, view, _) in zip(arrays, views, strict=True)}
        for name, (_, _, holds) in zip(arrays, views, strict=True):
            holds(arguments[name])


def check_function(device, function, arguments):
    want = first_result(function(**arguments))
    for views in with_each_view(device, arguments):
        results = [function(**views) for _ in range(2)]  # the second is a prepared call, into new memory
        for result in results:
            assert_close(first_result(result), want)
    if "out" in inspect.signature(function).parameters:
        for _, out, holds in awkward_views(np.zeros_like(want), device):
            assert function(**arguments, out=out) is out
            assert_close(out.numpy(), want)
            holds(out.numpy())


def narrowed(arguments, dtype):
    kinds = {"f": dtype, "i": np.int32, "b": bool}
    return {name: x.astype(kinds[x.dtype.kind]) if isinstance(x, np.ndarray) else x for name, x in arguments.items()}


@pytest.mark.parametrize("name", NAMES)
def test_each_public_function(device, name):
    function, arguments = public_calls()[name]
    check_function(device, function, narrowed(arguments, FP32 if name == "transpose_32" else FP16))


def test_sample(device):
    words = np.arange(12, dtype=np.int32).reshape(2, 3, 2)
    arguments = dict(logits=normal(2, 3, 21, dtype=FP16), seed=words, top_k=9)
    want = vkattn.sample(**arguments)
    for views in with_each_view(device, arguments):
        for _, out, holds in awkward_views(np.zeros_like(want), device):
            vkattn.sample(**views, out=out)
            holds(want)


def test_a_write_with_rope(device):
    cache = vkattn.KVCache(2, 2, 7, value_dim=5)
    cache.extend(3)

    def write(**arguments):
        return vkattn.concatenate([cache.write(**arguments), cache.read()[0]], axis=1)

    q, k, v = qkv(2, 4, 2, 3, 3, dim=7, value_dim=5)
    check_function(device, write, dict(q=q, k=k, v=v, frequencies=normal(3, dtype=FP32)))


@pytest.mark.parametrize("kernel", ["decode", "staged", "cross"])
def test_attention_of_odd_sizes_with_its_options(device, kernel):
    q, k, v = qkv(2, 4, 2, 3, 32, dim=7, value_dim=5)
    options = every_option(2, 4, 3, 32) | {"q_offset": np.int32([20, 9]), "kv_lens": np.int32([32, 17])}
    if kernel == "decode":
        k, v, table = paged(k, v, 16)
        options["block_table"] = table.astype(np.int32)
    elif kernel == "cross":
        options = {name: x for name, x in options.items() if name not in ("kv_lens", "softcap", "sinks")}
    check_function(device, vkattn.attention, dict(q=q, k=k, v=v, kernel=kernel, **options))


@pytest.mark.parametrize(("kernel", "tokens"), [("auto", 1), ("auto", 21), ("noshuffle", 3)])
def test_linear_of_odd_sizes(device, kernel, tokens):
    weight = vkattn.QuantizedWeight.from_bytes(random_blocks("Q5_K", 7, 256), (7, 256), "Q5_K")
    arguments = dict(x=normal(tokens, 256, dtype=FP16), w=weight, bias=normal(7, dtype=FP16), kernel=kernel)
    check_function(device, vkattn.linear, arguments)


def test_embedding_rope_and_concatenate(device):
    table = normal(9, 7, dtype=FP16)
    check_function(device, vkattn.embedding, dict(ids=np.int32([[3, 0, 8], [1, 1, 5]]), weight=table))
    rope = dict(x=normal(2, 1, 3, 7, dtype=FP16), positions=np.int32([[1, 5, 2], [9, 0, 4]]), frequencies=normal(3))
    check_function(device, vkattn.rope, rope)
    check_function(device, lambda a, b, out=None: vkattn.concatenate([a, b], 1, out), dict(a=table, b=-table))


@pytest.mark.parametrize("dtype", ["float16", "q8_0"])
def test_the_cache(device, dtype):
    def run(q, k, v, counts, order, length):
        cache = vkattn.KVCache(2, 2, 7, dtype=dtype)
        cache.append(k, v, counts)
        cache.reorder(order)
        cache.truncate(length)
        return cache.attend(q)

    arguments = dict(zip("qkv", qkv(2, queries=1, dim=7), strict=True))
    check_function(
        device, run, arguments | dict(counts=np.int32([21, 9]), order=np.int32([1, 0]), length=np.int32([5, 20]))
    )


def test_disjoint_views_of_one_tensor_do_not_overlap(device):
    arrays = normal(1, 2, 9, 4, 8, dtype=FP16)
    q, k, v, out = vkattn.to_device(arrays, device).transpose(3, 0, 1, 2, 4)
    vkattn.attention(q, k, v, out=out)
    assert_close(out.numpy(), reference.attention(*(arrays[:, :, :, index] for index in range(3))))
    with pytest.raises(vkattn.InvalidArgumentError, match="out overlaps k"):
        vkattn.attention(q, k, v, out=k[:, ::-1])


def test_the_llama_layer_matches_transformers_and_replays_with_no_transfer(device, capsys):
    pytest.importorskip("transformers")
    path = Path(__file__).parents[1] / "examples" / "llama_layer.py"
    example = runpy.run_path(str(path))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-3
    assert len(path.read_text(encoding="utf-8").splitlines()) < 40

    first = example["y"].numpy()
    example["cache"].reset()
    example["position"][...] = 0
    uploaded = device.statistics().bytes_uploaded
    for _ in range(example["TOKENS"]):
        example["step"].replay()
    assert device.statistics().bytes_uploaded == uploaded
    assert np.array_equal(example["y"], first)
