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
# A business id's row does not name its event, but was written in the same transaction, so both have one processed_at.
_BUSINESS_IDS = """
DELETE FROM {schema}.processed_events
WHERE event_time IS NULL AND (consumer, processed_at) IN (
    SELECT consumer, processed_at FROM {schema}.processed_events WHERE consumer = %s AND event_id = ANY (%s::text[])
)"""


class Leftovers:
    """Notes which events this process records, because the tables do not say whose a dedup_key is.

    `record` tells us of its events, on any connection. The SQL function cannot, so we note when each transaction that
    SQLAlchemy commits began, which is the `recorded_at` of its events.
    """

    def __init__(self) -> None:
        self._with_dedup_key: list[UUID] = []
        self.transactions: list[str] = []

    def start(self) -> None:
        recording.dedup_observers.append(self._with_dedup_key.append)
        _noting.append(self)

    def stop(self) -> None:
        recording.dedup_observers.remove(self._with_dedup_key.append)
        _noting.remove(self)

    def remove(self, engine: Engine, sent: dict[str, list[str]]) -> None:
        """`sent` has the ids of the events that each consumer was sent."""
        keys = _DEDUP_KEYS, (list(map(str, self._with_dedup_key)), self.transactions)
        theirs = [(statement, each) for each in sent.items() for statement in (_PARKED, _BUSINESS_IDS)]
        with engine.begin() as connection:
            statements.run(connection, [(_PATIENCE, ()), keys, *theirs])


_noting: list[Leftovers] = []


# The listener stays for good, because SQLAlchemy cannot safely remove one while another thread commits.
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
