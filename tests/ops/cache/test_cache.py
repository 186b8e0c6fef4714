"""`KVCache`, called plainly."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, every_option, kernels_in, normal, on_gpu, once, qkv, refused
from cache_cases import DTYPES, QUANTIZED, Modelled, as_stored, keys_as_stored

import vkattn
from vkattn import reference
from vkattn.ops.attention.plan.routes import has_matrices_for
from vkattn.ops.cache.storage import storage_dtype


@pytest.mark.parametrize("dtype", [once("float32"), "float16", once("bfloat16"), *QUANTIZED])
def test_prefill_and_decode_in_each_dtype(device, dtype):
    model = Modelled(device, dtype=dtype)
    model.append(45)
    with device.profile() as profile:
        model.check(45)
    matrices = has_matrices_for(device.capabilities, FP16, storage_dtype(model.cache.dtype))
    assert kernels_in(profile) - {"score_offsets"} == {"coopmat" if matrices else "portable"}
    if_quantized = {"score_offsets"} if dtype in QUANTIZED else set()
    for _ in range(3):
        with device.profile() as profile:
            model.append(1)
            model.check()
        assert kernels_in(profile) == {"append", "decode"} | if_quantized
    assert model.cache.lengths.tolist() == [48, 48] and model.cache.dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "q_dtype", "dim", "value_dim"),
    [
        once("q8_0", FP32, 33, 7),
        once("q4_0", FP32, 65, 7),
        once("q4_0", BF16, 8, 40),
        once("bfloat16", np.float64, 1, 13),
        *(on_gpu(dtype, FP16, 128, 128) for dtype in DTYPES),
        *(on_gpu(dtype, BF16, 128, 128) for dtype in ("float16", *QUANTIZED)),
        *(on_gpu(dtype, FP16, 70, 130) for dtype in ("float16", *QUANTIZED)),
    ],
)
def test_any_head_size_and_any_q(device, dtype, q_dtype, dim, value_dim):
    model = Modelled(device, dim=dim, value_dim=value_dim, dtype=dtype)
    model.append(70, [70, 41])
    for queries in (1,) if device.capabilities.type == "software" else (1, 40):
        q = model.queries(queries, q_dtype)
        assert_close(model.cache.attend(q), model.expected(q)[0], q_dtype)


@pytest.mark.parametrize("source", [FP32, once(FP16), once(BF16), once(np.float64)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_append_converts_as_numpy_does(device, source, dtype):
    """With one key the result is its value, exactly."""
    model = Modelled(device, batch=40, dtype=dtype)
    k, v = model.tokens(1, source)
    v[0] = 0
    model.cache.append(k, v)
    got, _ = model.cache.attend(model.queries(), return_lse=True)
    want = as_stored(v.astype(FP32), dtype)
    if dtype in QUANTIZED:  # half a step, or for q4_0's missing code 8 a whole one, and fp16's rounding
        most = (0.5 / 127 if dtype == "q8_0" else 1 / 8) + 1e-3
        assert (abs(got[:, ::2] - v.astype(FP32)) <= abs(want).max(axis=3, keepdims=True) * most).all()
    else:
        assert np.array_equal(got[:, ::2], want.astype(FP16))


@pytest.mark.once
@pytest.mark.parametrize("dtype", ["float16", *map(on_gpu, ("float32", "bfloat16", *QUANTIZED))])
def test_chunked_prefill_then_decode_equals_one_call(device, dtype):
    model = Modelled(device, dtype=dtype)
    q, (k, v), options = model.queries(90), model.tokens(90), every_option(2, 4, 90, 90)
    want, want_lse = reference.attention(q, keys_as_stored(k, dtype), as_stored(v, dtype), return_lse=True, **options)
    parts, cuts = [], (0, 37, 70, 87, 88, 89, 90)
    for start, end in zip(cuts, cuts[1:], strict=False):
        model.cache.append(k[:, :, start:end], v[:, :, start:end])
        terms = {name: options[name][..., start:end, : end if start % 2 else None] for name in ("mask", "bias")}
        parts.append(model.cache.attend(q[:, :, start:end], return_lse=True, **options | terms))
    got, lse = (np.concatenate(arrays, axis=2) for arrays in zip(*parts, strict=True))
    assert_close(got, want)
    np.testing.assert_allclose(lse, want_lse, atol=2e-3 if dtype in QUANTIZED else 2e-5)


@pytest.mark.once
def test_masks_may_be_wider_than_the_cache(device):
    model = Modelled(device)
    model.append(20)
    q, mask, bias = model.queries(), normal(300) > 0, normal(25)
    k, v = (np.stack(arrays) for arrays in zip(*model.items, strict=True))
    want = reference.attention(q, k, v, mask=mask[:20], bias=bias[:20])
    assert_close(model.cache.attend(q, mask=mask, bias=vkattn.to_device(bias, device)), want)


@pytest.mark.once
def test_positions_layout_and_out(device):
    model = Modelled(device)
    model.append(20)
    q = model.queries(2)
    k, v = (np.stack(arrays) for arrays in zip(*model.items, strict=True))
    out = np.full((2, 2, 4, 8), np.nan, FP16)
    assert model.cache.attend(q.swapaxes(1, 2), q_offset=[3, 11], layout="bshd", out=out) is out
    assert_close(out.swapaxes(1, 2), reference.attention(q, k, v, causal=True, q_offset=[3, 11]))


@pytest.mark.parametrize("dtype", ["float16", *QUANTIZED])
@pytest.mark.parametrize("garbage", [np.nan, np.inf])
@pytest.mark.parametrize("truncated", [False, True], ids=["reset", "truncated"])
def test_unused_slots_change_no_bit(device, dtype, garbage, truncated):
    def results(filling):
        model = Modelled(device, dtype=dtype, capacity=128)
        k, v = model.tokens(128)
        k[:, :, 33:] = v[:, :, 33:] = filling
        model.cache.append(k, v)
        if truncated:
            model.cache.truncate(33)
        else:
            model.cache.reset()
            model.cache.append(k[:, :, :33], v[:, :, :33])
        model.follow(k, v, 33)
        return [model.check(queries, causal=causal).tobytes() for queries in (1, 33) for causal in (False, True)]

    assert results(garbage) == results(0)


def test_lengths_of_0_1_and_5000(device):
    model = Modelled(device, batch=3)
    model.append(5000, [0, 1, 5000])
    assert model.cache.lengths.tolist() == [0, 1, 5000]
    assert not model.check()[0].any()


@pytest.mark.parametrize("dtype", [once("float16"), *map(on_gpu, ("float32", "bfloat16", *QUANTIZED))])
@pytest.mark.kompute
def test_131_072_keys(device, dtype):
    cache = vkattn.KVCache(1, 1, 64, dtype=dtype, device=device)
    zeros = np.zeros((1, 1, 65_536, 64), FP16)
    cache.append(zeros, zeros)
    cache.append(zeros, zeros + 1)
    assert (cache.attend(zeros[:, :, :1]) == 0.5).all()


def test_an_empty_cache_gives_zeros(device):
    model = Modelled(device)
    model.append(0)
    assert not model.check().any()
    assert model.cache.attend(model.queries(0)).shape == (2, 4, 0, 8)


def test_it_doubles_and_keeps_its_tokens(device):
    model = Modelled(device)
    first, capacities = model.cache.capacity, []
    for count in (first, 1, first - 1, 2 * first + 1):
        model.append(count, [count, count // 2])
        model.check()
        capacities.append(model.cache.capacity // first)
    assert capacities == [1, 2, 2, 8]


def test_a_step_neither_uploads_nor_copies_the_history(device):
    model = Modelled(device)
    model.append(200)
    before = device.statistics().bytes_uploaded
    with device.profile() as profile:
        model.append(1)
        model.check()
    assert device.statistics().bytes_uploaded - before <= 512
    assert len(profile.records) == 2 and kernels_in(profile) == {"append", "decode"}


@pytest.mark.parametrize("kind", [list, np.uint8, np.int16, np.int64, np.uint64, "one for all", "resident"])
def test_counts(device, kind):
    model = Modelled(device, batch=3, capacity=8)
    counts = {list: [2, 0, 4], "one for all": 4, "resident": vkattn.to_device([2, -7, 99], device)}
    for _ in range(2):  # the padding would not fit
        model.append(4 if kind == "resident" else 6, counts[kind] if kind in counts else np.array([2, 0, 4], kind))
    assert model.cache.lengths.tolist() == model.lengths == ([8] * 3 if kind == "one for all" else [4, 0, 8])
    model.check()


@pytest.mark.once
def test_dropping_all_tokens_does_not_wait_for_the_lengths(device, monkeypatch):
    cache, k = vkattn.KVCache(2, 1, 32, capacity=8, device=device), np.ones((2, 1, 3, 32), np.float16)
    for drop in (cache.reset, lambda: cache.truncate([0, 0])):
        cache.append(k, k, counts=vkattn.to_device(np.int32([3, 1]), device))  # which the host cannot follow
        with monkeypatch.context() as patch:
            patch.setattr(device.dispatcher, "read", lambda *_: pytest.fail("it downloads"))
            drop()
        assert cache.lengths.tolist() == [0, 0]


def test_truncate_and_reset(device):
    model = Modelled(device, batch=3)
    model.append(30, [30, 5, 20])
    for length, lengths in ((10, [10, 5, 10]), ([0, 99, 7], [1, 6, 8])):
        model.truncate(length)
        if length != 10:
            model.append(1)
        assert model.cache.lengths.tolist() == lengths
        model.check()
    model.cache.lengths[:] = 0  # a copy
    assert model.cache.lengths.tolist() == [1, 6, 8]
    model.cache.reset()
    assert not model.cache.lengths.any() and not model.cache.attend(model.queries(), return_lse=True)[0].any()


@pytest.mark.parametrize("dtype", [once("float32"), "float16", once("bfloat16"), "q8_0", once("q4_0")])
def test_reorder(device, dtype):
    model = Modelled(device, batch=4, dtype=dtype)
    model.append(30, [30, 5, 0, 17])
    for indices in ([1, 2, 3, 0], [3, 3, 0, 2], [0, 1, 2, 3], [1, 0, 0, 0]):
        model.reorder(indices)
        model.append(1)  # copies then go their own ways
        assert model.cache.lengths.tolist() == model.lengths
        model.check()


@pytest.mark.once
@pytest.mark.parametrize("dtype", [pytest.param("float16", marks=pytest.mark.kompute), *QUANTIZED])
@pytest.mark.parametrize("limits", [{"buffer_range": 4096}, {"workgroup_count": 1}], ids=str)
def test_a_cache_past_the_limits(make_device, dtype, limits):
    model = Modelled(make_device(limits=limits), dtype=dtype)
    model.append(200, [200, 3])
    model.append(70)
    model.reorder([1, 0])
    model.append(1)
    assert model.cache.lengths.tolist() == [74, 271]
    model.check()


@pytest.mark.gpu
def test_items_past_4_gib(make_device):
    model = Modelled(make_device(), batch=5, dim=128, value_dim=8, capacity=2**21)
    model.append(300, [1, 20, 0, 300, 299])
    model.reorder([4, 1, 2, 3, 0])
    model.append(1)
    model.check()
    model.check(40)


_, K, V = qkv(batch=2, keys=3)
BAD_CALLS = [
    ("^k would bring the cache to 11", lambda cache: cache.append(*qkv(batch=2, keys=6)[1:])),
    ("^k would bring the cache to 11", lambda cache: cache.append(*qkv(batch=2, keys=6)[1:], [0, 6])),
    ("^k would bring", lambda cache: cache.append(*qkv(batch=2, keys=6)[1:], vkattn.to_device([0, 6]))),
    ("^k has shape", lambda cache: cache.append(K[0], V)),
    ("^k has shape", lambda cache: cache.append(K[:1], V[:1])),
    ("^k has shape", lambda cache: cache.append(K[:, :1], V)),
    ("^v has shape", lambda cache: cache.append(K, V[:, :, :2])),
    ("^v has shape", lambda cache: cache.append(K, V[..., :4])),
    ("^v is float32", lambda cache: cache.append(K, V.astype(FP32))),
    ("^k is int8", lambda cache: cache.append(K.astype(np.int8), V)),
    *(("^counts ", lambda cache, n=n: cache.append(K, V, n)) for n in ([1], [1, 4], [-1, 1], [1.0, 1.0])),
    *(("^length ", lambda cache, n=n: cache.truncate(n)) for n in (-1, 1.5, [1, 2, 3], None)),
    *(("^indices ", lambda cache, n=n: cache.reorder(n)) for n in (0, [0], [0, 2], [-1, 0], [0.0, 1.0])),
    *(("^q has", lambda cache, q=q: cache.attend(q)) for q in (K[:1], K[:, :1], K[..., :4])),
    ("^kv_lens ", lambda cache: cache.attend(K, kv_lens=[1, 1])),
    ("^block_table ", lambda cache: cache.attend(K, block_table=[[0], [0]])),
    ("^mask covers 4 keys", lambda cache: cache.attend(K, mask=np.ones(4, bool))),
    ("^windw is not an option", lambda cache: cache.attend(K, windw=(1, 1))),
    ("^kernel ", lambda cache: cache.attend(K, kernel="flash")),
    ("^softcap ", lambda cache: cache.attend(K, softcap=0)),
]


@pytest.mark.once
@pytest.mark.parametrize(("match", "call"), BAD_CALLS, ids=[match.split()[0][1:] for match, _ in BAD_CALLS])
def test_a_bad_call_leaves_the_cache_as_it_was(device, match, call):
    model = Modelled(device, capacity=10)
    model.append(5)
    with refused(device, match):
        call(model.cache)
    assert model.cache.lengths.tolist() == [5, 5] and model.cache.capacity == 10
    model.append(5)
    model.check()


@pytest.mark.once
def test_tensors_of_another_device_are_refused(device, make_device):
    cache, foreign = vkattn.KVCache(2, 2, 8, device=device), vkattn.to_device(K, make_device())
    with refused(device, "^k is on another Device"):
        cache.append(foreign, V)
    with refused(device, "^q is on another Device"):
        cache.attend(foreign)


@pytest.mark.once
@pytest.mark.parametrize(
    "changes",
    [{"batch": 0}, {"kv_heads": 1.0}, {"head_dim": -8}, {"value_dim": True}, {"capacity": 0}, {"device": 0.5}]
    + [{"dtype": dtype} for dtype in ("int8", "uint8", "q4_1", np.float64, None)],
    ids=str,
)
def test_bad_settings_are_refused(changes):
    with pytest.raises(vkattn.InvalidArgumentError, match=f"^{next(iter(changes))} "):
        vkattn.KVCache(**{"batch": 1, "kv_heads": 1, "head_dim": 8, **changes})


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
def test_read_copies_the_stored_tokens(device, dtype):
    k, v = (np.random.default_rng(size).standard_normal((2, 3, 9, size)).astype(dtype) for size in (5, 12))
    cache = vkattn.KVCache(2, 3, 5, value_dim=12, dtype=dtype, device=device)
    assert cache.read()[0].numpy().shape == (2, 3, 0, 5)
    cache.append(k, v)
    whole, part = cache.read(), cache.read(3, 7)
    for start, stop in ((-1, 2), (5, 4), (0, 10), (0.5, 2)):
        with pytest.raises(vkattn.InvalidArgumentError, match="^(start|stop) is .* from 0 to"):
            cache.read(start, stop)
    cache.reset()
    cache.append(-k, -v)
    for got, want in zip((*whole, *part), (k, v, k[:, :, 3:7], v[:, :, 3:7]), strict=True):
        assert got.dtype == dtype and np.array_equal(got.numpy(), want)


def test_attending_after_a_ragged_append_takes_the_earlier_lengths_as_offsets(device):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 12, 8), np.float32)
    whole = reference.attention(q, k, v, causal=True)
    cache = vkattn.KVCache(2, 2, 8, dtype="float32", device=device)
    for counts in ([6, 2], [1, 5]):
        before = cache.lengths
        new_q, new_k, new_v = (
            np.stack([item[:, start : start + 6] for item, start in zip(array, before, strict=True)])
            for array in (q, k, v)
        )
        cache.append(new_k, new_v, counts)
        rows = cache.attend(new_q, q_offset=before if before.any() else 0)
        for item, (start, count) in enumerate(zip(before, counts, strict=True)):
            assert_close(rows[item, :, :count], whole[item, :, start : start + count])


@pytest.mark.parametrize("dtype", ["float16", once("q8_0")])
def test_append_takes_either_layout(device, dtype):
    """As many heads as tokens, so that only `layout` tells the two apart."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 8, 32), np.float32)
    plain, mixed = (vkattn.KVCache(2, 2, 32, dtype=dtype) for _ in range(2))
    for start, layout in zip(range(0, 8, 2), ("bhsd", "bshd", "bshd", "bhsd"), strict=True):
        new = [array[:, :, start : start + 2] for array in (k, v)]
        plain.append(*new)
        mixed.append(*(vkattn.to_device(each.swapaxes(1, layout.index("h"))) for each in new), layout=layout)
    plain.append(k, v, [3, 5])
    mixed.append(k.swapaxes(1, 2), v.swapaxes(1, 2), [3, 5], layout="bshd")
    assert mixed.lengths.tolist() == [11, 13]
    np.testing.assert_array_equal(mixed.attend(q[:, :, :1]), plain.attend(q[:, :, :1]))
    with pytest.raises(vkattn.InvalidArgumentError, match=r"\(2, 2, 8, 32\); this cache takes \(2, tokens, 2, 32\)"):
        mixed.append(k, v, layout="bshd")
    with pytest.raises(vkattn.InvalidArgumentError, match="layout is 'sbhd'"):
        mixed.append(k, v, layout="sbhd")
