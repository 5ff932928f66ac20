"""The connection of a handler's transaction, which only we can end.

The claim is followed by a guard: a cursor WITH HOLD, whose query PostgreSQL runs at COMMIT, and which then fails. Only
our own COMMIT closes it first, and that fails in any transaction but the claim's, and in one that an error has aborted.
The guard cannot stop a ROLLBACK, or what follows one. That is the work of `guard`.

The session's first savepoint is set with the guard, and released only if more statements follow. So on psycopg 3 the
transaction costs two round trips besides the handler's own.
"""

from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any, NoReturn, cast

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, PoolProxiedConnection, RootTransaction, exc
from sqlalchemy.sql.expression import ReleaseSavepointClause, RollbackToSavepointClause, SavepointClause

from outbox.consumers.transactions import pipeline
from outbox.consumers.transactions.checkout import driver_of
from outbox.consumers.transactions.guard import TransactionGuard
from outbox.errors import TransactionError

# No setting has this name, and the error quotes it.
_SET_GUARD = """DECLARE outbox_guard CURSOR WITH HOLD FOR
SELECT current_setting('A handler cannot COMMIT by itself. Use session.commit(), or nothing')"""
_LIFT_GUARD = "CLOSE outbox_guard"
_FIRST = "outbox_first"
_AFTER_CLAIM = (_SET_GUARD, f"SAVEPOINT {_FIRST}")
_SAVEPOINT_VERBS: dict[type, str] = {
    SavepointClause: "SAVEPOINT",
    ReleaseSavepointClause: "RELEASE SAVEPOINT",
    RollbackToSavepointClause: "ROLLBACK TO SAVEPOINT",
}


class HandlerConnection(Connection):
    _has_commit_guard = False
    _guard: TransactionGuard | None = None
    _concluding = False
    _first_is_free = False  # our savepoint is set, and nothing can have run since
    _first_stands_for: str | None = None  # the savepoint of SQLAlchemy's that it serves as
    _owes_release = False

    @property
    def driver(self) -> Any:
        return driver_of(cast(Connection, super()))  # our own `connection` counts as a statement

    def is_sound(self) -> bool:
        """Whether the claim's transaction is open, and neither an error nor a refusal has spoilt it."""
        return self.driver.info.transaction_status == TransactionStatus.INTRANS and not self._is_shut()

    def claim(self, statement: str, values: Mapping[str, object]) -> list[Any]:
        driver = self.driver
        if not pipeline.suits(driver):
            return list(self.exec_driver_sql(statement, values))
        try:
            rows = pipeline.query(driver, statement, values, then=_AFTER_CLAIM)
        except psycopg.Error as error:
            if driver.closed:
                with suppress(exc.DBAPIError):  # SQLAlchemy renews its pool when it sees the loss for itself
                    self.exec_driver_sql("SELECT 1")
            lost = self.invalidated
            raise exc.DBAPIError.instance(None, None, error, psycopg.Error, connection_invalidated=lost) from error
        self._has_commit_guard = self._first_is_free = True
        return rows

    def guard(self) -> None:
        """Call it between the claim and the handler."""
        if not self._has_commit_guard:
            for command in ["; ".join(_AFTER_CLAIM)] if self.dialect.driver == "psycopg2" else _AFTER_CLAIM:
                self._command(command)
            self._has_commit_guard = self._first_is_free = True
        self._guard = TransactionGuard(self.driver)

    def conclude(self, transaction: RootTransaction) -> None:
        """Commit the claim's transaction, or roll it back and raise."""
        self._concluding = True
        try:
            transaction.commit()
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        self._has_commit_guard = self._concluding = self._owes_release = False
        self._remove_guard()
        try:
            super().rollback()
            if not (self.closed or self.invalidated):  # after a commit that failed, SQLAlchemy sends no ROLLBACK
                self.driver.rollback()
        except Exception:
            self.invalidate()

    def close(self) -> None:
        self._remove_guard()
        super().close()

    def commit(self) -> NoReturn:
        raise TransactionError("A handler's connection commits when it returns. Use session.commit(), or nothing.")

    def rollback(self) -> NoReturn:
        raise TransactionError("A handler's connection rolls back if it raises. Use session.rollback(), or raise.")

    # The ways to the server. What takes one before the session's savepoint must survive a rollback to it.

    def execute(self, statement: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(statement) in _SAVEPOINT_VERBS:
            return self._savepoint_command(type(statement), statement.ident)
        self._before_statement()
        return super().execute(statement, *arguments, **keywords)

    def scalar(self, *arguments: Any, **keywords: Any) -> Any:
        self._before_statement()
        return super().scalar(*arguments, **keywords)

    def exec_driver_sql(self, *arguments: Any, **keywords: Any) -> Any:
        self._before_statement()
        return super().exec_driver_sql(*arguments, **keywords)

    @property
    def connection(self) -> PoolProxiedConnection:
        if not self._concluding:
            self._before_statement()
        pooled = super().connection
        return cast(PoolProxiedConnection, _Lent(pooled, self, self._guard)) if self._guard else pooled

    def _is_shut(self) -> bool:
        return self._guard is not None and self._guard.is_shut

    def _remove_guard(self) -> None:
        if self._guard:
            self._guard.remove()
            self._guard = None

    def _before_statement(self) -> None:
        if self._guard and self.get_transaction() is None:  # SQLAlchemy would replace a lost connection, with no guard
            self._guard.refuse()
        self._first_is_free = False
        if self._owes_release:
            self._owes_release = False
            self._command(f"RELEASE SAVEPOINT {_FIRST}")

    def _savepoint_command(self, kind: type, name: str) -> None:
        is_first = name == self._first_stands_for
        if kind is SavepointClause and self._first_is_free:
            self._first_is_free, self._first_stands_for = False, name
        elif kind is ReleaseSavepointClause and is_first and self.is_sound():  # otherwise it must fail now
            self._owes_release = True
        elif not (kind is RollbackToSavepointClause and self._is_shut()):  # so that the session can still close
            self._before_statement()
            quoted = _FIRST if is_first else self.dialect.identifier_preparer.quote(name)
            self._command(f"{_SAVEPOINT_VERBS[kind]} {quoted}")

    def _command(self, command: str) -> None:
        """SQLAlchemy compiles every savepoint anew, which would be a fifth of a small handler's time."""
        # If this fails, so will SQLAlchemy, in its own words and with its own care for the connection.
        with suppress(Exception), closing(self.driver.cursor()) as cursor:
            cursor.execute(command)
            return
        self.exec_driver_sql(command)


class _Lent:
    """The pooled connection, while the guard stands."""

    def __init__(self, pooled: PoolProxiedConnection, lender: HandlerConnection, guard: TransactionGuard) -> None:
        self._pooled, self._lender, self._guard = pooled, lender, guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        if kind := keywords.get("cursor_factory"):  # psycopg2's way to ask for rows of another shape
            keywords["cursor_factory"] = self._guard.around(kind)
        return self._pooled.cursor(*arguments, **keywords)

    def close(self) -> None:
        self._lender.close()

    def commit(self) -> None:
        """SQLAlchemy concludes with this, after its listeners, and handles the errors."""
        if self._guard.is_shut or not self._lender._concluding:
            self._guard.refuse()
        self._lender._remove_guard()
        driver: Any = self._pooled.dbapi_connection
        if pipeline.suits(driver):
            pipeline.script(driver, f"{_LIFT_GUARD}; COMMIT")
            return
        with closing(driver.cursor()) as cursor:
            cursor.execute(_LIFT_GUARD)
        driver.commit()
