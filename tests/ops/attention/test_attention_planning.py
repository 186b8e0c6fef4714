"""No plan exceeds a limit. Whole calls run on made-up devices, whose back end only checks what it is given."""

import dataclasses
import itertools
import math

import pytest
from attention_cases import BF16, FP16, FP32
from cache_cases import DTYPES
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from made_up_devices import DEVICES, H100, PROFILES

import vkattn
from vkattn.core.matrices import FragmentLayout, FragmentLayouts, matrix_shape, matrix_subgroup_size
from vkattn.core.tensor import Tensor
from vkattn.dtypes import BOOL, INT32
from vkattn.ops.attention.plan import coopmat, portable
from vkattn.ops.attention.plan.routes import has_matrices_for
from vkattn.ops.attention.plan.tiling import Heads, row_class
from vkattn.runtime.capabilities import MatrixShape

pytestmark = pytest.mark.once
each_device = pytest.mark.parametrize("capabilities", DEVICES, ids=lambda capabilities: capabilities.name)

head_sizes = st.integers(1, 576) | st.sampled_from([64, 128, 256, 512, 576])
floats = st.sampled_from([FP32, FP16, BF16])


def up_to(bits):
    """As many small numbers as large ones."""
    return st.integers(0, bits).flatmap(lambda bit: st.integers(2**bit // 2 + 1, 2**bit))


def assume_storable(device, *shapes):
    assume(all(4 * math.prod(shape) <= device.capabilities.limits.allocation_bytes for shape in shapes))


@each_device
def test_attention_stays_within_the_limits(pretend, capabilities):
    device = pretend(capabilities)

    @settings(max_examples=40)
    @given(up_to(17), up_to(6), up_to(7), up_to(15), up_to(24), head_sizes, head_sizes, floats, st.data())
    def examples(batch, kv_heads, group, queries, keys, dim, value_dim, dtype, data):
        heads = kv_heads * group
        while batch * heads * max(queries, 64) * max(keys, 64) * (dim + value_dim + 64) > 2**40:  # few dispatches
            batch, queries, keys = (max(size // 4, 1) for size in (batch, queries, keys))
        options = {"causal": data.draw(st.booleans()), "window": data.draw(st.none() | st.tuples(up_to(12), up_to(4)))}
        outer = (batch, kv_heads, keys)
        if page_size := data.draw(st.sampled_from([0, 0, 16, 256])):
            pages = -(-keys // page_size)
            outer, keys = (batch * pages, kv_heads, page_size), pages * page_size
            options["block_table"] = Tensor.empty(device, (batch, pages), INT32)
            options["kv_lens"] = Tensor.empty(device, (batch,), INT32)
        shapes = [(batch, heads, queries, dim), (*outer, dim), (*outer, value_dim)]
        assume_storable(device, *shapes, (batch, heads, queries, value_dim))
        if data.draw(st.booleans()) and batch * queries * keys <= 2**29:
            options["mask"] = Tensor.empty(device, (batch, 1, queries, keys), data.draw(floats | st.just(BOOL)))
        if data.draw(st.booleans()):
            shapes, options["layout"] = [(a, c, b, d) for a, b, c, d in shapes], "bshd"
        kernel = data.draw(st.sampled_from(["auto", "auto", "portable", "decode"]))
        vkattn.attention(*(Tensor.empty(device, shape, dtype) for shape in shapes), kernel=kernel, **options)

    examples()
    assert len(device.dispatcher.kernels) > 10


@each_device
def test_a_cache_stays_within_the_limits(pretend, capabilities):
    device = pretend(capabilities)

    @settings(max_examples=25)
    @given(up_to(17), up_to(5), up_to(20), up_to(6), head_sizes, head_sizes, st.sampled_from(DTYPES), floats)
    def examples(batch, kv_heads, tokens, queries, dim, value_dim, dtype, q_dtype):
        while batch * kv_heads * max(2 * tokens, 256) * (max(dim, value_dim) + 32) > 2**29:
            batch, tokens = (max(size // 4, 1) for size in (batch, tokens))
        cache = vkattn.KVCache(batch, kv_heads, dim, value_dim=value_dim, dtype=dtype, device=device)
        cache.append(*(Tensor.empty(device, (batch, kv_heads, tokens, size), q_dtype) for size in (dim, value_dim)))
        cache.attend(Tensor.empty(device, (batch, 4 * kv_heads, queries, dim), q_dtype))

    examples()
    assert len(device.dispatcher.kernels) > 10


@each_device
def test_every_head_size_has_tiles(capabilities):
    for dim in (*range(1, 576, 23), 576):
        for value_dim, rows in ((dim, 1), (576, 8), (1, 300)):
            for route, tilings in (("portable", portable.portable_tilings), ("decode", portable.decode_tilings)):
                heads = Heads(dim, value_dim, FP32, FP32, row_class(route, rows))
                assert any(tiling.fits(capabilities, heads) for tiling in tilings(capabilities, heads)), (route, heads)


@pytest.mark.parametrize("dim", [64, 80, 128])
def test_common_heads_run_on_the_matrix_units(pretend, dim):
    for capabilities in DEVICES:
        device = pretend(capabilities)
        vkattn.attention(*[Tensor.empty(device, (1, 8, 512, dim), FP16)] * 3)
        shaders = {kernel.module.name for kernel in device.dispatcher.kernels}
        expected = has_matrices_for(capabilities, FP16, FP16) and "Intel" not in capabilities.name
        assert any(name.startswith("coopmat.fp16") for name in shaders) == expected, capabilities.name


def test_matrix_units_that_do_not_pay_can_be_asked_for(pretend):
    device = pretend(PROFILES["arc-b580"])
    vkattn.attention(*[Tensor.empty(device, (1, 8, 512, 64), FP16)] * 3, kernel="coopmat")
    assert "coopmat.fp16.plain" in {kernel.module.name for kernel in device.dispatcher.kernels}


@pytest.mark.parametrize(
    ("capabilities", "results", "decode_rows", "decode_keys"),
    [
        (H100, 64, 8, 4),
        (PROFILES["rdna2"], 64, 8, 4),
        (PROFILES["adreno-750"], 32, 8, 1),
        (PROFILES["apple-m1"], 32, 4, 2),
        (PROFILES["arc-b580"], 16, 4, 1),
    ],
)
def test_what_an_invocation_holds_follows_its_registers(capabilities, results, decode_rows, decode_keys):
    prefill = next(portable.portable_tilings(capabilities, Heads(128, 128, FP16, FP16, 128)))
    decode = next(portable.decode_tilings(capabilities, Heads(128, 128, FP16, FP16, 8)))
    assert prefill.rows * prefill.columns == results * prefill.threads
    assert (decode.rows, decode.keys * decode.constants["THREADS_PER_KEY"] / decode.threads) == (
        decode_rows,
        decode_keys,
    )


@settings(max_examples=150)
@given(
    sizes=st.tuples(*[st.sampled_from([4, 8, 16, 32, 64])] * 3),
    subgroup=st.sampled_from([4, 8, 16, 32, 64, 128]),
    shared_bytes=st.sampled_from([16384, 32768, 65536]),
    dims=st.tuples(head_sizes, head_sizes),
    rows=st.sampled_from([32, 128]),
    data=st.data(),
)
def test_tiles_suit_any_matrix_shape_and_fragment_layout(sizes, subgroup, shared_bytes, dims, rows, data):
    capabilities = dataclasses.replace(
        H100,
        subgroup_size=subgroup,
        subgroup_size_range=(subgroup, subgroup),
        matrix_shapes=(MatrixShape(*sizes, "float16"),),
        limits=dataclasses.replace(H100.limits, shared_bytes=shared_bytes),
    )
    shape = matrix_shape(capabilities, "float16")
    assume(shape is not None)
    bits, lane_bits = data.draw(st.permutations(range(int(math.log2(shape.m * shape.n))))), int(math.log2(subgroup))
    layout = data.draw(st.sampled_from([None, FragmentLayout(tuple(bits[:lane_bits]), tuple(bits[lane_bits:]))]))
    heads = Heads(*dims, FP16, FP16, rows)
    for tiling in itertools.islice(
        coopmat.tilings(capabilities, heads, shape, FragmentLayouts(layout, None, layout)), 8
    ):
        subgroups, spare = divmod(tiling.threads, matrix_subgroup_size(capabilities))
        assert not (spare or tiling.rows % (subgroups * shape.m) or tiling.keys % shape.k or tiling.columns % shape.n)
        assert all(0 <= value < 2**32 for value in tiling.constants.values())  # each is one 32-bit word
