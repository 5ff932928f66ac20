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
from outbox.pacing import LogThrottle, Pacer

log = logging.getLogger("outbox.maintenance")

PRUNE_EVERY = 60.0  # or ten times in the shortest window, if that is sooner
SEARCHING_SHARE = 0.01  # of the time, at most: each pass goes over every old row that has to be kept
COMPLAIN_EVERY = 60.0
LAST_HEARTBEAT_WITHIN = 1.0


class MaintenanceThread:
    def __init__(
        self,
        rows: Rows,
        beat: heartbeat.Heartbeat,
        liveness: Liveness,
        tasks: Callable[[], list[PruneTask]],
        *,
        prune_every: float = PRUNE_EVERY,
        beat_rows: Rows | None = None,
    ) -> None:
        """`tasks` returns none while pruning is somebody else's work. The heartbeat uses `beat_rows`, if given."""
        self._rows, self._heartbeat, self._liveness, self._tasks = rows, beat, liveness, tasks
        self._prune_every, self._beat_rows = prune_every, beat_rows or rows
        self._stop = threading.Event()
        self._complaints = LogThrottle(COMPLAIN_EVERY)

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
                self._heartbeat.beat(self._beat_rows, stopped=True)
        done()

    def _beat(self) -> None:
        with self._logging_errors("Cannot record that this process is alive"):
            if not self._liveness.stalled():  # a process that is stuck must not look alive
                self._heartbeat.beat(self._beat_rows)

    def _pruning(self) -> Iterator[float]:
        """Each step does at most one batch, and yields the seconds until the next."""
        while True:
            started, searched = time.monotonic(), 0.0
            passes = Pacer(1.0, share=SEARCHING_SHARE)  # how soon to try again if the tasks cannot be listed
            with self._logging_errors("Cannot prune"):
                tasks = self._tasks() if self._heartbeat.is_heard else []
                every = _period(tasks, self._prune_every)
                passes = Pacer(every, share=SEARCHING_SHARE, longest=5 * every)
                for batch in pruner.prune(self._rows, tasks):
                    searched += batch.seconds * (batch.rows <= pruner.FEWEST_ROWS)  # it found little to delete
                    yield batch.seconds * pruner.REST
                    if batch.rows and time.monotonic() > started + 5 * every:
                        break  # one task has a long backlog. Start a new pass, so that the others get a turn
            passes.ran(started, searched)
            yield passes.due_at - time.monotonic()

    @contextmanager
    def _logging_errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_news(error) and self._complaints.allows(what):
                log.warning("%s: %s. Run `outbox doctor`.", what, database.describe(error))


def _is_news(error: Exception) -> bool:
    """Not an outage (no SQLSTATE, a lost connection, a shutdown) or a missing table: the service reports those."""
    state = sqlstate(error)
    return bool(state and not state.startswith(("08", "57P", "42P01"))) or not database.is_database_error(error)


def _period(tasks: list[PruneTask], longest: float) -> float:
    windows = [task.keep.total_seconds() for task in tasks if isinstance(task.keep, timedelta) and task.keep]
    return max(1, min(longest, min(windows, default=0) / 10))
