"""Care for a connection that comes from the application's pool, in whatever state the application left it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, exc

from outbox.errors import sqlstate

READ_ONLY = "25006"


def driver_of(connection: Connection) -> Any:
    return connection.connection.dbapi_connection


def status_of(driver: Any) -> int:
    """The transaction's status. psycopg 3's `info` makes two objects to give it, and we ask several times an event."""
    status: int = (driver.pgconn if type(driver) is psycopg.Connection else driver.info).transaction_status
    return status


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
    if status_of(driver) != TransactionStatus.IDLE:
        yield
        return
    driver.autocommit = True
    try:
        yield
    finally:
        if not driver.closed:
            driver.autocommit = False


def drop_if_read_only(connection: Connection, error: object) -> None:
    """After a failover, a connection can stay open to a server that takes no more writes. Have the pool replace it."""
    if isinstance(error, exc.DBAPIError) and sqlstate(error) == READ_ONLY and not connection.closed:
        connection.invalidate()
