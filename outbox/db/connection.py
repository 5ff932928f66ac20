"""A connection to PostgreSQL, for the relay and for operators' tools."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import psycopg
from psycopg.pq import ExecStatus
from psycopg.rows import namedtuple_row, tuple_row

from outbox import migrations
from outbox.db import database
from outbox.db.prepared import Prepared, last_rows
from outbox.lifecycle import in_background
from outbox.settings import Settings

_BACKEND = "SELECT pg_backend_pid()"
_NOT_DURABLE = "SELECT set_config('synchronous_commit', 'off', true)"  # the commit does not wait for the disk


@dataclass(frozen=True)
class Profile:
    """How a connection runs its statements."""

    for_transaction: tuple[str, ...] = ()  # sent at the start of each transaction
    for_session: str = ""  # has the same effect, and is sent once in its place if no pooler shares the session
    named_rows: bool = True  # named tuples take longer to make, and need every column to have a name of its own
    durable_rows: bool = True  # whether `rows` waits for its commit to reach the disk


# The pending table swings between empty and huge faster than its statistics, so the planner is given no choice
# but the indexes, and room to hash the ids of all the events that the relay has in memory.
_UNWANTED = ("seqscan", "bitmapscan", "sort", "hashjoin", "mergejoin", "material", "memoize")
_SETTINGS = {
    **{f"enable_{step}": "off" for step in _UNWANTED},
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "work_mem": "32MB",
    "synchronous_commit": "on",
}
_BULK = Profile(
    for_transaction=(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
        "SELECT " + ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _SETTINGS.items()),
    ),
    for_session="".join(f"SET {name} = '{value}';" for name, value in _SETTINGS.items())
    + "SET default_transaction_isolation = 'read committed'; SET plan_cache_mode = force_generic_plan",
    named_rows=False,
    durable_rows=False,
)


class DatabaseConnection:
    """Each call is a transaction of its own, unless it is inside `driver.transaction()`.

    The default profile is for work on events in bulk, as the relay's. `timeout` bounds connecting and each call.
    """

    def __init__(self, settings: Settings, profile: Profile = _BULK, *, timeout: float | None = None) -> None:
        self._settings, self._profile, self._timeout = settings, profile, timeout
        self.driver = _connect(settings, timeout)
        self.busy_since: float | None = None
        self._owns_session: bool | None = None if profile.for_session else False  # None until the first call
        self._lock = threading.RLock()  # `Prepared` goes around the driver's own
        self.quickest = float("inf")  # the seconds that its quickest call took: about one round trip
        self._prepared: dict[str, Prepared] = {}

    @classmethod
    def for_tool(cls, settings: Settings) -> Self:
        """With the server's own settings and named rows. Raises SchemaError unless the schema is new enough."""
        connection = cls(settings, Profile())
        try:
            connection.check_schema()
        except BaseException:
            connection.close()
            raise
        return connection

    @classmethod
    def read_only(cls, settings: Settings, timeout: float) -> Self:
        """With named rows. It cannot write, and the server cancels a statement after `timeout` seconds."""
        limits = (
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY",
            "SET LOCAL jit = off",
            f"SET LOCAL statement_timeout = {int(timeout * 1000)}",
        )
        return cls(settings, Profile(limits), timeout=timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closing frees libpq's memory, so a call that another thread has under way is broken off and awaited first."""
        if self.busy_since:
            database.cut(self.driver)
        with self._lock:
            self.driver.close()

    def is_slower_than(self, seconds: float) -> bool:
        """Whether every statement takes that long, as the server is far, or may, as a pooler has it planned anew."""
        return not self._owns_session or self.quickest > seconds

    def is_direct(self) -> bool:
        """A pooler gives its clients process ids of its own making, or it could not pass their cancellations on."""
        return self.driver.execute(_BACKEND).fetchone() == (self.driver.info.backend_pid,)

    def keeps_its_session(self, other: Self) -> bool:
        """Whether a pooler gives each client a server session of its own. `other` is a second client of that pooler.

        One that shares them shows it when the two take turns: by giving the session that it has just got back to the
        other client, or the next in its list to the same client.
        """
        ours, theirs = set(), set()
        for _ in range(5):
            ours |= {self.scalar(_BACKEND), self.scalar(_BACKEND)}
            theirs |= {other.scalar(_BACKEND), other.scalar(_BACKEND)}
        return len(ours) == len(theirs) == 1 and ours != theirs

    def run(self, statements: str, *, durable: bool = True, **values: object) -> list[list[Any]]:
        """Run statements as one transaction, and return the rows of each.

        They travel as one message and the server commits by itself, so a frozen relay never keeps a lock, and even a
        pooler in statement mode passes them.
        """
        row_factory: Any = namedtuple_row if self._profile.named_rows else tuple_row
        with self._busy(), psycopg.ClientCursor(self.driver, row_factory=row_factory) as cursor:
            prelude = [] if self._owns_session else [*self._profile.for_transaction]
            prelude += [] if durable else [_NOT_DURABLE]
            cursor.execute(";".join([*prelude, self._settings.qualify(statements)]), values)
            results = [_rows(cursor)]
            while cursor.nextset():
                results.append(_rows(cursor))
            return results[len(prelude) :]

    def rows(self, statement: str, /, **values: Any) -> list[Any]:
        """Run one statement. Under the default profile, a crash of the server may undo its effect."""
        return self.run(statement, durable=self._profile.durable_rows, **values)[0]

    def scalar(self, statement: str, **values: Any) -> Any:
        rows = self.run(statement, **values)[0]
        return rows[0][0] if rows else None

    def check_schema(self) -> None:
        migrations.check(self.scalar, self._settings)

    def read(self, query: str, **values: object) -> list[Any]:
        """Run a query in binary format, for payloads, which are twice the size as text. Its rows have no names."""
        # A message with several statements is answered in text, unless the rows come from a binary cursor.
        return self._in_one_call(query, values, shared=f"DECLARE page BINARY CURSOR FOR {query}; FETCH ALL FROM page")

    def often(self, statement: str, **values: object) -> list[Any]:
        """Run a frequent statement, prepared if no pooler is in the way. Its rows have no names."""
        return self._in_one_call(statement, values, shared=statement)

    def _in_one_call(self, statement: str, values: dict[str, object], shared: str) -> list[Any]:
        """`shared` is the form for a session that keeps no state of ours. As in `run`, the server commits by itself."""
        driver, qualify = self.driver, self._settings.qualify
        is_interruptible = threading.current_thread() is threading.main_thread()  # Ctrl-C cannot end a call to libpq
        with self._busy():
            if not self._owns_session:
                if is_interruptible:
                    return list(map(tuple, self.run(shared, durable=True, **values)[-1]))
                return last_rows(driver, qualify(";".join([*self._profile.for_transaction, shared])), values)
            if is_interruptible:
                return _rows(driver.execute(qualify(statement), values, binary=True))
            if statement not in self._prepared:
                self._prepared[statement] = Prepared(driver, f"outbox_{len(self._prepared)}", qualify(statement))
            return self._prepared[statement].rows(values)

    def _set_up_session(self) -> None:
        is_direct = self.is_direct()
        if is_direct:
            self.driver.execute(self._profile.for_session)
        self._owns_session = is_direct

    @contextmanager
    def _busy(self) -> Iterator[None]:
        # A silent server cannot enforce a timeout. The extra second lets one that can give its own, clearer error.
        cutter = self._timeout and threading.Timer(self._timeout + 1, database.cut, [self.driver])
        with self._lock:
            self.busy_since = started = time.monotonic()
            if cutter:
                cutter.daemon = True
                cutter.start()
            try:
                if self._owns_session is None:
                    self._set_up_session()
                yield
                self.quickest = min(self.quickest, time.monotonic() - started)
            finally:
                self.busy_since = None
                if cutter:
                    cutter.cancel()


def _connect(settings: Settings, timeout: float | None) -> psycopg.Connection[Any]:
    """libpq's own connect_timeout is for each host, and does not cover looking up its name."""
    if timeout is None:
        return database.connect(settings, autocommit=True)
    connecting = in_background(lambda: database.connect(settings, autocommit=True))
    try:
        return connecting.result(timeout)
    except TimeoutError:
        connecting.add_done_callback(lambda late: None if late.exception() else late.result().close())
        raise psycopg.OperationalError(f"no answer in {timeout:g} s") from None


def _rows(cursor: psycopg.Cursor[Any]) -> list[Any]:
    return cursor.fetchall() if cursor.pgresult and cursor.pgresult.status == ExecStatus.TUPLES_OK else []


def array(values: list[Any]) -> str:
    """An array literal of numbers, UUIDs or plain words. The driver's own adapter takes ten times as long."""
    return "{" + msgspec.json.encode(values)[1:-1].decode() + "}"
