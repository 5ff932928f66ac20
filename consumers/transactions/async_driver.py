"""An asynchronous driver's connection, given as much of psycopg's interface as a handler's transaction relies on.

SQLAlchemy reaches asyncpg, and psycopg's asynchronous connection, through adapters that take no `cursor_factory` and no
attributes, so the guard could not stand on them. For the length of the transaction, `AsyncDriver` stands in for the
adapter. Its methods run under a greenlet, like the adapter's.
"""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy.util import await_only, greenlet_spawn

from outbox.consumers.transactions.checkout import status_of
from outbox.consumers.transactions.guard import TransactionGuard, text_of
from outbox.db import database

_OVERLAP = (
    "Two tasks of one handler sent statements at the same time, but its sessions share one connection. "
    "Await one after the other."
)
# Of the drivers' methods that send SQL, these take it as their first argument. Those of asyncpg that copy to a table
# take only its name.
_TAKING_SQL = ("execute", "executemany", "fetch", "fetchrow", "fetchval", "fetchmany", "prepare", "copy", "stream")
_COPYING_IN = ("copy_to_table", "copy_records_to_table")


class AsyncDriver:
    def __init__(self, adapter: Any) -> None:
        self._adapter, self._raw, self._loop = adapter, adapter.driver_connection, asyncio.get_running_loop()
        self._is_psycopg = isinstance(self._raw, psycopg.AsyncConnection)
        self._is_aborted = self._is_sending = False
        self.cursor_factory: Callable[..., Any] = _Cursor
        self.guard: TransactionGuard | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def cursor(self, *arguments: Any, **keywords: Any) -> Any:
        return self.cursor_factory(self._adapter.cursor(*arguments, **keywords), self)

    @property
    def info(self) -> "AsyncDriver":
        return self

    @property
    def transaction_status(self) -> int:
        return TransactionStatus.INERROR if self._is_aborted else status_of(self._adapter)

    @property
    def closed(self) -> bool:
        return bool(self._raw.closed if self._is_psycopg else self._raw.is_closed())

    @property
    def is_sending(self) -> bool:
        return self._is_sending

    @property
    def driver_connection(self) -> Any:
        """What `get_raw_connection()` leads the handler to, as for a COPY."""
        return _Guarded(self._raw, self)

    def send_together(self, commands: str) -> None:
        """Several statements in one round trip. The adapter's cursors prepare each, and so can send only one."""
        sender = psycopg.AsyncClientCursor(self._raw) if self._is_psycopg else self._raw
        self.sending(lambda: await_only(sender.execute(commands)))

    def sending(self, send: Callable[[], Any]) -> Any:
        """Every statement goes through here."""
        if self._is_sending and self.guard:
            self.guard.refuse(_OVERLAP)
        self._is_sending = True
        try:
            result = send()
            self._is_aborted = False  # in an aborted transaction, only a rollback can succeed
            return result
        except Exception:
            self._is_aborted = not self._is_psycopg and self._refuses_statements()
            raise
        finally:
            self._is_sending = False

    def cut(self) -> None:
        if self._is_psycopg:
            database.cut(self._raw)
            return
        # asyncpg does not give out its socket. The loop runs this before it sees any later answer from the server.
        with suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(self._raw.terminate)

    def _refuses_statements(self) -> bool:
        """Found by trying, because asyncpg does not tell an aborted transaction from a sound one."""
        try:
            await_only(self._raw.execute("SELECT 1"))
        except Exception:
            return True
        return False


class _Cursor:
    """The adapter's cursor. The guard wraps the methods that a cursor's class has, so this class has them."""

    def __init__(self, cursor: Any, driver: AsyncDriver) -> None:
        vars(self).update(_cursor=cursor, _driver=driver)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("outbox_"):
            vars(self)[name] = value
        else:
            setattr(self._cursor, name, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._cursor

    def execute(self, *arguments: Any, **keywords: Any) -> Any:
        return self._driver.sending(partial(self._cursor.execute, *arguments, **keywords))

    def executemany(self, *arguments: Any, **keywords: Any) -> Any:
        return self._driver.sending(partial(self._cursor.executemany, *arguments, **keywords))


class _Guarded:
    """The driver's own connection, or a psycopg cursor of it, whose statements the guard sees first."""

    def __init__(self, target: Any, driver: AsyncDriver) -> None:
        assert driver.guard is not None, "only a handler asks for it"
        self._target, self._driver, self._guard = target, driver, driver.guard

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._target, name)
        if name in ("commit", "rollback"):
            return self._guard.refuse
        if name == "cursor" and isinstance(self._target, psycopg.AsyncConnection):
            return lambda *arguments, **keywords: self._wrapped(found(*arguments, **keywords))
        if name not in (*_TAKING_SQL, *_COPYING_IN):
            return found
        send = partial(self._send, found, name)
        return partial(greenlet_spawn, send) if inspect.iscoroutinefunction(found) else send

    async def __aenter__(self) -> Any:
        return self._wrapped(await self._target.__aenter__())

    async def __aexit__(self, *error: Any) -> Any:
        return await self._target.__aexit__(*error)

    def __aiter__(self) -> Any:
        return aiter(self._target)

    def _send(self, method: Callable[..., Any], name: str, /, *arguments: Any, **keywords: Any) -> Any:
        query = arguments[0] if arguments else keywords.get("query")
        self._guard.check(self._target, "COPY FROM" if name in _COPYING_IN else text_of(query, self._target))
        if not inspect.iscoroutinefunction(method):
            return method(*arguments, **keywords)
        return self._wrapped(self._driver.sending(lambda: await_only(method(*arguments, **keywords))))

    def _wrapped(self, result: Any) -> Any:
        return _Guarded(result, self._driver) if isinstance(result, psycopg.AsyncCursor) else result
