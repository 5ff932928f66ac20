"""The thread beside each relay and consumer that keeps its heartbeat and prunes. No fault here stops the service."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from outbox.db import database
from outbox.db.database import Rows
from outbox.errors import sqlstate
from outbox.maintenance import pruner
from outbox.maintenance.retention import PruneTask
from outbox.monitoring import heartbeat
from outbox.monitoring.liveness import Liveness

log = logging.getLogger("outbox.maintenance")

PRUNE_EVERY = 60.0  # or ten times in the shortest window, if that is sooner
SEARCHING_SHARE = 0.01  # of the time, at most: each pass goes over every old row that has to be kept
COMPLAIN_EVERY = 60.0
LAST_HEARTBEAT_WITHIN = 1.0


class MaintenanceThread:
    def __init__(
        self, rows: Rows, beat: heartbeat.Heartbeat, liveness: Liveness, tasks: Callable[[], list[PruneTask]]
    ) -> None:
        """`tasks` returns none while pruning is somebody else's work."""
        self._rows, self._heartbeat, self._liveness, self._tasks = rows, beat, liveness, tasks
        self._stop = threading.Event()
        self._complain_at: dict[str, float] = {}

    @contextmanager
    def working(self, done: Callable[[], object] = lambda: None) -> Iterator[None]:
        """`done` is the thread's last act. A database that does not answer cannot keep the block from ending."""
        thread = threading.Thread(target=self._run, args=(done,), name="outbox-maintenance", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join(LAST_HEARTBEAT_WITHIN)

    def _run(self, done: Callable[[], object]) -> None:
        pruning, beat_at, prune_at = self._pruning(), 0.0, 0.0
        while not self._stop.wait(min(beat_at, prune_at) - time.monotonic()):
            self._liveness.beat()
            if time.monotonic() >= beat_at:
                beat_at = time.monotonic() + heartbeat.EVERY
                self._beat()
            else:
                prune_at = next(pruning) + time.monotonic()
        with suppress(Exception):
            if self._heartbeat.is_heard:
                self._heartbeat.beat(self._rows, stopped=True)
        done()

    def _beat(self) -> None:
        with self._logging_errors("Cannot record that this process is alive"):
            if not self._liveness.stalled():  # a process that is stuck must not look alive
                self._heartbeat.beat(self._rows)

    def _pruning(self) -> Iterator[float]:
        """Each step does at most one batch, and yields the seconds until the next."""
        while True:
            started, period, searched = time.monotonic(), 1.0, 0.0
            with self._logging_errors("Cannot prune"):
                tasks = self._tasks() if self._heartbeat.is_heard else []
                period = shortest = _period(tasks)
                for batch in pruner.prune(self._rows, tasks):
                    searched += batch.seconds * (batch.rows <= pruner.FEWEST_ROWS)
                    period = min(max(shortest, searched / SEARCHING_SHARE), 5 * shortest)
                    yield batch.seconds * pruner.REST
                    if batch.rows and time.monotonic() > started + 5 * shortest:  # the tasks that are done get a turn
                        break
            yield started + period - time.monotonic()

    @contextmanager
    def _logging_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_news(error) and time.monotonic() >= self._complain_at.get(what, 0):
                self._complain_at[what] = time.monotonic() + COMPLAIN_EVERY
                log.warning("%s: %s. Run `outbox doctor`.", what, database.describe(error))


def _is_news(error: Exception) -> bool:
    """The service itself reports an outage, which has no SQLSTATE or that of a shutdown, and a missing schema."""
    state = sqlstate(error)
    return bool(state and not state.startswith(("08", "57P", "42P01"))) or not database.is_database_error(error)


def _period(tasks: list[PruneTask]) -> float:
    windows = [task.keep.total_seconds() for task in tasks if isinstance(task.keep, timedelta) and task.keep]
    return max(1, min(PRUNE_EVERY, min(windows, default=0) / 10))
