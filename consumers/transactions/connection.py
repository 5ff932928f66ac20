"""The connection of a handler's transaction, which only we can end.

The session's first savepoint is set together with the claim, and released only if more statements follow.
"""

from collections.abc import Mapping
from typing import Any, NoReturn, cast

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, PoolProxiedConnection
from sqlalchemy.sql.expression import ReleaseSavepointClause, RollbackToSavepointClause, SavepointClause

from outbox.consumers.transactions import internals
from outbox.consumers.transactions.checkout import end_autocommit
from outbox.consumers.transactions.commands import FIRST_SAVEPOINT, Commands
from outbox.consumers.transactions.guard import TransactionGuard
from outbox.errors import TransactionError

_SAVEPOINT_VERBS: dict[type, str] = {
    SavepointClause: "SAVEPOINT",
    ReleaseSavepointClause: "RELEASE SAVEPOINT",
    RollbackToSavepointClause: "ROLLBACK TO SAVEPOINT",
}


class HandlerConnection(Connection):
    _guard: TransactionGuard | None = None
    _first_is_free = False  # our savepoint is set, and nothing can have run since
    _first_stands_for: str | None = None  # the savepoint of SQLAlchemy's that it serves as
    _owes_release = False

    def start(self) -> None:
        end_autocommit(self)
        self._commands, self._root = Commands(self), self.begin()
        self.driver = self._commands.driver

    def is_sound(self) -> bool:
        """Whether the claim's transaction is open, and neither an error nor a refusal has spoilt it."""
        return self.driver.info.transaction_status == TransactionStatus.INTRANS and not self._is_shut()

    def claim(self, statement: str, values: Mapping[str, object], confidential: bool) -> list[Any]:
        rows = self._commands.claim(statement, values, confidential)
        self._first_is_free, self._guard = True, TransactionGuard(self.driver)
        return rows

    def commit_claim(self) -> None:
        internals.announce_commit(self)
        if self._guard and self._guard.is_shut:
            self._guard.refuse()
        self._owes_release = False
        self._remove_guard()
        self._commands.commit()
        self._root.commit()  # which only tells SQLAlchemy, since the driver has nothing left to commit

    def abandon(self) -> None:
        self._owes_release = False
        self._remove_guard()
        try:
            super().rollback()
            if not self.closed:
                self._commands.restore()
        except Exception:
            self.invalidate()

    def close(self) -> None:
        if hasattr(self, "driver"):
            self.abandon()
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
            self._commands.send(f"RELEASE SAVEPOINT {FIRST_SAVEPOINT}")

    def _savepoint_command(self, kind: type, name: str) -> None:
        is_first = name == self._first_stands_for
        if kind is SavepointClause and self._first_is_free:
            self._first_is_free, self._first_stands_for = False, name
        elif kind is ReleaseSavepointClause and is_first and self.is_sound():  # otherwise it must fail now
            self._owes_release = True
        elif not (kind is RollbackToSavepointClause and self._is_shut()):  # so that the session can still close
            self._before_statement()
            quoted = FIRST_SAVEPOINT if is_first else self.dialect.identifier_preparer.quote(name)
            self._commands.send(f"{_SAVEPOINT_VERBS[kind]} {quoted}")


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
