"""The thread that publishes fenced topics, one Kafka transaction after another.

A relay that is frozen past its lease can wake and send what it had loaded. On a compacted topic such a late copy would
become its key's value for good. In a transaction it cannot, because the next relay has fenced its producer first.

A chunk is confirmed only when its transaction has committed. These calls block, so they have a thread of their own.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import psycopg
from confluent_kafka import KafkaError, KafkaException

from outbox import backoff
from outbox.db.connection import DatabaseConnection
from outbox.relay.buffer.buffer import Blame, Failure
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.publishing import blame, transactional
from outbox.relay.publishing.producer import usual_route
from outbox.relay.publishing.publisher import STALLED_AFTER
from outbox.relay.publishing.transactional import ID_PREFIX, TIMEOUT_SECONDS, TransactionalProducer
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

SLOWEST_LINK = 2_000_000  # bytes a second. A large transaction is given longer before it counts as stalled
_DENIED = {KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED, KafkaError.CLUSTER_AUTHORIZATION_FAILED}


class FencedPublisher:
    def __init__(self, state: LeadershipState, connection: DatabaseConnection) -> None:
        self._state, self._connection, self._buffer = state, connection, state.buffer
        self._clock, self._ended = state.tuning.clock, state.threads.ended
        self._route = usual_route(state.settings)._replace(is_fenced=True)
        self._producers: dict[Route, TransactionalProducer] = {}
        self._unfenced_ids = transactional.earlier_ids(connection, state.lease)
        self._suspects: set[str] = set()  # topics whose last transaction failed. Each now gets transactions of its own
        self._failures = 0  # of transactions in a row, for no topic's or event's fault

    def run(self) -> None:
        try:
            self._fence_earlier_relays(self._within(TIMEOUT_SECONDS))  # now, since that also ends their transactions
            while not self._ended.is_set():
                self._state.progress.liveness.beat()
                self._buffer.wake_fenced_publisher.clear()
                if not self._publish(self._buffer.take(is_fenced=True)):
                    self._buffer.wake_fenced_publisher.wait(1)
        finally:
            for producer in list(self._producers.values()):
                with suppress(psycopg.Error):  # the next relay then fences its id
                    self._discard(producer)

    def _publish(self, chunks: list[Chunk]) -> bool:
        if unready := {chunk.route for chunk in chunks} - self._producers.keys():
            # Getting a producer can take long, so the chunks go back to the buffer, where their deadlines are watched.
            for route in {chunk.route for chunk in chunks}:
                self._buffer.abandon(route)
            self._start(unready.pop(), {chunk.topic for chunk in chunks})
            return True
        transactions: defaultdict[tuple[str, Route], list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            transactions[chunk.topic if chunk.topic in self._suspects else "", chunk.route].append(chunk)
        failed: set[Route] = set()  # a failure abandons all the chunks of its route
        for (_, route), some in sorted(transactions.items()):
            if route not in failed and not self._transact(self._producers[route], some):
                failed.add(route)
        return bool(chunks)

    def _transact(self, producer: TransactionalProducer, chunks: list[Chunk]) -> bool:
        delivered: list[Chunk] = []
        try:
            producer.begin()
            producer.send(chunks, self._state.lease.origin)
            seconds = STALLED_AFTER + sum(chunk.size for chunk in chunks) / SLOWEST_LINK
            producer.deliver(self._within(min(seconds, TIMEOUT_SECONDS)))
            if len(delivered := producer.delivered()) == len(chunks):
                producer.commit(self._within(TIMEOUT_SECONDS))
                self._buffer.confirm(chunks)
                self._suspects, self._failures = self._suspects - {chunk.topic for chunk in chunks}, 0
                return True
        except KafkaException as error:
            producer.broken = error.args[0]
        self._recover(producer, chunks, list(set(chunks) - set(delivered)))
        return False

    def _recover(self, producer: TransactionalProducer, chunks: list[Chunk], undelivered: list[Chunk]) -> None:
        """Give up the transaction, and see to it that its cause does not fail the other topics' next one."""
        topics, error = {chunk.topic for chunk in chunks}, producer.broken
        self._suspects |= topics
        culprits: list[Failure] = []
        if error:
            log.warning("A Kafka transaction has failed, and its events will be sent again: %s", error.str())
            producer.hear_last_reports()
            culprits = [failure for failure in producer.failures() if failure.blame is not Blame.PRODUCER]
            if not culprits and len(topics) == 1 and (cause := producer.why_it_failed()):
                culprits = [failure for failure in [blame.failure(chunks[0], cause)] if failure.blame is Blame.TOPIC]
            self._buffer.fail(culprits)
        else:
            self._buffer.set_aside(undelivered)
        self._buffer.abandon(producer.route)
        # Kafka cannot end a transaction while one of its partitions is stuck, and until then its id can start no other.
        if not (producer.abort() and error):
            self._discard(producer)
        if not culprits:
            self._failures += 1
            self._ended.wait(backoff.delay(self._failures, 0.01, 4))

    def _start(self, route: Route, topics: set[str]) -> None:
        """Get that route a producer. If Kafka will give none, let the topics go unfenced until it does."""
        for topic in topics:
            self._buffer.note_trouble(topic, "Kafka has not yet given the relay a transactional producer")
        progress = self._state.progress
        while not self._ended.is_set() and (reason := self._try_to_start(route)):
            if reason != progress.no_transactions:
                log.warning("Publishing without fencing: %s.", reason)
            progress.no_transactions = reason
            self._buffer.allow_fencing(False)
            progress.liveness.rest()
            self._ended.wait(self._state.tuning.retry_fencing_every)
        progress.no_transactions = None
        self._buffer.allow_fencing(True)
        for topic in topics:
            if self._unfenced_ids:
                self._buffer.note_trouble(topic, "Kafka has not yet ended an earlier relay's transaction")
        self._fence_earlier_relays(self._within(float("inf")))

    def _try_to_start(self, route: Route) -> str | None:
        """Returns why not. While no broker answers it keeps waiting, since that says nothing about transactions."""
        producer, progress = TransactionalProducer(self._state.settings, route), self._state.progress
        patience = self._within(self._state.tuning.transactions_patience)

        def keep_waiting() -> bool:
            nonlocal patience
            if progress.unreachable:
                patience = self._within(self._state.tuning.transactions_patience)
            return patience()

        try:
            producer.initialise(keep_waiting)
        except KafkaException as raised:
            producer.discard()
            if raised.args[0].code() in _DENIED:
                return f"the relay's login needs Write on the TransactionalId prefix {ID_PREFIX}"
            return (
                f"Kafka does not start transactions ({raised.args[0].name()}). Check that it has as many brokers as "
                "its transaction.state.log.replication.factor"
            )
        self._producers[route] = producer
        producer.store_id(self._connection, self._state.lease)
        return None

    def _fence_earlier_relays(self, keep_waiting: Callable[[], bool]) -> None:
        while self._unfenced_ids:
            producer = TransactionalProducer(self._state.settings, self._route, self._unfenced_ids[-1])
            try:
                producer.initialise(keep_waiting)
                transactional.forget(self._connection, self._unfenced_ids.pop())
            except KafkaException as raised:
                if raised.args[0].code() in _DENIED or self._ended.wait(0.1) or not keep_waiting():
                    return
            finally:
                producer.discard()

    def _discard(self, producer: TransactionalProducer) -> None:
        self._producers.pop(producer.route).discard()
        transactional.forget(self._connection, producer.name)

    def _within(self, seconds: float) -> Callable[[], bool]:
        """A `keep_waiting` that says yes for so long, unless the leadership ends."""
        deadline = self._clock() + seconds

        def keep_waiting() -> bool:
            self._state.progress.liveness.beat()
            return self._clock() < deadline and not self._ended.is_set()

        return keep_waiting
