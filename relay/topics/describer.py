"""The thread that asks Kafka about each topic that has events to send, and tells the buffer where and how to send them.

The relay chooses each key's partition itself, so added partitions take effect only when this thread says so. It first
lets everything in flight be confirmed, and stores where the old partitions end. From then on, the messages of each key
that has moved name the end of its old partition, and a consumer finishes that before it handles them.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass

from confluent_kafka import KafkaError, KafkaException

from outbox import backoff
from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.chunk import batch_bytes_within
from outbox.relay.buffer.destination import Destination, Partitioning, chosen_partitioner
from outbox.relay.publishing.producer import usual_route
from outbox.relay.state import LeadershipState
from outbox.relay.topics import partitionings
from outbox.relay.topics.cluster import Cluster, Description, TopicConfig
from outbox.relay.topics.partitionings import StoredPartitioning

log = logging.getLogger("outbox.relay")

CONFIG_TRIES = 4  # before a topic whose settings cannot be read is sent without them
CONFIRMED_WITHIN = 1.0  # seconds. If something stays in flight for longer, added partitions wait for the next look
BATCH_MARGIN = 128  # bytes between the largest batch and the topic's limit


@dataclass
class _Topic:
    due_at: float = 0  # when to ask again
    failures: int = 0  # of any kind, in a row
    config_failures: int = 0
    config: TopicConfig | None = None
    destination: Destination | None = None  # what the buffer has been told


class Describer:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._state, self._connection, self._buffer = state, connection, state.buffer
        self._clock, self._cluster = state.tuning.clock, Cluster(state.settings)
        self._partitioner = chosen_partitioner(state.settings)
        self._topics: dict[str, _Topic] = {}
        self._stored: dict[str, StoredPartitioning] = {}

    def run(self) -> None:
        while not self._state.threads.ended.is_set():
            self._state.progress.liveness.beat()
            self._buffer.wake_describer.clear()
            active = {name: self._topics.setdefault(name, _Topic()) for name in self._buffer.active_topics()}
            if due := [name for name, topic in active.items() if topic.due_at <= self._clock()]:
                self._describe(due)
            next_due = min((topic.due_at - self._clock() for topic in active.values()), default=1)
            self._buffer.wake_describer.wait(min(next_due, 0.5))

    def _describe(self, names: list[str]) -> None:
        try:
            answers = self._cluster.describe(names)
        except KafkaException:
            for name in names:
                self._ask_again_soon(name, "no broker answers", longest=0.1)
            return
        new = {name: it for name, it in answers.items() if isinstance(it, Description) and name not in self._stored}
        if new:
            self._stored |= partitionings.load_or_add(self._connection, self._state.lease, new)
        for name, answer in answers.items():
            self._state.progress.liveness.beat()
            try:
                if isinstance(answer, KafkaError):
                    raise KafkaException(answer)
                self._read_config(name, answer.config)
                self._repartition(name, answer)
                self._topics[name].failures = 0
                self._topics[name].due_at = self._clock() + self._state.tuning.describe_every
            except KafkaException as raised:
                self._ask_again_soon(name, f"{raised.args[0].name()}: {raised.args[0].str()}", longest=4)

    def _ask_again_soon(self, name: str, trouble: str, *, longest: float) -> None:
        """A topic that has been described before goes on as it was."""
        topic = self._topics[name]
        topic.failures += 1
        topic.due_at = self._clock() + backoff.delay(topic.failures, 0.05, longest)
        if topic.destination:
            self._buffer.send_to(name, topic.destination)
        else:
            self._buffer.note_trouble([name], trouble)

    def _read_config(self, name: str, config: TopicConfig | KafkaError) -> None:
        topic, unreadable = self._topics[name], self._state.progress.unreadable_topics
        if not isinstance(config, KafkaError):
            topic.config = config
            unreadable.pop(name, None)
        elif topic.config or self._state.settings.fenced_topics != "compacted":
            return  # what was read before stands, or only the size limit is missed, which refusals can teach
        elif config.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            unreadable[name] = "the relay's login needs DescribeConfigs on the topic, to see whether it is compacted"
        elif topic.destination or topic.config_failures >= CONFIG_TRIES:
            unreadable[name] = f"Kafka does not say whether the topic is compacted ({config.name()})"
        else:
            topic.config_failures += 1
            raise KafkaException(config)

    def _repartition(self, name: str, found: Description) -> None:
        """Bring the stored partitioning up to date, and then the buffer's."""
        topic, before = self._topics[name], self._stored[name]
        now = self._stored[name] = self._updated(name, before, found)
        if now != before:
            partitionings.store(self._connection, self._state.lease, name, now)
        if now.partitions != before.partitions:
            log.info("Topic %r now has %d partitions, and had %d.", name, now.partitions, before.partitions)
        is_fenced = self._is_fenced(topic.config)
        topic.destination = Destination(
            Partitioning(self._partitioner, now.partitions, now.old_ends),
            is_fenced,
            self._batch_bytes(topic.config),
            topic.config.max_message_bytes if topic.config else self._state.settings.max_event_bytes,
            found.leaderless if is_fenced else frozenset(),
        )
        if is_fenced:
            self._state.progress.fenced_topics.add(name)
        self._buffer.send_to(name, topic.destination)

    def _updated(self, name: str, before: StoredPartitioning, found: Description) -> StoredPartitioning:
        if before.topic_id:
            is_made_again = found.topic_id not in (None, before.topic_id)
        else:  # before Kafka 2.8, only this shows it
            is_made_again = found.partitions < before.partitions
        if found.partitions < before.partitions and not is_made_again:
            return before  # that broker has not yet heard of the added partitions
        old_ends = [] if is_made_again else self._still_in_kafka(name, before.old_ends, found.partitions)
        if found.partitions != before.partitions:
            self._stop_sending(name)
            # Even a topic that was made again may have been sent events by the old number. It may lack some partitions.
            ends = self._cluster.ends(name, range(min(before.partitions, found.partitions)))
            old_ends += [ends + [0] * (before.partitions - len(ends))] if any(ends) else []
        return StoredPartitioning(found.topic_id or before.topic_id, found.partitions, old_ends)

    def _still_in_kafka(self, name: str, old_ends: list[list[int]], partitions: int) -> list[list[int]]:
        """Once retention has removed all that an earlier number of partitions placed, nobody need wait for it."""
        with suppress(KafkaException):
            starts = self._cluster.starts(name, range(partitions)) if old_ends else []
            return [ends for ends in old_ends if any(end > start for end, start in zip(ends, starts, strict=False))]
        return list(old_ends)

    def _stop_sending(self, name: str) -> None:
        keep_waiting = self._state.waiting_for(CONFIRMED_WITHIN)
        while not self._buffer.suspend(name):
            if self._state.threads.ended.wait(0.002) or not keep_waiting():
                raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "events are still in flight"))

    def _is_fenced(self, config: TopicConfig | None) -> bool:
        which = self._state.settings.fenced_topics
        return which == "all" or (which == "compacted" and config is not None and config.is_compacted)

    def _batch_bytes(self, config: TopicConfig | None) -> int:
        """A broker refuses a whole batch that is over the limit."""
        usual = usual_route(self._state.settings).batch_bytes
        if config is None or usual + BATCH_MARGIN <= config.max_message_bytes:
            return usual
        return batch_bytes_within(config.max_message_bytes - BATCH_MARGIN)
