"""One run of a consumer: put its parts together, start their threads, and stop them in order."""

import logging
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count

from sqlalchemy import exc

from outbox import backoff
from outbox.consumers.counts import Counts
from outbox.consumers.definition import Definition
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.dispatch.retry_loader import RetryLoader
from outbox.consumers.event_loop import EventLoop
from outbox.consumers.intake import naming
from outbox.consumers.intake.poller import Poller
from outbox.consumers.maintenance import ConsumerMaintenance
from outbox.consumers.metrics_port import MetricsPort
from outbox.consumers.processing import on_loop
from outbox.consumers.processing.attempt import Attempts
from outbox.consumers.processing.processor import Processor
from outbox.consumers.processing.watchdog import Call, Watchdog
from outbox.consumers.scheduling.jobs import Job, Outcome
from outbox.consumers.storage import store
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.tuning import Tuning
from outbox.db import database
from outbox.errors import OutboxError
from outbox.lifecycle import ThreadGroup, process_name
from outbox.monitoring.liveness import Liveness
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

TICK_SECONDS = 0.05
SILENCE_SECONDS = 5.0  # how long stopping waits for a PostgreSQL or a Kafka that does not answer


class HandlerStuck(OutboxError):
    """A call has not returned long after its timeout. Only the end of the process can stop it."""


class ConsumerService:
    """The thread that calls `run` only supervises, so no call that hangs can keep it from stopping."""

    def __init__(
        self,
        definition: Definition,
        settings: Settings,
        counts: Counts,
        stop: threading.Event,
        tuning: Tuning,
        loop: EventLoop,
    ) -> None:
        self._definition, self._settings, self._stop, self._tuning = definition, settings, stop, tuning
        name, routes, numbers = definition.name, definition.routes, count(1)
        self._process = process_name()
        self._threads, self._liveness, self._loop = ThreadGroup(), Liveness(tuning.livez_patience), loop
        dispatcher = self._dispatcher = Dispatcher(
            routes,
            counts,
            lambda: self._threads.start(f"worker-{next(numbers)}", self._work),
            concurrency=definition.concurrency,
            max_parked_bytes=definition.max_parked_bytes,
            tuning=tuning,
        )
        with ExitStack() as resources:
            connections = dispatcher.connections + store.CONNECTIONS
            transactions = resources.enter_context(definition.backend.open(settings, routes, connections, self._loop))
            self._store = store.Store(transactions.engine, settings, loop)
            self._resources = resources.pop_all()
        self._transactions, self._watchdog = transactions, Watchdog()
        self._maintenance = ConsumerMaintenance(
            name, self._process, routes, settings, self._store, dispatcher, counts, self._watchdog, self._liveness
        )

    def run(self, port: MetricsPort) -> None:
        with self._resources, self._maintenance.serving(port):
            self._supervise()
        error = self._threads.error
        if error and database.is_database_error(error):  # its text and its context can quote payloads
            raise OutboxError(f"Error from PostgreSQL: {database.describe(error)}") from None
        if error:
            raise error

    def _supervise(self) -> None:
        polling = self._threads.start("poller", self._poll)
        try:
            endings = (self._stop, self._dispatcher.draining, self._threads.ended)
            while not ((stuck := self._stuck()) or any(ending.is_set() for ending in endings)):
                self._liveness.beat()
                self._dispatcher.tick(TICK_SECONDS)
                self._watchdog.cut_overdue()
            self._drain()
            if stuck := self._stuck() or stuck:  # even one that has returned since, because nobody asked us to stop
                self._threads.start("abandon", self._abandon).join(SILENCE_SECONDS)
                raise HandlerStuck(
                    f"{stuck[0].job.handler.name} was still running {self._definition.stuck_after:g} s after its "
                    "timeout. End this process and start another, and give the handler's own network calls a timeout."
                )
        finally:
            self._dispatcher.end()
            polling.join(SILENCE_SECONDS)

    def _poll(self) -> None:
        name, routes, dispatcher = self._definition.name, self._definition.routes, self._dispatcher
        with suppress(backoff.Interrupted):
            retrying = backoff.until_it_works("Cannot start", naming.may_pass, dispatcher.draining)
            retrying(self._store.check)
            stored = retrying(naming.resolve, self._store, self._settings, name, routes.topics)
            poller, loader = self._assemble(stored)
            retrying(self._maintenance.register, stored, self._definition.start)
            retrying(loader.measure_if_due)
            retrying(loader.look_for_news, self._process)  # so that no event starts before its pause is known
            self._threads.start("retry-loader", lambda: loader.run(self._process, self._liveness))
            log.info("Consumer %r has started, for %s.", name, ", ".join(routes.topics))
            with self._maintenance.running(self._tuning):
                poller.run()

    def _assemble(self, name: str) -> tuple[Poller, RetryLoader]:
        """Make the parts that need the consumer's stored name, which only the database knows. No job comes before."""
        it, dispatcher, tuning = self._definition, self._dispatcher, self._tuning
        crashes, parked = CrashDetector(self._store, name, self._process), ParkedEvents(self._store, name)
        attempts = self._attempts = Attempts(
            name,
            it.middleware,
            self._store,
            self._transactions,
            self._loop,
            dispatcher.ended,
            watchdog=self._watchdog,
            has_stopped=dispatcher.ended.is_set,
        )
        self._processor = Processor(dispatcher, attempts, parked, crashes, dispatcher.draining)
        alias = None if it.name == name else it.name
        return (
            Poller(name, self._settings, it.routes, self._store, dispatcher, crashes, self._liveness, tuning, alias),
            RetryLoader(name, it.routes, dispatcher, self._store, crashes, tuning),
        )

    def _work(self) -> None:
        while job := self._dispatcher.next_job():
            made = None
            if on_loop.suits(job):
                next_job = partial(self._dispatcher.next_job, wait=False)
                job, made = self._loop.call(on_loop.work, job, self._attempts.make, self._finish, next_job)
            if job:
                self._finish(job, self._processor.process(job, made))

    def _finish(self, job: Job, outcome: Outcome) -> None:
        self._maintenance.observe(job, outcome)
        self._dispatcher.finish(job, outcome)

    def _stuck(self) -> list[Call]:
        now = time.monotonic()
        return [call for call in self._watchdog.running() if now > call.deadline + self._definition.stuck_after]

    def _drain(self) -> None:
        """Wait for the handlers that are running, and briefly for the database to take their results."""
        self._liveness.rest()
        self._dispatcher.draining.set()
        log.info("Stopping, once the calls that are running have ended.")
        active_at = time.monotonic()
        while time.monotonic() - active_at < SILENCE_SECONDS:
            self._watchdog.cut_overdue()
            calls, stuck = self._watchdog.running(), self._stuck()
            if len(calls) > len(stuck):
                active_at = time.monotonic()
            if self._dispatcher.wait_for_jobs(at_most=len(stuck), seconds=TICK_SECONDS):
                return

    def _abandon(self) -> None:
        with suppress(exc.SQLAlchemyError):  # the next process will then be stuck too, and try again
            for call in self._stuck():
                self._processor.abandon(call.job, call.timeout())
