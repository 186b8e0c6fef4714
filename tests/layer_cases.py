"""Views that lie among other values, to show that a layer reads and writes only their elements."""

import ml_dtypes
import numpy as np

import vkattn
from vkattn.reference import TOLERANCES, relative_error

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float16), BF16]
_FILLER = 777


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_close(got, want, dtype=None):
    got = got.numpy() if isinstance(got, vkattn.Tensor) else got
    assert relative_error(got, want) <= TOLERANCES[np.dtype(dtype or got.dtype)]


class Embedded:
    """`array` as the `view` of a larger tensor, whose axes lie in memory in `order`, with `margin` around each."""

    def __init__(self, array, device, margin, order=None):
        order = list(order or range(array.ndim))
        self._inside = tuple(slice(margin, margin + array.shape[axis]) for axis in order)
        self._before = np.full([array.shape[axis] + 2 * margin for axis in order], _FILLER, array.dtype)
        self._before[self._inside] = array.transpose(order)
        view = self._whole = vkattn.to_device(self._before, device)
        for place, axis in enumerate(order):
            view = view.narrow(place, margin, array.shape[axis])
        self.view = view.permute(*np.argsort(order).tolist())

    def surroundings_are_intact(self):
        after = self._whole.numpy()
        after[self._inside] = self._before[self._inside]
        return after.tobytes() == self._before.tobytes()


def kernels_of(device, call):
    with device.profile() as profile:
        result = call()
    return result, [record.kernel for record in profile.records]
