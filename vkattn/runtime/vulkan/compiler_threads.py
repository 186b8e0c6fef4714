"""Threads on which the driver compiles pipelines, none of which may outlive the device."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
_MOST_THREADS = 16  # each may take hundreds of MB


class CompilerThreads:
    """For one `running`. It waits on its own events, as a `Thread.join` that Ctrl-C has cut short never waits again."""

    def __init__(self) -> None:
        self._stopped = False
        self._begun: list[threading.Event] = []  # each is set when its job ends

    @contextlib.contextmanager
    def running(self, jobs: Sequence[Callable[[], T]]) -> Iterator[list[Future[T]]]:
        """The futures of the jobs, or only of the first few if threads cannot be had. They end with the block."""
        threads = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "vkattn-compile")
        futures = []
        try:
            with contextlib.suppress(RuntimeError):  # no thread starts at exit, or under a tight memory cap
                for job in jobs:
                    futures.append(threads.submit(self._run_one, job))
            yield futures
            wait(futures)
        finally:
            self.stop()
            threads.shutdown()

    def stop(self) -> None:
        """Drop the jobs that have not begun, and wait for the others."""
        self._stopped = True
        for ended in self._begun:
            ended.wait()

    def _run_one(self, job: Callable[[], T]) -> T:
        ended = threading.Event()
        self._begun.append(ended)  # before the test, so that `stop` either waits for this job or prevents it
        try:
            if self._stopped:
                raise CancelledError
            return job()
        finally:
            ended.set()
