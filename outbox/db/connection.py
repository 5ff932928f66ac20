"""One relay thread's connection to PostgreSQL."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import msgspec
import psycopg
from psycopg.pq import ExecStatus

from outbox import migrations
from outbox.db import database
from outbox.db.prepared import Prepared
from outbox.settings import Settings

# The pending table swings between empty and huge faster than its statistics, so the planner is given no choice
# but the indexes, and room to hash a window's ids.
_UNWANTED = ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin", "material", "memoize")
_SETTINGS = {
    **{f"enable_{step}": "off" for step in _UNWANTED},
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "work_mem": "32MB",
    "synchronous_commit": "on",
}
_FOR_TRANSACTION = (
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
    "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items()),
)
_FOR_SESSION = "".join(f"SET {name} = '{value}';" for name, value in _SETTINGS.items()) + (
    "SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan"
)
LAZY = "set_config('synchronous_commit', 'off', true)"  # the commit does not wait for the disk
NEAR_SECONDS = 0.001


class DatabaseConnection:
    """Behind a pooler the session is shared, so nothing outlasts a transaction. A direct connection saves that work."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.driver = database.connect(settings, autocommit=True)
        self.busy_since: float | None = None
        self._is_direct: bool | None = None
        self._quickest = float("inf")
        self._prepared: dict[str, Prepared] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.driver.close()

    def is_costly(self) -> bool:
        """Whether any statement takes a while, because the server is far or it has to be planned each time."""
        return not self._is_direct or self._quickest > NEAR_SECONDS

    def run(self, statements: str, *, durable: bool = True, **values: object) -> list[list[Any]]:
        """Run statements as one transaction, and return the rows of each.

        They travel as one message and the server commits by itself, so a frozen relay never holds a lock.
        """
        with self._busy(), psycopg.ClientCursor(self.driver) as cursor:
            prelude = [] if self._is_direct else [*_FOR_TRANSACTION]
            prelude += [] if durable else [f"SELECT {LAZY}"]
            cursor.execute(";".join([*prelude, self._settings.qualify(statements)]), values)
            results = [_rows(cursor)]
            while cursor.nextset():
                results.append(_rows(cursor))
            return results[len(prelude) :]

    def rows(self, statement: str, /, **values: Any) -> list[Any]:
        """For a statement whose effect a crash may undo."""
        return self.run(statement, durable=False, **values)[0]

    def check_schema(self) -> None:
        migrations.check(self.scalar, self._settings)

    def scalar(self, statement: str, **values: Any) -> Any:
        rows = self.run(statement, **values)[0]
        return rows[0][0] if rows else None

    def read(self, query: str, **values: object) -> list[Any]:
        """Run a query that returns payloads, which are twice the size as text."""
        driver, query = self.driver, self._settings.qualify(query)
        with self._busy():
            if self._is_direct and threading.current_thread() is threading.main_thread():  # Ctrl-C must get through
                return _rows(driver.execute(query, values, binary=True))
            if self._is_direct:
                if query not in self._prepared:
                    self._prepared[query] = Prepared(driver, f"outbox_{len(self._prepared)}", query)
                return self._prepared[query].rows(values)
            with driver.pipeline():
                for step in ("BEGIN", *_FOR_TRANSACTION):
                    driver.execute(step)
                cursor = driver.execute(query, values, binary=True)
                driver.execute("COMMIT")
            return cursor.fetchall()

    def often(self, query: str, **values: object) -> list[Any]:
        """Prepared if it can be. It may take a lock, which behind a pooler a relay frozen in `read` would keep."""
        return self.read(query, **values) if self._is_direct else self.rows(query, **values)

    def _meet_server(self) -> None:
        """A pooler gives its clients process ids of its own making, or it could not pass their cancellations on."""
        driver = self.driver
        is_direct = driver.execute("SELECT pg_backend_pid()").fetchone() == (driver.info.backend_pid,)
        if is_direct:
            driver.execute(_FOR_SESSION)
        self._is_direct = is_direct

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self.busy_since = started = time.monotonic()
        try:
            if self._is_direct is None:
                self._meet_server()
            yield
            self._quickest = min(self._quickest, time.monotonic() - started)
        finally:
            self.busy_since = None


def _rows(cursor: psycopg.Cursor[Any]) -> list[Any]:
    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.status == ExecStatus.TUPLES_OK else []


def array(values: list[Any]) -> str:
    """An array literal of numbers or UUIDs. The driver's own adapter takes ten times as long."""
    return "{" + msgspec.json.encode(values)[1:-1].decode() + "}"
