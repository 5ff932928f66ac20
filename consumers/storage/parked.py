"""Change the parked table.

Every change locks its lanes' rows in parked_keys, and ends by working out from the parked rows when each lane is
next due. So an event that is parked just as its predecessor finishes is still woken.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection

from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.failures import Failure
from outbox.consumers.storage.store import Store

LONGEST_NAME, LONGEST_ERROR, LONGEST_TRACEBACK = 300, 2_000, 16_000

_LOCK = """
INSERT INTO {schema}.parked_keys AS keys (lane, consumer)
SELECT lane, %(consumer)s FROM unnest(%(lanes)s::bigint[]) AS lane ORDER BY lane
ON CONFLICT (lane, consumer) DO UPDATE SET due_at = keys.due_at WHERE false"""

POSSIBLE_DUPLICATE = "PossibleDuplicate"
_POSSIBLE_DUPLICATE_TEXT = (
    "The event is older than the processed events that this consumer has pruned, so it may have been handled before. "
    "Discard it if it was, and replay it if it was not."
)

# An event that has already expired is stored without its message, so that a stale backlog is not copied here.
# Pruning deletes processed rows and raises pruned_up_to in one commit, so this one statement sees one or the other.
_PARK = f"""
INSERT INTO {{schema}}.parked (
    consumer, lane, source, event_id, topic, kafka_partition, kafka_offset, key, type, event_time, deadline, message,
    state, error_class, error
)
SELECT %(consumer)s, lane, source, id, topic, kafka_partition, kafka_offset, key, type, at, deadline,
       CASE WHEN deadline <= now() THEN NULL ELSE message END, coalesce(state, 'waiting'), error_class, error
FROM unnest(
    %(lanes)s::bigint[], %(sources)s::text[], %(ids)s::text[], %(topics)s::text[], %(partitions)s::integer[],
    %(offsets)s::bigint[], %(keys)s::bytea[], %(types)s::text[], %(times)s::timestamptz[],
    %(deadlines)s::timestamptz[], %(messages)s::bytea[]
) WITH ORDINALITY AS given (lane, source, id, topic, kafka_partition, kafka_offset, key, type, at, deadline, message, n)
LEFT JOIN (VALUES ('dead', '{POSSIBLE_DUPLICATE}', '{_POSSIBLE_DUPLICATE_TEXT}')) AS too_old (state, error_class, error)
    ON at <= (SELECT pruned_up_to FROM {{schema}}.consumers WHERE name = %(consumer)s)
    AND (deadline > now()) IS NOT FALSE
WHERE NOT EXISTS (
    SELECT FROM {{schema}}.processed_events
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source
    UNION ALL
    SELECT FROM {{schema}}.parked WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source
    OFFSET 0
)
ORDER BY n
ON CONFLICT DO NOTHING
RETURNING state"""

_REMOVE_PROCESSED = """
DELETE FROM {schema}.parked USING unnest(%(sources)s::text[], %(ids)s::text[]) AS given (source, id)
WHERE event_id = given.id AND consumer = %(consumer)s AND parked.source = given.source AND EXISTS (
    SELECT FROM {schema}.processed_events
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source OFFSET 0
)"""

# With a plain test of the state, the planner might walk the index on state instead of looking up the id.
_FAIL = """
UPDATE {schema}.parked
SET state = %(state)s, holds = %(holds)s, attempts = %(attempts)s, changed_at = now(),
    next_attempt_at = now() + %(wait)s::float8 * interval '1 second',
    error_class = %(error_class)s, error = %(error)s, traceback = %(traceback)s
WHERE event_id = %(id)s AND consumer = %(consumer)s AND source = %(source)s
  AND state || '' IN ('waiting', 'retrying')"""

_EXPIRE = """
UPDATE {schema}.parked SET state = 'expired', holds = false, next_attempt_at = NULL, changed_at = now()
WHERE lane = ANY (%(lanes)s::bigint[]) AND consumer = %(consumer)s AND holds AND deadline <= now()"""

_RESCHEDULE = """
WITH found AS MATERIALIZED (
    SELECT asked.lane, head.topic, head.type, head.kafka_partition, least(head.due_at, (
        SELECT min(deadline) FROM {schema}.parked WHERE lane = asked.lane AND consumer = %(consumer)s AND holds
          AND deadline IS NOT NULL
    )) AS due_at
    FROM unnest(%(lanes)s::bigint[]) AS asked (lane)
    LEFT JOIN LATERAL (
        SELECT topic, type, kafka_partition,
               CASE WHEN state <> 'dead' THEN coalesce(next_attempt_at, now()) END AS due_at
        FROM {schema}.parked WHERE lane = asked.lane AND consumer = %(consumer)s AND holds ORDER BY place LIMIT 1
    ) AS head ON true
), emptied AS (
    DELETE FROM {schema}.parked_keys
    WHERE lane = ANY (ARRAY(SELECT lane FROM found WHERE topic IS NULL)) AND consumer = %(consumer)s
)
INSERT INTO {schema}.parked_keys (lane, consumer, topic, type, kafka_partition, due_at)
SELECT lane, %(consumer)s, topic, type, kafka_partition, due_at FROM found WHERE topic IS NOT NULL
ON CONFLICT (lane, consumer) DO UPDATE
SET topic = excluded.topic, type = excluded.type, kafka_partition = excluded.kafka_partition,
    due_at = excluded.due_at"""

_SIZE = """
SELECT coalesce(sum(size), 0) FROM {schema}.parked
WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s"""


class ParkedEvents:
    def __init__(self, store: Store, consumer: str) -> None:
        self._store, self._consumer = store, consumer

    @contextmanager
    def changing(self, lanes: Iterable[int]) -> Iterator[Connection]:
        """A transaction in which the parked rows of these lanes may be changed."""
        values = {"consumer": self._consumer, "lanes": list(set(lanes))}
        with self._store.transaction() as connection:
            self._store.run(connection, _LOCK, **values)
            yield connection
            self._store.run(connection, _EXPIRE, **values)
            self._store.run(connection, _RESCHEDULE, **values)

    def park(self, envelopes: list[Envelope], *, lanes: Iterable[int] = ()) -> int:
        """Put events at the end of their lanes, unless they are processed or parked already. Reschedule `lanes` too.

        Returns how many became dead letters at once, for being older than what the consumer remembers.
        """
        with self.changing([*lanes, *(envelope.lane for envelope in envelopes)]) as connection:
            return self._insert(connection, envelopes) if envelopes else 0

    def fail(
        self, envelope: Envelope, failure: Failure, *, parked: bool, only_if: Callable[[Connection], bool] | None = None
    ) -> bool:
        """Store a failure, and park its event unless it is `parked`. Returns False if `only_if` has prevented that."""
        text, dead = self._store.text, failure.wait is None
        with self.changing([envelope.lane]) as connection:
            if only_if and not only_if(connection):
                return False
            if not parked:
                self._insert(connection, [envelope])
            self.remove_processed(connection, [envelope])  # by another member, after this one lost the partition
            self._store.run(
                connection,
                _FAIL,
                consumer=self._consumer,
                source=envelope.source,
                id=envelope.id,
                state="dead" if dead else "retrying",
                holds=failure.holds and not (dead and envelope.scheduled_for),  # a dead run does not stop the next
                attempts=failure.attempts,
                wait=failure.wait,
                error_class=text(failure.error_class, LONGEST_NAME),
                error=text(failure.error, LONGEST_ERROR),
                traceback=text(failure.traceback, LONGEST_TRACEBACK),
            )
        return True

    def size(self) -> int:
        """The bytes that count against the cap."""
        return int(self._store.rows(_SIZE, consumer=self._consumer)[0][0])

    def remove_processed(self, connection: Connection, envelopes: list[Envelope]) -> None:
        sources, ids = [each.source for each in envelopes], [each.id for each in envelopes]
        self._store.run(connection, _REMOVE_PROCESSED, consumer=self._consumer, sources=sources, ids=ids)

    def _insert(self, connection: Connection, envelopes: list[Envelope]) -> int:
        parked = self._store.run(
            connection,
            _PARK,
            consumer=self._consumer,
            lanes=[each.lane for each in envelopes],
            sources=[each.source for each in envelopes],
            ids=[each.id for each in envelopes],
            topics=[each.topic for each in envelopes],
            partitions=[each.partition for each in envelopes],
            offsets=[each.offset for each in envelopes],
            keys=[each.key for each in envelopes],
            types=[self._store.text(each.type, LONGEST_NAME) for each in envelopes],
            times=[each.event_time for each in envelopes],
            deadlines=[each.deadline for each in envelopes],
            messages=[each.pack() for each in envelopes],
        )
        return sum(row.state == "dead" for row in parked)
