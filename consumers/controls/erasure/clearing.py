"""Change the tables for an erasure, in one transaction, so that no relay or consumer ever sees half of one.

A relay that found an event queued and its payload gone would publish a tombstone. What a process has in memory is
covered by the functions is_erased() and erase_*(), and for the relay by taking its lease away.
"""

from functools import partial

from outbox.consumers.controls.erasure.finding import Found
from outbox.consumers.storage import actions
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.storage.store import Store
from outbox.db.database import Rows

# The term of no relay. It stays in the lease's row until a relay takes the lease again.
REVOKED_TERM = "00000000-0000-0000-0000-000000000000"

# Others wait for the locks that an erasure has. So it begins again rather than wait long for one more.
_SHORT_WAITS = "SELECT set_config('lock_timeout', '1s', true)"
# This makes erasures take turns, and keeps a new consumer from starting unseen.
_LOCK_CONSUMERS = "LOCK TABLE {schema}.consumers IN SHARE ROW EXCLUSIVE MODE"
_LOCK_OUT_REPAIRS = "SELECT pg_advisory_xact_lock(hashtext('outbox repair {schema}'))::text"
_LOCK_OUT_PROGRESS = "LOCK TABLE {schema}.erased_keys IN EXCLUSIVE MODE"  # see erase_progress()
_CONSUMERS = "SELECT name FROM {schema}.consumers ORDER BY name"

_MARK_KEY = """
INSERT INTO {schema}.erased_keys AS it (lane, erased_up_to) VALUES (%(lane)s, %(up_to)s)
ON CONFLICT (lane) DO UPDATE SET erased_up_to = greatest(it.erased_up_to, excluded.erased_up_to)"""
_TELL_CONSUMERS = "UPDATE {schema}.consumers SET erased_up_to = greatest(erased_up_to, %(up_to)s)"
_MARK_EVENTS = """
INSERT INTO {schema}.cancellations AS it (event_id, withdrawn, own, erased_at)
SELECT unnest(%(ids)s::text[]), false, false, now()
ON CONFLICT (event_id) DO UPDATE SET erased_at = coalesce(it.erased_at, now())"""

# A retry that is running has its row locked, so this waits for it. The row stays, to keep a copy from running.
# Rows that have been parked since the search go too, if their events are erased.
_CLEAR_PARKED = """
UPDATE {schema}.parked
SET state = 'discarded', holds = false, next_attempt_at = NULL, changed_at = now(),
    key = NULL, message = NULL, error_class = 'Erased', error = '', traceback = NULL
WHERE topic = %(topic)s AND key = %(key)s::bytea
  AND (parked_at <= %(up_to)s OR {schema}.is_erased(lane, event_id, event_time))
RETURNING event_id"""
_CLEAR_ATTEMPTS = "DELETE FROM {schema}.failed_attempts WHERE lane = %(lane)s RETURNING event_id"
_CLEAR_ERRORS = """
UPDATE {schema}.processed_events SET error = NULL WHERE event_id = ANY (%(ids)s::text[]) AND error IS NOT NULL"""
_CLEAR_PROGRESS = """
UPDATE {schema}.progress SET message = NULL WHERE event_id = ANY (%(ids)s::text[]) AND message IS NOT NULL"""

# These two tables have no key. Once an event's row is pruned, or if it never had one, nothing tells whose text this is.
# Nothing shows such a text either, so it goes for every key.
_CLEAR_UNTRACEABLE_ERRORS = """
UPDATE {schema}.processed_events SET error = NULL
WHERE error IS NOT NULL AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = {schema}.as_uuid(event_id) OFFSET 0)"""
_CLEAR_UNTRACEABLE_PROGRESS = """
UPDATE {schema}.progress SET message = NULL
WHERE message IS NOT NULL AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = {schema}.as_uuid(event_id) OFFSET 0)"""

# Unsent events become the relay's discarded letters. A row that holds its key is left for the relay to release, as
# after any discard, since only it can do so without stranding a later event that it is about to put behind that row.
# It returns whether a relay may have read any of them, and whether the snapshot showed any that was not yet discarded.
_WITHDRAW = """
WITH delayed AS (
    DELETE FROM {schema}.scheduled WHERE event_id = ANY (%(ids)s::uuid[]) RETURNING event_id, stamp, size
), queued AS (
    DELETE FROM {schema}.pending WHERE topic = %(topic)s AND event_id = ANY (%(ids)s::uuid[])
    RETURNING event_id, stamp, size
), moved AS (
    INSERT INTO {schema}.held (event_id, stamp, size, topic, state, holds, error_class, error)
    SELECT *, %(topic)s, 'discarded', false, 'Erased', '' FROM (TABLE delayed UNION ALL TABLE queued) AS unsent
    ON CONFLICT DO NOTHING
), discarded AS (
    UPDATE {schema}.held
    SET state = 'discarded', error_class = 'Erased', error = '', held_at = now(),
        release_at = CASE WHEN holds THEN now() END, key_hash = CASE WHEN holds THEN key_hash END
    WHERE event_id = ANY (%(ids)s::uuid[]) AND error_class IS DISTINCT FROM 'Erased'
)
SELECT (SELECT min(stamp) FROM queued) AS first_stamp, EXISTS (
    SELECT FROM {schema}.scheduled WHERE event_id = ANY (%(ids)s::uuid[])
    UNION ALL
    SELECT FROM {schema}.pending WHERE topic = %(topic)s AND event_id = ANY (%(ids)s::uuid[])
    UNION ALL
    SELECT FROM {schema}.held WHERE event_id = ANY (%(ids)s::uuid[]) AND error_class IS DISTINCT FROM 'Erased'
) AS found_any"""

# An event that was in no table at all must not look like one that the audit should repair.
_DISCARD_STATELESS = """
INSERT INTO {schema}.held (event_id, stamp, size, topic, state, holds, error_class, error)
SELECT id, 0, 0, topic, 'discarded', false, 'Erased', '' FROM {schema}.events
WHERE id = ANY (%(ids)s::uuid[]) AND NOT EXISTS (SELECT FROM {schema}.sent_as(id) OFFSET 0)
  AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = id::text AND withdrawn OFFSET 0)
ON CONFLICT DO NOTHING"""

# As in withdraw(): the rows are deleted before read_up_to is read, so a relay that comes later leaves them out.
# A relay that finds its term gone drops all that it has read, with its producer's queue, and takes the lease again.
_REVOKE_LEASE = """
UPDATE {schema}.lease SET term = %(term)s::uuid WHERE %(stamp)s <= (SELECT last_value FROM {schema}.read_up_to)"""

# No relay of any release can publish these headers, so even a row that is queued by hand never becomes a tombstone.
_CLEAR_EVENTS = """
UPDATE {schema}.events SET key = NULL, payload = NULL, headers = '{"erased": true}' WHERE id = ANY (%(ids)s::uuid[])"""
_CLEAR_ORIGINALS = "DELETE FROM {schema}.original_payloads WHERE topic = %(topic)s AND key = %(key)s::bytea"


def clear_untraceable(store: Store) -> None:
    """It reads two whole tables, so it has a transaction of its own. Call it between `find` and `clear`."""
    with store.statements() as rows:
        rows(_SHORT_WAITS)
        rows(_CLEAR_UNTRACEABLE_ERRORS)
        rows(_CLEAR_UNTRACEABLE_PROGRESS)


def clear(store: Store, found: Found, who: str | None) -> None:
    """The consumers' tables come first, so that the relay never waits for us while we wait for a handler."""
    it = found.erasure
    with store.transaction() as connection:
        rows = partial(store.run, connection)
        for statement in (_SHORT_WAITS, _LOCK_CONSUMERS, _LOCK_OUT_REPAIRS):
            rows(statement)
        rows(_MARK_KEY, lane=found.lane, up_to=it.up_to)
        rows(_MARK_EVENTS, ids=found.event_ids)
        consumers = [ParkedEvents(store, name) for (name,) in rows(_CONSUMERS)]
        for parked in consumers:
            parked.lock(connection, [found.lane])
        _clear_consumers(rows, found)
        for parked in consumers:
            parked.wake(connection, [found.lane])
        _clear_relay(rows, found)
        rows(_TELL_CONSUMERS, up_to=it.up_to)
        discarded = sorted({each.id for each in it.unfinished})
        actions.record(rows, "erase", who=who, topic=it.topic, events=it.events, parked=it.parked, ids=discarded)


def _clear_consumers(rows: Rows, found: Found) -> None:
    """Another producer's event that has been processed since the search is known by its failed attempts."""
    cleared = rows(_CLEAR_PARKED, topic=found.erasure.topic, key=found.key, up_to=found.erasure.up_to)
    cleared += rows(_CLEAR_ATTEMPTS, lane=found.lane)
    ids = list({*found.event_ids, *found.parked_ids, *(row.event_id for row in cleared)})
    rows(_CLEAR_ERRORS, ids=ids)
    rows(_LOCK_OUT_PROGRESS)
    rows(_CLEAR_PROGRESS, ids=ids)


def _clear_relay(rows: Rows, found: Found) -> None:
    """The relay can move an event to another table under a statement. So it is repeated until a snapshot shows none."""
    values = {"topic": found.erasure.topic, "ids": found.event_ids}
    while (withdrawn := rows(_WITHDRAW, **values)[0]).found_any:
        if withdrawn.first_stamp is not None:
            rows(_REVOKE_LEASE, term=REVOKED_TERM, stamp=withdrawn.first_stamp)
    rows(_DISCARD_STATELESS, ids=found.event_ids)
    rows(_CLEAR_EVENTS, ids=found.event_ids)
    rows(_CLEAR_ORIGINALS, topic=found.erasure.topic, key=found.key)
