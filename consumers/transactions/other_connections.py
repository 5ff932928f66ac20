"""Refuse a handler's writes on any other SQLAlchemy connection to its database.

They would commit apart from the event, and again on every retry. Such a connection may still read and lock rows, so it
cannot simply be made read-only, and in autocommit there is no COMMIT to stop. So each statement is judged before it is
sent.
"""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, event
from sqlalchemy.dialects.postgresql.base import PGDialect

from outbox.consumers.transactions.checkout import READ_ONLY, driver_of
from outbox.consumers.transactions.connection import SessionConnection
from outbox.consumers.transactions.scope import Scope, current, independent
from outbox.consumers.transactions.sql_text import Effect, calls_volatile, effect_of
from outbox.errors import sqlstate

_REFUSAL = (
    "The handler wrote to its database on another connection, which would commit apart from the event, and again on "
    "every retry. Use the handler's session, or on its thread a session on the engine of the Consumer's "
    "session_factory. If the write must survive a rollback, make it inside `with outbox.consumers.independent():`."
)
# URLs cannot tell, since one database has many: through a pooler, by another host name, or as another role.
_IDENTITY = (
    "SELECT current_database()::text",
    "SELECT extract(epoch FROM pg_postmaster_start_time())::text",
)


# These are the dialect's events, and not the engine's, which would slow every statement of the application.


@event.listens_for(PGDialect, "do_execute")
def _on_execute(cursor: Any, sql: str, values: Any, context: Any) -> bool:
    return _ran(context, sql, lambda: context.dialect.do_execute(cursor, sql, values, context))


@event.listens_for(PGDialect, "do_executemany")
def _on_executemany(cursor: Any, sql: str, values: Any, context: Any) -> bool:
    return _ran(context, sql, lambda: context.dialect.do_executemany(cursor, sql, values, context))


@event.listens_for(PGDialect, "do_execute_no_params")
def _on_execute_no_params(cursor: Any, sql: str, context: Any) -> bool:
    return _ran(context, sql, lambda: context.dialect.do_execute_no_params(cursor, sql, context))


def _ran(context: Any, sql: str, execute: Callable[[], None]) -> bool:
    """Raise, or run the statement and return True, or leave it to SQLAlchemy and return False."""
    scope = current()
    if scope is None or context is None or isinstance(connection := context.root_connection, SessionConnection):
        return False
    is_write = effect_of(sql) is Effect.WRITE
    may_write = is_write or calls_volatile(
        sql, lambda query: _is_same_database(scope, connection) and _value(connection, query)
    )
    if not (may_write and _is_same_database(scope, connection)):
        return False
    # Most functions are VOLATILE only because that is the default, so the server is left to judge a call to one.
    if is_write or not _ran_read_only(connection, execute):
        scope.guard.refuse(_REFUSAL)
    return True


def _ran_read_only(connection: Connection, execute: Callable[[], None]) -> bool:
    """Returns False if the statement tried to write. A read-only mode ends with the savepoint that it was set in."""
    driver = driver_of(connection)
    has_begun = hasattr(driver, "info") and driver.info.transaction_status == TransactionStatus.INTRANS
    if getattr(driver, "autocommit", False) and not has_begun:
        before, after, undo = ["BEGIN READ ONLY"], "COMMIT", "ROLLBACK"
    else:
        before, after = ["SAVEPOINT outbox_read", "SET LOCAL transaction_read_only = on"], "RELEASE outbox_read"
        undo = "ROLLBACK TO outbox_read"
    for command in before:
        _value(connection, command)
    try:
        execute()
    except Exception as error:
        with suppress(Exception):  # the connection may have been lost
            _value(connection, undo)
        if sqlstate(error) == READ_ONLY:
            return False
        raise
    _value(connection, after)
    return True


def _is_same_database(scope: Scope, connection: Connection) -> bool:
    pool = connection.engine.pool
    if pool is scope.claimed.engine.pool or (scope.home is not None and pool is scope.home.engine.pool):
        return True
    if pool not in scope.same_database:
        scope.same_database[pool] = all(_value(connection, query) == _handlers(scope, query) for query in _IDENTITY)
    return scope.same_database[pool]


def _handlers(scope: Scope, query: str) -> Any:
    """The handler's own connection cannot answer another thread, nor after an error has aborted its transaction."""
    if scope.thread == threading.get_ident() and scope.commands.is_sound and not scope.guard.is_shut:
        return scope.commands.value(query)
    with independent(), (scope.home or scope.claimed).engine.connect() as connection:
        return connection.exec_driver_sql(query).scalar()


def _value(connection: Connection, query: str) -> Any:
    """On the driver's cursor, so that no listener hears of it, ours included."""
    with closing(connection.connection.cursor()) as cursor:
        cursor.execute(query)
        return cursor.fetchall()[0][0] if cursor.description else None
