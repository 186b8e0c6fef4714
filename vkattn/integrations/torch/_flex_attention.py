"""PyTorch's `flex_attention`, on the `score_mod` and `mask_mod` of `vkattn.attention`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from vkattn import attention
from vkattn.core.torch_calls import autocast, forward_only
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integers import ceil_div

Function = Callable[..., Any]

_HIDDEN, _PARTIAL, _FULL = 0, 1, 2
_ENDLESS_BLOCK = 1 << 30  # the size of the one block of the BlockMask that PyTorch makes for a call with none


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Function | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """`torch.nn.attention.flex_attention.flex_attention`, for inference on CPU tensors.

    A `BlockMask` means what it does to PyTorch's compiled kernel: its `mask_mod` decides within the partial blocks, a
    full block is visible, and any other is hidden. `kernel_options` tune that kernel, and are ignored.
    """
    if return_lse and return_aux is not None:
        raise InvalidArgumentError("return_lse and return_aux are both given; pass return_aux=AuxRequest(lse=True)")
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise InvalidArgumentError(f"return_aux is {type(return_aux).__name__}; pass an AuxRequest")
    if getattr(return_aux, "max_scores", False):
        raise UnsupportedError("return_aux asks for max_scores, which vkattn's kernels do not find; ask only for lse")
    with_lse = bool(return_lse or (return_aux is not None and return_aux.lse))
    inputs = [autocast(each) for each in (query, key, value)]
    compute = functools.partial(_attend, inputs, score_mod, block_mask, scale, enable_gqa, with_lse)
    result = forward_only("flex_attention", compute, *inputs)
    if return_aux is None:
        return result
    from torch.nn.attention.flex_attention import AuxOutput

    return (result[0], AuxOutput(lse=result[1])) if with_lse else (result, AuxOutput())


def _attend(
    inputs: list[Any], score_mod: Function | None, block_mask: Any, scale: float | None, gqa: bool, with_lse: bool
) -> Any:
    for name, tensor in zip(("query", "key", "value"), inputs, strict=True):
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested or tensor.ndim != 4:
            raise InvalidArgumentError(f"{name} must be a PyTorch tensor of [batch, heads, tokens, head size]")
    query, key, value = inputs
    batch, heads, queries, _ = query.shape
    if heads != key.shape[1] and not gqa:
        raise InvalidArgumentError(f"query has {heads} heads and key {key.shape[1]}; pass enable_gqa=True")
    key, value = (each.expand(batch, -1, -1, -1) if len(each) == 1 else each for each in (key, value))
    mask_mod = None if block_mask is None else _mask_mod_of(block_mask, batch, heads, queries, key.shape[2])
    return attention(query, key, value, scale=scale, score_mod=score_mod, mask_mod=mask_mod, return_lse=with_lse)


def _mask_mod_of(block_mask: Any, batch: int, heads: int, queries: int, keys: int) -> Function | None:
    """One function for the blocks and the `mask_mod`. Nothing tells whether the blocks were made from that."""
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    if not isinstance(block_mask, BlockMask):
        raise InvalidArgumentError(
            f"block_mask is {type(block_mask).__name__}; pass a BlockMask, or give vkattn.attention a mask_mod"
        )
    mask_mod: Function = block_mask.mask_mod
    if getattr(mask_mod, "__name__", None) == "_sliced_mask_mod_error":
        raise InvalidArgumentError("block_mask was sliced, and has lost its mask_mod; assign it one with the offset")
    rows, columns = block_mask.BLOCK_SIZE
    lengths = tuple(getattr(block_mask, "seq_lengths", (queries, keys)))
    if lengths != (queries, keys) and min(rows, columns) < _ENDLESS_BLOCK:
        raise InvalidArgumentError(
            f"block_mask is for {lengths[0]} queries and {lengths[1]} keys, but the call has {queries} and {keys}; "
            "make one for these lengths"
        )
    kinds = _block_kinds(block_mask, ceil_div(queries, rows), ceil_div(keys, columns))
    if kinds.shape[0] not in (1, batch) or kinds.shape[1] not in (1, heads):
        raise InvalidArgumentError(
            f"block_mask is for {kinds.shape[0]} items and {kinds.shape[1]} heads, but query has {batch} and {heads}"
        )
    if (kinds == _FULL).all():
        return None
    if (kinds == _PARTIAL).all():
        return None if mask_mod is noop_mask else mask_mod
    # An axis along which nothing changes is dropped, so that the mask does not seem to depend on it.
    varies = (bool((kinds != kinds[:1]).any()), bool((kinds != kinds[:, :1]).any()))
    table = torch.from_numpy(kinds[tuple(slice(None) if each else 0 for each in varies)])

    @functools.wraps(mask_mod)  # so that its signature is checked
    def with_blocks(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        kind = table[(*itertools.compress((b, h), varies), q_idx // rows, kv_idx // columns)]
        return np.where(kind == _PARTIAL, mask_mod(b, h, q_idx, kv_idx), kind == _FULL)

    return with_blocks


def _block_kinds(block_mask: Any, rows: int, columns: int) -> Any:
    """[items, heads, rows, columns], from the lists of each row's partial and full blocks."""
    listed = block_mask.kv_indices.shape
    if len(listed) > 4 or listed[-2] < rows:
        raise InvalidArgumentError(f"block_mask has kv_indices of {tuple(listed)}, but needs [B, H, {rows}, blocks]")
    kinds = np.full((*(1, 1, *listed[:-2])[-2:], rows, columns), _HIDDEN, np.int32)
    count = 0
    for kind, counts, indices in (
        (_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            indices, counts = indices.cpu().numpy()[..., :rows, :], counts.cpu().numpy()[..., :rows, None]
            indices = np.broadcast_to(indices, (*kinds.shape[:-1], indices.shape[-1]))
            places = np.nonzero((np.arange(indices.shape[-1]) < counts) & (indices < columns))
            if (indices[places] < 0).any():
                raise InvalidArgumentError("block_mask lists a negative block; make its counts leave out any padding")
            kinds[(*places[:-1], indices[places])] = kind
            count += len(places[0])
    if count != np.count_nonzero(kinds):
        raise InvalidArgumentError("block_mask lists a block twice in one row; list it once")
    return kinds
