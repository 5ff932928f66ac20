"""Refuse a handler's writes on any other connection of SQLAlchemy's or Django's to its database.

They would commit apart from the event, and again on every retry. Such a connection may still read and lock rows, so it
cannot simply be made read-only, and in autocommit there is no COMMIT to stop. So each statement is judged before it is
sent.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache
from importlib import import_module
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, event
from sqlalchemy.dialects.postgresql.base import PGDialect

from outbox.consumers.transactions.checkout import READ_ONLY, driver_of
from outbox.consumers.transactions.connection import SessionConnection
from outbox.consumers.transactions.guard import text_of
from outbox.consumers.transactions.scope import BaseScope, independent, of_any_kind
from outbox.consumers.transactions.sql_text import Effect, calls_volatile, effect_of
from outbox.errors import sqlstate

_REFUSAL = (
    "The handler wrote to its database on another connection, which would commit apart from the event, and again on "
    "every retry. {advice} If the write must survive a rollback, make it inside "
    "`with outbox.consumers.independent():`."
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
    scope = of_any_kind()
    if scope is None or context is None or isinstance(connection := context.root_connection, SessionConnection):
        return False
    return _judge(scope, connection.engine.pool, driver_of(connection), sql, execute)


def watch() -> None:
    """Call it before each handler, since the application can load Django at any time. We never do."""
    if django_db := sys.modules.get("django.db"):
        _watch_new_django_connections()
        if import_module("django.conf").settings.configured:
            for connection in django_db.connections.all(initialized_only=True):  # those of this thread
                _watch_django(connection)


@cache
def _watch_new_django_connections() -> None:
    import_module("django.db.backends.signals").connection_created.connect(_watch_django)


def _watch_django(connection: Any, **_: object) -> None:
    if connection.vendor == "postgresql" and _on_django_execute not in connection.execute_wrappers:
        # Not last: a connection can open inside the application's `execute_wrapper()` block, whose end pops the last.
        connection.execute_wrappers.insert(0, _on_django_execute)


# Now too, because a thread that a handler will use, such as that of sync_to_async, may connect before the first call.
if "django.db" in sys.modules:
    _watch_new_django_connections()


def _on_django_execute(execute: Callable[..., Any], sql: Any, values: Any, many: bool, context: Any) -> Any:
    scope, connection = of_any_kind(), context["connection"]
    if scope is None or connection.connection is scope.commands.driver:
        return execute(sql, values, many, context)
    results = []

    def run() -> None:
        results.append(execute(sql, values, many, context))

    if not _judge(scope, connection.alias, connection.connection, text_of(sql, context["cursor"].cursor), run):
        run()
    return results[0]


def _judge(scope: BaseScope, source: object, driver: Any, sql: str, execute: Callable[[], None]) -> bool:
    """Raise, or run the statement and return True, or leave it to the caller and return False."""

    def is_same_database() -> bool:
        if source not in scope.same_database:
            scope.same_database[source] = scope.is_home(source) or all(
                _value(driver, query) == _handlers(scope, query) for query in _IDENTITY
            )
        return scope.same_database[source]

    is_write = effect_of(sql) is Effect.WRITE
    may_write = is_write or calls_volatile(sql, lambda query: is_same_database() and _value(driver, query))
    if not (may_write and is_same_database()):
        return False
    # Most functions are VOLATILE only because that is the default, so the server is left to judge a call to one.
    if is_write or not _ran_read_only(driver, execute):
        scope.guard.refuse(_REFUSAL.format(advice=scope.advice(source)))
    return True


def _ran_read_only(driver: Any, execute: Callable[[], None]) -> bool:
    """Returns False if the statement tried to write. A read-only mode ends with the savepoint that it was set in."""
    has_begun = hasattr(driver, "info") and driver.info.transaction_status == TransactionStatus.INTRANS
    if getattr(driver, "autocommit", False) and not has_begun:
        before, after, undo = ["BEGIN READ ONLY"], "COMMIT", "ROLLBACK"
    else:
        before, after = ["SAVEPOINT outbox_read", "SET LOCAL transaction_read_only = on"], "RELEASE outbox_read"
        undo = "ROLLBACK TO outbox_read"
    for command in before:
        _value(driver, command)
    try:
        execute()
    except Exception as error:
        with suppress(Exception):  # the connection may have been lost
            _value(driver, undo)
        if sqlstate(error) == READ_ONLY:
            return False
        raise
    _value(driver, after)
    return True


def note_identity(scope: BaseScope, connection: Connection) -> None:
    """An asynchronous connection cannot answer synchronous code, so each is asked beforehand, once in its life."""
    if "outbox_identity" not in connection.info:
        connection.info["outbox_identity"] = {query: scope.commands.value(query) for query in _IDENTITY}
    scope.identity = connection.info["outbox_identity"]


def _handlers(scope: BaseScope, query: str) -> Any:
    """The handler's own connection cannot answer another thread, nor after an error has aborted its transaction."""
    if scope.identity:
        return scope.identity[query]
    if scope.thread == threading.get_ident() and scope.commands.is_sound and not scope.guard.is_shut:
        return scope.commands.value(query)
    with independent(), scope.engine.connect() as connection:
        return connection.exec_driver_sql(query).scalar()


def _value(driver: Any, query: str) -> Any:
    """On the driver's cursor, so that no listener hears of it, ours included."""
    with closing(driver.cursor()) as cursor:
        cursor.execute(query)
        return cursor.fetchall()[0][0] if cursor.description else None
