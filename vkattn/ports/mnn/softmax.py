"""The softmax between a pipeline's two products."""

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ports.mnn.grid import GROUP_SIZE, run


def _row_invocations(key_major: bool) -> int:
    return GROUP_SIZE // 4 if key_major else GROUP_SIZE


def softmax_loops(keys: int, key_major: bool) -> int:
    """Three passes over the keys, and two reductions."""
    return 3 * ceil_div(keys, _row_invocations(key_major)) + 20


def softmax(scores: Tensor, kv_len: int, sinks: Tensor | None = None, lse: Tensor | None = None) -> None:
    """In place, over the first `kv_len` keys of fp32 `scores` [batch, heads, queries, keys]; the rest become 0.

    `scores` is a dense array, or a transposed or narrowed view of its last two axes. `lse` is dense.
    """
    batch, heads, q_len, keys = scores.shape
    _, head_stride, query_stride, key_stride = scores.strides
    rows, key_major = batch * heads * q_len, key_stride != 1
    lanes = _row_invocations(key_major)
    run(
        "staged_softmax",
        dict(scores=scores, sinks=sinks, lse=lse),
        rows * lanes,
        switches=dict(group_rows=GROUP_SIZE // lanes, has_sinks=sinks is not None, has_lse=lse is not None),
        push=dict(rows=rows, heads=heads, q_len=q_len, kv_len=kv_len, padded_kv=keys)
        | dict(head_stride=head_stride, query_stride=query_stride, key_stride=key_stride),
        loops=softmax_loops(keys, key_major),
        work=64 * ceil_div(keys, lanes),
    )
