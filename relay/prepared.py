"""A prepared statement that is sent and received in one call to libpq.

psycopg's own `execute` takes the interpreter's lock again for every few kilobytes of an answer, and has to wait for the
publisher each time.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult


class Prepared:
    """Values, which cannot be None, travel as their text and take their types from the statement."""

    def __init__(self, connection: psycopg.Connection[Any], name: str, statement: str, names: Iterable[str]) -> None:
        self._connection, self._name = connection, name.encode()
        self._names = [each for each in names if f"%({each})s" in statement]
        numbered = statement % {each: f"${number}" for number, each in enumerate(self._names, 1)}
        _checked(connection.pgconn.prepare(self._name, numbered.encode()))

    def rows(self, values: Mapping[str, object]) -> list[Any]:
        texts = [str(values[each]).encode() for each in self._names]
        result = _checked(self._connection.pgconn.exec_prepared(self._name, texts, result_format=Format.BINARY))
        loader = Transformer(self._connection)
        loader.set_pgresult(result)
        return loader.load_rows(0, result.ntuples, tuple)


def _checked(result: PGresult) -> PGresult:
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    if result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.errors.error_from_result(result)
    raise psycopg.OperationalError(result.get_error_message())
