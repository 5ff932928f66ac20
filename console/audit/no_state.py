"""Find events that are in the events table and in no other, as when the trigger was disabled."""

from typing import Any
from uuid import UUID

import msgspec

from outbox.console.audit import tables
from outbox.console.audit.context import AuditContext, Progress
from outbox.console.audit.report import Discrepancy
from outbox.console.audit.scratch import shown
from outbox.db.connection import array

_HIGHEST = UUID(int=(1 << 128) - 1)

# A page's last id, and those of its recent events that are not sent, scheduled, held or cancelled. Events have no index
# on their time, and an id does not tell it: a writer in plain SQL may use any UUID, and a delayed event falls due under
# an old one. So even with `since` every page is read, but only the sent batches that span its recent ids are opened.
_PAGE = """
WITH page AS MATERIALIZED (
    SELECT coalesce(
        (SELECT id FROM {schema}.events WHERE id >= %(start)s::uuid ORDER BY id OFFSET %(size)s - 1 LIMIT 1),
        'ffffffff-ffff-ffff-ffff-ffffffffffff'
    ) AS last
), recent AS MATERIALIZED (
    SELECT last, ARRAY(
        SELECT id FROM {schema}.events
        WHERE id BETWEEN %(start)s::uuid AND last
          AND greatest(recorded_at, due_at) > (SELECT to_timestamp(%(since)s::bigint / 1e6::float8))
          AND recorded_at <= (SELECT to_timestamp(%(began)s::bigint / 1e6::float8))
        ORDER BY id
    ) AS ids FROM page
)
SELECT last, ARRAY(
    SELECT id::text FROM (
        SELECT unnest(ids) AS id
        EXCEPT
        SELECT unnest(event_ids) FROM {schema}.sent_batches
        WHERE first_id BETWEEN {schema}.batch_floor(ids[1]) AND ids[cardinality(ids)] AND last_id >= ids[1]
    ) AS e
    WHERE NOT EXISTS (SELECT FROM {schema}.scheduled WHERE event_id = e.id OFFSET 0)
      AND NOT EXISTS (SELECT FROM {schema}.held WHERE event_id = e.id OFFSET 0)
      AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id::text AND withdrawn OFFSET 0)
) FROM recent"""

# Those of `ids` that have no state. Pending has no index on the id, so it is read once for them all, and only if the
# other tables leave one in doubt. The repair checks the same again, under its lock.
_CONFIRM = """
SELECT e.id::text, e.topic, CASE WHEN length(e.key) <= 64 THEN e.key ELSE substr(e.key, 1, 64) || sha256(e.key) END,
       (date_part('epoch', greatest(e.recorded_at, e.due_at)) * 1e6)::bigint
FROM unnest(%(ids)s::uuid[]) AS given (id), LATERAL (SELECT * FROM {schema}.events WHERE id = given.id OFFSET 0) AS e
WHERE NOT EXISTS (SELECT FROM {schema}.scheduled WHERE event_id = e.id OFFSET 0)
  AND NOT EXISTS (SELECT FROM {schema}.held WHERE event_id = e.id OFFSET 0)
  AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id::text AND withdrawn OFFSET 0)
  AND NOT EXISTS (SELECT FROM {schema}.sent_as(e.id) OFFSET 0)
  AND e.id <> ALL (ARRAY(SELECT event_id FROM {schema}.pending WHERE event_id = ANY (%(ids)s::uuid[])))"""
_ESTIMATE = "SELECT reltuples::bigint FROM pg_class WHERE oid = '{schema}.events'::regclass"
_NOT_PENDING = "SELECT value FROM json_each(:ids) WHERE value NOT IN pending"


def find(audit: AuditContext, progress: Progress) -> None:
    """Pending has no index on the id, so its ids are copied first. Those left are judged in one snapshot."""
    for rows in tables.pending_pages(audit):
        audit.scratch.insert("pending", [row[1:2] for row in rows])
    expected, done, last = audit.connection.scalar(_ESTIMATE), 0, -1
    size = audit.tuning.table_rows
    while last < _HIGHEST.int:
        progress(done, max(expected, done))
        start = UUID(int=last + 1)
        [(end, ids)] = audit.connection.read(_PAGE, start=start, size=size, since=audit.since, began=audit.began)
        if suspects := [row[0] for row in audit.scratch.run(_NOT_PENDING, ids=msgspec.json.encode(ids).decode())]:
            _report(audit, audit.connection.run(_CONFIRM, ids=array(suspects))[0])
        done, last = done + size, end.int


def _report(audit: AuditContext, rows: list[Any]) -> None:
    audit.scratch.insert("resend", [(*row, None, None, None) for row in rows])
    for event_id, topic, key, _ in rows:
        audit.report.add(Discrepancy("no_state", topic, "no relay will publish it", event_id, shown(key)))
