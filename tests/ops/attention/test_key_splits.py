"""When the keys of a fused call are shared among workgroups."""

import dataclasses
import math

import numpy as np
import pytest
from made_up_devices import H100

import vkattn
from vkattn.dtypes import FLOAT16
from vkattn.ops.attention.plan.portable import decode_tiling
from vkattn.ops.attention.plan.splits import blocks_in_full_waves, key_splits, splits_in_waves
from vkattn.ops.attention.plan.tiling import Heads

pytestmark = pytest.mark.once


def matrix_tiling(resident, deals_splits):
    tiling = decode_tiling(Heads(128, 128, FLOAT16, FLOAT16, 4), 128, 4, 4, resident=resident)
    return dataclasses.replace(tiling, uses_matrix_units=True, deals_splits=deals_splits)


@pytest.mark.parametrize(
    ("workgroups", "keys", "splits"),
    [(8, 400, 1), (8, 512, 8), (8, 4096, 33), (64, 4096, 4), (128, 4096, 1), (128, 8192, 2)],
)
def test_a_device_that_is_already_busy_splits_only_many_keys(workgroups, keys, splits):
    assert key_splits(H100, matrix_tiling(resident=2, deals_splits=True), workgroups, keys) == splits


def h100_with(submission_work=10**13, **limits):
    """By default with a real one's submissions, so that no call here is cut for the watchdog."""
    return dataclasses.replace(H100, limits=dataclasses.replace(H100.limits, submission_work=submission_work, **limits))


@pytest.fixture
def h100(pretend):
    return pretend(h100_with())


def prefill_workgroups(device, heads, queries, keys, **options):
    """Of each dispatch of the fused kernel at D 128, where a workgroup has 128 rows and an H100's wave is 132."""
    dispatches = []
    device.dispatcher.dispatch = dispatches.append
    q, k = (vkattn.empty((1, heads, length, 128), "float16", device) for length in (queries, keys))
    vkattn.attention(q, k, k, **options)
    return [math.prod(each.groups) for each in dispatches if "BLOCK_ROWS" in each.kernel.constants]


@pytest.mark.parametrize(
    ("heads", "keys", "splits"),
    [
        (6, 4608, 2),
        (6, 16384, 5),
        (9, 2048, 1),
        (9, 16384, 5),
        (10, 4608, 3),
        (12, 4608, 1),
        (12, 16384, 4),
        (14, 16384, 1),
    ],
)
def test_prefill_fills_a_few_waves_where_that_beats_a_partly_idle_one(h100, heads, keys, splits):
    assert prefill_workgroups(h100, heads, 1024, keys) == [heads * 8 * splits]


def test_a_last_wave_that_is_over_half_full_is_split_too(h100):
    assert prefill_workgroups(h100, 24, 4608, 4608) == [6 * 132, 72 * 3]


@pytest.mark.parametrize(
    ("options", "splits"),
    [
        ({"causal": True}, 5),
        ({"causal": True, "q_offset": 15360}, 5),
        ({"causal": True, "q_offset": 0}, 1),
        ({"window": (100, None)}, 1),
        ({"kv_lens": [100]}, 1),
        ({"mask": np.arange(16384) < 100}, 1),
        ({"mask_mod": lambda b, h, i, j: j < 100}, 1),
    ],
)
def test_only_keys_that_are_known_to_be_seen_count_towards_more_waves(h100, options, splits):
    assert prefill_workgroups(h100, 9, 1024, 16384, **options)[-1] == 72 * splits


def test_an_offset_on_the_device_may_hide_any_keys(h100):
    offset = vkattn.empty((1,), "int32", h100)
    assert prefill_workgroups(h100, 9, 1024, 16384, window=(100, None), q_offset=offset) == [72]


def test_the_last_causal_query_sees_the_keys_of_the_others(h100):
    assert prefill_workgroups(h100, 2, 4608, 4608, causal=True) == [72 * 3]


def test_lengths_make_no_waves(h100):
    assert prefill_workgroups(h100, 24, 4608, 4608, kv_lens=[100]) == [24 * 36]


def test_keys_in_several_pieces_keep_their_last_wave(pretend):
    device = pretend(h100_with(buffer_range=2**25))
    assert prefill_workgroups(device, 1, 144 * 128, 200_000) == [144, 144]


def test_decode_has_one_plan_at_every_offset(h100):
    dispatches = []
    h100.dispatcher.dispatch = dispatches.append
    q, k = (vkattn.empty(shape, "float16", h100) for shape in ((1, 40, 1, 128), (1, 8, 32768, 128)))
    for offset in range(0, 32768, 512):
        vkattn.attention(q, k, k, causal=True, q_offset=offset)
    assert len(dispatches) == 64 and len({(each.kernel, each.groups) for each in dispatches}) == 1


@pytest.mark.parametrize("limit", [{"submission_work": 10**11}, {"buffer_range": 2**24}], ids=str)
def test_a_call_that_a_limit_cuts_keeps_its_last_wave(pretend, limit):
    assert sum(prefill_workgroups(pretend(h100_with(**limit)), 24, 4608, 4608)) == 24 * 36


def test_no_last_wave_is_cut_from_blocks_that_would_be_split_themselves():
    tiling = matrix_tiling(resident=1, deals_splits=False)
    assert blocks_in_full_waves(H100, tiling, 3, 66, 16384) == 2
    assert blocks_in_full_waves(H100, tiling, 2, 88, 16384) == 2


@pytest.mark.parametrize(
    ("resident", "decodes", "workgroups", "splits"), [(2, False, 144, 5), (2, True, 144, 1), (3, False, 240, 1)]
)
def test_more_waves_are_not_for_decode_nor_for_compute_units_with_room(resident, decodes, workgroups, splits):
    assert splits_in_waves(H100, matrix_tiling(resident, decodes), workgroups, 16384, 1) == splits
