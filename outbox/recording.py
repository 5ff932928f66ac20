"""Add events to the caller's transaction."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import cache
from typing import Any
from uuid import UUID

from msgspec import UNSET, UnsetType
from sqlalchemy import Connection
from sqlalchemy.exc import StatementError

from outbox import transactions
from outbox.errors import InvalidEventError, SchemaError
from outbox.message import EventRow, Headers, Key, Message, prepare
from outbox.settings import current
from outbox.transactions import AsyncTarget, SyncTarget

_INSERT = "INSERT INTO {schema}.events (id, topic, key, type, source, content_type, headers, payload, deadline) "
_VALUES = (
    "{id}::uuid, {topic}, {key}, {type}, {source}, {content_type}, {headers}::json, {payload}, "
    "coalesce({deadline_at}, clock_timestamp() + make_interval(secs => {deadline_in}))"
)
_ARRAY_TYPES = ("text", "text", "bytea", "text", "text", "text", "text", "bytea", "timestamptz", "float8")

_BYTES_PER_STATEMENT = 16_000_000
_MISSING_OBJECT = {"3F000", "42P01", "42703"}  # schema, table, column

_Statement = tuple[bool, tuple[Any, ...]]  # whether the parameters are arrays, and the parameters


def record(
    session: SyncTarget,
    topic: str,
    data: object,
    *,
    key: Key | UnsetType = UNSET,
    type: str | None = None,
    headers: Headers | None = None,
    deadline: timedelta | datetime | None = None,
) -> UUID:
    """Add an event to the session's transaction, and return its id.

    The event is published if and only if you commit. This runs one INSERT on your connection, and never flushes or
    commits. Events that share a topic and key keep their commit order. Bad input raises an `OutboxError` before any
    SQL, so the transaction stays usable.
    """
    return record_many(session, [Message(topic, data, key=key, type=type, headers=headers, deadline=deadline)])[0]


def record_many(session: SyncTarget, messages: Iterable[Message]) -> list[UUID]:
    """Record several events, in order. If one is refused, none is recorded."""
    ids, statements = _plan(messages)
    connection = transactions.connection_of(session)
    try:
        for many, parameters in statements:
            if isinstance(connection, Connection):
                connection.exec_driver_sql(_sql(many, connection.dialect.driver), parameters)
            else:
                connection.execute(_sql(many, "psycopg"), parameters)
    except Exception as error:
        _explain(error)
        raise
    return ids


async def arecord(
    session: AsyncTarget,
    topic: str,
    data: object,
    *,
    key: Key | UnsetType = UNSET,
    type: str | None = None,
    headers: Headers | None = None,
    deadline: timedelta | datetime | None = None,
) -> UUID:
    """`record`, for an asynchronous session or connection."""
    message = Message(topic, data, key=key, type=type, headers=headers, deadline=deadline)
    return (await arecord_many(session, [message]))[0]


async def arecord_many(session: AsyncTarget, messages: Iterable[Message]) -> list[UUID]:
    """`record_many`, for an asynchronous session or connection."""
    if not transactions.is_async_psycopg(session):
        return await transactions.run_sync(session, lambda sync: record_many(sync, messages))
    ids, statements = _plan(messages)
    connection = transactions.checked_psycopg(session)
    try:
        for many, parameters in statements:
            await connection.execute(_sql(many, "psycopg"), parameters)
    except Exception as error:
        _explain(error)
        raise
    return ids


def _plan(messages: Iterable[Message]) -> tuple[list[UUID], Iterator[_Statement]]:
    """Check every message before the first statement runs."""
    if not isinstance(messages, Iterable):
        raise InvalidEventError(f"Expected a list of outbox.Message, not {type(messages).__name__}.")
    settings = current()
    ids: list[UUID] = []
    chunks: list[list[EventRow]] = []
    room = 0
    for message in messages:
        event_id, row, size = prepare(message, settings)
        if size > room:
            chunks.append([])
            room = _BYTES_PER_STATEMENT
        ids.append(event_id)
        chunks[-1].append(row)
        room -= size
    return ids, map(_statement, chunks)


def _statement(rows: list[EventRow]) -> _Statement:
    if len(rows) == 1:
        return False, tuple(rows[0])
    # unnest() reads a missing array as a column of nulls.
    return True, tuple(list(column) if column.count(None) < len(rows) else None for column in zip(*rows, strict=True))


def _sql(many: bool, driver: str) -> str:
    return current().qualify(_template(many, driver))


@cache
def _template(many: bool, driver: str) -> str:
    # psycopg writes an array in half the time as binary.
    mark = "${}" if driver == "asyncpg" else "%b" if many and driver == "psycopg" else "%s"
    places = {field: mark.format(n) for n, field in enumerate(EventRow._fields, 1)}
    if not many:
        return f"{_INSERT}VALUES ({_VALUES.format_map(places)})"
    arrays = ", ".join(f"{place}::{kind}[]" for place, kind in zip(places.values(), _ARRAY_TYPES, strict=True))
    return (
        f"{_INSERT}SELECT {_VALUES.format_map({field: field for field in places})}\n"
        f"FROM unnest({arrays}) WITH ORDINALITY AS given ({', '.join(places)}, place) ORDER BY place"
    )


def _explain(error: Exception) -> None:
    """Keep the payload out of a database error's text, and name the fix for a missing schema."""
    cause: BaseException | None = error
    if isinstance(error, StatementError):
        error.hide_parameters = True
        cause = error.orig
    if (getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)) in _MISSING_OBJECT:
        raise SchemaError(
            f'The outbox schema "{current().schema}" is missing or outdated in this database. Run `outbox migrate`.'
        ) from error
