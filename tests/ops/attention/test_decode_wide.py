"""The form of `decode` for wide heads. A software driver only takes it when told to."""

from contextlib import contextmanager

import numpy as np
import pytest
from attention_cases import BF16, FP16, assert_close, check, every_option, normal, on_gpu, paged, qkv, run
from made_up_devices import H100

import vkattn
from vkattn import reference
from vkattn.core import tuning
from vkattn.core.arrays import is_first_columns
from vkattn.core.matrices import matrix_shape
from vkattn.core.tensor import Tensor
from vkattn.ops.attention import routing
from vkattn.ops.attention.plan import wide

pytestmark = pytest.mark.once


@contextmanager
def kernels_of(device):
    """Collects the kernels of this form that the block dispatches."""
    kernels, dispatch = [], vkattn.Device.dispatch

    def keep(self, it):
        if it.kernel.module.name.startswith("decode.wide"):
            kernels.append(it.kernel)
        dispatch(self, it)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vkattn.Device, "dispatch", keep)
        yield kernels


@contextmanager
def on_wide(device, subgroups, row_tiles, key_tiles, *, reads_k_once, dtype=FP16):
    """Runs the block on one tiling, whatever the head size. Narrow heads compile quickly."""
    capabilities = device.capabilities
    shape = matrix_shape(capabilities, dtype.name)
    if shape is None or not wide.suits(capabilities, shape):
        pytest.skip(f"no square cooperative matrices of {dtype.name}")

    def only(capabilities, route, heads, matrices):
        return [wide.tiling(capabilities, heads, shape, subgroups, row_tiles, key_tiles)]

    with pytest.MonkeyPatch.context() as patch, kernels_of(device) as kernels:
        patch.setattr(routing, "fitting_tilings", only)
        patch.setattr("vkattn.core.self_test.passes", lambda *_: True)
        tuning.plans(device).clear()
        try:
            yield key_tiles * shape.k
        finally:
            tuning.plans(device).clear()
    assert {bool(kernel.constants["VALUES_IN_KEYS"]) for kernel in kernels} == {reads_k_once}


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("is_view", [True, False])
def test_both_sides_of_its_tiles(device, dtype, is_view):
    with on_wide(device, 2, 2, 2, reads_k_once=is_view, dtype=dtype) as tile:
        for keys in (1, *(n * tile + edge for n in (1, 3) for edge in (-1, 0, 1))):
            q, k, v = qkv(batch=2, heads=38, kv_heads=2, queries=1, keys=keys, dim=40, value_dim=32, dtype=dtype)
            check(device, "decode", q, k, k[..., :32] if is_view else v)


@pytest.mark.parametrize(("dim", "value_dim"), [(21, 13), (11, 37)])
def test_every_option_with_odd_sizes_and_split_keys(device, dim, value_dim):
    q, k, v = qkv(batch=2, heads=3, kv_heads=1, queries=2, keys=600, dim=dim, value_dim=value_dim)
    k[0, :, 77:] = v[0, :, 77:] = np.nan
    is_view = value_dim < dim
    options = {"kv_lens": [77, 600], **every_option(2, 3, 2, 600)}
    with on_wide(device, 2, 1, 1, reads_k_once=is_view):
        check(device, "decode", q, k, k[..., :value_dim] if is_view else v, **options)


def test_a_view_of_a_pool_that_is_bound_in_parts(make_device):
    device = make_device(limits={"buffer_range": 2**15})
    q, k, _ = qkv(batch=2, heads=4, kv_heads=1, queries=2, keys=640, dim=24)
    pool, _, table = paged(k, k, 16)
    pool = vkattn.to_device(pool, device)
    options = {"kv_lens": [640, 333], "causal": True}
    with on_wide(device, 2, 1, 1, reads_k_once=True):
        got, _ = run(device, "decode", q, pool, pool[..., :16], block_table=table, **options)
    assert_close(got, reference.attention(q, k, k[..., :16], **options))


def test_packed_sequences_with_a_mask_mod(device):
    queries, keys = [0, 1, 1, 4, 5], [0, 90, 95, 700, 719]
    q, k = normal(5, 4, 24, dtype=FP16), normal(719, 1, 24, dtype=FP16)
    options = {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx < 20) | ((kv_idx > 70) & (kv_idx % 3 == h))}
    with on_wide(device, 2, 1, 2, reads_k_once=True):
        got = vkattn.attention_varlen(q, k, k[..., :16], queries, keys, **options, kernel="decode", device=device)
    assert_close(got, reference.attention_varlen(q, k, k[..., :16], queries, keys, **options))


@pytest.mark.parametrize("stored", ["q8_0", on_gpu("q4_0")])
def test_quantized_cache(device, stored):
    """Against the same codes read by `portable`, so that only this kernel's rounding shows."""
    q, k, v = qkv(heads=4, kv_heads=1, queries=1, keys=150, dim=64, value_dim=32)
    cache = vkattn.KVCache(1, 1, 64, value_dim=32, dtype=stored, device=device)
    cache.append(k, v)
    want = cache.attend(q.astype(np.float32), kernel="portable")
    with on_wide(device, 4, 1, 1, reads_k_once=False):
        assert_close(cache.attend(q), want)


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), on_gpu(128, 1), on_gpu(128, 3)])
def test_mla_as_planned(device, heads, queries):
    """With the planner's own tiles, and so after the self-test."""
    q, k, _ = qkv(heads=heads, kv_heads=1, queries=queries, keys=70, dim=576)
    resident_q, resident_k = (vkattn.to_device(array, device) for array in (q, k))
    key, choices = routing.candidates(resident_q, resident_k, resident_k[..., :512])
    choice = next((choice for choice in choices if "SUBGROUP" in choice), None)
    if choice is None:
        pytest.skip("no square cooperative matrices")
    with tuning.trying(device, key, choice), kernels_of(device) as kernels:
        got = vkattn.attention(q, k, k[..., :512], causal=True, device=device)
    assert kernels[-1].constants["VALUES_IN_KEYS"]
    assert_close(got, reference.attention(q, k, k[..., :512], causal=True))


@pytest.mark.parametrize(
    ("heads", "queries", "dim", "value_dim"),
    [(16, 1, 576, 512), (128, 1, 576, 512), (128, 4, 576, 512), (8, 1, 256, 256)],
)
def test_a_gpu_takes_it_unless_there_is_a_score_mod(pretend, heads, queries, dim, value_dim):
    device = pretend(H100)
    q, k = Tensor.empty(device, (16, heads, queries, dim), FP16), Tensor.empty(device, (16, 1, 4096, dim), FP16)
    for score_mod in (None, lambda score, b, h, q_idx, kv_idx: 2 * score):
        with kernels_of(device) as kernels:
            vkattn.attention(q, k, k[..., :value_dim], score_mod=score_mod)
        assert bool(kernels) == (score_mod is None)


def test_only_the_first_columns_count_as_k(device):
    host = normal(2, 3, 3, 8)
    for k in (host, vkattn.to_device(host, device)):
        assert is_first_columns(k, k) and is_first_columns(k[..., :5], k)
        for other in (k[..., 1:6], k[..., ::2], k.swapaxes(1, 2), k[::-1], k.copy()):
            assert not is_first_columns(other, k)
        assert not is_first_columns(k, k[..., :5])
