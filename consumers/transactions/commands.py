"""Our own statements in a handler's transaction, from its BEGIN to its COMMIT, in as few round trips as can be.

They go straight to the driver, because SQLAlchemy's handling of each would be a fifth of a small handler's time. On
psycopg 3, those that belong together travel as one string, so a transaction costs two round trips besides the
handler's own.

The claim is followed by the commit blocker: a cursor WITH HOLD whose query fails. PostgreSQL runs such a query at
COMMIT, so the transaction cannot commit until `commit` has closed the cursor. That CLOSE in turn fails in any other
transaction, and in one that an error has aborted, where a bare COMMIT would roll back and report success.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.rows import tuple_row
from sqlalchemy import Connection, exc

from outbox.consumers.transactions.checkout import driver_of, status_of

FIRST_SAVEPOINT = "outbox_first"

# No setting has this name, and the error quotes it.
_BLOCK_COMMITS = """DECLARE outbox_commit_blocker CURSOR WITH HOLD FOR
SELECT current_setting('A handler cannot COMMIT by itself. Use session.commit(), or nothing')"""
_ALLOW_COMMIT = "CLOSE outbox_commit_blocker"
_AFTER_CLAIM = (_BLOCK_COMMITS, f"SAVEPOINT {FIRST_SAVEPOINT}")


class Commands:
    def __init__(self, connection: Connection) -> None:
        self._connection, self.driver = connection, driver_of(connection)
        # psycopg's ClientCursor writes values into the SQL as quoted literals and prepares nothing, so it can send
        # several statements at once. A subclass or wrapper of the connection may count on making every cursor itself.
        self._is_plain = type(self.driver) is psycopg.Connection
        # It is made before the guard, which therefore does not see what it sends.
        self._cursor: Any = (
            psycopg.ClientCursor(self.driver, row_factory=tuple_row) if self._is_plain else self.driver.cursor()
        )

    @property
    def is_sound(self) -> bool:
        """Whether a transaction is open, and no error has aborted it."""
        return status_of(self.driver) == TransactionStatus.INTRANS

    def claim(self, statement: str, values: Mapping[str, object], confidential: bool) -> list[Any]:
        """Begin, run the statement, block commits and set `FIRST_SAVEPOINT`. Returns the statement's rows."""
        if not self._is_plain or confidential:
            rows = list(self._connection.exec_driver_sql(statement, values))
            self.send(*_AFTER_CLAIM)
            return rows
        driver, begin = self.driver, []
        if status_of(driver) == TransactionStatus.IDLE:  # unless a "begin" listener has run SQL
            # Otherwise psycopg sends a BEGIN of its own, and waits for the answer. `restore` turns it off again.
            driver.autocommit = True
            begin = [_begin(driver.isolation_level, driver.read_only, driver.deferrable)]
        self._execute("; ".join([*begin, statement, *_AFTER_CLAIM]), values)
        if begin:
            self._cursor.nextset()
        return list(self._cursor.fetchall())

    def send(self, *commands: str) -> None:
        """None of the commands runs after one that fails."""
        together = self._is_plain or self._connection.dialect.driver == "psycopg2"
        for each in ["; ".join(commands)] if together else commands:
            self._execute(each)

    def value(self, query: str) -> Any:
        self._execute(query)
        return self._cursor.fetchone()[0]

    def commit(self) -> None:
        """The real COMMIT."""
        if not self._is_plain:
            self.send(_ALLOW_COMMIT)
        try:
            if self._is_plain:
                _execute_in_libpq(self.driver, f"{_ALLOW_COMMIT}; COMMIT")
            else:
                self.driver.commit()  # psycopg2 would not notice a COMMIT that was sent as text
        except self._connection.dialect.loaded_dbapi.Error as error:
            raise self._as_sqlalchemys(error) from error

    def restore(self) -> None:
        """Leave the driver's connection as the pool expects it. Call it once the transaction has ended."""
        if self._is_plain and not self.driver.closed:
            self.driver.autocommit = False

    def _execute(self, *arguments: Any) -> None:
        try:
            self._cursor.execute(*arguments)
        except self._connection.dialect.loaded_dbapi.Error as error:
            raise self._as_sqlalchemys(error) from error

    def _as_sqlalchemys(self, error: Exception) -> exc.DBAPIError:
        """SQLAlchemy has a class of the same name for each of the errors that the DB-API standard lists."""
        if self.driver.closed:
            with suppress(exc.SQLAlchemyError):  # SQLAlchemy renews its pool when it sees the loss for itself
                self._connection.exec_driver_sql("SELECT 1")
        kinds: list[Any] = [getattr(exc, base.__name__, object) for base in type(error).__mro__]
        kind: type[exc.DBAPIError] = next((each for each in kinds if issubclass(each, exc.DBAPIError)), exc.DBAPIError)
        return kind(None, None, error, connection_invalidated=self._connection.invalidated)


def _execute_in_libpq(driver: psycopg.Connection[Any], commands: str) -> None:
    """One blocking call, for commands that return no rows. A cursor would add a tenth to a small handler's CPU time."""
    result = driver.pgconn.exec_(commands.encode())
    if result.status == ExecStatus.COMMAND_OK:
        return
    # libpq's own errors have no SQLSTATE to choose a class by, and a lost connection is an outage whatever its code.
    if driver.closed or not result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.OperationalError(result.get_error_message())
    # Undocumented, but nothing else makes an error with the server's details, such as a deferred constraint's name.
    raise psycopg.errors.error_from_result(result, driver.info.encoding)


@cache
def _begin(level: psycopg.IsolationLevel | None, read_only: bool | None, deferrable: bool | None) -> str:
    modes = [
        f"ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "",
        {None: "", True: "READ ONLY", False: "READ WRITE"}[read_only],
        {None: "", True: "DEFERRABLE", False: "NOT DEFERRABLE"}[deferrable],
    ]
    return " ".join(["BEGIN", *filter(None, modes)])
