"""Work is split to fit the device, with the same result; and what a call costs in memory and pipelines."""

import dataclasses

import numpy as np
import pytest
from attention_cases import (
    FP16,
    FP32,
    assert_close,
    check,
    every_option,
    is_software,
    on_gpu,
    once,
    paged,
    qkv,
    run,
    software_tries_only,
)

import vkattn
from vkattn import reference
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, attention_kernels

# One pipeline serves all the cuts of a call, so each limit can be tried with every option.
OPTIONS = {"kv_lens": [70, 45, 0, 70, 9], "q_offset": [40, -3, 0, 60, 5], **every_option(5, 6, 19, 70)}


def check_in_parts(device, kernel, *arrays, **options):
    with device.profile() as profile:
        check(device, kernel, *arrays, **options)
    assert sum(record.kernel not in ("merge", "pack_tables") for record in profile.records) > 1


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("kernel", ["decode", on_gpu("portable")])
def test_batch_of_70_000(device, kernel):
    zeros = np.zeros((70_000, 1, 1, 8), FP32)
    v = zeros + np.arange(70_000, dtype=FP32)[:, None, None, None]
    assert np.array_equal(run(device, kernel, zeros, zeros, v)[0], v)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize(
    "limits",
    [{"workgroup_count": (1, 99, 99)}, {"workgroup_count": (99, 1, 2)}, {"submission_work": 10_000}],
    ids=["rows", "heads and items", "work"],
)
def test_cuts_keep_every_option(make_device, fused, limits):
    arrays, options = qkv(5, 6, 2, 19, 70, 8, 5), OPTIONS
    if limits.get("workgroup_count") == (1, 99, 99):  # more rows than any block has
        arrays, options = qkv(2, 6, 2, 50, 70, 8, 5), every_option(2, 6, 50, 70)
        options |= {"kv_lens": [66, 70], "q_offset": [9, 30]}
    check_in_parts(make_device(limits=limits), fused, *arrays, **options)


@pytest.mark.once
def test_one_query_of_one_kv_head_is_cut_along_its_group(make_device):
    device = make_device(limits={"submission_work": 10_000})
    with device.profile() as profile:
        check(device, "decode", *qkv(1, 64, 1, 1, 70), **every_option(1, 64, 1, 70))
    blocks = [record.constants for record in profile.records if "BLOCK_ROWS" in record.constants]
    assert blocks and all(each["GROUP"] <= each["BLOCK_ROWS"] for each in blocks)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(
    "sizes",
    [{"heads": 1, "keys": 5000}, {"batch": 3, "heads": 4, "keys": 500}, {"heads": 1, "queries": 2500, "keys": 100}],
    ids=["one head", "many heads", "queries"],
)
def test_arrays_past_the_buffer_range(make_device, fused, sizes, layout):
    device = make_device(limits={"buffer_range": 32768})
    arrays = [vkattn.to_device(x if layout == "bhsd" else x.swapaxes(1, 2), device) for x in qkv(**sizes)]
    with device.profile() as profile:
        got, lse = vkattn.attention(*arrays, causal=True, layout=layout, return_lse=True, kernel=fused)
    want, want_lse = reference.attention(*(x.numpy() for x in arrays), causal=True, layout=layout, return_lse=True)
    assert len(profile.records) > 1
    assert_close(got.numpy(), want)
    np.testing.assert_allclose(lse.numpy(), want_lse, atol=2e-5)


@pytest.mark.once
@pytest.mark.kompute
@software_tries_only("decode")
def test_masks_past_the_buffer_range_with_every_option(make_device, fused):
    options = {"kv_lens": [9000, 1100], "q_offset": [8500, 1098], **every_option(2, 2, 3, 9000)}
    check_in_parts(make_device(limits={"buffer_range": 32768}), fused, *qkv(2, 2, 1, 3, 9000), **options)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("heads", [2, 140], ids=["pool", "page"])
def test_pages_past_the_buffer_range(make_device, fused, heads):
    q, k, v = qkv(batch=2, heads=heads, keys=1600 if heads == 2 else 32)
    *pools, table = paged(k, v, 16)
    options = {"block_table": table, "kv_lens": [k.shape[2], 21], "causal": True}
    check_in_parts(make_device(limits={"buffer_range": 32768}), fused, q, *pools, **options)


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize(("kernel", "queries"), [("auto", 1), ("auto", 20), ("portable", 20)])
def test_largest_heads_in_16_kib_and_128_invocations(make_device, kernel, queries):
    device = make_device(limits={"shared_bytes": 16384, "workgroup_invocations": 128, "workgroup_size": 128})
    q, k, v = qkv(heads=1, queries=queries, keys=40, dim=576, value_dim=512)
    assert (vkattn.attention(0 * q, 0 * k, np.ones_like(v), kernel=kernel, device=device) == 1).all()
    assert_close(vkattn.attention(q, k, v, kernel=kernel, device=device), reference.attention(q, k, v))


def halves_of(keys, dim):
    k = np.zeros((1, 1, keys, dim), FP16)
    v = k.copy()
    v[:, :, keys // 2 :] = 1
    return np.zeros((1, 1, 3, dim), FP16), k, v


def test_131_072_keys_stay_under_the_loop_limit(configuration, device, fused):
    if configuration == "swiftshader":
        pytest.skip("has no loop limit, and is slow")
    assert (run(device, fused, *halves_of(131_072, 8))[0] == 0.5).all()


@pytest.mark.once
def test_the_loop_limit_alone_splits_the_keys(make_device, fused):
    """With no idle compute units to fill, and no other limit near, only the count of loops protects the result."""
    device = make_device(limits={"loop_iterations": 65_535})
    device.capabilities = dataclasses.replace(device.capabilities, compute_units=0)
    assert (run(device, fused, *halves_of(131_072, 8))[0] == 0.5).all()


@pytest.mark.parametrize("tokens", [once(2**12), on_gpu(2**24)], ids=["a small range", "2**31 elements and 4 GiB"])
def test_indexing_far_into_an_array(make_device, tokens):
    """Each query picks out one far key. The array is K and V, as one head, as items and as pages; and then Q."""
    small = tokens < 2**24
    dim = 8 if small else 128
    device = make_device(limits={"buffer_range": tokens * dim} if small else {})
    places = np.array([5, tokens // 2 + 1, tokens - 1, tokens + 200])
    host = np.zeros((1, 1, tokens + 256, dim), FP16)
    q = np.eye(4, dim, dtype=FP16)[None, None] * 16
    host[0, 0, places] = q[0, 0]
    host[0, 0, places, 4:] = np.arange(1, 5)[:, None]
    want, array = host[:, :, places], vkattn.to_device(host, device)
    del host
    items = array.reshape(4, 1, tokens // 4 + 64, dim)
    pool = array.reshape(tokens // 16 + 16, 1, 16, dim)
    for kernel in ("decode",) if small else set(attention_kernels(device.capabilities)) & set(FUSED_ROUTES):
        assert np.array_equal(run(device, kernel, q, array, array, scale=1)[0], want)
        got, _ = run(device, kernel, np.tile(q, (4, 1, 1, 1)), items, items, scale=1)
        assert np.array_equal(got[places // items.shape[2], 0, range(4)], want[0, 0])
        got, _ = run(device, kernel, q, pool, pool, scale=1, block_table=[places // 16], kv_lens=[64])
        assert np.array_equal(got, want)
    out, _ = vkattn.attention(array, q, want, scale=1, return_lse=True)
    for row, place in zip(want[0, 0], places, strict=True):
        assert np.array_equal(out.narrow(2, int(place), 1).numpy()[0, 0, 0], row)


@pytest.mark.once
@pytest.mark.parametrize("fused", ["coopmat", "portable"], indirect=True)
def test_memory_grows_linearly(device, make_device, fused):
    def peak_bytes(tokens):
        fresh = make_device()
        vkattn.attention(*qkv(queries=tokens, keys=tokens), causal=True, return_lse=True, kernel=fused, device=fresh)
        return fresh.statistics().peak_bytes

    check(device, fused, *qkv())  # the self-test has arrays of its own
    few, many = (200, 2000) if is_software(device) else (4096, 40_960)
    assert peak_bytes(many) <= min(12 * peak_bytes(few), 4096 * many)


def test_a_new_length_compiles_nothing(vulkan_only, device, fused):
    def call(queries, keys):
        run(device, fused, *qkv(queries=queries, keys=keys), causal=True)

    call(33, 20)
    before = device.statistics().pipelines_compiled
    for queries, keys in ((34, 1), (47, 64), (64, 65), (129, 333), (200, 511)):
        call(queries, keys)
    assert device.statistics().pipelines_compiled == before
