"""Move delayed events to the pending table when they are due."""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from outbox.db.connection import DatabaseConnection
from outbox.relay.reading import pending
from outbox.relay.reading.rescan import Rescan
from outbox.relay.reading.watermark import Watermark

BATCH = 2000
SAMPLE_EVERY = 1.0
RESCAN_EVERY = 30.0  # finds rows from a restore into a live database, or from before the clock was set back

_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_AHEAD = "{schema}.scheduled WHERE (due_at, stamp) >= (%(due_at)s::timestamptz, %(stamp)s::bigint)"

_LOOK = f"""
SELECT now() AT TIME ZONE 'UTC', first.due_at AT TIME ZONE 'UTC', first.stamp, (
    SELECT date_part('epoch', due_at - now()) FROM {{schema}}.scheduled WHERE due_at > now() ORDER BY due_at LIMIT 1
)
FROM (SELECT) AS always
LEFT JOIN (SELECT due_at, stamp FROM {_AHEAD} ORDER BY due_at, stamp LIMIT 1) AS first ON true"""

# The lock keeps two relays' batches in order. A locked row is being cancelled.
_PROMOTE = f"""
SELECT pg_advisory_xact_lock(hashtext('outbox scheduled {{schema}}'));
WITH due AS (
    DELETE FROM {{schema}}.scheduled WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {_AHEAD} AND due_at <= now() ORDER BY due_at, stamp LIMIT {BATCH} FOR UPDATE SKIP LOCKED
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


class Promoter:
    """Scans from a watermark. While an old snapshot is open, the rows that it has moved stay in the index."""

    def __init__(self, connection: DatabaseConnection) -> None:
        self._connection = connection
        self._watermark = Watermark()  # in microseconds: no row that is due earlier can still appear
        self._scan_from = (_EPOCH, 0)
        self._sample_at = 0.0
        self._rescan = Rescan(RESCAN_EVERY)

    def promote(self) -> Promotion:
        started = time.monotonic()
        with self._rescan.timed() as full:
            due_at, stamp = (_EPOCH, 0) if full else self._scan_from
            [(now, first_due, first_stamp, seconds_to_next)] = self._connection.often(_LOOK, due_at=due_at, stamp=stamp)
        now, settled = now.replace(tzinfo=UTC), _EPOCH + self._watermark.settled * _TICK
        self._scan_from, moved = (min(settled, now), 0), 0
        if first_due and (first_due := first_due.replace(tzinfo=UTC)) <= now:
            self._scan_from = min(self._scan_from, (first_due, first_stamp))
            _, [(moved,)] = self._connection.run(_PROMOTE, durable=False, due_at=due_at, stamp=stamp)
        if started > self._sample_at:
            self._watermark.observe((now - _EPOCH) // _TICK, pending.committing(self._connection))
            self._sample_at = started + SAMPLE_EVERY
        return Promotion(now, moved, 0 if moved == BATCH else seconds_to_next or float("inf"))
