"""The thread that hands events to Kafka and decides what each failure means."""

import logging
import time
from itertools import groupby
from operator import itemgetter

from confluent_kafka import KafkaError

from outbox import backoff
from outbox.errors import OutboxError
from outbox.pacing import LogThrottle
from outbox.relay.buffer.row import Row
from outbox.relay.buffer.state import LeadershipState
from outbox.relay.buffer.topic import TopicBuffer
from outbox.relay.publishing import partitioner
from outbox.relay.publishing.producer import UNCONFIRMED, Producer

log = logging.getLogger("outbox.relay")

STALLED_AFTER = 1.0  # seconds without a report, after which a partition is stuck and its keys are skipped
ISOLATED_SECONDS = 5.0  # after a failure, for which a topic sends one event to a request
LAST_REPORTS_WITHIN = 0.2
RECALL_EVERY = 5.0  # taking expired events back from a producer interrupts every topic
WARN_AFTER, WARN_EVERY = 5.0, 60.0
ACCEPTED_AFTER = 5.0  # seconds in which Kafka has not refused an idle producer, which asks for its id in the first
AMPLE_BYTES = 1_000_000  # for a request to Kafka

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
    def __init__(self, state: LeadershipState) -> None:
        self._state, self._buffer, self._clock = state, state.buffer, state.tuning.clock
        self._warnings = LogThrottle(WARN_EVERY, self._clock)
        self._fast = Producer(state.settings, isolated=False)
        self._isolated: Producer | None = None
        self._partitioner = partitioner.chosen(state.settings)
        self._checked_at = self._active_at = self._unproven_since = self._clock()
        self._recalled_at = float("-inf")

    def run(self) -> None:
        state = self._state
        try:
            while not state.threads.ended.is_set():
                state.progress.liveness.beat()
                state.wake_publisher.clear()
                self._collect()
                self._check_acceptance()
                for producer in self._producers():
                    if producer.broken:
                        log.warning("Replacing the producer after: %s", producer.broken.str())
                        self._replace(producer)
                self._check_stalls()
                if not self._send():
                    state.wake_publisher.wait(self._rest())
        finally:
            for producer in self._producers():
                producer.discard()

    def _producers(self) -> list[Producer]:
        return [self._fast, self._isolated] if self._isolated else [self._fast]

    def _check_acceptance(self) -> None:
        """After a refusal of the producer itself, wait longer and longer before the next, and keep the reason."""
        progress = self._state.progress
        if refusal := self._fast.refusal():
            progress.refusal, progress.refusals = refusal, progress.refusals + 1
            if self._warnings.allows():
                log.warning("Not publishing: %s.", refusal)
            if not self._state.threads.ended.wait(backoff.delay(progress.refusals, 0.5, 8)):
                self._replace(self._fast)
                self._unproven_since = self._clock()
        elif progress.unreachable:
            self._unproven_since = self._clock()
        elif self._fast.has_delivered or self._clock() - self._unproven_since > ACCEPTED_AFTER:
            progress.refusal, progress.refusals = None, 0

    def _rest(self) -> float:
        """A delivery report arrives only when this thread polls for it, so it polls often while one is likely."""
        if not any(producer.outstanding() for producer in self._producers()):
            return 0.25
        return min(max((self._clock() - self._active_at) / 10, 0.001), 0.05)

    def _send(self) -> bool:
        now = self._clock()
        with self._state.lock:
            waiting, was_ahead = len(self._buffer.expired), self._buffer.is_ahead()
            batches = self._buffer.take(now)
            expired = len(self._buffer.expired) > waiting
            has_caught_up = was_ahead and not self._buffer.is_ahead()
            has_more = bool(batches) or self._buffer.untaken() > 0
            is_urgent = any(_gains_nothing_by_lingering(*batch) for batch in batches)
        if expired or has_caught_up:
            self._state.wake_reader.set()
        for topic, rows in sorted(batches, key=lambda batch: len(batch[1])):
            if rows[0].isolated:
                self._isolated = self._isolated or Producer(self._state.settings, isolated=True)
                self._isolated.send(topic.name, rows, self._state.lease.origin)
            else:
                self._fast.send(topic.name, rows, self._state.lease.origin)
            self._active_at = now
        if is_urgent:
            self._fast.hurry()
        return expired or has_more

    def _collect(self, wait: float = 0) -> None:
        state = self._state
        for producer in self._producers():
            delivered, failed = producer.reports(wait)
            if not (delivered or failed):
                continue
            self._active_at = self._clock()
            with state.lock:
                loaded = self._buffer.bytes()
                for name, rows in delivered.items():
                    self._buffer.topics[name].acknowledge(rows)
                    self._buffer.acknowledged.append((self._buffer.topics[name], rows))
                for name, failures in groupby(sorted(failed, key=itemgetter(0)), itemgetter(0)):
                    self._judge(self._buffer.topics[name], [failure[1:] for failure in failures])
                has_more_room = self._buffer.bytes() < loaded and self._buffer.has_more_to_read()
            state.wake_marker.set()
            if failed or has_more_room:
                state.wake_reader.set()

    def _judge(self, topic: TopicBuffer, failures: list[tuple[Row, KafkaError]]) -> None:
        now, again = self._clock(), []
        for row, error in failures:
            if error.code() in _ABOUT_THE_EVENT and row.isolated:
                self._buffer.refuse(topic, row, error.name(), error.str())
            else:
                again.append(row)
            if error.code() in _ABOUT_THE_PRODUCER:
                continue
            if error.code() not in _ABOUT_THE_EVENT and now >= topic.paused_until:
                topic.failures += 1
                topic.paused_until = now + backoff.delay(topic.failures, 0.25, 4)
                self._note(topic, f"{error.name()}: {error.str()}", warn=True)
            topic.isolated_until = max(now, topic.paused_until) + ISOLATED_SECONDS
        if again:
            topic.abandon(again)

    def _replace(self, old: Producer) -> None:
        deadline = time.monotonic() + LAST_REPORTS_WITHIN  # each report that still comes saves a duplicate
        while old.outstanding() and time.monotonic() < deadline:
            self._collect(0.005)
        if old.isolated:
            self._isolated = None
        else:
            self._fast = Producer(self._state.settings, isolated=False)
        old.discard()
        with self._state.lock:
            self._buffer.restart(isolated=old.isolated)
        self._state.wake_reader.set()

    def _check_stalls(self) -> None:
        now = self._clock()
        if now - self._checked_at < STALLED_AFTER / 4:
            return
        self._checked_at = now
        with self._state.lock:
            topics = self._buffer.topics.values()
            if any(topic.stuck for topic in topics):
                self._state.wake_reader.set()
            for topic in topics:
                topic.resume_partitions()
            stalls = [(topic, rows) for topic in topics if (rows := topic.in_flight(before=now - STALLED_AFTER))]
        if self._recall_expired([row for _, rows in stalls for row in rows], now):
            return
        answering, patience = True, self._state.tuning.kafka_patience
        for topic, stalled in stalls:
            waited = now - min(row.sent_at for row in stalled)
            if waited > patience:
                raise ProducerSilent(f"Kafka has not answered for topic {topic.name!r} in {patience:g} s")
            answering = answering and self._skip_stuck_partitions(topic, stalled)
            if not answering:
                self._note(topic, "no broker answers", warn=waited > WARN_AFTER)
            elif topic.stuck:
                numbers = ", ".join(map(str, sorted(topic.stuck)))
                self._note(topic, f"Kafka is not confirming writes to partition {numbers}", warn=waited > WARN_AFTER)
            elif waited > WARN_AFTER:
                self._note(topic, "Kafka is not confirming writes", warn=True)

    def _recall_expired(self, stalled: list[Row], now: float) -> bool:
        """A producer would send an expired event whenever Kafka came back, unless the whole producer is discarded."""
        kinds = {row.isolated for row in stalled if row.expires_at is not None and row.expires_at <= now}
        if not kinds or now - self._recalled_at < RECALL_EVERY:
            return False
        self._recalled_at = now
        for producer in self._producers():
            if producer.isolated in kinds:
                self._replace(producer)
        return True

    def _skip_stuck_partitions(self, topic: TopicBuffer, stalled: list[Row]) -> bool:
        """Returns False if no broker answers, in which case it is no use to ask about the other topics."""
        if topic.isolated_until > self._clock() or topic.is_aside(stalled):
            return True
        partitions = self._fast.partitions(topic.name, wait=0.2)
        if partitions:
            with self._state.lock:
                topic.set_aside(stalled, partitioner.for_topic(self._partitioner, partitions), partitions)
            self._state.wake_reader.set()
        return partitions is not None

    def _note(self, topic: TopicBuffer, trouble: str, *, warn: bool) -> None:
        topic.trouble = trouble
        if warn and self._warnings.allows(topic.name):
            log.warning("Topic %r is waiting: %s.", topic.name, trouble)


def _gains_nothing_by_lingering(topic: TopicBuffer, rows: list[Row]) -> bool:
    """A producer waits a little for more events. That is vain if none will follow, or if these fill a request."""
    return not topic.untaken() and (topic.cursor is None or sum([row.size for row in rows]) >= AMPLE_BYTES)
