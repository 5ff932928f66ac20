"""Point the application's sessions at the test's database."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from outbox.consumers.definition import Definition
from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.backend import ByHandler, SQLAlchemyBackend, needs_async
from outbox.consumers.transactions.interface import Transactions
from outbox.consumers.transactions.scope import current
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions
from outbox.errors import ConfigurationError
from outbox.testing.databases import DeliveryDatabase


def transactions_on(database: DeliveryDatabase, definition: Definition) -> Transactions:
    """The consumer's own kind of transactions, on the test's database."""
    backend, engine = definition.backend, database.store.engine
    if not isinstance(backend, SQLAlchemyBackend):
        if database.django is None:
            raise ConfigurationError(f"Consumer {definition.name!r} is Django's. Watch `django.db.connection` for it.")
        return database.django.transactions(definition, database.store)
    is_async = backend.factory is not None and backend.is_async(definition.routes)
    plain = SessionTransactions(engine, _rebound(backend.factory, engine))
    if not (is_async or needs_async(definition.routes)):
        return plain
    from sqlalchemy.ext.asyncio import async_sessionmaker

    from outbox.consumers.transactions.sqlalchemy_async import AsyncSessionTransactions, sync_sessions

    factory, on = sync_sessions(backend.factory or async_sessionmaker(expire_on_commit=False)), database.async_engine
    asynchronous = AsyncSessionTransactions(on, _rebound(factory, on), database.loop)
    return asynchronous if is_async else ByHandler(plain, asynchronous)


def _rebound(factory: sessions.SessionFactory | None, engine: Engine) -> sessions.SessionFactory:
    """The application's own sessions, with the test's database in the place of their default one."""

    @contextmanager
    def opened() -> Iterator[Session]:
        scope = current()
        if scope is None:  # no handler is running, so the caller only wants to know the engine
            yield Session(engine)
            return
        with sessions.opened(factory or Session) as session:
            # The handler's transaction is already on `engine`. This sends it the work that is meant for the
            # application's engine: that of this session, and of any other that the handler's code opens.
            scope.home = sessions.default_bind(session)
            yield session

    return opened
