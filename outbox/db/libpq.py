"""What psycopg's cursor would do, for code that calls libpq itself on psycopg's connection."""

import re
from functools import cache
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

Driver = psycopg.Connection[Any]

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")


@cache
def numbered(statement: str) -> tuple[str, tuple[str, ...]]:
    """The statement with $1, $2 and so on for its named placeholders, and their names in that order."""
    names = tuple(dict.fromkeys(_PLACEHOLDER.findall(statement)))
    return statement % {name: f"${number}" for number, name in enumerate(names, 1)}, names


def checked(driver: Driver, result: PGresult) -> PGresult:
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    # libpq's own errors have no SQLSTATE to choose a class by, and a lost connection is an outage whatever its code.
    if driver.closed or not result.error_field(DiagnosticField.SQLSTATE):
        raise psycopg.OperationalError(result.get_error_message())
    raise psycopg.errors.error_from_result(result, driver.info.encoding)


def rows(driver: Driver, result: PGresult) -> list[Any]:
    loader = Transformer(driver)
    loader.set_pgresult(result)
    return loader.load_rows(0, result.ntuples, tuple)
