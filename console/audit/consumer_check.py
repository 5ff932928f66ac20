"""Find the events of one topic that one consumer should have handled, and never will."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from outbox.console.audit import incidents, missing
from outbox.console.audit.context import AuditContext
from outbox.console.audit.kafka_reader import KafkaReader
from outbox.console.audit.missing import Absence, Absent
from outbox.console.audit.report import Discrepancy, Rewind
from outbox.console.audit.scratch import SECOND, short, shown
from outbox.console.audit.skips import Skips
from outbox.console.audit.topic_log import TopicLog
from outbox.consumers.messages.envelope import Envelope, storable
from outbox.db.connection import array
from outbox.incidents import IncidentKind
from outbox.monitoring.incidents import Incident
from outbox.monitoring.incidents import read as read_incidents
from outbox.monitoring.offsets import ConsumerOffsets, consumer_offsets
from outbox.monitoring.subscriptions import matches

PRUNED = "the consumer has pruned its record of events so old"
BY_ID = "they are not processed under their offsets, and may have been under their id header, before it was ignored"
OLDER_THAN_HANDLER = "they are not processed, and may have been passed before their handler was added"

SUBSCRIBERS = "SELECT DISTINCT topic, consumer FROM {schema}.subscriptions ORDER BY topic, consumer"
_HANDLERS = """
SELECT type, (date_part('epoch', since) * 1e6)::bigint FROM {schema}.subscriptions
WHERE consumer = %(consumer)s AND topic = %(topic)s"""
_POSITIONS = """
SELECT kafka_partition, next_offset FROM {schema}.positions WHERE consumer = %(consumer)s AND topic = %(topic)s"""

# A row for each event that is neither processed, parked nor cancelled, and for each that was processed after its given
# time. An event leaves parked in the commit that processes it, and pruning raises pruned_up_to in the commit that
# deletes, so separate statements could miss an event in between. One statement has one snapshot.
_EVIDENCE = """
SELECT n::integer - 1, done.processed_at IS NOT NULL, (
    SELECT (date_part('epoch', pruned_up_to) * 1e6)::bigint FROM {schema}.consumers
    WHERE name = %(consumer)s AND isfinite(pruned_up_to)
)
FROM unnest(%(ids)s::text[], %(sources)s::text[], %(times)s::bigint[]) WITH ORDINALITY AS e (id, source, since, n)
LEFT JOIN LATERAL (
    SELECT processed_at FROM {schema}.processed_events
    WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source OFFSET 0
) AS done ON true
WHERE CASE WHEN done.processed_at IS NOT NULL THEN (date_part('epoch', done.processed_at) * 1e6)::bigint >= e.since
ELSE NOT EXISTS (
    SELECT FROM {schema}.parked WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source OFFSET 0
) AND NOT EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id OFFSET 0) END
ORDER BY n"""


class Evidence(NamedTuple):
    n: int  # the index of the event among those that were asked about
    is_processed: bool
    pruned_up_to: int | None

    def has_forgotten(self, event_time: int) -> bool:
        return self.pruned_up_to is not None and event_time <= self.pruned_up_to


class ConsumerCheck:
    """It reads the consumer's offsets at once. Ask for the topic's ends after that, and they lie above them all."""

    def __init__(
        self, audit: AuditContext, kafka: KafkaReader, consumer: str, topic: str, partitions: list[int]
    ) -> None:
        self._audit, self._kafka, self._consumer, self._topic = audit, kafka, consumer, topic
        before, self._skips = self._handlers(), Skips(audit, consumer, topic)
        offsets = self._offsets(partitions)
        self._skips.read()
        self._reached = {number: it.reached for number, it in offsets.items()}
        self._passed = {number: it.passed for number, it in offsets.items()}
        # A consumer records a gap no later than it moves its position past it, so these are read after the positions.
        self._incidents = [
            it
            for it in read_incidents(audit.connection.rows)
            if (it.consumer, it.topic) == (consumer, topic) and it.kind in incidents.KINDS
        ]
        self._accounts = incidents.Accounts(audit, consumer, topic)
        # A handler that is there both before and after was there when the offsets were read.
        self._since: dict[str, int] = dict(before & self._handlers())
        self._handler = lru_cache(1000)(self._find_handler)
        self._has_processed: set[tuple[int, str]] = set()  # partition and handler, if it processed an earlier message
        self._rewinds: dict[int, Rewind] = {}

    def check_messages(self, envelopes: list[Envelope]) -> None:
        """An offset is stored only after the database has what lies below it, so no later look could differ."""
        passed = [
            (it, handler)
            for it in envelopes
            if it.offset < self._passed.get(it.partition, 0) and (handler := self._handler(it.type)) is not None
        ]
        asked = [
            (it.id, it.source, None if (it.partition, handler) in self._has_processed else self._since[handler])
            for it, handler in passed
        ]
        found = list(self._evidence(asked))
        known_otherwise = self._known_otherwise([passed[it.n][0] for it in found if not it.is_processed])
        for evidence in found:
            envelope, handler = passed[evidence.n]
            if evidence.is_processed:
                self._has_processed.add((envelope.partition, handler))
            elif (envelope.partition, envelope.offset) in known_otherwise:
                if envelope.ignore_id_header:  # another message may have had that id
                    self._cannot_check(BY_ID)
            elif self._skips.cover(envelope.partition, envelope.offset, envelope.timestamp * 1000):
                continue
            elif envelope.deadline is None or envelope.deadline.timestamp() * SECOND > self._audit.began:
                self._judge(envelope, handler, evidence)

    def check_gone(self, gone: list[tuple[Absent, Absence]]) -> None:
        """Report those that retention took unhandled. Compaction is meant to skip some, and `missing` reports loss."""
        owed = [it for it, cause in gone if cause.kind in ("retention", "unknown") and self._is_owed(it)]
        in_doubt = set()
        for evidence in self._evidence([(it.id, storable(it.source.encode()), None) for it in owed]):
            event = owed[evidence.n]
            if evidence.has_forgotten(event.time):
                self._cannot_check(PRUNED)
                in_doubt.add(event.id)
                continue
            detail, place = "retention removed it first", (event.partition, event.offset)
            self._audit.report.add(
                Discrepancy(
                    "removed_unhandled", self._topic, detail, event.id, shown(event.key), *place, self._consumer
                )
            )
            missing.resend(self._audit, self._topic, event)
        self._accounts.add([it for it, _ in gone if it.id not in in_doubt])

    def check_gaps(self, log: TopicLog) -> None:
        """The consumer's incidents, and what it has yet to find gone between its position and the log's start."""
        behind = [number for number, offset in self._reached.items() if offset < log.partitions[number].start]
        recorded = {(it.partition, it.first_offset) for it in self._incidents if it.kind == IncidentKind.REMOVED}
        unrecorded = [
            Incident(self._consumer, self._topic, number, IncidentKind.REMOVED, it.reached, start - 1)
            for number, it in self._offsets(behind).items()  # a running consumer may have read them since
            if it.reached < (start := log.partitions[number].start) and (number, it.reached) not in recorded
        ]
        self._accounts.judge(self._incidents + unrecorded)

    def _judge(self, envelope: Envelope, handler: str, evidence: Evidence) -> None:
        partition, offset = envelope.partition, envelope.offset
        if evidence.has_forgotten(round(envelope.event_time.timestamp() * SECOND)):
            self._cannot_check(PRUNED)
        elif envelope.timestamp * 1000 <= self._since[handler] and (partition, handler) not in self._has_processed:
            self._cannot_check(OLDER_THAN_HANDLER)
        elif self._audit.scratch.insert("passed", [(self._consumer, envelope.source, envelope.id)]):  # not a copy
            detail, key = "neither processed nor parked", shown(short(envelope.key))
            self._audit.report.add(
                Discrepancy("passed", self._topic, detail, envelope.id, key, partition, offset, self._consumer)
            )
            if partition not in self._rewinds:
                self._rewinds[partition] = Rewind(self._consumer, self._topic, partition, offset)
                self._audit.report.rewinds.append(self._rewinds[partition])

    def _known_otherwise(self, envelopes: list[Envelope]) -> set[tuple[int, int]]:
        """The partitions and offsets of those that the consumer knows by their other identity.

        A message with an `id` header is identified by that or by its offset, as `ignore_id_header` was set when it was
        read. Taking it for passed would bring advice to rewind, and the consumer would then handle it a second time.
        """
        others = [
            Envelope(it.topic, it.partition, it.offset, it.key, it.timestamp, it.headers, None, not it.ignore_id_header)
            for it in envelopes
            if it.is_from_debezium
        ]
        unknown = {evidence.n for evidence in self._evidence([(it.id, it.source, None) for it in others])}
        return {(it.partition, it.offset) for n, it in enumerate(others) if n not in unknown}

    def _is_unread(self, event: Absent) -> bool:
        return event.offset >= self._reached.get(event.partition, math.inf) or any(
            it.partition == event.partition and it.first_offset <= event.offset <= it.last_offset
            for it in self._incidents
            if it.kind == IncidentKind.REMOVED
        )

    def _is_owed(self, event: Absent) -> bool:
        handler = self._handler(event.type)
        if handler is None or event.is_expired or self._skips.cover(event.partition, event.offset, event.sent_at):
            return False
        return event.sent_at > self._since[handler] or self._is_unread(event)

    def _find_handler(self, type: str) -> str | None:
        """The type as the subscription gives it, which may be a pattern."""
        return next((pattern for pattern in self._since if matches(pattern, type)), None)

    def _offsets(self, partitions: list[int]) -> dict[int, ConsumerOffsets]:
        stored = dict(self._audit.connection.read(_POSITIONS, consumer=self._consumer, topic=self._topic))
        committed = self._kafka.committed(self._consumer, self._topic, partitions)
        return {it.partition: found for it in committed if (found := consumer_offsets(stored.get(it.partition), it))}

    def _handlers(self) -> set[tuple[str, int]]:
        return set(self._audit.connection.read(_HANDLERS, consumer=self._consumer, topic=self._topic))

    def _evidence(self, events: Sequence[tuple[str, str, int | None]]) -> Iterator[Evidence]:
        """Ids and sources are `storable`, so printable ASCII, which JSON and an array literal quote alike."""
        if not events:
            return iter(())
        ids, sources, times = (array([event[column] for event in events]) for column in range(3))
        rows = self._audit.connection.read(_EVIDENCE, consumer=self._consumer, ids=ids, sources=sources, times=times)
        return map(Evidence._make, rows)

    def _cannot_check(self, reason: str) -> None:
        self._audit.report.cannot_check(self._topic, reason, consumer=self._consumer)
