"""The offsets that consumers commit to Kafka. The real position is in the database.

They serve lag tools and deliberate rewinds. After a restore they are also the only record of how far the consumer had
come, which keeps it from repeating external calls, and of what it had been told to skip. The metadata carries the rest
of that record.
"""

import re
from typing import NamedTuple

from confluent_kafka import TopicPartition

MOST_SKIPS = 50  # the latest. A broker takes 4 kB of metadata by default

_NUMBER = r"\d{1,19}"
_METADATA = re.compile(
    rf"outbox first=({_NUMBER}) next=({_NUMBER}) furthest=({_NUMBER}) revision=({_NUMBER})"
    rf"(?: generation=({_NUMBER}) sought=({_NUMBER}))?(?: skipped=((?:{_NUMBER}-{_NUMBER},?)+))?(?: name=([\w.-]+))?",
    re.ASCII,
)


class Commit(NamedTuple):
    offset: int
    first_offset: int | None = None  # where the consumer began. None if no consumer of ours has set the offset
    furthest: int = 0  # that the offset had been before the consumer last went back by itself
    revision: int = 0  # of the stored position
    generation: int = 0  # the same, which rises with each seek
    sought_offset: int = 0  # where the last seek went
    skipped: tuple[range, ...] = ()
    name: str | None = None  # that the process ran under, if a rename has made that differ from the group's

    def is_stale(self, generation: int, stale_offset: int | None) -> bool:
        """Whether it is from before the last seek of a position that has these two values."""
        return self.offset == stale_offset if self.first_offset is None else self.generation < generation

    def for_kafka(self, topic: str, partition: int) -> TopicPartition:
        words = [f"outbox first={self.first_offset} next={self.offset} furthest={self.furthest}"]
        words.append(f"revision={self.revision}")
        if self.generation:
            words.append(f"generation={self.generation} sought={self.sought_offset}")
        if self.skipped:
            words.append("skipped=" + ",".join(f"{it.start}-{it.stop}" for it in self.skipped))
        if self.name:
            words.append(f"name={self.name}")
        return TopicPartition(topic, partition, self.offset, " ".join(words))


def read_commit(committed: TopicPartition) -> Commit | None:
    """Some tools keep the metadata when they move an offset, so it is ours only if it repeats the offset."""
    if committed.offset < 0:
        return None
    ours = _METADATA.match(committed.metadata or "")
    if not ours or int(ours[2]) != committed.offset:
        return Commit(committed.offset)
    first, _, furthest, revision, generation, sought = (int(number or 0) for number in ours.groups()[:6])
    skipped = tuple(range(int(start), int(stop)) for start, stop in re.findall(r"(\d+)-(\d+)", ours[7] or ""))
    return Commit(committed.offset, first, furthest, revision, generation, sought, skipped, ours[8])
