"""A Kafka producer that reports on each row by itself."""

import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinMethodType, MethodType
from typing import Any

import confluent_kafka
import msgspec
from confluent_kafka import KafkaError, KafkaException, Message

from outbox.errors import OutboxError
from outbox.kafka import clients
from outbox.relay.buffer.row import Row
from outbox.relay.publishing import partitioner
from outbox.settings import Settings

DEFAULTS = {
    "client.id": "outbox-relay",
    "partitioner": partitioner.DEFAULT,
    "linger.ms": 5,  # only within a backlog, where small requests would cost the broker more than the events do
    "batch.size": 1_000_000,
    "message.max.bytes": 100_000_000,  # the broker judges sizes; above this it would only hang up
    "topic.metadata.propagation.max.ms": 3000,
}
# A message that timed out would let later ones of its key overtake it. The queue needs no limit, as our buffer has one.
_FIXED = {
    "acks": "all",
    "message.timeout.ms": 0,
    "queue.buffering.max.messages": 10_000_000,
    "queue.buffering.max.kbytes": 2_147_483_647,
}
# The usual producer. It stops for good at the first refusal, so that nothing is written after a gap.
_FAST = {"enable.idempotence": True, "enable.gapless.guarantee": True}
# For a topic that has just had a refusal: one event to a request, so that the next refusal is that event's own.
# It keeps no order, so it is given only one event of a key at a time.
_ISOLATED = {"enable.idempotence": False, "batch.num.messages": 1}

# librdkafka infers some successes from a later batch's, which a broker that has not yet seen this producer accepts
# whatever came before it. Only a report with an offset shows that the row is in the log.
UNCONFIRMED = KafkaError(KafkaError._STATE, "the broker did not confirm an offset")

# An idempotent producer sends nothing until a broker has given it an id. It asks on hearing metadata from a broker that
# is up, or else only after this long. So for that long after the first send, `reports` keeps asking for metadata.
ID_RETRY_SECONDS = 0.5
_NO_ID = (
    "Kafka refuses the relay a producer id (CLUSTER_AUTHORIZATION_FAILED). "
    "Give its login Write on the topics, and before Kafka 2.8 IdempotentWrite on the cluster"
)


class ClientFailed(OutboxError):
    """Ends the relay. The call may or may not have taken the event, so nothing that this client says can be trusted."""

    def __init__(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        text = f": {error}" if isinstance(error, TypeError) else ""  # that of another class could quote a payload
        super().__init__(
            f"The Kafka client raised {type(error).__name__} at {place.filename}:{place.lineno}{text}. The events are "
            "still pending. If a tracing agent wraps confluent_kafka, turn that off for the relay."
        )


class _KeptHeaders(dict[str, Any]):
    """A tracer may add headers. It may not replace the event's, such as the `traceparent` of the request behind it."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.setdefault(name, value)


def _taking_positions(produce: Callable[..., None]) -> Callable[..., None]:
    """The client's `produce`, to be called with positional arguments: naming them costs a tenth of the relay's time.

    Tracing agents, such as ddtrace, wrap the method and find its arguments only by name. So a wrapper is given names.
    """
    if type(produce) is BuiltinMethodType:  # not isinstance, since a wrapper can claim the class of what it wraps
        return produce

    def by_name(topic: str, value: Any, key: Any, partition: int, report: Any, _: None, __: int, headers: Any) -> None:
        produce(topic, value=value, key=key, partition=partition, on_delivery=report, headers=_KeptHeaders(headers))

    return by_name


class Producer:
    def __init__(self, settings: Settings, *, isolated: bool) -> None:
        fixed = _FIXED | (_ISOLATED if isolated else _FAST)
        self._client = clients.client(confluent_kafka.Producer, settings, defaults=DEFAULTS, fixed=fixed)
        self.isolated = isolated
        self._with_debezium_id = settings.debezium_id_header
        self._scatters_empty_key = partitioner.chosen(settings) == "consistent_random"
        self._starting_until: float | None = 0 if isolated else None
        self._delivered: dict[str, list[Row]] = {}
        self._failed: list[tuple[str, Row, KafkaError]] = []
        self.broken: KafkaError | None = None  # once set, it must be given nothing more
        self.has_delivered = False

    def send(self, topic: str, rows: list[Row], origin: bytes) -> None:
        if self._starting_until is None:
            self._starting_until = time.monotonic() + ID_RETRY_SECONDS
        self._serve(self._client.poll, 0)  # these rows may follow one that has failed since the last reports
        produce, report = _taking_positions(self._client.produce), self._reporter(topic)
        with_id = self._with_debezium_id
        if self._scatters_empty_key:  # as if it were no key, which would lose its order. Its hash is 0
            for row in rows:
                row.partition = 0 if row.key == b"" else -1
        for row in rows:
            if self.broken:
                return
            try:
                headers = row.headers(with_id, origin)
            except (ValueError, msgspec.DecodeError) as error:
                self._fail(topic, row, KafkaError(KafkaError.INVALID_RECORD, f"The event is malformed: {error}"))
                continue
            try:
                produce(topic, row.payload, row.key, row.partition, MethodType(report, row), None, 0, headers)
                row.drop_content()
            except KafkaException as error:
                self._fail(topic, row, error.args[0])
            except Exception as error:
                raise ClientFailed(error) from None

    def hurry(self) -> None:
        """Send without lingering. librdkafka does that only during a flush, and this is the shortest."""
        self._serve(self._client.flush, 0.001)

    def reports(self, wait: float = 0) -> tuple[dict[str, list[Row]], list[tuple[str, Row, KafkaError]]]:
        """The rows delivered since the last call, by topic, and those that failed."""
        self._serve(self._client.poll, wait)
        delivered = {topic: rows.copy() for topic, rows in self._delivered.items() if rows}
        for topic in delivered:
            self._delivered[topic].clear()
        failed, self._failed = self._failed, []
        self.has_delivered = self.has_delivered or bool(delivered)
        if delivered or failed:
            self._starting_until = 0
        elif self._starting_until and time.monotonic() < self._starting_until:
            self.partitions(next(iter(self._delivered)), wait=0.05)
        return delivered, failed

    def refusal(self) -> str | None:
        """Why Kafka has turned this producer itself away, as by refusing it an id. The next would fare no better."""
        error = self.broken
        if self.has_delivered or not (error and error.fatal()) or error.code() == KafkaError._GAPLESS_GUARANTEE:
            return None
        if error.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED:
            return _NO_ID
        return f"Kafka refuses the relay's producer ({error.name()}: {error.str()})"

    def outstanding(self) -> int:
        return len(self._client)

    def partitions(self, topic: str, wait: float) -> int | None:
        """How many the topic has: 0 if it is missing or denied, None if no broker says in time."""
        try:
            return len(self._client.list_topics(topic, timeout=wait).topics[topic].partitions)
        except (KafkaException, KeyError):
            return None

    def discard(self) -> None:
        """Send nothing more. What is in flight is purged with the queue, or its retry could be written after a gap."""
        client = self._client
        del self._client
        with suppress(KafkaException):
            client.purge(in_queue=True, in_flight=True, blocking=True)
        for _ in range(3):  # frees the rows, which the callbacks refer to; a fatal error cuts a poll short
            with suppress(Exception):
                client.poll(0)

    def _serve(self, call: Callable[[float], object], wait: float) -> None:
        try:
            call(wait)
        except KafkaException as error:  # a fatal error is raised by the next poll or flush
            self.broken = error.args[0]
        except Exception as error:  # from a wrapper around the delivery callback
            raise ClientFailed(error) from None

    def _reporter(self, topic: str) -> Callable[[Row, KafkaError | None, Message], None]:
        deliver = self._delivered.setdefault(topic, []).append

        def report(row: Row, error: KafkaError | None, message: Message) -> None:
            offset = message.offset()
            if error is None and offset is not None and offset >= 0:
                row.offset, row.partition = offset, message.partition()  # type: ignore[assignment]
                deliver(row)
            else:
                self._fail(topic, row, error or UNCONFIRMED)

        return report

    def _fail(self, topic: str, row: Row, error: KafkaError) -> None:
        self._failed.append((topic, row, error))
        if not self.isolated:
            self.broken = self.broken or error
