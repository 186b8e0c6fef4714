"""Looks up the rows of a table."""

from collections.abc import Callable, Mapping

from vkattn.compiler.module import Scalar
from vkattn.core.arguments import float_array
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, has_dense_rows, resident
from vkattn.core.launch import specialize
from vkattn.core.prepared import remembered
from vkattn.core.splitting import Part, split
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, FORMATS, DType
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ops.layers import plan
from vkattn.ops.layers.call import bounded_integers, integer_rows, produce
from vkattn.ops.layers.rows import launch_rows, width_for
from vkattn.ops.linear.formats import GROUP
from vkattn.ops.linear.weight import QuantizedWeight

_MOST_COLUMNS = 1 << 20  # of one dispatch, which bounds an invocation's loop
_DECODING_LOOPS = 512  # iterations to decode one run

# A piece of a QuantizedWeight in the plain values that a prepared call takes: its records, its rows, and the
# specialization constants of its layout.
_Piece = tuple[Tensor, int, tuple[tuple[str, int], ...]]


def embedding(
    ids: ArrayLike, weight: ArrayLike, *, out: ArrayLike = None, device: DeviceLike | None = None
) -> ArrayLike:
    """`weight[ids]`: integers of any shape [...] give [..., columns], of the kind of `ids`.

    `weight` is a float array [rows, columns], whose dtype the result has, or a `QuantizedWeight`, which gives float32.
    An id outside the rows raises if it is on the host. In a `Tensor` it is clamped, to the first row or the last.
    """
    if not isinstance(weight, QuantizedWeight):
        return remembered(_guarded_from_array, ids, weight, out, device)
    pieces = tuple((piece.records, piece.rows, tuple(piece.layout_constants.items())) for piece in weight.pieces)
    return remembered(_guarded_from_quantized, ids, pieces, weight.shape, out, device)


def _from_array(ids: ArrayLike, weight: ArrayLike, out: ArrayLike, device: DeviceLike | None) -> ArrayLike:
    array = float_array("weight", weight)
    if array.ndim != 2:
        raise InvalidArgumentError(f"weight has shape {array.shape}; pass [rows, columns], or a QuantizedWeight")

    def write(id_rows: Tensor, result: Tensor) -> None:
        table = resident(array, result.device, "weight", dense_rows=False)
        most_columns = min(plan.bindable_columns(result.device.capabilities.limits), _MOST_COLUMNS)

        def too_many_columns(part: Part) -> int | None:
            return 1 if part.shape[1] > most_columns else None

        for part in split(table.shape, [(table, (0, 1))], too_many_columns, units=(1, 8)):
            (first_row, first_column), (rows, columns) = part.origin, part.shape
            source, target = part.of(table), result.narrow(result.ndim - 1, first_column, columns)
            width = width_for(table.dtype.itemsize, (source, target)) if has_dense_rows(source) else 1
            push = {"first_row": first_row, "rows": rows, "last_id": table.shape[0] - 1}
            push |= {"row_stride": source.strides[0] * (rows > 1), "column_stride": source.strides[1] * (columns > 1)}
            constants = {"WIDTH": width, "FORMAT": FORMATS[table.dtype]}
            _launch("embedding", constants, id_rows, source, target, push, columns // width, step_loops=1)

    return _look_up(write, ids, array, array.shape, array.dtype, out, device)


def _from_quantized(
    ids: ArrayLike, pieces: tuple[_Piece, ...], shape: Shape, out: ArrayLike, device: DeviceLike | None
) -> ArrayLike:
    def write(id_rows: Tensor, result: Tensor) -> None:
        first_row, groups = 0, ceil_div(shape[1], GROUP)
        for records, rows, layout in pieces:
            push = {"first_row": first_row, "rows": rows, "last_id": shape[0] - 1}
            push |= {"groups": groups, "columns": shape[1], "zero": 0}
            constants = {"WIDTH": width_for(FLOAT32.itemsize, [result]), **dict(layout)}
            _launch("embedding_quantized", constants, id_rows, records, result, push, groups, _DECODING_LOOPS)
            first_row += rows

    return _look_up(write, ids, pieces[0][0], shape, FLOAT32, out, device)


_guarded_from_array = torch_guarded(_from_array, "embedding")
_guarded_from_quantized = torch_guarded(_from_quantized, "embedding")


def _look_up(
    write: Callable[[Tensor, Tensor], None],
    ids: ArrayLike,
    weight: Array,
    table_shape: Shape,
    dtype: DType,
    out: ArrayLike,
    device: DeviceLike | None,
) -> ArrayLike:
    rows, columns = table_shape
    checked = bounded_integers("ids", ids, 0, min(rows, 2**31) - 1)
    if checked.size and not rows:
        raise InvalidArgumentError(f"weight has shape {table_shape}, so no id is in range; pass a table with rows")

    def write_result(result: Tensor) -> None:
        write(integer_rows(checked, result.device, "ids"), result)

    return produce(write_result, ids, {"ids": checked, "weight": weight}, (*checked.shape, columns), dtype, out, device)


def _launch(
    shader: str,
    constants: Mapping[str, Scalar],
    ids: Tensor,
    weights: Tensor,
    result: Tensor,
    push: Mapping[str, Scalar],
    steps: int,
    step_loops: int,
) -> None:
    limits = result.device.capabilities.limits
    threads = plan.workgroup_threads(limits)
    row_threads = min(steps, plan.most_invocations(limits, threads))
    launch_rows(
        specialize(shader, {"THREADS": threads, **constants}),
        {"result": result, "ids": ids},
        row_threads,
        {**push, "steps": steps},
        loops=ceil_div(steps, row_threads) * step_loops + 1,
        shared={"weights": weights},
    )
