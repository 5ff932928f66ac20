"""Read the events that would be published if the test's transaction committed now."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

import msgspec
from sqlalchemy import Connection, Engine

from outbox.consumers.event import MessageProperties
from outbox.consumers.messages import decoding
from outbox.consumers.messages.envelope import Envelope
from outbox.db import statements
from outbox.relay.buffer.row import Row
from outbox.relay.reading import pending
from outbox.settings import current
from outbox.testing import binds

# What COMMIT would run, inside a savepoint that is rolled back. So the order, and what cancel() withdraws, are real.
# queue_event() knows this statement by its text. Under any other SET CONSTRAINTS, it still waits for COMMIT.
_AS_IF_COMMITTED = "SET CONSTRAINTS {schema}.stamp_at_commit, {schema}.withdraw_at_commit IMMEDIATE"

_QUEUED_AFTER = """
SELECT event_id, min(stamp) AS stamp FROM (SELECT %s::bigint AS above) AS given, LATERAL (
    SELECT event_id, stamp FROM {schema}.pending UNION ALL SELECT event_id, stamp FROM {schema}.scheduled
    UNION ALL SELECT event_id, stamp FROM {schema}.held
    UNION ALL SELECT unnest(event_ids), unnest(stamps) FROM {schema}.sent_batches WHERE above < ANY (stamps)
) AS anywhere
WHERE stamp > above AND event_id IS NOT NULL GROUP BY event_id"""

_EVENTS = f"""
SELECT stamp, id::text, topic, key, payload, type, source, content_type, headers::text, recorded_at, due_at, deadline,
       due_at > clock_timestamp() AS is_delayed
FROM ({_QUEUED_AFTER}) AS queued JOIN {{schema}}.events ON id = event_id
WHERE id::text NOT IN (SELECT unnest(%s::text[])) ORDER BY stamp"""


@dataclass(frozen=True)
class Recorded(MessageProperties):
    """An event as a handler with a plain `Event` would see it, but with the UUID that `record()` returned.

    If it was asked for by its event class, `data` is an instance of that.
    """

    id: UUID
    topic: str = field(compare=False)
    key: str | None = field(compare=False)
    type: str = field(compare=False)
    data: Any = field(compare=False)
    headers: dict[str, str] = field(compare=False, repr=False)
    due_at: datetime | None = field(compare=False, repr=False)
    deadline: datetime | None = field(compare=False, repr=False)
    _message: Envelope = field(compare=False, repr=False)
    _is_delayed: bool = field(compare=False, repr=False)  # when it was read


@dataclass(frozen=True)
class Checkpoint:
    """The moment from which events are the test's own."""

    stamp: int
    earlier: frozenset[str] = frozenset()  # recorded before it in the open transaction, and so not stamped yet

    @classmethod
    def now(cls, place: Connection | Engine) -> "Checkpoint":
        with binds.undone(place) as connection:
            [(stamp,)] = statements.run(connection, [(pending.LAST_STAMP, ())])
        return cls(stamp, frozenset(str(event.id) for event in cls(stamp).events(place)))

    def events(self, place: Connection | Engine, *, without: Iterable[str] = ()) -> list[Recorded]:
        """Those since the checkpoint, in commit order."""
        values = self.stamp, [*self.earlier, *without]
        with binds.undone(place) as connection:
            rows = statements.run(connection, [(_AS_IF_COMMITTED, ()), (_EVENTS, values)])
        return [_read(row) for row in rows]


def _read(row: Any) -> Recorded:
    message = _as_published(row)
    try:
        data = decoding.untyped(message)
    except (ValueError, msgspec.DecodeError):  # written by SQL
        data = message.value
    shown = row.topic, message.key_text(), row.type, data, message.other_headers(), row.due_at, row.deadline
    return Recorded(UUID(row.id), *shown, message, bool(row.is_delayed))


def _as_published(row: Any) -> Envelope:
    key, payload = (None if raw is None else bytes(raw) for raw in (row.key, row.payload))
    sent = Row(
        request=0,
        stamp=row.stamp,
        id=row.id,
        size=0,
        key=key,
        payload=payload,
        type=row.type,
        source=row.source,
        time=_instant(row.recorded_at),
        content_type=row.content_type,
        extra_headers=row.headers,
        due=row.due_at and _instant(row.due_at),
        deadline=row.deadline and _instant(row.deadline),
        expires_at=None,
        hold=None,
    )
    given = sent.headers(current().debezium_id_header)
    headers = {name: value.encode() if isinstance(value, str) else value for name, value in given.items()}
    return Envelope(row.topic, 0, 0, key, int(row.recorded_at.timestamp() * 1000), headers, payload)


def _instant(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
