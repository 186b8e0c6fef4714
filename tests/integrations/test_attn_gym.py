"""Every mask and score function of the installed attn-gym, against eager FlexAttention."""

import functools
import inspect
import pkgutil

import pytest
from flex_cases import BATCH, HEADS, LENGTH, assert_close, blocks_of, eager, flex, integers, qkv, random, torch

import vkattn
from vkattn.core.expressions.tables import trace_with_tables
from vkattn.dtypes import BOOL, FLOAT32, INT32
from vkattn.integrations.torch import flex_attention

masks, mods = pytest.importorskip("attn_gym.masks"), pytest.importorskip("attn_gym.mods")
pytestmark = pytest.mark.once

OFFSETS = torch.tensor([0, 13, 14, 41, LENGTH])
TILE, TILES = 16, LENGTH // 16
TOP_TILES = random(BATCH, HEADS, TILES, TILES).topk(2).indices
TILE_SIZES = torch.tensor([16, 5, 16, 11])
GRAPH = integers(24, BATCH, LENGTH, LENGTH) == 0
PATHS = mods.shortest_path_edge_types(GRAPH, integers(5, BATCH, LENGTH, LENGTH), 3)


def made(function, *args, **kwargs):
    return pytest.param(functools.partial(function, *args, **kwargs), id=function.__name__.removeprefix("generate_"))


def rope_halves(size):
    return random(BATCH, HEADS, LENGTH, size, seed=3), random(BATCH, 1, LENGTH, size, seed=4)


def edge_bias(edges):
    return mods.generate_graphormer_edge_bias(random(HEADS, edges, 5), integers(5, 1, 1, 1, edges), PATHS[1])


MASKS = [
    made(masks.batchify_mask_mod, masks.causal_mask, 24),
    made(masks.generate_block_diffusion_mask, 32, 6),
    made(masks.generate_dilated_sliding_window, 20, 3),
    made(masks.generate_doc_mask_mod, masks.generate_prefix_lm_mask(4), OFFSETS),
    made(masks.generate_packed_causal_doc_mask_mod, OFFSETS),
    made(masks.generate_vision_cross_attention_mask_mod, torch.tensor([[0, 9], [5, 30], [30, 31], [40, 60]]), 16),
    made(masks.generate_global_sliding_window, 5, integers(12, LENGTH) == 0),
    made(masks.generate_jetspec_training_mask_mod, 10, 6),
    made(
        masks.generate_jetspec_tree_causal_mask_mod, 7, masks.build_tree_ancestor_matrix(torch.arange(64) // 3, "cpu")
    ),
    made(masks.generate_natten, 8, 8, 3, 5),
    made(masks.generate_tiled_natten, 8, 8, 3, 5, 2, 4),
    made(masks.generate_morton_natten, 8, 8, 3, 5),
    made(masks.generate_prefix_lm_mask, 19),
    made(masks.generate_shared_prefix_mask_mod, OFFSETS, torch.tensor([0, 0, 0, 2])),
    made(masks.generate_sliding_window, 11),
    made(masks.generate_sta_mask_mod_2d, (6, 9), (4, 6), (2, 3), 7),
    made(masks.generate_sta_mask_mod_3d, (3, 3, 6), (2, 2, 4), (1, 1, 2), 7),
    made(masks.generate_spatial_head_mask_mod, 4, 6, 10, 2, True, 8),
    made(masks.generate_temporal_head_mask_mod, 4, 6, 10, 2),
    made(masks.generate_vsa_mask_mod, TOP_TILES, TILE, TILE_SIZES),
    made(masks.vsa.generate_vsa_padding_mask_mod, TILE_SIZES, TILE),
]
SCORES = [
    made(mods.generate_activation_score_mod),
    made(mods.generate_alibi_bias, 16),
    made(mods.generate_graphormer_spatial_bias, random(HEADS, 6), mods.shortest_path_distances(GRAPH, 4)),
    made(mods.generate_graphormer_edge_bias, random(HEADS, 3, 5), *PATHS),
    made(mods.generate_mla_rope_score_mod, *rope_halves(4), HEADS, 0.5),
    made(mods.generate_sandwich_bias, HEADS, LENGTH),
    made(mods.generate_tanh_softcap, 2),
    made(mods.generate_tanh_softcap, 2, approx=True),
]
VSA_BLOCKS = [
    made(masks.create_vsa_block_mask, TOP_TILES, TILE, TILES),
    made(masks.create_vsa_block_mask, TOP_TILES, TILE, TILES, TILE_SIZES),
    made(masks.create_vsa_flash_block_mask, TOP_TILES, TILE, TILES, 8, TILE_SIZES),
]


def test_every_function_of_the_package_is_tried():
    kinds = (flex._mask_mod_signature, flex._score_mod_signature, flex.BlockMask)
    present = {
        function
        for package in (masks, mods)
        for module in pkgutil.iter_modules(package.__path__)
        for _, function in inspect.getmembers(getattr(package, module.name), inspect.isfunction)
        if function.__module__.startswith("attn_gym") and function.__annotations__.get("return") in kinds
    }
    tried = {case.values[0].func for case in MASKS + SCORES + VSA_BLOCKS}
    assert present == tried | {masks.causal.create_causal_block_mask_fast}


@pytest.mark.parametrize("make", MASKS)
def test_mask(make):
    inputs, mask_mod = qkv(), make()
    assert 0.02 < flex.create_mask(mask_mod, BATCH, HEADS, LENGTH, LENGTH, "cpu").float().mean() < 0.98
    blocks = blocks_of(mask_mod)
    assert_close(flex_attention(*inputs, block_mask=blocks, return_lse=True), eager(*inputs, block_mask=blocks))


@pytest.mark.parametrize("make", SCORES)
def test_score_function(make):
    inputs, score_mod = qkv(), make()
    want = eager(*inputs, score_mod)
    assert (want[0] - eager(*inputs)[0]).abs().max() > 0.1
    assert_close(flex_attention(*inputs, score_mod, return_lse=True), want)


@pytest.mark.parametrize("with_full_blocks", [True, False])
def test_the_causal_blocks(with_full_blocks):
    inputs = qkv()
    blocks = masks.causal.create_causal_block_mask_fast(None, None, LENGTH, LENGTH, "cpu", TILE, with_full_blocks)
    assert_close(flex_attention(*inputs, block_mask=blocks, return_lse=True), eager(*inputs, block_mask=blocks))


@pytest.mark.parametrize("make", VSA_BLOCKS)
def test_chosen_blocks(make):
    """Only their lists tell which tiles were chosen, so the reference gets the package's mask_mod for the same."""
    inputs, sizes = qkv(), TILE_SIZES if make.args[-1] is TILE_SIZES else None
    want = eager(*inputs, block_mask=blocks_of(masks.generate_vsa_mask_mod(TOP_TILES, TILE, sizes)))
    assert_close(flex_attention(*inputs, block_mask=make(), return_lse=True), want)


def test_a_long_dot_product_is_refused_and_runs_as_a_wider_head():
    (q, k, v), (q_rope, k_rope) = qkv(), rope_halves(64)
    score_mod = mods.generate_mla_rope_score_mod(q_rope, k_rope, HEADS, 0.125)
    with pytest.raises(vkattn.UnsupportedError, match="too long"):
        flex_attention(q, k, v, score_mod, scale=0.125)
    wide = torch.cat([q, q_rope], 3), torch.cat([k, k_rope.expand_as(q_rope)], 3)
    assert_close(flex_attention(*wide, v, scale=0.125), eager(q, k, v, score_mod, scale=0.125)[0])


@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (lambda size: {"score_mod": mods.generate_mla_rope_score_mod(*rope_halves(size), HEADS, 0.5)}, 20),
        (lambda size: {"mask_mod": masks.generate_vsa_mask_mod(integers(4, 1, 1, 4, size), TILE)}, 31),
        (lambda size: {"mask_mod": masks.generate_vsa_mask_mod(integers(4, 1, 1, 4, size), TILE, TILE_SIZES)}, 29),
        (lambda size: {"score_mod": edge_bias(size)}, 7),
    ],
)
def test_the_sizes_that_the_manual_gives_are_the_largest(make, largest):
    ((name, function),) = make(largest).items()
    score, result = ([FLOAT32], FLOAT32) if name == "score_mod" else ([], BOOL)
    assert trace_with_tables(name, function, [*score, *[INT32] * 4], result).tables
    with pytest.raises(vkattn.UnsupportedError, match=r"too long|too many arrays"):
        vkattn.attention(*qkv(), **make(largest + 1))
