"""Attention through a `block_table`, in prefill and decode."""

import numpy as np
import pytest
from attention_cases import (
    assert_close,
    check,
    every_option,
    on_gpu,
    paged,
    qkv,
    refused,
    run,
    software_tries_only,
)

import vkattn
from vkattn import reference


@pytest.mark.parametrize("page_size", [16, on_gpu(32), on_gpu(256)])
def test_pages_in_any_order_give_the_bits_of_contiguous_keys(device, fused, page_size):
    q, k, v = qkv(batch=4, keys=256)
    lengths = np.array([256, 0, 17, 130])
    k_pool, v_pool, table = paged(k, v, page_size)
    table[np.arange(table.shape[1]) * page_size >= lengths[:, None]] = -1  # padding, which is never read
    k_pool[table[2, 17 // page_size], :, 17 % page_size :] = v_pool[table[2, 17 // page_size], :, 17 % page_size :] = (
        np.nan
    )
    want = check(device, fused, q, k, v, kv_lens=lengths, causal=True)
    for put in (np.asarray, vkattn.to_device):
        got, _ = run(device, fused, q, k_pool, v_pool, block_table=put(table), kv_lens=put(lengths), causal=True)
        assert got.tobytes() == want.tobytes()


def test_pages_may_be_shared_and_repeated(device, fused):
    q, k, v = qkv(batch=3, keys=16)
    check(device, fused, q, k, v, block_table=[[2, 0, 1], [2, 0, 0], [2, 2, 2]], kv_lens=[48, 40, 33], causal=True)


@pytest.mark.once
@software_tries_only("decode")
def test_large_pages_in_bshd_with_every_option_and_split_keys(device, fused):
    q, k, v = qkv(batch=2, heads=4, kv_heads=2, queries=2, keys=1280, value_dim=12)
    *pools, table = paged(k, v, 64)
    options = {"kv_lens": [1280, 700], **every_option(2, 4, 2, 1280)}
    got, _ = run(device, fused, *(x.swapaxes(1, 2) for x in (q, *pools)), block_table=table, layout="bshd", **options)
    assert_close(got.swapaxes(1, 2), reference.attention(q, k, v, **options))


def test_a_wrong_entry_on_the_device_reads_nothing_outside_the_pool(device, fused):
    q, k, v = qkv(batch=3, keys=16)
    surrounded = [np.concatenate([np.full_like(x, np.nan), x, np.full_like(x, np.nan)]) for x in (k, v)]
    pools = [vkattn.to_device(array, device).narrow(0, 3, 3) for array in surrounded]
    table = np.array([[0, 1], [3, -1], [2**31 - 1, -(2**31)]])
    got, _ = run(device, fused, q, *pools, block_table=vkattn.to_device(table, device), kv_lens=[32] * 3)
    assert np.isfinite(got).all()
    assert_close(got[0], reference.attention(q, k, v, block_table=table, kv_lens=[32] * 3)[0])


@pytest.mark.once
@pytest.mark.parametrize(
    ("match", "changes"),
    [
        (r"^block_table\[1, 0\] is 3", {"block_table": [[0, 1], [3, 0]]}),
        (r"^block_table\[0, 1\] is -1", {"block_table": [[0, -1], [1, 0]]}),
        (r"^block_table\[0, 1\] is 4294967296", {"block_table": [[0, 2**32], [1, 0]]}),
        ("^block_table is float", {"block_table": np.zeros((2, 2))}),
        ("^block_table has shape", {"block_table": [0, 1]}),
        ("^block_table has shape", {"block_table": [[0, 1]]}),
        ("^kv_lens is missing", {"kv_lens": None}),
        ("^kv_lens holds 33", {"kv_lens": [33, 1]}),
        ("^k has pages", dict(zip("kv", qkv(3, keys=0)[1:], strict=True))),
        ("^k is a pool of no pages", dict(zip("kv", qkv(0, keys=16)[1:], strict=True))),
    ],
)
def test_bad_tables_and_pools_are_refused(device, match, changes):
    q, k, v = qkv(batch=3, keys=16)
    arguments = {"q": q[:2], "k": k, "v": v, "block_table": [[0, 1], [2, 0]], "kv_lens": [17, 5], **changes}
    with refused(device, match):
        vkattn.attention(**arguments)
    if match.startswith(r"^block_table\["):
        with refused(device, match):
            vkattn.attention(**arguments | {"kv_lens": vkattn.to_device(arguments["kv_lens"], device)})
