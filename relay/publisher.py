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

log = logging.getLogger("outbox.relay")

STALLED_AFTER = 1.0  # seconds without a report, after which a partition's keys are read past
RESTART_AFTER = 300.0  # after which the producer itself is suspected
LAST_REPORTS_WITHIN = 0.2
RECALL_EVERY = 5.0  # taking expired events back from a producer interrupts every topic
WARN_AFTER, WARN_EVERY = 5.0, 60.0
AMPLE_BYTES = 1_000_000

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
        self._fast = Producer(shared.settings, careful=False)
        self._careful: Producer | None = None
        self._partitioner = str(shared.settings.kafka.get("partitioner", placement.DEFAULT))
        self._checked_at = self._active_at = time.monotonic()
        self._recalled_at = float("-inf")

    def run(self) -> None:
        shared = self._shared
        try:
            while not shared.crew.ended.is_set():
                shared.progress.vitals.beat()
                shared.wake_publisher.clear()
                self._collect()
                for producer in self._producers():
                    if producer.broken:
                        log.warning("Replacing the producer after: %s", producer.broken.str())
                        self._replace(producer)
                self._check_stalls()
                if not self._send():
                    shared.wake_publisher.wait(self._rest())
        finally:
            for producer in self._producers():
                producer.discard()

    def _producers(self) -> list[Producer]:
        return [self._fast, self._careful] if self._careful else [self._fast]

    def _rest(self) -> float:
        """Reports cannot wake this thread, so it looks often while they are likely."""
        if not any(producer.outstanding() for producer in self._producers()):
            return 0.25
        return min(max((time.monotonic() - self._active_at) / 10, 0.001), 0.05)

    def _send(self) -> bool:
        now = time.monotonic()
        with self._shared.lock:
            waiting, was_ahead = len(self._window.expired), self._window.is_ahead()
            batches = self._window.take(now)
            expired = len(self._window.expired) > waiting
            has_caught_up = was_ahead and not self._window.is_ahead()
            has_more = bool(batches) or self._window.untaken() > 0
            is_urgent = any(_gains_nothing_by_lingering(*batch) for batch in batches)
        if expired or has_caught_up:
            self._shared.wake_reader.set()
        for topic, rows in sorted(batches, key=lambda batch: len(batch[1])):
            if rows[0].careful:
                self._careful = self._careful or Producer(self._shared.settings, careful=True)
                self._careful.send(topic.name, rows)
            else:
                self._fast.send(topic.name, rows)
            self._active_at = now
        if is_urgent:
            self._fast.hurry()
        return expired or has_more

    def _collect(self, wait: float = 0) -> None:
        shared = self._shared
        for producer in self._producers():
            delivered, failed = producer.reports(wait)
            if not (delivered or failed):
                continue
            self._active_at = time.monotonic()
            with shared.lock:
                loaded = self._window.bytes()
                for name, rows in delivered.items():
                    self._window.topics[name].acknowledge(rows)
                    self._window.acknowledged.append((self._window.topics[name], rows))
                for name, failures in groupby(sorted(failed, key=itemgetter(0)), itemgetter(0)):
                    self._judge(self._window.topics[name], [failure[1:] for failure in failures])
                has_more_room = self._window.bytes() < loaded and self._window.has_more_to_read()
            shared.wake_marker.set()
            if failed or has_more_room:
                shared.wake_reader.set()

    def _judge(self, topic: Topic, failures: list[tuple[Row, KafkaError]]) -> None:
        now, again = time.monotonic(), []
        for row, error in failures:
            if error.code() in _ABOUT_THE_EVENT and row.careful:
                self._window.refuse(topic, row, error.name(), error.str())
            else:
                again.append(row)
            if error.code() in _ABOUT_THE_PRODUCER:
                continue
            if error.code() not in _ABOUT_THE_EVENT and now >= topic.paused_until:
                topic.failures += 1
                topic.paused_until = now + backoff.delay(topic.failures, 0.25, 4)
                self._note(topic, f"{error.name()}: {error.str()}", warn=True)
            topic.careful_until = max(now, topic.paused_until) + CAREFUL_SECONDS
        if again:
            topic.abandon(again)

    def _replace(self, old: Producer) -> None:
        deadline = time.monotonic() + LAST_REPORTS_WITHIN  # each report that still comes saves a duplicate
        while old.outstanding() and time.monotonic() < deadline:
            self._collect(0.005)
        if old.careful:
            self._careful = None
        else:
            self._fast = Producer(self._shared.settings, careful=False)
        old.discard()
        with self._shared.lock:
            self._window.restart(careful=old.careful)
        self._shared.wake_reader.set()

    def _check_stalls(self) -> None:
        now = time.monotonic()
        if now - self._checked_at < STALLED_AFTER / 4:
            return
        self._checked_at = now
        with self._shared.lock:
            topics = self._window.topics.values()
            if any(topic.stuck for topic in topics):
                self._shared.wake_reader.set()
            for topic in topics:
                topic.resume_partitions()
            stalls = [(topic, rows) for topic in topics if (rows := topic.in_flight(before=now - STALLED_AFTER))]
        if self._recall_expired([row for _, rows in stalls for row in rows], now):
            return
        answering = True
        for topic, stalled in stalls:
            waited = now - min(row.sent_at for row in stalled)
            if waited > RESTART_AFTER:
                raise ProducerSilent(f"Kafka has not answered for topic {topic.name!r} in {RESTART_AFTER:g} s")
            answering = answering and self._read_past(topic, stalled)
            if not answering:
                self._note(topic, "no broker answers", warn=waited > WARN_AFTER)
            elif topic.stuck:
                numbers = ", ".join(map(str, sorted(topic.stuck)))
                self._note(topic, f"Kafka is not confirming writes to partition {numbers}", warn=waited > WARN_AFTER)
            elif waited > WARN_AFTER:
                self._note(topic, "Kafka is not confirming writes", warn=True)

    def _recall_expired(self, stalled: list[Row], now: float) -> bool:
        """A producer would send them whenever Kafka came back, and the only way to take one back is to discard it."""
        kinds = {row.careful for row in stalled if row.expires_at is not None and row.expires_at <= now}
        if not kinds or now - self._recalled_at < RECALL_EVERY:
            return False
        self._recalled_at = now
        for producer in self._producers():
            if producer.careful in kinds:
                self._replace(producer)
        return True

    def _read_past(self, topic: Topic, stalled: list[Row]) -> bool:
        """Returns False if no broker answers, in which case every topic is waiting for the same reason."""
        if topic.careful_until > time.monotonic() or topic.is_aside(stalled):
            return True
        partitions = self._fast.partitions(topic.name, wait=0.2)
        if partitions:
            with self._shared.lock:
                topic.set_aside(stalled, placement.placement(self._partitioner, partitions), partitions)
            self._shared.wake_reader.set()
        return partitions is not None

    def _note(self, topic: Topic, trouble: str, *, warn: bool) -> None:
        topic.trouble, now = trouble, time.monotonic()
        if warn and now - topic.warned_at > WARN_EVERY:
            topic.warned_at = now
            log.warning("Topic %r is waiting: %s.", topic.name, trouble)


def _gains_nothing_by_lingering(topic: Topic, rows: list[Row]) -> bool:
    """No more will follow, or these are large enough for a request, and would only keep the window full."""
    return not topic.untaken() and (topic.cursor is None or sum([row.size for row in rows]) >= AMPLE_BYTES)
