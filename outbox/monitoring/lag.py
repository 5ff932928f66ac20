"""Ask Kafka how far behind each consumer is. That works whether or not the consumer is running."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import confluent_kafka
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from outbox.kafka import clients
from outbox.kafka.commits import read_commit
from outbox.kafka.topics import topic_id
from outbox.monitoring.incidents import Incident
from outbox.monitoring.offsets import ConsumerOffsets, PartitionOffsets, consumer_offsets
from outbox.monitoring.snapshot import NOT_ASKED, ConsumerState, Position, Snapshot
from outbox.settings import Settings

PATIENCE_SECONDS = 3.0
GROUPS_AT_ONCE = 16
# A lag's age is that of each partition's first unread message, so the client need fetch no further.
_FETCH_LITTLE = {"queued.min.messages": 1, "max.partition.fetch.bytes": 65_536}

Place = tuple[str, int]  # a topic and a partition


@dataclass(frozen=True)
class Lag:
    messages: dict[str, int] | None = None  # by topic
    seconds: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    losses: tuple[Incident, ...] = ()  # that the offsets show


@dataclass(frozen=True)
class Lags:
    """Kafka's part of a snapshot. It can take seconds to get, so the dashboard adds it to later snapshots too."""

    kafka_error: str | None
    by_consumer: dict[str, Lag]

    def added_to(self, snapshot: Snapshot) -> Snapshot:
        """A copy, for a snapshot that others share."""
        copy = replace(snapshot, consumers=[replace(it) for it in snapshot.consumers])
        self.add_to(copy)
        return copy

    def add_to(self, snapshot: Snapshot) -> None:
        snapshot.kafka_error = self.kafka_error
        for consumer in snapshot.consumers:
            lag = self.by_consumer.get(consumer.name, Lag())
            consumer.lag_by_topic, consumer.lag_error = lag.messages or {}, lag.error
            if lag.messages is not None:
                ages = [age for topic, age in lag.seconds.items() if not consumer.is_paused_on(topic)]
                consumer.lag, consumer.lag_seconds = sum(lag.messages.values()), max([0, *ages])
            consumer.oldest_waiting_seconds = max(consumer.parked_seconds, consumer.lag_seconds or 0)
            recorded = set(map(_place_and_kind, consumer.incidents))
            consumer.incidents = consumer.incidents + [it for it in lag.losses if _place_and_kind(it) not in recorded]


def measure(snapshot: Snapshot, settings: Settings, patience: float = PATIENCE_SECONDS) -> None:
    """Fill in the lags, or why there are none, and add the incidents that the offsets show and no consumer has met."""
    ask(snapshot, settings, patience).add_to(snapshot)


def ask(snapshot: Snapshot, settings: Settings, patience: float = PATIENCE_SECONDS) -> Lags:
    names = [it.name for it in snapshot.consumers]
    error = unreachable(settings, patience) if settings.bootstrap_servers else None
    if error or not settings.bootstrap_servers:
        return Lags(error, dict.fromkeys(names, Lag(error=error or NOT_ASKED)))
    with ThreadPoolExecutor(GROUPS_AT_ONCE, "outbox-lag") as pool:
        lags = pool.map(partial(_lag, settings, patience, snapshot.at.timestamp()), snapshot.consumers)
        return Lags(None, dict(zip(names, lags, strict=True)))


def unreachable(settings: Settings, patience: float = PATIENCE_SECONDS) -> str | None:
    """Why no broker answers, or None if one does. Any answer will do, even a refusal to describe the topic."""
    with closing(clients.offset_reader(settings, "outbox-offset-reader")) as client:
        try:
            client.list_topics("__consumer_offsets", timeout=patience)
        except KafkaException as error:
            return str(error.args[0].str())
    return None


def _lag(settings: Settings, patience: float, now: float, consumer: ConsumerState) -> Lag:
    with closing(clients.offset_reader(settings, consumer.name, **_FETCH_LITTLE)) as client:
        group = _Group(client, settings, patience)
        try:
            partitions = group.offsets(consumer)
            messages, oldest = group.backlog(partitions)
        except KafkaException as error:
            return Lag(error=error.args[0].str())
    losses = (
        Incident(consumer.name, topic, number, *loss, present_name=consumer.present_name)
        for (topic, number), it in partitions.items()
        if (loss := it.loss())
    )
    return Lag(messages, {topic: now - at for topic, at in oldest.items()}, group.shortfall, tuple(losses))


def _place_and_kind(it: Incident) -> tuple[object, ...]:
    return it.topic, it.partition, it.kind, it.first_offset


class _Group:
    def __init__(self, client: confluent_kafka.Consumer, settings: Settings, patience: float) -> None:
        self._client, self._settings, self._deadline = client, settings, time.monotonic() + patience
        self.shortfall: str | None = None  # why the answer is only a lower bound

    def offsets(self, consumer: ConsumerState) -> dict[Place, PartitionOffsets]:
        numbers = {topic: self._partitions(topic) for topic in consumer.topics}
        places = [(topic, number) for topic in numbers for number in numbers[topic] or ()]
        stored = {(it.topic, it.partition): it.next_offset for it in consumer.positions}
        deleted = {
            place: PartitionOffsets(0, 0, ConsumerOffsets(offset, offset))
            for place, offset in stored.items()
            if numbers[place[0]] == []
        }
        if not places:
            return deleted
        committed = _by_place(self._client.committed([TopicPartition(*place) for place in places], self._left()))
        starts, ends = self._bounds(places, OFFSET_BEGINNING), self._bounds(places, OFFSET_END)
        # Kafka deletes a group's offsets with their topic, so a topic that still has them is the same one.
        in_doubt = [
            it for it in consumer.positions if (at := committed.get((it.topic, it.partition))) and at.offset < 0
        ]
        recreated = self._recreated([it for it in in_doubt if it.topic_id])
        committed |= _without_stale(consumer.positions, committed)
        return deleted | {
            it: PartitionOffsets(starts[it], ends[it], consumer_offsets(stored.get(it), committed[it]), it in recreated)
            for it in places
        }

    def backlog(self, partitions: dict[Place, PartitionOffsets]) -> tuple[dict[str, int], dict[str, float]]:
        """By topic: the messages that are still to be read, and the earliest time among each partition's first."""
        starts = {place: it.resumes_at for place, it in partitions.items() if it.resumes_at < it.end}
        messages: dict[str, int] = {}
        oldest: dict[str, float] = {}
        for place, at in self._first_times(starts).items():
            topic = place[0]
            messages[topic] = messages.get(topic, 0) + partitions[place].end - starts[place]
            if at:
                oldest[topic] = min(oldest.get(topic, at), at)
        return messages, oldest

    def _partitions(self, topic: str) -> list[int] | None:
        """Empty if there is no such topic, and None if Kafka does not say."""
        found = self._client.list_topics(topic, timeout=self._left()).topics[topic]
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            self.shortfall = f"topic {topic}: {found.error.str()}"
            return list(found.partitions) or None
        return list(found.partitions)

    def _recreated(self, positions: list[Position]) -> set[Place]:
        if not positions:
            return set()
        admin = clients.client(AdminClient, self._settings, defaults={"client.id": "outbox-lag"}, fixed={})
        ids = {topic: topic_id(admin, topic, self._left()) for topic in {it.topic for it in positions}}
        return {(it.topic, it.partition) for it in positions if ids[it.topic] not in (None, it.topic_id)}

    def _bounds(self, places: list[Place], end: int) -> dict[Place, int]:
        answers = self._client.offsets_for_times([TopicPartition(*place, end) for place in places], self._left())
        return {place: it.offset for place, it in _by_place(answers).items()}

    def _first_times(self, starts: dict[Place, int]) -> dict[Place, float]:
        """A partition is left out if all that it has above the offset is transaction markers, which nobody handles."""
        times: dict[Place, float] = {}
        unanswered = set(starts)
        self._client.assign([TopicPartition(*place, offset) for place, offset in starts.items()])
        while unanswered:
            message = self._client.poll(self._left())
            if message is None:
                break
            if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if (place := (str(message.topic()), message.partition() or 0)) in unanswered:
                unanswered.remove(place)
                self._client.pause([TopicPartition(*place)])
                if not error:
                    times[place] = max(message.timestamp()[1], 0) / 1000
        if unanswered:
            self.shortfall = f"Kafka has not returned a message of {len(unanswered)} partitions in time"
        return times | dict.fromkeys(unanswered, 0)

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)


def _without_stale(positions: list[Position], committed: dict[Place, TopicPartition]) -> dict[Place, TopicPartition]:
    """The consumer ignores a commit from before its last seek, so such a partition is given as one with no commit."""
    return {
        place: TopicPartition(*place)
        for it in positions
        if (place := (it.topic, it.partition)) in committed
        and (commit := read_commit(committed[place]))
        and commit.is_stale(it.generation, it.stale_offset)
    }


def _by_place(partitions: list[TopicPartition]) -> dict[Place, TopicPartition]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return {(partition.topic, partition.partition): partition for partition in partitions}
