"""Runs a subject in a process of its own, so that a crash or a hang costs one job."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Subject, Trial
from vkattn.bench.timing import sample
from vkattn.bench.work import Work
from vkattn.errors import DeviceLostError

_START_SECONDS = 120
_starting = threading.Lock()


class JobError(Exception):
    """The job failed. The worker is still usable, though it may have lost what it had prepared."""


class Checked(NamedTuple):
    way: str
    error: float
    peak_bytes: int | None


class _Server:
    """The child's side."""

    def __init__(self, subject: Subject) -> None:
        self.runner = subject.open()
        self._trials: dict[Work, Sequence[Trial]] = {}

    def prepare(self, work: Work, sizes: Sizes) -> None:
        self._trials[work] = self.runner.prepare(work, sizes)

    def time(self, work: Work, warm_seconds: float, sample_seconds: float) -> list[list[float]]:
        """Per trial, samples of the seconds of one call."""
        return [
            [trial.run(1)] if trial.once else [s / trial.calls for s in sample(trial.run, warm_seconds, sample_seconds)]
            for trial in self._trials[work]
        ]

    def check(self, work: Work) -> list[Checked]:
        return [Checked(trial.way, trial.error(), trial.peak_bytes) for trial in self._trials.pop(work)]

    def release(self) -> None:
        """Give the device's memory back to the other workers."""
        self._trials.clear()
        gc.collect()
        self.runner.release()


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]


def _serve(subject: Subject, pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    try:
        server = _Server(subject)
    except Exception as error:
        pipe.send(("fatal", _describe(error)))
        return
    pipe.send(("ok", server.runner.description))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, *arguments = pipe.recv()
            try:
                reply = "ok", getattr(server, method)(*arguments)
            except Exception as error:
                reply = "fatal" if isinstance(error, DeviceLostError) else "failed", _describe(error)
            pipe.send(reply)
    server.release()


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """A child gets them from its first instruction: libraries read them as they load."""
    with _starting:
        before = {name: os.environ.get(name) for name in variables}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


class Worker:
    """The parent's side. The process starts on the first request, and again after a crash."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.description: str | None = None
        self.absent: str | None = None  # why the subject does not open
        self.prepared: set[Work] = set()
        self._process: BaseProcess | None = None
        self._pipe: Any = None
        self._abandoned = False

    @property
    def running(self) -> bool:
        return self._process is not None

    def request(self, method: str, *arguments: object, timeout: float) -> Any:
        """Call a method of `_Server`."""
        if self._abandoned or self.absent is not None:
            raise JobError(self.absent or "interrupted")
        if self._process is None:
            self._start()
        return self._exchange((method, *arguments), timeout)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # Vulkan does not survive fork()
        self._pipe, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self.subject, theirs), daemon=True)
        with _environment({"OPENBLAS_NUM_THREADS": "1", **self.subject.environment}):
            process.start()
        self._process = process
        theirs.close()
        try:
            self.description = self._exchange(None, _START_SECONDS)
        except JobError as error:
            self.absent = str(error)
            raise

    def _exchange(self, message: object, timeout: float) -> Any:
        try:
            if message is not None:
                self._pipe.send(message)
            status, value = self._pipe.recv() if self._pipe.poll(timeout) else ("fatal", f"no answer in {timeout:g} s")
        except (EOFError, OSError):
            status, value = "fatal", "interrupted" if self._abandoned else "its process crashed"
        if status == "fatal":
            self.stop(0)
        if status != "ok":
            raise JobError(value)
        return value

    def stop(self, patience: float) -> None:
        """End the process, giving it `patience` seconds to clean up."""
        process, self._process = self._process, None
        self.prepared.clear()
        if process is not None:
            self._pipe.close()
            process.join(patience)
            process.kill()
            process.join(5)

    def abandon(self) -> None:
        """From any thread: kill the process, and refuse all further requests."""
        self._abandoned = True
        if (process := self._process) is not None:
            process.kill()
