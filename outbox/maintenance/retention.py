"""What history is old enough to go, as the tasks that `pruner` does.

Each statement deletes up to `limit` rows older than `keep`. It returns their number, where to go on from, and its time
on the server, since a busy process's own clock would count waits that a smaller batch cannot shorten.
"""

from datetime import timedelta
from typing import NamedTuple

from outbox.db.database import Rows
from outbox.settings import Keep, Settings

KEEP_ACTIVITY = timedelta(hours=25)

_OLD = "now() - %(keep)s::interval"
# OFFSET 0 keeps each test a look-up.
_IS_PARKED = """EXISTS (
            SELECT FROM {{schema}}.parked WHERE event_id = {id} AND state NOT IN ('discarded', 'expired') OFFSET 0
        )"""
_WATCHED = "{schema}.watched_runs WHERE event_id IS NOT NULL"
_WITH_EVENTS = "DELETE FROM {schema}.events WHERE id = ANY (ARRAY(SELECT event_id::uuid FROM old))"


def _oldest(columns: str, source: str, age: str, where: str) -> str:
    return f"""
        SELECT {columns} FROM {source} WHERE {age} >= %(after)s AND {age} < {_OLD} AND {where}
        ORDER BY {age} LIMIT %(limit)s"""


def _timed(removal: str, *also: str) -> str:
    """`removal` returns the `old` rows with their `age`. The clock is read once the others have run too."""
    steps = "".join(f", also_{number} AS ({each} RETURNING 1)" for number, each in enumerate(also))
    done = "".join(f", (SELECT count(*) FROM also_{number}) AS done_{number}" for number in range(len(also)))
    return f"""
    WITH old AS ({removal}){steps}
    SELECT found.*, date_part('epoch', clock_timestamp() - statement_timestamp())
    FROM (SELECT count(*), max(age) FROM old) AS found{done}"""


def _deleting(table: str, *, age: str, where: str = "true", lock: bool = True, also: tuple[str, ...] = ()) -> str:
    """A row that `lock` finds taken is left for the next pass, so that no writer ever waits behind a wait of ours."""
    oldest = _oldest("ctid", f"{{schema}}.{table} AS it", age, where) + (" FOR UPDATE SKIP LOCKED" if lock else "")
    return _timed(f"DELETE FROM {{schema}}.{table} WHERE ctid = ANY (ARRAY({oldest})) RETURNING *, {age} AS age", *also)


def _forgetting(table: str, *, age: str, where: str, also: tuple[str, ...] = ()) -> str:
    """Rows that keep a consumer from acting twice. They go in the transaction that says how far it has forgotten."""
    watermark = """
        UPDATE {schema}.consumers SET pruned_up_to = (SELECT max(event_time) FROM old)
        WHERE name = %(consumer)s AND pruned_up_to < (SELECT max(event_time) FROM old)"""
    progress = """
        DELETE FROM {schema}.progress WHERE ctid = ANY (ARRAY(SELECT (
            SELECT ctid FROM {schema}.progress
            WHERE event_id = old.event_id AND consumer = old.consumer AND source = old.source
        ) FROM old))"""
    ours = "consumer = %(consumer)s AND (SELECT {schema}.begin_pruning(%(consumer)s, %(keep)s::interval))"
    return _deleting(table, age=age, where=f"{ours} AND {where}", lock=False, also=(watermark, progress, *also))


# Rows of the sent view, with only what unmark() reads. One look-up clears a batch that has no parked id in its range.
_UNNEEDED = _oldest(
    "(it.event_id, NULL, sent_at, NULL, NULL, NULL, first_id)::{schema}.sent",
    """{schema}.sent_batches, LATERAL (
            SELECT EXISTS (SELECT FROM {schema}.parked WHERE event_id BETWEEN first_id::text AND last_id::text) OFFSET 0
        ) AS batch (is_suspect), LATERAL (SELECT unnest(event_ids)) AS it (event_id)""",
    "sent_at",
    f"""it.event_id IS NOT NULL AND it.event_id NOT IN (SELECT event_id FROM {_WATCHED})
        AND NOT (is_suspect AND {_IS_PARKED.format(id="it.event_id::text")})""",
)
_SENT = _timed(f"SELECT event_id, sent_at AS age FROM {{schema}}.unmark(ARRAY({_UNNEEDED}))", _WITH_EVENTS)
_EVENT_IS_GONE = "NOT EXISTS (SELECT FROM {schema}.events WHERE id = it.event_id::uuid OFFSET 0)"
_RUNS = _deleting(
    "schedule_runs",
    age="fired_at",
    where=f"""scheduled_for < {_OLD} AND {_EVENT_IS_GONE}
        AND (name, scheduled_for) NOT IN (SELECT name, scheduled_for FROM {{schema}}.watched_runs)""",
)
_DEDUP_KEYS = _deleting("dedup_keys", age="expires_at")
_REQUESTS = _deleting(
    "cancellations",
    age="requested_at",
    where=f"NOT withdrawn AND {_EVENT_IS_GONE} AND NOT {_IS_PARKED.format(id='it.event_id')}",
)
_CANCELLED = _deleting("cancellations", age="requested_at", where="withdrawn", also=(_WITH_EVENTS,))
_HELD = _deleting("held", age="held_at", where="NOT holds AND state IN ('discarded', 'expired')", also=(_WITH_EVENTS,))

# A parked copy would be run on a replay if its processed row had gone.
_PROCESSED = _forgetting(
    "processed_events",
    age="greatest(processed_at, event_time)",
    where=f"""event_time IS NOT NULL AND event_id NOT IN (SELECT event_id::text FROM {_WATCHED}) AND NOT EXISTS (
        SELECT FROM {{schema}}.parked
        WHERE event_id = it.event_id AND consumer = it.consumer AND source = it.source
          AND state NOT IN ('discarded', 'expired') OFFSET 0
    )""",
    also=("DELETE FROM {schema}.calls WHERE id = ANY (ARRAY(SELECT DISTINCT call_id FROM old))",),
)
_PARKED = _forgetting("parked", age="greatest(changed_at, event_time)", where="state IN ('discarded', 'expired')")

_ACTIVITY = _deleting("activity", age="began_at")
_PROCESSES = _deleting(
    "processes",
    age="seen_at",
    where="seen_at < (SELECT max(seen_at) FROM {schema}.processes WHERE consumer IS NOT DISTINCT FROM it.consumer)",
)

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
    ]
    for name, keep in keeps.items():
        tasks += _of_consumer(name, keep, settings)
    return tasks + _of_processes()


def own(consumer: str, settings: Settings) -> list[PruneTask]:
    """A consumer's database may have no relay."""
    return _of_consumer(consumer, settings.keep_processed, settings) + _of_processes()


def _of_consumer(name: str, keep: Keep, settings: Settings) -> list[PruneTask]:
    return [
        PruneTask("processed events", _PROCESSED, keep, name),
        PruneTask(
            "abandoned events", _PARKED, _longest(keep, settings.keep_abandoned), name
        ),  # they raise the watermark too
    ]


def _longest(*keeps: Keep) -> Keep:
    return "forever" if "forever" in keeps else max(keeps)


def _of_processes() -> list[PruneTask]:
    return [PruneTask("activity", _ACTIVITY, KEEP_ACTIVITY), PruneTask("processes", _PROCESSES, KEEP_ACTIVITY)]
