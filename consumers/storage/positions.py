"""Where a consumer goes on reading each partition. It is stored beside the effects, and goes back with them."""

from datetime import datetime
from typing import Any, NamedTuple

from outbox.consumers.messages.envelope import Envelope, storable
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.scheduling.ranges import Ranges, Rerun
from outbox.consumers.storage.store import as_json
from outbox.db.database import Rows
from outbox.kafka.commits import MOST_SKIPS, Commit
from outbox.monitoring.heartbeat import SILENT_AFTER
from outbox.wire import OldPlace

_DATABASE = """
SELECT {schema}.current_origin() AS origin, now(),
       (SELECT pruned_up_to FROM {schema}.consumers WHERE name = %(consumer)s AND isfinite(pruned_up_to)),
       (SELECT min(began_at) FROM {schema}.positions WHERE consumer = %(consumer)s) AS began_at,
       (SELECT max(since) FROM {schema}.subscriptions WHERE consumer = %(consumer)s) AS subscribed_at"""

_LOAD = """
SELECT topic, kafka_partition, next_offset, first_offset, reread_until, group_offset, revision, topic_id,
       sample_offsets, sample_fingerprints, read_back_offset, awaited,
       generation, sought_offset, sought_at, stale_offset, again_from, again_until, again_at,
       ARRAY(SELECT ARRAY[lower(it), upper(it)] FROM unnest(skipped) AS it) AS skipped
FROM {schema}.positions WHERE consumer = %(consumer)s AND topic = ANY (%(topics)s::text[])"""

_HIGHEST_PARTITION = """
SELECT greatest(
    (SELECT max(kafka_partition) FROM {schema}.positions WHERE consumer = %(consumer)s AND topic = %(topic)s),
    (SELECT max(kafka_partition) FROM {schema}.parked_keys WHERE consumer = %(consumer)s AND topic = %(topic)s),
    0
)"""

# The relay begins to use a new partition within a few seconds of when consumers do.
_HAS_GROWN = """
SELECT NOT EXISTS (
    SELECT FROM {schema}.positions AS last JOIN {schema}.positions AS first USING (consumer, topic)
    WHERE (consumer, topic, first.kafka_partition, last.kafka_partition) = (%(consumer)s, %(topic)s, 0, %(last)s)
      AND last.began_at <= greatest(first.began_at, %(since)s::timestamptz - interval '1 minute')
)"""

# A process of the release that stored no positions lists no routes in its heartbeat, and owns its partitions under a
# name that no heartbeat has.
_READ_WITHOUT_POSITIONS = """
SELECT kafka_partition FROM {schema}.partition_owners
WHERE consumer = %(consumer)s AND topic = %(topic)s AND NOT EXISTS (SELECT FROM {schema}.processes WHERE name = owner)
  AND EXISTS (
    SELECT FROM {schema}.processes WHERE consumer = %(consumer)s AND report -> 'routes' IS NULL
      AND NOT stopped AND seen_at > now() - %(silence)s * interval '1 second'
  )"""

# A position that was worked out before a seek must not undo it.
_TAKE = """
INSERT INTO {schema}.positions AS stored (
    consumer, topic, kafka_partition, next_offset, first_offset, reread_until, group_offset, revision, topic_id,
    sample_offsets, sample_fingerprints, read_back_offset, owner,
    generation, sought_offset, sought_at, stale_offset, skipped, again_from, again_until, again_at
)
SELECT %(consumer)s, * FROM json_to_recordset(%(given)s::json) AS given (
    topic text, kafka_partition integer, next_offset bigint, first_offset bigint, reread_until bigint,
    group_offset bigint, revision bigint, topic_id text, sample_offsets bigint[], sample_fingerprints bigint[],
    read_back_offset bigint, owner text, generation bigint, sought_offset bigint, sought_at timestamptz,
    stale_offset bigint, skipped int8multirange, again_from bigint, again_until bigint, again_at timestamptz
)
ORDER BY topic, kafka_partition
ON CONFLICT (consumer, topic, kafka_partition) DO UPDATE
SET next_offset = excluded.next_offset, first_offset = excluded.first_offset, reread_until = excluded.reread_until,
    group_offset = excluded.group_offset, topic_id = excluded.topic_id, sample_offsets = excluded.sample_offsets,
    sample_fingerprints = excluded.sample_fingerprints, owner = excluded.owner,
    read_back_offset = excluded.read_back_offset, awaited = NULL, waiting_since = NULL, waiting_seen_at = NULL,
    revision = greatest(stored.revision, excluded.revision), generation = excluded.generation,
    sought_offset = excluded.sought_offset, sought_at = excluded.sought_at, stale_offset = excluded.stale_offset,
    skipped = excluded.skipped, again_from = excluded.again_from, again_until = excluded.again_until,
    again_at = excluded.again_at
WHERE stored.generation <= excluded.generation
RETURNING topic, kafka_partition"""

# A row that is below what its owner last stored has been put back from a backup.
_ADVANCE = """
WITH ours AS MATERIALIZED (
    SELECT given.* FROM json_to_recordset(%(given)s::json) AS given (
        topic text, kafka_partition integer, next_offset bigint, sample_offsets bigint[], sample_fingerprints bigint[],
        revision bigint, read_back_offset bigint, awaited bigint[], stale_offset bigint, owner text, last_stored bigint
    )
    JOIN {schema}.positions AS stored USING (topic, kafka_partition, owner)
    WHERE stored.consumer = %(consumer)s AND stored.next_offset >= given.last_stored
), advanced AS (
    UPDATE {schema}.positions AS stored
    SET next_offset = ours.next_offset, sample_offsets = ours.sample_offsets,
        sample_fingerprints = ours.sample_fingerprints, revision = greatest(stored.revision, ours.revision),
        read_back_offset = ours.read_back_offset, awaited = ours.awaited, stale_offset = ours.stale_offset,
        waiting_since = CASE
            WHEN ours.awaited = stored.awaited THEN stored.waiting_since WHEN ours.awaited IS NOT NULL THEN now()
        END,
        waiting_seen_at = CASE WHEN ours.awaited IS NOT NULL THEN now() END
    FROM ours
    WHERE (stored.consumer, stored.topic, stored.kafka_partition, stored.owner)
        = (%(consumer)s, ours.topic, ours.kafka_partition, ours.owner)
      AND (
        (stored.next_offset, stored.revision, stored.sample_offsets, stored.read_back_offset)
            IS DISTINCT FROM (ours.next_offset, ours.revision, ours.sample_offsets, ours.read_back_offset)
        OR coalesce(stored.awaited, ours.awaited) IS NOT NULL
        OR stored.stale_offset IS DISTINCT FROM ours.stale_offset
      )
)
SELECT topic, kafka_partition FROM ours"""

_LOST_EVENTS = "SELECT {schema}.lost_events(%(ids)s::uuid[], %(times)s::timestamptz[], %(instances)s::text[])::text"


class Sample(NamedTuple):
    """A message that was read. If Kafka has another at that offset, the log is not the one that we were reading."""

    offset: int
    fingerprint: int


class Position(NamedTuple):
    """A row of the positions table, whose migration describes each field."""

    next_offset: int
    first_offset: int
    reread_until: int = 0
    group_offset: int = 0
    revision: int = 0
    topic_id: str | None = None
    samples: tuple[Sample, ...] = ()  # the oldest first
    read_back_offset: int | None = None
    awaited: OldPlace | None = None
    generation: int = 0
    sought_offset: int | None = None
    sought_at: datetime | None = None
    stale_offset: int | None = None
    skipped: Ranges = ()
    rerun: Rerun | None = None

    @property
    def finished_below(self) -> int:
        """Unlike `next_offset`, it stays below the events that are still to be read back."""
        return self.next_offset if self.read_back_offset is None else min(self.next_offset, self.read_back_offset)

    def commit(self, name: str | None = None) -> Commit:
        seek = self.generation, self.sought_offset or 0, self.skipped[-MOST_SKIPS:]
        return Commit(self.next_offset, self.first_offset, self.group_offset, self.revision, *seek, name)


class Advance(NamedTuple):
    partition: PartitionName
    owner: str
    position: Position
    last_stored: int


class DatabaseState(NamedTuple):
    origin: str  # the ce_origin of the events that it publishes now: its id, a dot, and its instance
    now: datetime
    pruned_up_to: datetime | None  # the consumer may have forgotten any event whose time is not after this
    began_at: datetime | None  # when the consumer first stored a position
    subscribed_at: datetime | None  # when it last gained a handler

    @property
    def instance(self) -> str:
        """It changes with each restart, failover or restore, after any of which commits may be missing."""
        return self.origin.partition(".")[2]


def database_state(rows: Rows, consumer: str) -> DatabaseState:
    return DatabaseState(*rows(_DATABASE, consumer=consumer)[0])


def load(rows: Rows, consumer: str, topics: list[str]) -> dict[PartitionName, Position]:
    return {(row.topic, row.kafka_partition): _position(row) for row in rows(_LOAD, consumer=consumer, topics=topics)}


def highest_partition(rows: Rows, consumer: str, topic: str) -> int:
    """That the consumer has ever read, in this topic or in an earlier one of the same name."""
    return int(rows(_HIGHEST_PARTITION, consumer=consumer, topic=topic)[0][0])


def has_grown(rows: Rows, consumer: str, topic: str, partitions: int, since: datetime) -> bool:
    """Whether the topic may have gained partitions since that time, judged by when the consumer began on its last."""
    return bool(rows(_HAS_GROWN, consumer=consumer, topic=topic, last=partitions - 1, since=since)[0][0])


def read_without_positions(rows: Rows, consumer: str, topic: str) -> set[PartitionName]:
    """The partitions that a live process reads without storing a position."""
    found = rows(_READ_WITHOUT_POSITIONS, consumer=consumer, topic=topic, silence=SILENT_AFTER)
    return {(topic, number) for (number,) in found}


def take(rows: Rows, consumer: str, owner: str, positions: dict[PartitionName, Position]) -> set[PartitionName]:
    """Store them over anything but a later seek, and return those that it has. Only `owner` can then advance them."""
    given = as_json([_columns(name, owner, it) for name, it in positions.items()])
    return {(topic, number) for topic, number in rows(_TAKE, consumer=consumer, given=given)}


def advance(rows: Rows, consumer: str, advances: list[Advance]) -> set[PartitionName]:
    """Returns the partitions whose rows are still their owners', and as those left them."""
    given = [_columns(it.partition, it.owner, it.position) | {"last_stored": it.last_stored} for it in advances]
    return {(topic, number) for topic, number in rows(_ADVANCE, consumer=consumer, given=as_json(given))}


def lost_events(rows: Rows, envelopes: list[Envelope]) -> set[str]:
    """Of some events that this database published before it last restarted, the ids of those that it has lost."""
    ids, times = [it.id for it in envelopes], [it.time for it in envelopes]
    instances = [storable(it.origin.partition(b".")[2]) for it in envelopes]
    return {found for (found,) in rows(_LOST_EVENTS, ids=ids, times=times, instances=instances)}


def _position(row: Any) -> Position:
    samples = tuple(map(Sample, row.sample_offsets, row.sample_fingerprints))
    offsets = row.next_offset, row.first_offset, row.reread_until, row.group_offset
    awaited = OldPlace(*row.awaited) if row.awaited else None
    seek = row.generation, row.sought_offset, row.sought_at, row.stale_offset
    skipped = tuple(range(start, stop) for start, stop in row.skipped)
    rerun = Rerun(range(row.again_from, row.again_until), row.again_at) if row.again_at else None
    return Position(*offsets, row.revision, row.topic_id, samples, row.read_back_offset, awaited, *seek, skipped, rerun)


def _columns(partition: PartitionName, owner: str, position: Position) -> dict[str, object]:
    rerun = position.rerun
    return position._replace(samples=(), rerun=None)._asdict() | {
        "skipped": "{" + ",".join(f"[{it.start},{it.stop})" for it in position.skipped) + "}",
        "again_from": rerun and rerun.offsets.start,
        "again_until": rerun and rerun.offsets.stop,
        "again_at": rerun and rerun.asked_at,
        "topic": partition[0],
        "kafka_partition": partition[1],
        "sample_offsets": [sample.offset for sample in position.samples],
        "sample_fingerprints": [sample.fingerprint for sample in position.samples],
        "owner": owner,
    }
