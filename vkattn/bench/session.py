"""Runs the jobs: prepared by many processes at once, timed one at a time with no pause, and then checked."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vkattn.bench.data import tolerance
from vkattn.bench.results import Measurement
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Subject
from vkattn.bench.suite import Job
from vkattn.bench.timing import Clock, pace_for
from vkattn.bench.work import family, held_bytes, on_device_time
from vkattn.bench.worker import JobError, Worker
from vkattn.runtime.capabilities import Capabilities

# Is told of each job when it has been "prepared", "timed" or "checked", or has "failed".
Listener = Callable[[str, Job], None]


class Session:
    def __init__(
        self,
        capabilities: Capabilities,
        sizes: Sizes,
        subjects: Sequence[Subject],
        measurements: Mapping[str, Measurement],
        listener: Listener,
        timeout: float,
    ) -> None:
        """Fills `measurements`, by the jobs' keys. `timeout` is for one step of one job."""
        self._sizes, self._measurements, self._listener, self._timeout = sizes, measurements, listener, timeout
        self._cores = os.cpu_count() or 1
        self._workers = {
            subject.name: [Worker(subject) for _ in range(min(subject.processes, max(self._cores // 2, 1)))]
            for subject in subjects
        }
        # Inputs fill this share of the memory; outputs, masks and each process's own state need the rest.
        self._batch_bytes = capabilities.limits.memory_bytes * (0.4 if capabilities.type == "discrete" else 0.1)
        self._clock = Clock(pace_for(capabilities.type))
        self._owners: dict[Job, Worker] = {}
        self._samples: dict[Job, list[list[float]]] = {}
        self._finished: set[Job] = set()

    def descriptions(self) -> dict[str, str]:
        """Of each subject that has been opened, or why it could not be."""
        return {
            name: worker.description or f"absent ({worker.absent})"
            for name, workers in self._workers.items()
            for worker in workers
            if worker.description or worker.absent
        }

    def run(self, jobs: Sequence[Job]) -> None:
        try:
            # Work that lets the device idle goes last, so that it cools nothing else.
            for batch in self._batches(sorted(jobs, key=lambda job: not on_device_time(job.work))):
                self._assign(batch)
                # A crash fails one job. Its neighbours in that process are lost too, and go round again.
                while batch := [job for job in batch if job not in self._finished]:
                    self._in_parallel(self._prepare, batch)
                    for job in batch:
                        self._time(job)
                    self._in_parallel(self._check, batch)
                self._for_each_worker(self._release)
            self._for_each_worker(lambda worker: worker.stop(5))
        finally:
            self._abandon()

    def _batches(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        batch: list[Job] = []
        held = 0
        for job in jobs:
            nbytes = self._sizes.copies(job.work) * held_bytes(job.work)
            if batch and held + nbytes > self._batch_bytes:
                yield batch
                batch, held = [], 0
            batch.append(job)
            held += nbytes
        yield batch

    def _assign(self, batch: Sequence[Job]) -> None:
        """Deal each subject's families out to its workers."""
        seen: dict[str, dict[Hashable, int]] = {name: {} for name in self._workers}
        for job in batch:
            families, workers = seen[job.subject], self._workers[job.subject]
            self._owners[job] = workers[families.setdefault(family(job.work), len(families)) % len(workers)]

    def _in_parallel(self, step: Callable[[Job], None], batch: Sequence[Job]) -> None:
        def work_through(worker: Worker) -> None:
            for job in batch:
                if self._owners[job] is worker:
                    step(job)

        self._for_each_worker(work_through)

    def _for_each_worker(self, action: Callable[[Worker], None]) -> None:
        with ThreadPoolExecutor(2 * self._cores) as pool:
            try:
                list(pool.map(action, [worker for workers in self._workers.values() for worker in workers]))
            except BaseException:
                self._abandon()  # or the pool would wait for them
                raise

    def _abandon(self) -> None:
        for workers in self._workers.values():
            for worker in workers:
                worker.abandon()

    def _release(self, worker: Worker) -> None:
        if worker.running:
            with contextlib.suppress(JobError):
                worker.request("release", timeout=self._timeout)

    def _request(self, job: Job, method: str, *arguments: object) -> Any:
        try:
            return self._owners[job].request(method, job.work, *arguments, timeout=self._timeout)
        except JobError as error:
            self._owners[job].prepared.discard(job.work)
            self._finish(job, str(error))
            raise

    def _finish(self, job: Job, failure: str | None) -> None:
        self._measurements[job.key].failure = failure
        self._finished.add(job)
        self._listener("failed" if failure else "checked", job)

    def _prepare(self, job: Job) -> None:
        with contextlib.suppress(JobError):
            self._request(job, "prepare", self._sizes)
            self._owners[job].prepared.add(job.work)
            self._listener("prepared", job)

    def _time(self, job: Job) -> None:
        if job.work not in self._owners[job].prepared:
            return
        clock, busy = self._clock, on_device_time(job.work)
        with contextlib.suppress(JobError):
            warm_seconds = clock.warm_seconds() if busy else clock.pace.cold
            self._samples[job] = self._request(job, "time", warm_seconds, clock.pace.sample)
            if busy:
                clock.mark_busy()
            measurement = self._measurements[job.key]
            measurement.samples, measurement.failure = min(self._samples[job], key=statistics.median), "not checked"
            self._listener("timed", job)

    def _check(self, job: Job) -> None:
        worker = self._owners[job]
        if job.work not in worker.prepared:
            return
        allowed = worker.subject.tolerance or tolerance(job.work)
        with contextlib.suppress(JobError):
            trials = zip(self._samples.pop(job), self._request(job, "check"), strict=True)
            worker.prepared.discard(job.work)
            samples, best = min(trials, key=lambda each: (not each[1].error <= allowed, statistics.median(each[0])))
            measurement = self._measurements[job.key]
            measurement.samples, measurement.way, measurement.peak_bytes = samples, best.way, best.peak_bytes
            measurement.error = best.error if math.isfinite(best.error) else None
            self._finish(job, None if best.error <= allowed else f"WRONG: error {best.error:.1e}, over {allowed:.0e}")
