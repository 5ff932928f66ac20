"""The database that holds the processed and parked events: ours from the settings, or the application's engine."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from sqlalchemy import Connection, Engine, exc

from outbox import migrations
from outbox.consumers.transactions.checkout import (
    READ_ONLY,
    autocommitting,
    driver_of,
    drop_if_read_only,
    end_autocommit,
)
from outbox.consumers.transactions.scope import independent
from outbox.db import transactions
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

# Each of our own transactions begins with this:
# - the idle timeout frees the locks of a process that is frozen;
# - in a zone other than UTC, a deadline could fall after the year 9999, which Python cannot read;
# - the tables swing between empty and huge faster than their statistics, so the planner may use only the indexes;
# - offsets move past what these transactions store, so each commit must be durable.
_PRELUDE = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SELECT set_config('idle_in_transaction_session_timeout', '10s', true), set_config('timezone', 'UTC', true),
    set_config('enable_seqscan', 'off', true), set_config('enable_hashjoin', 'off', true),
    set_config('enable_mergejoin', 'off', true), set_config('jit', 'off', true),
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

    def __init__(self, engine: Engine, settings: Settings) -> None:
        if engine.dialect.driver not in ("psycopg", "psycopg2") or engine.dialect.is_async:
            raise ConfigurationError(
                f"Consumers need a synchronous engine on psycopg or psycopg2, and this one is {engine.url.drivername}."
            )
        self.engine = engine
        self._settings, self.qualify = settings, settings.qualify
        self._connections = threading.Semaphore(CONNECTIONS)
        self._encoding = "ascii"

    def check(self) -> None:
        """Raise unless the engine has transactions and the schema is installed."""
        with self.engine.connect() as connection:
            transactions.connection_of(connection)
            migrations.check(lambda query: connection.exec_driver_sql(query).scalar(), self._settings)
            if connection.exec_driver_sql("SHOW server_encoding").scalar() == "UTF8":
                self._encoding = "utf-8"

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Whatever is done on it is rolled back."""
        with independent(), self._connections, self.engine.connect() as connection:
            end_autocommit(connection)
            try:
                yield connection
            except exc.DBAPIError as error:
                drop_if_read_only(connection, error)
                raise

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        with self.connection() as connection, connection.begin():
            # Statements that travel together cannot be prepared.
            prepares_all = getattr(driver_of(connection), "prepare_threshold", None) == 0
            for statements in _PRELUDE.split(";") if prepares_all else [_PRELUDE]:
                connection.exec_driver_sql(statements)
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
            return float(connection.exec_driver_sql(_TRANSACTION_LIMIT).scalar() or "inf") / 1000
        return float("inf")

    def answers_promptly(self) -> bool:
        started = time.monotonic()
        with suppress(exc.SQLAlchemyError), self.connection() as connection:
            connection.exec_driver_sql("SELECT 1")
            return time.monotonic() - started < PROMPT_SECONDS
        return False

    def run(self, connection: Connection, statement: str, /, **values: object) -> list[Any]:
        result = connection.exec_driver_sql(self.qualify(statement), values)
        return list(result) if result.returns_rows else []

    def rows(self, statement: str, /, **values: object) -> list[Any]:
        with self.transaction() as connection:
            return self.run(connection, statement, **values)

    def poll(self, statement: str, /, **values: object) -> list[Any]:
        """`rows` without the four statements around it, for one that an idle consumer repeats and needs no prelude."""
        with self.connection() as connection, connection.begin(), autocommitting(connection):
            return self.run(connection, statement, **values)

    def name(self, name: str) -> str:
        """A type's, a handler's or an error's name, as the tables hold it."""
        return self.text(name, LONGEST_NAME)

    def text(self, text: str, limit: int) -> str:
        """Any text, in a form that the database will take. Of a long one, both ends are kept."""
        if len(text) > limit:
            text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
        return text.replace("\0", "\\x00").encode(self._encoding, "backslashreplace").decode()


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def is_another_instance(error: BaseException) -> bool:
    """Whether the database has restarted, failed over or been restored since the positions were loaded."""
    return sqlstate(error) == ANOTHER_INSTANCE


def is_outage(error: BaseException) -> bool:
    """Whether an error in one of our own statements will pass by itself."""
    if isinstance(error, exc.DBAPIError) and (error.connection_invalidated or sqlstate(error) == READ_ONLY):
        return True
    if isinstance(error, exc.InternalError) and _REPLACED_MEANWHILE.match(str(error.orig)):
        return True
    return isinstance(error, exc.OperationalError | exc.InterfaceError | exc.TimeoutError)
