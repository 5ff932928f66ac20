"""What a session has as its connection while it works in a handler's transaction."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, cast

from sqlalchemy import Connection, PoolProxiedConnection
from sqlalchemy.sql.expression import ReleaseSavepointClause, RollbackToSavepointClause, SavepointClause

from outbox.consumers.transactions import internals
from outbox.consumers.transactions.guard import TransactionGuard
from outbox.consumers.transactions.savepoints import Savepoint, Savepoints
from outbox.errors import TransactionError

_SAVEPOINT_CLAUSES = frozenset({SavepointClause, ReleaseSavepointClause, RollbackToSavepointClause})


class SessionConnection(Connection):
    """It runs on the claim's connection, and cannot end that connection's transaction.

    Each session has its own, so that we know whose a statement is, and so that execution options, such as a tenant's
    `schema_translate_map`, stay with the session that set them.
    """

    def __init__(self, claimed: Connection, guard: TransactionGuard, savepoints: Savepoints) -> None:
        internals.copy_connection(claimed, self)
        self._claimed, self._guard, self._savepoints = claimed, guard, savepoints
        self._named: dict[str, Savepoint] = {}  # by the names that SQLAlchemy has given them
        self.is_used = False
        savepoints.add_owner(self)

    def has_uncommitted_writes(self) -> bool:
        return any(each.is_open and self._savepoints.has_written(each) for each in self._named.values())

    def commit(self) -> NoReturn:
        raise TransactionError("A handler's connection commits when it returns. Use session.commit(), or nothing.")

    def rollback(self) -> NoReturn:
        raise TransactionError("A handler's connection rolls back if it raises. Use session.rollback(), or raise.")

    def close(self) -> None:
        """Closing a connection would roll its transaction back, so it fails the attempt."""
        self._guard.shut()

    def invalidate(self, exception: BaseException | None = None) -> None:
        if not self._claimed.closed:
            self._claimed.invalidate(exception)
        super().invalidate(exception)

    # Every way to the server follows. Each first has this session's savepoints set.

    def execute(self, statement: Any, *arguments: Any, **keywords: Any) -> Any:
        if type(statement) in _SAVEPOINT_CLAUSES:
            return self._savepoint_command(type(statement), statement.ident)
        return self._run(super().execute, statement, *arguments, **keywords)

    def scalar(self, *arguments: Any, **keywords: Any) -> Any:
        return self._run(super().scalar, *arguments, **keywords)

    def exec_driver_sql(self, *arguments: Any, **keywords: Any) -> Any:
        return self._run(super().exec_driver_sql, *arguments, **keywords)

    @property
    def connection(self) -> PoolProxiedConnection:
        if not self._has_ended():
            self._savepoints.lend_driver(self)
        return cast(PoolProxiedConnection, _PooledConnection(super().connection, self, self._guard))

    def _run(self, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if self._has_ended():
            self._guard.refuse()
        savepoints = self._savepoints
        savepoints.prepare(self)
        outer, savepoints.executing = savepoints.executing, self
        try:
            return method(*arguments, **keywords)
        finally:
            savepoints.executing = outer

    def _savepoint_command(self, kind: type, name: str) -> None:
        if kind is SavepointClause:
            self._named[name], self.is_used = self._savepoints.open(self), True
        elif not self._has_ended():
            end = self._savepoints.commit if kind is ReleaseSavepointClause else self._savepoints.roll_back
            end(self._named.pop(name))
        elif kind is ReleaseSavepointClause:  # a rollback is let pass, so that the session can still close
            self._guard.refuse()

    def _has_ended(self) -> bool:
        return self._guard.is_shut or self._claimed.invalidated


class _PooledConnection:
    """`connection.connection`, which can neither commit nor go back to the pool."""

    def __init__(self, pooled: PoolProxiedConnection, owner: SessionConnection, guard: TransactionGuard) -> None:
        self._pooled, self._owner, self._guard = pooled, owner, guard

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pooled, name)

    @property
    def driver_connection(self) -> Any:
        return getattr(self._pooled.dbapi_connection, "driver_connection", self._pooled.dbapi_connection)

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        if kind := keywords.get("cursor_factory"):  # psycopg2's way to ask for rows of another shape
            keywords["cursor_factory"] = self._guard.around(kind)
        cursor: Any = self._pooled.cursor(*arguments, **keywords)
        with suppress(AttributeError):  # psycopg 3's named cursors, which only read, take no attributes
            cursor.outbox_owner = self._owner
        return cursor

    def commit(self) -> NoReturn:
        self._guard.refuse()

    def close(self) -> None:
        self._owner.close()
