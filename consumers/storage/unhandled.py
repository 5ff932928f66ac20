"""The events that a consumer has passed over, because it has no handler for their types."""

from datetime import datetime, timedelta
from typing import NamedTuple

from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.store import as_json
from outbox.db.database import Rows

LONGEST_DEPLOY = timedelta(days=1)  # a type that was first passed over longer ago than this is not read back

# Whether a type is new is a matter of its whole topic, so each partition's row takes the earliest time of them all.
_LOAD = """
SELECT topic, kafka_partition, type, first_offset, last_offset, events,
       min(first_event_at) OVER (PARTITION BY topic, type)
FROM {schema}.unhandled_types WHERE consumer = %(consumer)s AND topic = ANY (%(topics)s::text[])"""

_ADD = """
INSERT INTO {schema}.unhandled_types AS known
    (consumer, topic, kafka_partition, type, first_offset, last_offset, events, first_event_at)
SELECT %(consumer)s, %(topic)s, %(number)s, type, first_offset, last_offset, events, least(first_event_at, (
    SELECT min(first_event_at) FROM {schema}.unhandled_types
    WHERE consumer = %(consumer)s AND topic = %(topic)s AND type = given.type
))
FROM json_to_recordset(%(given)s::json)
    AS given (type text, first_offset bigint, last_offset bigint, events bigint, first_event_at timestamptz)
ON CONFLICT (consumer, topic, kafka_partition, type) DO UPDATE
SET first_offset = least(known.first_offset, excluded.first_offset),
    last_offset = greatest(known.last_offset, excluded.last_offset), events = known.events + excluded.events,
    first_event_at = least(known.first_event_at, excluded.first_event_at), last_seen_at = now()"""

_FORGET = """
DELETE FROM {schema}.unhandled_types
WHERE (consumer, topic, kafka_partition) = (%(consumer)s, %(topic)s, %(number)s) AND type = ANY (%(types)s::text[])"""


class PassedOver(NamedTuple):
    """The events of one type in one partition."""

    type: str
    first_offset: int
    last_offset: int
    events: int
    first_event_at: datetime


def load(rows: Rows, consumer: str, topics: list[str]) -> dict[PartitionName, list[PassedOver]]:
    found: dict[PartitionName, list[PassedOver]] = {}
    for topic, number, *rest in rows(_LOAD, consumer=consumer, topics=topics):
        found.setdefault((topic, number), []).append(PassedOver(*rest))
    return found


def add(rows: Rows, consumer: str, partition: PartitionName, more: list[PassedOver]) -> None:
    """Call it in the transaction that moves past these events. Each type may come once."""
    if more:
        given = as_json([each._asdict() for each in more])
        rows(_ADD, consumer=consumer, topic=partition[0], number=partition[1], given=given)


def forget(rows: Rows, consumer: str, partition: PartitionName, types: list[str]) -> None:
    if types:
        rows(_FORGET, consumer=consumer, topic=partition[0], number=partition[1], types=types)
