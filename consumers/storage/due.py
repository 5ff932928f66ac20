"""Find the parked events that are due, in the partitions that this process has."""

from typing import Any, NamedTuple

from sqlalchemy import Connection

from outbox.consumers.messages.envelope import Envelope, unpack
from outbox.consumers.scheduling.delivery import OVERHEAD
from outbox.consumers.storage.store import Store, as_json
from outbox.monitoring.heartbeat import SILENT_AFTER

LANES_PER_PAGE, ROWS_PER_LANE = 500, 100

# An idle consumer repeats this, so its questions share one statement. Each process lists its routes in its heartbeat.
_NEWS = """
SELECT EXISTS (
    SELECT FROM {schema}.parked_keys
    WHERE consumer = %(consumer)s AND topic = ANY (%(topics)s::text[])
      AND due_at <= now() + %(within)s * interval '1 second'
), ARRAY(
    SELECT DISTINCT ARRAY[route ->> 0, route ->> 1]
    FROM {schema}.processes, jsonb_array_elements(report -> 'routes') AS route
    WHERE consumer = %(consumer)s AND NOT stopped AND seen_at > now() - %(silence)s * interval '1 second'
      AND started_at > (SELECT started_at FROM {schema}.processes WHERE name = %(process)s)
), ARRAY(
    SELECT ARRAY[id::text, topic] FROM {schema}.pauses WHERE consumer = %(consumer)s AND (ends_at > now()) IS NOT FALSE
), ARRAY(
    SELECT ARRAY[topic, sum(generation)::text] FROM {schema}.positions
    WHERE consumer = %(consumer)s AND generation > 0 GROUP BY topic
), EXISTS (SELECT FROM {schema}.consumers WHERE name = %(consumer)s AND removed_at IS NOT NULL)"""

# For each type of event that heads a lane: how long until the first such lane is due.
# The recursion finds the types with one step through the index for each, however many lanes there are.
_SECONDS_TO_NEXT = """
WITH RECURSIVE types AS (
    SELECT topic, partitions, (
        SELECT type FROM {schema}.parked_keys
        WHERE consumer = %(consumer)s AND topic = asked.topic AND due_at IS NOT NULL ORDER BY type LIMIT 1
    )
    FROM json_to_recordset(%(asked)s::json) AS asked (topic text, partitions integer[])
    UNION ALL
    SELECT topic, partitions, (
        SELECT type FROM {schema}.parked_keys
        WHERE consumer = %(consumer)s AND topic = types.topic AND due_at IS NOT NULL AND type > types.type
        ORDER BY type LIMIT 1
    )
    FROM types WHERE type IS NOT NULL
)
SELECT topic, type, date_part('epoch', soonest.due_at - now()) AS seconds
FROM types, LATERAL (
    SELECT due_at FROM {schema}.parked_keys
    WHERE consumer = %(consumer)s AND topic = types.topic AND type = types.type AND due_at IS NOT NULL
      AND kafka_partition = ANY (types.partitions) AND lane NOT IN (SELECT unnest(%(skipped)s::bigint[]))
    ORDER BY due_at LIMIT 1
) AS soonest
ORDER BY seconds"""

# The running sum bounds the page in bytes. The claim checks each lane's order again, so these rows may be out of date.
_PAGE = f"""
SELECT page.*
FROM json_to_recordset(%(asked)s::json) AS asked (topic text, type text, partitions integer[], room bigint), LATERAL (
    SELECT due.lane, p.*, sum(p.size + {OVERHEAD}) OVER (ROWS UNBOUNDED PRECEDING) - p.size - {OVERHEAD} AS before
    FROM (
        SELECT lane FROM {{schema}}.parked_keys
        WHERE consumer = %(consumer)s AND topic = asked.topic AND type = asked.type AND due_at <= now()
          AND kafka_partition = ANY (asked.partitions) AND lane NOT IN (SELECT unnest(%(skipped)s::bigint[]))
        ORDER BY due_at LIMIT {LANES_PER_PAGE}
    ) AS due
    LEFT JOIN LATERAL (
        SELECT place, topic, kafka_partition, kafka_offset, key, message, source, event_id, digest, attempts, size,
               event_time, date_part('epoch', now() - parked_at) AS seconds_parked,
               error_class || ': ' || error AS error, {{schema}}.is_due(state, next_attempt_at, deadline)
        FROM {{schema}}.parked WHERE lane = due.lane AND consumer = %(consumer)s AND holds
        ORDER BY place LIMIT {ROWS_PER_LANE}
    ) AS p ON true
    LIMIT asked.room / {OVERHEAD} + 1
) AS page
WHERE coalesce(page.before, 0) < asked.room"""


class Wanted(NamedTuple):
    topic: str
    partitions: list[int]
    type: str = ""
    room: int = 0  # in bytes


class News(NamedTuple):
    """What other processes and operators may have changed."""

    is_any_due: bool
    later_routes: list[tuple[str, str]]  # the topics and type patterns of the live processes that started after this
    pauses: dict[str, str]  # each one's topic by its id. An empty topic stands for all
    seeks: dict[str, int]  # by topic, a number that changes with each seek
    is_removed: bool


def news(store: Store, consumer: str, process: str, topics: list[str], within: float) -> News:
    """An event counts as due if it will be `within` so many seconds, whichever process has its partition."""
    names = {"consumer": consumer, "process": process, "topics": topics}
    [(is_any_due, routes, pauses, seeks, is_removed)] = store.poll(_NEWS, **names, within=within, silence=SILENT_AFTER)
    later_routes = [(topic, pattern) for topic, pattern in routes]
    return News(is_any_due, later_routes, dict(pauses), {topic: int(number) for topic, number in seeks}, is_removed)


class DueEvents:
    def __init__(self, store: Store, connection: Connection, consumer: str, skipped_lanes: list[int]) -> None:
        self._store, self._connection = store, connection
        self._values = {"consumer": consumer, "skipped": skipped_lanes}

    def seconds_to_next(self, topics: list[Wanted]) -> list[Any]:
        """Rows of topic, type and seconds, the soonest first."""
        return self._run(_SECONDS_TO_NEXT, topics)

    def page(self, types: list[Wanted]) -> list[Any]:
        """The first rows of the lanes that are due, in each lane's order. An emptied lane has a row of nulls."""
        return sorted(self._run(_PAGE, types), key=lambda row: (row.lane, row.place)) if types else []

    def _run(self, statement: str, wanted: list[Wanted]) -> list[Any]:
        asked = as_json([each._asdict() for each in wanted])
        return self._store.run(self._connection, statement, asked=asked, **self._values)


def envelope_of(row: Any) -> Envelope:
    """The event as it was parked. The settings may since have changed its identity, and its time may be its arrival."""
    it = unpack(row.topic, row.kafka_partition, row.kafka_offset, row.key, row.message)
    it.source, it.id, it.lane, it.digest = row.source, row.event_id, row.lane, row.digest
    it.time, it.event_time = min(it.time, row.event_time), row.event_time
    return it
