"""`attention(kernel="staged")`: MNN's pipelines, with `attention`'s meaning."""

import itertools
import math
from dataclasses import replace

from vkattn.core.tensor import Tensor
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.ported.dense_mask import dense_mask, diagonal_of, mask_planes, needs_mask, refuse_options
from vkattn.ports.mnn.budget import Sizes
from vkattn.ports.mnn.moves import clear_values
from vkattn.ports.mnn.plan import plan_staged
from vkattn.ports.mnn.products import Scoring
from vkattn.ports.mnn.stages import Job, run_pipeline
from vkattn.ports.scratch import Scratch
from vkattn.ports.workgroups import Slice


def run_staged(call: AttentionCall) -> None:
    """Fill `call.out`, or raise `UnsupportedError` before anything is dispatched."""
    refuse_options(call, "staged", supported=("kv_lens", "softcap", "sinks", "return_lse"))
    batch, heads, q_len, head_dim = call.q.shape
    _, kv_heads, kv_len, value_dim = call.v.shape
    itemsize = max(array.dtype.itemsize for array in (call.q, call.k, call.v))
    sizes = Sizes(batch, heads, kv_heads, q_len, kv_len, head_dim, value_dim, itemsize)
    plain_scores = call.softcap is None and not needs_mask(call)
    plan = plan_staged(call.device.capabilities, sizes, plain_scores=plain_scores)
    scratch = Scratch(call.device)
    for item, kv_head in itertools.product(range(0, batch, plan.items), range(0, kv_heads, plan.kv_heads)):
        items, groups = range(batch)[item : item + plan.items], range(kv_heads)[kv_head : kv_head + plan.kv_heads]
        run_pipeline(plan.pipeline, _job(call, sizes, scratch, items, groups))


def _job(call: AttentionCall, sizes: Sizes, scratch: Scratch, items: range, kv_heads: range) -> Job:
    group_size = sizes.heads // sizes.kv_heads
    heads = range(kv_heads.start * group_size, kv_heads.stop * group_size)

    def block(array: Tensor, part: range) -> Tensor:
        return array.narrow(0, items.start, len(items)).narrow(1, part.start, len(part))

    def token_major(array: Tensor, part: range) -> Tensor:
        return block(array, part).permute(0, 2, 1, 3)

    def masks(part: Slice) -> Tensor:
        mask = dense_mask(call, items, heads, part, scratch=scratch)
        assert mask is not None
        return mask.reshape(mask_batch * mask_heads, len(part.queries), part.keys)

    value = token_major(call.v, kv_heads)
    if call.kv_lens is not None:
        value = scratch.copied("value", value)
        clear_values(value, call.kv_lens.narrow(0, items.start, len(items)))
    masked = needs_mask(call)
    mask_batch, mask_heads = mask_planes(call, len(items), len(heads))
    # With -inf for hidden keys, in place of MNN's finite value, a row that sees nothing gives zeros.
    scoring = Scoring(
        call.scale, "add" if masked else "none", -math.inf, call.softcap or 0.0, mask_batch, mask_heads, sizes.kv_len
    )
    return Job(
        replace(sizes, batch=len(items), heads=len(heads), kv_heads=len(kv_heads)),
        scratch,
        token_major(call.q, heads),
        token_major(call.k, kv_heads),
        value,
        token_major(call.out, heads),
        scoring,
        masks=masks if masked else None,
        diagonal=diagonal_of(call),
        sinks=None if call.sinks is None else call.sinks.narrow(0, heads.start, len(heads)),
        lse=None if call.lse is None else block(call.lse, heads),
    )
