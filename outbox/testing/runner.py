"""One consumer's real dispatcher, processor and retry loader, stepped by hand: one job at a time, and no waiting."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from outbox.consumers.counts import Counts
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.retry_loader import RetryLoader
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.processor import Processor
from outbox.consumers.routes import Routes
from outbox.consumers.running import BaseConsumer
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.scheduling.partitions import Partition
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.tuning import Tuning
from outbox.errors import ConfigurationError, OutboxError
from outbox.testing.databases import DeliveryDatabase
from outbox.testing.rebinding import transactions_on
from outbox.testing.recorded import Recorded
from outbox.testing.report import Report

MOST_FREE_TRIES = 50  # well above what halving a batch and the free retries can add up to
NO_CAP = 1 << 62

_PARKED = """
SELECT event_id, lane, place, state FROM {schema}.parked
WHERE consumer = %(consumer)s AND event_id = ANY (%(ids)s::text[]) ORDER BY place"""
_OTHER_LANES = """
SELECT lane FROM {schema}.parked_keys WHERE consumer = %(consumer)s AND lane <> ALL (%(lanes)s::bigint[])"""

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
    def __init__(self, consumer: BaseConsumer, log: SentLog, database: DeliveryDatabase, report: Report) -> None:
        store = database.store
        self.name, self.log, self._store, self._report = consumer.name, log, store, report
        self.errors: dict[str, list[BaseException]] = defaultdict(list)  # by event
        self._routes = _unthrottled(consumer)
        self._dispatcher = Dispatcher(
            self._routes, Counts(), lambda: None, concurrency=1, max_parked_bytes=NO_CAP, tuning=Tuning()
        )
        self._partitions = {topic: Partition(topic, 0) for topic in self._routes.topics}
        self._dispatcher.assign(self._partitions.values())
        crashes = CrashDetector(store, self.name, owner=None)
        self._loader = RetryLoader(self.name, self._routes, self._dispatcher, store, crashes, Tuning())
        self._parked, never_wait = ParkedEvents(store, self.name), threading.Event()
        never_wait.set()
        # Progress is written after the call, since a timer's thread would use the test's connection behind its back.
        self._progress: list[Callable[[], object]] = []
        transactions = transactions_on(database, consumer.definition)
        attempts = Attempts(
            self.name,
            consumer.definition.middleware,
            store,
            transactions,
            database.loop,
            never_wait,
            self._progress.append,
        )
        self._processor = Processor(self._dispatcher, attempts, self._parked, crashes, never_wait)

    def matches(self, event: Recorded) -> bool:
        return event.topic in self._routes.topics and self._routes.find(event._message) is not None

    def send(self, events: list[Recorded]) -> None:
        """As the poller would, for messages from Kafka."""
        deliveries = []
        for event in events:
            self.log.sent[str(event.id)] = event
            if event.topic in self._partitions and (handler := self._routes.find(event._message)):
                message = msgspec.structs.replace(event._message, offset=self.log.ends[event.topic])
                deliveries.append(Delivery.of(message, handler, self._partitions[event.topic]))
            self.log.ends[event.topic] += 1
        self._dispatcher.add(deliveries)

    def work(self, stop: threading.Event) -> bool:
        """Do every job that is ready, and return whether there was any."""
        tries = Counter[Delivery]()
        while not stop.is_set() and (job := self._dispatcher.next_job(wait=False)):
            first = job.deliveries[0]
            tries[first] += 1
            if tries[first] > MOST_FREE_TRIES:
                raise OutboxError(
                    f"{job.handler.name} cannot claim event {first.envelope.id}, because another transaction holds it. "
                    "Commit that one or roll it back."
                )
            outcome = self._processor.process(job)
            if outcome.outage:
                raise outcome.outage
            while self._progress:
                self._progress.pop()()
            self._add_to_report(job, outcome)
            self._dispatcher.finish(job, outcome)
        return bool(tries)

    def load_retries(self) -> None:
        """Only the test's own. The table may also hold an earlier run's parked events, or another process's."""
        if own := self._hurry(skip_waits=True):
            others = self._store.rows(_OTHER_LANES, consumer=self.name, lanes=[row.lane for row in own])
            places = {row.place for row in own}
            self._loader.load([row.lane for row in others], lambda row: row.place in places)

    def parked(self) -> list[tuple[Recorded, str]]:
        """The test's events in the parked table, with their states."""
        self._hurry(skip_waits=False)
        rows = self._store.rows(_PARKED, consumer=self.name, ids=list(self.log.sent))
        return [(self.log.sent[row.event_id], row.state) for row in rows]

    def _hurry(self, *, skip_waits: bool) -> list[Any]:
        """Return the test's parked rows."""
        rows = self._store.rows(_PARKED, consumer=self.name, ids=list(self.log.sent))
        if rows:
            with self._parked.changing(row.lane for row in rows) as connection:
                ids = [row.event_id for row in rows]
                self._store.run(connection, _HURRY, consumer=self.name, ids=ids, skip_waits=skip_waits)
        return rows

    def _add_to_report(self, job: Job, outcome: Outcome) -> None:
        report, first = self._report, job.deliveries[0]
        if outcome.error is not None and len(job.deliveries) == 1:  # a batch is halved until the guilty event is known
            outcome.error.add_note(
                f"Raised in {job.handler.name} of consumer {self.name!r}, "
                f"in attempt {first.history.attempts + 1} at event {first.envelope.id}."
            )
            self.errors[first.envelope.id].append(outcome.error)
            report.errors.append(outcome.error)
        lists = {"run": report.processed, "cancelled": report.cancelled}
        lists |= dict.fromkeys(("done", "parked"), report.duplicates)
        for delivery, verdict in zip(job.deliveries, outcome.verdicts, strict=False):
            lists.get(verdict, []).append(self.log.sent[delivery.envelope.id])


def _unthrottled(consumer: BaseConsumer) -> Routes:
    """A rate limit and a breaker do nothing but wait."""
    routes = Routes()
    for handler in consumer.definition.routes:
        routes.add(replace(handler, rate_limit=None, breaker=None))
    if not routes.topics:
        raise ConfigurationError(f"Consumer {consumer.name!r} has no handlers. Import the module that registers them.")
    return routes
