"""Runs a kernel on the rows of views with any number of axes (shaders/ops/layers/rows.glsl)."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vkattn.compiler.module import Scalar
from vkattn.core.copy import copy
from vkattn.core.launch import launch
from vkattn.core.splitting import Part, split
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
    shape = arrays[0].shape[:-1]
    axes: list[tuple[int, list[int]]] = []  # each one's size, and its stride in each array
    for axis in sorted(range(len(shape)), key=lambda axis: -arrays[0].strides[axis]):
        size, strides = shape[axis], [array.strides[axis] for array in arrays]
        if axes and axes[-1][1] == [size * stride for stride in strides]:
            axes[-1] = (axes[-1][0] * size, strides)
        elif size > 1:
            axes.append((size, strides))
    looped = [axes.pop(axes.index(min(axes))) for _ in range(len(axes) - len(_AXES))]
    axes += [(1, [0] * len(arrays))] * (len(_AXES) - len(axes))
    for steps in itertools.product(*(range(size) for size, _ in looped)):
        yield [
            array.view(
                (*(size for size, _ in axes), array.shape[-1]),
                (*(strides[index] for _, strides in axes), array.strides[-1]),
                sum(step * strides[index] for step, (_, strides) in zip(steps, looped, strict=True)),
            )
            for index, array in enumerate(arrays)
        ]


def width_for(itemsize: int, arrays: Iterable[Tensor | None], *lengths: int) -> int:
    """The widest vectors of which every row of `arrays`, and each of `lengths`, is made."""
    multiples = list(lengths)
    for array in arrays:
        if array is not None:
            strides = (stride for size, stride in zip(array.shape[:-1], array.strides, strict=False) if size > 1)
            multiples += (array.offset, array.shape[-1], *strides)
    return vector_width(itemsize, multiples)


def has_adjacent_columns(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 or tensor.shape[-1] <= 1


def with_adjacent_columns(tensor: Tensor) -> Tensor:
    """`tensor`, or a dense copy if the elements of its rows lie apart."""
    if has_adjacent_columns(tensor):
        return tensor
    result = Tensor.empty(tensor.device, tensor.shape, tensor.dtype)
    copy_rows(tensor, result)
    return result


def copy_rows(source: Tensor, target: Tensor) -> None:
    for into, out_of in _boxes([target, source]):
        copy(out_of, into)
