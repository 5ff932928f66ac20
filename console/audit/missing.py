"""Find the sent events that their topic does not have, and tell retention and compaction from loss."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from outbox.console.audit import tables
from outbox.console.audit.context import AuditContext
from outbox.console.audit.report import Discrepancy
from outbox.console.audit.scratch import SECOND, shown
from outbox.console.audit.topic_log import PartitionLog, TopicLog
from outbox.db.connection import array

CLOCK_ERROR = 2 * SECOND  # allowed between Kafka and PostgreSQL. More would let a deletion pass for retention.

_FIND = """
INSERT OR IGNORE INTO absent
SELECT id, stamp, part, place, key, time, sent_at FROM sent
WHERE topic = :topic AND NOT EXISTS (SELECT 1 FROM messages WHERE id = sent.id)"""

_INDEX = "CREATE INDEX IF NOT EXISTS messages_by_key ON messages (key, part, place)"

# Each absent event, with the three flags of `Absent`. One of our messages with the same key and a higher stamp
# supersedes it in any partition, since a topic that was made again may place keys differently. The IN stands in a CASE
# because SQLite would otherwise scan every message after each miss, to tell false from null.
_ABSENT = """
WITH newest AS MATERIALIZED (
    SELECT m.key, max(m.stamp) AS stamp FROM messages AS m
    WHERE m.key IN (SELECT key FROM absent) AND EXISTS (SELECT 1 FROM sent WHERE topic = :topic AND id = m.id)
    GROUP BY m.key
)
SELECT a.*,
       CASE WHEN (a.part, a.place) IN (SELECT part, place FROM messages) THEN 1 ELSE 0 END,
       EXISTS (SELECT 1 FROM messages WHERE key = a.key AND part = a.part AND place > a.place),
       coalesce(newest.stamp > a.stamp, 0)
FROM absent AS a LEFT JOIN newest USING (key) ORDER BY a.part, a.place"""

# An event that has been pruned or repaired since it was copied drops out here.
_STILL_SENT = """
SELECT e.id::text, e.source, e.type, e.deadline <= now(),
       EXISTS (SELECT FROM {schema}.cancellations WHERE event_id = e.id::text AND erased_at IS NOT NULL OFFSET 0)
FROM unnest(%(ids)s::uuid[], %(stamps)s::bigint[]) AS given (id, stamp),
    LATERAL (SELECT * FROM {schema}.events WHERE id = given.id OFFSET 0) AS e
WHERE EXISTS (SELECT FROM {schema}.sent_as(given.id) WHERE stamp = given.stamp OFFSET 0)"""


class Absent(NamedTuple):
    id: str
    stamp: int
    partition: int
    offset: int
    key: bytes | None
    time: int
    sent_at: int
    is_replaced: bool  # another message has its offset
    is_followed: bool  # by a message of its key, in its partition
    is_superseded: bool  # by a later event of its key, in any partition
    source: str
    type: str
    is_expired: bool | None
    is_erased: bool


class Absence(NamedTuple):
    kind: Literal["lost", "retention", "compaction", "erasure", "unknown"]
    detail: str = ""


def find(audit: AuditContext, log: TopicLog) -> Iterator[list[tuple[Absent, Absence]]]:
    """Report those that are lost, and yield every one with its cause."""
    if not _collect(audit, log):
        return
    if log.look_back(audit.scratch.scalar("SELECT min(time) FROM absent")):  # a copy may lie before `since`
        _collect(audit, log)
    audit.scratch.run(_INDEX)
    now = tables.now(audit.connection)
    for rows in audit.scratch.pages(_ABSENT, topic=log.topic):
        judged = [(event, _cause(event, log, now)) for event in _confirmed(audit, rows)]
        for event, cause in judged:
            _report(audit, log.topic, event, cause)
        yield judged


def resend(audit: AuditContext, topic: str, event: Absent) -> None:
    audit.scratch.insert("resend", [(event.id, topic, event.key, event.time, event.stamp, event.stamp, None)])


def _collect(audit: AuditContext, log: TopicLog) -> int:
    audit.scratch.run("DELETE FROM absent")
    return audit.scratch.run(_FIND, topic=log.topic).rowcount


def _confirmed(audit: AuditContext, rows: list[Any]) -> list[Absent]:
    found = audit.connection.read(
        _STILL_SENT, ids=array([row[0] for row in rows]), stamps=array([row[1] for row in rows])
    )
    details = {event_id: rest for event_id, *rest in found}
    return [Absent._make((*row, *details[row[0]])) for row in rows if row[0] in details]


def _report(audit: AuditContext, topic: str, event: Absent, cause: Absence) -> None:
    if cause.kind == "lost":
        place = event.partition, event.offset
        audit.report.add(Discrepancy("missing", topic, cause.detail, event.id, shown(event.key), *place))
        resend(audit, topic, event)
    elif cause.kind == "unknown":
        audit.report.cannot_check(topic, cause.detail)
    elif cause.kind == "erasure":
        audit.report.erased += 1
    else:
        audit.report.removed[cause.kind] += 1


def _cause(event: Absent, log: TopicLog, now: int) -> Absence:
    partition = log.partitions.get(event.partition)
    if event.is_erased:  # however Kafka came to lose it, it is not wanted back
        return Absence("erasure")
    if not log.partitions:
        return Absence("lost", "the topic does not exist")
    if event.is_superseded and log.policy.compacts:  # sent again, it would replace the newer value for good
        return Absence("compaction")
    if partition is None:
        return Absence("lost", "no such partition: the topic was recreated")
    if event.offset >= partition.end:
        return Absence("lost", "the log ends before it: truncated or recreated")
    if event.is_replaced:
        return Absence("lost", "another message has its offset: truncated or recreated")
    if event.offset < partition.start:
        return _cause_before_start(event, log, partition, now)
    # Compaction leaves an offset empty, but so does a loss after which a transaction marker or an aborted message lands
    # on it. What displaced the event may be newer than what was read.
    if (event.is_followed and log.policy.compacts) or _is_compacted_unseen(event, log, now):
        return Absence("compaction")
    return Absence("lost", "its offset is empty, and compaction does not explain it")


def _is_compacted_unseen(event: Absent, log: TopicLog, now: int) -> bool:
    policy = log.policy
    outlived_a_tombstone = _is_older(event.time, policy.tombstone_ms, now)
    return policy.compacts and (outlived_a_tombstone or log.has_grown(event.partition))


def _cause_before_start(event: Absent, log: TopicLog, partition: PartitionLog, now: int) -> Absence:
    """Retention goes by the message's timestamp, which lies between the event's time and when it was marked sent."""
    policy = log.policy
    if _is_older(event.sent_at, policy.retention_ms, now) or _may_be_full(partition, policy.retention_bytes):
        return Absence("retention")
    if policy.compacts and (event.is_followed or _is_older(event.time, policy.tombstone_ms, now)):
        return Absence("compaction")
    if _is_older(event.time, policy.retention_ms, now):
        return Absence("unknown", "they are gone, and waited too long to be sent to tell retention from deletion")
    return Absence("lost", "deleted before retention was due")


def _is_older(time: int, limit_ms: int | None, now: int) -> bool:
    return limit_ms is not None and now - time + CLOCK_ERROR > limit_ms * 1000


def _may_be_full(partition: PartitionLog, limit: int | None) -> bool:
    """Retention by size never takes a partition below its limit. Offsets with no message to read had some size."""
    is_measured = not partition.shrank and partition.count >= partition.end - partition.start
    return limit is not None and (partition.size >= limit or not is_measured)
