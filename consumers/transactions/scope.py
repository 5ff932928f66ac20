"""Which handler's transaction, if any, the code that is running belongs to."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Self

from sqlalchemy import Connection, Engine, Pool
from sqlalchemy.orm import Session

from outbox.consumers.transactions.commands import Commands, DriverCommands
from outbox.consumers.transactions.commit_listeners import CommitListeners
from outbox.consumers.transactions.connection import SessionConnection
from outbox.consumers.transactions.guard import TransactionGuard
from outbox.consumers.transactions.savepoints import Savepoints

_current = ContextVar["BaseScope | None"]("outbox_handler_scope", default=None)


class BaseScope(ABC):
    """One call of a database handler. A thread or task that it starts with a copy of its context sees it too."""

    def __init__(self, commands: DriverCommands, guard: TransactionGuard) -> None:
        self.commands, self.guard = commands, guard
        self.thread, self.is_running = threading.get_ident(), True
        self.task: object = None  # of an async handler, whose thread also runs the application's other tasks
        self.identity: dict[str, Any] = {}  # of the database, if `other_connections` has noted it beforehand
        self.same_database: dict[object, bool] = {}  # what `other_connections` has found out
        self.at_end: list[Callable[[], None]] = []  # called last first

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            while self.at_end:
                self.at_end.pop()()
        finally:
            self.is_running = False
            _current.reset(self._token)

    @property
    @abstractmethod
    def engine(self) -> Engine:
        """It reaches the handler's database."""

    @abstractmethod
    def is_home(self, source: object) -> bool:
        """Whether this SQLAlchemy pool or Django alias is known, without asking, to reach the handler's database."""

    @abstractmethod
    def advice(self, source: object) -> str:
        """What the handler should do in place of a write on another connection from that source."""

    def apart(self) -> AbstractContextManager[object]:
        """What `independent()` must do besides leaving the scope."""
        return nullcontext()


class Scope(BaseScope):
    """That of a handler which writes with SQLAlchemy."""

    def __init__(
        self, claimed: Connection, commands: Commands, guard: TransactionGuard, listeners: CommitListeners
    ) -> None:
        super().__init__(commands, guard)
        self.claimed, self.listeners = claimed, listeners
        self.savepoints = Savepoints(commands, guard)
        # What the application's session factory is bound to. `outbox.testing` runs the handler on another engine.
        self.home: Engine | Connection | None = claimed.engine
        self.sessions: dict[Session, Any] = {}  # each that has begun, and what `joining` knows of it

    @property
    def engine(self) -> Engine:
        return (self.home or self.claimed).engine

    def is_home(self, source: object) -> bool:
        return source is self.claimed.engine.pool or source is self.engine.pool

    def advice(self, source: object) -> str:
        if isinstance(source, Pool):
            return "Use the handler's session, or in its own thread or task a session on the engine of session_factory."
        return "Django's ORM cannot join a SQLAlchemy session: register the handler with outbox.django.Consumer."

    def is_callers(self) -> bool:
        """Whether the caller is the handler itself, and not a thread or a task that it has started."""
        return self.thread == threading.get_ident() and (self.task is None or self.task is asyncio.current_task())

    def connect(self) -> SessionConnection:
        return SessionConnection(self.claimed, self.guard, self.savepoints)

    def replace(self, session: Session, **attributes: object) -> None:
        """Until the call ends. They are set on the instance, so that they also override a subclass's methods."""
        given = vars(session)
        own = {name: given[name] for name in attributes if name in given}
        given.update(attributes)

        def restore() -> None:
            for name in attributes:
                del given[name]
            given.update(own)

        self.at_end.append(restore)


def current() -> Scope | None:
    scope = of_any_kind()
    return scope if isinstance(scope, Scope) else None


def of_any_kind() -> BaseScope | None:
    """A copied context can outlive the call, and code that runs in it then is outside any handler."""
    scope = _current.get()
    return scope if scope is not None and scope.is_running else None


@contextmanager
def independent() -> Iterator[None]:
    """Sessions and connections that are opened in this block commit by themselves, as they do outside a handler.

    Their writes survive the handler's rollback, and are made again on every retry. They cannot see the handler's
    uncommitted rows, and wait for its locks. The handler's own session stays in its transaction.
    """
    scope, token = of_any_kind(), _current.set(None)
    try:
        with scope.apart() if scope else nullcontext():
            yield
    finally:
        _current.reset(token)
