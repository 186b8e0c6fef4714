"""ncnn's qk_cross and qkv_cross, each in four packings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict

from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.torch_calls import torch_guarded
from vkattn.ports.ncnn.calls import Options, run_qk, run_qkv

if TYPE_CHECKING:
    from typing_extensions import Unpack

Path = Literal["buffer", "image"]
Precision = Literal["fp32", "fp16_packed", "fp16_storage", "fp16_packed_arithmetic", "fp16_storage_arithmetic"]


class _Keywords(TypedDict, total=False):
    """Those of `qk_cross_pack1to4`, which its siblings share."""

    path: Path
    precision: Precision
    packed: bool
    specialize: bool
    out: ArrayLike
    device: DeviceLike | None


@torch_guarded
def qk_cross_pack1to4(
    q: ArrayLike,
    k: ArrayLike,
    mask: ArrayLike = None,
    *,
    path: Path = "buffer",
    precision: Precision = "fp32",
    packed: bool = False,
    specialize: bool = False,
    out: ArrayLike = None,
    device: DeviceLike | None = None,
) -> ArrayLike:
    """ncnn's attention logits: `scores[h,i,j] = Σ_d q[h,d,i] · k[h,d,j] + mask`, with no scale.

    `q` is [heads, head_dim, q_len], `k` [heads, head_dim, kv_len] and the result [heads, q_len, kv_len]. `mask` is
    [q_len, kv_len] or [heads, q_len, kv_len]; where it is -inf, so is the score. The shader holds `q` and `k` as
    scalars (pack1), and `mask` and the scores with four queries in a vector (pack4), so 4 must divide q_len.

    `path="image"` reads 3-D images through samplers and writes a storage image. `precision` is "fp32",
    "fp16_packed" (pack4 arrays are fp16) or "fp16_storage" (all are); sums are fp32 unless "_arithmetic" is appended
    to one of the last two. `specialize` bakes the sizes into the pipeline instead of pushing them.

    Arrays of any float type are repacked on the device, and the result has the kind and dtype of `q`. With `packed`,
    arrays and result are as the shader holds them: in the stored dtype, and a pack4 [..., rows, columns] as
    [..., rows / 4, columns, 4].
    """
    return run_qk(1, 4, q, k, mask, Options(path, precision, packed, specialize, out, device))


@torch_guarded
def qk_cross(q: ArrayLike, k: ArrayLike, mask: ArrayLike = None, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qk_cross_pack1to4` with nothing packed, for any sizes."""
    return run_qk(1, 1, q, k, mask, Options.of(options))


@torch_guarded
def qk_cross_pack4to1(q: ArrayLike, k: ArrayLike, mask: ArrayLike = None, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qk_cross_pack1to4` with only `q` and `k` packed, along head_dim, which 4 must divide."""
    return run_qk(4, 1, q, k, mask, Options.of(options))


@torch_guarded
def qk_cross_pack4(q: ArrayLike, k: ArrayLike, mask: ArrayLike = None, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qk_cross_pack1to4` with `q` and `k` packed too, along head_dim. 4 must divide q_len and head_dim."""
    return run_qk(4, 4, q, k, mask, Options.of(options))


@torch_guarded
def qkv_cross(probs: ArrayLike, v: ArrayLike, **options: Unpack[_Keywords]) -> ArrayLike:
    """ncnn's weighted values: `context[h,d,i] = Σ_j probs[h,i,j] · v[h,d,j]`, with nothing packed.

    `probs` is [heads, q_len, kv_len], `v` [heads, head_dim, kv_len] and the result [heads, head_dim, q_len].
    The options are those of `qk_cross_pack1to4`.
    """
    return run_qkv(1, 1, probs, v, Options.of(options))


@torch_guarded
def qkv_cross_pack1to4(probs: ArrayLike, v: ArrayLike, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qkv_cross` with `v` and the result packed along head_dim, which 4 must divide."""
    return run_qkv(1, 4, probs, v, Options.of(options))


@torch_guarded
def qkv_cross_pack4to1(probs: ArrayLike, v: ArrayLike, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qkv_cross` with `probs` packed along q_len, which 4 must divide."""
    return run_qkv(4, 1, probs, v, Options.of(options))


@torch_guarded
def qkv_cross_pack4(probs: ArrayLike, v: ArrayLike, **options: Unpack[_Keywords]) -> ArrayLike:
    """`qkv_cross` with every array packed. 4 must divide q_len and head_dim."""
    return run_qkv(4, 4, probs, v, Options.of(options))
