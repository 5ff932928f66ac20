"""Ask Kafka how far behind each consumer is. That works whether or not the consumer is running."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import confluent_kafka
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from outbox.kafka import clients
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


def measure(snapshot: Snapshot, settings: Settings, patience: float = PATIENCE_SECONDS) -> None:
    """Fill in the lags, or why there are none, and add the incidents that the offsets show and no consumer has met."""
    snapshot.kafka_error = unreachable(settings, patience) if settings.bootstrap_servers else None
    if snapshot.kafka_error or not settings.bootstrap_servers:
        for consumer in snapshot.consumers:
            consumer.lag_error = snapshot.kafka_error or NOT_ASKED
        return
    with ThreadPoolExecutor(GROUPS_AT_ONCE, "outbox-lag") as pool:
        list(pool.map(partial(_measure, settings, patience, snapshot.at.timestamp()), snapshot.consumers))


def unreachable(settings: Settings, patience: float = PATIENCE_SECONDS) -> str | None:
    """Why no broker answers, or None if one does. Any answer will do, even a refusal to describe the topic."""
    with closing(clients.offset_reader(settings, "outbox-offset-reader")) as client:
        try:
            client.list_topics("__consumer_offsets", timeout=patience)
        except KafkaException as error:
            return str(error.args[0].str())
    return None


def _measure(settings: Settings, patience: float, now: float, consumer: ConsumerState) -> None:
    with closing(clients.offset_reader(settings, consumer.name, **_FETCH_LITTLE)) as client:
        group = _Group(client, settings, patience)
        try:
            partitions = group.offsets(consumer)
            lag, oldest = group.backlog(partitions)
        except KafkaException as error:
            consumer.lag_error = error.args[0].str()
            return
    consumer.lag, consumer.lag_seconds, consumer.lag_error = lag, max(0, now - (oldest or now)), group.shortfall
    consumer.oldest_waiting_seconds = max(consumer.parked_seconds, consumer.lag_seconds)
    recorded = {(it.topic, it.partition, it.kind, it.first_offset) for it in consumer.incidents}
    for (topic, number), offsets in partitions.items():
        if (loss := offsets.loss()) and (topic, number, *loss[:2]) not in recorded:
            consumer.incidents.append(Incident(consumer.name, topic, number, *loss))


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
        return deleted | {
            it: PartitionOffsets(starts[it], ends[it], consumer_offsets(stored.get(it), committed[it]), it in recreated)
            for it in places
        }

    def backlog(self, partitions: dict[Place, PartitionOffsets]) -> tuple[int, float | None]:
        """The messages that are still to be read, and the earliest time among each partition's first."""
        starts = {place: it.resumes_at for place, it in partitions.items() if it.resumes_at < it.end}
        times = self._first_times(starts)
        lag = sum(partitions[place].end - starts[place] for place in times)
        return lag, min(filter(None, times.values()), default=None)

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


def _by_place(partitions: list[TopicPartition]) -> dict[Place, TopicPartition]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return {(partition.topic, partition.partition): partition for partition in partitions}
