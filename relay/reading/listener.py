"""Wake a sleeping reader at once, without making every commit notify: commits that notify queue on one lock.

Before it sleeps, the reader arms the listener, which writes a time just past the end of that sleep to the
`asleep_until` sequence. Writers notify only until that time, so a dead relay cannot leave them notifying. Where
notifications do not arrive, as behind PgBouncer, arming fails and the reader polls instead.

It listens on the reader's own connection, so a notification wakes the thread and the backend that will read the event.
"""

import logging
import secrets
from enum import Enum, auto

from outbox.db.connection import DatabaseConnection
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

# Returns the last stamp, as it is after the arming. The commit need not wait for the disk.
# A transaction that has notified cannot be prepared, so on a server that allows that, writers never notify.
_ARM = """
WITH armed AS MATERIALIZED (
    SELECT setval('{schema}.asleep_until', (date_part('epoch', clock_timestamp()) * 1000)::bigint + %(ms)s::bigint),
           set_config('synchronous_commit', 'off', true)
    WHERE current_setting('max_prepared_transactions') = '0'
)
SELECT (SELECT last_value - (NOT is_called)::integer FROM {schema}.stamps) FROM armed"""
_DISARM = "SELECT setval('{schema}.asleep_until', 0), set_config('synchronous_commit', 'off', true)"


class Sleep(Enum):
    IMPOSSIBLE = auto()  # a commit would not wake the reader
    WOKEN = auto()
    UNDISTURBED = auto()  # nothing was committed


class Listener:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._settings, self._seconds, self._connection = state.settings, state.tuning.longest_sleep, connection
        self._wake = state.buffer.wake_reader
        self._can_hear = self._start_listening()
        if not self._can_hear:
            log.info("Notifications do not reach the relay, as is usual behind a pooler. It polls instead.")
        self._is_armed = False

    def sleep(self, last_stamp: int) -> Sleep:
        """Sleep until a commit after `last_stamp`, or other work."""
        if not self._can_hear:
            return Sleep.IMPOSSIBLE
        self._take_notifications()  # they are about commits up to `last_stamp`
        found = self._connection.often(_ARM, ms=int(2 * self._seconds * 1000))
        self._is_armed = self._can_hear = bool(found)  # the server's setting changes only with a restart
        if not found:
            return Sleep.IMPOSSIBLE
        if found != [(last_stamp,)] or self._take_notifications():  # one that came with the answer has left the socket
            return Sleep.WOKEN
        is_woken = self._wake.wait_or_read(self._connection.driver.fileno(), self._seconds)
        return Sleep.WOKEN if is_woken else Sleep.UNDISTURBED

    def disarm(self) -> None:
        if self._is_armed:
            self._connection.often(_DISARM)
            self._is_armed = False

    def _take_notifications(self) -> bool:
        return bool(list(self._connection.driver.notifies(timeout=0)))

    def _start_listening(self) -> bool:
        """Returns whether a test notification has arrived.

        Where a pooler shares its sessions, no LISTEN is sent. An UNLISTEN might go to another session, and the first
        would then pass our notifications to whichever client it served next.
        """
        settings, connection, word = self._settings, self._connection, secrets.token_hex(8)
        if connection.is_direct():
            connection.run("LISTEN {schema}")
            return True
        with DatabaseConnection(settings) as other:
            if not connection.keeps_its_session(other):
                return False
            connection.run("LISTEN {schema}")
            # From another connection, since a pooler does pass on a transaction's own notification.
            other.run("SELECT pg_notify(%(channel)s, %(word)s)", channel=settings.schema, word=word)
        if any(heard.payload == word for heard in connection.driver.notifies(timeout=2)):
            return True
        connection.run("UNLISTEN {schema}")
        return False
