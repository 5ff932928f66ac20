"""Decide which of a consumer's incidents in one topic a repair puts right.

An offset is accounted for if this database sent the event that was there, and the consumer has it, will get it or does
not want it. Nothing can be known of another producer's message once Kafka has lost it, so its incident stays open.
"""

from outbox.console.audit.context import AuditContext
from outbox.console.audit.missing import Absent
from outbox.console.audit.report import Discrepancy
from outbox.db.connection import array
from outbox.incidents import IncidentKind
from outbox.monitoring.incidents import Incident

KINDS = (IncidentKind.REMOVED, IncidentKind.LOG_TRUNCATED, IncidentKind.TOPIC_RECREATED)

# An event that is not absent has a copy somewhere in the topic, which the consumer reads like any other message.
_ACCOUNT_FOR_PRESENT = """
INSERT OR IGNORE INTO accounted
SELECT :consumer, part, place FROM sent WHERE topic = :topic AND id NOT IN (SELECT id FROM absent)"""
_ACCOUNTED = """
SELECT count(*) FROM accounted WHERE consumer = :consumer AND part = :part AND place BETWEEN :first AND :last"""
_FIRST_ABSENT = "SELECT min(place) FROM absent WHERE part = :part"
_NOT_IN_SENT = "SELECT id FROM messages WHERE NOT EXISTS (SELECT 1 FROM sent WHERE topic = :topic AND id = messages.id)"
_ANY_UNKNOWN = """
SELECT EXISTS (
    SELECT FROM unnest(%(ids)s::text[]) AS given (id)
    WHERE NOT EXISTS (SELECT FROM {schema}.events WHERE events.id = {schema}.as_uuid(given.id) OFFSET 0)
)"""
# A consumer can extend an incident while the audit runs, and the new offsets have not been looked at.
_DELETE = "DELETE FROM {schema}.incidents WHERE right(id::text, 12) = %(id)s AND last_offset = %(last)s RETURNING 1"


class Accounts:
    """Of one consumer and topic. Use it while the topic's messages are in the scratch file."""

    def __init__(self, audit: AuditContext, consumer: str, topic: str) -> None:
        self._audit, self._consumer, self._topic = audit, consumer, topic
        self._absent_accounted = 0

    def add(self, events: list[Absent]) -> None:
        """These are gone from Kafka, and either need not come back or will be sent again by a repair."""
        self._audit.scratch.insert("accounted", [(self._consumer, it.partition, it.offset) for it in events])
        self._absent_accounted += len(events)

    def judge(self, incidents: list[Incident]) -> None:
        """Call it after the last `add`."""
        if incidents:
            self._audit.scratch.run(_ACCOUNT_FOR_PRESENT, consumer=self._consumer, topic=self._topic)
        report = self._audit.report
        is_whole = any(it.kind != IncidentKind.REMOVED for it in incidents) and self._is_topic_accounted_for()
        for it in incidents:
            unknown = self._unaccounted(it)
            if not unknown and (it.kind == IncidentKind.REMOVED or is_whole):
                report.repair.incidents += [it] if it.id else []
            elif it.kind == IncidentKind.REMOVED:
                detail = f"Kafka removed offsets {it.first_offset} to {it.last_offset} first"
                place = it.partition, it.first_offset
                report.add(Discrepancy("removed_unhandled", it.topic, detail, None, None, *place, it.consumer), unknown)
            else:
                reason = (
                    f"incident {it.id} ({it.kind}) stays open, because Kafka may have lost messages that are not among "
                    "the sent events that were read"
                )
                report.cannot_check(it.topic, reason, consumer=it.consumer)

    def _unaccounted(self, it: Incident) -> int:
        first, last = it.first_offset, it.last_offset
        if it.kind == IncidentKind.TOPIC_RECREATED:
            # The consumer had read these, so the oldest may be pruned. If the last is not, neither is any unread one.
            oldest = self._audit.scratch.scalar(_FIRST_ABSENT, part=it.partition)
            first = max(first, min(oldest or 0, last))
        span = {"consumer": self._consumer, "part": it.partition, "first": first, "last": last}
        return last - first + 1 - int(self._audit.scratch.scalar(_ACCOUNTED, **span))

    def _is_topic_accounted_for(self) -> bool:
        """A log that was truncated or replaced may also have lost messages past those that the consumer had read.

        Their offsets are unknown. So all the sent events must have been looked at, and no other producer be in sight.
        """
        scratch = self._audit.scratch
        if self._audit.since or self._absent_accounted < scratch.scalar("SELECT count(*) FROM absent"):
            return False
        # The messages that have no sent row in the scratch file may be ours too, if they came during the audit.
        return not any(
            self._audit.connection.scalar(_ANY_UNKNOWN, ids=array([row[0] for row in rows]))
            for rows in scratch.pages(_NOT_IN_SENT, topic=self._topic)
        )


def close(audit: AuditContext) -> int:
    """Delete those that the repair has put right, once their events are queued. Returns how many."""
    return sum(
        bool(audit.connection.scalar(_DELETE, id=it.id, last=it.last_offset)) for it in audit.report.repair.incidents
    )
