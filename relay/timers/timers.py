"""The thread that turns time into pending events: delayed ones that are due, and schedules' runs."""

from collections.abc import Mapping

from outbox.db.connection import DatabaseConnection
from outbox.relay.lease import Lease
from outbox.relay.reading import pending
from outbox.relay.state import LeadershipState
from outbox.relay.timers.cron import Schedule
from outbox.relay.timers.delayed import Promoter
from outbox.relay.timers.schedules import Firing
from outbox.relay.tuning import Tuning
from outbox.settings import Settings

SHORTEST_REST = 0.02  # under traffic the reader would otherwise wake this thread for every commit


class Timers:
    def __init__(
        self,
        connection: DatabaseConnection,
        schedules: Mapping[str, Schedule],
        settings: Settings,
        tuning: Tuning,
        lease: Lease | None = None,
    ) -> None:
        self._connection, self._promoter = connection, Promoter(connection, tuning)
        self._firings = [Firing(name, schedule, settings, lease) for name, schedule in schedules.items()]

    def run(self, state: LeadershipState) -> None:
        clock, rescans = state.tuning.clock, state.tuning.rescans()
        while not (state.draining.is_set() or state.threads.ended.is_set()):
            state.progress.liveness.beat()
            state.wake_timers.clear()  # the reader sets it whenever somebody may have committed a delayed event
            started = clock()
            queued, seconds = self.tick()
            if queued:
                state.buffer.wake_reader.set()
            if rescans.is_due():  # of the pending table. It can be slow, and the reader must not wait for it
                with rescans.timing():
                    state.buffer.rescanned(pending.first_stamps(self._connection))
            if seconds > 0:
                state.threads.ended.wait(SHORTEST_REST)
                state.wake_timers.wait(started + min(seconds, state.tuning.timers_rest) - clock())

    def tick(self) -> tuple[bool, float]:
        """Return whether anything may have been queued, and the seconds until the next thing is due."""
        now, moved, seconds = self._promoter.promote()
        due = [firing for firing in self._firings if firing.next_at <= now]
        for firing in due:
            firing.advance(self._connection, now)
        return bool(moved or due), min([seconds, *((each.next_at - now).total_seconds() for each in self._firings)])

    def catch_up(self) -> None:
        """Queue everything that is due now."""
        while self.tick()[1] <= 0:
            pass
