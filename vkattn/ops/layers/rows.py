"""Runs a kernel on the rows of views with any number of axes (shaders/ops/layers/rows.glsl)."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from vkattn.compiler.module import Scalar
from vkattn.core.launch import launch
from vkattn.core.splitting import Part, split
from vkattn.core.strided import fewest_axes
from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ops.layers.plan import most_invocations, vector_width
from vkattn.runtime.dispatcher import Kernel

_AXES = range(3)
_WORK_PER_ELEMENT = 32


def launch_rows(
    kernel: Kernel,
    arrays: Mapping[str, Tensor | None],
    row_threads: int,
    push: Mapping[str, Scalar],
    *,
    loops: int,
    shared: Mapping[str, Tensor] | None = None,
) -> None:
    """Give each row `row_threads` invocations, in as many dispatches as the device's limits call for.

    `arrays` have the same shape but for their last axes, which are adjacent elements. The rows go in the order in which
    the first array has them in memory. `shared` are bound whole.
    """
    present = {name: array for name, array in arrays.items() if array is not None}
    device = next(iter(present.values())).device
    limits, threads = device.capabilities.limits, int(kernel.constants["THREADS"])
    row_work = _WORK_PER_ELEMENT * max(array.shape[-1] for array in present.values())
    most_rows = min(most_invocations(limits, threads) // row_threads, limits.submission_work // row_work)

    def axis_over_limit(part: Part) -> int | None:
        return part.shape.index(max(part.shape)) if math.prod(part.shape) > most_rows else None

    for views in _boxes(list(present.values())):
        for part in split(views[0].shape[:-1], [(view, _AXES) for view in views], axis_over_limit):
            bindings = {name: part.of(view) for name, view in zip(present, views, strict=True)}
            rows = math.prod(part.shape)
            # The shader takes a second axis of 1 to mean that the rows lie along the first.
            order = sorted(_AXES, key=lambda axis: part.shape[axis] == 1)
            sizes = {"row_count": rows, "size1": part.shape[order[1]], "size2": part.shape[order[2]]}
            for name, (place, axis) in itertools.product(arrays, enumerate(order)):
                used = name in bindings and part.shape[axis] > 1
                sizes[f"{name}_stride{place}"] = bindings[name].strides[axis] if used else 0
            groups = ceil_div(rows * row_threads, threads)
            height = ceil_div(groups, limits.workgroup_count[0])
            grid = (ceil_div(groups, height), height, 1)
            values = {**push, **sizes, "row_threads": row_threads}
            launch(device, kernel, grid, {**bindings, **(shared or {})}, values, loops=loops, work=rows * row_work)


def _boxes(arrays: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Views that cover the same rows of each array, with three axes before the last. Usually one set is enough."""
    starts = fewest_axes([array.view(array.shape[:-1], array.strides[:-1]) for array in arrays])
    by_size = sorted(range(starts[0].ndim), key=starts[0].shape.__getitem__)
    looped, kept = by_size[: -len(_AXES)], sorted(by_size[-len(_AXES) :])
    spare = (None,) * (len(_AXES) - len(kept))
    for steps in np.ndindex(*(starts[0].shape[axis] for axis in looped)):
        boxes = (start.permute(*looped, *kept)[(*steps, ..., *spare)] for start in starts)
        yield [
            box.view((*box.shape, array.shape[-1]), (*box.strides, array.strides[-1]))
            for box, array in zip(boxes, arrays, strict=True)
        ]


def width_for(itemsize: int, arrays: Iterable[Tensor | None], *lengths: int) -> int:
    """The widest vectors of which every row of `arrays`, and each of `lengths`, is made."""
    multiples = list(lengths)
    for array in arrays:
        if array is not None:
            strides = (stride for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1)
            multiples += (array.offset, array.shape[-1], *strides)
    return vector_width(itemsize, multiples)
