"""Send an INSERT on a SQLAlchemy connection straight to psycopg's libpq, when no layer between has anything to add.

SQLAlchemy's execution context and psycopg's cursor would be a fifth of the time that an event adds to its
transaction. In any doubt the statement goes through them after all, and they raise what they would have raised.
Nothing is prepared here: psycopg knows when a pooler forbids that, and when a rollback has undone it.
"""

from functools import cache
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.errors import error_from_result
from psycopg.generators import execute
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn
from sqlalchemy import Connection

Shape = tuple[bytes, tuple[int, ...], list[int]]  # a statement, its values' types, and their formats

_STOCK_CURSORS = {psycopg.Connection: psycopg.Cursor, psycopg.AsyncConnection: psycopg.AsyncCursor}
_BYTEA, _UNKNOWN = psycopg.postgres.types["bytea"].oid, 0
_IN_TRANSACTION, _DONE = TransactionStatus.INTRANS, ExecStatus.COMMAND_OK


def ran(connection: Connection, sql: str, values: tuple[Any, ...]) -> bool:
    """Run a `PlainInsert`, whose placeholders are $1, $2 and so on. Or do nothing, and return False."""
    adapted: Any = connection.connection.dbapi_connection
    try:
        driver = adapted.driver_connection if connection.dialect.is_async else adapted
        if _is_watched(connection, driver) or not _is_open(connection):
            return False
        lock, wait, fail = driver.lock, driver.wait, connection._handle_dbapi_exception
    except AttributeError:  # a later release has renamed something
        return False
    exchange = _exchange(driver, _shape(sql, *map(type, values)), values)
    try:
        if driver is not adapted:
            return adapted.run_async(lambda _: _await(lock, wait, exchange))  # type: ignore[no-any-return]
        with lock:
            return wait(exchange)  # type: ignore[no-any-return]  # yields to gevent, and cancels the statement on Ctrl-C
    except BaseException as error:
        # It invalidates a connection that is lost or interrupted. Given the SQL, it would wrap any error at all.
        fail(error, sql if isinstance(error, psycopg.Error) else None, values, None, None)


def _is_watched(connection: Connection, driver: Any) -> bool:
    """Whether a subclass, the log, a listener or a tracing library might expect to see the statement."""
    if type(connection) is not Connection or connection._echo:
        return True
    if connection.dialect._has_events and connection.dialect.dispatch.do_execute:
        return True
    if (connection._has_events or connection.engine._has_events) and (
        connection.dispatch.before_cursor_execute or connection.dispatch.after_cursor_execute
    ):
        return True
    stock: Any = _STOCK_CURSORS.get(type(driver))
    return stock is None or driver.cursor_factory is not stock or hasattr(stock.execute, "__wrapped__")


def _is_open(connection: Connection) -> bool:
    """Whether SQLAlchemy is in a sound transaction."""
    savepoint, block = connection._nested_transaction, connection._trans_context_manager
    return (
        connection.in_transaction()
        and (savepoint is None or savepoint.is_active)
        and (block is None or block._transaction_is_active())
    )


def _is_ready(pgconn: PGconn) -> bool:
    """Whether the server is in a sound transaction, and text can go as it is."""
    return (
        pgconn.transaction_status == _IN_TRANSACTION
        and not pgconn.pipeline_status
        and pgconn.parameter_status(b"client_encoding") == b"UTF8"
    )


@cache
def _shape(sql: str, *kinds: type) -> Shape:
    """The types are those that psycopg would declare. Its 3.2 releases take the formats only as a list."""
    formats = [int(issubclass(kind, bytes)) for kind in kinds]
    return sql.encode(), tuple(_BYTEA if is_binary else _UNKNOWN for is_binary in formats), formats


def _prepared_name(driver: Any, shape: Shape) -> bytes | None:
    """Empty if the connection prepares nothing, and None while psycopg has to count the statement's runs."""
    if driver.prepare_threshold is None:
        return b""
    try:
        return driver._prepared._names[shape[:2]]  # type: ignore[no-any-return]
    except (KeyError, AttributeError):  # a later psycopg may keep them elsewhere
        return None


def _exchange(driver: Any, shape: Shape, values: tuple[Any, ...]) -> PQGen[bool]:
    """It runs under the driver's lock. Until then another task can end the transaction, and this would autocommit."""
    pgconn = driver.pgconn
    if not _is_ready(pgconn) or (name := _prepared_name(driver, shape)) is None:
        return False
    sql, types, formats = shape
    params = [value.encode() if isinstance(value, str) else value for value in values]
    if name:
        pgconn.send_query_prepared(name, params, formats)
    else:
        pgconn.send_query_params(sql, params, types, formats)
    for result in (yield from execute(pgconn)):
        if result.status != _DONE:
            raise error_from_result(result)
    return True


async def _await(lock: Any, wait: Any, exchange: PQGen[bool]) -> Any:
    async with lock:
        return await wait(exchange)
