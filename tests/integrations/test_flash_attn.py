"""flash-attn's functions, against what its documentation says that they compute."""

import inspect

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, normal

import vkattn
from vkattn import to_device
from vkattn.integrations import flash_attn as flash

pytestmark = pytest.mark.once

HEADS, KV_HEADS, DIM = 4, 2, 16
SLOPES = np.float32([[0.5, 0.1, 0.02, 0], [0.03, 0.7, 0.2, 0.1], [0.3, 0.3, 0, 0.05]])
EVERY_OPTION = dict(softmax_scale=0.4, window_size=(4, 2), softcap=2.0, alibi_slopes=SLOPES)


def alone(q, k, v, slopes=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
    """(result, lse) of one sequence [L,H,D], in float64."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], axis=1) for x in (q, k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * (softmax_scale or DIM**-0.5)
    scores = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    ahead = np.arange(len(k)) - (np.arange(len(q))[:, None] + len(k) - len(q))
    scores = scores if slopes is None else scores - slopes[:, None, None] * abs(ahead)
    left, right = (np.inf if side < 0 else side for side in window_size)
    weights = np.exp(scores) * (-left <= ahead) * (ahead <= (0 if causal else right))
    total = weights.sum(axis=2, keepdims=True)
    total[total == 0] = np.inf
    return np.einsum("hqk,khd->qhd", weights / total, v), np.log(total[..., 0])


def each_alone(qs, ks, vs, alibi_slopes=None, **options):
    slopes = [None] * len(qs) if alibi_slopes is None else np.broadcast_to(alibi_slopes, (len(qs), qs[0].shape[1]))
    return zip(*(alone(*sequence, **options) for sequence in zip(qs, ks, vs, slopes, strict=True)), strict=True)


def assert_gives(got, want, join=np.stack):
    outs, lses = want
    assert_close(np.asarray(got[0]), join(outs))
    np.testing.assert_allclose(got[1], np.hstack(lses) if join is np.concatenate else join(lses), atol=2e-3)


def heads(*rows, count=KV_HEADS, dtype=FP32, seed=0):
    return normal(*rows, count, DIM, dtype=dtype, seed=seed)


def test_the_signatures_are_those_of_flash_attn_2_8():
    options = "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    options += "deterministic=False, return_attn_probs=False"
    lengths = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    optional = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table softmax_scale"
    want = {
        "flash_attn_func": f"q, k, v, {options}",
        "flash_attn_kvpacked_func": f"q, kv, {options}",
        "flash_attn_qkvpacked_func": f"qkv, {options}",
        "flash_attn_varlen_func": f"q, k, v, {lengths}, {options}, block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q, kv, {lengths}, {options}",
        "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {options}",
        "flash_attn_with_kvcache": f"q, k_cache, v_cache, {optional.replace(' ', '=None, ')}=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False",
    }
    parameters = {name: inspect.signature(getattr(flash, name)).parameters.values() for name in flash.__all__}
    got = {name: ", ".join(str(p.replace(annotation=p.empty)) for p in each) for name, each in parameters.items()}
    assert got == want and vkattn.integrations.flash_attn is flash


@pytest.mark.parametrize(
    "options",
    [{}, dict(causal=True, softcap=-1.0), dict(window_size=(-1, 1)), EVERY_OPTION, EVERY_OPTION | dict(causal=True)],
)
@pytest.mark.parametrize(("queries", "keys"), [(9, 14), (14, 9)])
def test_a_padded_batch(device, queries, keys, options):
    q, kv = heads(3, queries, count=HEADS), heads(3, keys, 2, seed=1)
    got = flash.flash_attn_func(q, kv[:, :, 0], kv[:, :, 1], return_attn_probs=True, **options)
    assert_gives(got, each_alone(q, kv[:, :, 0], kv[:, :, 1], **options))
    assert got[2].shape == (0,)
    assert np.array_equal(flash.flash_attn_kvpacked_func(q, kv, return_attn_probs=True, **options)[0], got[0])


@pytest.mark.parametrize("kind", [np.asarray, to_device])
@pytest.mark.parametrize("options", [dict(causal=True), EVERY_OPTION])
def test_packed_sequences(device, kind, options):
    q, kv, q_starts, k_starts = heads(14, count=HEADS), heads(25, 2, seed=1), [0, 1, 11, 14], [0, 20, 25, 25]
    ks, vs = (np.split(kv[:, index], k_starts[1:-1]) for index in (0, 1))
    want = list(each_alone(np.split(q, q_starts[1:-1]), ks, vs, **options))
    q, kv, *starts = (kind(each) for each in (q, kv, np.int32(q_starts), np.int32(k_starts)))
    options = options | dict(return_attn_probs=True)
    assert_gives(flash.flash_attn_varlen_func(q, kv[:, 0], kv[:, 1], *starts, 10, 20, **options), want, np.concatenate)
    assert_gives(flash.flash_attn_varlen_kvpacked_func(q, kv, *starts, 10, 20, **options), want, np.concatenate)

    table, pools = np.int32([[3, 0, 4], [1, -1, -1], [-1, -1, -1]]), np.full((2, 5, 8, KV_HEADS, DIM), np.nan, FP32)
    for pool, sequences in zip(pools, (ks, vs), strict=True):
        for pages, tokens in zip(table, sequences, strict=True):
            pool[pages[np.arange(len(tokens)) // 8], np.arange(len(tokens)) % 8] = tokens
    got = flash.flash_attn_varlen_func(q, *kind(pools), *starts, 10, 20, block_table=kind(table), **options)
    assert_gives(got, want, np.concatenate)


def test_stacked_qkv_in_pytorch(device):
    torch = pytest.importorskip("torch")
    qkv = torch.from_numpy(heads(2, 10, 3)).half().requires_grad_()
    want = np.stack(next(each_alone(*qkv.detach().numpy().transpose(2, 0, 1, 3, 4), causal=True)))
    starts = torch.tensor([0, 10, 20], dtype=torch.int32)
    for got in (
        flash.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), starts, starts.diff().max(), causal=True),
    ):
        assert got.dtype == torch.float16
        assert_close(got.detach().numpy().reshape(want.shape), want)
        with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
            got.sum().backward()


def turned(x, cos, sin, interleaved):
    """x [L,H,D], by one row of the tables for each token or for all."""
    pairs, x = cos.shape[1], x.astype(np.float64)
    first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    if not interleaved:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = (x[..., first] + 1j * x[..., second]) * (cos.astype(FP32) + 1j * sin.astype(FP32))[:, None]
    x[..., first], x[..., second] = rotated.real, rotated.imag
    return x


def check_kvcache(run, dtype=FP32, new=3, pairs=0, interleaved=True, places=None, **options):
    """`run(arguments)` gives the result and the caches. Slots that are not in use hold NaN, and must keep it."""
    lengths, places = np.int32([7, 2, 20 - new]), places or {}
    caches = np.full((2, 15, 4, KV_HEADS, DIM) if "block_table" in places else (2, 4, 20, KV_HEADS, DIM), np.nan, dtype)
    pages = places.get("block_table", np.reshape(places.get("cache_batch_idx", [0, 1, 2]), (3, 1)))
    pads, size = places.get("cache_leftpad", [0] * 3), caches.shape[2]

    def slots(item, start, stop):
        return slice(None), pages[item, np.arange(start, stop) // size], np.arange(start, stop) % size

    for item in range(3):
        caches[slots(item, pads[item], lengths[item])] = heads(2, lengths[item] - pads[item], dtype=dtype, seed=item)
    q, (k, v) = heads(3, new, count=HEADS, dtype=dtype, seed=4), heads(2, 3, new, dtype=dtype, seed=5)
    arguments = dict(q=q, k_cache=caches[0].copy(), v_cache=caches[1].copy(), k=k, v=v, cache_seqlens=lengths)
    if pairs:
        cos, sin = (function(normal(20, pairs)).astype(dtype) for function in (np.cos, np.sin))
        arguments |= dict(rotary_cos=cos, rotary_sin=sin, rotary_interleaved=interleaved)
        steps = new if options.get("causal") or "window_size" in options else 1
        q, k = (
            [
                turned(x[item], cos[at : at + count], sin[at : at + count], interleaved)
                for item, at in enumerate(lengths)
            ]
            for x, count in ((q, steps), (k, new))
        )
    for item in range(3):
        caches[slots(item, lengths[item], lengths[item] + new)] = k[item], v[item]
    ks, vs = zip(*(caches[slots(item, pads[item], lengths[item] + new)] for item in range(3)), strict=True)

    got, got_caches = run(arguments | places | options | dict(return_softmax_lse=True))
    assert_gives(got, each_alone([each.astype(dtype) for each in q], ks, vs, **options))
    got_caches = np.stack(got_caches).astype(FP32)
    np.testing.assert_allclose(got_caches, caches.astype(FP32), atol=1e-6, rtol={FP16: 1e-3, BF16: 8e-3}.get(dtype, 0))


def resident(*names):
    """Calls with these arrays as `Tensor`s, or with no names, all."""

    def run(arguments):
        arguments = {
            name: to_device(x) if name in names or (not names and isinstance(x, np.ndarray)) else x
            for name, x in arguments.items()
        }
        got = flash.flash_attn_with_kvcache(**arguments)
        assert type(got[0]) is type(got[1]) is type(arguments["q"])
        return got, [np.asarray(arguments[name]) for name in ("k_cache", "v_cache")]

    return run


def replayed(arguments):
    """The graph is captured before its inputs have their values."""
    arrays = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    tensors = {name: to_device(np.zeros_like(x)) for name, x in arrays.items()}
    with vkattn.default_device().capture() as graph:
        got = flash.flash_attn_with_kvcache(**arguments | tensors)
    for name, x in arrays.items():
        to_device(x, out=tensors[name])
    graph.replay()
    return got, [tensors[name].numpy() for name in ("k_cache", "v_cache")]


TABLE = np.random.default_rng(0).permutation(15).reshape(3, 5).astype(np.int32)
PLACES = {
    "in order": {},
    "batch_idx": dict(cache_batch_idx=np.int32([3, 0, 1])),
    "leftpad": dict(cache_leftpad=np.int32([3, 2, 0])),
    "both": dict(cache_batch_idx=np.int32([3, 0, 1]), cache_leftpad=np.int32([3, 2, 0])),
    "pages": dict(block_table=TABLE),
}
RUNS = {
    "host": resident("none"),
    "caches": resident("k_cache", "v_cache"),
    "lengths": resident("cache_seqlens"),
    "tables": resident("block_table", "cache_batch_idx", "k_cache"),
    "device": resident(),
    "replay": replayed,
}


@pytest.mark.kompute
@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("places", PLACES)
def test_a_cache_is_updated_in_place(device, places, run):
    check_kvcache(RUNS[run], places=PLACES[places], pairs=4, causal=True)


@pytest.mark.parametrize(
    "settings",
    [
        dict(new=1, dtype=FP16, places=PLACES["pages"]),
        dict(new=1, dtype=BF16, pairs=8),
        dict(pairs=8, interleaved=False),  # every query is turned alike
        dict(pairs=3, interleaved=False, **EVERY_OPTION),
        dict(new=12, dtype=FP16, pairs=4, causal=True, alibi_slopes=SLOPES[0], places=PLACES["both"]),
    ],
)
def test_the_options_of_a_cache(device, settings):
    check_kvcache(resident(), **settings)


def test_a_cache_with_nothing_new(device):
    q, (k, v) = heads(3, 3, count=HEADS), heads(2, 3, 20, seed=1)
    for length in (None, 11):
        got = flash.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, causal=True, return_softmax_lse=True)
        assert_gives(got, each_alone(q, k[:, :length], v[:, :length], causal=True))
    empty = flash.flash_attn_with_kvcache(q, k, v, k[:, :0], v[:, :0], cache_seqlens=11, causal=True)
    assert_close(empty, got[0])


def test_pytorch_caches_are_updated_in_place(device):
    torch = pytest.importorskip("torch")
    q, k, v = torch.from_numpy(heads(3, 2, 1)).bfloat16()
    caches = torch.zeros(2, 2, 6, KV_HEADS, DIM, dtype=torch.bfloat16)
    version = caches._version
    out = flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)
    assert out.equal(v) and caches[:, :, :1].equal(torch.stack([k, v])) and not caches[:, :, 1:].any()
    assert caches._version > version


@pytest.mark.parametrize("places", [{}, dict(block_table=[[1], [2]]), dict(block_table=[[1], [2**30]])], ids=str)
def test_tokens_past_the_end_on_the_device_harm_no_other_item(device, places):
    caches, (q, k, v) = vkattn.zeros((2, 3, 4, KV_HEADS, DIM)), heads(3, 2, 3)
    tables = {name: to_device(table) for name, table in places.items()}
    flash.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=to_device([3, -2]), **tables)
    want, (first, second) = np.zeros(caches.shape, FP32), np.ravel(places.get("block_table", [0, 1]))
    want[:, first, 3] = k[0, 0], v[0, 0]
    if second < 3:
        want[:, second, 0] = k[1, 2], v[1, 2]
    assert np.array_equal(caches, want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(q=heads(2, 3)[..., :4]), rf"q has shape \(2, 3, {KV_HEADS}, 4\)"),
        (dict(q=heads(2, 3, count=3)), "heads must divide"),
        (dict(q=heads(2, 3).astype(FP16)), "convert them to one dtype"),
        (dict(block_table=[[0], [2]]), r"block_table\[1, 0\] is 2"),
        (dict(alibi_slopes=SLOPES), "alibi_slopes"),
    ],
)
def test_a_refused_call_leaves_caches_on_the_device_as_they_were(device, changes, message):
    caches, (q, k, v) = vkattn.zeros((2, 2, 8, KV_HEADS, DIM)), heads(3, 2, 3)
    valid = dict(q=q, k_cache=caches[0], v_cache=caches[1], k=k, v=v, cache_seqlens=2)
    with pytest.raises(vkattn.InvalidArgumentError, match=message):
        flash.flash_attn_with_kvcache(**valid | changes)
    assert not caches.numpy().any()


def test_refusals(device):
    q, k, v = heads(3, 2, 3)
    for function, arrays in (
        (flash.flash_attn_func, (q, k, v)),
        (flash.flash_attn_qkvpacked_func, (heads(2, 3, 3),)),
        (flash.flash_attn_varlen_func, (q[0], k[0], v[0], [0, 3], [0, 3], 3, 3)),
    ):
        with pytest.raises(vkattn.UnsupportedError, match="dropout_p is 0.1"):
            function(*arrays, 0.1)
    with pytest.raises(vkattn.InvalidArgumentError, match=r"kv has shape.*\[batch, tokens, 2, heads"):
        flash.flash_attn_kvpacked_func(q, heads(2, 3, 3))

    caches, cos = np.zeros((2, 2, 8, KV_HEADS, DIM), FP32), normal(8, 4)
    valid = dict(q=q, k_cache=caches[0], v_cache=caches[1], k=k, v=v, cache_seqlens=2)
    for changes, message in (
        (dict(cache_seqlens=[0, 6]), "cache_seqlens holds 6; each must be from 0 to 5"),
        (dict(cache_seqlens=None), "k is given without cache_seqlens"),
        (dict(v=None), "k is given without v"),
        (dict(rotary_cos=cos), "without rotary_sin"),
        (dict(rotary_cos=cos[:4], rotary_sin=cos[:4]), "has 4 positions; this cache needs 5"),
        (dict(rotary_cos=normal(8, 9), rotary_sin=normal(8, 9)), "turns 18 channels"),
        (dict(cache_batch_idx=[0, 2]), "cache_batch_idx holds 2"),
        (dict(cache_leftpad=[0, 3]), "cache_leftpad is past cache_seqlens"),
        (dict(cache_batch_idx=[0, 1], block_table=[[0], [1]]), "given with block_table"),
        (dict(block_table=[[0], [2]]), r"block_table\[1, 0\] is 2"),
        (dict(window_size=(None, 0)), "window_size is"),
        (dict(v_cache=np.broadcast_to(caches[1], caches[1].shape)), "v_cache is read-only"),
        (dict(alibi_slopes=SLOPES), "alibi_slopes"),
    ):
        with pytest.raises(vkattn.InvalidArgumentError, match=message):
            flash.flash_attn_with_kvcache(**valid | changes)
    assert not caches.any()
