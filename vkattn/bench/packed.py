"""The benchmark's packed sequences: their inputs and float64 values, and vkattn's calls."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import vkattn
from vkattn import reference
from vkattn.bench.data import Checker, normal, spread
from vkattn.bench.operands import PAGE_SIZE, Operands
from vkattn.bench.work import Packed
from vkattn.dtypes import INT32, HostArray
from vkattn.integers import ceil_div
from vkattn.runtime.device import Device


class PackedData(NamedTuple):
    q: HostArray  # [tokens,H,D], which `error` takes too
    k: HostArray  # packed likewise, or a pool of pages
    v: HostArray
    starts: HostArray  # cu_seqlens_q
    block_table: HostArray | None
    error: Checker


def packed_data(work: Packed) -> PackedData:
    starts = np.cumsum([0, *work.q_lens], dtype=INT32)
    q = normal(1, (sum(work.q_lens), work.heads, work.head_dim), work.dtype)
    shape: tuple[int, ...] = (len(q), work.kv_heads, work.head_dim)
    table = None
    if work.paged_lens:
        pages = len(work.q_lens) * ceil_div(max(work.kv_lens), PAGE_SIZE)
        table = np.random.default_rng(0).permutation(pages).astype(INT32).reshape(len(work.q_lens), -1)
        shape = (pages, work.kv_heads, PAGE_SIZE, work.head_dim)
    k, v = (normal(seed, shape, work.dtype) for seed in (2, 3))

    # Each of these sequences is checked on its own: the long ones' results are small, and would be drowned.
    by_length = np.argsort(work.q_lens)
    sequences = by_length[spread(len(by_length), 6)]
    checks = []
    for sequence, head in zip(sequences, np.resize(spread(work.heads, 4), len(sequences)), strict=True):
        q_len, kv_len, start = work.q_lens[sequence], work.kv_lens[sequence], starts[sequence]
        rows, kv_head = spread(q_len, 8), head * work.kv_heads // work.heads
        place = (slice(start, start + kv_len) if table is None else table[sequence], kv_head)
        keys, values = (array[place].reshape(1, 1, -1, work.head_dim)[:, :, :kv_len] for array in (k, v))
        visible = np.arange(kv_len) <= rows[:, None] + kv_len - q_len
        want = reference.attention(q[None, None, start + rows, head], keys, values, mask=visible)
        checks.append(((start + rows, head), want[0, 0]))

    def error(result: HostArray) -> float:
        return max(reference.relative_error(result[place], want) for place, want in checks)

    return PackedData(q, k, v, starts, table, error)


def packed_operands(device: Device, work: Packed, copies: int) -> Operands:
    data, upload = packed_data(work), functools.partial(vkattn.to_device, device=device)
    keys = [(upload(data.k), upload(data.v)) for _ in range(copies)]
    calls: list[tuple[vkattn.Tensor, Callable[..., object]]] = []
    for sequences in _runs(work) if work.apart else [slice(None)]:
        q = data.q[data.starts[:-1][sequences][0] : data.starts[1:][sequences][-1]]
        options = {}
        if data.block_table is not None:
            options = {"block_table": upload(data.block_table[sequences])}
            options["kv_lens"] = upload(np.array(work.kv_lens[sequences]))
        attend: Callable[..., object]
        if work.apart:
            q = q.reshape(len(work.q_lens[sequences]), -1, *q.shape[1:]).swapaxes(1, 2)
            attend = functools.partial(vkattn.attention, causal=q.shape[2] > 1)
        else:
            options["cu_seqlens_q"] = upload(data.starts)
            attend = functools.partial(vkattn.attention_varlen, max_seqlen_k=max(work.kv_lens), causal=True)
        out = upload(np.full(q.shape, np.nan, q.dtype))
        calls.append((out, functools.partial(attend, upload(q), **options, out=out)))
    check = data.error  # so that the host's arrays can go

    def call(index: int) -> None:
        for _, attend in calls:
            attend(*keys[index % copies])

    def error() -> float:
        results = [out.numpy().swapaxes(1, 2) if work.apart else out.numpy() for out, _ in calls]
        return check(np.concatenate([result.reshape(-1, work.heads, work.head_dim) for result in results]))

    return Operands(call, calls[0][0], error)


def _runs(work: Packed) -> list[slice]:
    """Of sequences with equally many queries."""
    edges = [0, *(np.flatnonzero(np.diff(work.q_lens)) + 1), len(work.q_lens)]
    return [slice(start, end) for start, end in zip(edges, edges[1:], strict=False)]
