"""The workgroups of ncnn's shaders, and what one dispatch asks of a device."""

from vkattn.integers import ceil_div
from vkattn.runtime.capabilities import Limits

SIDE = 8  # of a workgroup
PROJECTION_TILE = 4 * SIDE
LEAST_SOFTMAX_THREADS = 32


def product_loops(terms: int, from_pack: int, to_pack: int) -> int:
    """The loop iterations of qk_cross or qkv_cross for a sum of `terms` texels: the sum's, then the stores'."""
    return (ceil_div(terms, SIDE) * (SIDE + 2) if from_pack == to_pack == 4 else terms) + 6


def softmax_loops(keys: int) -> int:
    return 3 * (ceil_div(keys, LEAST_SOFTMAX_THREADS) + 1) + 2 * (LEAST_SOFTMAX_THREADS + 1)


def projection_piece(limits: Limits, depth: int, outputs: int) -> tuple[int, int]:
    """The tokens and the outputs that one dispatch of a projection takes."""
    elements, most = limits.binding_reach // 4, min(limits.workgroup_count) * PROJECTION_TILE
    columns = max(1, min(outputs, elements // depth, most))
    bounded_work = max(limits.submission_work // (2 * columns * depth), PROJECTION_TILE)
    return max(1, min(elements // max(depth, outputs), bounded_work, most)), columns
