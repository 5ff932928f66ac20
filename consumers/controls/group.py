"""A consumer's topic and group in Kafka, as a seek needs them. It never joins the group."""

import time
from collections.abc import Collection, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from outbox.consumers.controls.moves import Standing
from outbox.consumers.intake.client import MessageReader, group_commits
from outbox.consumers.intake.logs import PATIENCE_SECONDS, LogInspector
from outbox.consumers.messages.envelope import Envelope
from outbox.consumers.storage import positions
from outbox.consumers.storage.positions import Sample
from outbox.consumers.storage.store import Store
from outbox.errors import OutboxError
from outbox.kafka import clients
from outbox.kafka.commits import Commit
from outbox.settings import Settings

SILENCE_SECONDS = 15.0
MESSAGES_PER_PAGE = 1000


class GroupTopic:
    """Partitions are given by their numbers."""

    def __init__(self, consumer: str, topic: str, settings: Settings) -> None:
        self.consumer, self.topic, self._settings = consumer, topic, settings
        self._inspector = LogInspector(consumer, settings)
        self._reader = clients.offset_reader(settings, consumer)

    @contextmanager
    def opened(self) -> Iterator[None]:
        with closing(self._inspector), closing(self._reader):
            try:
                yield
            except KafkaException as error:
                raise OutboxError(f"Error from Kafka: {error.args[0].str()}. Nothing has changed.") from None

    def partition_count(self) -> int:
        found = self._reader.list_topics(self.topic, timeout=SILENCE_SECONDS).topics[self.topic]
        if found.error:
            raise KafkaException(found.error)
        return len(found.partitions)

    def standings(self, store: Store, numbers: Collection[int]) -> dict[int, Standing]:
        names = [(self.topic, number) for number in numbers]
        commits = group_commits(self._reader, names, SILENCE_SECONDS)  # first, for the reason that loading.py gives
        stored = positions.load(store.rows, self.consumer, [self.topic])
        logs = self._inspector.inspect({name: stored[name].samples if name in stored else () for name in commits})
        self._require(numbers, [number for _, number in logs])
        return {name[1]: Standing(stored.get(name), commits[name], logs[name]) for name in names}

    def offsets_at(self, standings: dict[int, Standing], instant: datetime) -> dict[int, int]:
        found = self._inspector.offsets_at({(self.topic, number): it.log for number, it in standings.items()}, instant)
        self._require(standings, [number for _, number in found])
        return {number: offset for (_, number), offset in found.items()}

    def samples_at(self, offsets: dict[int, int]) -> dict[int, Sample]:
        found = self._inspector.fetch({(self.topic, number): it for number, it in offsets.items()}) if offsets else {}
        return {number: sample for (_, number), sample in found.items() if sample}

    def pages(self, number: int, offsets: range) -> Generator[list[Envelope], None, None]:
        reader, name = MessageReader(self.consumer, self._settings.ignore_id_header), (self.topic, number)
        reached, heard_at = offsets.start, time.monotonic()
        self._reader.assign([TopicPartition(*name, reached)])
        try:
            while reached < offsets.stop:
                envelopes, ends = reader.read(self._reader.consume(MESSAGES_PER_PAGE, 0.05))
                if name in ends:
                    yield [it for it in envelopes[name] if it.offset in offsets]
                    reached, heard_at = ends[name], time.monotonic()
                elif time.monotonic() - heard_at > SILENCE_SECONDS:
                    self._require([number], [])
        finally:
            self._reader.unassign()

    def offer(self, commits: dict[int, Commit]) -> None:
        """Kafka takes these only while the group is empty. Otherwise its members commit the same when they load."""
        admin = clients.client(AdminClient, self._settings, defaults={"client.id": "outbox-seek"}, fixed={})
        offsets = [commit.for_kafka(self.topic, number) for number, commit in commits.items()]
        request = ConsumerGroupTopicPartitions(self.consumer, offsets)
        with suppress(KafkaException):
            admin.alter_consumer_group_offsets([request], request_timeout=PATIENCE_SECONDS)[self.consumer].result()

    def _require(self, asked: Collection[int], answered: Collection[int]) -> None:
        if missing := set(asked).difference(answered):
            raise OutboxError(
                f"Kafka does not answer for partition {min(missing)} of {self.topic}. Nothing has changed. "
                "Try again, or run `outbox doctor`."
            )
