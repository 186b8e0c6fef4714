"""An opened device: one lock, one back end, and what each thread is capturing or profiling."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import importlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

from vkattn.dtypes import DType, HostArray
from vkattn.errors import (
    ArgumentTypeError,
    DeviceLostError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnsupportedError,
    VkattnError,
)
from vkattn.runtime import selection
from vkattn.runtime.capabilities import Capabilities
from vkattn.runtime.dispatcher import (
    Buffer,
    BufferRange,
    Dispatch,
    Dispatcher,
    Image,
    Recording,
    Statistics,
    Storage,
    TexelFormat,
)
from vkattn.runtime.graph import Graph
from vkattn.runtime.observers import Observers
from vkattn.runtime.process import list_capabilities, this_process
from vkattn.runtime.profile import Profile
from vkattn.runtime.rehearsal import Rehearsal
from vkattn.runtime.taint import Taint, TaintTracker, spread

BACKENDS = ("vulkan", "kompute")

P = ParamSpec("P")
T = TypeVar("T")


def _serialized(method: Callable[Concatenate[Device, P], T]) -> Callable[Concatenate[Device, P], T]:
    """As `with device.operation()` around the method, at a fraction of the cost."""

    @functools.wraps(method)
    def call(device: Device, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with device._lock:
            if device._fault:
                raise device._error()
            try:
                result = method(device, *args, **kwargs)
                if not device._depth:
                    device.dispatcher.flush()
            except DeviceLostError as error:
                device._fault = (DeviceLostError, str(error))
                raise
            return result

    return call


class Device:
    """A Vulkan device, chosen by index or by a part of its name. Threads may share one.

    Without a selector it is the one that VKATTN_DEVICE names, or else the first discrete, integrated or software
    device. `backend` is "vulkan" or "kompute"; the default is VKATTN_BACKEND, or else "vulkan". `limits` lowers
    limits and `without` drops features, to show how a smaller device behaves.
    """

    def __init__(
        self,
        selector: selection.Selector | None = None,
        *,
        backend: str | None = None,
        limits: Mapping[str, Any] | None = None,
        without: Iterable[str] = (),
    ) -> None:
        self.backend = (os.environ.get("VKATTN_BACKEND") or "vulkan") if backend is None else backend
        if not isinstance(self.backend, str) or self.backend not in BACKENDS:
            source = "VKATTN_BACKEND" if backend is None else "backend"
            raise InvalidArgumentError(f'{source} is {self.backend!r}; use "vulkan" or "kompute"')
        found = list_capabilities()
        self.index = selection.choose(found, os.environ.get("VKATTN_DEVICE") if selector is None else selector)
        self._lock = threading.RLock()
        self._depth = 0
        self._fault: tuple[type[VkattnError], str] | None = None
        self.observers = Observers()
        self._captures: list[Graph] = []  # those under way, on any thread
        self._memos: dict[Hashable, Any] = {}
        self.bytes_uploaded = 0
        self.taints = TaintTracker()
        with this_process.lock:
            this_process.end_thread_if_exiting()
            self.dispatcher = _open(
                self.backend,
                self.index,
                selection.restrict(found[self.index], {} if limits is None else limits, without),
            )
            self._close_dispatcher = weakref.finalize(self, self.dispatcher.close)
            self._close_dispatcher.atexit = False  # at exit `close` does it, under the lock
            self.capabilities = self.dispatcher.capabilities
            self.name = self.capabilities.name
            this_process.devices.add(self)

    def __repr__(self) -> str:
        return f"Device({self.name!r}, backend={self.backend!r})"

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError(
            "a Device, and a cache or weight on one, cannot be deep-copied or pickled; make another"
        )

    def __enter__(self) -> Device:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Wait for running work and free everything. Any later use of the device or its tensors raises."""
        with self._lock:
            if self._close_dispatcher.detach():  # calling it would do nothing once the interpreter is exiting
                self._fault = (InvalidArgumentError, f"the Device {self.name!r} is closed; open a new one")
                self.dispatcher.close()
                self._memos.clear()

    @_serialized
    def synchronize(self) -> None:
        """Wait for all work."""
        self.dispatcher.synchronize()

    @_serialized
    def statistics(self) -> Statistics:
        """Counts of handles, memory, pipelines, submissions, uploads and barriers."""
        return dataclasses.replace(self.dispatcher.statistics(), bytes_uploaded=self.bytes_uploaded)

    @contextmanager
    def capture(self) -> Iterator[Graph]:
        """Record this thread's calls on Tensors without running them. Uploads happen at once, and only once."""
        with self._capturing_into(Graph(self._replay)) as graph:
            yield graph

    @contextmanager
    def precompile(self, meanwhile: Callable[[], object] | None = None) -> Iterator[None]:
        """A capture that gives no graph. At its end, the pipelines of its calls are compiled on several cores.

        While they are, this thread calls `meanwhile`, which may use the device as any code after the block may.
        """
        if meanwhile is not None and not callable(meanwhile):
            raise ArgumentTypeError(f"meanwhile is {type(meanwhile).__name__}; pass a function of no arguments")
        rehearsal = Rehearsal(self.taints)
        with self._capturing_into(rehearsal):
            yield
        kernels = list(rehearsal.kernels)
        del rehearsal  # with the memory that it holds
        self.dispatcher.precompile(kernels, meanwhile or (lambda: None), self.operation)

    @contextmanager
    def profile(self) -> Iterator[Profile]:
        """Time each dispatch of this thread on the device. The end of the block waits for them."""
        if self._fault:
            raise self._error()
        profile = Profile(self.operation)
        with self.observers.replaced(self.observers.graph, (*self.observers.profiles, profile)):
            yield profile
        profile._resolve()

    # What follows is for the layers above, and is not public.

    @contextmanager
    def operation(self, *, submit: bool = True) -> Iterator[None]:
        """Hold the device for one call. The end of the outermost one submits its work, without waiting.

        Without `submit`, the work may wait to go out with the next call's.
        """
        with self._lock:
            if self._fault:
                raise self._error()
            self._depth += 1
            try:
                yield
                if submit and self._depth == 1 and not self._fault:
                    self.dispatcher.flush()
            except DeviceLostError as error:
                self._fault = (DeviceLostError, str(error))
                raise
            finally:
                self._depth -= 1
                if self.taints.discarded and not self._depth:
                    self.taints.discarded = []

    def operate(self, submit: bool, function: Callable[..., T], *args: Any) -> T:
        """`function(*args)` inside `operation(submit=submit)`, at a fraction of the cost."""
        with self._lock:
            if self._fault:
                raise self._error()
            self._depth += 1
            try:
                result = function(*args)
                if submit and self._depth == 1 and not self._fault:
                    self.dispatcher.flush()
                return result
            except DeviceLostError as error:
                self._fault = (DeviceLostError, str(error))
                raise
            finally:
                self._depth -= 1
                if self.taints.discarded and not self._depth:
                    self.taints.discarded = []

    @contextmanager
    def unobserved(self) -> Iterator[None]:
        """Run work now, outside any capture or profile."""
        with self.observers.replaced(None, ()), self.operation():
            yield

    @property
    def is_usable(self) -> bool:
        """False once it is closed, lost or disowned."""
        return self._fault is None

    def disown(self, reason: str) -> None:
        """Refuse every later call, and never touch the driver again, not even to free a handle."""
        self._lock = threading.RLock()  # a thread that is gone may hold the old one
        self._fault = (UnsupportedError, reason)
        self._close_dispatcher.detach()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # so that no back end's destructor ever runs

    @property
    def capturing(self) -> Graph | None:
        return self.observers.graph

    def require(self, features: Iterable[str], what: str) -> None:
        if self.capabilities.features.issuperset(features):
            return
        missing = ", ".join(sorted(set(features) - self.capabilities.features))
        if self.backend == "kompute":
            raise UnsupportedError(f'{what} needs {missing}, which the Kompute back end lacks; use backend="vulkan"')
        raise UnsupportedError(f"{what} needs {missing}, which {self.name} lacks; use another kernel or device")

    def memo(self, key: Hashable, factory: Callable[[], T]) -> T:
        """`factory()`, made once per device and key."""
        value: T
        try:
            value = self._memos[key]
        except KeyError:
            pass
        else:
            return value
        with self.operation():
            if key not in self._memos:
                self._memos[key] = factory()
            value = self._memos[key]
        return value

    @_serialized
    def allocate(self, nbytes: int, lasting: bool = False) -> Buffer:
        limits = self.capabilities.limits
        if nbytes > limits.allocation_bytes or nbytes > limits.memory_bytes:
            raise OutOfMemoryError(
                f"an array of {nbytes:,} bytes is needed, and {self.name} holds at most "
                f"{min(limits.allocation_bytes, limits.memory_bytes):,} in one; use smaller inputs"
            )
        buffer = self.dispatcher.allocate(nbytes, lasting)
        buffer.requested = nbytes
        if self._captures and (graph := self.observers.graph) is not None:
            graph._temporaries.adopt(buffer)
            self.discard(buffer)
        return buffer

    def discard(self, storage: Storage) -> None:
        """Tell that the current `operation` overwrites all of `storage`, which so loses its taints."""
        observers = self.observers
        if self._depth and (storage.taints or observers.graph is not None or observers.listener is not None):
            self.taints.discarded.append(storage)  # a dispatch that is recorded may meet a taint when it is run again

    @_serialized
    def upload(self, buffer: Buffer, offset: int, array: HostArray, dtype: DType) -> None:
        """Copy `array`, of any strides, to byte `offset` as `dtype` in C order."""
        nbytes = array.size * dtype.itemsize
        buffer.check_range(offset, nbytes)
        if nbytes:
            for graph in self._captures:
                graph._temporaries.keep(buffer)
            self.dispatcher.write(buffer, offset, array, dtype)
            self.bytes_uploaded += nbytes
            if self.taints.discarded:
                self.taints.begun([buffer])
            if buffer.taints and offset == 0 and nbytes >= buffer.requested:
                buffer.taints = ()

    @_serialized
    def download(self, buffer: Buffer, offset: int, count: int, dtype: DType, *, tainted: bool = False) -> HostArray:
        """Wait, and return `count` elements from byte `offset`. A taint raises, unless `tainted` data is welcome."""
        self._check_read(() if tainted else buffer.taints)
        self.observers.overheard_downloads += self.observers.listener is not None
        out = buffer.room_for(offset, count, dtype)
        if count:
            self.dispatcher.read(buffer, offset, out)
        return out

    @_serialized
    def start_download(self, buffer: Buffer, offset: int, count: int, dtype: DType) -> Callable[[], HostArray]:
        """As `download`, but it returns what waits, for the work up to now only, and then gives the elements."""
        self._check_read(buffer.taints)
        out = buffer.room_for(offset, count, dtype)
        finish = self.dispatcher.start_read(buffer, offset, out) if count else lambda: None

        def result() -> HostArray:
            with self.operation():
                finish()
            return out

        return result

    @_serialized
    def create_image(self, extent: tuple[int, int, int], texels: TexelFormat, flat: bool = False) -> Image:
        image = self.dispatcher.create_image(extent, texels, flat)
        self.discard(image)
        return image

    @_serialized
    def write_image(self, image: Image, data: HostArray) -> None:
        """Fill the image from [depth, height, width, channels]."""
        self.dispatcher.write_image(image, data)
        self.bytes_uploaded += data.size * image.format.dtype.itemsize

    @_serialized
    def read_image(self, image: Image) -> HostArray:
        self._check_read(image.taints)
        return self.dispatcher.read_image(image)

    @_serialized
    def dispatch(self, dispatch: Dispatch) -> None:
        """Run or capture it. After a `PipelineError` nothing has changed, and the capture may go on."""
        observers, taints = self.observers, self.taints
        if self._captures:
            self._keep_for_other_captures(dispatch)
        if taints.discarded:
            dispatch = taints.marked(dispatch)
        if observers.graph is not None:
            observers.graph._take(dispatch, self.dispatcher)
        else:
            if observers.profiles:
                self._time(dispatch)
            else:
                self.dispatcher.dispatch(dispatch)
            if taints.standing:
                spread(dispatch)
        if taints.discarded:
            taints.begun(dispatch.outputs())
        if observers.listener is not None:
            observers.listener(dispatch)

    @contextmanager
    def _capturing_into(self, graph: Graph) -> Iterator[Graph]:
        with self.operation():
            if self.observers.graph is not None:
                raise InvalidArgumentError("this is inside another capture() or precompile(); end that one first")
        try:
            with self._lock:
                self._captures.append(graph)
            with self.observers.replaced(graph, self.observers.profiles):
                yield graph
            with self.operation():
                graph._finish(self.dispatcher)
        except BaseException:
            graph._abandon()
            raise
        finally:
            with self._lock:
                self._captures = [other for other in self._captures if other is not graph]

    def _keep_for_other_captures(self, dispatch: Dispatch) -> None:
        """Unobserved work, or another thread's, may put into a tensor what the capture that made it then reads."""
        for graph in self._captures:
            if graph is not self.observers.graph:
                for resource in dispatch.resources:
                    if isinstance(resource, BufferRange):
                        graph._temporaries.keep(resource.buffer)

    def _time(self, dispatch: Dispatch) -> None:
        seconds = self.dispatcher.time(dispatch)
        for profile in self.observers.profiles:
            profile._add(dispatch, seconds)

    @_serialized
    def _replay(self, graph: Graph, recording: Recording) -> None:
        observers = self.observers
        if observers.graph is not None:
            observers.graph._extend(graph)
            return
        added = []
        try:
            for index, before in graph._callbacks:
                if (taint := before()) is not None:
                    added.append((index, taint))
            if self.taints.standing:
                graph._spread(added)
            if observers.profiles:
                for dispatch in graph._dispatches:
                    self._time(dispatch)
            else:
                recording.submit()
        except BaseException:
            for callback in graph._failure_callbacks:
                callback()
            raise
        for _, taint in added:  # now, before a later replay can go wrong in its place
            taint.confirm()

    def _check_read(self, taints: tuple[Taint, ...]) -> None:
        if self.observers.graph is not None:
            raise InvalidArgumentError(
                "a result is read inside capture() or precompile(), where nothing runs; read it after the block"
            )
        for taint in taints:
            taint.raise_if_it_stands()

    def _error(self) -> VkattnError:
        assert self._fault is not None
        this_process.end_thread_if_exiting()
        return self._fault[0](self._fault[1])


def _open(backend: str, index: int, capabilities: Capabilities) -> Dispatcher:
    name = "KomputeDispatcher" if backend == "kompute" else "VulkanDispatcher"
    module = "vkattn.runtime.kompute" if backend == "kompute" else "vkattn.runtime.vulkan.backend"
    dispatcher: Dispatcher = getattr(importlib.import_module(module), name)(index, capabilities)
    return dispatcher
