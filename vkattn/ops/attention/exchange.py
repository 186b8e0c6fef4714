"""The memory through which the splits of a decode step merge within their own dispatch: see merge_by_last.glsl."""

import numpy as np

from vkattn.core.tensor import Tensor
from vkattn.dtypes import INT32
from vkattn.ops.attention.call import AttentionCall, KeyPiece
from vkattn.ops.attention.launchers import record_floats
from vkattn.ops.attention.plan.tiling import AttentionTiling
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer

_MOST_HEADS = 256  # as in merge_by_last.glsl
_WORDS = 1 << 18
_MOST_RECORDS_OF_A_HEAD = 160  # one workgroup reads them all, so more are merged sooner by a dispatch of their own


def exchange_for(call: AttentionCall, tiling: AttentionTiling, pieces: list[KeyPiece]) -> Tensor | None:
    """None where the call has no splits, or needs merge.comp for them."""
    items, heads, queries, value_dim = call.out.shape
    kv_heads, splits = call.k.shape[1], pieces[0].splits
    rows = queries * heads // kv_heads
    if not tiling.merges_splits or len(pieces) > 1 or splits == 1 or call.lse is not None:
        return None
    if rows > tiling.rows or rows * splits > _MOST_RECORDS_OF_A_HEAD or items * kv_heads > _MOST_HEADS:
        return None
    device = call.device
    words = _MOST_HEADS + items * kv_heads * rows * splits * record_floats(value_dim)
    if words > _WORDS or device.capabilities.limits.binding_reach < 4 * _WORDS:
        return None
    buffer = device.memo("exchange of splits", lambda: _zeroed(device))
    device.discard(buffer)  # no result of an earlier call is read, so its taints do not pass on
    return Tensor(device, buffer, INT32, (_WORDS,), (1,), 0)


def _zeroed(device: Device) -> Buffer:
    """Each dispatch leaves the counts at 0 for the next. All share this one buffer, so they run one after another."""
    buffer = device.allocate(4 * _WORDS)
    buffer.outlives_calls = True
    device.upload(buffer, 0, np.zeros(_MOST_HEADS), INT32)
    return buffer
