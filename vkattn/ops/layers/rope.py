"""Rotary position embedding."""

import functools

import numpy as np

from vkattn.core.arguments import flag, float_array, number, one_of
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, resident, upload
from vkattn.core.launch import specialize
from vkattn.core.prepared import remembered
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32_MAX, FLOAT64, FORMATS, NO_FORMAT, HostArray
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ops.layers import plan
from vkattn.ops.layers.call import bounded_integers, integer_rows, produce
from vkattn.ops.layers.rows import launch_rows, width_for

_INVERSE_TWO_PI = 0x28BE60DB_9391054A_7F09D5F4_7D4D3770_36D8A566_4F10E410_7F9458EA_F7AEF158  # times 2^256


def rope(
    x: ArrayLike,
    positions: ArrayLike,
    *,
    base: float = 10000.0,
    frequencies: ArrayLike = None,
    interleaved: bool = False,
    layout: str = "bhsd",
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """`x` with its pairs of channels turned: (a, b) becomes (a·cos θ − b·sin θ, a·sin θ + b·cos θ).

    Args:
        x: [B,H,L,D], or [B,L,H,D] with `layout="bshd"`. The result has its kind, dtype and shape.
        positions: Integers [L], [1,L] or [B,L], anywhere in int32's range. Pair i has θ = position × frequencies[i].
        base: Without `frequencies`, they are base^(−2i/D) for the D/2 pairs.
        frequencies: [n], in radians per position, taken as exact in their dtype. Only the first 2n channels turn.
        interleaved: Pair i is the channels (2i, 2i + 1), not (i, i + n).
    """
    return remembered(_guarded_rope, x, positions, base, frequencies, interleaved, layout, out, device)


def _rope(
    x: ArrayLike,
    positions: ArrayLike,
    base: float,
    frequencies: ArrayLike,
    interleaved: bool,
    layout: str,
    out: ArrayLike,
    device: DeviceLike | None,
) -> ArrayLike:
    layout, interleaved = one_of("layout", layout, ("bhsd", "bshd")), flag("interleaved", interleaved)
    source = float_array("x", x)
    if source.ndim != 4:
        axes = "batch, heads, tokens" if layout == "bhsd" else "batch, tokens, heads"
        raise InvalidArgumentError(f"x has shape {source.shape}; it needs four axes: [{axes}, head size]")
    batch, tokens = source.shape[0], source.shape[layout.index("s")]
    places = bounded_integers("positions", positions, -(2**31), 2**31 - 1)
    if places.shape not in ((tokens,), (1, tokens), (batch, tokens)):
        raise InvalidArgumentError(f"positions has shape {places.shape}; pass {(tokens,)} or {(batch, tokens)}")
    speeds = _given_or_default(frequencies, base, source.shape[3])

    def write(result: Tensor) -> None:
        on_device = integer_rows(places, result.device, "positions").broadcast_to((batch, tokens, 1))
        item, token, _ = on_device.strides
        strides = (item, 0, token, 1) if layout == "bhsd" else (item, token, 0, 1)
        of_rows = on_device.view((*result.shape[:3], 1), strides)
        _launch(resident(source, result.device, "x"), of_rows, speeds, interleaved, result)

    inputs = {"x": source, "positions": places, "frequencies": speeds}
    return produce(write, x, inputs, source.shape, source.dtype, out, device)


_guarded_rope = torch_guarded(_rope, "rope")


def _given_or_default(frequencies: ArrayLike, base: float, head_dim: int) -> Array:
    if (base := number("base", base)) < 1 / FLOAT32_MAX:
        raise InvalidArgumentError(f"base is {base!r}; pass a positive number within fp32's range")
    if frequencies is None:
        if head_dim % 2:
            raise InvalidArgumentError(f"x has an odd head size of {head_dim}; pass frequencies for the pairs to turn")
        default: HostArray = base ** (-np.arange(0, head_dim, 2) / head_dim)
        return default
    return checked_frequencies(frequencies, head_dim, "x")


def checked_frequencies(frequencies: ArrayLike, head_dim: int, turned: str) -> Array:
    """`turned` names the array that they are for."""
    array = float_array("frequencies", frequencies)
    if array.ndim != 1 or 2 * array.size > head_dim:
        raise InvalidArgumentError(
            f"frequencies has shape {array.shape}; "
            f"pass one for each pair that turns, of the {head_dim // 2} in {turned}"
        )
    if isinstance(array, np.ndarray) and not (np.abs(array.astype(FLOAT64)) <= FLOAT32_MAX).all():
        raise InvalidArgumentError("frequencies holds NaN, infinity or a number past fp32's range; pass finite ones")
    return array


@functools.lru_cache(maxsize=16)
def rates(frequencies: tuple[float, ...]) -> HostArray:
    """As shaders/include/rotary.glsl takes them: 64-bit fractions of a turn, as words, in whole 16-byte vectors."""
    ratios = (frequency.as_integer_ratio() for frequency in frequencies)
    turns = [numerator * _INVERSE_TWO_PI // (denominator << 192) % 2**64 for numerator, denominator in ratios]
    return np.array(turns + [0] * (2 - len(turns) % 2), "<u8").view("<u4")


def _launch(x: Tensor, positions: Tensor, frequencies: Array, interleaved: bool, result: Tensor) -> None:
    device, pairs = x.device, frequencies.size
    if isinstance(frequencies, Tensor):
        table, table_format = resident(frequencies, device, "frequencies"), FORMATS[frequencies.dtype]
    else:
        table = upload(rates(tuple(frequencies.astype(FLOAT64).tolist())), device, "frequencies")
        table_format = NO_FORMAT
    limits, width = device.capabilities.limits, width_for(x.dtype.itemsize, (x, result), pairs)
    threads, steps = plan.workgroup_threads(limits), (x.shape[3] - pairs) // width
    row_threads = min(steps, plan.most_invocations(limits, threads))
    constants = {
        "THREADS": threads,
        "WIDTH": width,
        "NATIVE_HALVES": device.capabilities.has_native_halves,
        "X_FORMAT": FORMATS[x.dtype],
        "FREQUENCY_FORMAT": table_format,
        "INTERLEAVED": interleaved,
    }
    launch_rows(
        specialize("rope", constants),
        {"result": result, "x": x, "positions": positions},
        row_threads,
        {"pairs": pairs, "steps": steps},
        loops=ceil_div(steps, row_threads) * (3 * width + 4),
        shared={"frequencies": table} if pairs else None,
    )
