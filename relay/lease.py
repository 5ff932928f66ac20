"""One active relay, chosen by a row that expires on the database's clock.

The order of first arrivals does not depend on the lease, since each relay sends a key's events in order by itself. The
lease saves duplicates, and says which relay may change the tables and fence the others.
Its table is unlogged, so a crash or a failover empties it. That tells the relay that what it has read may be gone.
"""

import uuid

import msgspec

from outbox.db.connection import DatabaseConnection
from outbox.errors import OutboxError

# On a new server the stamps may have started again, below those of the stored events, which a relay would not read.
_ACQUIRE = """
INSERT INTO {schema}.lease AS lease (holder, term, expires_at)
SELECT %(holder)s, %(term)s, now() + %(seconds)s * interval '1 second' FROM {schema}.advance_sequences()
WHERE NOT EXISTS (SELECT FROM {schema}.lease WHERE holder <> %(holder)s AND expires_at > now())
ON CONFLICT (only_row) DO UPDATE
SET holder = excluded.holder, term = excluded.term, expires_at = excluded.expires_at, stuck = DEFAULT
WHERE lease.holder = excluded.holder OR lease.expires_at <= now()
RETURNING true"""

_RENEW = """
UPDATE {schema}.lease SET expires_at = now() + %(seconds)s * interval '1 second', stuck = %(stuck)s
WHERE term = %(term)s
RETURNING {schema}.instance()"""

# `unflushed_term` is a sequence, so it names a term by a number that is never 0. The function `withdraw` reads it.
_TERM_NUMBER = "(hashtext(term::text) | 1)"
SET_UNFLUSHED_TERM = f"""
SELECT setval('{{schema}}.unflushed_term', {_TERM_NUMBER}) FROM {{schema}}.lease WHERE term = %(term)s FOR SHARE"""
# It is cleared later in the WAL than `read_up_to` was raised, so no crash keeps one and loses the other.
_RELEASE = f"""
WITH released AS (DELETE FROM {{schema}}.lease WHERE term = %(term)s RETURNING term)
SELECT setval('{{schema}}.unflushed_term', 0) FROM released, {{schema}}.unflushed_term
WHERE last_value = {_TERM_NUMBER}"""

# By the relays' heartbeats, which come every 2 s. An older release does not say whether it can lead, so it gets a try.
_ANOTHER_CAN_LEAD = """
SELECT EXISTS (
    SELECT FROM {schema}.processes
    WHERE consumer IS NULL AND name <> %(holder)s AND NOT stopped AND seen_at > now() - interval '5 seconds'
      AND (report ->> 'can_lead')::boolean IS NOT FALSE
)"""

_STUCK = "SELECT stuck FROM {schema}.lease"

_CONFIRM = "SELECT true FROM {schema}.lease WHERE term = %(term)s"


class LeaseLost(OutboxError):
    def __init__(self) -> None:
        super().__init__("the lease is gone: another relay took over, or the database restarted")


def stuck_topics(connection: DatabaseConnection) -> dict[str, str]:
    """Which topics the active relay cannot publish, and why."""
    return connection.scalar(_STUCK) or {}


class Lease:
    """For one leadership, which `term` identifies. Nothing that was read in one is trusted in the next."""

    def __init__(self, holder: str, seconds: float) -> None:
        self.holder = holder
        self.seconds = seconds
        self.term = uuid.uuid4()
        self.origin = b""  # the ce_origin header, once it has been read

    def acquire(self, connection: DatabaseConnection) -> bool:
        return bool(connection.scalar(_ACQUIRE, holder=self.holder, term=self.term, seconds=self.seconds))

    def another_can_lead(self, connection: DatabaseConnection) -> bool:
        return connection.often(_ANOTHER_CAN_LEAD, holder=self.holder) == [(True,)]

    def renew(self, connection: DatabaseConnection, stuck: dict[str, str]) -> None:
        """Extend the lease, and publish which topics are stuck and why.

        A clean restart keeps the lease's row, a restore can bring it back, and behind a pooler neither need break a
        connection. Both change the database's instance, which the origin ends with, so that ends the leadership too.
        """
        origin, reasons = self.origin, msgspec.json.encode(stuck).decode()
        instance = connection.scalar(_RENEW, term=self.term, seconds=self.seconds, stuck=reasons)
        if not instance or (origin and not origin.endswith(instance.encode())):
            raise LeaseLost

    def read_origin(self, connection: DatabaseConnection) -> None:
        """Call this before reading any event. The commit is durable, so the database's id outlasts what is sent.

        A consumer looks for an event's row only if its origin names an earlier instance of the database. So an origin
        that is older than the event costs a look-up, but one that is newer would hide that the event has been lost.
        """
        self.origin = connection.scalar("SELECT {schema}.current_origin()").encode()

    def confirm(self, connection: DatabaseConnection) -> None:
        """Raise unless no other relay has taken the lease so far."""
        if not connection.often(_CONFIRM, term=self.term):
            raise LeaseLost

    def release(self, connection: DatabaseConnection) -> None:
        connection.run(_RELEASE, durable=False, term=self.term)
