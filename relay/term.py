"""One term: stand by, take the lease, and publish until something fails or the relay is told to stop."""

import logging
import threading
import time
from collections.abc import Callable, Mapping

from outbox import database
from outbox.errors import OutboxError
from outbox.relay import marker
from outbox.relay.clock import Clock
from outbox.relay.lease import Lease
from outbox.relay.link import Link
from outbox.relay.publisher import Publisher
from outbox.relay.reader import Reader
from outbox.relay.sent import mark
from outbox.relay.shared import Progress, Shared
from outbox.relay.timetable import Schedule
from outbox.relay.wake import Doorbell
from outbox.settings import Settings

log = logging.getLogger("outbox.relay")

STANDBY_POLL = 0.2
STATEMENT_PATIENCE = 120.0  # for a peer that keeps the connection open and never answers
DRAIN_SECONDS, DRAIN_QUIET_SECONDS = 10.0, 2.0


class DatabaseSilent(OutboxError):
    pass


class Term:
    """The calling thread only supervises, so no call that hangs can keep it from stopping."""

    def __init__(self, settings: Settings, schedules: Mapping[str, Schedule], holder: str, progress: Progress) -> None:
        self._schedules = schedules
        self._shared = Shared(settings, Lease(holder, settings.lease_seconds), progress)

    def serve(self, stop: threading.Event) -> None:
        """Return once `stop` is set, or raise what ended the term."""
        shared, crew = self._shared, self._shared.crew
        try:
            keeper = crew.start("lease", self._keep_lease)
            while not (stop.is_set() or crew.ended.is_set()):
                shared.progress.vitals.beat()
                stop.wait(0.1)
                self._check_statements()
            self._drain()
            self._end()
            keeper.join(0.1 if crew.error else 2)
        finally:
            self._end()
            self._close()
        if crew.error and not stop.is_set():
            raise crew.error
        if shared.progress.unmarked:
            log.warning("%d events were not marked sent, and will be published again.", len(shared.progress.unmarked))

    def _keep_lease(self) -> None:
        shared = self._shared
        lease, crew = shared.lease, shared.crew
        crew.start("publisher", Publisher(shared).run)  # a standby keeps its producer connected
        with shared.connect() as link:
            link.check_schema()
            # Before anything is sent: a relay that cannot mark must not go on publishing the same rows.
            mark(link, shared.progress.unmarked)
            shared.progress.sent += len(shared.progress.unmarked)
            shared.progress.unmarked, shared.progress.connected = [], True
            shared.progress.serving = True
            if not self._stand_by(link):
                return
            self._lead()
            while not crew.ended.wait(lease.seconds / 6):
                with shared.lock:
                    shared.progress.troubles = shared.window.troubles()
                lease.renew(link, shared.progress.troubles)
            lease.release(link)

    def _stand_by(self, link: Link) -> bool:
        shared = self._shared
        if shared.lease.acquire(link):
            return True
        log.info("Another relay is active. Standing by.")
        while not shared.crew.ended.wait(STANDBY_POLL):
            if shared.lease.acquire(link):
                return True
        return False

    def _lead(self) -> None:
        shared = self._shared
        shared.progress.leading = True
        log.info("Relay %s is active.", shared.lease.holder)
        doorbell = Doorbell(shared)
        shared.crew.start("listener", doorbell.listen)
        self._start("marker", lambda link: marker.run(shared, link))
        self._start("clock", lambda link: Clock(link, self._schedules, shared.settings, shared.lease).run(shared))
        self._start("reader", lambda link: Reader(shared, link, doorbell).run())

    def _start(self, name: str, work: Callable[[Link], None]) -> None:
        def run() -> None:
            with self._shared.connect() as link:
                work(link)

        self._shared.crew.start(name, run)

    def _check_statements(self) -> None:
        now = time.monotonic()
        if any(now - (link.busy_since or now) > STATEMENT_PATIENCE for link in self._shared.links):
            self._shared.crew.fail(DatabaseSilent(f"PostgreSQL has not answered in {STATEMENT_PATIENCE:g} s"))

    def _drain(self) -> None:
        """Let what is loaded be published and marked, for as long as that makes progress."""
        shared = self._shared
        shared.draining.set()
        started = moved_at = time.monotonic()
        sent = shared.progress.sent
        while not shared.crew.ended.wait(0.01):
            now = time.monotonic()
            if shared.progress.sent != sent or shared.window.acknowledged:  # a slow mark is worth waiting for
                sent, moved_at = shared.progress.sent, now
            with shared.lock:
                empty = not shared.window.rows()
            if empty or now - moved_at > DRAIN_QUIET_SECONDS or now - started > DRAIN_SECONDS:
                return

    def _end(self) -> None:
        self._shared.crew.ended.set()
        self._shared.wake_all()

    def _close(self) -> None:
        shared = self._shared
        for link in shared.links:
            if link.busy_since:
                database.cut(link.connection)
        shared.crew.join(1.5)
        shared.progress.serving, shared.progress.leading, shared.progress.troubles = False, False, {}
        with shared.lock:
            left = [row for _, rows in shared.window.acknowledged for row in rows]
        shared.progress.unmarked = shared.progress.unmarked + left
