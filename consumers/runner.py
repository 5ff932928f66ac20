"""One run of a consumer: put its parts together, keep their time, and stop them in order."""

import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import exc
from sqlalchemy.orm import sessionmaker

from outbox import backoff, database
from outbox.consumers import sessions, store
from outbox.consumers.allowance import Allowance
from outbox.consumers.attempt import Attempts
from outbox.consumers.board import Board
from outbox.consumers.counts import Counts
from outbox.consumers.crashes import Journal
from outbox.consumers.feed import Feed
from outbox.consumers.parking import Parking
from outbox.consumers.retries import Retries
from outbox.consumers.routes import Routes
from outbox.consumers.scheduler import Scheduler
from outbox.consumers.upkeep import Upkeep
from outbox.consumers.watchdog import Call
from outbox.consumers.worker import Worker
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


class Runner:
    """The calling thread only supervises, so no call that hangs can keep it from stopping."""

    def __init__(self, plan: Plan, settings: Settings, counts: Counts, stop: threading.Event) -> None:
        self._plan, self._settings, self._stop = plan, settings, stop
        scheduler = Scheduler(plan.routes, plan.concurrency)
        board = self._board = Board(scheduler, counts, lambda job: self._worker.do(job))
        factory = plan.session_factory or sessionmaker(
            database.engine(settings, pool_size=scheduler.connections + store.CONNECTIONS, max_overflow=1)
        )
        self._store = store.Store(sessions.engine_of(factory), settings)
        self._attempts = Attempts(plan.name, self._store, factory, board.ended)
        self._journal = Journal(self._store, plan.name)
        self._allowance = Allowance(board, self._store, plan.name, plan.max_parked_bytes)
        parking = Parking(self._store, plan.name)
        self._worker: Worker = Worker(board, self._attempts, parking, self._journal, self._allowance)
        self._upkeep = Upkeep(plan.name, plan.routes, settings, board, self._store, self._attempts.watchdog)

    def run(self) -> None:
        with self._upkeep.serving():
            self._supervise()

    def _supervise(self) -> None:
        board, crew = self._board, self._board.crew
        feeding = crew.start("feed", self._feed)
        try:
            endings = (self._stop, board.draining, crew.ended)
            while not ((stuck := self._stuck()) or any(ending.is_set() for ending in endings)):
                self._tick()
            self._drain()
            if stuck := self._stuck() or stuck:  # even one that has returned since, because nobody asked us to stop
                crew.start("abandon", self._abandon).join(SILENCE_SECONDS)
                raise HandlerStuck(
                    f"{stuck[0].job.handler.name} was still running {self._plan.stuck_after:g} s after its timeout. "
                    "End this process and start another, and give the handler's own network calls a timeout."
                )
        finally:
            board.end()
            feeding.join(SILENCE_SECONDS)
            self._attempts.loop.close()
            if self._plan.session_factory is None:
                self._store.engine.dispose()
        if crew.error and database.is_database_error(crew.error):  # its text and its context can quote payloads
            raise OutboxError(f"Error from PostgreSQL: {database.describe(crew.error)}") from None
        if crew.error:
            raise crew.error

    def _feed(self) -> None:
        plan, board = self._plan, self._board
        feed = Feed(plan.name, self._settings, plan.routes, board, self._journal)
        with suppress(backoff.Interrupted):
            retrying = backoff.until_it_works("Cannot start", store.is_outage, board.draining)
            retrying(self._store.check)
            retrying(self._upkeep.enrol)
            retrying(self._allowance.measure_if_due)
            board.crew.start("retries", Retries(plan.name, plan.routes, board, self._store, self._allowance).run)
            log.info("Consumer %r has started, for %s.", plan.name, ", ".join(plan.routes.topics))
            with self._upkeep.housekeeping():
                feed.run()

    def _tick(self) -> None:
        board = self._board
        board.vitals.beat()
        board.wake_clock.wait(min(max(board.wake_at - time.monotonic(), 0), TICK_SECONDS))
        board.wake_clock.clear()
        self._attempts.watchdog.cut_overdue()
        if time.monotonic() >= board.wake_at:
            with board.lock:
                board.dispatch()

    def _stuck(self) -> list[Call]:
        now = time.monotonic()
        return [call for call in self._attempts.watchdog.running() if now > call.deadline + self._plan.stuck_after]

    def _drain(self) -> None:
        """Wait for the handlers that are running, and briefly for the database to take their results."""
        board = self._board
        board.vitals.rest()
        with board.lock:
            board.draining.set()
        log.info("Stopping, once the calls that are running have ended.")
        active_at = time.monotonic()
        while time.monotonic() - active_at < SILENCE_SECONDS:
            self._attempts.watchdog.cut_overdue()
            calls, stuck = self._attempts.watchdog.running(), self._stuck()
            if len(calls) > len(stuck):
                active_at = time.monotonic()
            with board.lock:
                if len(board.scheduler.running) <= len(stuck):
                    return
                board.job_ended.wait(TICK_SECONDS)

    def _abandon(self) -> None:
        with suppress(exc.SQLAlchemyError):  # the next process will then be stuck too, and try again
            for call in self._stuck():
                self._worker.abandon(call)
