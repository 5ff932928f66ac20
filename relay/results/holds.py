"""Move events between the pending table and the held table.

Only the leader's reader does this, between its reads, so no page is ever read half-way through a change.
"""

from outbox import wire
from outbox.db.connection import DatabaseConnection, array
from outbox.relay.buffer.row import Row
from outbox.relay.lease import Lease

# How a run's stored headers begin, by which SQL tells it from other events.
RUN_HEADERS_START = f'{{"{wire.SCHEDULED_FOR}"'

# Locks the lease until the commit, so a deposed relay changes nothing and a new one cannot start in between.
_LEADING = "EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s FOR SHARE)"

# Joins pending AS p to the stamp and event_id of `given`. After a vacuum of the emptied table the planner believes that
# it has no rows, and would scan all of it for each one given. Only the primary key can serve this range and order.
_IS_GIVEN = """p.ctid = (
        SELECT ctid FROM {schema}.pending
        WHERE stamp BETWEEN given.stamp AND given.stamp AND event_id = given.event_id
        ORDER BY stamp LIMIT 1
    )"""

# A dead letter stops holding its key at its deadline, and a schedule's run never holds it.
_HOLD = f"""
WITH moved AS (
    DELETE FROM {{schema}}.pending AS p
    USING unnest(%(stamps)s::bigint[], %(ids)s::uuid[], %(states)s::text[], %(classes)s::text[], %(errors)s::text[])
        AS given (stamp, event_id, state, error_class, error)
    WHERE {_IS_GIVEN} AND {_LEADING}
    RETURNING p.*, given.state, given.error_class, given.error
)
INSERT INTO {{schema}}.held (event_id, stamp, size, topic, key_hash, state, holds, release_at, error_class, error)
SELECT moved.event_id, stamp, size, moved.topic, sha256(e.key), state,
       state <> 'expired'
           AND (state <> 'dead' OR e.headers IS NULL OR strpos(e.headers::text, '{RUN_HEADERS_START}') <> 1),
       CASE WHEN state = 'dead' THEN e.deadline END, error_class, error
FROM moved LEFT JOIN LATERAL (SELECT * FROM {{schema}}.events WHERE id = moved.event_id OFFSET 0) AS e ON true"""

# Events go back under their own stamps, ahead of whatever their key has recorded since.
# Arrays and OFFSET 0 keep every step a look-up, whatever the statistics say.
_RELEASE = f"""
WITH due AS MATERIALIZED (
    SELECT event_id, topic, key_hash, state FROM {{schema}}.held
    WHERE release_at <= now() AND {_LEADING}
    ORDER BY release_at LIMIT 1000
    FOR UPDATE SKIP LOCKED
), closed AS (
    UPDATE {{schema}}.held
    SET holds = false, release_at = NULL, state = CASE state WHEN 'dead' THEN 'expired' ELSE state END
    WHERE event_id = ANY (ARRAY(SELECT event_id FROM due WHERE state NOT IN ('replaying', 'waiting')))
), freed AS (
    DELETE FROM {{schema}}.held
    WHERE state IN ('replaying', 'waiting') AND event_id = ANY (ARRAY(
        SELECT event_id FROM due
        UNION ALL
        SELECT behind.event_id FROM due, LATERAL (
            SELECT event_id FROM {{schema}}.held
            WHERE holds AND topic = due.topic AND key_hash = due.key_hash AND state = 'waiting' OFFSET 0
        ) AS behind
    ))
    RETURNING stamp, event_id, size, topic
), queued AS (
    INSERT INTO {{schema}}.pending (stamp, event_id, size, topic) SELECT * FROM freed RETURNING topic, stamp
)
SELECT topic, min(stamp) FROM queued GROUP BY topic"""

_ANY_DUE = "SELECT EXISTS (SELECT FROM {schema}.held WHERE release_at <= now())"


def hold(
    connection: DatabaseConnection, lease: Lease, rows: list[Row], reasons: list[tuple[str, str]] | None = None
) -> None:
    """Take rows out of the scan: as dead letters if there are `reasons`, else in the state that each row names."""
    connection.run(
        _HOLD,
        term=lease.term,
        stamps=array([row.stamp for row in rows]),
        ids=array([row.id for row in rows]),
        states=array(["dead" if reasons else row.hold for row in rows]),
        classes=[reason[0] for reason in reasons or []],
        errors=[reason[1] for reason in reasons or []],
    )


def release(connection: DatabaseConnection, lease: Lease) -> dict[str, int]:
    """Free the keys whose dead letter was replayed, discarded or has expired. Returns each topic's lowest stamp."""
    return dict(connection.run(_RELEASE, term=lease.term)[0])


def any_due(connection: DatabaseConnection) -> bool:
    return connection.often(_ANY_DUE) == [(True,)]
