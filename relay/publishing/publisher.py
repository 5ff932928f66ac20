"""The thread that hands the chunks of unfenced topics to Kafka, and hears what became of them."""

import logging
from collections import defaultdict

from outbox import backoff
from outbox.errors import OutboxError
from outbox.pacing import LogThrottle
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.publishing.producer import Producer, usual_route
from outbox.relay.state import LeadershipState

log = logging.getLogger("outbox.relay")

STALLED_AFTER = 1.0  # seconds without a report, after which a partition is stuck and its keys are skipped
RECALL_EVERY = 5.0  # taking expired events back from a producer interrupts every topic
WARN_EVERY = 60.0
ACCEPTED_AFTER = 5.0  # seconds in which Kafka has not refused an idle producer, which asks for its id in the first


class ProducerSilent(OutboxError):
    pass


class Publisher:
    def __init__(self, state: LeadershipState) -> None:
        self._state, self._buffer, self._clock = state, state.buffer, state.tuning.clock
        self._warnings = LogThrottle(WARN_EVERY, self._clock)
        self._producers: dict[Route, Producer] = {}
        self._usual = usual_route(state.settings)
        self._producer(self._usual)  # now, so that it is connected before the first event, and a mistake shows at once
        self._checked_at = self._active_at = self._unproven_since = self._clock()
        self._recalled_at = float("-inf")

    def run(self) -> None:
        state = self._state
        try:
            while not state.threads.ended.is_set():
                state.progress.liveness.beat()
                self._buffer.wake_publisher.clear()
                self._check_acceptance()
                for producer in list(self._producers.values()):
                    self._collect(producer)
                self._check_stalls()
                if not self._send():
                    self._buffer.wake_publisher.wait(self._rest())
        finally:
            for producer in self._producers.values():
                producer.discard()

    def _producer(self, route: Route) -> Producer:
        if route not in self._producers:
            self._producers[route] = Producer(self._state.settings, route)
        return self._producers[route]

    def _rest(self) -> float:
        """A delivery report arrives only when this thread polls for it, so it polls often while one is likely."""
        if not any(producer.outstanding() for producer in self._producers.values()):
            return 0.25
        return min(max((self._clock() - self._active_at) / 10, 0.001), 0.05)

    def _send(self) -> bool:
        """Returns whether it did anything. Topics that have caught up are sent first, and do not wait for backlogs."""
        chunks, behind = self._buffer.take(is_fenced=False), self._buffer.with_more_to_read()
        groups: defaultdict[tuple[bool, Route], list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            groups[chunk.topic in behind, chunk.route].append(chunk)
        for (_, route), some in sorted(groups.items()):
            self._producer(route).send(some, self._state.lease.origin)
            self._producer(route).hurry()
            self._active_at = self._clock()
        hurried = [producer.hurry() for producer in self._producers.values()]
        return bool(chunks) or any(hurried)

    def _collect(self, producer: Producer) -> None:
        producer.poll()
        if not producer.broken:
            self._pass_on_reports(producer)
            producer.prompt_for_id()
        elif refusal := producer.refusal():
            self._replace_refused(producer, refusal)
        else:
            log.warning("Replacing the producer after: %s", producer.broken.str())
            self._replace(producer)

    def _pass_on_reports(self, producer: Producer) -> None:
        if delivered := producer.delivered():
            self._buffer.confirm(delivered)
            self._active_at = self._clock()
        if failures := producer.failures():
            self._buffer.fail(failures)
            self._active_at = self._clock()

    def _replace(self, old: Producer) -> None:
        old.hear_last_reports()
        self._pass_on_reports(old)
        self._producers.pop(old.route).discard()
        self._buffer.abandon(old.route)
        self._producer(self._usual)

    def _replace_refused(self, producer: Producer, refusal: str) -> None:
        """After a refusal of the producer itself, wait longer and longer before the next, and keep the reason."""
        progress = self._state.progress
        progress.refusal, progress.refusals = refusal, progress.refusals + 1
        if self._warnings.allows():
            log.warning("Not publishing: %s.", refusal)
        if not self._state.threads.ended.wait(backoff.delay(progress.refusals, 0.5, 8)):
            self._replace(producer)
            self._unproven_since = self._clock()

    def _check_acceptance(self) -> None:
        progress, has_delivered = self._state.progress, self._producer(self._usual).has_delivered
        if progress.unreachable:
            self._unproven_since = self._clock()
        elif has_delivered or self._clock() - self._unproven_since > ACCEPTED_AFTER:
            progress.refusal, progress.refusals = None, 0

    def _check_stalls(self) -> None:
        now, patience = self._clock(), self._state.tuning.kafka_patience
        if now - self._checked_at < STALLED_AFTER / 4:
            return
        self._checked_at = now
        self._buffer.resume_partitions()
        stalled = self._buffer.stalled(now - STALLED_AFTER)
        if not stalled or self._recall_expired(stalled, now):
            return
        oldest = min(stalled, key=lambda chunk: chunk.sent_at)
        if now - oldest.sent_at > patience:
            raise ProducerSilent(f"Kafka has not answered for topic {oldest.topic!r} in {patience:g} s")
        if not (stalled := self._buffer.not_set_aside(stalled)):
            return
        if self._producer(self._usual).reaches_a_broker(stalled[0].topic, wait=0.2):
            self._buffer.set_aside(stalled)
        else:  # skipping a partition's keys would help no other
            self._buffer.note_trouble({chunk.topic for chunk in stalled}, "no broker answers")

    def _recall_expired(self, stalled: list[Chunk], now: float) -> bool:
        """A producer would send an expired event whenever Kafka came back, unless the whole producer is discarded."""
        routes = {chunk.route for chunk in stalled if chunk.expires_at <= now}
        if not routes or now - self._recalled_at < RECALL_EVERY:
            return False
        self._recalled_at = now
        for route in routes:
            self._replace(self._producers[route])
        return True
