"""What the relay has to know of a Kafka topic before it can send there. No I/O."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import confluent_kafka

from outbox import wire
from outbox.settings import Settings

Partitioner = Callable[[bytes, int], int]  # from a key and the number of partitions to the key's partition

_PARTITIONERS: dict[str, Partitioner] = {
    "murmur2": confluent_kafka.murmur2,
    "consistent": confluent_kafka.consistent,
    "fnv1a": confluent_kafka.fnv1a,
}


def chosen_partitioner(settings: Settings) -> Partitioner:
    """librdkafka takes the property under either name. Its `_random` forms differ only for events with no key."""
    name = settings.kafka.get("topic.partitioner") or settings.kafka.get("partitioner", "murmur2")
    return _PARTITIONERS[str(name).removesuffix("_random")]


class Partitioning:
    """Which partition each key goes to, and which it went to before partitions were added.

    `old_ends` has an entry for each earlier number of partitions: the offset at which each of those partitions ended
    when the relay stopped using that number.
    """

    def __init__(self, partitioner: Partitioner, partitions: int, old_ends: Sequence[Sequence[int]] = ()) -> None:
        self.partitioner, self.partitions = partitioner, partitions
        self._old_places = [
            [end and wire.moved_from([wire.OldPlace(number, end, len(ends))]) for number, end in enumerate(ends)]
            for ends in old_ends
        ]

    def has_changed(self) -> bool:
        return bool(self._old_places)

    def moved_from(self, key: bytes, partition: int) -> bytes:
        """The header that tells consumers where this key's earlier events are. Empty if they are all in `partition`."""
        return b",".join(
            [
                place
                for places in self._old_places
                if (old := self.partitioner(key, len(places))) != partition and (place := places[old])
            ]
        )


class Destination(NamedTuple):
    partitioning: Partitioning
    is_fenced: bool  # it is written in Kafka transactions, so that a deposed relay cannot write there
    batch_bytes: int  # the largest batch to send, which is within the topic's max.message.bytes
    max_message_bytes: int  # that limit, or else the one by which record() accepts events
    leaderless: frozenset[int] = frozenset()  # the partitions on which a transaction would only stall
