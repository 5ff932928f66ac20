"""How far a consumer has come in a partition, judged from its stored position, its group's offset and the log."""

from dataclasses import dataclass

from confluent_kafka import TopicPartition

from outbox.incidents import IncidentKind
from outbox.kafka.commits import read_commit


@dataclass(frozen=True)
class ConsumerOffsets:
    reached: int  # the database has the effects of everything below this
    passed: int  # the lower of that and the group's offset. The consumer goes back by itself for anything above it.


def consumer_offsets(stored: int | None, committed: TopicPartition) -> ConsumerOffsets | None:
    """None if the consumer has never read the partition.

    A consumer's commits carry the offset at which it began. If they do and it has no stored position, the database
    has lost that, and the effects with it.
    """
    if stored is None and (commit := read_commit(committed)):
        stored = commit.first_offset
    known = [it for it in (stored, committed.offset) if it is not None and it >= 0]
    return ConsumerOffsets(known[0], min(known)) if known else None


@dataclass(frozen=True)
class PartitionOffsets:
    start: int
    end: int
    consumer: ConsumerOffsets | None
    is_recreated: bool = False  # the topic is not the one in which the position was stored

    @property
    def resumes_at(self) -> int:
        """If the log has been truncated or replaced, any of it may be new to the consumer."""
        if self.consumer is None or self.is_recreated or self.consumer.reached > self.end:
            return self.start
        return max(self.start, self.consumer.passed)

    def loss(self) -> tuple[IncidentKind, int, int] | None:
        """The kind, first offset and last offset of the incident that the consumer will find when it next reads."""
        if self.consumer is None:
            return None
        reached = self.consumer.reached
        if self.is_recreated:
            return IncidentKind.TOPIC_RECREATED, 0, reached - 1
        if reached > self.end:
            return IncidentKind.LOG_TRUNCATED, self.end, reached - 1
        return (IncidentKind.REMOVED, reached, self.start - 1) if reached < self.start else None
