"""One consumer's real scheduler, worker and retries, stepped by hand: one job at a time, and no waiting."""

import asyncio
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from outbox.consumers import Consumer
from outbox.consumers.counts import Counts
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.quota import Quota
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.offsets import Partition
from outbox.consumers.scheduling.scheduler import Scheduler
from outbox.consumers.storage.claims import Verdict
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.errors import ConfigurationError, OutboxError
from outbox.testing import parts
from outbox.testing.rebinding import rebound
from outbox.testing.recorded import Recorded
from outbox.testing.report import Report

MOST_FREE_TRIES = 50  # well above what halving a batch and the worker's free_retries can add up to
NO_CAP = 1 << 62

_PARKED = """
SELECT event_id, lane, place, state FROM {schema}.parked
WHERE consumer = %(consumer)s AND event_id = ANY (%(ids)s::text[]) ORDER BY place"""

# In the test's transaction now() stands still, so a deadline that has passed since is moved back to it.
_HURRY = """
UPDATE {schema}.parked
SET next_attempt_at = CASE WHEN NOT %(skip_waits)s THEN next_attempt_at END,
    deadline = CASE WHEN deadline <= clock_timestamp() THEN least(deadline, now()) ELSE deadline END
WHERE consumer = %(consumer)s AND event_id = ANY (%(ids)s::text[]) AND holds"""


@dataclass
class SentLog:
    """What a consumer has been sent in this test. It stands for Kafka's offsets, and outlasts a delivery."""

    sent: dict[str, Recorded] = field(default_factory=dict)
    ends: Counter[str] = field(default_factory=Counter)  # the next offset of each topic


class ConsumerRunner:
    def __init__(
        self, consumer: Consumer, log: SentLog, store: Store, report: Report, loop: asyncio.AbstractEventLoop | None
    ) -> None:
        self.name, self.log, self._store, self._report = consumer.name, log, store, report
        self.errors: dict[str, list[BaseException]] = defaultdict(list)  # by event
        self._routes = _unthrottled(consumer)
        self._scheduler = Scheduler(self._routes, None)
        dispatcher = self._dispatcher = Dispatcher(self._scheduler, Counts(), lambda job: self._processor.do(job))
        dispatcher.partitions.update({(topic, 0): Partition(topic, 0) for topic in self._routes.topics})
        dispatcher.end()  # an ended dispatcher starts no thread, and cuts every wait short
        factory = rebound(consumer._plan.session_factory, store.engine)
        self._attempts = parts.WatchedAttempts(self.name, store, factory, dispatcher.ended, self._observer)
        if loop:
            self._attempts.loop = parts.LoopOfTest(loop)
        self._parked_events, quota = ParkedEvents(store, self.name), Quota(dispatcher, store, self.name, NO_CAP)
        crash_detector = parts.SoleOwner(store, self.name)
        self._processor: parts.ImpatientProcessor = parts.ImpatientProcessor(
            dispatcher, self._attempts, self._parked_events, crash_detector, quota
        )
        self._retries = parts.RetriesOnDemand(self.name, self._routes, dispatcher, store, quota)

    def close(self) -> None:
        self._attempts.loop.close()

    def matches(self, event: Recorded) -> bool:
        return event.topic in self._routes.topics and self._routes.find(event._message) is not None

    def send(self, event: Recorded) -> None:
        """As the poller would, for a message from Kafka."""
        self.log.sent[str(event.id)] = event
        if event.topic in self._routes.topics and (handler := self._routes.find(event._message)):
            message = msgspec.structs.replace(event._message, offset=self.log.ends[event.topic])
            self._scheduler.add(Delivery.of(message, handler, self._dispatcher.partitions[event.topic, 0]))
        self.log.ends[event.topic] += 1

    def work(self, stop: threading.Event) -> bool:
        """Do every job that is ready, and return whether there was any."""
        tries = Counter[Delivery]()
        while not stop.is_set() and (job := self._scheduler.next_job(time.monotonic())):
            first = job.deliveries[0]
            tries[first] += 1
            if tries[first] > MOST_FREE_TRIES:
                raise OutboxError(
                    f"{job.handler.name} cannot claim event {first.envelope.id}, because another transaction holds it. "
                    "Commit that one or roll it back."
                )
            self._scheduler.finish(job, time.monotonic(), again=self._processor.do(job))
        return bool(tries)

    def load_retries(self) -> None:
        if own := self._settle(skip_waits=True):
            self._retries.load(own)

    def parked(self) -> list[tuple[Recorded, str]]:
        """The test's events in the parked table, with their states."""
        self._settle(skip_waits=False)
        rows = self._store.rows(_PARKED, consumer=self.name, ids=list(self.log.sent))
        return [(self.log.sent[row.event_id], row.state) for row in rows]

    def _settle(self, *, skip_waits: bool) -> list[Any]:
        """Return the test's parked rows."""
        rows = self._store.rows(_PARKED, consumer=self.name, ids=list(self.log.sent))
        if rows:
            with self._parked_events.changing(row.lane for row in rows) as connection:
                ids = [row.event_id for row in rows]
                self._store.run(connection, _HURRY, consumer=self.name, ids=ids, skip_waits=skip_waits)
        return rows

    def _observer(self, delivery: Delivery, outcome: Verdict | BaseException) -> None:
        report, event = self._report, self.log.sent[delivery.envelope.id]
        if isinstance(outcome, BaseException):
            outcome.add_note(
                f"Raised in {delivery.handler.name} of consumer {self.name!r}, "
                f"in attempt {delivery.attempts + 1} at event {event.id}."
            )
            self.errors[delivery.envelope.id].append(outcome)
            report.errors.append(outcome)
        elif outcome in ("done", "parked"):
            report.duplicates.append(event)
        elif outcome in ("run", "cancelled"):
            (report.processed if outcome == "run" else report.cancelled).append(event)


def _unthrottled(consumer: Consumer) -> Routes:
    """A rate limit and a breaker do nothing but wait."""
    routes = Routes()
    for handler in consumer._plan.routes:
        routes.add(replace(handler, rate_limit=None, breaker=None))
    if not routes.topics:
        raise ConfigurationError(f"Consumer {consumer.name!r} has no handlers. Import the module that registers them.")
    return routes
