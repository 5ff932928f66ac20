"""Move delayed events to the pending table when they are due."""

from datetime import UTC, datetime
from typing import NamedTuple

from outbox.relay.link import Link

BATCH = 2000

# The lock keeps two relays' batches in order. A locked row is being cancelled.
_PROMOTE = f"""
SELECT pg_advisory_xact_lock(hashtext('outbox scheduled {{schema}}'));
SELECT now() AT TIME ZONE 'UTC', date_part('epoch', min(due_at) - now())
FROM (SELECT due_at FROM {{schema}}.scheduled WHERE due_at > now() ORDER BY due_at LIMIT 1) AS soonest;
WITH due AS (
    DELETE FROM {{schema}}.scheduled WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {{schema}}.scheduled WHERE due_at <= now() ORDER BY due_at, stamp LIMIT {BATCH}
        FOR UPDATE SKIP LOCKED
    ))
    RETURNING *
), queued AS (
    INSERT INTO {{schema}}.pending (stamp, event_id, size, topic)
    SELECT nextval('{{schema}}.stamps'), event_id, size, topic FROM (SELECT * FROM due ORDER BY due_at, stamp) AS sorted
    RETURNING 1
)
SELECT count(*) FROM queued"""


class Promotion(NamedTuple):
    now: datetime  # on the database's clock
    moved: int
    seconds_to_next: float


def promote(link: Link) -> Promotion:
    _, [(now, seconds)], [(moved,)] = link.run(_PROMOTE, durable=False)
    return Promotion(now.replace(tzinfo=UTC), moved, 0 if moved == BATCH else seconds or float("inf"))
