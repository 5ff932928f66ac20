"""A connection to PostgreSQL that cannot write, and does not wait long."""

import threading
from typing import Any

import psycopg
from psycopg.rows import namedtuple_row

from outbox.console.doctor.findings import Unchecked
from outbox.db import database
from outbox.lifecycle import in_background
from outbox.settings import Settings

# These travel in one message with the query, which even a pooler in statement mode passes.
_PRELUDE = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY; SET LOCAL jit = off; SET LOCAL statement_timeout = {ms};"""


class Reader:
    def __init__(self, settings: Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        connecting = in_background(lambda: database.connect(settings, autocommit=True))
        try:
            self.connection = connecting.result(timeout)
        except TimeoutError:
            connecting.add_done_callback(lambda late: None if late.exception() else late.result().close())
            raise psycopg.OperationalError(f"no answer in {timeout:g} s") from None

    def close(self) -> None:
        self.connection.close()

    def rows(self, query: str, **values: object) -> list[Any]:
        if self.connection.closed:
            raise Unchecked("The connection to PostgreSQL was lost")
        prelude = _PRELUDE.format(ms=int(self._timeout * 1000))
        # A silent server cannot enforce its own timeout.
        cutter = threading.Timer(self._timeout + 1, database.cut, [self.connection])
        cutter.start()
        try:
            with psycopg.ClientCursor(self.connection, row_factory=namedtuple_row) as cursor:
                cursor.execute(prelude + self._settings.qualify(query), values)
                while cursor.nextset():
                    pass
                return cursor.fetchall()
        finally:
            cutter.cancel()

    def scalar(self, query: str, **values: object) -> Any:
        return self.rows(query, **values)[0][0]
