"""What the threads of a running consumer share: the scheduler under its lock, and the threads that run its jobs."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from outbox.consumers.counts import Counts
from outbox.consumers.dispatch.timings import Timings
from outbox.consumers.scheduling.offsets import Partition
from outbox.consumers.scheduling.scheduler import Job, Scheduler
from outbox.lifecycle import ThreadGroup
from outbox.monitoring.liveness import Liveness

if TYPE_CHECKING:
    from outbox.monitoring.metrics import ConsumerMeter

log = logging.getLogger("outbox.consumers")

REVOKE_SECONDS = 1.0


class Dispatcher:
    def __init__(self, scheduler: Scheduler, counts: Counts, work: Callable[[Job], bool]) -> None:
        """`work` does a job, and returns whether its events are to be tried again."""
        self.lock = threading.Lock()  # guards the scheduler, the partitions, the counts and the timings
        self.job_ended = threading.Condition(self.lock)
        self.scheduler = scheduler
        self.partitions: dict[tuple[str, int], Partition] = {}
        self.counts = counts
        self.timings = Timings()
        self.meter: ConsumerMeter | None = None
        self.liveness = Liveness()
        self.threads = ThreadGroup()
        self.draining = threading.Event()  # start nothing more
        self.ended = threading.Event()  # wait for nothing more
        self.wake_supervisor = threading.Event()
        self.wake_retries = threading.Event()
        self.wake_at = float("inf")  # when the clock is to call `dispatch`
        self._work = work
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._workers = 0

    def dispatch(self) -> None:
        """Start whatever can start. Call it with the lock held, after any change."""
        now = time.monotonic()
        while not self.draining.is_set() and (job := self.scheduler.next_job(now)):
            if len(self.scheduler.running) > self._workers:
                self._workers += 1
                self.threads.start(f"worker-{self._workers}", self._serve)
            self._jobs.put(job)
        earlier, self.wake_at = self.wake_at, self.scheduler.wake_at(now)
        if self.wake_at < earlier or earlier <= now < self.wake_at < float("inf"):
            self.wake_supervisor.set()

    def revoke(self, partitions: Iterable[Partition]) -> None:
        """Return once the next owner cannot overtake a call that is running here.

        A transaction's claim sees to that by itself, so it is waited for only briefly. An external call has no claim.
        """
        with self.lock:
            self.scheduler.revoke(partitions)
            self.dispatch()
            running = self.scheduler.running
            jobs = {job for job in running if any(delivery.partition.revoked for delivery in job.deliveries)}
            self.job_ended.wait_for(lambda: self.ended.is_set() or not jobs & running, REVOKE_SECONDS)
            calls = {job for job in jobs & running if not job.handler.is_transactional}
            if calls and not self.ended.is_set():
                log.info("The rebalance waits for a call of %s to return.", next(iter(calls)).handler.name)
                self.job_ended.wait_for(lambda: self.ended.is_set() or not calls & running)

    def end(self) -> None:
        with self.lock:
            self.draining.set()
            self.ended.set()
            self.wake_retries.set()
            self.job_ended.notify_all()
            for _ in range(self._workers):
                self._jobs.put(None)

    def _serve(self) -> None:
        while job := self._jobs.get():
            again = self._work(job)
            if self.meter and job.called:
                self.meter.duration[job.handler.name](job.seconds)
            with self.lock:
                now = time.monotonic()
                if job.called:
                    self.timings.add(job.handler, job.seconds, now)
                self.scheduler.finish(job, now, again=again)
                self.dispatch()
                self.job_ended.notify_all()
            if job.stale or job.deliveries[-1].parked:
                self.wake_retries.set()
