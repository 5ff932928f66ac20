"""The offsets that consumers commit to Kafka, for lag tools and rewinds. The real position is in the database."""

import re
from typing import NamedTuple

from confluent_kafka import TopicPartition

_METADATA = re.compile(r"outbox first=(\d{1,19}) next=(\d{1,19})")


class Commit(NamedTuple):
    offset: int
    first_offset: int | None  # where the consumer began. None if something else than a consumer of ours set the offset


def commit_of(topic: str, partition: int, offset: int, first_offset: int) -> TopicPartition:
    return TopicPartition(topic, partition, offset, f"outbox first={first_offset} next={offset}")


def read_commit(committed: TopicPartition) -> Commit | None:
    """Some tools keep the metadata when they move an offset, so it is ours only if it repeats the offset."""
    if committed.offset < 0:
        return None
    ours = _METADATA.match(committed.metadata or "")
    return Commit(committed.offset, int(ours[1]) if ours and int(ours[2]) == committed.offset else None)
