"""Find the caller's transaction, whichever kind of session or connection has it."""

from contextlib import suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Delete, Engine, Insert, MetaData, Table, Update, select
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from outbox.errors import TransactionError
from outbox.imports import is_instance

if TYPE_CHECKING:
    import psycopg
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session


class _Psycopg2Connection(Protocol):
    """Naming the class would make it Any, and so every argument right, for users who lack psycopg2's stubs."""

    def get_transaction_status(self) -> int: ...


class DjangoConnection(Protocol):
    def get_autocommit(self) -> bool: ...


SyncTarget: TypeAlias = (
    "Session | scoped_session[Any] | Connection | psycopg.Connection[Any] | _Psycopg2Connection | DjangoConnection"
)
AsyncTarget: TypeAlias = "AsyncSession | async_scoped_session[Any] | AsyncConnection | psycopg.AsyncConnection[Any]"

_IDLE = 0  # libpq's status of a connection that has no transaction, which both drivers pass on
_SESSIONS = (Session, scoped_session)
_ASYNCIO, _ASYNC_WRAPPERS = "sqlalchemy.ext.asyncio", ("AsyncSession", "AsyncConnection")
_AUTOCOMMIT = (
    "The connection is in autocommit mode, so the event would not share a transaction with your writes. "
    "Use a connection without autocommit."
)
_OUTSIDE_ATOMIC = (
    "Django commits each statement by itself here, so the event would not share a transaction with your writes. "
    "Put both inside `with transaction.atomic({using}):`."
)


class _AnyWrite(Insert, Update, Delete):  # type: ignore[misc]
    """A statement that is only ever shown to `get_bind`. Routers differ in which of these classes they look for."""

    inherit_cache = False


_EVENTS = Table("events", MetaData())
_A_READ, _A_WRITE = select(_EVENTS), _AnyWrite(_EVENTS)
# It has what routers read from a mapper. A real one would be announced to the application's listeners on Mapper.
_A_MAPPER = SimpleNamespace(class_=object, local_table=_EVENTS, persist_selectable=_EVENTS, tables=[_EVENTS])
_read_only: WeakKeyDictionary[Engine | Connection, bool] = WeakKeyDictionary()


def write_bind(session: "Session | scoped_session[Any] | AsyncSession") -> Engine | Connection:
    """Return the engine or connection that the session writes to, even if its `get_bind` sends reads to a replica.

    An `AsyncSession` gives the synchronous engine inside its own. Raises SQLAlchemy's `UnboundExecutionError` for a
    session that has binds only for particular tables.
    """
    given = session() if isinstance(session, scoped_session) else session
    plain = given if isinstance(given, Session) else given.sync_session
    if getattr(plain.get_bind, "__func__", None) is Session.get_bind:
        return plain.get_bind()
    # A write reaches `get_bind` in one of two forms: as a statement, or from a flush, as a mapper with no statement.
    for_flush = None
    with suppress(Exception):  # a router may know only the application's own mappers
        for_flush = bind_while_flushing(plain, mapper=_A_MAPPER)
    try:
        for_statement = bind_while_flushing(plain, clause=_A_WRITE)
    except (TypeError, AttributeError):  # a router may insist on a mapper
        if for_flush is None:
            raise
        return for_flush
    if for_flush is None or for_flush is for_statement or for_statement is not plain.get_bind(clause=_A_READ):
        return for_statement
    # The router sends all statements, reads too, to one database and unknown mappers to another. The first may be a
    # replica, or the main one of two primaries, and only the server can say which.
    return for_flush if _is_read_only(plain, for_statement) else for_statement


def bind_while_flushing(session: Session, **question: Any) -> Engine | Connection:
    # SQLAlchemy's documented RoutingSession recognises a write by this private flag, which nothing public can set.
    was_flushing, session._flushing = session._flushing, True
    try:
        return session.get_bind(**question)
    finally:
        session._flushing = was_flushing


def _is_read_only(session: Session, bind: Engine | Connection) -> bool:
    if bind not in _read_only:
        connection = session.connection(bind_arguments={"bind": bind})
        _read_only[bind] = connection.exec_driver_sql("SHOW transaction_read_only").scalar() == "on"
    return _read_only[bind]


def connection_of(target: object, *, writes: bool = True) -> Any:
    """Return the connection whose transaction the caller will commit. Autocommit is refused if we will write.

    It is SQLAlchemy's, Django's, or a driver's own.
    """
    if isinstance(target, _SESSIONS):
        return _checked(_connection_of_session(target), writes)
    if isinstance(target, Connection):
        return _checked(target, writes)
    if _is_psycopg(target):
        return checked_psycopg(target, writes=writes)
    if is_django(target):
        return checked_django(target, writes=writes)
    if _is_async_psycopg(target) or is_instance(target, _ASYNCIO, *_ASYNC_WRAPPERS, "async_scoped_session"):
        raise TransactionError(
            f"{type(target).__name__} is asynchronous. Use the async form, such as `await outbox.arecord(...)`."
        )
    raise _unusable(target)


def async_wrapper_of(target: Any) -> "AsyncSession | AsyncConnection | None":
    """Return what can `run_sync` in the caller's transaction, or None for a plain psycopg connection."""
    if is_instance(target, _ASYNCIO, *_ASYNC_WRAPPERS):
        return target  # type: ignore[no-any-return]
    if is_instance(target, _ASYNCIO, "async_scoped_session"):
        return target()  # type: ignore[no-any-return]
    if _is_async_psycopg(target):
        return None
    if isinstance(target, Session | scoped_session | Connection) or _is_psycopg(target) or is_django(target):
        raise TransactionError(
            f"{type(target).__name__} is synchronous. Use the plain form, such as `outbox.record(...)`."
        )
    raise _unusable(target)


def is_django(target: object) -> bool:
    """`django.db.connection` is a proxy for the default one of `django.db.connections`."""
    return is_instance(target, "django.db.backends.base.base", "BaseDatabaseWrapper") or is_instance(
        target, "django.utils.connection", "ConnectionProxy"
    )


def _is_psycopg(target: object) -> bool:
    return is_instance(target, "psycopg", "Connection") or is_instance(target, "psycopg2.extensions", "connection")


def _is_async_psycopg(target: object) -> bool:
    return is_instance(target, "psycopg", "AsyncConnection")


def checked_psycopg(connection: Any, *, writes: bool) -> Any:
    # Inside `with connection.transaction():`, or after a BEGIN, an autocommit connection does have a transaction.
    if writes and connection.autocommit and connection.info.transaction_status == _IDLE:
        raise TransactionError(_AUTOCOMMIT)
    return connection


def checked_django(connection: Any, *, writes: bool) -> Any:
    if connection.vendor != "postgresql":
        raise TransactionError(f"The outbox needs PostgreSQL, and {connection.alias!r} is {connection.vendor}.")
    if writes and connection.get_autocommit():
        using = "" if connection.alias == "default" else f"using={connection.alias!r}"
        raise TransactionError(_OUTSIDE_ATOMIC.format(using=using))
    return connection


def _checked(connection: Connection, writes: bool) -> Connection:
    if connection.dialect.name != "postgresql":
        raise TransactionError(f"The outbox needs a PostgreSQL connection, and this one is {connection.dialect.name}.")
    # The driver is asked, because SQLAlchemy does not know of autocommit that was turned on through connect_args.
    if writes and getattr(connection.connection.dbapi_connection, "autocommit", False):
        raise TransactionError(_AUTOCOMMIT)
    return connection


def _connection_of_session(session: "Session | scoped_session[Any]") -> Connection:
    try:
        return session.connection(bind_arguments={"bind": write_bind(session)})
    except UnboundExecutionError:
        raise TransactionError(
            "The session has no default bind. Pass the connection that makes the business change: "
            'session.connection(bind_arguments={"mapper": YourModel}).'
        ) from None


def _unusable(target: object) -> TransactionError:
    kind = type(target).__name__
    if isinstance(target, Engine) or is_instance(target, _ASYNCIO, "AsyncEngine"):
        return TransactionError(f"An {kind} has no transaction. Pass the session or connection that makes your change.")
    return TransactionError(
        f"Expected a SQLAlchemy session or connection, or a connection of psycopg, psycopg2 or Django, not {kind}."
    )
