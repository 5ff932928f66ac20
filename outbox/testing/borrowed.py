"""An engine whose transactions are savepoints in the test's own, so that consumers run unchanged inside it."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Engine, NullPool, create_engine
from sqlalchemy.util import greenlet_spawn

from outbox.consumers.event_loop import running_loop
from outbox.consumers.storage.store import Store
from outbox.consumers.transactions.checkout import driver_of
from outbox.db import statements
from outbox.settings import Settings

Loop = asyncio.AbstractEventLoop

# RELEASE differs from COMMIT in two ways that a handler could notice: SET LOCAL outlasts it, and it checks no deferred
# constraint. These two give the SQL that makes up for each.
_RESTORING = """
SELECT 'SELECT set_config(key, value, true) FROM json_each_text('
    || quote_literal(json_object_agg(name, current_setting(name))) || ') WHERE current_setting(key) <> value'
FROM (SELECT 'role' AS name UNION ALL SELECT name FROM pg_settings WHERE context = 'user') AS settings"""
_CHECKING = """
SELECT 'SET CONSTRAINTS ' || string_agg(DISTINCT connamespace::regnamespace || '.' || quote_ident(conname), ', ')
    || ' IMMEDIATE'
FROM pg_constraint
WHERE condeferrable AND connamespace <> '{schema}'::regnamespace
  AND has_schema_privilege(connamespace, 'USAGE') AND NOT pg_is_other_temp_schema(connamespace)"""


class BorrowedStore(Store):
    """`loop` is the test's, if its connection is asynchronous."""

    enforces_timeouts = False  # the connection is the test's

    def __init__(self, lender: Connection, settings: Settings, loop: Loop | None) -> None:
        super().__init__(create_engine("postgresql+psycopg://"), settings)  # it never connects
        [(restoring,), (checking,)] = statements.run(lender, [(_RESTORING, ()), (_CHECKING, ())])
        checks = ["SAVEPOINT outbox_check", checking, "ROLLBACK TO outbox_check"] if checking else []
        self._before_commit, self._numbers = [*checks, restoring], count()
        driver = driver_of(lender)
        driver = _OnLoop(driver, loop) if loop else driver
        pool = NullPool(lambda: self.loan(driver))
        schemas = {name: value for name, value in lender.get_execution_options().items() if name.startswith("schema_")}
        self.engine = Engine(pool, lender.dialect, lender.engine.url, execution_options=schemas)

    def loan(self, driver: Any) -> Any:
        """A stand-in for the test's driver connection, whose transactions are savepoints."""
        return _Loan(driver, f"outbox_{next(self._numbers)}", self._before_commit)

    def check(self) -> None:
        super().check()
        with self.transaction() as connection:  # so that no handler is blamed for a constraint that the test broke
            connection.exec_driver_sql("SELECT 1")

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """Without Store's settings, which begin with an isolation level. The test's transaction already has one."""
        with self.connection() as connection, connection.begin():
            yield connection


class _Loan:
    """A driver's connection, as SQLAlchemy sees it. Its transaction is a savepoint, and closing it closes nothing."""

    closed = False
    cursor_factory = None  # the guard sets it here, and the test's connection has it only while making us a cursor

    def __init__(self, driver: Any, savepoint: str, before_commit: list[str]) -> None:
        self._driver, self._savepoint, self._before_commit = driver, savepoint, before_commit
        self._begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    @property
    def info(self) -> SimpleNamespace:
        """Found by trying, because asyncpg does not tell an aborted transaction from a sound one."""
        try:
            self._run("SELECT 1")
        except Exception:
            return SimpleNamespace(transaction_status=TransactionStatus.INERROR)
        return SimpleNamespace(transaction_status=TransactionStatus.INTRANS)

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._begun:
            self._run(f"SAVEPOINT {self._savepoint}")
            self._begun = True
        own = self._driver.cursor_factory
        self._driver.cursor_factory = self.cursor_factory or own
        try:
            return self._driver.cursor(*arguments, **keywords)
        finally:
            self._driver.cursor_factory = own

    def commit(self) -> None:
        if self._begun:
            try:
                self._run(*self._before_commit, f"RELEASE {self._savepoint}")
                self._begun = False
            finally:
                self.rollback()  # as after a COMMIT that fails

    def rollback(self) -> None:
        if self._begun:
            self._begun = False
            self._run(f"ROLLBACK TO {self._savepoint}", f"RELEASE {self._savepoint}")

    close = terminate = rollback

    def _run(self, *commands: str) -> None:
        with closing(self._driver.cursor()) as cursor:
            for command in commands:
                cursor.execute(command)


class _OnLoop:
    """SQLAlchemy's adapter of an async connection or cursor, made callable from another thread."""

    def __init__(self, adapter: Any, loop: Loop) -> None:
        self._adapter, self._loop = adapter, loop
        self.cursor_factory = _OnLoop

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._adapter, name)
        return partial(self._call, found) if callable(found) else found

    def cursor(self, *arguments: Any, **keywords: Any) -> "_OnLoop":
        cursor = self._call(self._adapter.cursor, *arguments, **keywords)
        return self.cursor_factory(cursor, self._loop)

    # The guard wraps the methods that a cursor's class has, so these two cannot be left to `__getattr__`.

    def execute(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._adapter.execute, *arguments, **keywords)

    def executemany(self, *arguments: Any, **keywords: Any) -> Any:
        return self._call(self._adapter.executemany, *arguments, **keywords)

    def _call(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if running_loop() is self._loop:  # in an async handler's session, which has a greenlet of its own
            return method(*arguments, **keywords)
        return asyncio.run_coroutine_threadsafe(greenlet_spawn(method, *arguments, **keywords), self._loop).result()
