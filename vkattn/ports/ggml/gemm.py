"""ggml's GEMM on Q5_K weights in the noshuffle form."""

from typing import NamedTuple

import numpy as np

from vkattn.core.arguments import flag, integer
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.launch import launch
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT16, FLOAT32
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ports.call import PortCall, sized_kernel
from vkattn.ports.ggml.paths import Path, quads, uses_images, variant
from vkattn.ports.ggml.plan import WORK_PER_PRODUCT, plan_gemm
from vkattn.ports.ggml.transpose import TOKEN_TILE
from vkattn.ports.workgroups import Sharing

BLOCK = 256
SCALE_BYTES = 12
# The 32 steps of a block, their exit test, and the loop over the blocks.
LOOPS_PER_BLOCK = 34


class NoshuffleWeights(NamedTuple):
    """Dense tensors, named and laid out as `gemm_noshuffle_q5_k_f32` takes them."""

    q: Tensor
    qh: Tensor
    s: Tensor
    d: Tensor
    dm: Tensor


def launch_gemm(
    weights: NoshuffleWeights, activations_t: Tensor, dst: Tensor, *, images: bool, specialize: bool = False
) -> None:
    """Fill the dense [n, m] `dst`, which may start anywhere in its buffer."""
    (n, m), k = dst.shape, activations_t.shape[0]
    sizes = {"m": m, "n": n, "k": k}
    octets, sharing = plan_gemm(dst.device.capabilities, ceil_div(n, TOKEN_TILE), ceil_div(m, 4), k // BLOCK)
    constants = {"ALIGNED": m % 4 == 0, "OCTETS": octets, **sharing.constants}
    launch(
        dst.device,
        sized_kernel(variant("gemm_noshuffle_q5_k_f32", images), sizes, specialize, **constants),
        (ceil_div(n, TOKEN_TILE * octets), ceil_div(m, 4 * sharing.sums), 1),
        {**weights._asdict(), "activations_t": quads(activations_t, FLOAT16, images), "dst": dst},
        sizes,
        loops=_loops(k // BLOCK, TOKEN_TILE * octets, sharing),
        work=WORK_PER_PRODUCT * m * activations_t.size,
    )


def _loops(blocks: int, tokens: int, sharing: Sharing) -> int:
    """No fewer than with no sharing, so that the deepest product does not depend on the other sizes."""
    shared = ceil_div(blocks, sharing.shares) * LOOPS_PER_BLOCK + tokens * sharing.join_loops
    return max(shared, blocks * LOOPS_PER_BLOCK + tokens) + 2


@torch_guarded
def gemm_noshuffle_q5_k_f32(
    q: ArrayLike,
    qh: ArrayLike,
    s: ArrayLike,
    d: ArrayLike,
    dm: ArrayLike,
    activations_t: ArrayLike,
    *,
    n: int | None = None,
    dst_offset_bytes: int | None = None,
    path: Path = "buffer",
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """Multiply Q5_K weights W [m, k] by n tokens in fp32: `dst[t, r] = sum(W[r, c] * activations_t[c, t])`.

    The weights are in the noshuffle form, where 256 divides k: `q` uint16 [k/4, m] holds the codes' low nibbles, `qh`
    uint8 [k/8, m] their fifth bits, `s` uint8 [m, k/256, 12] the blocks' packed scales, and `d` and `dm` are float16
    [k/256, m]. `activations_t` is float16 [k, n rounded up to 8], from `transpose_32_16`; `n` defaults to all its
    columns. The result is float32 [n, m].

    With `dst_offset_bytes`, a multiple of 4, `out` is a flat float32 array: the result goes that far into it, and the
    rest stays. `path="image"` reads the activations from a texel buffer, and `specialize` bakes the sizes in.
    """
    placed = None if dst_offset_bytes is None else out
    call = PortCall(device, out, q=q, qh=qh, s=s, d=d, dm=dm, activations_t=activations_t, out=placed)
    m, padded = _check_operands(call)
    n = padded if n is None else integer("n", n, padded - TOKEN_TILE + 1, padded)
    images, specialize = uses_images(path), flag("specialize", specialize)
    first = None if dst_offset_bytes is None else _first_element(call, dst_offset_bytes, n * m)
    with call.device.operation():
        whole = call.output((n, m), FLOAT32, out) if first is None else call.updated("out")
        weights = NoshuffleWeights(*map(call.tensor, NoshuffleWeights._fields))
        dst = whole.view((n, m), (m, 1), first or 0)
        launch_gemm(weights, call.tensor("activations_t"), dst, images=images, specialize=specialize)
        return call.result(whole)


def _check_operands(call: PortCall) -> tuple[int, int]:
    """The number of rows, and of padded tokens."""
    k, padded = call.shape("activations_t", "k", "padded n")
    if k % BLOCK or padded % TOKEN_TILE:
        raise InvalidArgumentError(
            f"activations_t has shape {(k, padded)}; pass [k, padded n], multiples of {BLOCK} and {TOKEN_TILE}"
        )
    _, m = call.shape("q", k // 4, "m")
    call.shape("qh", k // 8, "m")
    call.shape("s", "m", k // BLOCK, SCALE_BYTES)
    call.shape("d", k // BLOCK, "m")
    call.shape("dm", k // BLOCK, "m")
    call.dtype("q", allowed=(np.dtype(np.uint16),))
    call.dtype("qh", "s", allowed=(np.dtype(np.uint8),))
    call.dtype("d", "dm", "activations_t", allowed=(FLOAT16,))
    return m, padded


def _first_element(call: PortCall, dst_offset_bytes: int, count: int) -> int:
    offset = integer("dst_offset_bytes", dst_offset_bytes, 0, 2**63 - 1)
    (size,) = call.shape("out", "elements")
    call.dtype("out", allowed=(FLOAT32,))
    if offset % 4 or offset // 4 + count > size:
        raise InvalidArgumentError(
            f"dst_offset_bytes is {offset}; pass a multiple of 4 that leaves room for {count} floats in out's {size}"
        )
    return offset // 4
