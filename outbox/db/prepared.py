"""Statements that are sent and received in one call to libpq.

psycopg's own `execute` gives up the interpreter's lock and takes it again for every few kilobytes of an answer. The
relay's publisher keeps that lock busy, so a page of events would wait for it again and again.

psycopg has no documented way to avoid that. So this file, and no other, uses names that it exports without documenting
them: `PGconn.exec_`, `prepare` and `exec_prepared`, `error_from_result`, and `Transformer.set_pgresult` and
`load_rows`.
"""

from collections.abc import Mapping
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

from outbox.db.placeholders import numbered


class Prepared:
    """Values, which cannot be None, travel as their text and take their types from the statement."""

    def __init__(self, driver: psycopg.Connection[Any], name: str, statement: str) -> None:
        self._driver, self._name = driver, name.encode()
        text, self._names = numbered(statement)
        _checked(driver, driver.pgconn.prepare(self._name, text.encode()))

    def rows(self, values: Mapping[str, object]) -> list[Any]:
        texts = [str(values[each]).encode() for each in self._names]
        result = self._driver.pgconn.exec_prepared(self._name, texts, result_format=Format.BINARY)
        return _rows(self._driver, _checked(self._driver, result))


def last_rows(driver: psycopg.Connection[Any], statements: str, values: Mapping[str, object]) -> list[Any]:
    """Run statements as one transaction, with nothing prepared. Returns the rows of the last."""
    with psycopg.ClientCursor(driver) as cursor:
        message = cursor.mogrify(statements, values).encode(driver.info.encoding)
    return _rows(driver, execute(driver, message))


def execute(driver: psycopg.Connection[Any], statements: bytes) -> PGresult:
    """Returns the result of the last statement, or raises psycopg's error for the one that failed."""
    return _checked(driver, driver.pgconn.exec_(statements))


def _rows(driver: psycopg.Connection[Any], result: PGresult) -> list[Any]:
    loader = Transformer(driver)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)


def _checked(driver: psycopg.Connection[Any], result: PGresult) -> PGresult:
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    # libpq's own errors have no SQLSTATE to choose a class by. A lost connection is an outage whatever its code.
    if driver.closed or not result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.OperationalError(result.get_error_message())
    raise psycopg.errors.error_from_result(result, driver.info.encoding)
