"""The queries that read the pending table. Each costs in proportion to what it returns, not to the backlog.

The application may cancel a pending event only if no relay can have read it. So a relay first raises the `read_up_to`
sequence, then reads no higher than that, and leaves out rows that are being deleted. `cancel` deletes the row and then
looks at the sequence. Either it sees that the relay has come, or the relay sees its deletion.
"""

import time
from itertools import groupby, starmap
from operator import attrgetter
from typing import NamedTuple

import msgspec

from outbox.db.connection import DatabaseConnection, array
from outbox.pacing import Clock
from outbox.relay.buffer.planning import Request
from outbox.relay.buffer.row import Row
from outbox.relay.lease import SET_UNFLUSHED_TERM, Lease, LeaseLost
from outbox.relay.reading import visibility

LAST_STAMP = "SELECT last_value - (NOT is_called)::integer FROM {schema}.stamps"
# On a new server the stamps may have started again. After this, the last stamp is above those of all stored events.
ADVANCE_SEQUENCES = "SELECT {schema}.advance_sequences()"

# Drawing a stamp takes this lock on the sequence, which lasts until the transaction ends.
_COMMITTING = """
SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END
FROM pg_locks
WHERE relation = '{schema}.stamps'::regclass AND mode = 'RowExclusiveLock'
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

# The last stamp is read under a lock. Otherwise a relay that was frozen after reading it could lower `read_up_to`.
RAISE_READ_UP_TO = """
SELECT setval('{schema}.read_up_to', (SELECT last_value - (NOT is_called)::integer FROM {schema}.stamps))
FROM pg_advisory_xact_lock(hashtext('outbox read_up_to {schema}'))"""

# If the last relay did not stop cleanly, a crash may have set `read_up_to` back below events that it had published.
_TAKE_OVER = f"""
{RAISE_READ_UP_TO} WHERE (SELECT last_value <> 0 FROM {{schema}}.unflushed_term);
{SET_UNFLUSHED_TERM};
SELECT last_value FROM {{schema}}.read_up_to"""

# Raises `read_up_to` as above, if it is behind, and finds the topics: one statement, so that it can be prepared.
# With no stamp to start from, the view's one step for each topic is cheaper than a scan of the whole backlog.
# This commit does not wait for the disk: `unflushed_term` allows for that.
# A commit is on disk before it is visible, unless it is asynchronous. One that waits for a replica can be interrupted,
# and is then visible without being there. A writer sets its flag before it draws a stamp, so we read the stamp first.
_DISCOVER = """
SELECT CASE
           WHEN last_value = (SELECT last_value - (NOT is_called)::integer FROM {schema}.stamps) THEN last_value
           ELSE (
               SELECT setval('{schema}.read_up_to', (SELECT last_value - (NOT is_called)::integer FROM {schema}.stamps))
               FROM pg_advisory_xact_lock(hashtext('outbox read_up_to {schema}'))
           )
       END AS last_stamp,
       CASE WHEN %(above)s::bigint = 0 THEN ARRAY(SELECT topic FROM {schema}.pending_topics) ELSE ARRAY(
           SELECT DISTINCT topic
           FROM (SELECT topic FROM {schema}.pending WHERE stamp > %(above)s::bigint ORDER BY stamp) AS recent
       ) END AS topics,
       (SELECT last_value = 0 FROM {schema}.has_async_commits) AND current_setting('synchronous_standby_names') = '',
       set_config('synchronous_commit', 'off', true)
FROM {schema}.read_up_to"""

# The columns are the first fields of a Row. It is one statement, and so one snapshot: if it shows an event, it shows
# every earlier one of that key.
# - request is NULL if we have lost the lease. A column for that alone would cost every event. A row above `on_disk` may
#   come from a commit that a crash could still undo, so for such a row the lease is checked with a setval, which makes
#   this statement wait until all earlier commits are on disk. Each of the two checks runs at most once.
# - is_being_cancelled: xmax shows that somebody has begun to delete the row, but not whether they have rolled back.
# Only the (topic, stamp) index can serve the row comparison and the ORDER BY. OFFSET 0 keeps each join a look-up.
_PAGE = """
WITH asked AS MATERIALIZED (
    SELECT *, EXISTS (SELECT FROM {schema}.held WHERE holds AND topic = asked.topic OFFSET 0) AS has_holds
    FROM json_to_recordset(%(requests)s::json)
        AS asked (request integer, topic text, above bigint, max_rows integer, max_bytes bigint)
)
SELECT CASE
           WHEN p.stamp <= %(on_disk)s::bigint AND EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s)
               THEN asked.request
           WHEN (SELECT setval('{schema}.asleep_until', 0) FROM {schema}.lease WHERE term = %(term)s) IS NOT NULL
               THEN asked.request
       END AS request,
       p.stamp, p.event_id::text, p.size, e.key, e.payload, e.type, e.source,
       to_char(e.recorded_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS time,
       e.content_type, e.headers::text,
       to_char(e.due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS due,
       to_char(e.deadline AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"') AS deadline,
       date_part('epoch', e.deadline) - (SELECT date_part('epoch', now())) AS expires_in,
       CASE
           WHEN e.deadline <= now() THEN 'expired'
           WHEN asked.has_holds AND EXISTS (
               SELECT FROM {schema}.held WHERE holds AND topic = asked.topic AND key_hash = sha256(e.key) OFFSET 0
           ) THEN 'waiting'
       END AS hold,
       p.is_being_cancelled
FROM asked
CROSS JOIN LATERAL (
    SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
    FROM (
        SELECT stamp, event_id, size, xmax <> '0' AS is_being_cancelled FROM {schema}.pending
        WHERE (topic, stamp) > (asked.topic, asked.above) AND topic <= asked.topic
          AND stamp <= (SELECT last_value FROM {schema}.read_up_to)
          AND event_id NOT IN (SELECT unnest(%(known)s::uuid[]))
        ORDER BY topic, stamp
        LIMIT asked.max_rows
    ) AS oldest
) AS p
LEFT JOIN LATERAL (SELECT * FROM {schema}.events WHERE id = p.event_id OFFSET 0) AS e ON true
WHERE p.bytes_before < asked.max_bytes"""

_WITH_STAMPS = "SELECT stamp, event_id::text FROM {schema}.pending WHERE stamp = ANY (%(stamps)s::bigint[])"
_NOT_BEING_DELETED = """
SELECT stamp, event_id::text FROM {schema}.pending WHERE stamp = ANY (%(stamps)s::bigint[]) FOR KEY SHARE SKIP LOCKED"""

_OLDEST = "SELECT stamp FROM {schema}.pending WHERE stamp BETWEEN %(low)s AND %(high)s ORDER BY stamp LIMIT 1"
_COUNT = "SELECT count(*) FROM {schema}.pending WHERE stamp <= %(high)s"


def last_stamp(connection: DatabaseConnection) -> int:
    return int(connection.scalar(LAST_STAMP))


def take_over(connection: DatabaseConnection, lease: Lease) -> int:
    """Call this before reading. Returns how far earlier relays may have read. All earlier commits are then on disk."""
    _, has_lease, [(read_up_to,)] = connection.run(_TAKE_OVER, term=lease.term)
    if not has_lease:
        raise LeaseLost
    return int(read_up_to)


def committing(connection: DatabaseConnection) -> frozenset[str]:
    """Whoever drew a stamp before this call is one of these transactions, or has ended."""
    return frozenset(name for (name,) in connection.often(_COMMITTING))


class Discovery(NamedTuple):
    last_stamp: int  # pages can now be read up to this one
    topics: list[str]
    is_durable: bool  # every event up to that stamp is safe from a crash as soon as it is visible


def discover(connection: DatabaseConnection, above: int) -> Discovery:
    """Find the topics with pending rows above a stamp."""
    [(*found, _)] = connection.often(_DISCOVER, above=above)
    return Discovery(*found)


def first_stamps(connection: DatabaseConnection) -> dict[str, int]:
    """Each topic's lowest pending stamp. While any old snapshot is open, this walks every deleted row."""
    return dict(connection.rows("SELECT topic, stamp FROM {schema}.pending_topics"))


def pages(
    connection: DatabaseConnection,
    lease: Lease,
    requests: list[Request],
    on_disk: int = 0,
    clock: Clock = time.monotonic,
) -> list[list[Row]]:
    """The rows for each request, in stamp order. They are on disk, and so safe to publish.

    The caller knows that the events up to the stamp `on_disk` are. If any row is above it, the query has waited for the
    disk, which then has everything that was committed before the call.
    """
    answers: list[list[Row]] = [[] for _ in requests]
    found = connection.read(_PAGE, term=lease.term, on_disk=on_disk, **_page_values(requests))
    if found and found[0][0] is None:
        raise LeaseLost
    for request, rows in groupby(starmap(Row, found), attrgetter("request")):
        answers[request].extend(rows)
    now, once_deleted, missing = clock(), [], []
    for answer in answers:
        answer.sort(key=attrgetter("stamp"))  # they come sorted, but SQL does not promise it
        for row in answer:
            if row.expires_at is not None:
                row.expires_at += now  # it came as the seconds left, so our clock need not agree with the server's
            if row.is_being_cancelled:
                once_deleted.append(row)
            if row.type is None:
                missing.append(row.id)
    if missing:
        visibility.require_deleted(connection, missing)
    if once_deleted:
        _check_cancellations(connection, once_deleted)
    return answers


def _page_values(requests: list[Request]) -> dict[str, str]:
    asked = [
        {"request": n, "topic": each.topic, "above": each.cursor, "max_rows": each.rows, "max_bytes": each.bytes}
        for n, each in enumerate(requests)
    ]
    known = [event_id for each in requests for event_id in each.known]
    return {"requests": msgspec.json.encode(asked).decode(), "known": array(known)}


def _check_cancellations(connection: DatabaseConnection, rows: list[Row]) -> None:
    """A row that can be locked is not being deleted any more. Nothing is done with another until that is decided."""
    free = set(connection.run(_NOT_BEING_DELETED, durable=False, stamps=array([row.stamp for row in rows]))[0])
    for row in rows:
        if (row.stamp, row.id) in free:
            row.is_being_cancelled = False
        else:
            row.hold = None


def being_deleted(connection: DatabaseConnection, stamps: list[int]) -> set[int]:
    """Those of the stamps whose row a transaction that is still open has deleted."""
    there, free = connection.run(f"{_WITH_STAMPS}; {_NOT_BEING_DELETED}", durable=False, stamps=array(stamps))
    return {stamp for stamp, _ in set(there) - set(free)}


def oldest(connection: DatabaseConnection, low: int, high: int) -> int | None:
    return connection.scalar(_OLDEST, low=low, high=high)  # type: ignore[no-any-return]


def count(connection: DatabaseConnection, high: int) -> int:
    return int(connection.scalar(_COUNT, high=high))
