"""What history is old enough to go, as the tasks that `pruner` does.

Each statement deletes up to `limit` rows that are older than `keep`, in order of age from `after` on. It returns how
many, the `age` to go on from, and how long it took. That time is the server's, because a busy process's own clock would
count waits that a smaller batch cannot shorten. PostgreSQL runs a WITH step that nothing reads only after the result
is made, so a statement counts the rows of its costly steps before it reads the clock.

SKIP LOCKED leaves a row that is in use for the next pass: if pruning waited for it, other writers would wait for the
rows that pruning has locked already. OFFSET 0 keeps a subquery a look-up for each row, and not a read of a whole table.
"""

from datetime import timedelta
from typing import NamedTuple

from outbox.db.database import Rows
from outbox.settings import Keep, Settings

KEEP_ACTIVITY = timedelta(hours=25)
KEEP_HARMLESS_INCIDENTS = timedelta(days=7)
KEEP_FAILED_ATTEMPTS = timedelta(days=7)

# The first three statements delete events. lost_events() takes a missing event for one that a restore has lost, unless
# it is old enough to have been pruned. So each also raises the watermark that says how old that is.

# An event stays while a consumer has it parked, or while it tells whether a schedule is overdue.
# One look-up shows that a batch has no parked id in its range, which saves a look-up for each of its events.
_SENT = """
WITH unneeded AS (
    SELECT it.event_id, sent_at, first_id
    FROM {schema}.sent_batches, LATERAL (
        SELECT EXISTS (SELECT FROM {schema}.parked WHERE event_id BETWEEN first_id::text AND last_id::text) OFFSET 0
    ) AS batch (may_be_parked), LATERAL (SELECT unnest(event_ids)) AS it (event_id)
    WHERE sent_at >= %(after)s AND sent_at < now() - %(keep)s::interval AND it.event_id IS NOT NULL
      AND it.event_id NOT IN (SELECT event_id FROM {schema}.watched_runs WHERE event_id IS NOT NULL)
      AND NOT (may_be_parked AND EXISTS (
          SELECT FROM {schema}.parked
          WHERE event_id = it.event_id::text AND state NOT IN ('discarded', 'expired') OFFSET 0
      ))
    ORDER BY sent_at LIMIT %(limit)s
), batches AS (
    SELECT sent_at, first_id, array_agg(event_id) AS ids FROM unneeded GROUP BY 1, 2 ORDER BY 1, 2
), old AS (
    SELECT event_id, sent_at AS age FROM batches, {schema}.unmark_batch(sent_at, first_id, ids) AS event_id
), events AS (
    DELETE FROM {schema}.events WHERE id = ANY (ARRAY(SELECT event_id FROM old)) RETURNING recorded_at
), watermark AS (
    UPDATE {schema}.origin SET pruned_up_to = (SELECT max(recorded_at) FROM events)
    WHERE pruned_up_to < (SELECT max(recorded_at) FROM events)
)
SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
FROM (SELECT count(*), max(age) FROM old) AS found, (SELECT count(*) FROM events) AS done"""

_CANCELLED = """
WITH old AS (
    DELETE FROM {schema}.cancellations WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.cancellations
        WHERE requested_at >= %(after)s AND requested_at < now() - %(keep)s::interval AND withdrawn
        ORDER BY requested_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING event_id, requested_at AS age
), events AS (
    DELETE FROM {schema}.events WHERE id = ANY (ARRAY(SELECT event_id::uuid FROM old)) RETURNING recorded_at
), watermark AS (
    UPDATE {schema}.origin SET pruned_up_to = (SELECT max(recorded_at) FROM events)
    WHERE pruned_up_to < (SELECT max(recorded_at) FROM events)
)
SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
FROM (SELECT count(*), max(age) FROM old) AS found, (SELECT count(*) FROM events) AS done"""

_HELD = """
WITH old AS (
    DELETE FROM {schema}.held WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.held
        WHERE held_at >= %(after)s AND held_at < now() - %(keep)s::interval
          AND NOT holds AND state IN ('discarded', 'expired')
        ORDER BY held_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING event_id, held_at AS age
), events AS (
    DELETE FROM {schema}.events WHERE id = ANY (ARRAY(SELECT event_id FROM old)) RETURNING recorded_at
), watermark AS (
    UPDATE {schema}.origin SET pruned_up_to = (SELECT max(recorded_at) FROM events)
    WHERE pruned_up_to < (SELECT max(recorded_at) FROM events)
)
SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
FROM (SELECT count(*), max(age) FROM old) AS found, (SELECT count(*) FROM events) AS done"""

_ORIGINALS = """
WITH old AS (
    DELETE FROM {schema}.original_payloads WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.original_payloads
        WHERE replaced_at >= %(after)s AND replaced_at < now() - %(keep)s::interval ORDER BY replaced_at LIMIT %(limit)s
    )) RETURNING replaced_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

_RUNS = """
WITH old AS (
    DELETE FROM {schema}.schedule_runs WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.schedule_runs AS it
        WHERE fired_at >= %(after)s AND fired_at < now() - %(keep)s::interval
          AND scheduled_for < now() - %(keep)s::interval
          AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = it.event_id OFFSET 0)
          AND (name, scheduled_for) NOT IN (SELECT name, scheduled_for FROM {schema}.watched_runs)
        ORDER BY fired_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING fired_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

_DEDUP_KEYS = """
WITH old AS (
    DELETE FROM {schema}.dedup_keys WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.dedup_keys WHERE expires_at >= %(after)s AND expires_at < now() - %(keep)s::interval
        ORDER BY expires_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING expires_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

# A request that came too late to withdraw its event is what makes consumers skip it, so it stays while that can run.
_REQUESTS = """
WITH old AS (
    DELETE FROM {schema}.cancellations WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.cancellations AS it
        WHERE requested_at >= %(after)s AND requested_at < now() - %(keep)s::interval AND NOT withdrawn
          AND NOT EXISTS (SELECT FROM {schema}.events WHERE id = it.event_id::uuid OFFSET 0)
          AND NOT EXISTS (
              SELECT FROM {schema}.parked
              WHERE event_id = it.event_id AND state NOT IN ('discarded', 'expired') OFFSET 0
          )
        ORDER BY requested_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING requested_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

# The rows that this and the next statement delete are what keeps a copy of an event from running. So the same statement
# raises the consumer's watermark, up to which claim() lets no event run unasked.
# A processed row stays while a copy of its event is parked, because a replay of that copy would run it again.
_PROCESSED = """
WITH old AS (
    DELETE FROM {schema}.processed_events WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.processed_events AS it
        WHERE consumer = %(consumer)s AND (SELECT {schema}.begin_pruning(%(consumer)s, %(keep)s::interval))
          AND event_time IS NOT NULL AND greatest(processed_at, event_time) >= %(after)s
          AND greatest(processed_at, event_time) < now() - %(keep)s::interval
          AND event_id NOT IN (SELECT event_id::text FROM {schema}.watched_runs WHERE event_id IS NOT NULL)
          AND NOT EXISTS (
              SELECT FROM {schema}.parked WHERE event_id = it.event_id AND consumer = it.consumer AND source = it.source
                AND state NOT IN ('discarded', 'expired') OFFSET 0
          )
        ORDER BY greatest(processed_at, event_time) LIMIT %(limit)s
    )) RETURNING event_id, consumer, source, event_time, call_id, greatest(processed_at, event_time) AS age
), watermark AS (
    UPDATE {schema}.consumers SET pruned_up_to = (SELECT max(event_time) FROM old)
    WHERE name = %(consumer)s AND pruned_up_to < (SELECT max(event_time) FROM old)
), progress AS (
    DELETE FROM {schema}.progress WHERE ctid = ANY (ARRAY(SELECT (
        SELECT ctid FROM {schema}.progress
        WHERE event_id = old.event_id AND consumer = old.consumer AND source = old.source
    ) FROM old)) RETURNING 1
), calls AS (
    DELETE FROM {schema}.calls WHERE id = ANY (ARRAY(SELECT DISTINCT call_id FROM old)) RETURNING 1
)
SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
FROM (SELECT count(*), max(age) FROM old) AS found,
    (SELECT count(*) FROM progress) AS done, (SELECT count(*) FROM calls) AS also_done"""

_PARKED = """
WITH old AS (
    DELETE FROM {schema}.parked WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.parked
        WHERE consumer = %(consumer)s AND (SELECT {schema}.begin_pruning(%(consumer)s, %(keep)s::interval))
          AND state IN ('discarded', 'expired') AND greatest(changed_at, event_time) >= %(after)s
          AND greatest(changed_at, event_time) < now() - %(keep)s::interval
        ORDER BY greatest(changed_at, event_time) LIMIT %(limit)s
    )) RETURNING event_id, consumer, source, event_time, greatest(changed_at, event_time) AS age
), watermark AS (
    UPDATE {schema}.consumers SET pruned_up_to = (SELECT max(event_time) FROM old)
    WHERE name = %(consumer)s AND pruned_up_to < (SELECT max(event_time) FROM old)
), progress AS (
    DELETE FROM {schema}.progress WHERE ctid = ANY (ARRAY(SELECT (
        SELECT ctid FROM {schema}.progress
        WHERE event_id = old.event_id AND consumer = old.consumer AND source = old.source
    ) FROM old)) RETURNING 1
)
SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
FROM (SELECT count(*), max(age) FROM old) AS found, (SELECT count(*) FROM progress) AS done"""

_ACTIVITY = """
WITH old AS (
    DELETE FROM {schema}.activity WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.activity WHERE began_at >= %(after)s AND began_at < now() - %(keep)s::interval
        ORDER BY began_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING began_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

# The last process of each service stays, so that `outbox status` can say since when the service has been down.
_PROCESSES = """
WITH old AS (
    DELETE FROM {schema}.processes WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.processes AS it WHERE seen_at >= %(after)s AND seen_at < now() - %(keep)s::interval
          AND seen_at < (SELECT max(seen_at) FROM {schema}.processes WHERE consumer IS NOT DISTINCT FROM it.consumer)
        ORDER BY seen_at LIMIT %(limit)s FOR UPDATE SKIP LOCKED
    )) RETURNING seen_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

# These kinds only tell what a consumer has put right by itself. Any other stays until it is repaired or dismissed.
_INCIDENTS = """
WITH old AS (
    DELETE FROM {schema}.incidents WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.incidents WHERE happened_at >= %(after)s AND happened_at < now() - %(keep)s::interval
          AND (kind IN ('group ahead', 'group moved back') OR kind = 'type read back' AND overtaken_keys = 0)
        ORDER BY happened_at LIMIT %(limit)s
    )) RETURNING happened_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

# They stay for as long as their event can still run.
_FAILED_ATTEMPTS = """
WITH old AS (
    DELETE FROM {schema}.failed_attempts WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM {schema}.failed_attempts AS it
        WHERE failed_at >= %(after)s AND failed_at < now() - %(keep)s::interval AND NOT EXISTS (
            SELECT FROM {schema}.parked WHERE event_id = it.event_id AND consumer = it.consumer AND source = it.source
              AND state IN ('waiting', 'retrying', 'dead') OFFSET 0
        )
        ORDER BY failed_at LIMIT %(limit)s
    )) RETURNING failed_at AS age
)
SELECT count(*), max(age), date_part('epoch', clock_timestamp() - statement_timestamp()) FROM old"""

_CONSUMERS = "SELECT name, date_part('epoch', keep_processed) FROM {schema}.consumers ORDER BY name"


class PruneTask(NamedTuple):
    what: str
    statement: str
    keep: Keep
    consumer: str | None = None


def everything(rows: Rows, settings: Settings) -> list[PruneTask]:
    """Each consumer's processed events are kept for as long as its own settings said when it last started."""
    keeps: dict[str, Keep] = {
        name: timedelta(seconds=seconds) if seconds else "forever" for name, seconds in rows(_CONSUMERS)
    }
    tasks = [
        PruneTask("sent events", _SENT, settings.keep_sent),
        PruneTask("schedule runs", _RUNS, settings.keep_sent),
        PruneTask("dedup keys", _DEDUP_KEYS, timedelta(0)),
        PruneTask("cancellation requests", _REQUESTS, _longest(settings.keep_processed, *keeps.values())),
        PruneTask("abandoned events", _CANCELLED, settings.keep_abandoned),
        PruneTask("abandoned events", _HELD, settings.keep_abandoned),
        PruneTask("abandoned events", _ORIGINALS, settings.keep_abandoned),
    ]
    for name, keep in keeps.items():
        tasks += _of_consumer(name, keep, settings)
    return tasks + _of_monitoring()


def own(consumer: str, settings: Settings) -> list[PruneTask]:
    """A consumer's database may have no relay."""
    return _of_consumer(consumer, settings.keep_processed, settings) + _of_monitoring()


def _of_consumer(name: str, keep: Keep, settings: Settings) -> list[PruneTask]:
    """Pruning a parked row raises the watermark too, so it stays at least as long as a processed one would."""
    return [
        PruneTask("processed events", _PROCESSED, keep, name),
        PruneTask("abandoned events", _PARKED, _longest(keep, settings.keep_abandoned), name),
    ]


def _longest(*keeps: Keep) -> Keep:
    return "forever" if "forever" in keeps else max(keeps)


def _of_monitoring() -> list[PruneTask]:
    return [
        PruneTask("activity", _ACTIVITY, KEEP_ACTIVITY),
        PruneTask("processes", _PROCESSES, KEEP_ACTIVITY),
        PruneTask("incidents", _INCIDENTS, KEEP_HARMLESS_INCIDENTS),
        PruneTask("failed attempts", _FAILED_ATTEMPTS, KEEP_FAILED_ATTEMPTS),
    ]
