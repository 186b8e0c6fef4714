"""Launches shaders/core/elementwise.comp: a program over views of any rank and strides."""

import math
from collections.abc import Sequence

from vkattn.compiler.module import Scalar
from vkattn.core.expressions.program import IDENTITY, Program
from vkattn.core.launch import launch, specialize
from vkattn.core.splitting import Part, split
from vkattn.core.tensor import Tensor
from vkattn.dtypes import BOOL, FLOAT32, FORMATS
from vkattn.integers import ceil_div

MOST_ARRAYS = 7
_MOST_AXES, _PUSHED_WORDS = 8, 23
_BITS16 = 6
_THREADS = 256
_CHUNK_BYTES = 16


def run_program(
    shader: str,
    program: Program,
    result: Tensor,
    arrays: Sequence[Tensor],
    scalars: Sequence[int] = (),
    *,
    raw: bool = False,
) -> None:
    """Fill `result` from `arrays` of its shape, which it may overlap, and from the words `scalars`.

    The program gets floats as fp32, and other elements as their bits. With `raw`, floats are bits too.
    """
    if result.size == 0:
        return
    if all(array.buffer is not result.buffer for array in arrays):
        result.discarded()
    arrays = [_out_of_the_way(array, result) for array in arrays]
    views = fewest_axes([result, *arrays])
    limits = result.device.capabilities.limits
    threads = min(_THREADS, limits.threads)
    most = limits.workgroup_count[0] * limits.workgroup_count[1] * threads
    most = min(most, max(threads, limits.submission_work // _work_per_element(program)))

    def axis_over_limit(part: Part) -> int | None:
        axes = [axis for axis, size in enumerate(part.shape) if size > 1]
        if math.prod(part.shape) > most:
            return axes[0]
        strides = sum(view.strides[axis] != 0 for view in views for axis in axes)
        if len(axes) > _MOST_AXES or max(len(axes), 1) + strides + len(scalars) > _PUSHED_WORDS:
            return min(axes, key=part.shape.__getitem__)
        return None

    axes = range(views[0].ndim)
    for part in split(views[0].shape, [(view, axes) for view in views], axis_over_limit):
        parts = views if part.shape == part.whole else fewest_axes([part.of(view) for view in views])
        _launch(shader, program, parts, scalars, threads, raw)


def _out_of_the_way(array: Tensor, result: Tensor) -> Tensor:
    """`array`, or a copy if writing the result would change elements that are still to be read."""
    if not array.overlaps(result) or array.is_same_view(result):
        return array
    stored = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    saved = Tensor.empty(array.device, stored.shape, array.dtype)
    run_program("copy", IDENTITY, saved, [stored], raw=True)
    return saved.broadcast_to(array.shape)


def _work_per_element(program: Program) -> int:
    return 16 * (1 + len(program.steps))


def fewest_axes(views: list[Tensor]) -> list[Tensor]:
    """The same elements on the fewest axes, in the order of the first view's memory."""
    first = views[0]
    shape: list[int] = []
    strides: list[list[int]] = []  # for each axis, of each view
    offsets = [0] * len(views)
    for axis in sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis])):
        size, steps = first.shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        if steps[0] < 0:
            offsets = [offset + (size - 1) * step for offset, step in zip(offsets, steps, strict=True)]
            steps = [-step for step in steps]
        if strides and strides[-1] == [size * step for step in steps]:
            shape[-1], strides[-1] = shape[-1] * size, steps
        else:
            shape.append(size)
            strides.append(steps)
    if not shape:
        shape, strides = [1], [[1] * len(views)]
    by_view = zip(views, zip(*strides, strict=True), offsets, strict=True)
    return [view.view(tuple(shape), steps, offset) for view, steps, offset in by_view]


def _alignment(view: Tensor) -> int:
    """A number of elements that the start of every row is a multiple of, or 1 if rows are not dense."""
    return math.gcd(_CHUNK_BYTES, view.offset, *view.strides[:-1]) if view.strides[-1] == 1 else 1


def _format(view: Tensor, raw: bool) -> int:
    if view.dtype.itemsize == 2:
        return _BITS16 if raw else FORMATS.get(view.dtype, _BITS16)
    return FORMATS[FLOAT32 if view.dtype.itemsize == 4 else BOOL]


def _launch(
    shader: str, program: Program, views: list[Tensor], scalars: Sequence[int], threads: int, raw: bool
) -> None:
    result = views[0]
    row = result.shape[-1]
    widest = max(view.dtype.itemsize for view in views if view.strides[-1] or view is result)
    width = min(_CHUNK_BYTES // widest, 8, _alignment(result))
    words = list(reversed(result.shape))  # the shader counts axes from the innermost
    constants: dict[str, Scalar] = {"local_size_x": threads, "RANK": result.ndim, "WIDTH": width}
    constants |= {"RAGGED": row % width != 0, "ARRAYS_USED": len(views) - 1, **program.constants}
    constants["NATIVE_HALVES"] = result.device.capabilities.has_native_halves
    bindings = {}
    for index, view in enumerate(views):
        name = f"array{index - 1}" if index else "result"
        in_chunks = view.strides[-1] == 1 and _alignment(view) >= width
        strides = {axis: step for axis, step in enumerate(reversed(view.strides)) if step and (axis or not in_chunks)}
        for field, value in (
            ("FORMAT", _format(view, raw)),
            ("IN_CHUNKS", in_chunks),
            ("STRIDED", sum(1 << axis for axis in strides)),
            ("REVERSED", sum(1 << axis for axis, step in strides.items() if step < 0)),
            ("STRIDES_AT", len(words)),
        ):
            constants[f"{name.upper()}_{field}"] = value
        words += map(abs, strides.values())
        bindings[name] = view.unreversed()
    constants["SCALARS_AT"] = len(words)
    words += scalars

    chunks = result.size // row * ceil_div(row, width)
    groups = ceil_div(chunks, threads)
    rows = ceil_div(groups, result.device.capabilities.limits.workgroup_count[0])
    push = {f"word{index}": words[index] if index < len(words) else 0 for index in range(_PUSHED_WORDS)}
    launch(
        result.device,
        specialize(shader, constants),
        (ceil_div(groups, rows), rows, 1),
        bindings,
        push | {"chunks": chunks},
        loops=0,
        work=result.size * _work_per_element(program),
    )
