"""Each partition's unfinished events, and how the partitions share the buffer. No I/O and no locks."""

from collections import Counter, OrderedDict
from collections.abc import Collection

from outbox.consumers.scheduling.delivery import Delivery
from outbox.consumers.scheduling.ranges import Rerun

PartitionName = tuple[str, int]  # a topic and a partition's number


class Partition:
    """Each time that a partition's position is loaded there is a new object, and the one before is `revoked`."""

    def __init__(self, topic: str, number: int) -> None:
        self.topic, self.number = topic, number
        self.name: PartitionName = topic, number
        self.revoked = False
        self.paused = False  # the buffer is full
        self.is_stopped = False  # an operator has paused its topic, so none of its events is fetched or retried
        self.is_at_cap = False  # it has parked its share of max_parked_bytes, so its new events wait
        self.instance: str | None = None  # of the database, when the position was loaded
        # The numbers that only an earlier topic of this name had. Partition 0 runs the events that they parked.
        self.adopted = range(0)
        self.rerun: Rerun | None = None
        self.weight = 0  # of `unfinished`
        # The lane of each offset that has come from Kafka, and is neither processed nor parked yet.
        self.unfinished = OrderedDict[int, int]()
        self.retries = Counter[int]()  # how many events of each lane have been loaded from the parked table
        self.external_retries = 0  # how many of those have ended that were for @external handlers
        self.crashes: dict[int, int] = {}  # by offset: the calls that earlier owners began and never ended
        # After an unclean stop, the crash detector writes down this many calls, until this time.
        self.tracked_calls, self.tracked_until = 0, 0.0

    def begin(self, delivery: Delivery) -> None:
        if delivery.parked:
            self.retries[delivery.envelope.lane] += 1
        else:
            self.unfinished[delivery.envelope.offset] = delivery.envelope.lane
            self.weight += delivery.weight

    def finish(self, delivery: Delivery) -> None:
        if delivery.parked:
            if (left := self.retries.pop(delivery.envelope.lane) - 1) > 0:
                self.retries[delivery.envelope.lane] = left
            self.external_retries += not delivery.handler.is_transactional
        else:
            del self.unfinished[delivery.envelope.offset]
            self.weight -= delivery.weight

    def first_unfinished(self) -> int | None:
        """The position cannot pass this offset. Messages are added once each, in the order of their offsets."""
        return next(iter(self.unfinished), None)


def overfull(partitions: Collection[Partition], buffer_bytes: float) -> list[Partition]:
    """The partitions to pause: once the buffer is full, those that have at least an equal share of it."""
    if sum(partition.weight for partition in partitions) < buffer_bytes:
        return []
    share = _share(partitions, buffer_bytes)
    return [partition for partition in partitions if not partition.paused and partition.weight >= share]


def drained(partitions: Collection[Partition], buffer_bytes: float) -> list[Partition]:
    """The partitions to resume."""
    share = _share(partitions, buffer_bytes)
    return [partition for partition in partitions if partition.paused and partition.weight <= share / 2]


def _share(partitions: Collection[Partition], buffer_bytes: float) -> float:
    return buffer_bytes / max(1, sum(1 for partition in partitions if partition.weight))
