"""The forms of `coopmat` that only some devices or some calls get, run on whatever matrix units there are."""

import dataclasses

import numpy as np
import pytest
from attention_cases import BF16, FP16, assert_close, check, is_software, normal, on_gpu, qkv
from device_features import needs
from made_up_devices import H100

import vkattn
from vkattn import reference
from vkattn.core import matrix_order
from vkattn.core.matrices import FragmentLayout, FragmentLayouts, matrix_shape
from vkattn.ops.attention import fused
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.plan import coopmat
from vkattn.ops.attention.plan.splits import key_splits
from vkattn.ops.attention.plan.tiling import Heads
from vkattn.runtime.capabilities import MatrixShape
from vkattn.runtime.vendors import AMD

pytestmark = pytest.mark.once
UNKNOWN = FragmentLayouts(None, None, None)


def tiling_for(device, q, v, keys, layouts=None, vendor_id=None, transposed=False):
    shape = matrix_shape(device.capabilities, q.dtype.name)
    if shape is None:
        pytest.skip(f"no cooperative matrices of {q.dtype.name}")
    capabilities = dataclasses.replace(device.capabilities, vendor_id=vendor_id or device.capabilities.vendor_id)
    heads = Heads(q.shape[3], v.shape[3], q.dtype, q.dtype, 128)
    subgroups = 1 if is_software(device) else 4
    columns = -(-v.shape[3] // shape.n) * shape.n
    layouts = layouts or matrix_order.probe(device, shape)
    return coopmat.tiling(capabilities, heads, shape, layouts, subgroups, 1, keys, columns, transposed)


def check_tiling(device, tiling, q, k, v, bias=None, mask=None, causal=False):
    """Returns the kernels that ran."""
    shape = (*q.shape[:3], v.shape[3])
    arrays = (vkattn.to_device(each, device) for each in (q, k, v, np.full(shape, np.nan, q.dtype)))
    mask = None if mask is None else mask.broadcast_to((*q.shape[:3], k.shape[2]))
    call = AttentionCall(device, *arrays, scale=0.3, causal=causal, bias=bias, mask=mask)
    with device.profile() as profile, device.operation():
        fused.run_fused(call, tiling)
    bias, mask = (None if term is None else term.numpy() for term in (bias, mask))
    assert_close(call.out.numpy(), reference.attention(q, k, v, scale=0.3, causal=causal, bias=bias, mask=mask))
    return [record.kernel for record in profile.records]


@pytest.mark.parametrize("transposed", [False, True])
def test_values_staged_by_column_and_transposed_products(device, transposed):
    q, k, v = qkv(queries=70, keys=150, dim=8, value_dim=16)
    tiling = tiling_for(device, q, v, 16 if is_software(device) else 64, UNKNOWN, AMD, transposed)
    assert tiling.constants["VALUES_BY_COLUMN"] and tiling.shader.endswith(".transposed") == transposed
    check_tiling(device, tiling, q, k, v, causal=True)


def test_accumulators_like_b_operands_stay_in_registers_once_transposed():
    by_column, by_row = FragmentLayout((0, 1, 2, 3, 7), (4, 5, 6)), FragmentLayout((4, 5, 6, 7, 3), (0, 1, 2))
    shape, rdna4 = MatrixShape(16, 16, 16, "float16"), FragmentLayouts(a=by_row, b=by_column, acc=by_column)
    assert not coopmat.works_in_registers(shape, rdna4)
    assert rdna4.transposed(16) == FragmentLayouts(a=by_row, b=by_column, acc=by_row)
    assert coopmat.works_in_registers(shape, rdna4.transposed(16))


@pytest.mark.parametrize("layouts", [None, UNKNOWN])
@pytest.mark.parametrize(("keys", "first"), [(200, 0), (197, 3), on_gpu(64, 8), on_gpu(193, 0), on_gpu(1, 1)])
@pytest.mark.parametrize("dtype", [FP16, on_gpu(BF16)])
def test_a_bias_is_fetched_in_runs_at_any_alignment(device, dtype, keys, first, layouts):
    q, k, v = qkv(heads=2, kv_heads=1, queries=9, keys=keys, dtype=dtype)
    terms = 3 * normal(1, 2, 9, first + keys)
    terms[..., :first], terms[0, 0, 1, first + 1 :: 3] = np.nan, -np.inf
    bias = vkattn.to_device(terms.astype(dtype), device)[..., first:]
    if is_software(device) and layouts is None:  # a lane has a column, so a run of 8 needs a tile of 64
        if first:
            pytest.skip("one such tile is enough to compile")
        tiling = tiling_for(device, q, v, 64)
        tiling = dataclasses.replace(tiling, own_constants={**tiling.own_constants, "HAS_FAST_PATH": False})
    else:
        tiling = tiling_for(device, q, v, 16 if is_software(device) else 64, layouts)
    assert tiling.constants["KEY_ORDER"]
    check_tiling(device, tiling, q, k, v, bias=bias)


def test_only_a_call_with_no_options_gets_the_plain_variant(device):
    q, k, v = qkv()
    tiling = tiling_for(device, q, v, 16)
    assert check_tiling(device, tiling, q, k, v, causal=True) == ["coopmat.fp16.plain"]
    assert check_tiling(device, tiling, q[..., :7], k[..., :7], v) == ["coopmat.fp16"]


def test_the_last_wave_splits_its_keys(device):
    """One block more than the device runs at once."""
    q, _, v = qkv()
    tiling = tiling_for(device, q, v, 16)
    tiling = dataclasses.replace(tiling, resident=max(tiling.resident * (not is_software(device)), 3))
    blocks = device.capabilities.compute_units * tiling.resident + 1
    q, k, v = qkv(heads=1, queries=blocks * tiling.rows - 3, keys=2600)
    kernels = check_tiling(device, tiling, q, k, v)
    assert [name.split(".")[0] for name in kernels] == ["coopmat", "coopmat", "merge"]


@pytest.mark.parametrize("causal", [False, True])
def test_a_partly_idle_wave_becomes_several_full_ones(device, monkeypatch, causal):
    """Two blocks of rows on three compute units take three splits each."""
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, compute_units=3))
    q, _, v = qkv()
    tiling = dataclasses.replace(tiling_for(device, q, v, 16), resident=1)
    q, k, v = qkv(heads=1, queries=2 * tiling.rows - 3, keys=3500)
    assert key_splits(device.capabilities, tiling, 2, 3500) == 1
    kernels = check_tiling(device, tiling, q, k, v, causal=causal)
    assert [name.split(".")[0] for name in kernels] == ["coopmat", "merge"]


def test_a_tile_of_three_matrices_under_a_classified_mask(device):
    """As a GPU's 48 keys, it is no power of two, and rows of the mask start anywhere in a vector."""
    q, k, v = qkv(heads=2, kv_heads=1, queries=70, keys=437)
    tiling = tiling_for(device, q, v, 24 if is_software(device) else 48)
    mask = abs(np.arange(437) - 6 * np.arange(70)[:, None]) < 130
    assert check_tiling(device, tiling, q, k, v, mask=vkattn.to_device(mask, device))[0] == "classify_mask"


FEW_KEYS = [(1, 300, 300), (12, 400, 77), (24, 197, 197)]  # items, queries, keys


@pytest.mark.parametrize(
    ("sizes", "tile"), [*zip(FEW_KEYS, [(64, 32), (128, 32), (128, 48)], strict=True), ((24, 1000, 1000), (128, 64))]
)
def test_a_large_gpu_gives_calls_on_few_keys_smaller_tiles(pretend, sizes, tile):
    device, (batch, queries, keys) = pretend(H100), sizes
    q, k = (vkattn.empty((batch, 4, length, 64), FP16, device) for length in (queries, keys))
    vkattn.attention(q, k, k)
    (kernel,) = device.dispatcher.kernels
    assert (kernel.constants["BLOCK_ROWS"], kernel.constants["TILE_KEYS"]) == tile


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 128, 256])
@pytest.mark.parametrize(("batch", "queries", "keys"), FEW_KEYS)
def test_the_tiles_of_calls_on_few_keys(device, dim, batch, queries, keys):
    needs(device, "cooperative_matrix")
    arrays = qkv(batch=batch, heads=4, kv_heads=2, queries=queries, keys=keys, dim=dim)
    for causal in (False, True):
        check(device, "coopmat", *arrays, causal=causal)
