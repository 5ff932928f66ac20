"""A prepared statement that is sent and received in one call to libpq.

psycopg's own `execute` takes the interpreter's lock again for every few kilobytes of an answer, and has to wait for the
publisher each time.
"""

from collections.abc import Mapping
from typing import Any

from psycopg.pq import Format

from outbox.db import libpq


class Prepared:
    """Values, which cannot be None, travel as their text and take their types from the statement."""

    def __init__(self, connection: libpq.Driver, name: str, statement: str) -> None:
        self._connection, self._name = connection, name.encode()
        numbered, self._names = libpq.numbered(statement)
        libpq.checked(connection, connection.pgconn.prepare(self._name, numbered.encode()))

    def rows(self, values: Mapping[str, object]) -> list[Any]:
        connection, texts = self._connection, [str(values[each]).encode() for each in self._names]
        result = connection.pgconn.exec_prepared(self._name, texts, result_format=Format.BINARY)
        return libpq.rows(connection, libpq.checked(connection, result))
