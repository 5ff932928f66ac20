"""The thread that hands events to Kafka and decides what each failure means."""

import logging
import time
from itertools import groupby
from operator import itemgetter

from confluent_kafka import KafkaError

from outbox import backoff
from outbox.errors import OutboxError
from outbox.relay import placement
from outbox.relay.producer import UNCONFIRMED, Producer
from outbox.relay.row import Row
from outbox.relay.shared import Shared
from outbox.relay.topic import CAREFUL_SECONDS, Topic
from outbox.relay.window import Refusal

log = logging.getLogger("outbox.relay")

STALLED_AFTER = 1.0  # seconds without a report, after which a partition's keys are read past
RESTART_AFTER = 300.0  # after which the producer itself is suspected
LAST_REPORTS_WITHIN = 0.2

# The broker refuses a whole batch for these, so they blame an event only if it went alone.
_ABOUT_THE_EVENT = {
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_MSG,
    KafkaError._INVALID_DIFFERENT_RECORD,
}
_ABOUT_THE_PRODUCER = {KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT, KafkaError._FATAL, UNCONFIRMED.code()}
# Any other error is about the topic, whose events wait until it is mended.


class ProducerSilent(OutboxError):
    pass


class Publisher:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._window = shared, shared.window
        self._fast = self._new_fast_producer()
        self._careful: Producer | None = None
        self._partitioner = str(shared.settings.kafka.get("partitioner", placement.DEFAULT))
        self._checked_at = self._active_at = time.monotonic()

    def run(self) -> None:
        shared = self._shared
        try:
            while not shared.crew.ended.is_set():
                shared.wake_publisher.clear()
                self._collect()
                if self._fast.broken:
                    self._replace_fast_producer()
                self._check_stalls()
                if not self._send():
                    shared.wake_publisher.wait(self._rest())
        finally:
            for producer in filter(None, (self._fast, self._careful)):
                producer.discard()

    def _rest(self) -> float:
        """Reports cannot wake this thread, so it looks often while they are likely."""
        if not (self._fast.outstanding() or (self._careful and self._careful.outstanding())):
            return 0.25
        return min(max((time.monotonic() - self._active_at) / 10, 0.001), 0.05)

    def _send(self) -> bool:
        now = time.monotonic()
        with self._shared.lock:
            batches = [(topic.name, rows) for topic in self._window.topics.values() if (rows := topic.take(now))]
        for name, rows in sorted(batches, key=lambda batch: len(batch[1])):
            if rows[0].careful:
                self._careful = self._careful or Producer(self._shared.settings, careful=True)
                self._careful.send(name, rows)
            else:
                self._fast.send(name, rows)
            self._active_at = now
        return bool(batches)

    def _collect(self, wait: float = 0) -> None:
        shared = self._shared
        for producer in filter(None, (self._fast, self._careful)):
            delivered, failed = producer.reports(wait)
            if not (delivered or failed):
                continue
            self._active_at = time.monotonic()
            with shared.lock:
                for name, rows in delivered.items():
                    self._window.topics[name].acknowledge(rows)
                    self._window.acknowledged.append((self._window.topics[name], rows))
                for name, failures in groupby(sorted(failed, key=itemgetter(0)), itemgetter(0)):
                    self._judge(self._window.topics[name], [failure[1:] for failure in failures])
            shared.wake_marker.set()
            if failed:
                shared.wake_reader.set()

    def _judge(self, topic: Topic, failures: list[tuple[Row, KafkaError]]) -> None:
        now, again = time.monotonic(), []
        for row, error in failures:
            if error.code() in _ABOUT_THE_EVENT and row.careful:
                self._window.refused.append(Refusal(topic, row, error.name(), error.str()))
            else:
                again.append(row)
            if error.code() in _ABOUT_THE_PRODUCER:
                continue
            if error.code() not in _ABOUT_THE_EVENT and now >= topic.paused_until:
                topic.failures += 1
                topic.paused_until = now + backoff.delay(topic.failures, 0.25, 4)
                self._note(topic, f"{error.name()}: {error.str()}")
            topic.careful_until = max(now, topic.paused_until) + CAREFUL_SECONDS
        if again:
            topic.abandon(again)

    def _replace_fast_producer(self) -> None:
        """Whatever the old one has not confirmed is read and sent again, in order."""
        old = self._fast
        log.warning("Replacing the producer after: %s", old.broken and old.broken.str())
        deadline = time.monotonic() + LAST_REPORTS_WITHIN  # each report that still comes saves a duplicate
        while old.outstanding() and time.monotonic() < deadline:
            self._collect(0.005)
        fresh = self._new_fast_producer()
        self._fast = fresh
        old.discard()
        with self._shared.lock:
            for topic in self._window.topics.values():
                if unconfirmed := [row for row in topic.in_flight() if not row.careful]:
                    topic.abandon(unconfirmed)
        self._shared.wake_reader.set()

    def _new_fast_producer(self) -> Producer:
        producer = Producer(self._shared.settings, careful=False)
        producer.warm_up()
        return producer

    def _check_stalls(self) -> None:
        now = time.monotonic()
        if now - self._checked_at < STALLED_AFTER / 4:
            return
        self._checked_at = now
        with self._shared.lock:
            for topic in self._window.topics.values():
                topic.resume_partitions()
            stalls = [(topic, topic.in_flight(before=now - STALLED_AFTER)) for topic in self._window.topics.values()]
        for topic, stalled in stalls:
            if stalled and now - min(row.sent_at for row in stalled) > RESTART_AFTER:
                raise ProducerSilent(f"Kafka has not answered for topic {topic.name!r} in {RESTART_AFTER:g} s")
            if stalled and not self._read_past(topic, stalled):
                break

    def _read_past(self, topic: Topic, stalled: list[Row]) -> bool:
        """Returns False if no broker answers, in which case every topic is waiting for the same reason."""
        if topic.careful_until > time.monotonic() or topic.is_aside(stalled):
            return True
        partitions = self._fast.partitions(topic.name, wait=0.2)
        with self._shared.lock:
            if not partitions:
                self._note(topic, "no broker answers for it")
                return False
            topic.set_aside(stalled, placement.placement(self._partitioner, partitions))
            numbers = ", ".join(map(str, sorted(topic.stuck))) or "unknown"
            self._note(topic, f"Kafka is not confirming writes to partition {numbers}")
        self._shared.wake_reader.set()
        return True

    def _note(self, topic: Topic, trouble: str) -> None:
        if trouble != topic.trouble:
            log.warning("Topic %r is waiting: %s.", topic.name, trouble)
        topic.trouble = trouble
        self._shared.progress.trouble = f"topic {topic.name!r} is waiting: {trouble}"
