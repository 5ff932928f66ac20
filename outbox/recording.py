"""Add events to the caller's transaction."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Unpack, cast, overload
from uuid import UUID

from msgspec import UNSET

from outbox import timing, tracing
from outbox.classes import declarations
from outbox.db import statements
from outbox.db.statements import Statement
from outbox.db.transactions import AsyncTarget, SyncTarget
from outbox.errors import InvalidEventError
from outbox.message import EventRow, Headers, Message, RecordOptions, checked_headers, prepare, topic_of
from outbox.settings import HeadersFunction, for_recording, headers_function

_BYTES_PER_STATEMENT = 16_000_000
_FIRST_TIME = EventRow._fields.index("due_at")

# Each is called with the id drawn for an event that has a dedup_key, so that outbox.testing can remove a test's keys.
dedup_observers: list[Callable[[UUID], None]] = []

# Each statement takes its values in the order of EventRow's fields.

# Most events have no times. On a driver that does not prepare statements, such as psycopg2, planning the two
# expressions of _INSERT_TIMED would be a tenth of such an event's cost.
_INSERT = """
INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload)
VALUES (%s::uuid, %s, %s, %s, %s, %s, %s::json, %s)"""

_INSERT_TIMED = """
INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, due_at, deadline)
VALUES (%s::uuid, %s, %s, %s, %s, %s, %s::json, %s,
        coalesce(%s, clock_timestamp() + make_interval(secs => %s)),
        coalesce(%s, clock_timestamp() + make_interval(secs => %s)))"""

_INSERT_MANY = """
INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, due_at, deadline)
SELECT id::uuid, topic, key, type, source, content_type, headers::json, payload,
       coalesce(due_at, clock_timestamp() + make_interval(secs => due_in)),
       coalesce(deadline_at, clock_timestamp() + make_interval(secs => deadline_in))
FROM unnest(%b::text[], %b::text[], %b::bytea[], %b::text[], %b::text[], %b::text[], %b::text[], %b::bytea[],
            %b::timestamptz[], %b::float8[], %b::timestamptz[], %b::float8[], %b::bytea[])
    WITH ORDINALITY AS given (id, topic, key, type, source, content_type, headers, payload,
                              due_at, due_in, deadline_at, deadline_in, dedup_digest, place)
ORDER BY place"""

# Inserts an event that has a dedup_key only if it is the first with that key, and returns each key's first event.
# Keys are locked in sorted order, so that two calls with the same keys cannot deadlock. A conflict is met with
# DO UPDATE, because DO NOTHING would not return a row that committed while we waited for it.
_INSERT_DEDUPLICATED = """
WITH given AS MATERIALIZED (
    SELECT *
    FROM unnest(%b::text[], %b::text[], %b::bytea[], %b::text[], %b::text[], %b::text[], %b::text[], %b::bytea[],
                %b::timestamptz[], %b::float8[], %b::timestamptz[], %b::float8[], %b::bytea[])
        WITH ORDINALITY AS given (id, topic, key, type, source, content_type, headers, payload,
                                  due_at, due_in, deadline_at, deadline_in, dedup_digest, place)
), firsts AS (
    INSERT INTO {schema}.dedup_keys AS known (digest, event_id, expires_at)
    SELECT dedup_digest, id::uuid, greatest(now(), due_at, now() + make_interval(secs => due_in)) + interval '168 hours'
    FROM given WHERE dedup_digest IS NOT NULL ORDER BY dedup_digest
    ON CONFLICT (digest) DO UPDATE
    SET event_id = CASE WHEN known.expires_at > now() THEN known.event_id ELSE excluded.event_id END,
        expires_at = CASE WHEN known.expires_at > now() THEN known.expires_at ELSE excluded.expires_at END
    RETURNING digest, event_id
), recorded AS (
    INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, due_at, deadline)
    SELECT id::uuid, topic, key, type, source, content_type, headers::json, payload,
           coalesce(due_at, clock_timestamp() + make_interval(secs => due_in)),
           coalesce(deadline_at, clock_timestamp() + make_interval(secs => deadline_in))
    FROM given WHERE dedup_digest IS NULL OR id::uuid IN (SELECT event_id FROM firsts) ORDER BY place
)
SELECT digest, event_id::text FROM firsts"""


@overload
def record(session: SyncTarget, topic: str, data: object, **options: Unpack[RecordOptions]) -> UUID: ...
@overload
def record(session: SyncTarget, event: object, /, **options: Unpack[RecordOptions]) -> UUID: ...
def record(session: SyncTarget, topic: object, data: object = UNSET, **options: Unpack[RecordOptions]) -> UUID:
    """Add an event to the session's transaction, and return its id. Give a topic and data, or an `outbox.event`.

    The event is published if and only if you commit. This runs one INSERT on your connection, and never flushes or
    commits. Events that share a topic and key keep their commit order. Bad input raises an `OutboxError` before any
    SQL, so the transaction stays usable. If the topic has had the `dedup_key`, this only returns that event's id.
    """
    return record_many(session, [Message(topic, data, **options)])[0]


def record_many(session: SyncTarget, messages: Iterable[Message | object]) -> list[UUID]:
    """Record several Messages or instances of event classes, in order. If one is refused, none is recorded."""
    with _planned(messages) as plan:
        return plan.ids(statements.run(session, plan.statements()))


@overload
async def arecord(session: AsyncTarget, topic: str, data: object, **options: Unpack[RecordOptions]) -> UUID: ...
@overload
async def arecord(session: AsyncTarget, event: object, /, **options: Unpack[RecordOptions]) -> UUID: ...
async def arecord(session: AsyncTarget, topic: object, data: object = UNSET, **options: Unpack[RecordOptions]) -> UUID:
    """`record`, for an asynchronous session or connection."""
    return (await arecord_many(session, [Message(topic, data, **options)]))[0]


async def arecord_many(session: AsyncTarget, messages: Iterable[Message | object]) -> list[UUID]:
    """`record_many`, for an asynchronous session or connection."""
    with _planned(messages) as plan:
        return plan.ids(await statements.arun(session, plan.statements()))


def _planned(messages: Iterable[object]) -> "AbstractContextManager[_Plan]":
    """The plan, inside a tracing span if the application traces."""
    # A Pydantic model is iterable too. A list is asked about first, because the abstract class is slow to answer.
    if not isinstance(messages, (list, Iterable)) or type(messages) in declarations:
        raise InvalidEventError(f"Expected a list of outbox.Message, not {type(messages).__name__}.")
    return _traced(list(messages)) if tracing.is_on() else nullcontext(_Plan(messages, {}))


@contextmanager
def _traced(messages: list[object]) -> Iterator["_Plan"]:
    topics = set(map(topic_of, messages))
    with tracing.recording(topics.pop() if len(topics) == 1 else None, len(messages)) as trace:
        yield _Plan(messages, trace)


def _default_headers(function: HeadersFunction) -> Headers:
    given = function()
    if isinstance(given, Mapping):
        given = {name: value for name, value in given.items() if value is not None}
    try:
        return checked_headers(given)
    except InvalidEventError as error:
        raise InvalidEventError(f"In what the function of outbox.configure(headers=...) returned: {error}") from None


class _Plan:
    """The statements of one call. Every message is checked here, so that a refusal comes before any of them runs."""

    def __init__(self, messages: Iterable[object], trace: tracing.Carrier) -> None:
        settings = for_recording()
        defaults = _default_headers(hook) if (hook := headers_function()) else None
        # For each message its id, or the digest of its dedup_key, for which the database will return the id.
        self._ids: list[UUID | bytes] = []
        self._chunks: list[list[EventRow]] = []
        digests: set[bytes] = set()
        room = 0
        for message in messages:
            event_id, row, size = prepare(message, settings, trace, defaults)
            self._ids.append(row.dedup_digest or event_id)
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
        if not answers:  # no event has a dedup_key
            return cast(list[UUID], self._ids)
        firsts = {bytes(digest): UUID(event_id) for digest, event_id in answers}
        return [firsts[each] if isinstance(each, bytes) else each for each in self._ids]


def _statement(rows: list[EventRow]) -> Statement:
    if len(rows) == 1 and not rows[0].dedup_digest:
        content, times = rows[0][:_FIRST_TIME], rows[0][_FIRST_TIME:-1]
        return (_INSERT, content) if times == timing.UNTIMED else (_INSERT_TIMED, content + times)
    # A column that is all nulls is sent as one NULL, which unnest() pads to the length of the other arrays.
    arrays = tuple(list(column) if column.count(None) < len(rows) else None for column in zip(*rows, strict=True))
    return _INSERT_MANY if arrays[-1] is None else _INSERT_DEDUPLICATED, arrays
