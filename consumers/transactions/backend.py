"""Handlers that write with SQLAlchemy: on the application's sessions, or on an engine of ours."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sqlalchemy.orm import sessionmaker

from outbox.consumers.event_loop import EventLoop
from outbox.consumers.handlers import Handler
from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.interface import Transactions
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions
from outbox.db import database
from outbox.errors import ConfigurationError
from outbox.settings import Settings


class SQLAlchemyBackend:
    takes_session = True

    def __init__(self, factory: sessions.SessionFactory | None) -> None:
        if factory is not None and not callable(factory):
            raise ConfigurationError("session_factory must make sessions. Pass a sessionmaker or a scoped_session.")
        self.factory = factory

    def check(self, handler: Handler) -> None:
        if handler.is_transactional and handler.is_async:
            raise ConfigurationError(
                f"Cannot register {handler.name} with @{handler.kind}: it is async, so use @external."
            )

    @contextmanager
    def open(
        self, settings: Settings, handlers: Iterable[Handler], connections: int, loop: EventLoop
    ) -> Iterator[Transactions]:
        if self.factory:
            yield SessionTransactions(sessions.engine_of(self.factory), self.factory)
            return
        engine = database.engine(settings, pool_size=connections, max_overflow=1)
        try:
            yield SessionTransactions(engine, sessionmaker(engine))
        finally:
            engine.dispose()
