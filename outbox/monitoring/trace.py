"""One event as an operator sees it: its status, its failed attempts, and what it is still waiting for."""

import re
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from outbox import event_status
from outbox.db.database import Rows
from outbox.errors import OutboxError
from outbox.event_status import Status
from outbox.monitoring import collector, steering
from outbox.monitoring.subscribers import Absence, Subscribers

LATE_SECONDS = 5  # a working relay publishes an event well within this of its due time
SHORT_ID = 12  # lists print this many of an id's last characters. A UUIDv7's first ones are only its time

_NOW = "SELECT now(), EXISTS (SELECT FROM {schema}.lease WHERE expires_at > now())"
_EVENT = "SELECT {schema}.status(id)::text AS status, key, source FROM {schema}.events WHERE id = %(id)s"
_ENDING_IN = "SELECT id FROM {schema}.events WHERE right(id::text, %(length)s) = %(end)s LIMIT 2"

_FAILED_ATTEMPTS = """
SELECT consumer, failed_at, attempt, error_class, error FROM {schema}.failed_attempts
WHERE event_id = %(id)s AND (%(source)s::text IS NULL OR source = %(source)s) ORDER BY failed_at"""
_BLOCKERS = """
SELECT it.consumer, head.*, (
    SELECT count(*) FROM {schema}.parked WHERE lane = it.lane AND consumer = it.consumer AND holds AND place < it.place
) FROM {schema}.parked AS it, LATERAL (
    SELECT event_id, state, error_class FROM {schema}.parked
    WHERE lane = it.lane AND consumer = it.consumer AND holds AND place < it.place ORDER BY place LIMIT 1
) AS head
WHERE it.event_id = %(id)s AND (%(source)s::text IS NULL OR it.source = %(source)s) AND it.state = 'waiting'
UNION ALL
SELECT NULL, head.* FROM {schema}.held AS it, LATERAL (
    SELECT event_id::text, state, error_class, count(*) OVER () FROM {schema}.held
    WHERE topic = it.topic AND key_hash = it.key_hash AND holds AND (state <> 'waiting' OR stamp < it.stamp)
    ORDER BY state = 'waiting', stamp LIMIT 1
) AS head
WHERE it.event_id = %(uuid)s::uuid AND it.state = 'waiting'"""


@dataclass(frozen=True)
class FailedAttempt:
    consumer: str
    failed_at: datetime
    attempt: int  # it starts from 1 again after a replay
    error_class: str
    error: str | None


@dataclass(frozen=True)
class Blocker:
    """The first of the `ahead` events of the same key that must go before this one."""

    consumer: str | None  # None at the relay
    id: str
    state: str
    error_class: str | None
    ahead: int


@dataclass(frozen=True)
class Trace:
    status: Status
    key: bytes | None
    absent: dict[str, Absence]  # the consumers of its topic that have no row for it
    failed_attempts: list[FailedAttempt]
    blockers: list[Blocker]
    late_seconds: float  # for which it has been due and unsent, or 0 if it is not late
    is_relay_active: bool
    hindrances: dict[str, str]  # of the consumers that are not running, or are paused
    present_names: dict[str, str]  # of those that have been renamed

    def name_of(self, consumer: str) -> str:
        return self.present_names.get(consumer, consumer)


class TraceReader:
    def __init__(self, rows: Rows) -> None:
        self._rows, self._subscribers = rows, Subscribers(rows)
        self._now, self._is_relay_active = rows(_NOW)[0]
        self._live = frozenset(it.consumer for it in collector.live_processes(rows) if it.consumer)
        self._pauses, self._names = steering.pauses(rows, []), steering.present_names(rows)

    def trace(self, event_id: UUID) -> Trace | None:
        if not (found := self._rows(_EVENT, id=event_id)):
            return None
        [(answer, key, source)] = found
        status = event_status.decode(answer)
        has_failed = any(it.last_error or it.outcome != "processed" for it in status.consumers.values())
        is_waiting = status.state == "held" or any(it.outcome == "waiting" for it in status.consumers.values())
        absent = self._subscribers.absent(status)
        hindrances = {name: self._hindrance(name, status.topic) for name in (*status.consumers, *absent)}
        return Trace(
            status,
            key,
            absent,
            failed_attempts(self._rows, str(event_id), source) if has_failed else [],
            blockers(self._rows, str(event_id), source) if is_waiting else [],
            self._lateness(status),
            self._is_relay_active,
            {name: why for name, why in hindrances.items() if why},
            self._names,
        )

    def _hindrance(self, consumer: str, topic: str) -> str | None:
        if consumer not in self._live:
            return "not running"
        return "paused" if any(it.covers(consumer, topic) for it in self._pauses) else None

    def _lateness(self, it: Status) -> float:
        seconds: float = (self._now - max(it.recorded_at, it.due_at or it.recorded_at)).total_seconds()
        return seconds if it.state in ("scheduled", "pending") and seconds > LATE_SECONDS else 0


def failed_attempts(rows: Rows, event_id: str, source: str | None = None) -> list[FailedAttempt]:
    return [FailedAttempt(*row) for row in rows(_FAILED_ATTEMPTS, id=event_id, source=source)]


def blockers(rows: Rows, event_id: str, source: str | None = None) -> list[Blocker]:
    return [Blocker(*row) for row in rows(_BLOCKERS, id=event_id, uuid=as_uuid(event_id), source=source)]


def as_uuid(text: str) -> UUID | None:
    try:
        return UUID(text.strip())
    except ValueError:
        return None


def as_short_id(text: str) -> str | None:
    """The end of a UUID as a list prints it, with or without the dots before it."""
    found = re.fullmatch(rf"(?:…|\.\.\.)?([0-9a-f]{{{SHORT_ID}}})", text.strip().lower())
    return found[1] if found else None


def full_id(rows: Rows, text: str) -> UUID | None:
    """No index serves a short id, so looking for one reads the id of every event."""
    if not (end := as_short_id(text)):
        return as_uuid(text)
    found = rows(_ENDING_IN, length=SHORT_ID, end=end)
    if len(found) > 1:
        raise OutboxError(f"Several ids end so, such as {found[0].id} and {found[1].id}. Give a whole one.")
    return found[0].id if found else None
