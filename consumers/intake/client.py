"""The Kafka client that is a member of the consumer's group, and the messages that it gives."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from outbox.consumers.intake.logs import PATIENCE_SECONDS
from outbox.consumers.messages.envelope import Envelope, opened
from outbox.consumers.scheduling.partitions import PartitionName
from outbox.kafka import clients
from outbox.kafka.commits import Commit, read_commit
from outbox.pacing import LogThrottle
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

MESSAGES_PER_TURN = 25

_DEFAULTS = {
    "client.id": "outbox-consumer",
    "group.protocol": "classic",
    "fetch.wait.max.ms": 100,  # a resumed partition is fetched only once the fetch in progress has ended
    "fetch.queue.backoff.ms": 10,
    "queued.max.messages.kbytes": 8192,  # one queue serves all topics, so a long one would delay the quiet ones
}
# The newer protocol refuses these, and leaves both matters to the broker.
_CLASSIC = {
    "partition.assignment.strategy": "cooperative-sticky",
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 1000,
}
_FIXED = {
    "auto.offset.reset": "earliest",
    "enable.auto.commit": False,  # it would never commit a lower offset than before, which a rewind needs
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,  # which tells how far the transaction markers after the last message reach
    "check.crcs": True,
}
# The client would carry on past the messages that it cannot read.
_UNREADABLE = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}

OnCommit = Callable[[KafkaError | None, list[TopicPartition]], None]


def group_member(consumer: str, settings: Settings, on_commit: OnCommit) -> confluent_kafka.Consumer:
    defaults = _DEFAULTS | (_CLASSIC if settings.kafka.get("group.protocol", "classic") == "classic" else {})
    fixed = _FIXED | {"group.id": consumer, "on_commit": on_commit}
    return clients.client(confluent_kafka.Consumer, settings, defaults=defaults, fixed=fixed)


def group_commits(
    client: confluent_kafka.Consumer, names: Iterable[PartitionName], seconds: float = PATIENCE_SECONDS
) -> dict[PartitionName, Commit | None]:
    """A partition that Kafka does not answer for is left out."""
    committed = client.committed([TopicPartition(*name) for name in names], seconds)
    return {(it.topic, it.partition): read_commit(it) for it in committed if not it.error}


class MessageReader:
    def __init__(self, consumer: str, ignore_id_header: Collection[str]) -> None:
        self._consumer, self._ignore_id_header = consumer, frozenset(ignore_id_header)
        self._throttle = LogThrottle(3600)

    def read(self, messages: list[Message]) -> tuple[dict[PartitionName, list[Envelope]], dict[PartitionName, int]]:
        """The envelopes of each partition, and the offset that is to come next in each. It empties `messages`."""
        envelopes: dict[PartitionName, list[Envelope]] = defaultdict(list)
        ends = {}
        messages.reverse()
        while messages:
            # A message keeps the objects that it makes for its headers. Dropped at once, they set off no collection.
            message = messages.pop()
            if messages and len(messages) % MESSAGES_PER_TURN == 0:
                time.sleep(0)  # a worker needs the GIL several times for each statement, and would wait 5 ms each time
            if (error := message.error()) is None:
                it = opened(message, ignore_id_header=message.topic() in self._ignore_id_header)
                it.leader_epoch = message.leader_epoch()
                envelopes[name := (it.topic, it.partition)].append(it)
                ends[name] = it.offset + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                ends[str(message.topic()), message.partition() or 0] = message.offset() or 0
            elif error.fatal() or error.code() in _UNREADABLE:
                raise KafkaException(error)
            elif self._throttle.allows(error.str()):
                log.warning("Consumer %r is waiting: %s", self._consumer, error.str())
        return envelopes, ends
