"""Ask Kafka whether each partition's log is still the one that the consumer has been reading.

Offsets alone cannot tell. A broker that has lost a log's end, or a topic that was made again, gives the same offsets to
other messages. So we keep a few samples of what we have read, and fetch them again with a client of our own.

A client cannot go on with a topic that was made again. The new topic's leader epochs start from 0, and librdkafka
ignores an epoch below the one that it has cached. The broker then refuses each of its fetches, and it reports nothing.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from outbox.consumers.messages.envelope import Envelope, opened
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.consumers.storage.positions import Sample
from outbox.kafka import clients, topics
from outbox.settings import Settings

PATIENCE_SECONDS = 3.0
# Only one message is wanted, and new events wait for the answer.
_ONE_MESSAGE = {
    "queued.min.messages": 1,
    "max.partition.fetch.bytes": 65_536,
    "fetch.queue.backoff.ms": 1,
    "fetch.wait.max.ms": 1,
    "fetch.min.bytes": 1,
}


class LogState(NamedTuple):
    start: int
    end: int
    partitions: int = 1  # of its topic
    topic_id: str | None = None  # None if Kafka does not say
    has_lost_sample: bool = False
    has_absent_sample: bool = False  # its offset is in the log, with no message
    intact_through: int | None = None  # the offset of the newest sample that is still there


def sample_of(envelope: Envelope) -> Sample:
    return Sample(envelope.offset, envelope.fingerprint())


def with_sample(samples: Iterable[Sample], new: Sample) -> tuple[Sample, ...]:
    """Keep one sample for each doubling of the distance from the newest, so a loss of n messages rereads a few n."""
    ordered = sorted({sample.offset: sample for sample in (*samples, new)}.values())
    oldest_at_distance = {(ordered[-1].offset - sample.offset).bit_length(): sample for sample in reversed(ordered)}
    return tuple(sorted(oldest_at_distance.values()))


class LogInspector:
    """A partition that does not answer is left out of each result, so that it holds up no other."""

    def __init__(self, consumer: str, settings: Settings) -> None:
        self.recreated: set[str] = set()  # the topics whose ids we have seen change. The caller empties it
        self._topic_ids: dict[str, str] = {}
        # The user's own tuning of fetches is for the group's member, and here could outlast our patience.
        tuned = settings.model_copy(update={"kafka": settings.kafka | _ONE_MESSAGE})
        self._new_reader = partial(clients.offset_reader, tuned, consumer)
        self._reader = self._new_reader()
        self._admin = clients.client(AdminClient, settings, defaults={"client.id": "outbox-consumer"}, fixed={})

    def close(self) -> None:
        self._reader.close()
        del self._admin  # which is its only way to close

    def watch(self, subscribed: Iterable[str]) -> None:
        """Learn these topics' ids now, so that a change is noticed even in one that is first inspected after it."""
        with suppress(KafkaException):
            for topic in set(subscribed) - self._topic_ids.keys():
                self._describe(self._reader.list_topics(topic, timeout=PATIENCE_SECONDS), topic, [])

    def inspect(self, samples: Mapping[PartitionName, Sequence[Sample]]) -> dict[PartitionName, LogState]:
        logs: dict[PartitionName, LogState] = {}
        for topic in {topic for topic, _ in samples}:
            try:
                cluster = self._reader.list_topics(topic, timeout=PATIENCE_SECONDS)
            except KafkaException:  # no broker answers, and asking for each other topic would take as long
                break
            with suppress(KafkaException):
                logs |= self._describe(cluster, topic, [name for name in samples if name[0] == topic])
        unchecked = {name: [it for it in samples[name] if it.offset >= logs[name].start] for name in logs}
        for name, log in logs.items():
            if unchecked[name] and unchecked[name][-1].offset >= log.end:
                logs[name] = log._replace(has_lost_sample=True)
                unchecked[name] = [sample for sample in unchecked[name] if sample.offset < log.end]
        while asked := {name: left.pop() for name, left in unchecked.items() if left}:  # the newest first
            found = self.fetch({name: sample.offset for name, sample in asked.items()})
            for name, sample in asked.items():
                if name not in found:
                    del logs[name], unchecked[name]
                elif found[name] == sample:
                    logs[name], unchecked[name] = logs[name]._replace(intact_through=sample.offset), []
                elif found[name] is None:
                    logs[name] = logs[name]._replace(has_absent_sample=True)
                else:
                    logs[name] = logs[name]._replace(has_lost_sample=True)
        return logs

    def fetch(self, offsets: Mapping[PartitionName, int]) -> dict[PartitionName, Sample | None]:
        """The message at each of these offsets, or None where there is none."""
        return {
            name: sample_of(opened(it)) if not it.error() and it.offset() == offsets[name] else None
            for name, it in self._first_from(offsets).items()
        }

    def next_offsets(self, offsets: Mapping[PartitionName, int]) -> dict[PartitionName, int]:
        """The offset of the first message from each of these on, or where the readable log ends if there is none."""
        return {name: it.offset() or 0 for name, it in self._first_from(offsets).items()} if offsets else {}

    def offsets_at(self, logs: Mapping[PartitionName, LogState], instant: datetime) -> dict[PartitionName, int]:
        """The first message of each whose timestamp is not before that, or the end that the log was seen to have."""
        asked = [TopicPartition(*name, max(0, int(instant.timestamp() * 1000))) for name in logs]
        answers = self._reader.offsets_for_times(asked, PATIENCE_SECONDS) if asked else []
        found = {(it.topic, it.partition): it.offset for it in answers if not it.error}
        return {name: min(offset, logs[name].end) if offset >= 0 else logs[name].end for name, offset in found.items()}

    def partition_count(self, topic: str) -> int | None:
        with suppress(KafkaException):
            return len(self._reader.list_topics(topic, timeout=PATIENCE_SECONDS).topics[topic].partitions) or None
        return None

    def high_watermarks(self, names: Collection[PartitionName]) -> dict[PartitionName, int]:
        """Where these logs really end. A `LogState` ends before any Kafka transaction that is still open."""
        asked = {TopicPartition(*name): OffsetSpec.latest() for name in names}  # type: ignore[no-untyped-call]
        found = {}
        for it, answer in topics.list_offsets(self._admin, asked, PATIENCE_SECONDS).items():
            with suppress(KafkaException):
                found[it.topic, it.partition] = answer.result().offset
        return {name: offset for name, offset in found.items() if offset >= 0}

    def starts(self, names: Collection[PartitionName]) -> dict[PartitionName, int]:
        with suppress(KafkaException):
            return self._bounds(names, OFFSET_BEGINNING)
        return {}

    def _first_from(self, offsets: Mapping[PartitionName, int]) -> dict[PartitionName, Message]:
        """The first message from each of these offsets on, or the notice of the partition's end."""
        found: dict[PartitionName, Message] = {}
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._reader.incremental_assign([TopicPartition(*name, offset) for name, offset in offsets.items()])
        while len(found) < len(offsets) and (left := deadline - time.monotonic()) > 0:
            message = self._reader.poll(left)
            if message is None or ((error := message.error()) and error.code() != KafkaError._PARTITION_EOF):
                continue
            if (name := (str(message.topic()), message.partition() or 0)) in offsets and name not in found:
                found[name] = message
                self._reader.incremental_unassign([TopicPartition(*name)])
        if unanswered := offsets.keys() - found:
            self._reader.incremental_unassign([TopicPartition(*name) for name in unanswered])
        return found

    def _describe(self, cluster: Any, topic: str, names: list[PartitionName]) -> dict[PartitionName, LogState]:
        partitions = cluster.topics[topic].partitions
        led = [name for name in names if name[1] in partitions and partitions[name[1]].leader >= 0]
        # Only a controller is asked for a topic's id, and a cluster that names none would never answer.
        has_controller = cluster.controller_id in cluster.brokers
        topic_id = topics.topic_id(self._admin, topic, PATIENCE_SECONDS) if partitions and has_controller else None
        if topic_id and self._topic_ids.setdefault(topic, topic_id) != topic_id:
            self._topic_ids[topic] = topic_id
            self.recreated.add(topic)
            self._reader.close()
            self._reader = self._new_reader()
        starts, ends = self._bounds(led, OFFSET_BEGINNING), self._bounds(led, OFFSET_END)
        return {name: LogState(starts[name], ends[name], len(partitions), topic_id) for name in starts.keys() & ends}

    def _bounds(self, names: Collection[PartitionName], which: int) -> dict[PartitionName, int]:
        asked = [TopicPartition(*name, which) for name in names]
        answers = self._reader.offsets_for_times(asked, PATIENCE_SECONDS) if asked else []
        return {(it.topic, it.partition): it.offset for it in answers if not it.error and it.offset >= 0}
