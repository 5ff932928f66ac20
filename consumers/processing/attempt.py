"""Call a handler once, with those events of a job that the database says may run."""

import inspect
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import Any

from msgspec.structs import replace
from sqlalchemy import exc

from outbox import tracing
from outbox.consumers.definition import Middleware
from outbox.consumers.event import Event
from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.consumers.processing import middleware
from outbox.consumers.processing.errors import HandlerFailed, HandlerTimeout, outline
from outbox.consumers.processing.events import business_id, event_of
from outbox.consumers.processing.external import ExternalClaims
from outbox.consumers.processing.watchdog import Watchdog
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.storage import incidents, reruns
from outbox.consumers.storage.claims import Candidate, Claims, Ended
from outbox.consumers.storage.incidents import Incident
from outbox.consumers.storage.progress import Defer, ProgressReporter
from outbox.consumers.storage.store import Store
from outbox.consumers.transactions.interface import HandlerTransaction, Transactions
from outbox.incidents import IncidentKind
from outbox.pacing import LogThrottle

log = logging.getLogger("outbox.consumers")


class Attempts:
    def __init__(
        self,
        consumer: str,
        functions: tuple[Middleware, ...],
        store: Store,
        transactions: Transactions,
        loop: EventLoop,
        ended: threading.Event,
        defer_progress: Defer | None = None,
        watchdog: Watchdog | None = None,
        has_stopped: Callable[[], bool] = lambda: False,
    ) -> None:
        self.consumer, self._store, self._transactions = consumer, store, transactions
        self._middleware, self._loop, self._defer_progress = functions, loop, defer_progress
        self._claims, self._external = Claims(store, consumer), ExternalClaims(store, consumer, ended)
        self.watchdog, self._throttle, self._has_stopped = watchdog or Watchdog(), LogThrottle(3), has_stopped

    def make(self, job: Job) -> Outcome:
        """Events with the verdict "run" are processed on return. Only an error in our own statements is raised."""
        return Context().run(self._make, job)  # so that a context variable that one call sets cannot reach the next

    def review(self, job: Job, outcome: Outcome) -> Outcome:
        """What follows `make` and needs the database, once the handler's connection is back in its pool."""
        if outcome.error is not None and outcome.transaction_seconds is not None:
            cause, is_lost = self._explain(outcome.error, outcome.lost_database, outcome.transaction_seconds)
            return replace(outcome, error=cause, lost_database=is_lost)
        if outcome.listener_errors:
            self._report_listeners(job, outcome.listener_errors)
        return outcome

    def _make(self, job: Job) -> Outcome:
        try:
            events, candidates = self._decode(job)
            if job.handler.dedup_by:
                reruns.forget_business_ids(self._store, self.consumer, candidates)
            if job.handler.is_transactional:
                return self._transactions.run(job.handler, partial(self._in_transaction, job, events, candidates))
            with self._external.reserving(candidates[0].business_id) as is_ours:
                return self._outside_transaction(job, events[0], candidates[0]) if is_ours else Outcome(again=True)
        except HandlerFailed as failed:  # decoding and dedup_by count as calls of the handler too
            return Outcome(error=failed.error, called=len(job.deliveries), seconds=failed.seconds)

    def _decode(self, job: Job) -> tuple[list[Any], list[Candidate]]:
        try:
            with self.watchdog.watching(job):
                events = [event_of(each, self._reporter(each)) for each in job.deliveries]
                ids = [business_id(job.handler, event) for event in events]
        except HandlerFailed:
            if len(job.deliveries) == 1 and self._reporter(job.deliveries[0]).is_cancelled():
                return [None], [Candidate(job.deliveries[0])]  # its verdict cannot be "run"
            raise
        return events, list(map(Candidate, job.deliveries, ids))

    def _in_transaction(
        self, job: Job, events: list[Event[Any]], candidates: list[Candidate], transaction: HandlerTransaction
    ) -> Outcome:
        began_at = time.monotonic()
        verdicts = tuple(self._claims.take(transaction, candidates))
        if self._has_stopped():  # while we waited for a connection or a lock. The application may have closed since
            return Outcome(again=True)
        events = [event for event, verdict in zip(events, verdicts, strict=True) if verdict == "run"]
        if not events:
            transaction.commit()
            return Outcome(verdicts=verdicts)
        try:
            with (
                self.watchdog.watching(job, transaction.cut) as call,
                self._around(job, events, argument := events if job.handler.kind == "batch" else events[0]),
                transaction.handling() as others,
            ):
                self._finish(job.handler, job.handler.function(argument, *others))
            try:
                transaction.commit()
            except Exception as error:  # such as a deferred constraint, or the application's commit listener
                raise HandlerFailed(error, call.seconds) from None
        except HandlerFailed as failed:
            return Outcome(
                error=failed.error,
                lost_database=transaction.abort(),
                called=len(events),
                seconds=failed.seconds,
                transaction_seconds=time.monotonic() - began_at,
            )
        errors = tuple(transaction.run_commit_listeners())
        return Outcome(verdicts=verdicts, called=len(events), seconds=call.seconds, listener_errors=errors)

    def _explain(self, error: BaseException, is_lost: bool, seconds: float) -> tuple[BaseException, bool]:
        """Tell an outage from a connection that ended because the call was slow, which must use an attempt."""
        if isinstance(error, HandlerTimeout):  # it was we who cut the connection
            return error, not self._store.answers_promptly()
        if is_lost and seconds >= (limit := self._store.transaction_limit()):
            timeout = HandlerTimeout(
                f"PostgreSQL ended the transaction after {limit:g} s. Make the handler faster, or raise the server's "
                "transaction_timeout or idle_in_transaction_session_timeout."
            )
            timeout.__cause__ = error
            return timeout, False
        return error, is_lost

    def _report_listeners(self, job: Job, errors: tuple[BaseException, ...]) -> None:
        """The events are processed, so they are not tried again."""
        name, last = self._store.name(job.handler.name), job.deliveries[-1]
        if self._throttle.allows(name):
            message = "A commit listener failed after %s had handled event %s: %s. See `outbox status`."
            log.error(message, name, last.envelope.id, outline(errors[0], None))
        incident = Incident(IncidentKind.LISTENER_FAILED, 0, last.envelope.offset, name, len(errors))
        with suppress(exc.SQLAlchemyError):  # the log has it
            incidents.report(self._store.rows, self.consumer, last.partition.name, [incident])

    def _outside_transaction(self, job: Job, event: Event[Any], candidate: Candidate) -> Outcome:
        verdict, seconds = self._external.ask(candidate), None
        if verdict == "run":
            with (
                self._transactions.external.around(),
                self.watchdog.watching(job) as call,
                self._around(job, [event], event),
            ):
                self._finish(job.handler, job.handler.function(event))
            seconds = call.seconds
        if verdict in ("run", "cancelled", "done"):
            self._external.mark(Ended(candidate, verdict == "cancelled", seconds))
        return Outcome(verdicts=(verdict,), called=int(verdict == "run"), seconds=seconds or 0)

    def _finish(self, handler: Handler, result: object) -> None:
        """A database handler's coroutine can be awaited only if its transaction is on the loop as well."""
        if inspect.isawaitable(result) and not handler.is_transactional:
            self._loop.wait_for(self._transactions.external.awaited(result), handler.timeout)
        elif inspect.isawaitable(result) and self._loop.is_current():
            self._loop.wait_for(result, handler.timeout)
        elif result is not None:
            _refuse_lazy(result)

    def _around(self, job: Job, events: list[Event[Any]], argument: object) -> AbstractContextManager[None]:
        traced = self._traced(job, events)
        return middleware.around(traced, self._middleware, argument) if self._middleware else traced

    def _reporter(self, delivery: Delivery) -> ProgressReporter:
        scope = self.consumer, delivery.envelope.source, delivery.envelope.id
        return ProgressReporter(self._store, scope, delivery.history.attempts + 1, self._defer_progress)

    def _traced(self, job: Job, events: list[Event[Any]]) -> AbstractContextManager[None]:
        if not tracing.is_on():
            return nullcontext()
        attributes: dict[str, str | int] = {
            "messaging.consumer.group.name": self.consumer,
            "code.function.name": job.handler.name,
        }
        if len(events) == 1:
            attributes |= {"messaging.message.id": events[0].id, "outbox.attempt": events[0].attempt}
        else:
            attributes["messaging.batch.message_count"] = len(events)
        return tracing.handling(job.handler.topic, [event.headers for event in events], attributes)


def _refuse_lazy(result: object) -> None:
    """A decorator can hide from registration that calling the function runs none of its body."""
    if inspect.iscoroutine(result):
        result.close()
    elif not (inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result)):
        return
    raise TypeError(f"The handler returned a {type(result).__name__} instead of doing its work. Use a plain function.")
