"""Find what the tables hold of a key, and which of its events an erasure would cut short. It changes nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage.store import Store
from outbox.monitoring.subscriptions import matches

_NOW = "SELECT clock_timestamp()"

# This reads the whole table: an index on the key would make every record() slower.
_EVENTS = """
SELECT e.id::text, e.type, sent.kafka_partition, sent.kafka_offset, CASE
    WHEN request.withdrawn OR held.state IN ('discarded', 'expired') THEN 'abandoned'
    WHEN sent.stamp IS NOT NULL THEN 'sent'
    WHEN held.state = 'dead' THEN 'dead'
    WHEN held.state = 'waiting' THEN 'held'
    WHEN e.due_at > now() THEN 'scheduled'
    ELSE 'pending'
END AS state, ARRAY(
    SELECT ARRAY[consumer, it.type] FROM {schema}.subscriptions AS it
    WHERE topic = e.topic AND sent.stamp IS NOT NULL AND request.event_id IS NULL AND NOT EXISTS (
        SELECT FROM {schema}.processed_events WHERE event_id = e.id::text AND consumer = it.consumer
        UNION ALL
        SELECT FROM {schema}.parked WHERE event_id = e.id::text AND consumer = it.consumer
        UNION ALL
        SELECT FROM {schema}.positions
        WHERE (consumer, topic, kafka_partition) = (it.consumer, e.topic, sent.kafka_partition)
          AND next_offset > sent.kafka_offset
    )
) AS unread_by
FROM {schema}.events AS e
LEFT JOIN {schema}.held ON held.event_id = e.id
LEFT JOIN {schema}.cancellations AS request ON request.event_id = e.id::text
LEFT JOIN LATERAL (SELECT * FROM {schema}.sent_as(e.id) LIMIT 1) AS sent ON true
WHERE e.topic = %(topic)s AND e.key = %(key)s::bytea
ORDER BY e.recorded_at, e.id"""


_PARKED = """
SELECT event_id, consumer, type, state FROM {schema}.parked
WHERE topic = %(topic)s AND key = %(key)s::bytea AND parked_at <= %(up_to)s ORDER BY place"""


@dataclass(frozen=True)
class Unfinished:
    """An event that the relay has yet to publish, or that one consumer has yet to handle."""

    id: str
    type: str
    consumer: str | None  # None for the relay
    state: str  # the relay's scheduled, pending, held or dead; a consumer's unhandled, waiting, retrying or dead


@dataclass(frozen=True)
class Erasure:
    topic: str
    up_to: datetime  # messages of the key that have no row here count as erased if they are no later than this
    events: int  # that were recorded in this database, and are not yet pruned
    published: int  # of those. Kafka has them until its own retention or compaction removes them
    parked: int  # the copies that consumers have set aside, in any state
    unfinished: tuple[Unfinished, ...]
    is_done: bool = False  # False after a dry run, or if it was not confirmed


class Found(NamedTuple):
    erasure: Erasure
    key: bytes
    lane: int
    event_ids: list[str]
    parked_ids: list[str]


def find(store: Store, topic: str, key: bytes) -> Found:
    """The time is read first, so each of our events that had been parked by then is among those that are found."""
    with store.statements() as rows:
        [(up_to,)] = rows(_NOW)
        events = rows(_EVENTS, topic=topic, key=key)
        parked = rows(_PARKED, topic=topic, key=key, up_to=up_to)
    published = sum(event.state == "sent" for event in events)
    erasure = Erasure(topic, up_to, len(events), published, len(parked), tuple(_unfinished(events, parked)))
    lane = Envelope(topic, 0, 0, key, 0, {}, None).lane
    return Found(erasure, key, lane, [it.id for it in events], [it.event_id for it in parked])


def _unfinished(events: list[Any], parked: list[Any]) -> Iterator[Unfinished]:
    for row in parked:
        if row.state not in ("discarded", "expired"):
            yield Unfinished(row.event_id, row.type, row.consumer, row.state)
    for event in events:
        if event.state not in ("sent", "abandoned"):
            yield Unfinished(event.id, event.type, None, event.state)
        for consumer in sorted({name for name, pattern in event.unread_by if matches(pattern, event.type)}):
            yield Unfinished(event.id, event.type, consumer, "unhandled")
