"""`vkattn.sample`: its checks, and where its random bits start from."""

import math
import secrets

import numpy as np

from vkattn.core import prepared, views
from vkattn.core.arguments import as_integer, check_size, float_array, integer, number, result_device
from vkattn.core.arrays import Array, ArrayLike, DeviceLike, deliver, resident, result_tensor, saturated, upload
from vkattn.core.tensor import Shape, Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import INT32
from vkattn.errors import InvalidArgumentError
from vkattn.ops.layers.call import bounded_integers
from vkattn.ops.sampling.launchers import SHARED_SEED_WORDS, sample_rows
from vkattn.runtime.device import Device

_COLDEST, _HOTTEST = 1e-30, 1e30  # between these, the kernels' products and quotients stay within fp32


@torch_guarded
def sample(
    logits: ArrayLike,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: ArrayLike = None,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """A token for each row of `logits` [..., vocabulary], drawn from softmax(logits / temperature), as int32 [...].

    −∞ and NaN are never drawn, and a row of nothing else gives 0.

    Args:
        temperature: 0 takes the highest logit, and of several the first.
        top_k: Keep only the k highest logits, and any that equal the last of them.
        top_p: Of those, keep the fewest highest whose probabilities reach this share, and any that equal the last.
        seed: With an integer, calls repeat, and each replay of a graph makes the next draw of that seed. An int32
            array is [], [...] or, as (seed, counter) pairs, [..., 2]. A row's draw then depends only on its logits and
            its own words, which the caller changes for a new one.
    """
    source = float_array("logits", logits)
    if not source.ndim or not source.shape[-1]:
        raise InvalidArgumentError(f"logits has shape {source.shape}; its last axis needs at least one token")
    shape, vocabulary = source.shape[:-1], source.shape[-1]
    temperature, top_k, top_p = _checked_options(temperature, top_k, top_p, vocabulary)
    seed = _checked_seed(seed, shape)
    device = result_device(device, {"logits": source, "seed": seed}, out, shape, INT32, like="logits")
    check_size("logits", source, device)
    rows = math.prod(shape)
    with device.operation():
        result = result_tensor(out, device, shape, INT32, _is_evenly_spaced)
        if rows:
            on_device = resident(source if isinstance(source, Tensor) else saturated(source), device, "logits")
            seeds = _seed_words(seed, shape, device) if temperature else None
            advance = seeds is not None and seeds.shape[1] == SHARED_SEED_WORDS and device.capturing is not None
            arrays = (on_device.reshape(rows, vocabulary), result.reshape(rows), seeds)
            prepared.call(device, sample_rows, *arrays, advance, temperature, top_k, top_p)
        return deliver(result, logits, INT32, out)


def _checked_options(
    temperature: float, top_k: int | None, top_p: float | None, vocabulary: int
) -> tuple[float, int | None, float | None]:
    """A limit that would change nothing becomes None."""
    if (heat := number("temperature", temperature)) < 0:
        raise InvalidArgumentError(
            f"temperature is {temperature!r}; pass a positive number, or 0 for the highest logit"
        )
    count = vocabulary if top_k is None else integer("top_k", top_k, high=None)
    share = 1.0 if top_p is None else number("top_p", top_p)
    if not 0 <= share <= 1:
        raise InvalidArgumentError(f"top_p is {top_p!r}; pass a number from 0 to 1")
    if not heat:
        return 0.0, None, None
    return min(max(heat, _COLDEST), _HOTTEST), count if count < vocabulary else None, share if share < 1 else None


def _checked_seed(seed: ArrayLike, shape: Shape) -> int | Array | None:
    if seed is None:
        return None
    if not isinstance(seed, Tensor) and not hasattr(seed, "__len__"):
        if (whole := as_integer(seed)) is None or not -(2**63) <= whole < 2**64:
            raise InvalidArgumentError(f"seed is {seed!r}; pass an integer of up to 64 bits, or an int32 array")
        return whole
    words = bounded_integers("seed", seed, -(2**31), 2**31 - 1)
    if words.shape not in ((), shape, (*shape, 2)):
        raise InvalidArgumentError(
            f"seed has shape {words.shape}; pass one seed, {shape} for one to a row, or {(*shape, 2)} with counters"
        )
    return words


def _seed_words(seed: int | Array | None, shape: Shape, device: Device) -> Tensor:
    """[rows, words], as shaders/ops/sampling/sample_draw.comp takes them."""
    rows = math.prod(shape)
    if seed is None or isinstance(seed, int):
        high, low = divmod(secrets.randbits(64) if seed is None else seed % 2**64, 2**32)
        return upload(np.array([low, 0, high], np.uint32), device, "seed").broadcast_to((rows, SHARED_SEED_WORDS))
    words = resident(seed if isinstance(seed, Tensor) else seed.astype(INT32), device, "seed", dense_rows=False)
    return words.reshape(rows, -1) if words.ndim else words.broadcast_to((rows, 1))


def _is_evenly_spaced(out: Tensor) -> bool:
    return not out.is_reversed and views.reshaped_strides(out.shape, out.strides, (out.size,)) is not None
