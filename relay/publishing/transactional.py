"""A producer that writes in Kafka transactions."""

import secrets
from collections.abc import Callable
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException

from outbox.relay.buffer.chunk import Route
from outbox.relay.publishing.producer import Producer
from outbox.settings import Settings

ID_PREFIX = "outbox-relay-"
TIMEOUT_SECONDS = 10  # an open transaction hides later messages of its partitions, other producers' too
STEP_SECONDS = 0.5  # the longest that one call blocks, so that the relay can stop


class TransactionalProducer(Producer):
    """Its methods raise KafkaException. `keep_waiting` is asked every half second whether a slow call may go on."""

    def __init__(self, settings: Settings, route: Route, name: str | None = None) -> None:
        self.name = name or ID_PREFIX + secrets.token_hex(8)
        properties = {
            "transactional.id": self.name,
            "transaction.timeout.ms": TIMEOUT_SECONDS * 1000,
            "message.timeout.ms": TIMEOUT_SECONDS * 1000,
            "socket.timeout.ms": TIMEOUT_SECONDS * 1000,  # the client refuses a longer one
            "enable.idempotence": True,
            "enable.gapless.guarantee": False,  # a refusal fails the whole transaction anyway
        }
        if route.is_isolated:  # requests that are in flight behind a refused one would delay the abort
            properties["max.in.flight.requests.per.connection"] = 1
        super().__init__(settings, route, properties)

    def initialise(self, keep_waiting: Callable[[], bool]) -> None:
        self._finish(self.client.init_transactions, keep_waiting)

    def begin(self) -> None:
        self.client.begin_transaction()

    def deliver(self, keep_waiting: Callable[[], bool]) -> None:
        """Wait for every message's report, or for the first failure."""
        while self.outstanding() and not self.broken and keep_waiting():
            self.flush(0.02)

    def commit(self, keep_waiting: Callable[[], bool]) -> None:
        self._finish(self.client.commit_transaction, keep_waiting)

    def why_it_failed(self) -> KafkaError | None:
        """For a transaction whose messages were only purged, as when Kafka would not add a denied topic to it.

        The client keeps the cause, and raises it at the next call. This call changes nothing inside a transaction.
        """
        try:
            self.client.begin_transaction()
        except KafkaException as raised:
            return raised.args[0] if raised.args[0].txn_requires_abort() else None
        return None

    def abort(self) -> bool:
        """Returns whether the producer can be used again."""
        self.purge()
        with suppress(KafkaException):
            self.client.abort_transaction(2 * STEP_SECONDS)
            self.broken = None
            return True
        return False

    def _finish(self, call: Callable[[float], object], keep_waiting: Callable[[], bool]) -> None:
        while True:
            try:
                call(STEP_SECONDS)
                return
            except KafkaException as raised:
                error: KafkaError = raised.args[0]
                self.poll()  # which writes the client's log, and renews its login
                if not (error.retriable() and keep_waiting()):
                    raise
