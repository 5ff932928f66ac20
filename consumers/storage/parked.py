"""Change the parked table.

Every change locks its lanes' rows in parked_keys, and ends by working out from the parked rows when each lane is
next due. So an event that is parked just as its predecessor finishes is still woken.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from outbox.consumers.messages.envelope import Envelope, unpack
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.failures import Failure
from outbox.consumers.storage.store import Store

LONGEST_ERROR, LONGEST_TRACEBACK = 2_000, 16_000

_LOCK = """
INSERT INTO {schema}.parked_keys AS keys (lane, consumer)
SELECT lane, %(consumer)s FROM unnest(%(lanes)s::bigint[]) AS lane ORDER BY lane
ON CONFLICT (lane, consumer) DO UPDATE SET due_at = keys.due_at WHERE false"""

POSSIBLE_DUPLICATE, CONFLICTING_ID = "PossibleDuplicate", "ConflictingId"

# A row is dead at once if the caller gives a reason, or if the consumer may have pruned its record of the event.
# Pruning deletes processed rows and raises pruned_up_to in one commit, so this one statement sees one or the other.
# An event that has already expired is stored without its message, so that a stale backlog is not copied here.
_PARK = """
INSERT INTO {schema}.parked (
    consumer, lane, source, event_id, topic, kafka_partition, kafka_offset, key, type, event_time, deadline, digest,
    message, state, holds, error_class, error
)
SELECT %(consumer)s, lane, source, id, topic, kafka_partition, kafka_offset, key, type, at, deadline, digest,
       CASE WHEN deadline <= now() THEN NULL ELSE message END,
       coalesce(state, 'waiting'), coalesce(holds, true), error_class, error
FROM unnest(
    %(lanes)s::bigint[], %(sources)s::text[], %(ids)s::text[], %(topics)s::text[], %(partitions)s::integer[],
    %(offsets)s::bigint[], %(keys)s::bytea[], %(types)s::text[], %(times)s::timestamptz[],
    %(deadlines)s::timestamptz[], %(digests)s::bigint[], %(messages)s::bytea[]
) WITH ORDINALITY
    AS given (lane, source, id, topic, kafka_partition, kafka_offset, key, type, at, deadline, digest, message, n)
LEFT JOIN (VALUES ('dead', NOT %(is_set_aside)s, %(error_class)s::text, %(error)s::text))
    AS reason (state, holds, error_class, error)
    ON (%(is_set_aside)s OR at <= (SELECT pruned_up_to FROM {schema}.consumers WHERE name = %(consumer)s))
    AND (deadline > now()) IS NOT FALSE
WHERE NOT EXISTS (
    SELECT FROM {schema}.processed_events
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source
    UNION ALL
    SELECT FROM {schema}.parked WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source
    OFFSET 0
)
ORDER BY n
ON CONFLICT DO NOTHING
RETURNING state"""

# Which of the given messages have the id of a processed or parked one, and other content. A row with no digest matches.
_CONFLICTS = """
SELECT n - 1 FROM unnest(%(sources)s::text[], %(ids)s::text[], %(digests)s::bigint[])
    WITH ORDINALITY AS given (source, id, digest, n)
WHERE EXISTS (
    SELECT FROM {schema}.processed_events
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source AND digest <> given.digest
    UNION ALL
    SELECT FROM {schema}.parked
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source AND digest <> given.digest
    OFFSET 0
)
ORDER BY n"""

# Which of the given messages are themselves processed or parked, under their `id` header or as a conflict with it.
_KNOWN_BY_HEADER = """
SELECT n - 1 FROM unnest(%(sources)s::text[], %(ids)s::text[], %(digests)s::bigint[], %(times)s::timestamptz[])
    WITH ORDINALITY AS given (source, id, digest, at, n)
WHERE EXISTS (
    SELECT FROM (
        SELECT digest, event_time FROM {schema}.processed_events
        WHERE event_id = given.id AND consumer = %(consumer)s
          AND source IN (given.source, given.source || ':' || given.digest)
        UNION ALL
        SELECT digest, event_time FROM {schema}.parked
        WHERE event_id = given.id AND consumer = %(consumer)s
          AND source IN (given.source, given.source || ':' || given.digest)
    ) AS known
    WHERE event_time = at AND (known.digest = given.digest) IS NOT FALSE OFFSET 0
)"""

_REMOVE_PROCESSED = """
DELETE FROM {schema}.parked USING unnest(%(sources)s::text[], %(ids)s::text[]) AS given (source, id)
WHERE event_id = given.id AND consumer = %(consumer)s AND parked.source = given.source AND EXISTS (
    SELECT FROM {schema}.processed_events
    WHERE event_id = given.id AND consumer = %(consumer)s AND source = given.source OFFSET 0
)"""

# With a plain test of the state, the planner might walk the index on state instead of looking up the id.
# RetryLater uses no attempt, and can go on for ever, so it adds no row to failed_attempts. The last subquery sees the
# parked row as it was before the update.
# A copy from Kafka can fail to decode before its claim. That says nothing of a parked row whose payload was mended.
_FAIL = """
WITH failed AS (
    UPDATE {schema}.parked
    SET state = %(state)s, holds = %(holds)s, attempts = %(attempts)s, changed_at = now(),
        next_attempt_at = now() + %(wait)s::float8 * interval '1 second',
        error_class = %(error_class)s, error = %(error)s, traceback = %(traceback)s, frames_hash = %(frames_hash)s
    WHERE event_id = %(id)s AND consumer = %(consumer)s AND source = %(source)s
      AND state || '' IN ('waiting', 'retrying') AND (message = %(from_kafka)s::bytea) IS NOT FALSE
    RETURNING lane, attempts, event_id, consumer, source, error_class, left(error, 300)
)
INSERT INTO {schema}.failed_attempts (lane, attempt, event_id, consumer, source, error_class, error)
SELECT * FROM failed WHERE attempts > (
    SELECT attempts FROM {schema}.parked WHERE event_id = %(id)s AND consumer = %(consumer)s AND source = %(source)s
)
ON CONFLICT DO NOTHING"""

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

# Partition 0 also runs the events of the partitions that its topic no longer has.
_TO_BE_CALLED = """
SELECT lane, source, event_id, type FROM {schema}.parked
WHERE state IN ('waiting', 'retrying') AND consumer = %(consumer)s AND topic = %(topic)s AND event_time < %(before)s
  AND (kafka_partition = %(number)s OR (%(number)s = 0 AND kafka_partition >= %(partitions)s))"""

_GIVE_UP = """
UPDATE {schema}.parked
SET state = 'dead', holds = false, next_attempt_at = NULL, changed_at = now(),
    error_class = %(error_class)s, error = %(error)s, traceback = NULL
FROM unnest(%(sources)s::text[], %(ids)s::text[]) AS given (source, id)
WHERE event_id = given.id AND consumer = %(consumer)s AND parked.source = given.source
  AND state || '' IN ('waiting', 'retrying')"""

_POSTPONE = """
UPDATE {schema}.parked SET next_attempt_at = now() + %(seconds)s * interval '1 second'
FROM unnest(%(sources)s::text[], %(ids)s::text[]) AS given (source, id)
WHERE event_id = given.id AND consumer = %(consumer)s AND parked.source = given.source"""

_REMOVE = """
DELETE FROM {schema}.parked USING unnest(%(sources)s::text[], %(ids)s::text[]) AS given (source, id)
WHERE event_id = given.id AND consumer = %(consumer)s AND parked.source = given.source"""

_SIZE = """
SELECT topic, kafka_partition, sum(size) FROM {schema}.parked
WHERE state IN ('waiting', 'retrying', 'dead') AND consumer = %(consumer)s GROUP BY 1, 2"""
_PARTITIONS = "SELECT count(*) FROM {schema}.positions WHERE consumer = %(consumer)s"


class Reason(NamedTuple):
    """Why an event is a dead letter although its handler was never called."""

    error_class: str
    error: str


class ParkedSize(NamedTuple):
    bytes: Counter[PartitionName]  # that count against the cap
    partitions: int  # that the consumer reads, in all its processes


_OLDER_THAN_PRUNED = Reason(
    POSSIBLE_DUPLICATE,
    "The event is older than the processed events that this consumer has pruned, so it may have been handled before. "
    "Discard it if it was, and replay it if it was not.",
)
_CONFLICTING_ID = Reason(
    CONFLICTING_ID,
    "Another message with this `id` header had a different key or value. If the header is not the message's own id, "
    "add the topic to the setting ignore_id_header. Replay this letter to handle it as an event of its own.",
)


class ParkedEvents:
    """Where a method takes the database's `instance`, it changes nothing and raises if the database is now another."""

    def __init__(self, store: Store, consumer: str) -> None:
        self._store, self._consumer = store, consumer

    @contextmanager
    def changing(self, lanes: Iterable[int], instance: str | None = None) -> Iterator[Connection]:
        """A transaction in which the parked rows of these lanes may be changed."""
        distinct = list(set(lanes))
        with self._store.transaction() as connection:
            self._store.require(connection, instance)
            self.lock(connection, distinct)
            yield connection
            self.wake(connection, distinct)

    def lock(self, connection: Connection, lanes: list[int]) -> None:
        """The start of `changing`, for a transaction that changes several consumers' rows. `wake` is its end."""
        self._store.run(connection, _LOCK, consumer=self._consumer, lanes=lanes)

    def wake(self, connection: Connection, lanes: list[int]) -> None:
        self._store.run(connection, _EXPIRE, consumer=self._consumer, lanes=lanes)
        self._store.run(connection, _RESCHEDULE, consumer=self._consumer, lanes=lanes)

    def park(self, envelopes: list[Envelope], *, lanes: Iterable[int] = (), instance: str | None = None) -> int:
        """Put events at the end of their lanes, unless they are processed or parked already. Reschedule `lanes` too.

        Returns how many became dead letters at once, as a possible duplicate or for a conflicting id.
        """
        with self.changing([*lanes, *(envelope.lane for envelope in envelopes)], instance) as connection:
            dead = self._insert(connection, envelopes)
            return dead + self._insert(connection, self._conflicts(connection, envelopes), _CONFLICTING_ID)

    def set_aside(self, envelopes: list[Envelope], reason: Reason, instance: str | None) -> int:
        """Make dead letters that hold no key, of those that are not processed or parked already. Returns how many."""
        with self.changing([envelope.lane for envelope in envelopes], instance) as connection:
            return self._insert(connection, envelopes, reason)

    def fail(
        self,
        envelope: Envelope,
        failure: Failure,
        *,
        parked: bool,
        instance: str | None = None,
        only_if: Callable[[Connection], bool] | None = None,
    ) -> bool:
        """Store a failure, and park its event unless it is `parked`. Returns False if `only_if` has prevented that."""
        text, dead = self._store.text, failure.wait is None
        with self.changing([envelope.lane], instance) as connection:
            if only_if and not only_if(connection):
                return False
            if not parked and (conflicts := self._conflicts(connection, [envelope])):  # it failed before its claim
                self._insert(connection, conflicts, _CONFLICTING_ID)
                return True
            if not parked:
                self._insert(connection, [envelope])
            self.remove_processed(connection, [envelope])  # by another member, after this one lost the partition
            self._store.run(
                connection,
                _FAIL,
                consumer=self._consumer,
                source=envelope.source,
                id=envelope.id,
                from_kafka=None if parked else envelope.pack(),
                state="dead" if dead else "retrying",
                holds=failure.holds and not (dead and envelope.scheduled_for),  # a dead run does not stop the next
                attempts=failure.attempts,
                wait=failure.wait,
                error_class=self._store.name(failure.error_class),
                error=text(failure.error, LONGEST_ERROR),
                traceback=text(failure.traceback, LONGEST_TRACEBACK),
                frames_hash=failure.frames_hash,
            )
        return True

    def known_by_header(self, envelopes: list[Envelope]) -> set[int]:
        """The offsets of those that were handled or parked while their topic's `id` header was not yet ignored."""
        named = [unpack(it.topic, it.partition, it.offset, it.key, it.pack()) for it in envelopes]
        values = {"digests": [it.digest for it in named], "times": [it.event_time for it in named]}
        return {named[n].offset for (n,) in self._store.rows(_KNOWN_BY_HEADER, **self._identities(named), **values)}

    def to_be_called(self, partition: PartitionName, partitions_in_topic: int, before: datetime) -> list[Any]:
        """The partition's waiting and retrying rows whose events are from before that time."""
        place = {"topic": partition[0], "number": partition[1], "partitions": partitions_in_topic}
        return self._store.rows(_TO_BE_CALLED, consumer=self._consumer, **place, before=before)

    def give_up(self, rows: list[Any], reason: Reason, instance: str) -> None:
        """Make dead letters that hold no key, of some of the rows that `to_be_called` gave."""
        names = {"sources": [row.source for row in rows], "ids": [row.event_id for row in rows]}
        with self.changing([row.lane for row in rows], instance) as connection:
            self._store.run(connection, _GIVE_UP, consumer=self._consumer, **names, **reason._asdict())

    def reschedule(self, lanes: Iterable[int]) -> None:
        """Work out again when each of these lanes is due."""
        with self.changing(lanes):
            pass

    def postpone(self, envelopes: list[Envelope], seconds: float) -> None:
        with self.changing(envelope.lane for envelope in envelopes) as connection:
            self._store.run(connection, _POSTPONE, **self._identities(envelopes), seconds=seconds)

    def remove(self, connection: Connection, envelopes: list[Envelope]) -> None:
        self._store.run(connection, _REMOVE, **self._identities(envelopes))

    def remove_processed(self, connection: Connection, envelopes: list[Envelope]) -> None:
        self._store.run(connection, _REMOVE_PROCESSED, **self._identities(envelopes))

    def size(self) -> ParkedSize:
        with self._store.statements() as rows:
            found = Counter({(topic, number): size for topic, number, size in rows(_SIZE, consumer=self._consumer)})
            return ParkedSize(found, rows(_PARTITIONS, consumer=self._consumer)[0][0])

    def _identities(self, envelopes: list[Envelope]) -> dict[str, object]:
        sources, ids = [each.source for each in envelopes], [each.id for each in envelopes]
        return {"consumer": self._consumer, "sources": sources, "ids": ids}

    def _conflicts(self, connection: Connection, envelopes: list[Envelope]) -> list[Envelope]:
        """Those whose id another message has taken, each under an identity that includes its content."""
        if not (named := [each for each in envelopes if each.digest is not None]):
            return []
        found = self._store.run(connection, _CONFLICTS, **self._identities(named), digests=[it.digest for it in named])
        return [replace(named[n], source=f"{named[n].source}:{named[n].digest}") for (n,) in found]

    def _insert(self, connection: Connection, envelopes: list[Envelope], reason: Reason | None = None) -> int:
        if not envelopes:
            return 0
        parked = self._store.run(
            connection,
            _PARK,
            **self._identities(envelopes),
            **(reason or _OLDER_THAN_PRUNED)._asdict(),
            is_set_aside=reason is not None,
            lanes=[each.lane for each in envelopes],
            topics=[each.topic for each in envelopes],
            partitions=[each.partition for each in envelopes],
            offsets=[each.offset for each in envelopes],
            keys=[each.key for each in envelopes],
            types=[self._store.name(each.type) for each in envelopes],
            times=[each.event_time for each in envelopes],
            deadlines=[each.deadline for each in envelopes],
            digests=[each.digest for each in envelopes],
            messages=[each.pack() for each in envelopes],
        )
        return sum(row.state == "dead" for row in parked)
