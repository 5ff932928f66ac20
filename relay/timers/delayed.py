"""Move delayed events to the pending table when they are due."""

from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from outbox.db.connection import DatabaseConnection
from outbox.relay.reading import pending
from outbox.relay.reading.watermark import Watermark
from outbox.relay.tuning import Tuning

BATCH = 2000

_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)

# The time, the first row from a given place on, and the seconds until the first row that is not due yet.
_LOOK = """
SELECT now() AT TIME ZONE 'UTC', first.due_at AT TIME ZONE 'UTC', first.stamp, (
    SELECT date_part('epoch', due_at - now()) FROM {schema}.scheduled WHERE due_at > now() ORDER BY due_at LIMIT 1
)
FROM (SELECT) AS always
LEFT JOIN (
    SELECT due_at, stamp FROM {schema}.scheduled WHERE (due_at, stamp) >= (%(due_at)s::timestamptz, %(stamp)s::bigint)
    ORDER BY due_at, stamp LIMIT 1
) AS first ON true"""

# Each event gets a new stamp. The advisory lock keeps two relays' batches in order. A locked row is being cancelled.
# The commit waits for the disk, as the reader assumes of any that has not set `has_async_commits`.
_PROMOTE = """
SELECT pg_advisory_xact_lock(hashtext('outbox scheduled {schema}'));
WITH due AS (
    DELETE FROM {schema}.scheduled WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.scheduled
        WHERE (due_at, stamp) >= (%(due_at)s::timestamptz, %(stamp)s::bigint) AND due_at <= now()
        ORDER BY due_at, stamp LIMIT %(batch)s FOR UPDATE SKIP LOCKED
    ))
    RETURNING *
), queued AS (
    INSERT INTO {schema}.pending (stamp, event_id, size, topic)
    SELECT nextval('{schema}.stamps'), event_id, size, topic FROM (SELECT * FROM due ORDER BY due_at, stamp) AS sorted
    RETURNING 1
)
SELECT count(*) FROM queued"""


class Promotion(NamedTuple):
    now: datetime  # on the database's clock
    moved: int
    seconds_to_next: float


class Promoter:
    """Rows that have been moved stay in the index while any old snapshot is open, so each scan starts above them.

    No row is due before its commit began. So once every commit that was under way at some time has ended, no more rows
    can appear that are due before it, and that time is a watermark, just as a stamp is for the reader.
    """

    def __init__(self, connection: DatabaseConnection, tuning: Tuning) -> None:
        self._connection, self._tuning = connection, tuning
        self._watermark = Watermark()  # in microseconds since 1970
        self._scan_from = (_EPOCH, 0)
        self._sampled_at = self._moved_at = float("-inf")
        self._rescans = tuning.rescans()  # these also find rows from before the server's clock was set back

    def promote(self) -> Promotion:
        started, is_rescan = self._tuning.clock(), self._rescans.is_due()
        due_at, stamp = (_EPOCH, 0) if is_rescan else self._scan_from
        with self._rescans.timing() if is_rescan else nullcontext():
            [(now, first_due, first_stamp, seconds_to_next)] = self._connection.often(_LOOK, due_at=due_at, stamp=stamp)
        now, watermark = now.replace(tzinfo=UTC), _EPOCH + self._watermark.value * _TICK
        self._scan_from, moved = (min(watermark, now), 0), 0
        if first_due and (first_due := first_due.replace(tzinfo=UTC)) <= now:
            self._scan_from = min(self._scan_from, (first_due, first_stamp))
            _, [(moved,)] = self._connection.run(_PROMOTE, due_at=due_at, stamp=stamp, batch=BATCH)
        self._moved_at = started if moved else self._moved_at
        every = self._tuning.timers_sample_every
        if started - self._sampled_at > (every if started - self._moved_at < 10 * every else 10 * every):
            self._watermark.observe((now - _EPOCH) // _TICK, pending.committing(self._connection))
            self._sampled_at = started
        return Promotion(now, moved, 0 if moved == BATCH else seconds_to_next or float("inf"))
