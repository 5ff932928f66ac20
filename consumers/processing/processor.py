"""Do a job, and decide what becomes of its events: processed, parked, or tried again at no cost."""

import logging
import time
from functools import partial

from sqlalchemy import exc

from outbox import backoff
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.quota import Quota
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.watchdog import Call
from outbox.consumers.retry import PermanentError, RetryLater
from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.scheduler import Job
from outbox.consumers.storage import failures
from outbox.consumers.storage.claims import Verdict
from outbox.consumers.storage.crashes import FATAL_CRASHES, CrashDetector
from outbox.consumers.storage.failures import Busy, HandlerFailed, ProcessCrashed
from outbox.consumers.storage.parked import TOO_OLD, Guard, ParkedEvents
from outbox.consumers.storage.store import is_outage
from outbox.consumers.transactions.checkout import READ_ONLY
from outbox.db import database
from outbox.errors import sqlstate

log = logging.getLogger("outbox.consumers")

FREE_RETRIES = 10  # beyond these, it is the event that keeps breaking the connection or causing the deadlock
FREE_PROBES = 4  # for each attempt; if all were free, a poison event at the head of every key would stay for ever
FOLLOWER_BYTES = 4_000_000
COMPLAIN_EVERY = 3.0
# Connection errors, serialization failures and deadlocks, a server out of resources or shutting down.
_THE_DATABASES_FAULT = ("08", "40", "53", "57P", READ_ONLY)
_CONTENTION = ("40", "55P03")


class Processor:
    def __init__(
        self,
        dispatcher: Dispatcher,
        attempts: Attempts,
        parked_events: ParkedEvents,
        crash_detector: CrashDetector,
        quota: Quota,
    ) -> None:
        self._dispatcher, self._attempts, self._parked_events = dispatcher, attempts, parked_events
        self._crash_detector, self._quota = crash_detector, quota
        self._outage_errors = 0
        self._complained_at = float("-inf")

    def do(self, job: Job) -> bool:
        """Return whether the events are to be tried again. An outage of the database is never their failure."""
        try:
            again = self._do_tracked(job)
        except backoff.Interrupted:
            return True
        except Exception as error:
            if not is_outage(error):
                raise
            self._sit_out(error)
            return True
        self._outage_errors = 0
        return again

    def abandon(self, call: Call) -> None:
        """Leave word of a call that will never return, for the process that takes over."""
        if len(call.job.deliveries) > 1:
            self._crash_detector.begin(call.job)  # its events will run one by one
        else:
            self._store_failure(call.job, call.timeout())
            self._crash_detector.end(call.job)

    def _do_tracked(self, job: Job) -> bool:
        if not self._crash_detector.covers(job):
            return self._attempt(job)
        again = False
        if job.deliveries[0].crashes >= FATAL_CRASHES:
            self._store_failure(job, ProcessCrashed("The process died twice while this was the only event running."))
        else:
            self._crash_detector.begin(job)
            again = self._attempt(job)
        self._crash_detector.end(job)
        return again

    def _attempt(self, job: Job) -> bool:
        try:
            verdicts = self._attempts.make(job)
        except HandlerFailed as failed:
            return self._after_failure(job, failed)
        except Busy:
            return True
        except exc.DBAPIError as error:
            if not sqlstate(error).startswith(_CONTENTION):
                raise
            _halve(job)  # so that the events that nobody else has claimed get through
            return True
        self._count(job, verdicts)
        self._park_the_rest(job, verdicts)
        return False

    def _count(self, job: Job, verdicts: list[Verdict]) -> None:
        dispatcher = self._dispatcher
        with dispatcher.lock:
            dispatcher.counts.processed += job.called
            dispatcher.counts.duplicates += verdicts.count("done") + verdicts.count("parked")
            dispatcher.counts.cancelled += verdicts.count("cancelled")
            breaker = dispatcher.scheduler.queues[job.handler].breaker
            closes = breaker.is_open and job.called
            if job.called:
                breaker.succeeded()
        if dispatcher.meter and job.called:
            observe, began_at = dispatcher.meter.wait[job.handler.name], time.time() - job.seconds
            for delivery, verdict in zip(job.deliveries, verdicts, strict=True):
                if verdict == "run":
                    observe(max(began_at - delivery.envelope.event_time.timestamp(), 0))
        if closes:
            log.info("%s works again, and resumes.", job.handler.name)

    def _park_the_rest(self, job: Job, verdicts: list[Verdict]) -> None:
        waiting = [pair for pair in zip(job.deliveries, verdicts, strict=True) if pair[1] in ("held", "expired")]
        ended_runs = [delivery.envelope.lane for delivery in job.deliveries if delivery.ends_run]
        if not (waiting or ended_runs):
            return
        job.stale = {delivery.envelope.lane for delivery, _ in waiting}
        arriving = [delivery for delivery, _ in waiting if not delivery.parked]
        held = {delivery.envelope.lane for delivery, verdict in waiting if verdict == "held" and not delivery.parked}
        with self._dispatcher.lock:
            self._dispatcher.scheduler.add_followers(job, held, min(self._quota.room, FOLLOWER_BYTES))
            arriving += job.followers
            weight = sum(delivery.weight for delivery in arriving)
            self._quota.reserve(weight)
        too_old = 0
        try:
            too_old = self._parked_events.park([each.envelope for each in arriving], lanes=[*job.stale, *ended_runs])
        finally:
            with self._dispatcher.lock:
                self._quota.spend(weight, reserved=True)
                self._dispatcher.counts.dead += too_old
        if too_old and self._is_time_to_complain():
            log.error(
                "%s has events older than what it has pruned. See `outbox dead list --error %s`.",
                job.handler.name,
                TOO_OLD,
            )

    def _after_failure(self, job: Job, failed: HandlerFailed) -> bool:
        first = job.deliveries[0]
        job.called = job.called or len(job.deliveries)  # decoding and dedup_by are the handler's too
        if _is_the_databases_fault(failed) and first.free_retries < FREE_RETRIES:
            self._retry_for_free(first)
            return True
        if len(job.deliveries) > 1:
            _halve(job)
            return True
        if not isinstance(failed.error, PermanentError | RetryLater) and self._trips_breaker(job, failed.error):
            first.probes += job.probe
            if first.probes <= FREE_PROBES:
                return True
        if first.partition.revoked:  # the next owner may be handling it already
            return True
        try:
            # Kafka has the last word on who owns a partition, so the table is believed only for a while.
            guard = partial(self._crash_detector.keep, first.partition) if first.free_retries < FREE_RETRIES else None
            self._store_failure(job, failed.error, guard)
        except Busy:
            self._retry_for_free(first)
            return True
        return False

    def _retry_for_free(self, delivery: Delivery) -> None:
        delivery.free_retries += 1
        self._dispatcher.draining.wait(backoff.delay(delivery.free_retries, 0.01, 1))

    def _trips_breaker(self, job: Job, error: BaseException) -> bool:
        """Count the failure, and return whether the breaker was open before it."""
        envelope = job.deliveries[0].envelope
        with self._dispatcher.lock:
            breaker = self._dispatcher.scheduler.queues[job.handler].breaker
            was_open = breaker.is_open
            breaker.failed((envelope.source, envelope.id), time.monotonic())
            opens = breaker.is_open and not was_open
        if opens or (was_open and job.probe):
            log.error(
                "%s is paused, because %d different events failed in a row. It probes until one succeeds. Last: %s.",
                job.handler.name,
                job.handler.breaker,
                failures.outline(error, job.handler.function),
            )
        return was_open

    def _store_failure(self, job: Job, error: BaseException, guard: Guard | None = None) -> None:
        delivery, handler = job.deliveries[0], job.handler
        failure = failures.judge(delivery, error)
        self._parked_events.fail(delivery.envelope, failure, parked=delivery.parked, guard=guard)
        job.stale = {delivery.envelope.lane}
        with self._dispatcher.lock:
            self._quota.spend(0 if delivery.parked else delivery.weight)
            self._dispatcher.counts.failures += failure.attempts - delivery.attempts
            self._dispatcher.counts.dead += failure.wait is None
        if isinstance(error, RetryLater):
            return
        log.log(
            logging.ERROR if failure.wait is None else logging.WARNING,
            "%s failed on event %s in attempt %d: %s. %s. See `outbox dead show`.",
            handler.name,
            delivery.envelope.id,
            failure.attempts,
            failures.outline(error, handler.function),
            "It is a dead letter" if failure.wait is None else f"The next is in {failure.wait:.1f} s",
        )

    def _is_time_to_complain(self) -> bool:
        if is_time := time.monotonic() - self._complained_at > COMPLAIN_EVERY:
            self._complained_at = time.monotonic()
        return is_time

    def _sit_out(self, error: BaseException) -> None:
        self._outage_errors += 1
        if self._is_time_to_complain():
            log.warning("Events are waiting for PostgreSQL: %s.", database.describe(error))
        self._dispatcher.draining.wait(backoff.delay(self._outage_errors, 0.01, 2))


def _is_the_databases_fault(failed: HandlerFailed) -> bool:
    error = failed.error
    if isinstance(error, PermanentError | RetryLater):
        return False
    # A connection of the handler's own that an outage has broken gives no SQLSTATE.
    stale = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    return failed.lost_database or stale or sqlstate(error).startswith(_THE_DATABASES_FAULT)


def _halve(job: Job) -> None:
    for delivery in job.deliveries:
        delivery.batch_limit = (len(job.deliveries) + 1) // 2
