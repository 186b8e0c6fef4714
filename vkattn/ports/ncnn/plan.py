"""Cuts the work of ncnn's shaders into pieces that fit a device."""

from typing import NamedTuple

from vkattn.errors import UnsupportedError
from vkattn.integers import ceil_div, round_up
from vkattn.ports.ncnn.budget import SIDE, product_loops, softmax_loops
from vkattn.ports.workgroups import causal_slice, score_bytes
from vkattn.runtime.capabilities import Capabilities

# Of each scratch array, unless one head with four queries needs more.
SCRATCH_BYTES = 32 * 2**20


class CrossProblem(NamedTuple):
    batch: int
    heads: int
    group: int  # query heads per KV head
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    causal: bool = False  # a piece skips the keys that lie ahead of all its queries


class Packs(NamedTuple):
    """How many elements share a texel along each axis: 1 or 4. An axis is padded to a multiple."""

    queries: int
    depth: int
    values: int


class CrossPiece(NamedTuple):
    """What one pass takes. Its heads are whole groups, or lie within one."""

    items: int
    heads: int
    queries: int


def ncnn_packs(problem: CrossProblem) -> Packs:
    """ncnn's own rule: pack an axis if 4 divides it."""
    return Packs(*(1 if size % 4 else 4 for size in (problem.q_len, problem.head_dim, problem.value_dim)))


def plan_cross(capabilities: Capabilities, problem: CrossProblem, packs: Packs, image_side: int | None) -> CrossPiece:
    """The largest piece, or `UnsupportedError` if the smallest is too large: the keys are never split."""
    limits, keys = capabilities.limits, problem.kv_len
    depth = max(round_up(problem.head_dim, packs.depth), round_up(problem.value_dim, packs.values))
    depth_texels = max(ceil_div(problem.head_dim, packs.depth), ceil_div(problem.value_dim, packs.values))
    groups = min(limits.workgroup_count)
    side = image_side or 2**31
    loops = max(
        product_loops(ceil_div(problem.head_dim, packs.depth), packs.depth, packs.queries),
        product_loops(keys, packs.queries, packs.values),
        softmax_loops(keys),
    )
    for what, wanted, limit in (
        ("texels along an image's axis", max(keys, depth_texels, packs.queries), side),
        ("workgroups along an axis", ceil_div(max(keys, depth_texels), SIDE), groups),
        ("bytes in one binding", 4 * max(depth, 4) * max(keys, 4), limits.binding_reach),
        ("loop iterations in one invocation", loops, limits.loop_iterations),
    ):
        if wanted > limit:
            raise UnsupportedError(
                f"ncnn's shaders need {wanted:,} {what} for {keys:,} keys of {depth:,} channels; "
                f'{capabilities.name} allows {limit:,}. Use kernel="auto"'
            )

    elements = score_bytes(capabilities, SCRATCH_BYTES) // 4
    scores = min(elements, limits.submission_work // (2 * depth))
    most_queries = min(scores // keys, elements // depth, groups * packs.queries, side)
    if problem.causal:
        most_queries = min(most_queries, causal_slice(capabilities, problem.batch * problem.heads, problem.q_len))
    queries = min(max(most_queries // packs.queries, 1) * packs.queries, round_up(problem.q_len, packs.queries))
    matrices = max(
        1,
        min(
            scores // (queries * keys),
            elements // (depth * max(queries, keys)),
            side // max(depth_texels, queries // packs.queries),
            groups,
        ),
    )
    if matrices >= problem.heads:
        return CrossPiece(min(matrices // problem.heads, problem.batch), problem.heads, queries)
    if matrices >= problem.group:
        return CrossPiece(1, matrices // problem.group * problem.group, queries)
    return CrossPiece(1, max(heads for heads in range(1, matrices + 1) if problem.group % heads == 0), queries)
