"""Run a relay until the events that were committed before it started have left the pending table."""

import threading
import time
from collections.abc import Callable

import psycopg

from outbox import backoff
from outbox.db import database
from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError
from outbox.lifecycle import ThreadGroup, stop_on_signals
from outbox.pacing import Pacer
from outbox.relay import lease
from outbox.relay.reading import pending, visibility
from outbox.relay.results import holds
from outbox.relay.service import Relay
from outbox.relay.timers.timers import Timers

POLL_SECONDS = 0.05
COUNT_EVERY, COUNTING_SHARE = 0.5, 1 / 30  # of the time: a count reads the whole backlog


def drain(relay: Relay, *, patience: float, show: Callable[[int, int], object]) -> None:
    """`show` is given the events done and the backlog's size. Raises after `patience` seconds of no progress.

    If another relay is active, this waits for that one to do the work.
    """
    threads, interrupted = ThreadGroup(), threading.Event()
    backlog = Backlog(relay)  # before the relay starts, so that an unreachable database is an error at once
    with stop_on_signals(interrupted):
        publishing = threads.start("relay", relay.run)
        threads.start("once", lambda: backlog.watch(threads.ended))
        try:
            while not (backlog.drained.wait(POLL_SECONDS) or threads.ended.is_set()):
                show(backlog.total - backlog.left, backlog.total)
                if interrupted.is_set() or not publishing.is_alive():
                    raise OutboxError("Stopped before the backlog was drained. The rest is still pending.")
                if time.monotonic() - backlog.moved_at > patience:
                    raise OutboxError(
                        f"{backlog.left:,} events are still pending after {patience:g} s without progress: "
                        f"{backlog.trouble or 'see the log of the active relay'}."
                    )
        finally:
            relay.stop()
            publishing.join()
            threads.ended.set()
    if threads.error:
        raise threads.error
    show(backlog.total, backlog.total)


class Backlog:
    """The events that were pending or due when it was made. Later ones do not count, as work or as progress."""

    def __init__(self, relay: Relay) -> None:
        settings = self._settings = relay.settings
        with DatabaseConnection(settings) as connection:
            connection.check_schema()
            visibility.require_all_rows(connection)  # or a hidden backlog would count as drained
            connection.run(pending.ADVANCE_SEQUENCES)
            Timers(connection, relay.schedules, settings, relay.tuning).catch_up()
            self._last = pending.last_stamp(connection)
            self.total = self.left = pending.count(connection, self._last)
        self._oldest = 0
        self.moved_at = time.monotonic()
        self.trouble = ""
        self.drained = threading.Event()

    def watch(self, stop: threading.Event) -> None:
        backoff.until_it_works("Cannot count the backlog", database.is_database_error, stop)(self._watch, stop)

    def _watch(self, stop: threading.Event) -> None:
        try:
            with DatabaseConnection(self._settings) as connection:
                self._poll(connection, stop)
        except psycopg.Error as error:
            self.trouble = database.describe(error)
            raise

    def _poll(self, connection: DatabaseConnection, stop: threading.Event) -> None:
        low, counts = 0, Pacer(COUNT_EVERY, share=COUNTING_SHARE)
        counts.ran(time.monotonic(), 0)  # the constructor has just counted
        while not stop.is_set():
            # Starting from the last answer avoids the deleted rows below it. But a replayed event comes back under its
            # old stamp, so the backlog counts as drained only after a look from the start.
            oldest = pending.oldest(connection, low, self._last)
            if oldest is None and not holds.any_due(connection) and pending.oldest(connection, 0, self._last) is None:
                self.drained.set()
                return
            if oldest and oldest > self._oldest:
                self._oldest, self.moved_at = oldest, time.monotonic()
            low = oldest or 0
            if counts.is_due():
                with counts.timing():
                    self._count(connection)
            stop.wait(POLL_SECONDS)

    def _count(self, connection: DatabaseConnection) -> None:
        left = pending.count(connection, self._last)
        if left != self.left:
            self.total, self.left, self.moved_at = max(self.total, left), left, time.monotonic()
        self.trouble = "; ".join(
            f"topic {name!r} is waiting: {why}" for name, why in lease.stuck_topics(connection).items()
        )
