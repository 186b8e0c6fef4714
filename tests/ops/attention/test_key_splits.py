"""When the keys of a fused call are shared among workgroups."""

import dataclasses
import math

import pytest
from made_up_devices import H100

import vkattn
from vkattn.dtypes import FLOAT16
from vkattn.ops.attention.plan.portable import decode_tiling
from vkattn.ops.attention.plan.splits import key_splits
from vkattn.ops.attention.plan.tiling import Heads

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("workgroups", "keys", "splits"),
    [(8, 400, 1), (8, 512, 8), (8, 4096, 33), (64, 4096, 4), (128, 4096, 1), (128, 8192, 2)],
)
def test_a_device_that_is_already_busy_splits_only_many_keys(workgroups, keys, splits):
    tiling = decode_tiling(Heads(128, 128, FLOAT16, FLOAT16, 4), 128, 4, 4, resident=2)
    tiling = dataclasses.replace(tiling, uses_matrix_units=True)
    assert key_splits(H100, tiling, workgroups, keys) == splits


@pytest.fixture
def h100(pretend):
    """With a real one's submissions, so that no call here is cut for the watchdog."""
    return pretend(dataclasses.replace(H100, limits=dataclasses.replace(H100.limits, submission_work=10**13)))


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
    "options", [{"kv_lens": [100]}, {"mask_mod": lambda b, h, i, j: j < 100}, {"causal": True, "q_offset": 0}]
)
def test_keys_that_may_be_hidden_do_not_count_towards_more_waves(h100, options):
    assert prefill_workgroups(h100, 9, 1024, 16384, **options)[-1] == 72
