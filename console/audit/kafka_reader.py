"""What the audit asks Kafka. Whatever goes unanswered raises `Unreadable`, so that it cannot pass for an answer."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]

from outbox.console.audit.context import AuditTuning
from outbox.consumers.messages.envelope import Envelope, opened
from outbox.errors import OutboxError
from outbox.kafka import clients
from outbox.kafka.topics import list_offsets
from outbox.settings import Settings

POLL_SECONDS = 0.2
_BUFFER = {"queued.max.messages.kbytes": 16_384, "fetch.max.bytes": 16_000_000}


class Unreadable(OutboxError):
    """Kafka did not answer, or refused."""


@dataclass(frozen=True)
class Policy:
    """What a topic's settings let Kafka remove. A limit is None if there is none."""

    compacts: bool
    retention_ms: int | None
    retention_bytes: int | None
    tombstone_ms: int


class KafkaReader:
    def __init__(self, settings: Settings, timeout: float, tuning: AuditTuning) -> None:
        self._settings, self._timeout, self._tuning = settings, timeout, tuning
        self._admin = clients.client(AdminClient, settings, defaults={"client.id": "outbox-audit"}, fixed={})
        self._reader = clients.offset_reader(settings, "outbox-audit", **_BUFFER)

    def close(self) -> None:
        self._reader.close()

    def reach(self) -> None:
        try:
            with _asking("No broker answers"):
                self._admin.list_topics(timeout=self._timeout)
        finally:
            self._admin.poll(0)  # logs the reason, such as a refused login

    def partitions(self, topic: str) -> list[int]:
        """The list is empty only if Kafka says that there is no such topic."""
        with _asking("Kafka does not describe the topic"):
            found = self._reader.list_topics(topic, timeout=self._timeout).topics[topic]
            if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise KafkaException(found.error)
            return sorted(found.partitions)

    def policy(self, topic: str) -> Policy:
        with _asking("Kafka does not tell the topic's settings, so retention cannot be told from loss"):
            resource = ConfigResource(ResourceType.TOPIC, topic)
            found = self._admin.describe_configs([resource], request_timeout=self._timeout)[resource].result()
        cleanup = found["cleanup.policy"].value
        limits = [int(found[name].value) for name in ("retention.ms", "retention.bytes")]
        by_age, by_size = (limit if limit >= 0 and "delete" in cleanup else None for limit in limits)
        return Policy("compact" in cleanup, by_age, by_size, int(found["delete.retention.ms"].value))

    def starts(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self._offsets(topic, partitions, OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def ends(self, topic: str, partitions: Iterable[int]) -> dict[int, int]:
        return self._offsets(topic, partitions, OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def first_after(self, topic: str, partitions: Iterable[int], micros: int) -> dict[int, int]:
        """Partitions that have nothing so late are left out."""
        found = self._offsets(topic, partitions, OffsetSpec.for_timestamp(max(0, micros // 1000)))
        return {number: offset for number, offset in found.items() if offset >= 0}

    def _offsets(self, topic: str, partitions: Iterable[int], spec: Any) -> dict[int, int]:
        if not (asked := {TopicPartition(topic, number): spec for number in partitions}):
            return {}
        with _asking("Kafka does not tell the topic's offsets"):
            # Another producer's open transaction must not make the log look shorter than it is.
            answers = list_offsets(self._admin, asked, self._timeout)
            return {each.partition: answer.result().offset for each, answer in answers.items()}

    def committed(self, group: str, topic: str, partitions: Iterable[int]) -> list[TopicPartition]:
        if not (asked := [TopicPartition(topic, number) for number in partitions]):
            return []
        with (
            _asking("Kafka does not tell the group's offsets"),
            closing(clients.offset_reader(self._settings, group)) as it,
        ):
            found = it.committed(asked, timeout=self._timeout)
            if errors := [each.error for each in found if each.error]:
                raise KafkaException(errors[0])
        return found

    def read(self, topic: str, spans: dict[int, range]) -> Iterator[list[Envelope]]:
        """Every message at those offsets that a consumer would get, each partition's in order."""
        left = {number: span for number, span in spans.items() if span}
        with _asking("The topic cannot be read"):
            self._reader.assign([TopicPartition(topic, number, span.start) for number, span in left.items()])
            positions, heard_at = {number: span.start for number, span in left.items()}, time.monotonic()
            while left:
                if (first := self._reader.poll(POLL_SECONDS)) is not None:
                    yield self._page(first, left, positions, topic in self._settings.ignore_id_header)
                    if finished := [number for number, span in left.items() if positions[number] >= span.stop]:
                        self._reader.incremental_unassign([TopicPartition(topic, number) for number in finished])
                        left = {number: span for number, span in left.items() if number not in finished}
                    heard_at = time.monotonic()
                elif time.monotonic() - heard_at > self._timeout:
                    number = min(left)
                    raise Unreadable(
                        f"Partition {number} gives nothing from offset {positions[number]} on, and ends at "
                        f"{left[number].stop}. Its broker is down, or a producer has left a transaction open"
                    )

    def _page(
        self, first: Any, spans: dict[int, range], positions: dict[int, int], ignore_id_header: bool
    ) -> list[Envelope]:
        """It never waits, so what has arrived is checked even if the rest cannot be read."""
        page, size = _within([first], spans, positions, ignore_id_header), 0
        per_poll = self._tuning.poll_messages
        for _ in range(self._tuning.page_messages // per_poll):
            messages = self._reader.consume(per_poll, 0)
            found = _within(messages, spans, positions, ignore_id_header)
            page += found
            size += sum(it.size for it in found)
            if len(messages) < per_poll or size > self._tuning.page_bytes:
                break
        return page


def _within(
    messages: list[Any], spans: dict[int, range], positions: dict[int, int], ignore_id_header: bool
) -> list[Envelope]:
    found = []
    for message in messages:
        error, number, offset = message.error(), message.partition(), message.offset()
        if error and error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        if number not in spans:
            continue
        if offset < positions[number]:
            raise Unreadable(f"Partition {number} was truncated or replaced during the audit. Run it again")
        positions[number] = offset if error else offset + 1
        if not error and offset < spans[number].stop:
            found.append(opened(message, ignore_id_header=ignore_id_header))
    return found


@contextmanager
def _asking(complaint: str) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise Unreadable(f"{complaint}: {error.args[0].str().rstrip('.')}") from None
