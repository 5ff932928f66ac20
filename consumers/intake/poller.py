"""The thread that talks to Kafka. It runs no handler, so a slow one cannot get it evicted from its group."""

import logging
import time
from contextlib import suppress

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition
from sqlalchemy import exc

from outbox import backoff
from outbox.consumers.dispatch.dispatcher import Dispatcher
from outbox.consumers.messages.envelope import Envelope, opened
from outbox.consumers.routes import Routes
from outbox.consumers.scheduling.offsets import Partition, PartitionName
from outbox.consumers.storage.crashes import CrashDetector
from outbox.consumers.storage.store import is_outage
from outbox.errors import OutboxError
from outbox.kafka import clients
from outbox.monitoring.liveness import Liveness
from outbox.pacing import LogThrottle
from outbox.settings import Settings

log = logging.getLogger("outbox.consumers")

POLL_SECONDS = 0.1
MESSAGES_PER_POLL, MESSAGES_PER_TURN = 500, 25
LOOKS_BEFORE_PAUSING = 5

_DEFAULTS = {
    "auto.commit.interval.ms": 1000,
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
_FIXED = {"auto.offset.reset": "earliest", "enable.auto.commit": True, "enable.auto.offset.store": False}
# The client would carry on past the messages that it cannot read.
_UNREADABLE = {KafkaError._BAD_COMPRESSION, KafkaError._BAD_MSG, KafkaError._NOT_IMPLEMENTED}


class Poller:
    def __init__(
        self,
        consumer: str,
        settings: Settings,
        routes: Routes,
        dispatcher: Dispatcher,
        crashes: CrashDetector,
        liveness: Liveness,
    ) -> None:
        self._consumer, self._routes, self._dispatcher = consumer, routes, dispatcher
        self._crashes, self._liveness = crashes, liveness
        classic = settings.kafka.get("group.protocol", "classic") == "classic"
        defaults = (
            {"client.id": "outbox-consumer", "group.protocol": "classic"} | _DEFAULTS | (_CLASSIC if classic else {})
        )
        fixed = {"group.id": consumer} | _FIXED
        self._client = clients.client(confluent_kafka.Consumer, settings, defaults=defaults, fixed=fixed)
        self._stored: dict[Partition, int] = {}
        self._stored_at = 0.0
        self._partitions: dict[PartitionName, Partition] = {}
        self._throttle = LogThrottle(3600)

    def run(self) -> None:
        client = self._client
        client.subscribe(self._routes.topics, on_assign=self._assigned, on_revoke=self._revoked)
        try:
            while not self._dispatcher.ended.is_set():
                self._liveness.beat()
                self._regulate()
                # consume() waits for a full batch, so it only collects what is there already. A rebalance can happen
                # inside either call, so each one's messages are taken before the next.
                if (first := client.poll(POLL_SECONDS)) is not None:
                    self._take([first])
                    self._take(client.consume(MESSAGES_PER_POLL, 0))
                if time.monotonic() - self._stored_at > POLL_SECONDS:
                    self._store_offsets(list(self._partitions.values()))
        except KafkaException as error:
            raise OutboxError(f"The Kafka client has stopped: {error.args[0].str()}") from None
        finally:
            self._dispatcher.draining.set()
            client.close()

    def _take(self, messages: list[Message]) -> None:
        unmatched = self._dispatcher.add(self._open(messages))
        for topic, kind in {(envelope.topic, envelope.type[:100]) for envelope in unmatched}:
            if self._throttle.allows((topic, kind)):
                log.info("No handler matches type %r in topic %r. Such events are counted as unmatched.", kind, topic)

    def _open(self, messages: list[Message]) -> list[Envelope]:
        """A worker needs the GIL several times for each statement, and would wait 5 ms for it each time."""
        envelopes: list[Envelope] = []
        for start in range(0, len(messages), MESSAGES_PER_TURN):
            if start:
                time.sleep(0)
            turn = messages[start : start + MESSAGES_PER_TURN]
            envelopes += [opened(message) for message in turn if not self._is_error(message)]
        return envelopes

    def _is_error(self, message: Message) -> bool:
        error = message.error()
        if error is None:
            return False
        if error.fatal() or error.code() in _UNREADABLE:
            raise KafkaException(error)
        if self._throttle.allows(error.str()):
            log.warning("Consumer %r is waiting: %s", self._consumer, error.str())
        return True

    def _regulate(self) -> None:
        """Pausing throws away what the client has fetched, so handlers that are nearly keeping up are waited for."""
        dispatcher = self._dispatcher
        full = dispatcher.to_pause()
        for _ in range(LOOKS_BEFORE_PAUSING):
            if full and not dispatcher.ended.wait(POLL_SECONDS / LOOKS_BEFORE_PAUSING):
                full = dispatcher.to_pause(fill=0.95)
        drained = dispatcher.to_resume()
        for chosen, paused, change in ((full, True, self._client.pause), (drained, False, self._client.resume)):
            if chosen:
                change(_names(chosen))
            for partition in chosen:
                partition.paused = paused

    def _store_offsets(self, partitions: list[Partition]) -> None:
        """The client commits them each second, and when it gives up a partition."""
        self._stored_at = time.monotonic()
        safe = self._dispatcher.safe_offsets(partitions)
        moved = {
            each: offset for each, offset in safe.items() if offset is not None and offset != self._stored.get(each)
        }
        if moved:
            with suppress(KafkaException):  # a rebalance has taken them; the next owner will find duplicates
                self._client.store_offsets(offsets=[TopicPartition(p.topic, p.number, at) for p, at in moved.items()])
                self._stored.update(moved)

    def _assigned(self, _: object, given: list[TopicPartition]) -> None:
        dispatcher = self._dispatcher
        partitions = [Partition(each.topic, each.partition) for each in given]
        if not partitions:
            return
        self._liveness.rest()  # for as long as an outage lasts
        with suppress(backoff.Interrupted):
            retrying = backoff.until_it_works("Cannot take over partitions", is_outage, dispatcher.draining)
            retrying(self._crashes.take_over, partitions, time.monotonic())
        self._partitions.update({partition.name: partition for partition in partitions})
        dispatcher.assign(partitions)
        log.info("Consumer %r has %d partitions.", self._consumer, len(self._partitions))

    def _revoked(self, _: object, given: list[TopicPartition]) -> None:
        dispatcher = self._dispatcher
        found = [self._partitions.pop((each.topic, each.partition), None) for each in given]
        partitions = [partition for partition in found if partition]
        if not partitions:
            return
        self._liveness.rest()  # for as long as a call may take
        dispatcher.revoke(partitions)
        self._store_offsets(partitions)
        for partition in partitions:
            self._stored.pop(partition, None)
        if paused := [partition for partition in partitions if partition.paused]:
            self._client.resume(_names(paused))  # a pause would outlast the assignment
        with suppress(exc.SQLAlchemyError):  # the next owner is then careful for a while, and no more
            self._crashes.hand_over(partitions)


def _names(partitions: list[Partition]) -> list[TopicPartition]:
    return [TopicPartition(partition.topic, partition.number) for partition in partitions]
