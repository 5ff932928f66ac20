"""One leadership: stand by, take the lease, and publish until something fails or the relay is told to stop."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from outbox.db import database
from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError
from outbox.pacing import LogThrottle
from outbox.relay.lease import Lease
from outbox.relay.publishing.fenced import FencedPublisher
from outbox.relay.publishing.publisher import Publisher
from outbox.relay.reading import visibility
from outbox.relay.reading.reader import Reader
from outbox.relay.results import marker
from outbox.relay.results.sent import mark
from outbox.relay.state import LeadershipState, RelayProgress
from outbox.relay.timers.cron import Schedule
from outbox.relay.timers.timers import Timers
from outbox.relay.topics.describer import Describer
from outbox.relay.tuning import Tuning
from outbox.settings import Settings

log = logging.getLogger("outbox.relay")

STANDBY_POLL = 0.2
LONGEST_RENEWAL = 1.0  # seconds between renewals, so that a long lease does not delay a handover
WARN_AFTER, WARN_EVERY = 2.0, 60.0  # for a topic that is waiting
DRAIN_SECONDS, DRAIN_QUIET_SECONDS = 10.0, 2.0


class DatabaseSilent(OutboxError):
    pass


class HandedOver(OutboxError):
    pass


class Leadership:
    """Starts every thread that reads or publishes. If one of them fails, they all end, and so does the leadership.

    The calling thread only supervises and does no I/O, so no call that hangs can keep the relay from stopping.
    """

    def __init__(
        self,
        settings: Settings,
        schedules: Mapping[str, Schedule],
        holder: str,
        progress: RelayProgress,
        tuning: Tuning,
    ) -> None:
        self._schedules = schedules
        self._state = LeadershipState(settings, Lease(holder, settings.lease_seconds), progress, tuning)
        self._troubled_since: dict[str, float] = {}  # by topic
        self._warnings = LogThrottle(WARN_EVERY, tuning.clock)

    def serve(self, stop: threading.Event) -> None:
        """Return once `stop` is set, or raise what ended the leadership."""
        state, threads = self._state, self._state.threads
        try:
            thread = threads.start("lease", self._keep_lease)
            while not (stop.is_set() or threads.ended.is_set()):
                state.progress.liveness.beat()
                stop.wait(0.1)
                self._check_statements()
            self._drain()
            self._end()
            thread.join(0.1 if threads.error else 2)
        finally:
            self._end()
            self._close()
        if threads.error and not stop.is_set():
            raise threads.error
        if unmarked := sum(len(chunk.rows) for chunk in state.progress.unmarked):
            log.warning("%d events were not marked sent, and will be published again.", unmarked)

    def _keep_lease(self) -> None:
        state = self._state
        state.threads.start("publisher", Publisher(state).run)  # a standby keeps its producer connected
        with state.connect() as connection:
            connection.check_schema()
            visibility.require_all_rows(connection)
            state.progress.connected = state.progress.serving = True
            if not self._stand_by(connection):
                return
            visibility.require_all_rows(connection)  # again, since it may have stood by for months
            # What the last leadership left unmarked comes first. Otherwise a relay that can read but not mark would
            # publish the same rows again in each leadership.
            mark(connection, state.lease, state.progress.unmarked)
            for chunk in state.progress.unmarked:
                state.progress.marked(chunk)
            state.progress.unmarked = []
            self._lead()
            self._renew(connection)

    def _stand_by(self, connection: DatabaseConnection) -> bool:
        if self._acquire(connection):
            return True
        log.info("Another relay is active. Standing by.")
        self._state.progress.unmarked = []  # that relay sends them again
        while not self._state.threads.ended.wait(STANDBY_POLL):
            if self._acquire(connection):
                return True
        return False

    def _acquire(self, connection: DatabaseConnection) -> bool:
        return not self._reason_to_give_way(connection) and self._state.lease.acquire(connection)

    def _reason_to_give_way(self, connection: DatabaseConnection) -> str | None:
        """Its own fault, if another relay has none. If all have one, one still leads, for schedules and deadlines."""
        fault = self._state.progress.fault()
        return fault if fault and self._state.lease.another_can_lead(connection) else None

    def _renew(self, connection: DatabaseConnection) -> None:
        """Renew the lease until the leadership ends, and then release it."""
        state = self._state
        lease, progress, clock = state.lease, state.progress, state.tuning.clock
        rightful_at = clock()  # when it last had no reason to give way
        while not state.threads.ended.wait(min(lease.seconds / 6, LONGEST_RENEWAL)):
            visibility.require_all_rows(connection)
            self._report_troubles()
            lease.renew(connection, progress.troubles)
            if not (reason := self._reason_to_give_way(connection)):
                rightful_at = clock()
            elif clock() - rightful_at > state.tuning.hand_over_after:
                log.warning("Handing the lease to a standby, since this relay cannot publish: %s.", reason)
                lease.release(connection)
                raise HandedOver("the lease was handed to a standby")
        lease.release(connection)

    def _report_troubles(self) -> None:
        progress, buffer, now = self._state.progress, self._state.buffer, self._state.tuning.clock()
        refusal, troubles = progress.refusal, buffer.troubles()
        progress.troubles = dict.fromkeys(buffer.active_topics(), refusal) if refusal else troubles
        self._troubled_since = {name: self._troubled_since.get(name, now) for name in troubles}
        for name, since in self._troubled_since.items():
            if now - since >= WARN_AFTER and self._warnings.allows(name):
                log.warning("Topic %r is waiting: %s.", name, troubles[name])

    def _lead(self) -> None:
        state = self._state
        state.progress.leading = True
        log.info("Relay %s is active.", state.lease.holder)
        self._start("marker", lambda connection: marker.run(state, connection))
        self._start("describer", self._describe)
        self._start("timers", self._run_timers)
        self._start("reader", lambda connection: Reader(state, connection).run())

    def _describe(self, connection: DatabaseConnection) -> None:
        """These two threads seldom need PostgreSQL, so they share a connection. It runs one statement at a time."""
        state, fenced = self._state, FencedPublisher(self._state, connection)
        thread = state.threads.start("fenced-publisher", fenced.run)
        Describer(state, connection).run()
        thread.join(1)

    def _run_timers(self, connection: DatabaseConnection) -> None:
        state = self._state
        Timers(connection, self._schedules, state.settings, state.tuning, state.lease).run(state)

    def _start(self, name: str, work: Callable[[DatabaseConnection], None]) -> None:
        def run() -> None:
            with self._state.connect() as connection:
                work(connection)

        self._state.threads.start(name, run)

    def _check_statements(self) -> None:
        now, patience = time.monotonic(), self._state.tuning.database_patience
        if any(now - (connection.busy_since or now) > patience for connection in self._state.connections):
            self._state.threads.fail(DatabaseSilent(f"PostgreSQL has not answered in {patience:g} s"))

    def _drain(self) -> None:
        """Let what is loaded be published and marked, for as long as that makes progress."""
        state = self._state
        state.draining.set()
        started = moved_at = time.monotonic()
        sent = state.progress.sent
        while not state.threads.ended.wait(0.01):
            now = time.monotonic()
            if state.progress.sent != sent or state.buffer.confirmed():  # a slow mark is worth waiting for
                sent, moved_at = state.progress.sent, now
            if state.buffer.size() == (0, 0) or now - moved_at > DRAIN_QUIET_SECONDS or now - started > DRAIN_SECONDS:
                return

    def _end(self) -> None:
        self._state.threads.ended.set()
        self._state.wake_all()

    def _close(self) -> None:
        state = self._state
        for connection in state.connections:
            if connection.busy_since:
                database.cut(connection.driver)
        state.threads.join(1.5)
        state.progress.leadership_ended()
        # Another relay may lead before our next turn, and send a fenced key's older event again. Its newer one must
        # then follow, so it stays pending.
        left = [chunk for chunk in state.buffer.confirmed() if not chunk.route.is_fenced]
        state.progress.unmarked = state.progress.unmarked + left
