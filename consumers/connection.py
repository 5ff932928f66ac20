"""The connection of a handler's transaction, which only we can end.

A savepoint follows the claim, and is released only with the COMMIT. That fails if the handler has ended the claim's
transaction and begun another. It also serves as the session's first savepoint, so that on psycopg 3 the transaction
costs two round trips besides the handler's own.
"""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any, NoReturn, TypeVar

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, PoolProxiedConnection
from sqlalchemy.sql.expression import ReleaseSavepointClause, RollbackToSavepointClause, SavepointClause

from outbox.consumers import pipeline
from outbox.errors import TransactionError

T = TypeVar("T")

_GUARD = "outbox_claimed"
_SET_GUARD, _RELEASE_GUARD = f"SAVEPOINT {_GUARD}", f"RELEASE SAVEPOINT {_GUARD}"
_SAVEPOINT_VERBS = {
    SavepointClause: "SAVEPOINT",
    ReleaseSavepointClause: "RELEASE SAVEPOINT",
    RollbackToSavepointClause: "ROLLBACK TO SAVEPOINT",
}


class HandlerConnection(Connection):
    _guarded = False
    _untouched = False  # nothing can have run since the guard was set
    _stands_for: str | None = None  # the savepoint of SQLAlchemy's that the guard serves as

    @property
    def driver(self) -> Any:
        return super().connection.dbapi_connection

    def is_sound(self) -> bool:
        """Whether a transaction is open, and no error has aborted it."""
        return bool(self.driver.info.transaction_status == TransactionStatus.INTRANS)

    def claim(self, statement: str, values: Mapping[str, object]) -> list[Any]:
        if not pipeline.suits(self.driver):
            return list(self.exec_driver_sql(statement, values))
        rows = self._directly(lambda driver: pipeline.query(driver, statement, values, then=_SET_GUARD))
        self._guarded = True
        return rows

    def guard(self) -> None:
        """Call it between the claim and the handler."""
        if not self._guarded:
            self._command(_SET_GUARD)
        self._untouched = True

    def conclude(self) -> None:
        """Call it just before the transaction's own commit, which may then find that nothing is left to send."""
        if pipeline.suits(self.driver) and not self.dispatch.commit:  # a listener must run before the COMMIT
            self._directly(lambda driver: pipeline.script(driver, f"{_RELEASE_GUARD}; COMMIT"))
        else:
            self._command(_RELEASE_GUARD)

    def commit(self) -> NoReturn:
        raise TransactionError("A handler's connection commits when it returns. Use session.commit(), or nothing.")

    def rollback(self) -> NoReturn:
        raise TransactionError("A handler's connection rolls back if it raises. Use session.rollback(), or raise.")

    # The ways to the server. What takes one before the session's savepoint must survive a rollback to it.

    def execute(self, statement: Any, *arguments: Any, **keywords: Any) -> Any:
        untouched, self._untouched = self._untouched, False
        kind = type(statement)
        if kind not in _SAVEPOINT_VERBS:
            return super().execute(statement, *arguments, **keywords)
        if kind is SavepointClause and untouched:
            self._stands_for = statement.ident
        elif statement.ident != self._stands_for:
            self._command(f"{_SAVEPOINT_VERBS[kind]} {self.dialect.identifier_preparer.quote(statement.ident)}")
        elif kind is RollbackToSavepointClause or not self.is_sound():  # then a RELEASE fails, as the handler expects
            self._command(f"{_SAVEPOINT_VERBS[kind]} {_GUARD}")
        return None

    def scalar(self, *arguments: Any, **keywords: Any) -> Any:
        self._untouched = False
        return super().scalar(*arguments, **keywords)

    def exec_driver_sql(self, *arguments: Any, **keywords: Any) -> Any:
        self._untouched = False
        return super().exec_driver_sql(*arguments, **keywords)

    @property
    def connection(self) -> PoolProxiedConnection:
        self._untouched = False
        return super().connection

    def _command(self, command: str) -> None:
        """SQLAlchemy compiles every savepoint anew, which would be a fifth of a small handler's time."""
        # If this fails, so will SQLAlchemy, in its own words and with its own care for the connection.
        with suppress(Exception), closing(self.driver.cursor()) as cursor:
            cursor.execute(command)
            return
        self.exec_driver_sql(command)

    def _directly(self, work: Callable[[Any], T]) -> T:
        """SQLAlchemy still wraps an error, and renews its pool after a lost connection."""
        driver = self.driver
        try:
            return work(driver)
        except Exception as error:
            self._handle_dbapi_exception(error, None, None, None, None)
