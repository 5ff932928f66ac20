"""Handlers that write with SQLAlchemy: on the application's sessions, or on engines of ours."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import Engine
from sqlalchemy.orm import scoped_session, sessionmaker

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.interface import ExternalCalls, HandlerTransaction, Result, Transactions
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions
from outbox.db import database
from outbox.errors import ConfigurationError
from outbox.imports import is_instance
from outbox.lifecycle import in_background
from outbox.settings import Settings

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession

DISPOSE_SECONDS = 1.0

AnySessionFactory: TypeAlias = (
    "sessions.SessionFactory | Callable[[], AsyncSession | AbstractAsyncContextManager[AsyncSession]]"
)


class SQLAlchemyBackend:
    """The asynchronous half is imported only for an application that needs it, because it needs greenlet."""

    takes_session = True

    def __init__(self, factory: "AnySessionFactory | None") -> None:
        if factory is not None and not callable(factory):
            raise ConfigurationError("session_factory must make sessions. Pass a sessionmaker or a scoped_session.")
        self.factory: Any = factory

    def check(self, handler: Handler) -> None:
        """A factory that is a function is not called until the consumer runs, so the check then waits as well."""
        if (is_async := _is_async_class(self.factory)) is not None:
            _check_pair(handler, is_async)

    def is_async(self, handlers: Iterable[Handler]) -> bool:
        """Whether the application's factory makes AsyncSessions. Raises unless the handlers suit it."""
        if (is_async := _is_async_class(self.factory)) is None:
            is_async = isinstance(self.factory(), AbstractAsyncContextManager)
        for handler in handlers:
            _check_pair(handler, is_async)
        return is_async

    @contextmanager
    def open(
        self, settings: Settings, handlers: Iterable[Handler], connections: int, loop: EventLoop
    ) -> Iterator[Transactions]:
        with ExitStack() as stack:
            if self.factory is None:
                engine = database.engine(settings, pool_size=connections, max_overflow=1)
                stack.callback(engine.dispose)
                plain, asynchronous = SessionTransactions(engine, sessionmaker(engine)), None
                if needs_async(handlers):
                    asynchronous = _on_loop(_own_async_sessions(settings, connections), loop)
                    stack.callback(_dispose, asynchronous.engine, loop)
                yield ByHandler(plain, asynchronous) if asynchronous else plain
            elif self.is_async(handlers):
                transactions = _on_loop(self.factory, loop)
                if loop.is_ours:  # the pool's connections are tied to that loop, and would be of no use after it
                    stack.callback(_dispose, transactions.engine, loop)
                yield transactions
            else:
                yield SessionTransactions(sessions.engine_of(self.factory), self.factory)


class ByHandler:
    """With no `session_factory`, each handler gets a session of its own kind."""

    external = ExternalCalls()

    def __init__(self, plain: Transactions, asynchronous: Transactions) -> None:
        self._plain, self._asynchronous = plain, asynchronous
        self.engine: Engine = plain.engine

    def run(self, handler: Handler, work: Callable[[HandlerTransaction], Result]) -> Result:
        return (self._asynchronous if handler.is_async else self._plain).run(handler, work)


def needs_async(handlers: Iterable[Handler]) -> bool:
    return any(handler.is_transactional and handler.is_async for handler in handlers)


def _on_loop(factory: Callable[[], Any], loop: EventLoop) -> Transactions:
    from outbox.consumers.transactions.sqlalchemy_async import AsyncSessionTransactions, sync_sessions

    inner = sync_sessions(factory)
    return AsyncSessionTransactions(loop.call(sessions.engine_of, inner), inner, loop)


def _dispose(engine: Engine, loop: EventLoop) -> None:
    """The consumer must end even if a handler is blocking the loop, or asyncpg is waiting for a silent server."""
    futures.wait([in_background(lambda: loop.call(engine.dispose))], DISPOSE_SECONDS)


def _own_async_sessions(settings: Settings, connections: int) -> Callable[[], Any]:
    from sqlalchemy.ext.asyncio import async_sessionmaker

    engine = database.async_engine(settings, pool_size=connections, max_overflow=1)
    return async_sessionmaker(engine, expire_on_commit=False)  # an expired attribute could not be loaded


def _is_async_class(factory: object) -> bool | None:
    """None unless the factory is one of SQLAlchemy's own."""
    if is_instance(factory, "sqlalchemy.ext.asyncio", "async_sessionmaker", "async_scoped_session"):
        return True
    if isinstance(factory, sessionmaker):
        return issubclass(factory.class_, AbstractAsyncContextManager)
    return False if isinstance(factory, scoped_session) else None


def _check_pair(handler: Handler, sessions_are_async: bool) -> None:
    if not handler.is_transactional:
        return
    if handler.is_async and not sessions_are_async:
        raise ConfigurationError(
            f"{handler.name} is async, and session_factory's sessions are not. "
            "Pass an async_sessionmaker, or make the handler a plain def."
        )
    # A plain function could not await its statements, and they would silently never run.
    if sessions_are_async and not (handler.is_async or inspect.iscoroutinefunction(inspect.unwrap(handler.function))):
        raise ConfigurationError(
            f"{handler.name} is a plain function, and session_factory's sessions are async. Make it an async def. "
            "That can call synchronous code with `await session.run_sync(...)`."
        )
