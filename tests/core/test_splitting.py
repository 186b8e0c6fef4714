"""The splitter that attention, the merge, the cache's write and copies share."""

import numpy as np
import pytest

from vkattn.core.splitting import split
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT32

pytestmark = pytest.mark.once


def test_parts_cover_the_work_once_and_keep_to_the_units():
    def axis_over_limit(part):
        return next((axis for axis, most in enumerate((2, 16)) if part.shape[axis] > most), None)

    covered = np.zeros((5, 70), int)
    for (row, column), (rows, columns), _ in split(covered.shape, [], axis_over_limit, units=(1, 8)):
        assert rows <= 2 and columns <= 16 and column % 8 == 0
        covered[row : row + rows, column : column + columns] += 1
    assert (covered == 1).all()


def test_views_can_be_bound_and_shared_elements_follow_their_group(make_device):
    device = make_device(limits={"buffer_range": 16384})
    q, k = (Tensor.empty(device, (heads, 2048), FLOAT32) for heads in (6, 2))
    parts = list(split((6,), [(q, (0,)), (k, (0,))], lambda part: None, units=(3,)))
    assert [(part.of(q).offset, part.of(k).offset) for part in parts] == [(h * 2048, h // 3 * 2048) for h in range(6)]
    assert all(part.of(q).shape == part.of(k).shape == (1, 2048) for part in parts)
