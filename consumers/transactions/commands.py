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
from datetime import datetime
from functools import cache
from typing import Any

import psycopg
from psycopg.pq import Escaping, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row
from sqlalchemy import Connection, exc

from outbox.consumers.transactions.checkout import driver_of, execute_named, status_of
from outbox.db import prepared
from outbox.imports import is_instance

FIRST_SAVEPOINT = "outbox_first"

# No setting has this name, and the error quotes it.
_BLOCK_COMMITS = """DECLARE outbox_commit_blocker CURSOR WITH HOLD FOR
SELECT current_setting('A handler cannot COMMIT by itself. It commits by returning')"""
_ALLOW_COMMIT = "CLOSE outbox_commit_blocker"
_AFTER_CLAIM = (_BLOCK_COMMITS, f"SAVEPOINT {FIRST_SAVEPOINT}")
# Of several statements in one string, libpq gives only the last one's rows. So the claim's answer waits in a setting,
# which ends with the transaction.
_KEEP_ANSWER, _SHOW_ANSWER = "SELECT set_config('outbox.claim', {}, true)", "SHOW outbox.claim"
_INERT = (bool, int, datetime)  # their text has nothing to escape


class DriverCommands:
    """On a driver's connection that another library owns. Errors are raised as SQLAlchemy's all the same."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver
        # A subclass or wrapper of the connection may count on making every cursor itself, and on seeing all statements.
        self._is_plain = type(self.driver) is psycopg.Connection
        # It is made before the guard, which therefore does not see what it sends.
        self._cursor: Any = None if self._is_plain else self.driver.cursor()

    @property
    def is_sound(self) -> bool:
        """Whether a transaction is open, and no error has aborted it."""
        return status_of(self.driver) == TransactionStatus.INTRANS

    def claim(self, expression: str, values: Mapping[str, object], confidential: bool) -> str:
        """Begin, evaluate the expression, block commits and set `FIRST_SAVEPOINT`. Returns the expression's text."""
        if not self._is_plain or confidential:
            answer = self._select(expression, values)
            self.send(*_AFTER_CLAIM)
            return answer
        driver, encoding = self.driver, self.driver.info.encoding
        quote = Escaping(driver.pgconn).escape_literal
        literals = {
            name: f"'{value}'" if type(value) in _INERT else quote(str(value).encode(encoding)).decode(encoding)
            for name, value in values.items()
        }
        commands = [_KEEP_ANSWER.format(expression % literals), *_AFTER_CLAIM, _SHOW_ANSWER]
        if status_of(driver) == TransactionStatus.IDLE:  # unless a "begin" listener has run SQL
            commands.insert(0, _begin(driver.isolation_level, driver.read_only, driver.deferrable))
        result = self._in_libpq("; ".join(commands).encode(encoding))
        return (result.get_value(0, 0) or b"").decode(encoding)

    def send(self, *commands: str) -> None:
        """None of the commands runs after one that fails."""
        together = self._is_plain or is_instance(self.driver, "psycopg2.extensions", "connection")
        for each in ["; ".join(commands)] if together else commands:
            self._execute(each)

    def value(self, query: str) -> Any:
        return self._execute(query).fetchone()[0]

    def commit(self) -> None:
        """The real COMMIT."""
        if self._is_plain:
            self._in_libpq(f"{_ALLOW_COMMIT}; COMMIT".encode())
            return
        self.send(_ALLOW_COMMIT)
        try:
            self.driver.commit()  # psycopg2 would not notice a COMMIT that was sent as text
        except self._driver_error as error:
            raise self._as_sqlalchemys(error) from error

    @property
    def _driver_error(self) -> Any:
        return self.driver.Error

    def _select(self, expression: str, values: Mapping[str, object]) -> str:
        try:
            # The connection's own class of cursor, as Django's, may write the values into the SQL.
            cursor = psycopg.Cursor(self.driver, row_factory=tuple_row) if self._is_plain else self._cursor
            cursor.execute(f"SELECT {expression}", values)
            return str(cursor.fetchall()[0][0])
        except self._driver_error as error:
            raise self._as_sqlalchemys(error) from error

    def _execute(self, commands: str) -> Any:
        try:
            # A ClientCursor prepares nothing, so it can send several statements at once. The guard does not see it.
            cursor = psycopg.ClientCursor(self.driver, row_factory=tuple_row) if self._is_plain else self._cursor
            cursor.execute(commands)
        except self._driver_error as error:
            raise self._as_sqlalchemys(error) from error
        return cursor

    def _in_libpq(self, commands: bytes) -> PGresult:
        """One blocking call, which gives the last result. A cursor would add a tenth to a small handler's CPU time."""
        try:
            return prepared.execute(self.driver, commands)
        except psycopg.Error as error:
            raise self._as_sqlalchemys(error) from error

    def _as_sqlalchemys(self, error: Exception) -> exc.DBAPIError:
        return as_sqlalchemys(error, is_lost=bool(self.driver.closed))


class Commands(DriverCommands):
    """On a SQLAlchemy connection."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(driver_of(connection))
        self._connection = connection

    @property
    def _driver_error(self) -> Any:
        return self._connection.dialect.loaded_dbapi.Error

    def _select(self, expression: str, values: Mapping[str, object]) -> str:
        return str(execute_named(self._connection, f"SELECT {expression}", values).scalar_one())

    def _as_sqlalchemys(self, error: Exception) -> exc.DBAPIError:
        if self.driver.closed:
            with suppress(exc.SQLAlchemyError):  # SQLAlchemy renews its pool when it sees the loss for itself
                self._connection.exec_driver_sql("SELECT 1")
        return as_sqlalchemys(error, is_lost=self._connection.invalidated)


def as_sqlalchemys(error: BaseException, *, is_lost: bool) -> exc.DBAPIError:
    """SQLAlchemy has a class of the same name for each of the errors that the DB-API standard lists."""
    kinds: list[Any] = [getattr(exc, base.__name__, object) for base in type(error).__mro__]
    kind: type[exc.DBAPIError] = next((each for each in kinds if issubclass(each, exc.DBAPIError)), exc.DBAPIError)
    return kind(None, None, error, connection_invalidated=is_lost)


@cache
def _begin(level: psycopg.IsolationLevel | None, read_only: bool | None, deferrable: bool | None) -> str:
    modes = [
        f"ISOLATION LEVEL {level.name.replace('_', ' ')}" if level else "",
        {None: "", True: "READ ONLY", False: "READ WRITE"}[read_only],
        {None: "", True: "DEFERRABLE", False: "NOT DEFERRABLE"}[deferrable],
    ]
    return " ".join(["BEGIN", *filter(None, modes)])
