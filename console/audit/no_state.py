"""Find events that are in the events table and in no other, as when the trigger was disabled."""

from typing import Any
from uuid import UUID

import msgspec

from outbox.console.audit import tables
from outbox.console.audit.context import AuditContext, Progress
from outbox.console.audit.report import Discrepancy
from outbox.console.audit.scratch import SHORT_KEY, instant, shown
from outbox.db.connection import array

_HIGHEST = UUID(int=(1 << 128) - 1)

# Conditions on an event `e`. OFFSET 0 keeps each a look-up.
_NOT_SET_ASIDE = """
NOT EXISTS (SELECT FROM {schema}.scheduled WHERE event_id = e.id OFFSET 0)
AND NOT EXISTS (SELECT FROM {schema}.held WHERE event_id = e.id OFFSET 0)
AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id::text AND withdrawn OFFSET 0)"""

# Those of `ids` that have no state. Pending has no index on the id, so it is read once for them all, and only if the
# other tables leave one in doubt.
IN_NO_STATE = f"""
SELECT e.* FROM unnest(%(ids)s::uuid[]) AS given (id),
    LATERAL (SELECT * FROM {{schema}}.events AS e WHERE id = given.id AND {_NOT_SET_ASIDE} OFFSET 0) AS e
WHERE NOT EXISTS (SELECT FROM {{schema}}.sent_as(e.id) OFFSET 0)
  AND e.id <> ALL (ARRAY(SELECT event_id FROM {{schema}}.pending WHERE event_id = ANY (%(ids)s::uuid[])))"""

# Events have no index on their time, a writer in plain SQL may use any UUID, and a delayed event falls due under an old
# one. So even `since` walks all of them, but it opens only the batches that could hold those of a page that are recent.
_PAGE = f"""
WITH page AS MATERIALIZED (
    SELECT coalesce(
        (SELECT id FROM {{schema}}.events WHERE id >= %(start)s::uuid ORDER BY id OFFSET %(size)s - 1 LIMIT 1),
        '{_HIGHEST}'
    ) AS last
), recent AS MATERIALIZED (
    SELECT last, ARRAY(
        SELECT id FROM {{schema}}.events
        WHERE id BETWEEN %(start)s::uuid AND last
          AND greatest(recorded_at, due_at) > (SELECT {instant("since")}) AND recorded_at <= (SELECT {instant("began")})
        ORDER BY id
    ) AS ids FROM page
)
SELECT last, ARRAY(
    SELECT id::text FROM (
        SELECT unnest(ids) AS id
        EXCEPT
        SELECT unnest(event_ids) FROM {{schema}}.sent_batches
        WHERE first_id BETWEEN {{schema}}.batch_floor(ids[1]) AND ids[cardinality(ids)] AND last_id >= ids[1]
    ) AS e
    WHERE {_NOT_SET_ASIDE}
) FROM recent"""

_CONFIRM = f"SELECT e.id::text, e.topic, {SHORT_KEY}, {tables.EVENT_TIME} FROM ({IN_NO_STATE}) AS e"
_ESTIMATE = "SELECT reltuples::bigint FROM pg_class WHERE oid = '{schema}.events'::regclass"
_NOT_PENDING = "SELECT value FROM json_each(:ids) WHERE value NOT IN pending"


def find(audit: AuditContext, progress: Progress) -> None:
    """A backlog is ruled out by a copy of its ids. Whatever is left is judged in one snapshot of every table."""
    for rows in tables.pending_pages(audit.connection):
        audit.scratch.insert("pending", [row[1:2] for row in rows])
    expected, done, last = audit.connection.scalar(_ESTIMATE), 0, -1
    while last < _HIGHEST.int:
        progress(done, max(expected, done))
        start = UUID(int=last + 1)
        [(end, ids)] = audit.connection.read(_PAGE, start=start, size=tables.PAGE, since=audit.since, began=audit.began)
        if suspects := [row[0] for row in audit.scratch.run(_NOT_PENDING, ids=msgspec.json.encode(ids).decode())]:
            _report(audit, audit.connection.run(_CONFIRM, ids=array(suspects))[0])
        done, last = done + tables.PAGE, end.int


def _report(audit: AuditContext, rows: list[Any]) -> None:
    audit.scratch.insert("resend", [(*row, None, None, None) for row in rows])
    for event_id, topic, key, _ in rows:
        audit.report.add(Discrepancy("no_state", topic, "no relay will publish it", event_id, shown(key)))
