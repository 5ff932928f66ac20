"""Find where a test's events are: in a transaction that it keeps open, or committed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import Connection, Engine, NullPool, SingletonThreadPool, StaticPool
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session, scoped_session

from outbox.db.transactions import DjangoConnection, is_django
from outbox.errors import TransactionError
from outbox.imports import is_instance

if TYPE_CHECKING:
    from outbox.testing.django_bind import DjangoBind

Given: TypeAlias = "Session | scoped_session[Any] | Connection | Engine | DjangoConnection"
Bind: TypeAlias = "Session | scoped_session[Any] | Connection | Engine | DjangoBind"

_ASYNCIO = "sqlalchemy.ext.asyncio"
_SYNC_SIDES = {"AsyncSession": "sync_session", "AsyncConnection": "sync_connection", "AsyncEngine": "sync_engine"}
_HAS_WRITTEN = "SELECT pg_current_xact_id_if_assigned() IS NOT NULL"


def checked(bind: object) -> Bind:
    if isinstance(bind, Session | scoped_session | Connection | Engine):
        return bind
    if is_django(bind):
        from outbox.testing.django_bind import DjangoBind

        return DjangoBind(bind)
    if is_instance(bind, _ASYNCIO, "async_scoped_session", *_SYNC_SIDES):
        raise TransactionError(
            f"{type(bind).__name__} is asynchronous. Use `async with outbox.testing.awatch(...)` in an async fixture."
        )
    raise TransactionError(
        f"Expected a SQLAlchemy Session, Connection or Engine, or Django's connection, not {type(bind).__name__}."
    )


def sync_side(bind: Any) -> Bind:
    if is_instance(bind, _ASYNCIO, "async_scoped_session"):
        bind = bind()
    for kind, side in _SYNC_SIDES.items():
        if is_instance(bind, _ASYNCIO, kind):
            return checked(getattr(bind, side))
    raise TransactionError(
        f"Expected an AsyncSession, AsyncConnection or AsyncEngine, not {type(bind).__name__}. "
        "For a synchronous one, use outbox.testing.watch(...)."
    )


def session_of(bind: Bind) -> Session | None:
    return bind() if isinstance(bind, scoped_session) else bind if isinstance(bind, Session) else None


def django_of(bind: Bind) -> "DjangoBind | None":
    return None if isinstance(bind, Session | scoped_session | Connection | Engine) else bind


def locate(bind: Bind) -> Connection | Engine:
    """The connection whose open transaction has the test's work, or the engine if all of that is committed."""
    if not isinstance(bind, Session | scoped_session | Connection | Engine):
        return bind.locate()
    session = session_of(bind)
    found = bind if isinstance(bind, Connection | Engine) else _default_bind(bind)
    if found.dialect.name != "postgresql":
        raise TransactionError(f"The outbox needs PostgreSQL in tests too, and this database is {found.dialect.name}.")
    if isinstance(found, Connection):
        return found if found.in_transaction() else _apart(found.engine)
    # After a commit, a session begins another transaction at its first read, and nobody will commit that one. So only
    # a transaction that has written counts as the test's.
    if session and session.in_transaction() and session.connection().exec_driver_sql(_HAS_WRITTEN).scalar():
        return session.connection()
    return _apart(found)


@contextmanager
def undone(place: Connection | Engine) -> Iterator[Connection]:
    """A connection that sees what the test sees. Whatever is done on it is rolled back."""
    if isinstance(place, Engine):
        with place.connect() as connection:
            yield connection
        return
    # Not begin_nested(), which would call the test's own listeners for savepoints.
    place.exec_driver_sql("SAVEPOINT outbox_look")
    try:
        yield place
    finally:
        place.exec_driver_sql("ROLLBACK TO outbox_look")
        place.exec_driver_sql("RELEASE outbox_look")


def _apart(engine: Engine) -> Engine:
    """Some pools lend a connection that is in use, and our commit or rollback would end the test's transaction."""
    pool = engine.pool
    if not isinstance(pool, StaticPool | SingletonThreadPool):
        return engine

    def connect() -> Any:
        opened = pool.recreate().connect()  # with the application's connect arguments and listeners
        opened.detach()
        if isinstance(pool, StaticPool) and opened.dbapi_connection is pool.connection.dbapi_connection:
            raise TransactionError(
                "The engine's creator always returns one connection, whose transaction is the test's to end. "
                "Pass a Connection that is in a transaction, or a Session bound to one."
            )
        return opened.dbapi_connection

    own = NullPool(connect, dialect=engine.dialect)
    return Engine(own, engine.dialect, engine.url, execution_options=engine.get_execution_options())


def _default_bind(session: "Session | scoped_session[Any]") -> Connection | Engine:
    try:
        return session.get_bind()
    except UnboundExecutionError:
        raise TransactionError(
            "The session has no default bind. Pass the connection or engine that reaches the outbox tables."
        ) from None
