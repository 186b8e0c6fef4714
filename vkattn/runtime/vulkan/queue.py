"""Numbered submissions, in order, with a bounded number in flight.

Python raises KeyboardInterrupt only on entering a function, after a call and at the end of a loop. So each step here
updates the books first and calls the driver next, with nothing between: a command runs exactly once.
"""

import time
from collections import deque
from collections.abc import Iterable

from vkattn.runtime.vulkan.api import CData, check, error_for, ffi, vk
from vkattn.runtime.vulkan.commands import Command, CommandBuffer
from vkattn.runtime.vulkan.context import Cleanup, Context
from vkattn.runtime.vulkan.encoded import EncodedBatches

IN_FLIGHT = 16
_COMMANDS_PER_SUBMISSION = 256
_WAIT_SLICE_NS = 50_000_000  # Python sees Ctrl-C between two slices
_SPIN_SECONDS = 200e-6  # waking a thread takes longer than a small dispatch does
_IDLING_SPIN_SECONDS = 10e-3  # a discrete GPU with nothing more to run would idle until the thread woke
_NOT_YET = (vk.VK_NOT_READY, vk.VK_TIMEOUT)
_SHOW_TO_HOST = (CommandBuffer.show_to_host, ())


class _Frame:
    def __init__(self, context: Context, *, replayed: bool = False) -> None:
        self.fence = context.create("Fence", vk.VkFenceCreateInfo()).raw
        self.fences = ffi.new("VkFence[]", [self.fence])
        self.commands = CommandBuffer(context, replayed=replayed)
        self.is_reset = True  # its fence


class Queue:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._calls = context.calls
        self._device = context.device
        out = ffi.new("VkQueue *")
        self._calls.vkGetDeviceQueue(self._device, context.physical.queue_family, 0, out)
        self._raw = out[0]
        self._frames = [_Frame(context) for _ in range(IN_FLIGHT)]
        self._encoded = EncodedBatches(context)
        self._budget = context.capabilities.limits.submission_work
        self._spins = context.capabilities.type != "software"  # which needs the core for the work itself
        self._last_spin = _IDLING_SPIN_SECONDS if context.capabilities.type == "discrete" else _SPIN_SECONDS
        self._batches: deque[list[Command] | CommandBuffer] = deque()  # each will be one submission
        self._work = 0  # of the last batch
        self._retired: deque[tuple[int, Cleanup]] = deque()
        self._empty: _Frame | None = None
        self.submitted = 0
        self.completed = 0

    @property
    def newest(self) -> int:
        """The number of the submission that holds, or will hold, the last command."""
        return self.submitted + len(self._batches)

    def add(self, command: Command, work: int = 0) -> None:
        batches = self._batches
        if batches:
            last = batches[-1]
            if type(last) is list and self._work + work <= self._budget and len(last) < _COMMANDS_PER_SUBMISSION:
                self._work += work
                last.append(command)
                return
            self.flush()
        self._work = work
        batches.append([command])

    def replay(self, command_buffers: Iterable[CommandBuffer]) -> None:
        """Run command buffers that were encoded beforehand: all of them, even if this call is interrupted."""
        self._batches.extend(command_buffers)
        self.flush()

    def flush(self) -> None:
        batches, calls = self._batches, self._calls
        while batches:
            submission = self.submitted + 1
            if submission - IN_FLIGHT > self.completed:
                self.wait(submission - IN_FLIGHT)
            frame, batch = self._frames[submission % IN_FLIGHT], batches[0]
            if not frame.is_reset:
                self._reset(frame)
            if isinstance(batch, list):
                commands = self._encoded.find(batch, submission, self.completed) or frame.commands.encode(batch)
            else:
                commands = batch
            submit = calls.vkQueueSubmit
            del batches[0]
            self.submitted, frame.is_reset = submission, False
            result = submit(self._raw, 1, commands.submit_info, frame.fence)
            if result:
                self._refused(result, batch)
            if self._retired or self._context.dropped:
                self.collect()

    def wait(self, submission: int) -> None:
        if submission > self.submitted:
            self.flush()
        if submission > self.completed:
            frame = self._frames[submission % IN_FLIGHT]
            following = self._frames[(self.submitted + 1) % IN_FLIGHT]
            if self.submitted + 1 - IN_FLIGHT <= self.completed and not following.is_reset:
                self._reset(following)  # while the device works, and not ahead of the next submission
            seconds = self._last_spin if submission == self.submitted else _SPIN_SECONDS
            result = self._spin(frame.fence, seconds) if self._spins else vk.VK_NOT_READY
            while result in _NOT_YET:
                result = self._calls.vkWaitForFences(self._device, 1, frame.fences, 1, _WAIT_SLICE_NS)
            check(result, "waiting for the device")
            self.completed = submission

    def wait_to_read(self) -> None:
        """Wait for all work, and let the host read what shaders wrote to mapped memory."""
        self.add(_SHOW_TO_HOST)
        self.wait(self.newest)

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

    def round_trip(self, poll: bool) -> None:
        if self._empty is None:
            frame = _Frame(self._context, replayed=True)
            frame.commands.encode(())
            self._empty = frame
        calls, frame = self._calls, self._empty
        calls.vkResetFences(self._device, 1, frame.fences)
        check(calls.vkQueueSubmit(self._raw, 1, frame.commands.submit_info, frame.fence), "submitting work")
        if not (poll and self._spins) or self._spin(frame.fence, self._last_spin) != vk.VK_SUCCESS:
            check(calls.vkWaitForFences(self._device, 1, frame.fences, 1, 2**64 - 1), "waiting for the device")

    def _reset(self, frame: _Frame) -> None:
        check(self._calls.vkResetFences(self._device, 1, frame.fences), "vkResetFences")
        frame.is_reset = True

    def _spin(self, fence: CData, seconds: float) -> int:
        status, device, deadline = self._calls.vkGetFenceStatus, self._device, time.perf_counter() + seconds
        result: int = status(device, fence)
        while result > 0 and time.perf_counter() < deadline:
            result = status(device, fence)
        return result

    def _refused(self, result: int, batch: list[Command] | CommandBuffer) -> None:
        if result not in (vk.VK_ERROR_OUT_OF_HOST_MEMORY, vk.VK_ERROR_OUT_OF_DEVICE_MEMORY):
            raise error_for(vk.VK_ERROR_DEVICE_LOST, "submitting work")
        self.submitted -= 1  # Vulkan promises that nothing has changed, so the batch can wait for another try
        self._batches.appendleft(batch)
        raise error_for(result, "submitting work")
