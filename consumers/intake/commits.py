"""The offsets that we commit to Kafka. The database has the real position, and these serve lag tools and rewinds."""

import re
from typing import NamedTuple

from confluent_kafka import TopicPartition

from outbox.consumers.scheduling.offsets import PartitionName
from outbox.consumers.storage.positions import Position

_METADATA = re.compile(r"outbox first=(\d{1,19}) next=(\d{1,19})")


class Commit(NamedTuple):
    offset: int
    first_offset: int | None  # where the consumer began. None if something else than a consumer of ours set the offset


def commit_of(partition: PartitionName, position: Position) -> TopicPartition:
    metadata = f"outbox first={position.first_offset} next={position.next_offset}"
    return TopicPartition(*partition, position.next_offset, metadata)


def read_commit(committed: TopicPartition) -> Commit | None:
    """Some tools keep the metadata when they move an offset, so it is ours only if it repeats the offset."""
    if committed.offset < 0:
        return None
    ours = _METADATA.match(committed.metadata or "")
    return Commit(committed.offset, int(ours[1]) if ours and int(ours[2]) == committed.offset else None)
