"""The offsets that consumers commit to Kafka. The real position is in the database.

They serve lag tools and deliberate rewinds. After a restore they are also the only record of how far the consumer had
come, which keeps it from repeating external calls. The metadata carries the rest of that record.
"""

import re
from typing import NamedTuple

from confluent_kafka import TopicPartition

_METADATA = re.compile(r"outbox first=(\d{1,19}) next=(\d{1,19}) furthest=(\d{1,19}) revision=(\d{1,19})")


class Commit(NamedTuple):
    offset: int
    first_offset: int | None = None  # where the consumer began. None if no consumer of ours has set the offset
    furthest: int = 0  # that the offset had been before the consumer last went back by itself
    revision: int = 0  # of the stored position

    def for_kafka(self, topic: str, partition: int) -> TopicPartition:
        metadata = (
            f"outbox first={self.first_offset} next={self.offset} furthest={self.furthest} revision={self.revision}"
        )
        return TopicPartition(topic, partition, self.offset, metadata)


def read_commit(committed: TopicPartition) -> Commit | None:
    """Some tools keep the metadata when they move an offset, so it is ours only if it repeats the offset."""
    if committed.offset < 0:
        return None
    ours = _METADATA.match(committed.metadata or "")
    if ours and int(ours[2]) == committed.offset:
        return Commit(committed.offset, int(ours[1]), int(ours[3]), int(ours[4]))
    return Commit(committed.offset)
