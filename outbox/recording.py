"""Add events to the caller's transaction."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from msgspec import UNSET, UnsetType

from outbox import timing, tracing
from outbox.db import statements
from outbox.db.statements import PlainInsert, Statement
from outbox.db.transactions import AsyncTarget, SyncTarget
from outbox.errors import InvalidEventError
from outbox.message import EventRow, Headers, Key, Message, is_topic, prepare
from outbox.settings import current

_BYTES_PER_STATEMENT = 16_000_000

# Each is told the id drawn for an event with a dedup_key. That is how outbox.testing knows which keys are a test's.
dedup_observers: list[Callable[[UUID], None]] = []

_INSERT = """
INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, due_at, deadline)"""
_CONTENT = "{id}::uuid, {topic}, {key}, {type}, {source}, {content_type}, {headers}::json, {payload}"
_TIMES = """
coalesce({due_at}, clock_timestamp() + make_interval(secs => {due_in})),
coalesce({deadline_at}, clock_timestamp() + make_interval(secs => {deadline_in}))"""
_FIRST_TIME = EventRow._fields.index("due_at")
_PLACES = dict.fromkeys(EventRow._fields, "%s")
_COLUMNS = f"{_CONTENT}, {_TIMES}".format_map({name: name for name in EventRow._fields})
_TYPES = ("text", "text", "bytea", "text", "text", "text", "text", "bytea", *("timestamptz", "float8") * 2, "bytea")
_ARRAYS = ", ".join(f"%b::{kind}[]" for kind in _TYPES)
_GIVEN = f"unnest({_ARRAYS}) WITH ORDINALITY AS given ({', '.join(EventRow._fields)}, place)"

# Where statements are not prepared, as on psycopg2, planning the times would be a tenth of an event's cost.
_UNTIMED = PlainInsert(f"{_INSERT} VALUES ({_CONTENT.format_map(_PLACES)}, NULL, NULL)")
_TIMED = f"{_INSERT} VALUES ({_CONTENT.format_map(_PLACES)}, {_TIMES.format_map(_PLACES)})"
_MANY = f"{_INSERT} SELECT {_COLUMNS} FROM {_GIVEN} ORDER BY place"
# DO UPDATE, because DO NOTHING would not return a row that committed while we waited for it.
_GUARDED = f"""
WITH given AS MATERIALIZED (SELECT * FROM {_GIVEN}), firsts AS (
    INSERT INTO {{schema}}.dedup_keys AS known (digest, event_id, expires_at)
    SELECT dedup_digest, id::uuid, greatest(now(), due_at, now() + make_interval(secs => due_in)) + interval '168 hours'
    FROM given WHERE dedup_digest IS NOT NULL ORDER BY dedup_digest
    ON CONFLICT (digest) DO UPDATE
    SET event_id = CASE WHEN known.expires_at > now() THEN known.event_id ELSE excluded.event_id END,
        expires_at = CASE WHEN known.expires_at > now() THEN known.expires_at ELSE excluded.expires_at END
    RETURNING digest, event_id
), recorded AS (
    {_INSERT} SELECT {_COLUMNS} FROM given
    WHERE dedup_digest IS NULL OR id::uuid IN (SELECT event_id FROM firsts) ORDER BY place
)
SELECT digest, event_id::text FROM firsts"""


def record(
    session: SyncTarget,
    topic: str,
    data: object,
    *,
    key: Key | UnsetType = UNSET,
    type: str | None = None,
    headers: Headers | None = None,
    delay: timedelta | None = None,
    at: datetime | None = None,
    deadline: timedelta | datetime | None = None,
    dedup_key: Key | None = None,
) -> UUID:
    """Add an event to the session's transaction, and return its id.

    The event is published if and only if you commit. This runs one INSERT on your connection, and never flushes or
    commits. Events that share a topic and key keep their commit order. Bad input raises an `OutboxError` before any
    SQL, so the transaction stays usable. If the topic has had the `dedup_key`, this only returns that event's id.
    """
    message = Message(
        topic, data, key=key, type=type, headers=headers, delay=delay, at=at, deadline=deadline, dedup_key=dedup_key
    )
    event_id, insert = _unplanned(message)
    if event_id is None:
        return record_many(session, [message])[0]
    statements.run(session, insert)
    return event_id


def record_many(session: SyncTarget, messages: Iterable[Message]) -> list[UUID]:
    """Record several events, in order. If one is refused, none is recorded."""
    with _planned(messages) as plan:
        return plan.ids(statements.run(session, plan.statements()))


async def arecord(
    session: AsyncTarget,
    topic: str,
    data: object,
    *,
    key: Key | UnsetType = UNSET,
    type: str | None = None,
    headers: Headers | None = None,
    delay: timedelta | None = None,
    at: datetime | None = None,
    deadline: timedelta | datetime | None = None,
    dedup_key: Key | None = None,
) -> UUID:
    """`record`, for an asynchronous session or connection."""
    message = Message(
        topic, data, key=key, type=type, headers=headers, delay=delay, at=at, deadline=deadline, dedup_key=dedup_key
    )
    event_id, insert = _unplanned(message)
    if event_id is None:
        return (await arecord_many(session, [message]))[0]
    await statements.arun(session, insert)
    return event_id


async def arecord_many(session: AsyncTarget, messages: Iterable[Message]) -> list[UUID]:
    """`record_many`, for an asynchronous session or connection."""
    with _planned(messages) as plan:
        return plan.ids(await statements.arun(session, plan.statements()))


def _unplanned(message: Message) -> tuple[UUID | None, list[Statement]]:
    """The id and INSERT of an event that needs no plan, as most do. A plan would be a good part of their time."""
    if message.dedup_key is not None or tracing.is_on():
        return None, []
    event_id, row, _ = prepare(message, current())
    return event_id, [_single(row)]


def _planned(messages: Iterable[Message]) -> "AbstractContextManager[_Plan]":
    if not isinstance(messages, Iterable):
        raise InvalidEventError(f"Expected a list of outbox.Message, not {type(messages).__name__}.")
    return _traced(list(messages)) if tracing.is_on() else nullcontext(_Plan(messages, {}))


@contextmanager
def _traced(messages: list[Message]) -> Iterator["_Plan"]:
    topics = {each.topic for each in messages if isinstance(each, Message) and is_topic(each.topic)}
    with tracing.recording(str.__str__(topics.pop()) if len(topics) == 1 else None, len(messages)) as trace:
        yield _Plan(messages, trace)


class _Plan:
    """Checks every message before the first statement runs."""

    def __init__(self, messages: Iterable[Message], trace: tracing.Carrier) -> None:
        settings = current()
        self._names: list[UUID | bytes] = []  # an id, or a digest that the database will answer with one
        self._chunks: list[list[EventRow]] = []
        digests: set[bytes] = set()
        room = 0
        for message in messages:
            event_id, row, size = prepare(message, settings, trace)
            self._names.append(row.dedup_digest or event_id)
            if row.dedup_digest in digests:
                continue
            if row.dedup_digest:
                digests.add(row.dedup_digest)
                for observer in dedup_observers:
                    observer(event_id)
            if size > room:
                self._chunks.append([])
                room = _BYTES_PER_STATEMENT
            self._chunks[-1].append(row)
            room -= size

    def statements(self) -> Iterator[Statement]:
        return map(_statement, self._chunks)

    def ids(self, answers: list[Any]) -> list[UUID]:
        firsts = {bytes(digest): UUID(event_id) for digest, event_id in answers}
        return [firsts[name] if isinstance(name, bytes) else name for name in self._names]


def _single(row: EventRow) -> Statement:
    return (_UNTIMED, row[:_FIRST_TIME]) if row[_FIRST_TIME:-1] == timing.UNTIMED else (_TIMED, row[:-1])


def _statement(rows: list[EventRow]) -> Statement:
    if len(rows) == 1 and not rows[0].dedup_digest:
        return _single(rows[0])
    # unnest() reads a missing array as a column of nulls.
    arrays = tuple(list(column) if column.count(None) < len(rows) else None for column in zip(*rows, strict=True))
    return _MANY if arrays[-1] is None else _GUARDED, arrays
