"""`rms_norm` and `layer_norm`."""

from collections.abc import Iterator

from vkattn.core.arguments import float_array, number
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, resident
from vkattn.core.launch import specialize
from vkattn.core.prepared import remembered
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, FORMATS, NO_FORMAT
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ops.layers import plan
from vkattn.ops.layers.call import produce
from vkattn.ops.layers.rows import launch_rows, width_for

_WHOLE, _MEASURE, _APPLY = range(3)  # the shader's PASS
_MOMENTS = 4  # floats that describe a segment: see shaders/ops/layers/moments.glsl
_BINDINGS = ("x", "weight", "bias", "result", "moments", "measured")


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    eps: float = 1e-6,
    *,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """`x / sqrt(mean(x²) + eps) * weight` over the last axis, of the kind and dtype of `x`.

    `weight` has the length of that axis, and any float dtype. All arithmetic is fp32, and the result is rounded once.
    """
    return remembered(_rms_norm, x, weight, None, eps, False, out, device)


def layer_norm(
    x: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
    *,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias` over the last axis, of the kind and dtype of `x`.

    The variance divides by the length of that axis. `weight` and `bias` have that length, and each any float dtype.
    All arithmetic is fp32, and the result is rounded once.
    """
    return remembered(_layer_norm, x, weight, bias, eps, True, out, device)


def _norm(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    eps: float,
    center: bool,
    out: ArrayLike,
    device: DeviceLike | None,
) -> ArrayLike:
    source = float_array("x", x)
    if source.ndim == 0:
        raise InvalidArgumentError("x has no axis; pass an array whose last axis is to be normalized")
    inputs = {"x": source, "weight": _per_column("weight", weight, source), "bias": _per_column("bias", bias, source)}
    if (eps := number("eps", eps)) < 0:
        raise InvalidArgumentError(f"eps is {eps!r}; pass a number of at least 0")

    def write(result: Tensor) -> None:
        arrays = {
            name: resident(array, result.device, name).broadcast_to(result.shape)
            for name, array in inputs.items()
            if array is not None
        }
        _normalize({"result": result, **arrays}, center, eps)

    return produce(write, x, inputs, source.shape, source.dtype, out, device)


_rms_norm, _layer_norm = torch_guarded(_norm, "rms_norm"), torch_guarded(_norm, "layer_norm")


def _per_column(name: str, value: ArrayLike, x: Array) -> Array | None:
    array = None if value is None else float_array(name, value)
    if array is not None and array.shape != x.shape[-1:]:
        raise InvalidArgumentError(f"{name} has shape {array.shape}, but x is {x.shape}; it must be {x.shape[-1:]}")
    return array


def _normalize(arrays: dict[str, Tensor], center: bool, eps: float) -> None:
    """`arrays` are the shader's result and x, and its weight and bias if there are any, all of one shape."""
    x = arrays["x"]
    *rows, columns = x.shape
    tile = plan.norm_tile(x.device.capabilities, columns, width_for(x.dtype.itemsize, arrays.values()))
    if columns <= tile.columns:
        _launch(_WHOLE, tile, arrays, center, eps)
        return
    measured = Tensor.empty(x.device, (*rows, ceil_div(columns, tile.columns) * _MOMENTS), FLOAT32)
    for segments, slots in _segments_and_slots(x, tile.columns, measured):
        _launch(_MEASURE, tile, {"x": segments, "measured": slots}, center, eps)
    moments = _merged(measured)
    for views in zip(*(_segments(array, tile.columns) for array in arrays.values()), strict=True):
        of_rows = moments.view((*views[0].shape[:-1], _MOMENTS), (*moments.strides[:-1], 0, 1))
        _launch(_APPLY, tile, {**dict(zip(arrays, views, strict=True)), "moments": of_rows}, center, eps)


def _launch(shader_pass: int, tile: plan.NormTile, arrays: dict[str, Tensor], center: bool, eps: float) -> None:
    x = arrays["x"]
    capabilities, row_vectors = x.device.capabilities, x.shape[-1] // tile.width
    formats = {name: FORMATS[arrays[name].dtype] if name in arrays else NO_FORMAT for name in ("x", "weight", "bias")}
    constants = {
        "THREADS": tile.threads,
        "ROW_THREADS": tile.row_threads,
        "VECTORS": tile.vectors,
        "WIDTH": tile.width,
        "PASS": shader_pass,
        "CENTER": center,
        "NATIVE_HALVES": capabilities.has_native_halves,
        # With 0 the shader reads the push constant, so that other lengths share the pipeline.
        "row_vectors": row_vectors if shader_pass == _WHOLE and capabilities.type != "software" else 0,
        **{f"{name.upper()}_FORMAT": format for name, format in formats.items()},
    }
    bound = {**arrays, **{name: None for name in _BINDINGS if name not in arrays}}
    loops = 8 * tile.vectors * (tile.width + 1) + 128
    push = {"row_vectors": row_vectors, "eps": eps}
    launch_rows(specialize("norm", constants), bound, tile.row_threads, push, loops=loops)


def _merged(moments: Tensor) -> Tensor:
    """Joins the moments of each row's segments, a workgroup's worth at a time, until one is left."""
    limits = moments.device.capabilities.limits
    threads = max(plan.workgroup_threads(limits), 2)
    kernel = specialize("norm_merge", {"THREADS": threads})
    step = min(threads * _MOMENTS, plan.bindable_columns(limits))
    while moments.shape[-1] > _MOMENTS:
        *rows, length = moments.shape
        measured = Tensor.empty(moments.device, (*rows, ceil_div(length, step) * _MOMENTS), FLOAT32)
        for given, slots in _segments_and_slots(moments, step, measured):
            push = {"segments": given.shape[-1] // _MOMENTS}
            launch_rows(kernel, {"moments": given, "measured": slots}, threads, push, loops=128)
        moments = measured
    return moments


def _segments(array: Tensor, length: int) -> Iterator[Tensor]:
    """Views [..., segments, columns] of the rows: their whole segments of `length`, and then what is left."""
    whole, left = divmod(array.shape[-1], length)
    for count, columns, start in ((whole, length, 0), (1, left, whole * length)):
        if count and columns:
            yield array.view((*array.shape[:-1], count, columns), (*array.strides[:-1], length, 1), start)


def _segments_and_slots(array: Tensor, length: int, measured: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """`_segments`, each with the view of `measured` that its moments go to."""
    done = 0
    for segments in _segments(array, length):
        strides = (*measured.strides[:-1], _MOMENTS, 1)
        yield segments, measured.view((*segments.shape[:-1], _MOMENTS), strides, done * _MOMENTS)
        done += segments.shape[-2]
