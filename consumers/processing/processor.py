"""Take a job to its outcome: call its handler, and park what failed or must wait."""

import logging
import threading
from asyncio import CancelledError
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Protocol

from msgspec.structs import replace
from sqlalchemy import exc

from outbox import backoff
from outbox.consumers import retry
from outbox.consumers.processing import sentry
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.errors import ProcessCrashed, outline
from outbox.consumers.retry import Again, Dead, FailedCall, Park, RetryLater, Split
from outbox.consumers.routes import AWAITED
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.storage.crashes import FATAL_CRASHES, CrashDetector
from outbox.consumers.storage.failures import Failure
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import is_another_instance, is_outage
from outbox.consumers.transactions.checkout import READ_ONLY
from outbox.db import database
from outbox.errors import sqlstate
from outbox.imports import is_instance
from outbox.pacing import LogThrottle

log = logging.getLogger("outbox.consumers")

# Connection errors, serialization failures and deadlocks, a server out of resources or shutting down.
_THE_DATABASES_FAULT = ("08", "40", "53", "57P", READ_ONLY)
_CONTENTION = ("40", "55P03")


class Coordinator(Protocol):
    """The two things that a job must ask the dispatcher half-way, since they depend on other jobs."""

    def tell_breaker(self, job: Job) -> tuple[bool, bool]: ...

    def reserve_parking(self, job: Job, deliveries: list[Delivery], held_lanes: Iterable[int]) -> list[Delivery]: ...


class Processor:
    """All workers share one. Its pauses between tries end early once `hurry` is set."""

    def __init__(
        self,
        coordinator: Coordinator,
        attempts: Attempts,
        parked: ParkedEvents,
        crashes: CrashDetector,
        hurry: threading.Event,
    ) -> None:
        self._coordinator, self._attempts, self._hurry = coordinator, attempts, hurry
        self._parked, self._crashes = parked, crashes
        self._outage_errors = 0
        self._throttle = LogThrottle(3)

    def process(self, job: Job, made: Future[Outcome] | None = None) -> Outcome:
        """An outage of the database is never the events' failure: they are tried again.

        `made` is the job's attempt, if that has been made already on the event loop.
        """
        outcome = Outcome()
        try:
            outcome = self._attempt(job, made)
            if outcome.error is not None:
                outcome = self._after_failure(job, outcome, outcome.error)
            elif not outcome.again:
                outcome = self._park_the_rest(job, outcome)
            if job.tracked:
                self._crashes.end(job)
        except backoff.Interrupted:
            return replace(outcome, again=True)
        except Exception as error:
            if is_another_instance(error):
                return replace(outcome, again=True, outage=error, is_another_instance=True)
            if not is_outage(error):
                raise
            self._outage_errors += 1
            if self._throttle.allows("outage"):
                log.warning("Events are waiting for PostgreSQL: %s.", database.describe(error))
            self._hurry.wait(backoff.delay(self._outage_errors, 0.01, 2))
            return replace(outcome, again=True, outage=error)
        self._outage_errors = 0
        return outcome

    def abandon(self, job: Job, timeout: BaseException) -> None:
        """Store the fact that a call will never return, for the process that takes over."""
        if len(job.deliveries) > 1:
            self._crashes.begin(job)  # so that its events will run one by one
        else:
            decision = retry.count_attempt(timeout, job.deliveries[0].history, job.handler.retry)
            self._store_failure(job, Outcome(), timeout, decision, if_owner=False)
            self._crashes.end(job)

    def _attempt(self, job: Job, made: Future[Outcome] | None) -> Outcome:
        if job.handler is AWAITED:  # only a newer process can handle these, so they wait as if their key were held
            return Outcome(verdicts=tuple("held" for _ in job.deliveries))
        if job.deliveries[0].crashes >= FATAL_CRASHES:
            return Outcome(error=ProcessCrashed("The process died twice while this was the only event running."))
        if job.tracked:
            self._crashes.begin(job)
        try:
            return self._attempts.review(job, made.result() if made else self._attempts.make(job))
        except exc.DBAPIError as error:
            if not sqlstate(error).startswith(_CONTENTION):
                raise
            return Outcome(again=True, split=True)  # so that the events that no other process has claimed get through

    def _park_the_rest(self, job: Job, outcome: Outcome) -> Outcome:
        """Park the events that the claim did not let run, and update the lanes whose retries are all done."""
        finished_lanes = [delivery.envelope.lane for delivery in job.deliveries if delivery.last_loaded]
        if outcome.called == len(job.deliveries) and not finished_lanes:
            return outcome
        pairs = list(zip(job.deliveries, outcome.verdicts, strict=True))
        # A message that only an `id` header identifies may not be the copy that it seems. Parking compares its content.
        unrun = [
            delivery
            for delivery, verdict in pairs
            if (verdict in ("held", "expired") and not delivery.parked)
            or (verdict in ("done", "parked") and delivery.envelope.digest is not None)
        ]
        stale = frozenset(delivery.envelope.lane for delivery, verdict in pairs if verdict in ("held", "expired"))
        if not (unrun or stale or finished_lanes):
            return outcome
        held = {delivery.envelope.lane for delivery, verdict in pairs if verdict == "held" and not delivery.parked}
        envelopes = [each.envelope for each in self._coordinator.reserve_parking(job, unrun, held)]
        dead = self._parked.park(envelopes, lanes=[*stale, *finished_lanes], instance=job.instance)
        if dead and self._throttle.allows("dead"):
            message = "%s has events that may or may not be copies, and are dead letters. See `outbox dead list`."
            log.error(message, job.handler.name)
        return replace(outcome, stale_lanes=stale, dead_letters=dead)

    def _after_failure(self, job: Job, outcome: Outcome, error: BaseException) -> Outcome:
        first = job.deliveries[0]
        is_databases_fault = outcome.lost_database or _is_the_databases_fault(error)
        failure = FailedCall(error, job.handler.retry, len(job.deliveries), is_databases_fault, job.probe)
        breaker_open = retry.counts_for_breaker(failure, first.history) and self._tell_breaker(job, error)
        decision = retry.decide(failure, first.history, breaker_open=breaker_open, revoked=first.partition.revoked)
        if isinstance(decision, Park | Dead):
            # Kafka has the last word on who owns a partition, so the table of owners is believed only for a while.
            if stored := self._store_failure(job, outcome, error, decision, if_owner=first.history.has_free_retries):
                return stored
            decision = Again(first.history.with_free_retry(), pause=True)
        if isinstance(decision, Split):
            return replace(outcome, again=True, split=True)
        if decision.pause:
            self._hurry.wait(backoff.delay(decision.history.free_retries, 0.01, 1))
        return replace(outcome, again=True, history=decision.history)

    def _tell_breaker(self, job: Job, error: BaseException) -> bool:
        """Returns whether the breaker was open before this failure."""
        was_open, is_open = self._coordinator.tell_breaker(job)
        if is_open and (job.probe or not was_open):
            log.error(
                "%s is paused, because %d different events failed in a row. It probes until one succeeds. Last: %s.",
                job.handler.name,
                job.handler.breaker,
                outline(error, job.handler.function),
            )
        return was_open

    def _store_failure(
        self, job: Job, outcome: Outcome, error: BaseException, decision: Park | Dead, *, if_owner: bool
    ) -> Outcome | None:
        """With `if_owner`, store nothing and return None if another process has taken the partition over."""
        delivery, handler = job.deliveries[0], job.handler
        wait = decision.wait(handler.retry) if isinstance(decision, Park) else None
        failure = Failure.of(error, decision.attempts, wait, holds=wait is not None or handler.dead_holds)
        self._coordinator.reserve_parking(job, [] if delivery.parked else [delivery], ())
        if not self._parked.fail(
            delivery.envelope,
            failure,
            parked=delivery.parked,
            instance=job.instance,
            only_if=lambda connection: not if_owner or self._crashes.still_owns(delivery.partition, connection),
        ):
            return None
        if wait is None:
            with sentry.reporting(self._attempts.consumer, job, error):
                _log_failure(logging.ERROR, job, error, "It is a dead letter")
        elif not isinstance(error, RetryLater):
            _log_failure(logging.WARNING, job, error, f"The next is in {wait:.1f} s")
        used, stale = decision.attempts - delivery.history.attempts, frozenset([delivery.envelope.lane])
        return replace(outcome, stale_lanes=stale, attempts_used=used, dead_letters=int(wait is None))


def _log_failure(level: int, job: Job, error: BaseException, result: str) -> None:
    delivery, handler = job.deliveries[0], job.handler
    message = "%s failed on event %s in attempt %d: %s. %s. See `outbox dead show`."
    attempt, cause = delivery.history.attempts + 1, outline(error, handler.function)
    log.log(level, message, handler.name, delivery.envelope.id, attempt, cause, result)


def _is_the_databases_fault(error: BaseException) -> bool:
    # A handler's own connection gives no SQLSTATE when an outage has broken it.
    is_broken = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    is_broken |= is_instance(error, "django.db.utils", "OperationalError", "InterfaceError") and not sqlstate(error)
    # An event loop that shuts down cancels every task, which is no more the event's fault than an outage is.
    return is_broken or isinstance(error, CancelledError) or sqlstate(error).startswith(_THE_DATABASES_FAULT)
