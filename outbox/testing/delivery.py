"""Stand in for the relay and Kafka: send recorded events to consumers until nothing more happens."""

import asyncio
import threading
from contextlib import closing
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING
from uuid import UUID

from sqlalchemy import Connection, Engine
from sqlalchemy.util import await_only

from outbox.consumers import RetryLater
from outbox.consumers.retry import count
from outbox.consumers.running import BaseConsumer
from outbox.consumers.storage.store import Store
from outbox.lifecycle import in_background
from outbox.testing.assertions import describe
from outbox.testing.databases import DeliveryDatabase
from outbox.testing.recorded import Checkpoint, Recorded
from outbox.testing.report import Report
from outbox.testing.runner import ConsumerRunner, SentLog

if TYPE_CHECKING:
    from outbox.testing.django_bind import DjangoBind


@dataclass(frozen=True, kw_only=True)
class DeliveryOptions:
    twice: bool
    retries: bool
    delayed: bool
    limit: int

    def __post_init__(self) -> None:
        count(self.limit, "limit")


class DeliveryRun:
    def __init__(
        self, consumers: list[tuple[BaseConsumer, SentLog]], checkpoint: Checkpoint, options: DeliveryOptions
    ) -> None:
        self.report = Report()
        self.failure: BaseException | None = None  # of the first event that is left dead or retrying
        self._consumers, self._checkpoint, self._options = consumers, checkpoint, options
        self._stop = threading.Event()
        self._runners: list[ConsumerRunner] = []
        self._seen: set[UUID] | None = None
        self._steps = 0

    def run(self, place: Connection | Engine, django: "DjangoBind | None") -> None:
        """Handlers get a thread of their own, as in production: no request context, and their own scoped session."""
        loop = asyncio.get_running_loop() if place.dialect.is_async else None
        with closing(DeliveryDatabase(place, loop, django)) as database:
            ended = in_background(lambda: self._run(database), "outbox-delivery")
            try:
                await_only(asyncio.wrap_future(ended)) if loop else ended.result()
            finally:
                self._stop.set()

    def _run(self, database: DeliveryDatabase) -> None:
        database.store.check()
        self._runners = [ConsumerRunner(consumer, log, database, self.report) for consumer, log in self._consumers]
        while not self._stop.is_set() and self._step(database.store):
            pass
        for runner in self._runners:
            self._conclude(runner)

    def _step(self, store: Store) -> bool:
        """New events go first, then retries, and only then does time pass: a handler may yet cancel what is delayed."""
        unsent = self._unsent(store)
        if due := [event for event in unsent if not event._is_delayed]:
            self._send(due)
        elif self._options.retries and self._retry():
            self._spend(1, "Events are still being retried")
        elif self._options.delayed and unsent:
            self._send([min(unsent, key=attrgetter("due_at"))])
        else:
            return False
        return True

    def _unsent(self, store: Store) -> list[Recorded]:
        sent_to_all = set.intersection(*(set(runner.log.sent) for runner in self._runners))
        events = self._checkpoint.events(store.engine, without=sent_to_all)
        if self._seen is not None and (new := [event for event in events if event.id not in self._seen]):
            self._spend(len(new), f"Handlers are still recording events, such as {describe(new[-1])}")
        self._seen = {event.id for event in events}
        return events

    def _send(self, events: list[Recorded]) -> None:
        self.report.unmatched += [each for each in events if not any(it.matches(each) for it in self._runners)]
        for runner in self._runners:
            new = [event for event in events if str(event.id) not in runner.log.sent]
            for _ in range(2 if self._options.twice else 1):
                runner.send(new)
                runner.work(self._stop)

    def _retry(self) -> bool:
        worked = False
        for runner in self._runners:
            runner.load_retries()
            worked |= runner.work(self._stop)
        return worked

    def _spend(self, steps: int, trouble: str) -> None:
        self._steps += steps
        if self._steps > self._options.limit:
            raise AssertionError(
                f"The delivery has not come to rest within limit={self._options.limit}. {trouble}. If that is meant to "
                "go on for ever, pass retries=False or delayed=False. Otherwise raise the limit."
            ) from (self.report.errors[-1] if self.report.errors else None)

    def _conclude(self, runner: ConsumerRunner) -> None:
        report = self.report
        lists = {"dead": report.dead, "expired": report.expired, "waiting": report.waiting, "retrying": report.waiting}
        for event, state in runner.parked():
            lists.get(state, []).append(event)
            errors = runner.errors[str(event.id)]
            failed = state in ("dead", "retrying") and errors and not isinstance(errors[-1], RetryLater)
            if failed and self.failure is None:
                self.failure = errors[-1]
                if repr(errors[0]) != repr(errors[-1]):
                    self.failure.add_note(f"Its first attempt raised {errors[0]!r}.")
                self.failure.add_note(f"The event is {state}: {describe(event)}. To get a report, pass raises=False.")
