"""After a test that commits, remove what would change the next test's outcome. No event is ever deleted."""

from contextlib import closing, suppress
from uuid import UUID

from sqlalchemy import Connection, Engine, event

from outbox import recording
from outbox.consumers.transactions.checkout import driver_of
from outbox.db import statements

_PATIENCE = "SET LOCAL lock_timeout = '5s'"
_BEGAN = "SELECT extract(epoch FROM now())::text"
_DEDUP_KEYS = """
DELETE FROM {schema}.dedup_keys USING {schema}.events
WHERE id = event_id AND (id::text = ANY (%s::text[]) OR extract(epoch FROM recorded_at)::text = ANY (%s::text[]))"""
_PARKED = """
WITH gone AS (
    DELETE FROM {schema}.parked WHERE consumer = %s AND event_id = ANY (%s::text[]) RETURNING consumer, lane, place
)
DELETE FROM {schema}.parked_keys AS keys
WHERE (consumer, lane) IN (SELECT consumer, lane FROM gone) AND NOT EXISTS (
    SELECT FROM {schema}.parked
    WHERE consumer = keys.consumer AND lane = keys.lane AND holds AND place NOT IN (SELECT place FROM gone)
)"""
# A business id's row was written in one transaction with its event's.
_BUSINESS_IDS = """
DELETE FROM {schema}.processed_events
WHERE event_time IS NULL AND (consumer, processed_at) IN (
    SELECT consumer, processed_at FROM {schema}.processed_events WHERE consumer = %s AND event_id = ANY (%s::text[])
)"""


class Leftovers:
    """Notes which events this process records, because the tables do not say whose a dedup_key is.

    `record` reports its own, on any connection. The SQL function's are known by the time when their transaction began.
    """

    def __init__(self) -> None:
        self._guarded: list[UUID] = []
        self.transactions: list[str] = []

    def start(self) -> None:
        recording.dedup_observers.append(self._guarded.append)
        _noting.append(self)

    def stop(self) -> None:
        recording.dedup_observers.remove(self._guarded.append)
        _noting.remove(self)

    def remove(self, engine: Engine, sent: dict[str, list[str]]) -> None:
        """`sent` has the ids of the events that each consumer was sent."""
        keys = _DEDUP_KEYS, (list(map(str, self._guarded)), self.transactions)
        theirs = [(statement, each) for each in sent.items() for statement in (_PARKED, _BUSINESS_IDS)]
        with engine.begin() as connection:
            statements.run(connection, [(_PATIENCE, ()), keys, *theirs])


_noting: list[Leftovers] = []


# It is never removed, which would not be safe while another thread commits.
@event.listens_for(Engine, "commit")
def _note_transaction(connection: Connection) -> None:
    if not _noting or connection.dialect.name != "postgresql":
        return
    # On the driver's cursor, so that the test's query counters hear nothing. If this fails, so will the commit.
    with suppress(Exception), closing(driver_of(connection).cursor()) as cursor:
        cursor.execute(_BEGAN)
        [(began,)] = cursor.fetchall()
        for leftovers in _noting:
            leftovers.transactions.append(began)
