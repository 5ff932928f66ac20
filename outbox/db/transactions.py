"""Find the caller's transaction, whichever kind of session or connection holds it."""

from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import Connection, Engine, insert, table
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from outbox.errors import TransactionError
from outbox.imports import is_instance

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

SyncTarget: TypeAlias = "Session | scoped_session[Any] | Connection | psycopg.Connection[Any]"
AsyncTarget: TypeAlias = "AsyncSession | async_scoped_session[Any] | AsyncConnection | psycopg.AsyncConnection[Any]"

_SESSIONS = (Session, scoped_session)
_ASYNCIO = "sqlalchemy.ext.asyncio"
# A session that routes reads to a replica chooses its connection by the kind of statement.
_A_WRITE = insert(table("events"))
_AUTOCOMMIT = (
    "The connection is in autocommit mode, so the event would not share a transaction with your writes. "
    "Use a connection without autocommit."
)


def connection_of(target: object, *, writes: bool = True) -> "Connection | psycopg.Connection[Any]":
    """Return the connection whose transaction the caller will commit. One that only reads may be in autocommit."""
    if isinstance(target, _SESSIONS):
        return _checked(_connection_of_session(target), writes)
    if isinstance(target, Connection):
        return _checked(target, writes)
    if is_instance(target, "psycopg", "Connection"):
        return checked_psycopg(target, writes=writes)  # type: ignore[no-any-return]
    if _is_async_psycopg(target) or is_instance(
        target, _ASYNCIO, "AsyncSession", "AsyncConnection", "async_scoped_session"
    ):
        raise TransactionError(
            f"{type(target).__name__} is asynchronous. Use the async form, such as `await outbox.arecord(...)`."
        )
    raise _unusable(target)


def async_wrapper_of(target: Any) -> "AsyncSession | AsyncConnection | None":
    """Return what can `run_sync` in the caller's transaction, or None for a plain psycopg connection."""
    if is_instance(target, _ASYNCIO, "AsyncSession", "AsyncConnection"):
        return target  # type: ignore[no-any-return]
    if is_instance(target, _ASYNCIO, "async_scoped_session"):
        return target()  # type: ignore[no-any-return]
    if _is_async_psycopg(target):
        return None
    if isinstance(target, Session | scoped_session | Connection) or is_instance(target, "psycopg", "Connection"):
        raise TransactionError(
            f"{type(target).__name__} is synchronous. Use the plain form, such as `outbox.record(...)`."
        )
    raise _unusable(target)


def _is_async_psycopg(target: object) -> bool:
    return is_instance(target, "psycopg", "AsyncConnection")


def checked_psycopg(connection: Any, *, writes: bool) -> Any:
    # Inside `with connection.transaction():` an autocommit connection does have a transaction.
    if writes and connection.autocommit and connection.info.transaction_status.name == "IDLE":
        raise TransactionError(_AUTOCOMMIT)
    return connection


def _checked(connection: Connection, writes: bool) -> Connection:
    if connection.dialect.name != "postgresql":
        raise TransactionError(f"The outbox needs a PostgreSQL connection, and this one is {connection.dialect.name}.")
    # SQLAlchemy's own accessors miss some of the ways to turn autocommit on.
    if writes and getattr(connection.connection.dbapi_connection, "autocommit", False):
        raise TransactionError(_AUTOCOMMIT)
    return connection


def _connection_of_session(session: "Session | scoped_session[Any]") -> Connection:
    try:
        return session.connection(bind_arguments={"clause": _A_WRITE})
    except UnboundExecutionError:
        raise TransactionError(
            "The session has no default bind. Pass the connection that makes the business change: "
            'session.connection(bind_arguments={"mapper": YourModel}).'
        ) from None


def _unusable(target: object) -> TransactionError:
    kind = type(target).__name__
    if isinstance(target, Engine) or is_instance(target, _ASYNCIO, "AsyncEngine"):
        return TransactionError(f"An {kind} has no transaction. Pass the session or connection that makes your change.")
    return TransactionError(f"Expected a SQLAlchemy session or connection, or a psycopg 3 connection, not {kind}.")
