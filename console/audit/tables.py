"""Read the sent, pending and held tables a page at a time, each page in a snapshot of its own."""

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from outbox.console.audit.context import AuditContext, Progress
from outbox.db.connection import DatabaseConnection

# Events that the relay marked sent together share their sent_at, and the next page starts after that time, so a page
# takes all of them. Here and throughout the audit, OFFSET 0 makes the planner look a subquery's rows up one by one.
_SENT = """
SELECT e.topic, event_id::text, stamp, kafka_partition, kafka_offset,
       CASE WHEN length(e.key) <= 64 THEN e.key ELSE substr(e.key, 1, 64) || sha256(e.key) END,
       (date_part('epoch', greatest(e.recorded_at, e.due_at)) * 1e6)::bigint,
       (date_part('epoch', sent_at) * 1e6)::bigint
FROM (
    SELECT * FROM {schema}.sent
    WHERE sent_at > to_timestamp(%(after)s::bigint / 1e6::float8)
      AND sent_at <= to_timestamp(%(until)s::bigint / 1e6::float8)
    ORDER BY sent_at FETCH FIRST (%(size)s::bigint) ROWS WITH TIES
) AS page
LEFT JOIN LATERAL (SELECT * FROM {schema}.events WHERE id = event_id OFFSET 0) AS e ON true"""
_SENT_AT_MOST = """
SELECT coalesce(sum(cardinality(event_ids)), 0) FROM {schema}.sent_batches
WHERE sent_at > to_timestamp(%(after)s / 1e6::float8) AND sent_at <= to_timestamp(%(until)s / 1e6::float8)"""
_PENDING = """
SELECT topic, event_id::text, stamp FROM {schema}.pending WHERE stamp > %(after)s AND stamp <= %(until)s
ORDER BY stamp FETCH FIRST (%(size)s::bigint) ROWS WITH TIES"""
_HELD = """
SELECT topic, event_id::text, stamp FROM {schema}.held
WHERE event_id > %(after)s::uuid AND state IN ('waiting', 'dead', 'replaying') ORDER BY held.event_id LIMIT %(size)s"""
_LAST_PENDING = "SELECT coalesce(max(stamp), 0) FROM {schema}.pending"


def copy_sent(audit: AuditContext, progress: Progress) -> None:
    """This comes before Kafka is asked where its logs end, so every event copied belongs below those ends."""
    expected = audit.connection.scalar(_SENT_AT_MOST, after=audit.since, until=audit.began)
    report = audit.report
    for rows in sent_pages(audit, audit.since, audit.began):
        whole = [row for row in rows if row[0] is not None]
        report.cannot_check(None, "they are marked sent, and their rows in events are gone", len(rows) - len(whole))
        report.sent_events += audit.scratch.insert("sent", whole)
        progress(report.sent_events, max(expected, report.sent_events))
    audit.scratch.run("CREATE INDEX sent_by_id ON sent (topic, id)")
    progress(report.sent_events, report.sent_events)


def sent_pages(audit: AuditContext, after: int, until: int) -> Iterator[list[Any]]:
    """Rows in the form of the scratch file's sent table."""
    while rows := audit.connection.read(_SENT, after=after, until=until, size=audit.tuning.table_rows):
        yield rows
        after = max(row[-1] for row in rows)


def pending_pages(audit: AuditContext) -> Iterator[list[Any]]:
    """Topic, id and stamp, up to the last that is pending now."""
    after, until = -1, audit.connection.scalar(_LAST_PENDING)
    while rows := audit.connection.read(_PENDING, after=after, until=until, size=audit.tuning.table_rows):
        yield rows
        after = max(row[-1] for row in rows)


def held_pages(audit: AuditContext) -> Iterator[list[Any]]:
    """Topic, id and stamp of the held events that may yet be sent."""
    after = str(UUID(int=0))
    while rows := audit.connection.read(_HELD, after=after, size=audit.tuning.table_rows):
        yield rows
        after = rows[-1][1]


def now(connection: DatabaseConnection) -> int:
    return int(connection.scalar("SELECT (date_part('epoch', now()) * 1e6)::bigint"))
