"""A Kafka producer that reports on whole chunks."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import confluent_kafka
import msgspec
from confluent_kafka import KafkaError, KafkaException, Message

from outbox import wire
from outbox.kafka import clients
from outbox.relay.buffer.buffer import Blame, Failure
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.publishing import blame
from outbox.relay.publishing.client import ClientFailed, taking_positions
from outbox.settings import Settings

DEFAULTS = {
    "client.id": "outbox-relay",
    # The publisher says when to send, with `hurry`. A partition's batch cannot go while its last one is in flight, and
    # if it has lingered long enough by then, librdkafka's thread spins until it can. That would take a whole core.
    "linger.ms": 250,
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
# The usual producer stops for good at the first refusal, so that nothing is written after a gap.
_GAPLESS = {"enable.idempotence": True, "enable.gapless.guarantee": True}
# An isolated one goes on after a refusal. It keeps no order, so it is given only one event of a key at a time.
_ISOLATED = {"enable.idempotence": False, "batch.num.messages": 1}

# librdkafka infers some successes from a later batch's, which a broker that has not yet seen this producer accepts
# whatever came before it. Only a report with an offset shows that the row is in the log.
_UNCONFIRMED = KafkaError(KafkaError._STATE, "the broker did not confirm an offset")

LAST_REPORTS_WITHIN = 0.2
HURRY_AGAIN_AFTER = 0.005
_NO_ID = (
    "Kafka refuses the relay a producer id (CLUSTER_AUTHORIZATION_FAILED). "
    "Give its login Write on the topics, and before Kafka 2.8 IdempotentWrite on the cluster"
)


def usual_route(settings: Settings) -> Route:
    """That of a topic with a broker's default limit on the size of a batch."""
    return Route(is_fenced=False, batch_bytes=max(1, int(settings.kafka.get("batch.size", 1_000_000))))


class Producer:
    """`transactional` has the properties that make it a transactional producer, if it is to be one."""

    def __init__(self, settings: Settings, route: Route, transactional: dict[str, Any] | None = None) -> None:
        fixed = _FIXED | (_ISOLATED if route.is_isolated else _GAPLESS | {"batch.size": route.batch_bytes})
        fixed |= transactional or {}
        self.client = clients.client(confluent_kafka.Producer, settings, defaults=DEFAULTS, fixed=fixed)
        self.route = route
        self.broken: KafkaError | None = None  # once set, it sends nothing more
        self.has_delivered = False
        self._goes_on_after_failure = route.is_isolated and not transactional
        self._with_debezium_id = settings.debezium_id_header
        self._may_lack_id = not (route.is_isolated or transactional)
        self._first_sent_at = math.inf
        self._hurried_at, self._left = -math.inf, 0  # when it last flushed, and how many messages were then outstanding
        self._partitions: dict[str, int] = {}  # by topic, how many it was last told of
        self._offsets: dict[Chunk, list[int]] = {}  # those reported so far, for each chunk in flight
        self._failures: dict[Chunk, Failure] = {}

    def send(self, chunks: list[Chunk], origin: bytes) -> None:
        self._first_sent_at, self._hurried_at = min(self._first_sent_at, time.monotonic()), -math.inf
        self.poll()  # these chunks may follow one that has failed since the last reports
        for chunk in chunks:
            if self.broken:
                return
            self._learn_partitions(chunk)
            try:
                self._produce(chunk, origin)
            except KafkaException as error:
                self._fail(chunk, error.args[0])

    def hurry(self) -> bool:
        """Send what is queued, which librdkafka does during a flush. Returns whether it flushed, and so heard reports.

        The flush is the shortest. So a batch can miss it, as when its partition's last one is still in flight. Call
        this again: it flushes after any report, and otherwise at intervals.
        """
        left = self.outstanding()
        if not left or (left == self._left and time.monotonic() < self._hurried_at + HURRY_AGAIN_AFTER):
            return False
        self.flush(0.001)
        self._hurried_at, self._left = time.monotonic(), self.outstanding()
        return True

    def flush(self, seconds: float) -> None:
        self._serve(self.client.flush, seconds)

    def poll(self, seconds: float = 0) -> None:
        """Hear the delivery reports that have come."""
        self._serve(self.client.poll, seconds)

    def hear_last_reports(self) -> None:
        """Before it is given up. Each report that still comes saves a duplicate, or names the cause of a failure."""
        deadline = time.monotonic() + LAST_REPORTS_WITHIN
        while self.outstanding() and time.monotonic() < deadline:
            self.hurry()
            self.poll(0.005)

    def delivered(self) -> list[Chunk]:
        """The chunks whose last report has come since the last call. Their rows now have their offsets."""
        chunks = [chunk for chunk, offsets in self._offsets.items() if len(offsets) == len(chunk.rows)]
        for chunk in chunks:
            # The broker has written the rows in order, in whatever order the reports came.
            for row, offset in zip(chunk.rows, sorted(self._offsets.pop(chunk)), strict=True):
                row.partition, row.offset = chunk.partition, offset
        self.has_delivered = self.has_delivered or bool(chunks)
        return chunks

    def prompt_for_id(self) -> None:
        """An idempotent producer sends nothing until a broker has given it an id.

        It asks on hearing metadata from a broker that is up, or else only after half a second. So ask for metadata.
        """
        is_new = self._may_lack_id and not self.has_delivered and time.monotonic() < self._first_sent_at + 0.5
        if is_new and self._offsets:
            self.reaches_a_broker(next(iter(self._offsets)).topic, wait=0.05)

    def failures(self) -> list[Failure]:
        """The chunks that have failed since the last call. Some of a chunk's rows may be in Kafka all the same."""
        found, self._failures = list(self._failures.values()), {}
        return found

    def refusal(self) -> str | None:
        """Why Kafka has turned this producer itself away, as by refusing it an id. The next would fare no better."""
        error = self.broken
        if self.has_delivered or not (error and error.fatal()) or error.code() == KafkaError._GAPLESS_GUARANTEE:
            return None
        if error.code() == KafkaError.CLUSTER_AUTHORIZATION_FAILED:
            return _NO_ID
        return f"Kafka refuses the relay's producer ({error.name()}: {error.str()})"

    def outstanding(self) -> int:
        return len(self.client)

    def reaches_a_broker(self, topic: str, wait: float) -> bool:
        """It asks for the topic's metadata, which the client then uses too."""
        with suppress(KafkaException):
            return self.client.list_topics(topic, timeout=wait) is not None
        return False

    def purge(self) -> None:
        """Send nothing more. What is in flight is purged with the queue, or its retry could be written after a gap."""
        with suppress(KafkaException):
            self.client.purge(in_queue=True, in_flight=True, blocking=True)
        for _ in range(3):  # frees the chunks, which the callbacks refer to; a fatal error cuts a poll short
            with suppress(Exception):
                self.client.poll(0)
        self._offsets, self._failures = {}, {}

    def discard(self) -> None:
        self.purge()
        del self.client

    def _produce(self, chunk: Chunk, origin: bytes) -> None:
        """This loop runs for every event, so its look-ups are made once, before it."""
        produce, report = taking_positions(self.client.produce), self._reporter(chunk)
        topic, partition, with_id = chunk.topic, chunk.partition, self._with_debezium_id
        partitioning, limit = chunk.destination.partitioning, chunk.destination.max_message_bytes
        moved_from = partitioning.moved_from if partitioning.has_changed() else None
        for row in chunk.rows:
            try:
                headers = row.headers(with_id, origin)
            except (ValueError, msgspec.DecodeError) as error:
                self._fail(chunk, KafkaError(KafkaError.INVALID_RECORD, f"The event is malformed: {error}"))
                return
            if moved_from and row.key is not None and (old_places := moved_from(row.key, partition)):
                _add_moved_from(headers, old_places, room=limit - wire.FRAMING - len(row.source) - row.size)
            try:
                produce(topic, row.payload, row.key, partition, report, None, 0, headers)
            except KafkaException:
                raise
            except Exception as error:
                raise ClientFailed(error) from None
            row.drop_content()

    def _reporter(self, chunk: Chunk) -> Callable[[KafkaError | None, Message], None]:
        offsets = self._offsets[chunk] = []

        def report(error: KafkaError | None, message: Message) -> None:
            offset = message.offset()
            if error is None and offset is not None and offset >= 0:
                offsets.append(offset)
            else:
                self._fail(chunk, error or _UNCONFIRMED)

        return report

    def _fail(self, chunk: Chunk, error: KafkaError) -> None:
        """A chunk fails once. Of its rows' errors, one that says more than that the producer has stopped is kept."""
        earlier = self._failures.get(chunk)
        if self._offsets.pop(chunk, None) is not None or (earlier and earlier.blame is Blame.PRODUCER):
            self._failures[chunk] = blame.failure(chunk, error)
        if not self._goes_on_after_failure:
            self.broken = self.broken or error

    def _learn_partitions(self, chunk: Chunk) -> None:
        """The client refuses a partition that has been added since it last asked about the topic."""
        count = chunk.destination.partitioning.partitions
        if self._partitions.setdefault(chunk.topic, count) < count:
            self.reaches_a_broker(chunk.topic, wait=1)
        self._partitions[chunk.topic] = count

    def _serve(self, call: Callable[[float], object], wait: float) -> None:
        try:
            call(wait)
        except KafkaException as error:  # a fatal error is raised by the next poll or flush
            self.broken = error.args[0]
        except Exception as error:  # from a wrapper around the delivery callback
            raise ClientFailed(error) from None


def _add_moved_from(headers: dict[str, str | bytes | None], old_places: bytes, room: int) -> None:
    """record() accepts events that leave no room for this header, and the key's order depends on it.

    It then takes the place of the two that no consumer needs in order to handle the event once and in order.
    """
    headers[wire.MOVED_FROM] = old_places
    if wire.FRAMING_PER_HEADER + len(wire.MOVED_FROM) + len(old_places) > room:
        for name in (wire.SEQUENCE, wire.ORIGIN):
            headers.pop(name, None)
