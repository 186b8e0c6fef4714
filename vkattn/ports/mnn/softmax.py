"""The softmax between a pipeline's two products."""

from vkattn.core.tensor import Tensor
from vkattn.integers import ceil_div
from vkattn.ports.mnn.budget import KEY_MAJOR_ROWS, softmax_loops
from vkattn.ports.mnn.grid import quads, run
from vkattn.ports.workgroups import plan_softmax


def softmax(scores: Tensor, kv_len: int, sinks: Tensor | None = None, lse: Tensor | None = None) -> None:
    """In place, over the first `kv_len` keys of fp32 `scores` [batch, heads, queries, keys]; the rest become 0.

    `scores` is a dense array, or a transposed or narrowed view of its last two axes. `lse` is dense.
    """
    batch, heads, q_len, keys = scores.shape
    _, head_stride, query_stride, key_stride = scores.strides
    rows, key_major = batch * heads * q_len, key_stride != 1
    sharing = plan_softmax(scores.device.capabilities, quads(keys), KEY_MAJOR_ROWS if key_major else 1)
    aligned = not key_major and keys % 4 == 0
    run(
        "staged_softmax",
        dict(scores=scores, sinks=sinks, lse=lse),
        rows * sharing.shares,
        switches=dict(has_sinks=sinks is not None, has_lse=lse is not None, aligned=aligned, **sharing.constants),
        push=dict(rows=rows, heads=heads, q_len=q_len, kv_len=kv_len, padded_kv=keys)
        | dict(head_stride=head_stride, query_stride=query_stride, key_stride=key_stride),
        loops=softmax_loops(keys),
        work=64 * ceil_div(keys, sharing.shares),
    )
