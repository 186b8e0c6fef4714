"""Numbered submissions, in order, with a bounded number in flight.

Python raises KeyboardInterrupt only on entering a function, after a call and at the end of a loop. So each step here
updates the books first and calls the driver next, with nothing between: a command runs exactly once.
"""

import time
from collections import deque

from vkattn.errors import DeviceLostError
from vkattn.runtime.vulkan.api import CData, check, ffi, result_name, vk
from vkattn.runtime.vulkan.commands import Command, CommandBuffer
from vkattn.runtime.vulkan.context import Cleanup, Context

IN_FLIGHT = 16
_COMMANDS_PER_SUBMISSION = 256
_WAIT_SLICE_NS = 50_000_000  # Python sees Ctrl-C between two slices
_SPIN_SECONDS = 200e-6  # waking a thread takes longer than a small dispatch does
_NOT_YET = (vk.VK_NOT_READY, vk.VK_TIMEOUT)


class _Frame:
    def __init__(self, context: Context) -> None:
        self.fence = context.create("Fence", vk.VkFenceCreateInfo()).raw
        self.fences = ffi.new("VkFence[]", [self.fence])
        self.commands = CommandBuffer(context, replayed=False)


class Queue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls = context.calls
        self._device = context.device
        out = ffi.new("VkQueue *")
        self._calls.vkGetDeviceQueue(self._device, context.physical.queue_family, 0, out)
        self._raw = out[0]
        self._frames = [_Frame(context) for _ in range(IN_FLIGHT)]
        self._budget = context.capabilities.limits.submission_work
        self._spins = context.capabilities.type != "software"  # which needs the core for the work itself
        self._pending: list[Command] = []
        self._pending_work = 0
        self._retired: deque[tuple[int, Cleanup]] = deque()
        self._empty: CommandBuffer | None = None
        self.submitted = 0
        self.completed = 0

    @property
    def newest(self) -> int:
        """The number of the submission that holds, or will hold, the last command."""
        return self.submitted + bool(self._pending)

    def add(self, command: Command, work: int = 0) -> None:
        if self._pending_work + work > self._budget or len(self._pending) >= _COMMANDS_PER_SUBMISSION:
            self.flush()
        self._pending_work += work
        self._pending.append(command)

    def flush(self) -> None:
        if self._pending:
            frame = self._next_frame()
            frame.commands.encode(self._pending)
            self._submit(frame.commands.submit_info, frame)

    def submit(self, commands: CommandBuffer) -> None:
        """Run a command buffer that was encoded beforehand."""
        if self._pending:
            self.flush()
        self._submit(commands.submit_info, self._next_frame())

    def wait(self, submission: int) -> None:
        if submission > self.submitted:
            self.flush()
        if submission > self.completed:
            frame = self._frames[submission % IN_FLIGHT]
            result = self._spin(frame.fence) if self._spins else vk.VK_NOT_READY
            while result in _NOT_YET:
                result = self._calls.vkWaitForFences(self._device, 1, frame.fences, 1, _WAIT_SLICE_NS)
            check(result, "waiting for the device")
            self.completed = submission

    def is_done(self, submission: int) -> bool:
        if self.completed < submission <= self.submitted:
            result = self._calls.vkGetFenceStatus(self._device, self._frames[submission % IN_FLIGHT].fence)
            check(result, "waiting for the device")
            if result == vk.VK_SUCCESS:
                self.completed = submission
        return submission <= self.completed

    def retire(self, cleanup: Cleanup) -> None:
        """Run `cleanup` once all the work so far is done."""
        self._retired.append((self.newest, cleanup))

    def collect(self) -> None:
        """Destroy what has been dropped and is no longer in use."""
        while self._context.dropped:
            self.retire(self._context.next_cleanup())
        while self._retired and self.is_done(self._retired[0][0]):
            self._retired.popleft()[1]()

    def round_trip(self) -> None:
        if self._empty is None:
            empty = CommandBuffer(self._context, replayed=True)
            empty.encode(())
            self._empty, self._empty_frame = empty, _Frame(self._context)
        calls, frame = self._calls, self._empty_frame
        calls.vkResetFences(self._device, 1, frame.fences)
        check(calls.vkQueueSubmit(self._raw, 1, self._empty.submit_info, frame.fence), "submitting work")
        check(calls.vkWaitForFences(self._device, 1, frame.fences, 1, 2**64 - 1), "waiting for the device")

    def _spin(self, fence: CData) -> int:
        status, device, deadline = self._calls.vkGetFenceStatus, self._device, time.perf_counter() + _SPIN_SECONDS
        result: int = status(device, fence)
        while result > 0 and time.perf_counter() < deadline:
            result = status(device, fence)
        return result

    def _next_frame(self) -> _Frame:
        submission = self.submitted + 1
        if submission - IN_FLIGHT > self.completed:
            self.wait(submission - IN_FLIGHT)
        frame = self._frames[submission % IN_FLIGHT]
        check(self._calls.vkResetFences(self._device, 1, frame.fences), "vkResetFences")
        return frame

    def _submit(self, info: CData, frame: _Frame) -> None:
        submit, sent = self._calls.vkQueueSubmit, self._pending
        self._pending = []
        self._pending_work = 0
        self.submitted += 1
        result = submit(self._raw, 1, info, frame.fence)
        if result == vk.VK_ERROR_OUT_OF_HOST_MEMORY or result == vk.VK_ERROR_OUT_OF_DEVICE_MEMORY:
            self.submitted -= 1  # Vulkan promises that nothing has changed, so the commands can wait for another try
            self._pending = sent
        elif result:
            raise DeviceLostError(
                f"submitting work failed with {result_name(result)}; the tensors are gone, so open a new Device"
            )
        check(result, "submitting work")
        if self._retired or self._context.dropped:
            self.collect()
