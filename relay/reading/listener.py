"""Wake a sleeping reader at once, without making every commit notify: commits that notify queue on one lock.

Before it sleeps, the reader arms the listener, which writes a time just past the end of that sleep to the
`asleep_until` sequence. Writers notify only until that time, so a dead relay cannot leave them notifying. Where
notifications do not arrive, as behind PgBouncer, arming fails and the reader polls instead.
"""

import logging
import secrets

import psycopg

from outbox import backoff
from outbox.db.connection import DatabaseConnection
from outbox.relay.reading.pending import LAST_STAMP
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

RETEST_SECONDS = 300

# A transaction that has notified cannot be prepared, so on a server that allows that, writers never notify.
_ARM = """
SELECT setval('{schema}.asleep_until', (date_part('epoch', clock_timestamp()) * 1000)::bigint + %(ms)s)
WHERE current_setting('max_prepared_transactions') = '0'"""
_DISARM = "SELECT setval('{schema}.asleep_until', 0)"


class Listener:
    def __init__(self, state: LeadershipState) -> None:
        self._state = state
        self._hearing = False
        self._refused = False
        self.armed = False

    def arm(self, connection: DatabaseConnection, last_stamp: int) -> bool:
        """Have writers notify during the next sleep. False if a commit after `last_stamp` might not wake us."""
        if not self._hearing or self._refused:
            return False
        ms = int(2 * self._state.tuning.longest_sleep * 1000)
        armed, drawn = connection.run(f"{_ARM}; {LAST_STAMP}", ms=ms, durable=False)
        self.armed = bool(armed)
        self._refused = not armed  # the setting changes only with a restart, which ends the leadership
        if self.armed and drawn != [(last_stamp,)]:
            self.disarm(connection)
            self._state.buffer.wake_reader.set()
        return self.armed

    def disarm(self, connection: DatabaseConnection) -> None:
        connection.run(_DISARM, durable=False)
        self.armed = False

    def listen(self) -> None:
        """The listening thread. Losing its connection costs only latency, so it does not end the leadership."""
        ended = self._state.threads.ended
        while not ended.is_set():
            retrying = backoff.until_it_works("Cannot listen", lambda error: isinstance(error, psycopg.Error), ended)
            if not retrying(self._listen_until_lost):
                log.info("Notifications do not reach the relay, as is usual behind a pooler. It polls instead.")
                ended.wait(RETEST_SECONDS)

    def _listen_until_lost(self) -> bool:
        state = self._state
        with DatabaseConnection(state.settings) as connection:
            if not self._start_listening(connection):
                return False
            self._hearing = True
            try:
                while not state.threads.ended.is_set():
                    for _ in connection.driver.notifies(timeout=0.1):
                        state.buffer.wake_reader.set()
            except psycopg.OperationalError:
                log.warning("The listening connection was lost. Polling until it is back.")
            finally:
                self._hearing = False
                state.buffer.wake_reader.set()
        return True

    def _start_listening(self, connection: DatabaseConnection) -> bool:
        """Returns whether a test notification has arrived.

        Where a pooler shares its sessions, no LISTEN is sent. An UNLISTEN might go to another session, and the first
        would then pass our notifications to whichever client it served next.
        """
        settings, word = self._state.settings, secrets.token_hex(8)
        with DatabaseConnection(settings) as other:
            if not (connection.is_direct() or connection.keeps_its_session(other)):
                return False
            connection.driver.execute(settings.qualify("LISTEN {schema}"))
            # From another connection, since a pooler does pass on a transaction's own notification.
            other.run("SELECT pg_notify(%(channel)s, %(word)s)", channel=settings.schema, word=word)
        if any(heard.payload == word for heard in connection.driver.notifies(timeout=2)):
            return True
        connection.driver.execute(settings.qualify("UNLISTEN {schema}"))
        return False
