"""A handler's transaction on an asynchronous SQLAlchemy engine.

SQLAlchemy's async layer is its synchronous code, run under a greenlet, and so is ours. A worker thread has the event
loop run the whole of `sqlalchemy_sync`'s transaction in one task, and waits for it.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.engine import AdaptedConnection
from sqlalchemy.ext.asyncio import AsyncSession, async_scoped_session, async_session
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.consumers.transactions import other_connections
from outbox.consumers.transactions.async_driver import AsyncDriver
from outbox.consumers.transactions.checkout import driver_of, translating_errors
from outbox.consumers.transactions.commands import Commands
from outbox.consumers.transactions.interface import ExternalCalls, HandlerTransaction, Result
from outbox.consumers.transactions.scope import Scope
from outbox.consumers.transactions.sessions import SessionFactory, reserve
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransaction, begin
from outbox.errors import ConfigurationError, OutboxError


class AsyncSessionTransactions:
    """`engine` is an AsyncEngine's `sync_engine`, and `factory` comes from `sync_sessions`."""

    external = ExternalCalls()

    def __init__(self, engine: Engine, factory: SessionFactory, loop: EventLoop) -> None:
        self.engine, self._factory, self._loop = engine, factory, loop

    def run(self, handler: Handler, work: Callable[[HandlerTransaction], Result]) -> Result:
        with translating_errors():
            return self._loop.call(lambda: self._run(work))

    def _run(self, work: Callable[[HandlerTransaction], Result]) -> Result:
        with begin(_AsyncTransaction, self.engine, self._factory) as transaction:
            return work(transaction)


class _AsyncCommands(Commands):
    def send(self, *commands: str) -> None:
        if not isinstance(self.driver, AsyncDriver):
            super().send(*commands)
            return
        try:
            self.driver.send_together("; ".join(commands))
        except OutboxError:
            raise
        except Exception as error:
            raise self._as_sqlalchemys(error) from error


class _AsyncTransaction(SessionTransaction):
    _commands_class = _AsyncCommands

    def __init__(self, connection: Connection, factory: SessionFactory) -> None:
        adapter = driver_of(connection)
        # A test's borrowed connection has a stand-in already.
        self._driver = AsyncDriver(adapter) if isinstance(adapter, AdaptedConnection) else None
        super().__init__(connection, factory, self._driver)

    def claim(self, expression: str, values: Mapping[str, object], *, confidential: bool = False) -> str:
        answer = super().claim(expression, values, confidential=confidential)
        if self._driver:
            self._driver.guard = self._guard
        return answer

    def _prepare(self, scope: Scope) -> None:
        scope.task = asyncio.current_task()
        other_connections.note_identity(scope, self._connection)

    def _given(self, session: Session) -> object:
        return async_session(session)

    def abort(self) -> bool:
        if self._driver and self._driver.is_sending and not self._has_ended:  # for a task that the handler left running
            self._driver.cut()
        return super().abort()

    def cut(self) -> None:
        self._driver.cut() if self._driver else super().cut()


def sync_sessions(factory: Callable[[], Any]) -> SessionFactory:
    """The `sync_session` inside each AsyncSession that the factory, or its async context manager, gives."""

    @contextmanager
    def opened() -> Iterator[Session]:
        made = factory()
        if isinstance(factory, async_scoped_session):
            reserve(made.sync_session)
            try:
                yield made.sync_session
            finally:
                factory.registry.clear()
        elif isinstance(made, AsyncSession):
            yield made.sync_session
        else:
            with _Awaited(made) as session:
                if not isinstance(session, AsyncSession):
                    raise ConfigurationError(
                        f"session_factory must give an AsyncSession, not {type(session).__name__}."
                    )
                yield session.sync_session

    return opened


class _Awaited:
    """An async context manager as a plain one, for code that runs under a greenlet. It cannot swallow an error."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager

    def __enter__(self) -> object:
        return await_only(self._manager.__aenter__())

    def __exit__(self, *error: object) -> None:
        await_only(self._manager.__aexit__(*error))
