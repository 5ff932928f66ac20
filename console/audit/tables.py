"""Read the sent, pending and held tables a page at a time, each page in a snapshot of its own."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from outbox.console.audit.context import AuditContext, Progress
from outbox.console.audit.scratch import SHORT_KEY, instant, micros
from outbox.db.connection import DatabaseConnection

PAGE = 20_000

EVENT_TIME = micros("greatest(e.recorded_at, e.due_at)")

_IN_WINDOW = f"sent_at > {instant('after')} AND sent_at <= {instant('until')}"

# The rows of one mark share their time, so a page takes all of them. OFFSET 0 keeps the join a look-up.
_SENT = f"""
SELECT e.topic, event_id::text, stamp, kafka_partition, kafka_offset, {SHORT_KEY}, {EVENT_TIME}, {micros("sent_at")}
FROM (SELECT * FROM {{schema}}.sent WHERE {_IN_WINDOW} ORDER BY sent_at FETCH FIRST {PAGE} ROWS WITH TIES) AS page
LEFT JOIN LATERAL (SELECT * FROM {{schema}}.events WHERE id = event_id OFFSET 0) AS e ON true"""

_AT_MOST = f"SELECT coalesce(sum(cardinality(event_ids)), 0) FROM {{schema}}.sent_batches WHERE {_IN_WINDOW}"

_PENDING = f"""
SELECT topic, event_id::text, stamp FROM {{schema}}.pending WHERE stamp > %(after)s AND stamp <= %(until)s
ORDER BY stamp FETCH FIRST {PAGE} ROWS WITH TIES"""
_HELD = f"""
SELECT topic, event_id::text, stamp FROM {{schema}}.held
WHERE event_id > %(after)s::uuid AND state IN ('waiting', 'dead', 'replaying') ORDER BY held.event_id LIMIT {PAGE}"""
_LAST_PENDING = "SELECT coalesce(max(stamp), 0) FROM {schema}.pending"


def copy_sent(audit: AuditContext, progress: Progress) -> None:
    """This comes before Kafka is asked where its logs end, so every event copied belongs below those ends."""
    expected = audit.connection.scalar(_AT_MOST, after=audit.since, until=audit.began)
    report = audit.report
    for rows in sent_pages(audit.connection, audit.since, audit.began):
        whole = [row for row in rows if row[0] is not None]
        report.cannot_check(None, "they are marked sent, and their rows in events are gone", len(rows) - len(whole))
        report.sent_events += audit.scratch.insert("sent", whole)
        progress(report.sent_events, max(expected, report.sent_events))
    audit.scratch.run("CREATE INDEX sent_by_id ON sent (topic, id)")
    progress(report.sent_events, report.sent_events)


def sent_pages(connection: DatabaseConnection, after: int, until: int) -> Iterator[list[Any]]:
    """Rows in the form of the scratch file's sent table."""
    while rows := connection.read(_SENT, after=after, until=until):
        yield rows
        after = max(row[-1] for row in rows)


def pending_pages(connection: DatabaseConnection) -> Iterator[list[Any]]:
    """Topic, id and stamp, up to the last that is pending now."""
    after, until = -1, connection.scalar(_LAST_PENDING)
    while rows := connection.read(_PENDING, after=after, until=until):
        yield rows
        after = max(row[-1] for row in rows)


def held_pages(connection: DatabaseConnection) -> Iterator[list[Any]]:
    """Topic, id and stamp of the held events that may yet be sent."""
    after = str(UUID(int=0))
    while rows := connection.read(_HELD, after=after):
        yield rows
        after = rows[-1][1]


def now(connection: DatabaseConnection) -> int:
    return int(connection.scalar(f"SELECT {micros('now()')}"))
