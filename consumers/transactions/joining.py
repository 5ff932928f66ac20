"""A session that a handler's code opens on the handler's engine joins the handler's transaction.

Otherwise its writes would commit by themselves, and again on every retry. Only the handler's own thread or task joins,
because a connection runs one statement at a time.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, Engine, event, exc
from sqlalchemy.orm import Session, SessionTransaction

from outbox.consumers.transactions import internals
from outbox.consumers.transactions.commit_listeners import Info
from outbox.consumers.transactions.connection import SessionConnection
from outbox.consumers.transactions.replicas import Bind, PrimaryFinder
from outbox.consumers.transactions.scope import Scope, current
from outbox.db.transactions import write_bind

_LEFT_OPEN = (
    "The handler returned while a session that it had opened still had uncommitted writes. "
    "Only the handler's own session is committed for it. Commit the other, or roll it back."
)
# These are settled when a transaction begins, so a session that asks for other values than the handler's cannot join.
_TRANSACTION_OPTIONS = ("isolation_level", "postgresql_readonly", "postgresql_deferrable")


@event.listens_for(Session, "after_transaction_create")
def _on_begin(session: Session, transaction: SessionTransaction) -> None:
    scope = current()
    if scope is None or transaction.parent is not None or not scope.is_callers():
        return
    if session not in scope.sessions:
        scope.sessions[session] = _OtherSession(session, scope)
    if other := scope.sessions[session]:  # the handler's own session has None
        other.begin(transaction)


def check_none_left_open(scope: Scope) -> None:
    if any(other and other.has_uncommitted_writes() for other in scope.sessions.values()):
        scope.guard.refuse(_LEFT_OPEN)


class _OtherSession:
    """Any session but the handler's own that begins during the call, whichever database it turns out to use."""

    def __init__(self, session: Session, scope: Scope) -> None:
        self._session, self._scope = session, scope
        self._transaction: SessionTransaction | None = None
        self._joined: dict[Bind, SessionConnection] = {}  # in that transaction
        self._has_connected, self._first_info = False, Info(session)
        scope.at_end.append(scope.listeners.watch(session, self._commits_with_handler))
        if type(session).get_bind is not Session.get_bind:
            scope.replace(session, get_bind=PrimaryFinder(session, self._can_join))
        scope.at_end.append(self._end)

    def begin(self, transaction: SessionTransaction) -> None:
        self._transaction, self._joined, self._has_connected = transaction, {}, False
        internals.choose_connections(transaction, self._connect)

    def has_uncommitted_writes(self) -> bool:
        return self._is_open() and (
            bool(self._session.new) or any(each.has_uncommitted_writes() for each in self._joined.values())
        )

    def _connect(self, bind: Bind, usual: Callable[[Any], Connection]) -> Connection:
        self._has_connected = True
        if bind in self._joined.values():
            return usual(bind)
        if bind not in self._joined:
            # The task is not compared here, because SQLAlchemy commits an `async with` block in a task of its own.
            is_in_scope = current() is self._scope and self._scope.thread == threading.get_ident()
            if not (is_in_scope and self._can_join(bind)):
                return usual(bind)
            self._joined[bind] = self._connection_like(bind)
            self._scope.listeners.reset_on_failure(self._session, self._first_info)
        session = self._session
        own_mode, session.join_transaction_mode = session.join_transaction_mode, "create_savepoint"
        try:
            return usual(self._joined[bind])
        finally:
            session.join_transaction_mode = own_mode

    def _can_join(self, bind: Bind) -> bool:
        """`engine.execution_options()` makes another Engine on the same pool, and that one joins as well."""
        home = self._scope.home
        if bind is home or isinstance(bind, SessionConnection):
            return True
        if home is None or not isinstance(bind, Engine) or bind.pool is not home.engine.pool:
            return False
        wanted, usual = bind.get_execution_options(), home.get_execution_options()
        return all(wanted[name] == usual.get(name) for name in _TRANSACTION_OPTIONS if name in wanted)

    def _connection_like(self, bind: Bind) -> SessionConnection:
        connection = self._scope.connect()
        connection.engine = bind.engine  # the session files its connections under their engines
        wanted, usual = bind.get_execution_options(), (self._scope.home or bind).get_execution_options()
        names = {*wanted, *usual}.difference(_TRANSACTION_OPTIONS)
        if different := {name: wanted.get(name) for name in names if wanted.get(name) != usual.get(name)}:
            connection.execution_options(**different)
        return connection

    def _is_joined(self) -> bool:
        """A transaction that has run no statement belongs where its writes would have gone."""
        if self._has_connected:
            return bool(self._joined)
        with suppress(exc.SQLAlchemyError):
            return current() is self._scope and self._can_join(write_bind(self._session))
        return False

    def _commits_with_handler(self) -> bool:
        if is_joined := self._is_joined():
            self._scope.listeners.reset_on_failure(self._session, self._first_info)
        return is_joined

    def _is_open(self) -> bool:
        transaction = self._transaction
        return transaction is not None and self._session.get_transaction() is transaction and self._is_joined()

    def _end(self) -> None:
        """A scoped session lives on, and must not keep a connection that is going back to the pool."""
        if self._is_open():
            with suppress(Exception):  # the connection may have been cut, and other sessions have yet to be ended
                self._session.rollback()
