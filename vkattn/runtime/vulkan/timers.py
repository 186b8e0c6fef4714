"""Timestamps around dispatches."""

from collections.abc import Callable
from typing import Any

from vkattn.errors import UnsupportedError
from vkattn.runtime.vulkan.api import check, ffi, vk
from vkattn.runtime.vulkan.commands import CommandBuffer
from vkattn.runtime.vulkan.context import Context
from vkattn.runtime.vulkan.queue import Queue

_QUERIES = 512


class TimerPool:
    """Times a fixed number of dispatches, and is freed with the last of their results."""

    def __init__(self, context: Context, queue: Queue) -> None:
        if not context.physical.timestamp_bits:
            raise UnsupportedError(f"profile() needs timestamps, which {context.capabilities.name} lacks")
        self._context = context
        self._queue = queue
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=_QUERIES)
        self._handle = context.create("QueryPool", info)
        context.tie(self, [self._handle])
        self._used = 0

    @property
    def is_full(self) -> bool:
        return self._used == _QUERIES

    def time(self, arguments: tuple[Any, ...], work: int) -> Callable[[], float]:
        first = self._used
        self._used += 2
        self._queue.add((CommandBuffer.timed_dispatch, (self._handle.raw, first, arguments)), work)
        submission = self._queue.newest
        return lambda: self._seconds(submission, first)

    def _seconds(self, submission: int, first: int) -> float:
        context, ticks = self._context, ffi.new("uint64_t[2]")
        self._queue.wait(submission)
        flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
        result = context.calls.vkGetQueryPoolResults(context.device, self._handle.raw, first, 2, 16, ticks, 8, flags)
        check(result, "reading timestamps")
        elapsed = (ticks[1] - ticks[0]) % (1 << context.physical.timestamp_bits)
        return float(elapsed * context.physical.properties.limits.timestampPeriod * 1e-9)
