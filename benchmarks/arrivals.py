"""What has reached Kafka, and when by the broker's clock, which times every contender alike."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec
from tenacity import retry, retry_if_exception_type, stop_after_delay, wait_fixed

from benchmarks.events import NUMBER, Load
from benchmarks.stage import require
from tests.support.topics import Topics

PARTITIONS = 6
PATIENCE_SECONDS = 60
BROKER_TIME = {"message.timestamp.type": "LogAppendTime"}
COMPACTED = {"cleanup.policy": "compact", "min.compaction.lag.ms": "86400000"}  # every message stays to be checked
READER = {
    "group.id": "unused",
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "isolation.level": "read_committed",
    "fetch.wait.max.ms": 10,
    "fetch.queue.backoff.ms": 5,
}


class Span(NamedTuple):
    count: int
    first: float
    last: float
    headers: set[tuple[str, int]]  # names and the lengths of their values, in a sample of the messages

    @property
    def rate(self) -> float:
        return self.count / max(self.last - self.first, 0.001)


class Arrivals:
    """New topics for a load. They can be used for one run after another."""

    def __init__(self, servers: str, load: Load) -> None:
        self._servers, self._load, self._cluster = servers, load, Topics(servers)
        self._admin, width = self._cluster.admin, PARTITIONS if load.topics == 1 else 1
        self.topics = [self._cluster.create(width, BROKER_TIME) for _ in range(load.topics)]
        self._read_to = {(topic, number): 0 for topic in self.topics for number in range(width)}
        self._seen = bytearray(load.count)

    def count(self) -> int:
        """The offsets used since the last `read`. A Kafka transaction's marker takes one, as a message does."""
        return sum(self._ends().values()) - sum(self._read_to.values())

    def wait_for(self, count: int) -> None:
        """Asks seldom, because the contender needs the processor."""
        arrived, moved_at = 0, time.monotonic()
        while (now := self.count()) < count:
            if now > arrived:
                arrived, moved_at = now, time.monotonic()
            require(time.monotonic() - moved_at < PATIENCE_SECONDS, f"only {now:,} of {count:,} events arrived")
            time.sleep(0.2)

    def read(self, *, ordered: bool = True) -> Span:
        """Check the new messages' sizes and each key's order, and note their events. The contender has stopped."""
        seen, size, latest, times, count, headers = self._seen, self._load.size, {}, [], 0, set()
        for batch in self._batches():
            for message in batch:
                value, key = message.value(), (message.topic(), message.key())
                number = int(value[NUMBER])
                if len(value) != size or seen[number] or (ordered and latest.get(key, -1) > number):
                    require(False, f"event {number} arrived changed, twice or out of order")
                seen[number], latest[key] = 1, number
            stamps = [message.timestamp()[1] for message in batch]
            times += min(stamps), max(stamps)
            count += len(batch)
            headers |= {(name, len(value)) for name, value in batch[0].headers()}
        self._read_to = self._ends()
        return Span(count, min(times) / 1000, max(times) / 1000, headers)

    @contextmanager
    def compacted(self) -> Iterator[None]:
        """The topics are compacted for the length of the block. Kafka refuses to `clear` them meanwhile."""
        for topic in self.topics:
            self._cluster.alter(topic, COMPACTED)
        try:
            yield
        finally:
            for topic in self.topics:
                self._cluster.alter(topic, {"cleanup.policy": "delete"})

    def missing(self) -> int:
        return self._seen.count(0)

    def require_all(self) -> None:
        require(not self.missing(), f"{self.missing():,} events did not arrive")

    def clear(self) -> None:
        """Delete the messages, and start afresh."""
        self._read_to, self._seen = self._ends(), bytearray(self._load.count)
        for emptied in self._admin.delete_records(self._positions()).values():
            emptied.result(60)

    def finish(self) -> Span:
        """Check that the whole load has arrived once and in order, and clear the topics for the next run."""
        span = self.read()
        self.require_all()
        self.clear()
        return span

    def _positions(self) -> list[TopicPartition]:
        return [TopicPartition(*partition, offset) for partition, offset in self._read_to.items()]

    # A new partition has a leader a moment before that leader answers for it.
    @retry(retry=retry_if_exception_type(KafkaException), wait=wait_fixed(0.1), stop=stop_after_delay(60), reraise=True)
    def _ends(self) -> dict[tuple[str, int], int]:
        ends = self._admin.list_offsets({TopicPartition(*each): OffsetSpec.latest() for each in self._read_to})
        return {(each.topic, each.partition): end.result(60).offset for each, end in ends.items()}

    def _batches(self) -> Iterator[list[Message]]:
        """Reads to the end of each partition, since offsets do not say how many messages there are."""
        unread, heard_at = set(self._read_to), time.monotonic()
        with closing(Consumer({"bootstrap.servers": self._servers} | READER)) as reader:
            reader.assign(self._positions())
            while unread:
                require(time.monotonic() - heard_at < PATIENCE_SECONDS, "Kafka did not return the whole topic")
                batch = []
                for message in reader.consume(1000, 0.05):
                    if (error := message.error()) is None:
                        batch.append(message)
                    else:
                        require(error.code() == KafkaError._PARTITION_EOF, f"Kafka answered: {error.str()}")
                        unread.discard((message.topic(), message.partition()))
                if batch:
                    heard_at = time.monotonic()
                    yield batch
