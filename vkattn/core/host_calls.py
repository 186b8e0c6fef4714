"""Runs small calls on host arrays through a `Mailbox`, which shaders read and write in place.

Such a call, like a decode step of a model that runs on the CPU, costs what the host does for it. So there is no
transfer, and a call like the last one only copies its arrays in and queues the same commands.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from vkattn.core import tuning
from vkattn.core.prepared import MOST_DISPATCHES
from vkattn.core.tensor import Shape, Tensor, dense_strides
from vkattn.dtypes import BOOL, DEVICE_FLOATS, DType, HostArray
from vkattn.integers import round_up
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import MAILBOX_ALIGNMENT, Dispatch, Mailbox

MAILBOX_BYTES = 1 << 20  # for the arrays of one call. More than that is worth a transfer
_DTYPES = (*DEVICE_FLOATS, BOOL)


class HostCall:
    """A series of such calls, like one cache's appends. All series of one `name` on a device share a mailbox.

    The caller holds `device.operation()` over `stage` and, if that succeeds, `run` and `result`. The series
    holds the buffers of its last call, scratch memory included.
    """

    _mailbox: Mailbox

    def __init__(self, device: Device, name: str) -> None:
        self._device, self._name = device, name
        self._key: object = None
        self._plans: dict[object, object] = {}  # the device's, which it empties when a choice changes
        self._tensors: list[Tensor] = []
        self._views: list[HostArray] = []
        self._uploaded = self._inputs_end = 0  # in bytes, without and with padding
        self._repeat: Callable[[], None] | None = None

    def stage(self, key: object, arrays: Sequence[HostArray], result: tuple[Shape, DType] | None = None) -> bool:
        """Copy `arrays` in, and make room for a `result`. False if the call has to take the usual path.

        `key` must change with all else that the dispatches depend on, the buffers and the result's shape included.
        """
        device = self._device
        observers = device.observers
        # A repeated call does not pass `Device.dispatch`, where all of these follow it.
        if observers.graph or observers.profiles or observers.listener or device.taints.standing:
            return False
        layouts = [(array.shape, array.dtype) for array in arrays]
        current = (key, layouts, self._plans.get("host calls"))  # a token, which goes when the plans are emptied
        if current != self._key:
            if not self._lay_out(layouts, result):
                return False
            self._plans = tuning.plans(device)
            self._key = (key, layouts, self._plans.setdefault("host calls", object()))
        if not self._mailbox.is_free():
            return False
        for view, array in zip(self._views, arrays, strict=False):
            view[...] = array
        self._mailbox.send(self._inputs_end)
        device.bytes_uploaded += self._uploaded
        return True

    def run(self, function: Callable[..., object]) -> None:
        """Call `function` with a `Tensor` for each array and the result, or repeat its dispatches.

        `function` must keep to the rules of `prepared.call`, and download nothing.
        """
        if self._repeat is not None:
            self._repeat()
        else:
            dispatches: list[Dispatch] = []
            self._device.observers.overhear(lambda: function(*self._tensors), dispatches.append)
            if len(dispatches) <= MOST_DISPATCHES:
                self._repeat = self._device.dispatcher.repeatable(dispatches)
        self._mailbox.release()

    def result(self) -> HostArray:
        """Wait, and return a copy of it."""
        view = self._views[-1]
        self._mailbox.receive(self._inputs_end, view.nbytes)
        return view.copy()

    def _lay_out(self, inputs: Sequence[tuple[Shape, DType]], result: tuple[Shape, DType] | None) -> bool:
        device, layouts = self._device, inputs if result is None else [*inputs, result]
        self._key = self._repeat = None
        exact = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
        sizes = [round_up(size, MAILBOX_ALIGNMENT) for size in exact]
        if 0 in sizes or sum(sizes) > MAILBOX_BYTES or any(dtype not in _DTYPES for _, dtype in layouts):
            return False
        mailbox = device.memo(("mailbox", self._name), lambda: device.dispatcher.create_mailbox(MAILBOX_BYTES))
        if mailbox is None:
            return False
        self._mailbox, self._tensors, self._views, start = mailbox, [], [], 0
        for (shape, dtype), size in zip(layouts, sizes, strict=True):
            offset = start // dtype.itemsize
            self._tensors.append(Tensor(device, mailbox.buffer, dtype, shape, dense_strides(shape), offset))
            self._views.append(np.ndarray(shape, dtype, mailbox.bytes, start))
            start += size
        self._uploaded, self._inputs_end = sum(exact[: len(inputs)]), sum(sizes[: len(inputs)])
        return True
