"""The queries that read the pending table. Each costs in proportion to what it returns, not to the backlog."""

import time
from itertools import groupby, starmap
from operator import attrgetter

import msgspec

from outbox.db.connection import LAZY, DatabaseConnection, array
from outbox.relay.buffer.buffer import Request
from outbox.relay.buffer.row import DOUBTFUL, Row
from outbox.relay.lease import CONFIRM, HELD, Lease, LeaseLost

_DRAWN = "SELECT CASE WHEN is_called THEN last_value ELSE last_value - 1 END FROM {schema}.stamps"
LAST_STAMP = f"{_DRAWN};"

_COMMITTING = """
SELECT CASE WHEN pid IS NULL THEN 'prepared' ELSE virtualtransaction END
FROM pg_locks
WHERE relation = '{schema}.stamps'::regclass AND mode = 'RowExclusiveLock'
  AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

# Whatever is cancelled from now on must have a higher stamp. The stamp is read again under the lock, which keeps a
# deposed relay from lowering the mark.
RAISE_MARK = f"""
SELECT setval('{{schema}}.read_up_to', ({_DRAWN}))
FROM pg_advisory_xact_lock(hashtext('outbox read_up_to {{schema}}'))"""

_NEW_TOPICS = """
SELECT DISTINCT topic
FROM (SELECT topic FROM {schema}.pending WHERE stamp > %(above)s::bigint ORDER BY stamp) AS recent"""

_ALL_TOPICS = "SELECT topic FROM {schema}.pending_topics"

# One statement, so that it can be prepared. The page's commit makes the mark durable, so this one need not wait.
_LOOK_ABOVE, _LOOK_AT_ALL = (
    f"""
    SELECT CASE WHEN ({_DRAWN}) = mark.last_value THEN mark.last_value ELSE ({RAISE_MARK}) END, ARRAY({found}),
           {LAZY}
    FROM {{schema}}.read_up_to AS mark"""
    for found in (_NEW_TOPICS, _ALL_TOPICS)
)

# One statement, so one snapshot: if it shows an event, it shows every earlier one of that key.
# Only the (topic, stamp) index can serve the row comparison and the ORDER BY. OFFSET 0 keeps the join a look-up.
# A row is `touched` if somebody has begun to delete it, as `cancel` does, whatever has come of that.
# The lease is confirmed only for a row that may not be on disk. That adds 0 to its slot, or null if the lease is gone.
_PAGE = """
WITH asked AS MATERIALIZED (
    SELECT *, EXISTS (SELECT FROM {schema}.held WHERE holds AND topic = asked.topic OFFSET 0) AS has_holds
    FROM json_to_recordset(%(requests)s::json)
        AS asked (slot integer, topic text, above bigint, max_rows integer, max_bytes bigint)
)
SELECT asked.slot + CASE WHEN p.stamp > %(on_disk)s::bigint THEN ({confirm}) ELSE ({held}) END,
       p.stamp, p.event_id::text, p.size, e.key, e.payload, e.type, e.source,
       to_char(e.recorded_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
       e.content_type, e.headers::text,
       to_char(e.due_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
       to_char(e.deadline AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'),
       date_part('epoch', e.deadline) - (SELECT date_part('epoch', now())),
       nullif(concat(CASE WHEN p.touched THEN '?' END, CASE
           WHEN e.deadline <= now() THEN 'expired'
           WHEN asked.has_holds AND EXISTS (
               SELECT FROM {schema}.held WHERE holds AND topic = asked.topic AND key_hash = sha256(e.key) OFFSET 0
           ) THEN 'waiting'
       END), '')
FROM asked
CROSS JOIN LATERAL (
    SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_before
    FROM (
        SELECT stamp, event_id, size, xmax <> '0' AS touched FROM {schema}.pending
        WHERE (topic, stamp) > (asked.topic, asked.above) AND topic <= asked.topic
          AND stamp <= (SELECT last_value FROM {schema}.read_up_to)
          AND event_id NOT IN (SELECT unnest(%(known)s::uuid[]))
        ORDER BY topic, stamp
        LIMIT asked.max_rows
    ) AS oldest
) AS p
LEFT JOIN LATERAL (SELECT * FROM {schema}.events WHERE id = p.event_id OFFSET 0) AS e ON true
WHERE p.bytes_before < asked.max_bytes""".format(schema="{schema}", confirm=CONFIRM, held=HELD)

_WITH_STAMPS = "SELECT stamp, event_id::text FROM {schema}.pending WHERE stamp = ANY (%(stamps)s::bigint[])"
_NOT_BEING_DELETED = f"{_WITH_STAMPS} FOR KEY SHARE SKIP LOCKED"

_OLDEST = "SELECT stamp FROM {schema}.pending WHERE stamp BETWEEN %(low)s AND %(high)s ORDER BY stamp LIMIT 1"
_COUNT = "SELECT count(*) FROM {schema}.pending WHERE stamp <= %(high)s"


def last_stamp(connection: DatabaseConnection) -> int:
    return int(connection.scalar(LAST_STAMP))


def read_up_to(connection: DatabaseConnection) -> int:
    return int(connection.scalar("SELECT last_value FROM {schema}.read_up_to"))


def committing(connection: DatabaseConnection) -> frozenset[str]:
    """Whoever drew a stamp before this call is one of these transactions, or has ended."""
    return frozenset(name for (name,) in connection.often(_COMMITTING))


def topics(connection: DatabaseConnection, above: int) -> tuple[list[str], int]:
    """The topics with pending rows above a stamp, and the last stamp drawn, up to which pages can now be read."""
    [(last, found, _)] = connection.often(_LOOK_ABOVE if above else _LOOK_AT_ALL, above=above)
    return found, last


def first_stamps(connection: DatabaseConnection) -> dict[str, int]:
    """By topic. Under an old snapshot this walks every dead row."""
    return dict(connection.rows("SELECT topic, stamp FROM {schema}.pending_topics"))


def _page_values(requests: list[Request]) -> dict[str, str]:
    asked = [
        {"slot": slot, "topic": each.topic.name, "above": each.cursor, "max_rows": each.rows, "max_bytes": each.bytes}
        for slot, each in enumerate(requests)
    ]
    known = [event_id for each in requests for event_id in each.known]
    return {"requests": msgspec.json.encode(asked).decode(), "known": array(known)}


def pages(connection: DatabaseConnection, lease: Lease, requests: list[Request], on_disk: int = 0) -> list[list[Row]]:
    """The rows for each request, in stamp order. They are on disk, and so safe to publish.

    If any is above `on_disk`, then so is now everything that was committed before the call, and `read_up_to` too.
    """
    answers: list[list[Row]] = [[] for _ in requests]
    found = connection.read(_PAGE, term=lease.term, on_disk=on_disk, **_page_values(requests))
    if found and found[0][0] is None:
        raise LeaseLost
    for slot, rows in groupby(starmap(Row, found), attrgetter("slot")):
        answers[slot].extend(rows)
    now, touched = time.monotonic(), []
    for answer in answers:
        answer.sort(key=attrgetter("stamp"))  # they come sorted, but SQL does not promise it
        for row in answer:
            if row.expires_at is not None:
                row.expires_at += now  # never earlier than the database's own verdict
            if row.hold and row.hold[0] == "?":
                touched.append(row)
    if touched:
        _examine(connection, touched)
    return answers


def _examine(connection: DatabaseConnection, touched: list[Row]) -> None:
    free = set(connection.run(_NOT_BEING_DELETED, durable=False, stamps=array([row.stamp for row in touched]))[0])
    for row in touched:
        row.hold = (str(row.hold)[1:] or None) if (row.stamp, row.id) in free else DOUBTFUL


def being_deleted(connection: DatabaseConnection, stamps: list[int]) -> set[int]:
    """Those of the stamps whose row a transaction that is still open has deleted."""
    there, free = connection.run(f"{_WITH_STAMPS}; {_NOT_BEING_DELETED}", durable=False, stamps=array(stamps))
    return {stamp for stamp, _ in set(there) - set(free)}


def oldest(connection: DatabaseConnection, low: int, high: int) -> int | None:
    return connection.scalar(_OLDEST, low=low, high=high)  # type: ignore[no-any-return]


def count(connection: DatabaseConnection, high: int) -> int:
    return int(connection.scalar(_COUNT, high=high))
