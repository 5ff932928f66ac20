"""One topic as the audit has read it. Its messages are in the scratch file, and what is known of its shape is here."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from outbox import wire
from outbox.console.audit.kafka_reader import KafkaReader, Policy
from outbox.console.audit.scratch import SECOND, Scratch, short
from outbox.consumers.messages.envelope import Envelope

CLOCK_SKEW = 300 * SECOND  # allowed between PostgreSQL's clock and the one that timed a message
_FRAMING = 100  # the most that a broker adds to a message, headers aside, in a batch of its own

_FIRST_SENT = "SELECT part, min(place) FROM sent WHERE topic = :topic GROUP BY part"


@dataclass
class PartitionLog:
    start: int
    end: int
    read_from: int
    shrank: bool = False  # while it was being read
    count: int = 0
    size: int = 0  # no less than the bytes that those messages take on the broker
    # These two times come only from a relay's messages, because other producers may set any timestamp.
    oldest_at: int | None = None
    whole_since: int = 0  # the time of the first message after the last offset that has none
    is_after_gap: bool = False


class TopicLog:
    def __init__(self, kafka: KafkaReader, scratch: Scratch, topic: str, numbers: list[int]) -> None:
        self._kafka, self._scratch, self.topic = kafka, scratch, topic
        starts, ends = kafka.starts(topic, numbers), kafka.ends(topic, numbers)
        self.partitions = {number: PartitionLog(starts[number], ends[number], ends[number]) for number in numbers}
        scratch.forget_messages()

    @cached_property
    def policy(self) -> Policy:
        """Asked for only when something is gone, so that a healthy audit needs no right to it."""
        return self._kafka.policy(self.topic)

    def unread_since(self, since: int) -> dict[int, range]:
        """The offsets still to be read to have every message from that time on, and every sent event's place."""
        firsts = self._kafka.first_after(self.topic, self.partitions, since) if since else None
        sent = dict(self._scratch.run(_FIRST_SENT, topic=self.topic)) if since else {}
        spans = {}
        for number, it in self.partitions.items():
            wanted = 0 if firsts is None else min(firsts.get(number, it.end), sent.get(number, it.end))
            spans[number] = range(max(wanted, it.start), it.read_from)
        return spans

    def read(self, spans: dict[int, range]) -> Iterator[list[Envelope]]:
        """Copy the messages to the scratch file, and yield them."""
        expected = {number: span.start for number, span in spans.items()}
        for envelopes in self._kafka.read(self.topic, spans):
            self._scratch.insert("messages", [self._note(it, expected) for it in envelopes])
            yield envelopes
        self._scratch.run("CREATE INDEX IF NOT EXISTS messages_by_id ON messages (id, part, place)")
        for number, start in self._kafka.starts(self.topic, spans).items():
            it = self.partitions[number]
            it.shrank |= start > it.start
            it.start, it.read_from = start, min(it.read_from, spans[number].start)

    def look_back(self, time: int) -> bool:
        """Read whatever earlier messages could be of an event recorded at that time. False if there were none."""
        if all(it.read_from <= it.start for it in self.partitions.values()):
            return False
        return sum(map(len, self.read(self.unread_since(max(0, time - CLOCK_SKEW))))) > 0

    def has_grown(self, number: int) -> bool:
        return number in self._grown

    @cached_property
    def _grown(self) -> set[int]:
        ends = self._kafka.ends(self.topic, self.partitions)
        return {number for number, end in ends.items() if end > self.partitions[number].end}

    def _note(self, envelope: Envelope, expected: dict[int, int]) -> tuple[object, ...]:
        """Add the message to what is known of its partition, and return its row."""
        number, offset, headers = envelope.partition, envelope.offset, envelope.headers or {}
        it = self.partitions[number]
        it.count += 1
        it.size += envelope.size + _FRAMING + wire.FRAMING_PER_HEADER * len(headers)
        it.is_after_gap |= offset > expected[number]
        expected[number] = offset + 1
        if sequence := headers.get(wire.SEQUENCE):
            time = envelope.timestamp * 1000
            if it.oldest_at is None or time < it.oldest_at:
                it.oldest_at = time
            if it.is_after_gap:
                it.whole_since, it.is_after_gap = max(it.whole_since, time), False
        old_count = max(place.partitions for place in envelope.moved_from) if envelope.moved_from else 0
        moved_from = headers[wire.MOVED_FROM] if old_count else None
        return envelope.id, number, offset, short(envelope.key), _stamp(sequence), moved_from, old_count


def _stamp(given: bytes | None) -> int | None:
    """Another producer's `ce_sequence` can be any text."""
    return stamp if given and given.isdigit() and len(given) <= 19 and (stamp := int(given)) < 1 << 63 else None
