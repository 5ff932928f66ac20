"""Call a handler once, with the events of a job that the database says may run."""

import inspect
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from uuid import UUID

import msgspec

from outbox import backoff, tracing
from outbox.consumers.event import Event
from outbox.consumers.handlers import Handler
from outbox.consumers.messages.envelope import storable, text
from outbox.consumers.processing.batcher import Batcher
from outbox.consumers.processing.event_loop import EventLoop
from outbox.consumers.processing.watchdog import Watchdog
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.scheduler import Job
from outbox.consumers.storage.claims import Claims, Ended, Name, Subject, Verdict
from outbox.consumers.storage.failures import Busy, HandlerFailed, HandlerTimeout
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.progress import ProgressReporter
from outbox.consumers.storage.store import Store, is_outage
from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions

RESERVE_SECONDS = 0.25  # after which other keys get the thread


class Attempts:
    def __init__(self, consumer: str, store: Store, factory: sessions.SessionFactory, stop: threading.Event) -> None:
        self._consumer, self._store, self._stop = consumer, store, stop
        self._transactions = SessionTransactions(store.engine, factory)
        self._claims, self._parked_events = Claims(store, consumer), ParkedEvents(store, consumer)
        self._ask, self._mark = Batcher(self._ask_together), Batcher(self._mark_together)
        self._business_ids: set[Name] = set()
        self._id_freed = threading.Condition()
        self.watchdog = Watchdog()
        self.loop = EventLoop()

    def make(self, job: Job) -> list[Verdict]:
        """Events with the verdict "run" are processed on return. Raises `HandlerFailed`, or a database error."""
        events, business_ids = self._decode(job)
        if job.handler.is_transactional:
            try:
                return self._in_transaction(job, events, business_ids)
            except HandlerFailed as failed:
                if isinstance(failed.error, HandlerTimeout):  # it was we who cut its connection
                    failed.lost_database = not self._store.answers_promptly()
                raise
        with self._reserving(business_ids[0]) if business_ids[0] else nullcontext():
            return self._outside(job, events[0], business_ids[0])

    def _decode(self, job: Job) -> tuple[list[Any], list[Name | None]]:
        try:
            with self.watchdog.watching(job):
                events = [self._event(delivery) for delivery in job.deliveries]
                return events, [_business_id(job.handler, event) for event in events]
        except HandlerFailed:
            if len(job.deliveries) == 1 and self._reporter(job.deliveries[0]).is_cancelled():
                return [None], [None]  # its verdict cannot be "run"
            raise

    @contextmanager
    def _reserving(self, business_id: Name) -> Iterator[None]:
        """An external call has no claim, and events of different keys can share a business id."""
        with self._id_freed:
            if not self._id_freed.wait_for(lambda: business_id not in self._business_ids, RESERVE_SECONDS):
                raise Busy
            self._business_ids.add(business_id)
        try:
            yield
        finally:
            with self._id_freed:
                self._business_ids.remove(business_id)
                self._id_freed.notify_all()

    def _in_transaction(self, job: Job, events: list[Event[Any]], business_ids: list[Name | None]) -> list[Verdict]:
        with self._transactions.begin() as transaction:
            verdicts = self._claims.take(transaction, list(zip(job.deliveries, business_ids, strict=True)))
            events = [event for event, verdict in zip(events, verdicts, strict=True) if verdict == "run"]
            if not events:
                transaction.commit()
                return verdicts
            job.called = len(events)
            try:
                with (
                    self.watchdog.watching(job, transaction),
                    self._traced(job, events),
                    transaction.session() as session,
                ):
                    _refuse_lazy(job.handler.function(events if job.handler.kind == "batch" else events[0], session))
                try:
                    transaction.commit()
                except Exception as error:  # such as a deferred constraint, or the application's commit listener
                    raise HandlerFailed(error) from None
            except HandlerFailed as failed:
                failed.lost_database = transaction.abort()
                raise
            transaction.run_commit_listeners()
            return verdicts

    def _outside(self, job: Job, event: Event[Any], business_id: Name | None) -> list[Verdict]:
        verdict = self._ask((job.deliveries[0], business_id))
        started = time.monotonic()
        if verdict == "run":
            job.called = 1
            with self.watchdog.watching(job), self._traced(job, [event]):
                result = job.handler.function(event)
                if inspect.isawaitable(result):
                    self.loop.wait_for(result, job.handler.timeout)
                else:
                    _refuse_lazy(result)
        if verdict in ("run", "cancelled", "done"):
            seconds = time.monotonic() - started if job.called else None
            self._mark(Ended((job.deliveries[0], business_id), verdict == "cancelled", seconds))
        return [verdict]

    def _traced(self, job: Job, events: list[Event[Any]]) -> AbstractContextManager[None]:
        if not tracing.is_on():
            return nullcontext()
        attributes: dict[str, str | int] = {
            "messaging.consumer.group.name": self._consumer,
            "code.function.name": job.handler.name,
        }
        if len(events) == 1:
            attributes |= {"messaging.message.id": events[0].id, "outbox.attempt": events[0].attempt}
        else:
            attributes["messaging.batch.message_count"] = len(events)
        return tracing.handling(job.handler.topic, [event.headers for event in events], attributes)

    def _ask_together(self, calls: list[Subject]) -> list[Verdict]:
        with self._store.connection() as connection:
            return self._claims.ask(connection, calls)

    def _mark_together(self, calls: list[Ended]) -> list[None]:
        # The calls have been made, so through an outage only this is repeated.
        backoff.until_it_works("Cannot mark events as processed", is_outage, self._stop)(self._write_marks, calls)
        return [None] * len(calls)

    def _write_marks(self, calls: list[Ended]) -> None:
        parked = [delivery.envelope for (delivery, _), _, _ in calls if delivery.parked]
        with (
            self._parked_events.changing(each.lane for each in parked)
            if parked
            else self._store.transaction() as connection
        ):
            self._claims.mark(connection, calls)
            if parked:
                self._parked_events.remove_processed(connection, parked)

    def _event(self, delivery: Delivery) -> Event[Any]:
        envelope = delivery.envelope
        return Event(
            id=envelope.event_id(),
            topic=envelope.topic,
            key=envelope.key_text(),
            type=envelope.type,
            time=envelope.time,
            headers=envelope.other_headers(),
            data=delivery.handler.decode(envelope),
            attempt=delivery.attempts + 1,
            deadline=envelope.deadline,
            scheduled_for=envelope.scheduled_for,
            partition=envelope.partition,
            offset=envelope.offset,
            _scope=(self._consumer, envelope.source, envelope.id),
            reporter=self._reporter(delivery),
        )

    def _reporter(self, delivery: Delivery) -> ProgressReporter:
        return ProgressReporter(
            self._store, (self._consumer, delivery.envelope.source, delivery.envelope.id), delivery.attempts + 1
        )


def _business_id(handler: Handler, event: Event[Any]) -> Name | None:
    """The event's business id, which its idempotency key then follows too."""
    if handler.dedup_by is None or (value := handler.dedup_by(event)) is None:
        return None
    business_id = f"#by:{handler.topic}:{storable((handler.type or '').encode())}", storable(_id_bytes(value))
    event._scope = (event._scope[0], *business_id)
    return business_id


def _id_bytes(value: object) -> bytes:
    """Only types whose text is the same in every process. 7 and "7" are one id."""
    if isinstance(value, tuple | list):
        return msgspec.json.encode([text(_id_bytes(part)) for part in value])
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value).encode()
    raise TypeError(f"dedup_by must return text, an integer, a UUID or a tuple of them, not {type(value).__name__}.")


def _refuse_lazy(result: object) -> None:
    """A decorator can hide from registration that calling the function runs none of its body."""
    if result is None:
        return
    if inspect.iscoroutine(result):
        result.close()
    elif not (inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)):
        return
    raise TypeError(f"The handler returned a {type(result).__name__} instead of doing its work. Use a plain function.")
