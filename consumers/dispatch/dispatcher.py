"""The one owner of the state that a consumer's threads share. Its lock is private, and is never held during I/O."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from queue import Empty, SimpleQueue
from typing import NamedTuple

from outbox.consumers.counts import Counts
from outbox.consumers.dispatch.controls import Controls, TopicControls
from outbox.consumers.dispatch.quota import Bytes, Quota
from outbox.consumers.dispatch.timings import Timing, Timings
from outbox.consumers.handlers import Handler
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.scheduling.partitions import Partition, PartitionName, drained, overfull
from outbox.consumers.scheduling.scheduler import Scheduler
from outbox.consumers.storage.due import News
from outbox.consumers.storage.parked import ParkedSize
from outbox.consumers.tuning import Tuning

log = logging.getLogger("outbox.consumers")

REVOKE_SECONDS = 1.0
FOLLOWER_BYTES = 4_000_000


class DispatcherSnapshot(NamedTuple):
    is_at_cap: bool  # some partition waits at the cap on parked bytes
    open_breakers: set[Handler]
    timings: dict[Handler, Timing]
    obeyed: list[str]  # the ids of the pauses under which no job is running any more


class LoadedRetries(NamedTuple):
    partitions: dict[PartitionName, Partition]  # those whose parked events this process runs
    lanes: set[int]  # that have parked events in memory
    weights: Counter[Handler | None]  # of those events, by the handler that each lane is waiting for


class Dispatcher:
    """Every change ends by starting whatever can start. `start_worker` must begin a loop of `next_job` and `finish`."""

    def __init__(
        self,
        routes: Routes,
        counts: Counts,
        start_worker: Callable[[], object],
        *,
        concurrency: int | None,
        max_parked_bytes: int,
        tuning: Tuning,
    ) -> None:
        self.draining = threading.Event()  # start nothing more
        self.ended = threading.Event()  # wait for nothing more
        self.wake_retry_loader = threading.Event()
        self._routes, self._start_worker, self._tuning, self._clock = routes, start_worker, tuning, tuning.clock
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._timer_moved = threading.Event()

        self._lock = threading.Lock()  # protects all that follows, and the partitions and deliveries inside it
        self._job_ended = threading.Condition(self._lock)
        self._scheduler = Scheduler(routes, concurrency, tuning)
        self._partitions: dict[PartitionName, Partition] = {}
        self._quota, self._counts, self._timings = Quota(max_parked_bytes), counts, Timings()
        self._controls = Controls(routes.topics)
        self._reserved: dict[Job, Bytes] = {}
        self._workers = 0
        self._timer_at = math.inf  # when time alone may let another job start
        self.connections = self._scheduler.connections  # the most that handlers use at once

    # For the poller.

    def controls(self) -> dict[str, TopicControls]:
        with self._lock:
            return self._controls.by_topic

    def assign(self, partitions: Iterable[Partition], loaded_under: dict[str, TopicControls] | None = None) -> None:
        """`loaded_under` is what `controls` said before their positions were read. A seek may have come since."""
        with self._lock:
            for partition in partitions:
                controls = self._controls.by_topic[partition.topic]
                self._partitions[partition.name], partition.is_stopped = partition, bool(controls.pauses)
                if loaded_under and loaded_under[partition.topic] != controls:
                    self._drop([partition])
            self._quota.is_needed = True
            self._apply_quota()
        self.wake_retry_loader.set()

    def add(self, deliveries: Iterable[Delivery], *, unmatched: int = 0, dead: int = 0) -> None:
        """Take events in the order of their offsets, and count those beside them that no handler will get."""
        with self._lock:
            for delivery in deliveries:
                self._scheduler.add(delivery)
            self._counts.unmatched += unmatched
            self._counts.dead += dead
            self._quota.is_needed |= dead > 0
            self._dispatch()

    def drop(self, partitions: Iterable[Partition]) -> None:
        """Start no more of their events. Those that are running go on."""
        with self._lock:
            self._drop(partitions)
            self._dispatch()

    def wait_for_revoked(self) -> None:
        """Return once the next owner of a dropped partition cannot overtake a call that is running here.

        The next owner's claim waits for a running transaction, so we wait only briefly for one. An external call has no
        claim, so we wait until it returns.
        """
        with self._lock:
            running = self._scheduler.running.keys()
            jobs = {job for job in running if any(delivery.partition.revoked for delivery in job.deliveries)}
            self._job_ended.wait_for(lambda: self.ended.is_set() or not jobs & running, REVOKE_SECONDS)
            calls = {job for job in jobs & running if not job.handler.is_transactional}
            if calls and not self.ended.is_set():
                log.info("The rebalance waits for a call of %s to return.", next(iter(calls)).handler.name)
                self._job_ended.wait_for(lambda: self.ended.is_set() or not calls & running)

    def first_unfinished(self, partitions: Iterable[Partition]) -> list[int | None]:
        with self._lock:
            return [partition.first_unfinished() for partition in partitions]

    def to_pause(self, *, fill: float = 1) -> list[Partition]:
        with self._lock:
            return overfull(self._partitions.values(), self._tuning.buffer_bytes * fill)

    def to_resume(self) -> list[Partition]:
        with self._lock:
            return drained(self._partitions.values(), self._tuning.buffer_bytes)

    # For the retry loader.

    def obey(self, news: News, asked_at: float) -> None:
        with self._lock:
            changed = self._controls.learn(news, asked_at)
            self._drop([it for it in self._partitions.values() if it.topic in changed])
            self._dispatch()

    def loaded_retries(self) -> LoadedRetries:
        with self._lock:
            lanes = {lane for partition in self._partitions.values() for lane in partition.retries}
            adopted = {(it.topic, number): it for it in self._partitions.values() for number in it.adopted}
            partitions = {name: it for name, it in (adopted | self._partitions).items() if not it.is_stopped}
            return LoadedRetries(partitions, lanes, self._scheduler.retry_weights(lanes))

    def add_retries(self, lanes: Iterable[list[Delivery]]) -> None:
        with self._lock:
            for deliveries in lanes:
                if deliveries and not any(delivery.partition.revoked for delivery in deliveries):
                    self._scheduler.add_retries(deliveries)
            self._dispatch()

    def wants_measurement(self, *, is_due: bool) -> bool:
        with self._lock:
            return self._quota.is_full_by_estimate or (is_due and self._quota.is_needed)

    def measure_parked(self, measure: Callable[[], ParkedSize]) -> None:
        quota = self._quota
        with self._lock:
            was_full = quota.measured >= quota.limit
            quota.begin_measuring()
        size = measure()
        with self._lock:
            quota.end_measuring(size)
            self._apply_quota()
            self._dispatch()
        if quota.measured >= quota.limit and not was_full:
            log.error(
                "There are %s bytes parked, and max_parked_bytes is %s. The partitions that have parked the most "
                "are paused until retries succeed, or dead letters are replayed or discarded. See `outbox dead list`.",
                f"{quota.measured:,}",
                f"{quota.limit:,}",
            )
        elif was_full and quota.measured < quota.limit:
            log.info("The consumer is under max_parked_bytes again, and resumes.")

    # For the workers.

    def next_job(self, *, wait: bool = True) -> Job | None:
        """None once the dispatcher has ended, or if there is no job and the caller will not wait for one."""
        try:
            job = self._jobs.get(block=wait)
        except Empty:
            return None
        if job is None:
            self._jobs.put(None)  # for the other workers
        return job

    def tell_breaker(self, job: Job) -> tuple[bool, bool]:
        """Count the job's failure. Returns whether its handler's breaker was open before, and whether it is now."""
        envelope = job.deliveries[0].envelope
        with self._lock:
            breaker = self._scheduler.queues[job.handler].breaker
            was_open = breaker.is_open
            breaker.failed((envelope.source, envelope.id), self._clock())
            return was_open, breaker.is_open

    def reserve_parking(self, job: Job, deliveries: list[Delivery], held_lanes: Iterable[int]) -> list[Delivery]:
        """Returns what the job is to park: these, and as much as fits of what waits behind them in `held_lanes`."""
        with self._lock:
            room = min(FOLLOWER_BYTES, *(self._quota.room(each.partition.name) for each in job.deliveries))
            followers, sizes = self._scheduler.add_followers(job, held_lanes, int(room)), Bytes()
            for delivery in (*deliveries, *followers):
                sizes[delivery.partition.name] += delivery.weight
            self._reserved.setdefault(job, Bytes()).update(sizes)
            self._quota.reserve(sizes)
            self._apply_quota()
            self._dispatch()
        return deliveries + followers

    def finish(self, job: Job, outcome: Outcome) -> None:
        with self._lock:
            breaker = self._scheduler.queues[job.handler].breaker
            was_open, now = breaker.is_open, self._clock()
            if outcome.is_another_instance:
                self._drop([each for each in self._partitions.values() if each.instance == job.instance])
            self._scheduler.finish(job, outcome, now)
            if reserved := self._reserved.pop(job, None):
                self._quota.spend(reserved)
            self._quota.is_needed = True
            self._counts.add(outcome)
            if outcome.called:
                self._timings.add(job.handler, outcome, now)
            has_closed = was_open and not breaker.is_open
            self._job_ended.notify_all()
            self._dispatch()
        if has_closed:
            log.info("%s works again, and resumes.", job.handler.name)
        if outcome.stale_lanes or job.deliveries[-1].parked:
            self.wake_retry_loader.set()

    # For the supervisor, and for monitoring.

    def tick(self, longest: float) -> None:
        """Sleep until a rate limit or a breaker lets a job start, or for `longest` seconds, and then start it."""
        self._timer_moved.wait(min(max(self._timer_at - self._clock(), 0), longest))
        self._timer_moved.clear()
        if self._clock() >= self._timer_at:
            with self._lock:
                self._dispatch()

    def heartbeat_was_heard(self, sent_at: float) -> None:
        with self._lock:
            self._controls.heartbeat_was_heard(sent_at, self._clock())

    def wait_for_jobs(self, *, at_most: int, seconds: float) -> bool:
        """Start no more jobs. Returns whether the running ones have come down to `at_most` in time."""
        with self._lock:
            self.draining.set()
            return self._job_ended.wait_for(lambda: len(self._scheduler.running) <= at_most, seconds)

    def end(self) -> None:
        with self._lock:
            for event in (self.draining, self.ended, self.wake_retry_loader):
                event.set()
            self._job_ended.notify_all()
            self._jobs.put(None)

    def snapshot(self) -> DispatcherSnapshot:
        with self._lock:
            queues, now = self._scheduler.queues, self._clock()
            return DispatcherSnapshot(
                any(partition.is_at_cap for partition in self._partitions.values()),
                {handler for handler, queue in queues.items() if queue.breaker.is_open},
                {handler: self._timings.total(handler, now) for handler in self._routes},
                self._controls.obeyed({it.partition.topic for job in self._scheduler.running for it in job.deliveries}),
            )

    def _drop(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            if not partition.revoked:
                del self._partitions[partition.name]
                self._scheduler.revoke(partition)

    def _apply_quota(self) -> None:
        for name, partition in self._partitions.items():
            self._scheduler.set_at_cap(partition, self._quota.room(name) <= 0)

    def _dispatch(self) -> None:
        now = self._clock()
        is_trusted = self._controls.are_trusted(now)
        while is_trusted and not self.draining.is_set() and (job := self._scheduler.next_job(now)):
            if len(self._scheduler.running) > self._workers:
                self._workers += 1
                self._start_worker()
            self._jobs.put(job)
        earlier, self._timer_at = self._timer_at, self._scheduler.wake_at(now)
        if self._timer_at < earlier or earlier <= now < self._timer_at < math.inf:
            self._timer_moved.set()
