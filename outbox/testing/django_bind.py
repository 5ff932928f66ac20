"""A Django test's database. A TestCase keeps a transaction open on it, and a TransactionTestCase commits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from typing import Any

import psycopg
from django.db import connections
from psycopg.pq import Format
from sqlalchemy import Connection, Engine, NullPool, create_engine

from outbox.consumers.definition import Definition
from outbox.consumers.storage.store import Store
from outbox.consumers.transactions.interface import Transactions
from outbox.db.database import engine
from outbox.db.transactions import checked_django
from outbox.django import database
from outbox.django.backend import DjangoBackend, DjangoTransactions
from outbox.django.connections import Connections, Wrapper
from outbox.errors import ConfigurationError
from outbox.settings import for_recording
from outbox.testing.borrowed import BorrowedStore


class DjangoBind:
    def __init__(self, connection: Any) -> None:
        self._wrapper: Wrapper = connections[checked_django(connection, writes=False).alias]
        self._engine = engine(database.settings_for(self._wrapper.alias, for_recording()))
        self._others: list[Wrapper] = []

    def locate(self) -> Connection | Engine:
        """The test's open transaction as SQLAlchemy's connection, or an engine if there is none."""
        self._wrapper.ensure_connection()  # which is where test runners refuse a test that has not asked for a database
        self._others = [each for each in connections.all(initialized_only=True) if each.in_atomic_block]
        if self._wrapper.get_autocommit():
            return self._engine
        unused = create_engine(f"postgresql+{self._wrapper.Database.__name__}://")
        driver: Any = _TestsDriver(self._wrapper.connection)
        return Engine(NullPool(lambda: driver), unused.dialect, unused.url).connect()

    def transactions(self, definition: Definition, store: Store) -> Transactions:
        backend, alias = definition.backend, self._wrapper.alias
        assert isinstance(backend, DjangoBackend)
        if backend.alias != alias:
            raise ConfigurationError(
                f"Consumer {definition.name!r} uses the database {backend.alias!r}, and the test watches {alias!r}. "
                f"Have outbox_bind return django.db.connections[{backend.alias!r}]."
            )
        if isinstance(store, BorrowedStore):
            return DjangoTransactions(store.engine, _Borrowed(self._wrapper, store, self._others))
        return DjangoTransactions(store.engine, _Committing(alias))

    def close(self) -> None:
        self._engine.dispose()


class _TestsDriver:
    """Django's driver connection, lent to SQLAlchemy, which must neither end its transaction nor close it."""

    def __init__(self, driver: Any) -> None:
        self._driver = driver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    @property
    def cursor_factory(self) -> Any:
        return self._driver.cursor_factory

    @cursor_factory.setter
    def cursor_factory(self, factory: Any) -> None:
        self._driver.cursor_factory = factory

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        """Django has the driver leave jsonb as text, and drop the zones of times unless USE_TZ. We need neither."""
        cursor = self._driver.cursor(*arguments, **keywords)
        if not isinstance(self._driver, psycopg.Connection):
            import_module("psycopg2.extras").register_default_jsonb(cursor)
            return cursor
        for name in ("jsonb", "timestamptz"):
            usual = psycopg.adapters.get_loader(psycopg.adapters.types[name].oid, Format.TEXT)
            cursor.adapters.register_loader(name, usual)
        return cursor

    def rollback(self) -> None:
        pass

    close = rollback


class _Committing(Connections):
    """No connection outlasts a call, because an open one would keep the test database from being dropped."""

    @contextmanager
    def as_request(self) -> Iterator[None]:
        try:
            yield
        finally:
            connections.close_all()
            self.close()


class _Borrowed(Connections):
    """Connections whose transactions are savepoints in the test's. So atomic() and on_commit work as in production."""

    def __init__(self, lender: Wrapper, store: BorrowedStore, in_transaction: list[Wrapper]) -> None:
        super().__init__(lender.alias)
        self._lender, self._store = lender, store
        self._others = [each for each in in_transaction if each is not lender]

    @contextmanager
    def as_request(self) -> Iterator[None]:
        """The test's other databases are rolled back too, so the handler's thread shares its connections to them."""
        with ExitStack() as stack:
            stack.callback(connections.close_all)
            for wrapper in self._others:
                stack.callback(connections.__setitem__, wrapper.alias, connections[wrapper.alias])
                stack.callback(wrapper.dec_thread_sharing)
                wrapper.inc_thread_sharing()
                connections[wrapper.alias] = wrapper
            yield

    @contextmanager
    def outside_transaction(self) -> Iterator[None]:
        with self.as_request(), self.lent():
            yield

    def _new(self) -> Wrapper:
        wrapper = super()._new()
        wrapper.settings_dict["OPTIONS"] = {**wrapper.settings_dict["OPTIONS"], "pool": None}
        wrapper.pg_version = self._lender.connection.info.server_version
        wrapper.connect = partial(self._connect, wrapper)
        wrapper.execute_wrappers += [*self._lender.execute_wrappers, _as_if_autocommitted]
        return wrapper

    def _connect(self, wrapper: Wrapper) -> None:
        wrapper.connection = self._store.loan(self._lender.connection)
        wrapper.set_autocommit(True)

    def _take_back(self, wrapper: Wrapper) -> None:
        if wrapper.connection and wrapper.autocommit:
            wrapper.connection.commit()  # what was done on the driver's own methods, such as a COPY
        wrapper.close()


def _as_if_autocommitted(execute: Callable[..., Any], sql: Any, values: Any, many: bool, context: Any) -> Any:
    if not context["connection"].autocommit:
        return execute(sql, values, many, context)
    loan = context["connection"].connection
    loan.cursor().close()  # which begins its savepoint, even if the statement is on a cursor that has been used before
    try:
        result = execute(sql, values, many, context)
        with context["connection"].wrap_database_errors:
            loan.commit()
    finally:
        loan.rollback()
    return result
