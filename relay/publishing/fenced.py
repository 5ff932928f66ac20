"""The thread that publishes fenced topics, one Kafka transaction after another.

A relay that is frozen past its lease can wake and send what it had loaded. On a compacted topic such a late copy would
become its key's value for good. So a transaction commits only if the relay still has the lease once its messages are in
the log. However late that commit then comes, they have lower offsets than all that the next relay writes.

A chunk is confirmed only when its transaction has committed. These calls block, so they have a thread of their own.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import psycopg
from confluent_kafka import KafkaError, KafkaException

from outbox import backoff
from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.buffer import Blame
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.lease import LeaseLost
from outbox.relay.publishing import blame
from outbox.relay.publishing.fencing import Fencing
from outbox.relay.publishing.publisher import STALLED_AFTER
from outbox.relay.publishing.transactional import TIMEOUT_SECONDS, TransactionalProducer
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

TRANSACTION_BYTES = 2_000_000
SLOWEST_LINK = 600_000  # bytes a second. A large transaction is given longer before it counts as stalled


class FencedPublisher:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._state, self._buffer, self._ended = state, state.buffer, state.threads.ended
        self._connection, self._fencing = connection, Fencing(state, connection)
        self._suspects: set[str] = set()  # topics whose last transaction failed. Each now gets transactions of its own
        self._patience: dict[str, float] = {}  # by topic. It grows with each stall, in case Kafka is only slow
        self._failures = 0  # of transactions in a row, for no topic's or event's fault

    def run(self) -> None:
        try:
            self._fencing.fence_earlier_relays()  # now, since that also ends their transactions
            while not self._ended.is_set():
                self._state.progress.liveness.beat()
                self._buffer.wake_fenced_publisher.clear()
                if not self._publish(self._buffer.take(is_fenced=True)):
                    self._buffer.wake_fenced_publisher.wait(1)
        finally:
            for producer in list(self._fencing.producers.values()):
                with suppress(psycopg.Error):  # the next relay then fences its id
                    self._fencing.discard(producer)

    def _publish(self, chunks: list[Chunk]) -> bool:
        if unready := {chunk.route for chunk in chunks} - self._fencing.producers.keys():
            # Getting a producer can take long, so the chunks go back to the buffer, where their deadlines are watched.
            for route in {chunk.route for chunk in chunks}:
                self._buffer.abandon(route)
            self._fencing.start(unready.pop(), {chunk.topic for chunk in chunks})
            return True
        failed: set[Route] = set()  # a failure abandons all the chunks of its route
        for some in _transactions(chunks, self._suspects):
            if (route := some[0].route) not in failed and not self._transact(self._fencing.producers[route], some):
                failed.add(route)
        return bool(chunks)

    def _transact(self, producer: TransactionalProducer, chunks: list[Chunk]) -> bool:
        topics, started = {chunk.topic for chunk in chunks}, self._state.tuning.clock()
        patience = max(self._patience.get(topic, STALLED_AFTER) for topic in topics)
        try:
            producer.begin()
            producer.send(chunks, self._state.lease.origin)
            seconds = patience + sum(chunk.size for chunk in chunks) / SLOWEST_LINK
            producer.deliver(self._state.waiting_for(min(seconds, TIMEOUT_SECONDS)))
            undelivered = set(chunks) - set(producer.delivered())
            if not undelivered:
                needed = max(STALLED_AFTER, 3 * (self._state.tuning.clock() - started))
                self._patience |= dict.fromkeys(topics, needed)
                self._state.lease.confirm(self._connection)
                producer.commit(self._state.waiting_for(TIMEOUT_SECONDS))
                self._buffer.confirm(chunks)
                self._suspects, self._failures = self._suspects - topics, 0
                return True
        except (LeaseLost, psycopg.Error):
            producer.abort()  # or the next relay's messages would be hidden until it timed out
            raise
        except KafkaException as error:
            producer.broken = error.args[0]
        self._suspects |= topics
        if producer.broken:
            self._after_failure(producer, chunks, producer.broken)
        else:
            self._patience |= {chunk.topic: min(2 * patience, TIMEOUT_SECONDS) for chunk in undelivered}
            self._after_stall(producer, list(undelivered))
        return False

    def _after_failure(self, producer: TransactionalProducer, chunks: list[Chunk], error: KafkaError) -> None:
        log.warning("A Kafka transaction has failed, and its events will be sent again: %s", error.str())
        producer.hear_last_reports()
        culprits = [failure for failure in producer.failures() if failure.blame is not Blame.PRODUCER]
        if not culprits and len({chunk.topic for chunk in chunks}) == 1 and (cause := producer.why_it_failed()):
            failure = blame.failure(chunks[0], cause)
            culprits = [failure] if failure.blame is Blame.TOPIC else []
        self._buffer.fail(culprits)
        self._buffer.abandon(producer.route)
        if not producer.abort():
            self._fencing.discard(producer)
        if not culprits:  # so nothing has been made to wait, and the same may happen again at once
            self._failures += 1
            self._ended.wait(backoff.delay(self._failures, 0.01, 4))

    def _after_stall(self, producer: TransactionalProducer, undelivered: list[Chunk]) -> None:
        self._buffer.set_aside(undelivered)
        self._buffer.abandon(producer.route)
        producer.abort()  # so that the other partitions' readers need not wait for the timeout
        # Kafka cannot finish that abort while a partition is stuck, and until then this id can start no transaction.
        self._fencing.discard(producer)


def _transactions(chunks: list[Chunk], suspects: set[str]) -> Iterator[list[Chunk]]:
    """Each has one route and a bounded size. A suspect topic shares none, and goes last. Topics keep their order."""
    groups: defaultdict[tuple[str, Route], list[Chunk]] = defaultdict(list)
    for chunk in chunks:
        groups[chunk.topic if chunk.topic in suspects else "", chunk.route].append(chunk)
    for key in sorted(groups):
        start = size = 0
        for end, chunk in enumerate(groups[key], 1):
            size += chunk.size
            if size >= TRANSACTION_BYTES or end == len(groups[key]):
                yield groups[key][start:end]
                start, size = end, 0
