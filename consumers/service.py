"""One run of a consumer: put its parts together, keep their time, and stop them in order."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import exc
from sqlalchemy.orm import sessionmaker

from outbox import backoff
from outbox.consumers.counts import Counts
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.quota import Quota
from outbox.consumers.dispatch.retry_loader import RetryLoader
from outbox.consumers.intake.poller import Poller
from outbox.consumers.maintenance import ConsumerMaintenance
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.processor import Processor
from outbox.consumers.processing.watchdog import Call
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.scheduler import Scheduler
from outbox.consumers.storage import store
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.transactions import sessions
from outbox.db import database
from outbox.errors import OutboxError
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

TICK_SECONDS = 0.05
SILENCE_SECONDS = 5.0  # how long stopping waits for a PostgreSQL or a Kafka that does not answer


class HandlerStuck(OutboxError):
    """A call has not returned long after its timeout. Only the end of the process can stop it."""


@dataclass(frozen=True)
class Plan:
    name: str
    routes: Routes
    session_factory: sessions.SessionFactory | None
    concurrency: int | None
    max_parked_bytes: int
    stuck_after: float


class ConsumerService:
    """The calling thread only supervises, so no call that hangs can keep it from stopping."""

    def __init__(self, plan: Plan, settings: Settings, counts: Counts, stop: threading.Event) -> None:
        self._plan, self._settings, self._stop = plan, settings, stop
        scheduler = Scheduler(plan.routes, plan.concurrency)
        dispatcher = self._dispatcher = Dispatcher(scheduler, counts, lambda job: self._processor.do(job))
        factory = plan.session_factory or sessionmaker(
            database.engine(settings, pool_size=scheduler.connections + store.CONNECTIONS, max_overflow=1)
        )
        self._store = store.Store(sessions.engine_of(factory), settings)
        self._attempts = Attempts(plan.name, self._store, factory, dispatcher.ended)
        self._crash_detector = CrashDetector(self._store, plan.name)
        self._quota = Quota(dispatcher, self._store, plan.name, plan.max_parked_bytes)
        parked_events = ParkedEvents(self._store, plan.name)
        self._processor: Processor = Processor(
            dispatcher, self._attempts, parked_events, self._crash_detector, self._quota
        )
        self._maintenance = ConsumerMaintenance(
            plan.name, plan.routes, settings, dispatcher, self._store, self._attempts.watchdog
        )

    def run(self) -> None:
        with self._maintenance.serving():
            self._supervise()

    def _supervise(self) -> None:
        dispatcher, threads = self._dispatcher, self._dispatcher.threads
        polling = threads.start("poller", self._poller)
        try:
            endings = (self._stop, dispatcher.draining, threads.ended)
            while not ((stuck := self._stuck()) or any(ending.is_set() for ending in endings)):
                self._tick()
            self._drain()
            if stuck := self._stuck() or stuck:  # even one that has returned since, because nobody asked us to stop
                threads.start("abandon", self._abandon).join(SILENCE_SECONDS)
                raise HandlerStuck(
                    f"{stuck[0].job.handler.name} was still running {self._plan.stuck_after:g} s after its timeout. "
                    "End this process and start another, and give the handler's own network calls a timeout."
                )
        finally:
            dispatcher.end()
            polling.join(SILENCE_SECONDS)
            self._attempts.loop.close()
            if self._plan.session_factory is None:
                self._store.engine.dispose()
        if threads.error and database.is_database_error(threads.error):  # its text and its context can quote payloads
            raise OutboxError(f"Error from PostgreSQL: {database.describe(threads.error)}") from None
        if threads.error:
            raise threads.error

    def _poller(self) -> None:
        plan, dispatcher = self._plan, self._dispatcher
        poller = Poller(plan.name, self._settings, plan.routes, dispatcher, self._crash_detector)
        with suppress(backoff.Interrupted):
            retrying = backoff.until_it_works("Cannot start", store.is_outage, dispatcher.draining)
            retrying(self._store.check)
            retrying(self._maintenance.register)
            retrying(self._quota.measure_if_due)
            dispatcher.threads.start(
                "retries", RetryLoader(plan.name, plan.routes, dispatcher, self._store, self._quota).run
            )
            log.info("Consumer %r has started, for %s.", plan.name, ", ".join(plan.routes.topics))
            with self._maintenance.running_thread():
                poller.run()

    def _tick(self) -> None:
        dispatcher = self._dispatcher
        dispatcher.liveness.beat()
        dispatcher.wake_supervisor.wait(min(max(dispatcher.wake_at - time.monotonic(), 0), TICK_SECONDS))
        dispatcher.wake_supervisor.clear()
        self._attempts.watchdog.cut_overdue()
        if time.monotonic() >= dispatcher.wake_at:
            with dispatcher.lock:
                dispatcher.dispatch()

    def _stuck(self) -> list[Call]:
        now = time.monotonic()
        return [call for call in self._attempts.watchdog.running() if now > call.deadline + self._plan.stuck_after]

    def _drain(self) -> None:
        """Wait for the handlers that are running, and briefly for the database to take their results."""
        dispatcher = self._dispatcher
        dispatcher.liveness.rest()
        with dispatcher.lock:
            dispatcher.draining.set()
        log.info("Stopping, once the calls that are running have ended.")
        active_at = time.monotonic()
        while time.monotonic() - active_at < SILENCE_SECONDS:
            self._attempts.watchdog.cut_overdue()
            calls, stuck = self._attempts.watchdog.running(), self._stuck()
            if len(calls) > len(stuck):
                active_at = time.monotonic()
            with dispatcher.lock:
                if len(dispatcher.scheduler.running) <= len(stuck):
                    return
                dispatcher.job_ended.wait(TICK_SECONDS)

    def _abandon(self) -> None:
        with suppress(exc.SQLAlchemyError):  # the next process will then be stuck too, and try again
            for call in self._stuck():
                self._processor.abandon(call)
