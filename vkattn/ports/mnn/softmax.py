"""The softmax between a pipeline's two products."""

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ports.mnn.budget import THREADS, softmax_loops, softmax_threads_per_row
from vkattn.ports.mnn.grid import run


def softmax(scores: Tensor, kv_len: int, sinks: Tensor | None = None, lse: Tensor | None = None) -> None:
    """In place, over the first `kv_len` keys of fp32 `scores` [batch, heads, queries, keys]; the rest become 0.

    `scores` is a dense array, or a transposed or narrowed view of its last two axes. `lse` is dense.
    """
    batch, heads, q_len, keys = scores.shape
    _, head_stride, query_stride, key_stride = scores.strides
    rows, key_major = batch * heads * q_len, key_stride != 1
    threads_per_row = softmax_threads_per_row(key_major)
    run(
        "staged_softmax",
        dict(scores=scores, sinks=sinks, lse=lse),
        rows * threads_per_row,
        switches=dict(group_rows=THREADS // threads_per_row, has_sinks=sinks is not None, has_lse=lse is not None),
        push=dict(rows=rows, heads=heads, q_len=q_len, kv_len=kv_len, padded_kv=keys)
        | dict(head_stride=head_stride, query_stride=query_stride, key_stride=key_stride),
        loops=softmax_loops(keys, key_major),
        work=64 * ceil_div(keys, threads_per_row),
    )
