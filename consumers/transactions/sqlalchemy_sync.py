"""A handler's transaction on a synchronous SQLAlchemy engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from sqlalchemy import Connection, Engine
from sqlalchemy.orm import Session

from outbox.consumers.handlers import Handler
from outbox.consumers.transactions import internals, joining, other_connections, sessions
from outbox.consumers.transactions.checkout import connect, drop_if_read_only, end_autocommit
from outbox.consumers.transactions.commands import Commands
from outbox.consumers.transactions.commit_listeners import CommitListeners
from outbox.consumers.transactions.guard import HIDDEN_ERROR, TransactionGuard
from outbox.consumers.transactions.interface import ExternalCalls, HandlerTransaction, Result
from outbox.consumers.transactions.scope import Scope
from outbox.db import database


class SessionTransactions:
    external = ExternalCalls()

    def __init__(self, engine: Engine, factory: sessions.SessionFactory) -> None:
        self.engine, self._factory = engine, factory

    def run(self, handler: Handler, work: Callable[[HandlerTransaction], Result]) -> Result:
        with self.begin() as transaction:
            return work(transaction)

    def begin(self) -> "SessionTransaction":
        return begin(SessionTransaction, self.engine, self._factory)


def begin(kind: type["SessionTransaction"], engine: Engine, factory: sessions.SessionFactory) -> "SessionTransaction":
    connection = connect(engine)
    try:
        return kind(connection, factory)
    except BaseException as error:
        _release(connection, error)
        raise


def _release(connection: Connection, error: object) -> None:
    drop_if_read_only(connection, error)
    connection.close()


class SessionTransaction:
    _commands_class = Commands

    def __init__(self, connection: Connection, factory: sessions.SessionFactory, stand_in: object = None) -> None:
        """SQLAlchemy uses the `stand_in` in place of the driver's connection until the transaction has ended."""
        end_autocommit(connection)
        self._connection, self._factory = connection, factory
        self._root = connection.begin()
        self._restore_driver = internals.replace_driver(connection, stand_in) if stand_in else None
        self._commands = self._commands_class(connection)
        self._listeners = CommitListeners()
        self._guard: TransactionGuard | None = None
        self._has_ended = False

    def __enter__(self) -> "SessionTransaction":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        try:
            self.abort()
        finally:
            self._release(error)

    def claim(self, expression: str, values: Mapping[str, object], *, confidential: bool = False) -> str:
        answer = self._commands.claim(expression, values, confidential)
        self._guard = TransactionGuard(self._commands.driver)
        return answer

    @contextmanager
    def handling(self) -> Iterator[tuple[object]]:
        connection, commands, guard = self._connection, self._commands, self._guard
        assert guard is not None, "claim() comes first"
        other_connections.watch()
        scope = Scope(connection, commands, guard, self._listeners)
        self._prepare(scope)
        guard.observer = scope.savepoints.note
        with scope, sessions.opened(self._factory) as session:
            own = sessions.enlist(session, self._factory, scope)
            yield (self._given(session),)
            # After the handler's own last commit or rollback, another commit would run the listeners once too often.
            if session.in_transaction() or not own.is_used:
                session.commit()
            if len(scope.sessions) > 1:
                joining.check_none_left_open(scope)
        if guard.is_shut or not commands.is_sound:  # COMMIT would roll back, or would commit without the claim
            guard.refuse(HIDDEN_ERROR)
        guard.observer = None
        scope.savepoints.finish()

    def commit(self) -> None:
        try:
            internals.announce_commit(self._connection)
            if self._guard and self._guard.is_shut:
                self._guard.refuse()
            self._remove_guard()
            self._commands.commit()
            self._root.commit()  # which only tells SQLAlchemy, since the driver has nothing left to commit
        except BaseException:
            self.abort()
            raise
        self._has_ended = True

    def run_commit_listeners(self) -> list[BaseException]:
        if not self._listeners:
            return []
        self._release(None)  # a listener may need a connection, and the pool may have no other
        return self._listeners.run()

    def abort(self) -> bool:
        if not self._has_ended:
            self._has_ended = True
            self._remove_guard()
            self._listeners.discard()
            try:
                self._connection.rollback()
                if not self._commands.driver.closed:  # after a commit that failed, SQLAlchemy sends no ROLLBACK
                    self._commands.driver.rollback()
            except Exception:
                self._connection.invalidate()
        return bool(self._commands.driver.closed)

    def cut(self) -> None:
        database.cut(self._commands.driver)

    def _prepare(self, scope: Scope) -> None:
        """For a subclass to complete the scope."""

    def _given(self, session: Session) -> object:
        return session

    def _release(self, error: object) -> None:
        if self._restore_driver:
            self._restore_driver()
        _release(self._connection, error)

    def _remove_guard(self) -> None:
        if self._guard:
            self._guard.remove()
            self._guard = None
