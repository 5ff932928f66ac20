"""Care for a connection that comes from the application's pool, in whatever state the application left it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, exc

from outbox.errors import sqlstate

READ_ONLY = "25006"


def driver_of(connection: Connection) -> Any:
    return connection.connection.dbapi_connection


def end_autocommit(connection: Connection) -> None:
    """The pool does not undo what the application has set on a driver's connection, as it might for a VACUUM."""
    driver = driver_of(connection)
    if driver.info.transaction_status == TransactionStatus.IDLE:
        driver.rollback()  # after a COMMIT as text, psycopg2 believes that it is in a transaction, and sends no BEGIN
    if driver.autocommit:
        driver.autocommit = False


@contextmanager
def dropped_if_read_only(connection: Connection) -> Iterator[None]:
    """After a failover a connection can stay open to a server that takes no more writes."""
    try:
        yield
    except exc.DBAPIError as error:
        if sqlstate(error) == READ_ONLY and not connection.closed:
            connection.invalidate()
        raise
