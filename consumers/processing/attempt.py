"""Call a handler once, with those events of a job that the database says may run."""

import inspect
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from outbox import tracing
from outbox.consumers.event import Event
from outbox.consumers.processing.errors import HandlerFailed, HandlerTimeout
from outbox.consumers.processing.event_loop import EventLoop
from outbox.consumers.processing.events import business_id, event_of
from outbox.consumers.processing.external import ExternalClaims
from outbox.consumers.processing.watchdog import Watchdog
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.storage.claims import Candidate, Claims, Ended
from outbox.consumers.storage.progress import Defer, ProgressReporter
from outbox.consumers.storage.store import Store
from outbox.consumers.transactions.interface import Transactions


class Attempts:
    def __init__(
        self,
        consumer: str,
        store: Store,
        transactions: Transactions,
        loop: EventLoop,
        ended: threading.Event,
        defer_progress: Defer | None = None,
    ) -> None:
        self._consumer, self._store, self._transactions = consumer, store, transactions
        self._loop, self._defer_progress = loop, defer_progress
        self._claims, self._external = Claims(store, consumer), ExternalClaims(store, consumer, ended)
        self.watchdog = Watchdog()

    def make(self, job: Job) -> Outcome:
        """Events with the verdict "run" are processed on return. Only an error in our own statements is raised."""
        try:
            events, candidates = self._decode(job)
            if job.handler.is_transactional:
                return self._in_transaction(job, events, candidates)
            with self._external.reserving(candidates[0].business_id) as is_ours:
                return self._outside_transaction(job, events[0], candidates[0]) if is_ours else Outcome(again=True)
        except HandlerFailed as failed:  # decoding and dedup_by count as calls of the handler too
            return Outcome(error=failed.error, called=len(job.deliveries), seconds=failed.seconds)

    def _decode(self, job: Job) -> tuple[list[Any], list[Candidate]]:
        try:
            with self.watchdog.watching(job):
                events = [event_of(each, self._consumer, self._reporter(each)) for each in job.deliveries]
                ids = [business_id(job.handler, event) for event in events]
        except HandlerFailed:
            if len(job.deliveries) == 1 and self._reporter(job.deliveries[0]).is_cancelled():
                return [None], [Candidate(job.deliveries[0], None)]  # its verdict cannot be "run"
            raise
        return events, list(map(Candidate, job.deliveries, ids))

    def _in_transaction(self, job: Job, events: list[Event[Any]], candidates: list[Candidate]) -> Outcome:
        with self._transactions.begin() as transaction:
            verdicts = tuple(self._claims.take(transaction, candidates))
            events = [event for event, verdict in zip(events, verdicts, strict=True) if verdict == "run"]
            if not events:
                transaction.commit()
                return Outcome(verdicts=verdicts)
            try:
                with (
                    self.watchdog.watching(job, transaction.cut) as call,
                    self._traced(job, events),
                    transaction.session() as session,
                ):
                    _refuse_lazy(job.handler.function(events if job.handler.kind == "batch" else events[0], session))
                try:
                    transaction.commit()
                except Exception as error:  # such as a deferred constraint, or the application's commit listener
                    raise HandlerFailed(error, call.seconds) from None
            except HandlerFailed as failed:
                failure, is_lost = failed, transaction.abort()
            else:
                transaction.run_commit_listeners()
                return Outcome(verdicts=verdicts, called=len(events), seconds=call.seconds)
        if isinstance(failure.error, HandlerTimeout):  # we cut its connection, so that loss says nothing of the server
            is_lost = not self._store.answers_promptly()
        return Outcome(error=failure.error, lost_database=is_lost, called=len(events), seconds=failure.seconds)

    def _outside_transaction(self, job: Job, event: Event[Any], candidate: Candidate) -> Outcome:
        verdict, seconds = self._external.ask(candidate), None
        if verdict == "run":
            with self.watchdog.watching(job) as call, self._traced(job, [event]):
                result = job.handler.function(event)
                if inspect.isawaitable(result):
                    self._loop.wait_for(result, job.handler.timeout)
                else:
                    _refuse_lazy(result)
            seconds = call.seconds
        if verdict in ("run", "cancelled", "done"):
            self._external.mark(Ended(candidate, verdict == "cancelled", seconds))
        return Outcome(verdicts=(verdict,), called=int(verdict == "run"), seconds=seconds or 0)

    def _reporter(self, delivery: Delivery) -> ProgressReporter:
        scope = self._consumer, delivery.envelope.source, delivery.envelope.id
        return ProgressReporter(self._store, scope, delivery.history.attempts + 1, self._defer_progress)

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


def _refuse_lazy(result: object) -> None:
    """A decorator can hide from registration that calling the function runs none of its body."""
    if result is None:
        return
    if inspect.iscoroutine(result):
        result.close()
    elif not (inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)):
        return
    raise TypeError(f"The handler returned a {type(result).__name__} instead of doing its work. Use a plain function.")
