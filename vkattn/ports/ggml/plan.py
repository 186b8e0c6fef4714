"""Cuts a product into pieces that ggml's kernels can run on a device, and shapes the GEMM's workgroups."""

from typing import NamedTuple

from vkattn.integers import ceil_div
from vkattn.ports.workgroups import Sharing, plan_sharing
from vkattn.runtime.capabilities import Capabilities, Limits

# What one multiply-add counts against a submission's budget, which is sized for matrix units where there are any.
WORK_PER_PRODUCT = 8
# Bounds each temporary array.
_SCRATCH_BYTES = 64 << 20
# An invocation of the GEMM that makes two octets of tokens takes so many registers, so its workgroups are small.
_WIDE_REGISTERS, _WIDE_THREADS = 255, 128


class Cut(NamedTuple):
    """The most that one GEMM takes."""

    rows: int  # a multiple of 4
    depth: int  # a multiple of 256
    tokens: int  # a multiple of 8


def plan_cut(limits: Limits, rows: int, depth: int, images: bool) -> Cut:
    """For weights [rows, depth]. Where even the smallest piece is too large, its launch raises."""
    scratch = min(limits.binding_reach, _SCRATCH_BYTES)
    # Elements in an array that a transpose reads or writes: the widest are fp32, and a texel holds four.
    elements = min(scratch // 4, 4 * limits.texel_buffer_elements) if images else scratch // 4
    workgroups = min(limits.workgroup_count[:2])
    # The GEMM loops about once per 8 columns, and a workgroup of a transpose moves 32.
    columns = _whole(min(depth, elements // 8, 4 * limits.loop_iterations, 32 * workgroups), 256)
    products = limits.submission_work // WORK_PER_PRODUCT
    # Whole rows are restored at once, at under a byte per weight; an element of `q` holds four weights.
    most_rows = min(scratch // depth, 4 * elements // columns, products // (8 * columns), workgroups)
    piece_rows = _whole(min(rows + 3, most_rows), 4)
    tokens = min(elements // columns, scratch // (4 * piece_rows), products // (piece_rows * columns), workgroups)
    return Cut(piece_rows, columns, _whole(tokens, 8))


def plan_gemm(capabilities: Capabilities, octets: int, quads: int, blocks: int) -> tuple[int, Sharing]:
    """How many of the `octets` of tokens an invocation makes for its quad of rows, and how many share the `blocks`.

    Two octets halve the dequantizing. They pay if they leave no compute unit idle, and add little padding.
    """
    pairs = ceil_div(octets, 2)
    if (
        capabilities.type != "software"
        and capabilities.registers >= _WIDE_REGISTERS
        and 5 * octets >= 8 * pairs
        and pairs * quads * blocks >= capabilities.compute_units * _WIDE_THREADS
    ):
        return 2, plan_sharing(capabilities, pairs * quads, blocks, _WIDE_THREADS)
    return 1, plan_sharing(capabilities, octets * quads, blocks)


def _whole(size: int, unit: int) -> int:
    return max(size // unit, 1) * unit
