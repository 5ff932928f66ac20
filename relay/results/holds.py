"""Move events between the pending table and the held table.

The held table has the events that cannot be sent: dead letters, expired events, and those that wait behind a dead
letter of their key. Only the reader's thread moves them, between its pages, so no page sees a move half done.
"""

from outbox.db.connection import DatabaseConnection, array
from outbox.relay.buffer.row import Row
from outbox.relay.lease import Lease

# Both moves lock the lease until they commit, so a deposed relay changes nothing and a new one cannot start meanwhile.

# A dead letter stops holding its key at its deadline, and a schedule's run never holds it. A run and its event
# are inserted together, so the index on `fired_at` finds the one from the other.
# Each row is found by a range and an order that only the primary key can serve. After a vacuum of the emptied table the
# planner believes that it has no rows, and with a plain join would scan all of it for each row given.
_HOLD = """
WITH moved AS (
    DELETE FROM {schema}.pending AS p
    USING unnest(%(stamps)s::bigint[], %(ids)s::uuid[], %(states)s::text[], %(classes)s::text[], %(errors)s::text[])
        AS given (stamp, event_id, state, error_class, error)
    WHERE p.ctid = (
        SELECT ctid FROM {schema}.pending
        WHERE stamp BETWEEN given.stamp AND given.stamp AND event_id = given.event_id
        ORDER BY stamp LIMIT 1
    ) AND EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s FOR SHARE)
    RETURNING p.*, given.state, given.error_class, given.error
)
INSERT INTO {schema}.held (event_id, stamp, size, topic, key_hash, state, holds, release_at, error_class, error)
SELECT moved.event_id, stamp, size, moved.topic, sha256(e.key), state,
       state = 'waiting' OR (state = 'dead' AND NOT EXISTS (
           SELECT FROM {schema}.schedule_runs WHERE fired_at = e.recorded_at AND event_id = e.id OFFSET 0
       )),
       CASE WHEN state = 'dead' THEN e.deadline END, error_class, error
FROM moved LEFT JOIN LATERAL (SELECT * FROM {schema}.events WHERE id = moved.event_id OFFSET 0) AS e ON true"""

# Frees the keys whose dead letter has been replayed or discarded, or has expired.
# Events go back under their own stamps, ahead of whatever their key has recorded since.
# Arrays and OFFSET 0 keep every step a look-up, whatever the statistics say.
_RELEASE = """
WITH due AS MATERIALIZED (
    SELECT event_id, topic, key_hash, state FROM {schema}.held
    WHERE release_at <= now() AND EXISTS (SELECT FROM {schema}.lease WHERE term = %(term)s FOR SHARE)
    ORDER BY release_at LIMIT 1000
    FOR UPDATE SKIP LOCKED
), closed AS (
    UPDATE {schema}.held
    SET holds = false, release_at = NULL, state = CASE state WHEN 'dead' THEN 'expired' ELSE state END
    WHERE event_id = ANY (ARRAY(SELECT event_id FROM due WHERE state NOT IN ('replaying', 'waiting')))
), freed AS (
    DELETE FROM {schema}.held
    WHERE state IN ('replaying', 'waiting') AND event_id = ANY (ARRAY(
        SELECT event_id FROM due
        UNION ALL
        SELECT behind.event_id FROM due, LATERAL (
            SELECT event_id FROM {schema}.held
            WHERE holds AND topic = due.topic AND key_hash = due.key_hash AND state = 'waiting' OFFSET 0
        ) AS behind
    ))
    RETURNING stamp, event_id, size, topic
), queued AS (
    INSERT INTO {schema}.pending (stamp, event_id, size, topic) SELECT * FROM freed RETURNING topic, stamp
)
SELECT topic, min(stamp) FROM queued GROUP BY topic"""

_ANY_DUE = "SELECT EXISTS (SELECT FROM {schema}.held WHERE release_at <= now())"


def hold(
    connection: DatabaseConnection, lease: Lease, rows: list[Row], reasons: list[tuple[str, str]] | None = None
) -> None:
    """Move rows to the held table: as dead letters if there are `reasons`, else in the state that each row names."""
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
    """Returns the lowest stamp that is pending again, by topic."""
    return dict(connection.run(_RELEASE, term=lease.term)[0])


def any_due(connection: DatabaseConnection) -> bool:
    return connection.often(_ANY_DUE) == [(True,)]
