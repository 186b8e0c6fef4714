"""Attention over keys that are sharded across the ranks of a `torch.distributed` group."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed

from vkattn import Tensor, merge_states, to_device
from vkattn import attention as local_attention
from vkattn.core.arguments import MOST_TOKENS, as_integer, flag, head_major, item_integers
from vkattn.core.arrays import ArrayLike, DeviceLike, as_array, common_device, deliver
from vkattn.core.torch_calls import forward_only
from vkattn.dtypes import HostArray
from vkattn.errors import ArgumentTypeError, InvalidArgumentError, VkattnError

__all__ = ["attention"]

_NOT_A_MEMBER = torch.distributed.GroupMember.NON_GROUP_MEMBER  # what `new_group` gives the ranks that it leaves out


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    group: torch.distributed.ProcessGroup | None = None,
    q_offset: ArrayLike = None,
    kv_lens: ArrayLike = None,
    sinks: ArrayLike = None,
    layout: str = "bhsd",
    return_lse: bool = False,
    device: DeviceLike | None = None,
    **options: Any,
) -> Any:
    """`vkattn.attention` over the keys of all ranks, taken in rank order. Every rank calls it, and gets the result.

    Each rank passes the same `q` and its own `k` and `v`, of any length, 0 included. `kv_lens`, `mask`, `bias` and
    `block_table` describe the rank's own keys. The other options are the same on all ranks, and positions count
    through the whole sequence. `group` must carry CPU tensors, as gloo does. If one rank fails, all raise.
    """
    if not torch.distributed.is_initialized():
        raise InvalidArgumentError('there is no process group; call torch.distributed.init_process_group("gloo") first')
    if not isinstance(group, torch.distributed.ProcessGroup | None) and as_integer(group) != _NOT_A_MEMBER:
        raise ArgumentTypeError(f"group is {group!r}; pass a torch.distributed.ProcessGroup")
    rank = torch.distributed.get_rank(group)
    if rank < 0:
        raise InvalidArgumentError("group does not include this process; call attention on its members only")

    def compute() -> Any:
        with _together(group) as shared:
            if options.get("out") is not None:
                raise InvalidArgumentError("out is given, but distributed attention allocates its result; leave it out")
            with_lse = flag("return_lse", return_lse)
            queries, keys, values = (head_major(x, name, layout) for name, x in (("q", q), ("k", k), ("v", v)))
            on = common_device(device, {"q": queries, "k": keys, "v": values})
            lengths = _per_item(keys.shape[2] if kv_lens is None else kv_lens, "kv_lens", queries.shape[0], 0)
            shared += [queries.shape, queries.dtype.name, values.shape[3], layout]
        all_lengths = np.stack(_gather(lengths, group))

        with _together(group):
            first = all_lengths.sum(axis=0) - queries.shape[2]
            if q_offset is not None:
                first = _per_item(q_offset, "q_offset", queries.shape[0], -MOST_TOKENS)
            part = local_attention(
                *(q, k, v),
                q_offset=first - all_lengths[:rank].sum(axis=0),
                kv_lens=kv_lens,
                sinks=sinks if rank == 0 else None,  # a sink counts once
                layout=layout,
                return_lse=True,
                device=on,
                **options,
            )
            output, lse = (_on_host(array, "result") for array in part)
        outputs, lses = _gather(output, group), _gather(lse, group)
        merged = merge_states([to_device(each, on) for each in outputs], lses, layout=layout)
        result = deliver(merged[0], q, queries.dtype)
        return (result, deliver(merged[1], q)) if with_lse else result

    inputs = (q, k, v, q_offset, kv_lens, sinks, *options.values())
    return forward_only("vkattn's distributed attention", compute, *inputs)


@contextlib.contextmanager
def _together(group: torch.distributed.ProcessGroup | None) -> Iterator[list[object]]:
    """Runs a rank's own step, so that no rank is left waiting for one that raised. All must fill the list alike."""
    shared: list[object] = []
    try:
        yield shared
    except Exception:
        _gather(np.array([-1], np.int64), group)
        raise
    reports = np.concatenate(_gather(np.array([zlib.crc32(repr(shared).encode())], np.int64), group))
    if (reports < 0).any():
        raise VkattnError(f"attention failed on rank {int(reports.argmin())} of the group; see the error there")
    if (reports != reports[0]).any():
        raise InvalidArgumentError(
            f"q's shape and dtype, v's head size and layout are {shared} here, but not on all ranks"
        )


def _gather(array: HostArray, group: torch.distributed.ProcessGroup | None) -> list[HostArray]:
    """Every rank's `array`. It travels as bytes, which every back end carries."""
    mine = torch.from_numpy(array.flatten().view(np.uint8))
    parts = [torch.empty_like(mine) for _ in range(torch.distributed.get_world_size(group))]
    torch.distributed.all_gather(parts, mine, group=group)
    return [np.frombuffer(part.numpy(), array.dtype).reshape(array.shape) for part in parts]


def _on_host(value: ArrayLike, name: str) -> HostArray:
    array = as_array(value, name)
    return array.numpy() if isinstance(array, Tensor) else array


def _per_item(value: ArrayLike, name: str, batch: int, low: int) -> HostArray:
    return _on_host(item_integers(name, value, batch, low, MOST_TOKENS), name).astype(np.int64)
