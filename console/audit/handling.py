"""Find the events of one topic that one consumer should have handled, and never will."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from outbox.console.audit import missing
from outbox.console.audit.case import AuditContext
from outbox.console.audit.cluster import KafkaReader
from outbox.console.audit.log import TopicLog
from outbox.console.audit.missing import Absence, Absent
from outbox.console.audit.report import Discrepancy, Rewind
from outbox.console.audit.scratch import SECOND, micros, short, shown
from outbox.consumers.messages.envelope import Envelope, storable
from outbox.db.connection import array

PRUNED = "the consumer has pruned its record of events so old"
OLDER_THAN_HANDLER = "they are not processed, and may have been passed before their handler was added"

SUBSCRIBERS = "SELECT DISTINCT topic, consumer FROM {schema}.subscriptions ORDER BY topic, consumer"
_HANDLERS = f"""
SELECT type, {micros("since")} FROM {{schema}}.subscriptions WHERE consumer = %(consumer)s AND topic = %(topic)s"""

# One statement, so one snapshot: an event leaves parked in the commit that processes it, and pruning raises its mark in
# the commit that deletes. The rows are the events that have no trace, and those processed since a time that is given.
_TRACES = f"""
SELECT n::integer - 1, done.processed_at IS NOT NULL, (
    SELECT {micros("pruned_up_to")} FROM {{schema}}.consumers WHERE name = %(consumer)s AND isfinite(pruned_up_to)
)
FROM unnest(%(ids)s::text[], %(sources)s::text[], %(times)s::bigint[]) WITH ORDINALITY AS e (id, source, since, n)
LEFT JOIN LATERAL (
    SELECT processed_at FROM {{schema}}.processed_events
    WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source OFFSET 0
) AS done ON true
WHERE CASE WHEN done.processed_at IS NOT NULL THEN {micros("done.processed_at")} >= e.since ELSE NOT EXISTS (
    SELECT FROM {{schema}}.parked WHERE event_id = e.id AND consumer = %(consumer)s AND source = e.source OFFSET 0
) AND NOT EXISTS (SELECT FROM {{schema}}.cancellations WHERE event_id = e.id OFFSET 0) END
ORDER BY n"""


class Trace(NamedTuple):
    n: int
    is_processed: bool
    pruned_up_to: int | None

    def has_forgotten(self, event_time: int) -> bool:
        return self.pruned_up_to is not None and event_time <= self.pruned_up_to


class Handling:
    """Make it before the topic's ends are asked for, so that every message below its offsets is read."""

    def __init__(
        self, case: AuditContext, cluster: KafkaReader, consumer: str, topic: str, partitions: list[int]
    ) -> None:
        self._case, self._cluster, self._consumer, self._topic = case, cluster, consumer, topic
        before = self._handlers()
        self._committed = cluster.committed(consumer, topic, partitions)
        # A handler that is there both before and after was there when the offsets were read.
        self._since: dict[str, int] = dict(before & self._handlers())
        self._at_work: set[tuple[int, str]] = set()  # each handler that has processed an earlier message of a partition
        self._rewinds: dict[int, Rewind] = {}
        self._known_gone = Counter[int]()  # at or above the committed offset, by partition

    def check_messages(self, envelopes: list[Envelope]) -> None:
        """An offset is committed only after the database has what lies below it, so no later look could differ."""
        passed = [
            (it, handler)
            for it in envelopes
            if it.offset < self._committed.get(it.partition, 0) and (handler := self._handler(it.type)) is not None
        ]
        asked = [
            (it.id, it.source, None if (it.partition, handler) in self._at_work else self._since[handler])
            for it, handler in passed
        ]
        for trace in self._traces(asked):
            envelope, handler = passed[trace.n]
            if trace.is_processed:
                self._at_work.add((envelope.partition, handler))
            elif envelope.deadline is None or envelope.deadline.timestamp() * SECOND > self._case.began:
                self._judge(envelope, handler, trace)

    def check_gone(self, gone: list[tuple[Absent, Absence]]) -> None:
        """Our own events that retention has removed. Compaction is meant to skip some, and loss is a finding anyway."""
        self._known_gone.update(it.partition for it, _ in gone if self._is_ahead(it))
        owed = [it for it, cause in gone if cause.kind in ("retention", "unknown") and self._is_owed(it)]
        for trace in self._traces([(it.id, storable(it.source.encode()), None) for it in owed]):
            event = owed[trace.n]
            if trace.has_forgotten(event.time):
                self._cannot_check(PRUNED)
                continue
            detail, place = "retention removed it first", (event.partition, event.offset)
            self._case.report.add(
                Discrepancy(
                    "removed_unhandled", self._topic, detail, event.id, shown(event.key), *place, self._consumer
                )
            )
            missing.resend(self._case, self._topic, event)

    def check_starts(self, log: TopicLog) -> None:
        """Messages between the committed offset and the log's start, of which the sent table knows nothing."""
        behind = [number for number, offset in self._committed.items() if offset < log.partitions[number].start]
        for number, offset in self._cluster.committed(self._consumer, self._topic, behind).items():
            start = log.partitions[number].start
            if (count := start - offset - self._known_gone[number]) > 0:
                detail = f"Kafka removed offsets {offset} to {start - 1} first"
                finding = Discrepancy(
                    "removed_unhandled", self._topic, detail, None, None, number, offset, self._consumer
                )
                self._case.report.add(finding, count)

    def _judge(self, envelope: Envelope, handler: str, trace: Trace) -> None:
        partition, offset = envelope.partition, envelope.offset
        if trace.has_forgotten(round(envelope.event_time.timestamp() * SECOND)):
            self._cannot_check(PRUNED)
        elif envelope.timestamp * 1000 <= self._since[handler] and (partition, handler) not in self._at_work:
            self._cannot_check(OLDER_THAN_HANDLER)
        elif self._case.scratch.insert("passed", [(self._consumer, envelope.source, envelope.id)]):  # not a copy
            detail, key = "neither processed nor parked", shown(short(envelope.key))
            self._case.report.add(
                Discrepancy("passed", self._topic, detail, envelope.id, key, partition, offset, self._consumer)
            )
            if partition not in self._rewinds:
                self._rewinds[partition] = Rewind(self._consumer, self._topic, partition, offset)
                self._case.report.rewinds.append(self._rewinds[partition])

    def _is_ahead(self, event: Absent) -> bool:
        return event.partition in self._committed and event.offset >= self._committed[event.partition]

    def _is_owed(self, event: Absent) -> bool:
        handler = self._handler(event.type)
        if handler is None or event.is_expired:
            return False
        return event.sent_at > self._since[handler] or self._is_ahead(event)

    def _handler(self, type: str) -> str | None:
        return type if type in self._since else "" if "" in self._since else None

    def _handlers(self) -> set[tuple[str, int]]:
        return set(self._case.connection.read(_HANDLERS, consumer=self._consumer, topic=self._topic))

    def _traces(self, events: Sequence[tuple[str, str, int | None]]) -> Iterator[Trace]:
        """Ids and sources are `storable`, so printable ASCII, which JSON and an array literal quote alike."""
        if not events:
            return iter(())
        ids, sources, times = (array([event[column] for event in events]) for column in range(3))
        rows = self._case.connection.read(_TRACES, consumer=self._consumer, ids=ids, sources=sources, times=times)
        return map(Trace._make, rows)

    def _cannot_check(self, reason: str) -> None:
        self._case.report.cannot_check(self._topic, reason, consumer=self._consumer)
