"""When the keys of a fused call are shared among workgroups."""

import dataclasses

import pytest
from made_up_devices import H100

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
