"""Point the application's sessions at the test's database."""

from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine
from sqlalchemy.orm import Session

from outbox.consumers.transactions import sessions
from outbox.consumers.transactions.backend import SQLAlchemyBackend
from outbox.consumers.transactions.interface import Backend, Transactions
from outbox.consumers.transactions.scope import current
from outbox.consumers.transactions.sqlalchemy_sync import SessionTransactions


def transactions_on(engine: Engine, backend: Backend) -> Transactions:
    assert isinstance(backend, SQLAlchemyBackend)
    return SessionTransactions(engine, _rebound(backend.factory, engine))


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
