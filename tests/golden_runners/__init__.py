"""Loads golden files, guards the kernels' outputs and compares them. Each family's module lists its `RUNNERS`."""

import importlib
import itertools
import json
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vkattn.core.arrays import to_device
from vkattn.core.tensor import dense_strides

GOLDENS = Path(__file__).parent.parent / "goldens"
# A multiple of every device's binding alignment.
GUARD_BYTES = 256
# NaN as fp32 and as fp16, so that an element that is never written fails too.
GUARD_WORD = 0x7FDA7FDA


class Mode(NamedTuple):
    precision: str
    path: str
    specialize: bool

    def __str__(self):
        return f"{self.precision}-{self.path}-{'specialized' if self.specialize else 'pushed'}"


@dataclass(frozen=True)
class Runner:
    """`run(trial)` returns each of the case's outputs by name, as a NumPy array or a Tensor."""

    run: Callable
    # Each precision, and the key of its tolerance in the file.
    precisions: dict = field(default_factory=lambda: {"fp32": "fp32"})
    paths: tuple = ("buffer",)
    # The device features without which a mode does not apply.
    features: Callable = lambda mode: ()
    # The precisions that also run with their sizes baked in, if not all: each case is then a pipeline to compile.
    specialized: tuple = ()
    # Whether those modes are marked `once`, to keep the other configurations short.
    specialized_once: bool = False

    def modes(self):
        modes = [Mode(*mode) for mode in itertools.product(self.precisions, self.paths, (False, True))]
        specialized = self.specialized or self.precisions
        return [mode for mode in modes if not mode.specialize or mode.precision in specialized]


class Case:
    """One golden file: `case["query"]` is an array, and `case.params` the scalars."""

    def __init__(self, path):
        with np.load(path, allow_pickle=False) as file:
            self.arrays = dict(file)
        self.meta = json.loads(str(self.arrays.pop("meta")))
        self.kernel, self.params = self.meta["kernel"], self.meta["params"]

    def __getitem__(self, name):
        return self.arrays[name]

    def __contains__(self, name):
        return name in self.arrays


class Trial:
    """One case in one mode on one device."""

    def __init__(self, device, case, mode):
        self.device, self.case, self.params, self.mode = device, case, case.params, mode
        self._guarded = []

    def guarded(self, shape, dtype, contents=None):
        """A dense Tensor between guard words, holding `contents` or else more guard words."""
        dtype = np.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        before = np.full(2 * GUARD_BYTES // 4 + -(-nbytes // 4), GUARD_WORD, np.uint32).view(np.uint8)
        if contents is not None:
            before[GUARD_BYTES:][:nbytes] = np.ascontiguousarray(contents, dtype).reshape(-1).view(np.uint8)
        whole = to_device(before.view(dtype), self.device)
        self._guarded.append((whole, before, nbytes))
        return whole.view(tuple(shape), dense_strides(tuple(shape)), GUARD_BYTES // dtype.itemsize)

    def holding(self, array):
        """`array` between guard words: a cache to update, or an input whose surroundings must not reach a result."""
        return self.guarded(array.shape, array.dtype, array)

    def check_guards(self):
        assert self._guarded, "the runner guarded no output"
        for whole, before, nbytes in self._guarded:
            changed = np.flatnonzero(whole.numpy().view(np.uint8) != before) - GUARD_BYTES
            outside = changed[(changed < 0) | (changed >= nbytes)]
            assert not outside.size, f"bytes {outside} were written, outside an array of {nbytes}"

    def compare(self, name, got, tolerance):
        got = got if isinstance(got, np.ndarray) else got.numpy()
        want, defined = self.case[name], self.case[name + "_defined"]
        assert got.shape == want.shape, name
        if name + "_in" in self.case:
            # A cache is a move in any kernel, and its other slots keep their contents.
            np.testing.assert_array_equal(got, want.astype(got.dtype), err_msg=name)
            return
        if got.dtype == np.float16 and want.dtype != np.float16:
            exact = tolerance["atol"] == tolerance["rtol"] == 0
            want = want.astype(np.float16) if exact else np.clip(want, -65504, 65504)
        got, want = got[defined].astype(np.float64), want[defined].astype(np.float64)
        np.testing.assert_allclose(got, want, **tolerance, equal_nan=False, err_msg=name)


def golden_files():
    return sorted(path for path in GOLDENS.rglob("*") if path.is_file() and not path.name.startswith("."))


def all_runners():
    families = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {kernel: runner for family in families for kernel, runner in family.RUNNERS.items()}
