"""Ask Kafka how far behind each consumer is. That works whether or not the consumer is running."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import confluent_kafka
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, TopicPartition

from outbox.kafka import clients
from outbox.monitoring.snapshot import NOT_ASKED, ConsumerState, Snapshot
from outbox.settings import Settings

PATIENCE_SECONDS = 3.0
GROUPS_AT_ONCE = 16
# Only each partition's first message is wanted.
_FRUGAL = {"queued.min.messages": 1, "max.partition.fetch.bytes": 65_536}

Place = tuple[str, int]  # a topic and a partition


def measure(snapshot: Snapshot, settings: Settings) -> None:
    """Fill in the lags, or why there are none."""
    snapshot.kafka_error = unreachable(settings) if settings.bootstrap_servers else None
    if snapshot.kafka_error or not settings.bootstrap_servers:
        for consumer in snapshot.consumers:
            consumer.lag_error = snapshot.kafka_error or NOT_ASKED
        return
    with ThreadPoolExecutor(GROUPS_AT_ONCE, "outbox-lag") as pool:
        list(pool.map(partial(_measure, settings, snapshot.at.timestamp()), snapshot.consumers))


def unreachable(settings: Settings) -> str | None:
    """Why no broker answers, or None if one does. Any answer will do, even a refusal to describe the topic."""
    with closing(clients.offset_reader(settings, "outbox-onlooker")) as client:
        try:
            client.list_topics("__consumer_offsets", timeout=PATIENCE_SECONDS)
        except KafkaException as error:
            return str(error.args[0].str())
    return None


def _measure(settings: Settings, now: float, consumer: ConsumerState) -> None:
    with closing(clients.offset_reader(settings, consumer.name, **_FRUGAL)) as client:
        group = _Group(client)
        try:
            lag, oldest = group.backlog(consumer.topics)
        except KafkaException as error:
            consumer.lag_error = error.args[0].str()
            return
    consumer.lag, consumer.lag_seconds, consumer.lag_error = lag, max(0, now - (oldest or now)), group.gap
    consumer.oldest_waiting_seconds = max(consumer.parked_seconds, consumer.lag_seconds)


class _Group:
    def __init__(self, client: confluent_kafka.Consumer) -> None:
        self._client, self._deadline = client, time.monotonic() + PATIENCE_SECONDS
        self.gap: str | None = None  # why the answer is only a lower bound

    def backlog(self, topics: list[str]) -> tuple[int, float | None]:
        """The messages above the committed offsets, and the earliest time among each partition's first."""
        places = [(topic, number) for topic in topics for number in self._partitions(topic)]
        if not places:
            return 0, None
        committed = _offsets(self._client.committed([TopicPartition(*place) for place in places], self._left()))
        lows, highs = self._marks(places, OFFSET_BEGINNING), self._marks(places, OFFSET_END)
        starts = {place: at for place in places if (at := max(committed[place], lows[place])) < highs[place]}
        times = self._first_times(starts)
        return sum(highs[place] - starts[place] for place in times), min(filter(None, times.values()), default=None)

    def _partitions(self, topic: str) -> list[int]:
        found = self._client.list_topics(topic, timeout=self._left()).topics[topic]
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            self.gap = f"topic {topic}: {found.error.str()}"
        return list(found.partitions)

    def _marks(self, places: list[Place], end: int) -> dict[Place, int]:
        asked = [TopicPartition(*place, end) for place in places]
        return _offsets(self._client.offsets_for_times(asked, self._left()))

    def _first_times(self, starts: dict[Place, int]) -> dict[Place, float]:
        """A partition is left out if all that it has above the offset is transaction markers, which nobody handles."""
        times: dict[Place, float] = {}
        unheard = set(starts)
        self._client.assign([TopicPartition(*place, offset) for place, offset in starts.items()])
        while unheard:
            message = self._client.poll(self._left())
            if message is None:
                break
            if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                raise KafkaException(error)
            if (place := (str(message.topic()), message.partition() or 0)) in unheard:
                unheard.remove(place)
                self._client.pause([TopicPartition(*place)])
                if not error:
                    times[place] = max(message.timestamp()[1], 0) / 1000
        if unheard:
            self.gap = f"Kafka has not returned a message of {len(unheard)} partitions in time"
        return times | dict.fromkeys(unheard, 0)

    def _left(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)


def _offsets(partitions: list[TopicPartition]) -> dict[Place, int]:
    for partition in partitions:
        if partition.error:
            raise KafkaException(partition.error)
    return {(partition.topic, partition.partition): partition.offset for partition in partitions}
