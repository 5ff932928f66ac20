"""The thread that turns time into pending events: delayed ones that are due, and schedules' runs."""

import time
from collections.abc import Mapping

from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.state import LeaderState
from outbox.relay.lease import Lease
from outbox.relay.reading import pending
from outbox.relay.reading.rescan import Rescan
from outbox.relay.timers.cron import Schedule
from outbox.relay.timers.delayed import Promoter
from outbox.relay.timers.schedules import Firing
from outbox.settings import Settings

RESCAN_EVERY = 30.0
SHORTEST_REST, LONGEST_REST = 0.02, 1.0


class Timers:
    def __init__(
        self,
        connection: DatabaseConnection,
        schedules: Mapping[str, Schedule],
        settings: Settings,
        lease: Lease | None = None,
    ) -> None:
        self._connection, self._promoter = connection, Promoter(connection)
        self._firings = [Firing(name, schedule, settings, lease) for name, schedule in schedules.items()]

    def run(self, state: LeaderState) -> None:
        rescan = Rescan(RESCAN_EVERY)
        while not (state.draining.is_set() or state.threads.ended.is_set()):
            state.progress.liveness.beat()
            state.wake_timers.clear()  # the reader sets it whenever somebody may have committed a delayed event
            started = time.monotonic()
            queued, seconds = self.tick()
            if queued:
                state.wake_reader.set()
            with rescan.timed() as is_due:
                if is_due:  # on this thread, because it can be slow and fresh events must not wait for it
                    first_stamps = pending.first_stamps(self._connection)
                    with state.lock:
                        state.first_stamps = first_stamps
            if seconds > 0:
                state.threads.ended.wait(SHORTEST_REST)
                state.wake_timers.wait(started + min(seconds, LONGEST_REST) - time.monotonic())

    def tick(self) -> tuple[bool, float]:
        """Return whether anything may have been queued, and the seconds until the next thing is due."""
        now, moved, seconds = self._promoter.promote()
        due = [firing for firing in self._firings if firing.next_at <= now]
        for firing in due:
            firing.advance(self._connection, now)
        return bool(moved or due), min([seconds, *((each.next_at - now).total_seconds() for each in self._firings)])

    def catch_up(self) -> None:
        while self.tick()[1] <= 0:
            pass
