"""Keeps the command buffers of short submissions that recur, as those of a decode loop do."""

from collections import OrderedDict

from vkattn.runtime.vulkan.commands import Command, CommandBuffer, create_pool
from vkattn.runtime.vulkan.context import Context

_MOST_COMMANDS = 16
_MOST_KEPT = 256
_MOST_SEEN = 4096


class _Kept:
    __slots__ = ("commands", "submission")

    def __init__(self, commands: CommandBuffer) -> None:
        self.commands = commands
        self.submission = 0  # the last that runs it


class EncodedBatches:
    """A batch is kept from the second time that it is seen. It holds its pipelines, but not its buffers."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._pool = create_pool(context)
        # Without the extension, each command buffer would need a descriptor pool.
        self._most_commands = _MOST_COMMANDS if "VK_KHR_push_descriptor" in context.extensions else 0
        self._kept: OrderedDict[tuple[Command, ...], _Kept] = OrderedDict()  # the least recently used first
        self._spare: list[_Kept] = []
        self._seen: set[int] = set()
        self._epoch = context.epoch

    def find(self, batch: list[Command], submission: int, completed: int) -> CommandBuffer | None:
        """One that holds `batch`, to run as that submission. Those up to `completed` have ended."""
        if len(batch) > self._most_commands:
            return None
        if self._epoch is not (epoch := self._context.epoch):  # a new object may have the handle of one that is gone
            outdated, self._kept = self._kept, OrderedDict()
            self._spare += outdated.values()
            self._seen.clear()
            self._epoch = epoch
        key = tuple(batch)
        if (kept := self._kept.get(key)) is not None:
            self._kept.move_to_end(key)
        elif self._recurs(hash(key)) and (kept := self._unused(completed)) is not None:
            kept.commands.encode(batch)
            self._kept[key] = kept
        else:
            return None
        kept.submission = submission
        return kept.commands

    def _recurs(self, digest: int) -> bool:
        if digest in self._seen:
            return True
        if len(self._seen) >= _MOST_SEEN:
            self._seen.clear()
        self._seen.add(digest)
        return False

    def _unused(self, completed: int) -> _Kept | None:
        if not self._spare:
            if len(self._kept) < _MOST_KEPT:
                return _Kept(CommandBuffer(self._context, replayed=True, pool=self._pool))
            self._spare.append(self._kept.popitem(last=False)[1])
        return self._spare.pop() if self._spare[-1].submission <= completed else None
