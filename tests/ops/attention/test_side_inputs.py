"""The optional inputs share three bindings, so that `auto` runs with every option on a device that has eight."""

import gc
import weakref

import numpy as np
import pytest
from attention_cases import FP32, assert_close, check, every_option, normal, on_gpu, paged, qkv, software_tries_only

import vkattn
from vkattn import reference
from vkattn.compiler.library import load_module

EIGHT = {"storage_buffers": 8}
PER_ITEM = {"kv_lens": [48, 21], "q_offset": [44, 18]}


@pytest.mark.once
@pytest.mark.kompute
def test_every_option_in_eight_buffers(make_device, fused):
    q, k, v = qkv(2, 4, 2, 3, 48)
    *pools, table = paged(k, v, 16)
    check(make_device(limits=EIGHT), fused, q, *pools, block_table=table, **PER_ITEM, **every_option(2, 4, 3, 48))


@pytest.mark.once
@software_tries_only("decode")
@pytest.mark.parametrize("left_out", [("mask",), ("bias",), ("mask", "bias", "kv_lens", "q_offset")], ids=" ".join)
def test_tables_take_the_free_bindings(device, fused, left_out):
    options = PER_ITEM | every_option(2, 4, 3, 48)
    check(device, fused, *qkv(2, 4, 2, 3, 48), **{name: options[name] for name in options if name not in left_out})


@pytest.mark.once
def test_the_tables_that_are_left_over_cost_one_dispatch(device):
    with device.profile() as profile:
        vkattn.attention(*qkv(2, 4, 2, 3, 48), **PER_ITEM, **every_option(2, 4, 3, 48))
    assert [record.kernel.partition(".")[0] for record in profile.records] == ["pack_tables", "decode"]


@pytest.mark.once
@pytest.mark.kompute
def test_a_replay_sees_new_values_in_every_table(make_device):
    device = make_device(limits=EIGHT)
    arrays, options = qkv(2, 4, 2, 3, 48), every_option(2, 4, 3, 48) | PER_ITEM
    names = ("mask", "bias", "kv_lens", "q_offset", "sinks", "alibi_slopes")
    tensors = {name: vkattn.to_device(np.asarray(options[name]), device) for name in names}
    resident = [vkattn.to_device(array, device) for array in arrays]
    with device.capture() as graph:
        out = vkattn.attention(*resident, **options | tensors)
    for _ in range(2):
        graph.replay()
        assert_close(out.numpy(), reference.attention(*arrays, **options))
        for name in names[2:]:
            options[name] = np.asarray(options[name])[::-1]
            vkattn.to_device(options[name], out=tensors[name])


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["q8_0", on_gpu("float16")])
def test_a_cache_and_linear_in_eight_buffers(make_device, dtype):
    device = make_device(limits=EIGHT)
    q, k, v = qkv(2, 4, 2, 3, 48, dim=32, dtype=FP32)
    options = every_option(2, 4, 3, 48)
    cache = vkattn.KVCache(2, 2, 32, dtype=dtype, device=device)
    cache.append(k, v, [48, 21])
    want = reference.attention(q, k, v, kv_lens=[48, 21], **options)
    assert reference.relative_error(cache.attend(q, **options), want) < 2e-2

    weights, bias = normal(24, 32), normal(24)
    weight = vkattn.QuantizedWeight.from_bytes(weights, weights.shape, "F32", device=device)
    for x in (normal(1, 32), normal(40, 32)):
        assert reference.relative_error(vkattn.linear(x, weight, bias), x @ weights.T + bias) < 1e-3


@pytest.mark.parametrize("shader", ["coopmat.fp16", "portable", "decode", "decode.fp16"])
def test_the_push_constants_have_room(shader):
    assert max(member.offset for member in load_module(shader).push_constants) + 4 <= 128 - 12


@pytest.mark.once
def test_a_parameter_block_does_not_keep_its_device_open():
    device = vkattn.Device()
    vkattn.attention(*qkv(queries=1, dtype=FP32), return_lse=True, device=device)
    dropped = weakref.ref(device)
    gc.disable()
    try:
        del device
        assert dropped() is None
    finally:
        gc.enable()
