"""The database that holds the processed and parked events: ours from the settings, or the application's engine."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import Connection, Engine, exc

from outbox import migrations
from outbox.consumers.event_loop import EventLoop, Result
from outbox.consumers.transactions.checkout import (
    READ_ONLY,
    autocommitting,
    connect,
    drop_if_read_only,
    end_autocommit,
    execute_named,
    translating_errors,
)
from outbox.consumers.transactions.scope import independent
from outbox.db import database, transactions
from outbox.db.database import Rows
from outbox.errors import ConfigurationError, sqlstate
from outbox.settings import Settings

CONNECTIONS = 3  # besides those of the handlers; with them, within SQLAlchemy's default pool
PROMPT_SECONDS = 1.0
LONGEST_NAME = 300
ANOTHER_INSTANCE = "OB001"  # the SQLSTATE of require_instance()
# What a statement gets if it waited for a lock while a restore replaced the tables and functions that it had looked up.
# These messages have no SQLSTATE of their own, and are never translated.
_REPLACED_MEANWHILE = re.compile("could not open relation with OID|cache lookup failed for")
_INTERNAL = "XX000"
# The classes of SQLSTATE for which psycopg raises OperationalError. On asyncpg, SQLAlchemy 2.0 gives them no class.
_OPERATIONAL = ("08", "28", "40", "53", "55", "57", "58")

# Each of our own transactions begins with this:
# - the idle timeout frees the locks of a process that is frozen;
# - in a zone other than UTC, a deadline could fall after the year 9999, which Python cannot read;
# - psycopg reads times only in the ISO style;
# - the tables swing between empty and huge faster than their statistics, so the planner may use only the indexes;
# - offsets move past what these transactions store, so each commit must be durable.
_PRELUDE = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT set_config('idle_in_transaction_session_timeout', '10s', true), set_config('timezone', 'UTC', true),
    set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
    set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true), set_config('datestyle', 'ISO', true),
    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""

# Naming the table locks it until the transaction ends. Otherwise a restore could commit just after this check, and the
# statements that follow would write to the restored tables.
_REQUIRE_INSTANCE = """
SELECT {schema}.require_instance(%(instance)s), EXISTS (SELECT FROM {schema}.positions WHERE false)"""

_TRANSACTION_LIMIT = """
SELECT min(setting::bigint) FROM pg_settings
WHERE name IN ('transaction_timeout', 'idle_in_transaction_session_timeout') AND setting <> '0'"""


class Store:
    enforces_timeouts = True  # whether the server is to end the connection of a handler that runs too long

    def __init__(self, engine: Engine, settings: Settings, loop: EventLoop | None = None) -> None:
        """An asynchronous engine needs its `loop`. Other threads then call the methods here, as for a plain one."""
        if engine.dialect.driver not in ("psycopg", "psycopg2", "asyncpg"):
            raise ConfigurationError(
                f"Consumers need an engine on psycopg, psycopg2 or asyncpg, and this one is {engine.url.drivername}."
            )
        if engine.dialect.is_async and loop is None:
            raise ConfigurationError(f"This needs a synchronous engine, and was given {engine.url.drivername}.")
        self.engine, self._loop = engine, loop if engine.dialect.is_async else None
        self._settings, self.qualify = settings, settings.qualify
        self._connections = threading.Semaphore(CONNECTIONS)
        self._encoding = "ascii"

    def check(self) -> None:
        """Raise unless the engine has transactions and the schema is installed."""
        self._call(self._check)

    def _check(self) -> None:
        with connect(self.engine) as connection:
            transactions.connection_of(connection)
            migrations.check(lambda query: connection.exec_driver_sql(query).scalar(), self._settings)
            if connection.exec_driver_sql("SHOW server_encoding").scalar() == "UTF8":
                self._encoding = "utf-8"

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """It is only for passing to `run`. Whatever is done on it is rolled back."""
        with independent(), self._connections, self._entered(_checked_out(self.engine)) as connection:
            yield connection

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.connection() as connection, self._entered(_begun(connection)):
            yield connection

    @contextmanager
    def statements(self, instance: str | None = None) -> Iterator[Rows]:
        """One transaction. It fails at once if an `instance` is given and the database is now another."""
        with self.transaction() as connection:
            self.require(connection, instance)
            yield partial(self.run, connection)

    def require(self, connection: Connection, instance: str | None) -> None:
        if instance:
            self.run(connection, _REQUIRE_INSTANCE, instance=instance)

    def transaction_limit(self) -> float:
        """The seconds after which the server itself ends a slow transaction, or infinity if it does not say."""
        with suppress(exc.SQLAlchemyError), self.connection() as connection:
            return float(self.run(connection, _TRANSACTION_LIMIT)[0][0] or "inf") / 1000
        return float("inf")

    def answers_promptly(self) -> bool:
        started = time.monotonic()
        with suppress(exc.SQLAlchemyError), self.connection() as connection:
            self.run(connection, "SELECT 1")
            return time.monotonic() - started < PROMPT_SECONDS
        return False

    def run(self, connection: Connection, statement: str, /, **values: object) -> list[Any]:
        return self._call(_rows, connection, self.qualify(statement), values)

    def rows(self, statement: str, /, **values: object) -> list[Any]:
        with self.transaction() as connection:
            return self.run(connection, statement, **values)

    def poll(self, statement: str, /, **values: object) -> list[Any]:
        """`rows` without the four statements around it, for one that an idle consumer repeats and needs no prelude."""
        with self.connection() as connection, self._entered(autocommitting(connection)):
            return self.run(connection, statement, **values)

    def name(self, name: str) -> str:
        """A type's, a handler's or an error's name, as the tables hold it."""
        return self.text(name, LONGEST_NAME)

    def text(self, text: str, limit: int) -> str:
        """Any text, in a form that the database will take. Of a long one, both ends are kept."""
        if len(text) > limit:
            text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
        return text.replace("\0", "\\x00").encode(self._encoding, "backslashreplace").decode()

    def _call(self, function: Callable[..., Result], /, *arguments: Any) -> Result:
        if self._loop is None:
            return function(*arguments)
        with translating_errors():
            return self._loop.call(function, *arguments)

    @contextmanager
    def _entered(self, manager: AbstractContextManager[Result]) -> Iterator[Result]:
        """Only the manager's own code runs on the loop. The block stays on the caller's thread."""
        with ExitStack() as stack:
            entered = self._call(manager.__enter__)
            stack.push(lambda *error: self._call(manager.__exit__, *error))
            yield entered


@contextmanager
def _checked_out(engine: Engine) -> Iterator[Connection]:
    with connect(engine) as connection:
        end_autocommit(connection)
        try:
            yield connection
        except exc.DBAPIError as error:
            drop_if_read_only(connection, error)
            raise


@contextmanager
def _begun(connection: Connection) -> Iterator[None]:
    with connection.begin():
        # Statements that travel together cannot be prepared.
        threshold = getattr(connection.connection.driver_connection, "prepare_threshold", None)
        for statements in (
            _PRELUDE.split(";") if threshold == 0 or connection.dialect.driver == "asyncpg" else [_PRELUDE]
        ):
            connection.exec_driver_sql(statements)
        yield


def _rows(connection: Connection, statement: str, values: Mapping[str, object]) -> list[Any]:
    result = execute_named(connection, statement, values)
    return list(result) if result.returns_rows else []


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def is_another_instance(error: BaseException) -> bool:
    """Whether the database has restarted, failed over or been restored since the positions were loaded."""
    return sqlstate(error) == ANOTHER_INSTANCE


def is_outage(error: BaseException) -> bool:
    """Whether an error in one of our own statements will pass by itself."""
    if isinstance(error, exc.DBAPIError) and (error.connection_invalidated or sqlstate(error) == READ_ONLY):
        return True
    if isinstance(error, exc.DBAPIError) and sqlstate(error).startswith(_OPERATIONAL):
        return True
    if sqlstate(error) == _INTERNAL and _REPLACED_MEANWHILE.search(database.describe(error)):
        return True
    return isinstance(error, exc.OperationalError | exc.InterfaceError | exc.TimeoutError)
