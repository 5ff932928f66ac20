"""Care for a connection that comes from the application's pool, in whatever state the application left it."""

from asyncio import CancelledError
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, CursorResult, Engine, exc

from outbox.db.placeholders import numbered
from outbox.errors import sqlstate
from outbox.imports import is_instance

READ_ONLY = "25006"


def connect(engine: Engine) -> Connection:
    """psycopg raises OperationalError whyever it cannot connect. asyncpg's classes vary, as for a missing database."""
    try:
        return engine.connect()
    except exc.DBAPIError as error:
        if engine.dialect.driver == "asyncpg":
            raise exc.OperationalError(None, None, error.orig or error) from error
        raise


def driver_of(connection: Connection) -> Any:
    return connection.connection.dbapi_connection


def status_of(driver: Any) -> int:
    """The transaction's status. psycopg 3's `info` makes two objects to give it, and we ask several times an event."""
    if type(driver) is psycopg.Connection:
        return driver.pgconn.transaction_status
    if hasattr(driver, "info"):
        return int(driver.info.transaction_status)
    # SQLAlchemy's adapter of asyncpg, which does not tell an aborted transaction from a sound one.
    return TransactionStatus.INTRANS if driver.driver_connection.is_in_transaction() else TransactionStatus.IDLE


def execute_named(connection: Connection, statement: str, values: Mapping[str, object]) -> CursorResult[Any]:
    """Run SQL that has psycopg's named placeholders, on any of the drivers."""
    if connection.dialect.driver != "asyncpg":
        return connection.exec_driver_sql(statement, values)
    text, names = numbered(statement)
    return connection.exec_driver_sql(text, tuple([values[name] for name in names]))


def end_autocommit(connection: Connection) -> None:
    """The application may have put the driver's connection in autocommit, say for a VACUUM, and the pool leaves it."""
    driver = driver_of(connection)
    if connection.dialect.driver == "psycopg2" and status_of(driver) == TransactionStatus.IDLE:
        driver.rollback()  # after a COMMIT as text, psycopg2 believes that it is in a transaction, and sends no BEGIN
    if driver.autocommit:
        driver.autocommit = False


@contextmanager
def autocommitting(connection: Connection) -> Iterator[None]:
    """Send no BEGIN and no COMMIT, unless a "begin" listener has run SQL, such as SET LOCAL ROLE, which must hold."""
    driver = driver_of(connection)
    with connection.begin():
        if status_of(driver) != TransactionStatus.IDLE:
            yield
            return
        driver.autocommit = True
        try:
            yield
        finally:
            if not connection.invalidated:
                driver.autocommit = False


@contextmanager
def translating_errors() -> Iterator[None]:
    """Around our own statements on an asynchronous engine, so that an outage is raised as it is on a plain one.

    SQLAlchemy passes on asyncpg's errors of the network and of connecting as they are. A task is cancelled from outside
    when its loop shuts down, which is no fault of the statement either. asyncpg raises InternalClientError if no host
    is the primary.
    """
    try:
        yield
    except BaseException as error:
        is_asyncpgs = is_instance(error, "asyncpg", "PostgresError", "InternalClientError")
        if is_asyncpgs or isinstance(error, OSError | CancelledError):
            raise exc.OperationalError(None, None, error) from error
        raise


def drop_if_read_only(connection: Connection, error: object) -> None:
    """After a failover, a connection can stay open to a server that takes no more writes. Have the pool replace it."""
    if isinstance(error, exc.DBAPIError) and sqlstate(error) == READ_ONLY and not connection.closed:
        connection.invalidate()
