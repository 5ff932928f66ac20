"""Run our statements in the caller's transaction, on any of the drivers, synchronously or not."""

import re
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from itertools import count
from typing import Any

from sqlalchemy import Connection
from sqlalchemy.exc import StatementError

from outbox.db import transactions
from outbox.errors import SchemaError, sqlstate
from outbox.imports import is_instance
from outbox.settings import Settings, for_recording

Statement = tuple[str, tuple[Any, ...]]  # with psycopg's placeholders: %s, or %b for a value best sent as binary

_MISSING_OBJECT = {"3F000", "42P01", "42703", "42883"}  # schema, table, column, function


def run(target: object, statements: Iterable[Statement], *, writes: bool = True) -> list[Any]:
    """Run the statements in order, and return all their rows. Unless `writes`, autocommit is allowed."""
    connection = transactions.connection_of(target, writes=writes)
    schema = for_recording().schema
    rows: list[Any] = []
    try:
        for template, values in statements:
            if isinstance(connection, Connection):
                result = connection.exec_driver_sql(_sql(template, connection.dialect.driver, schema), values)
                rows += result if result.returns_rows else ()
            else:
                cursor, driver = _cursor(connection)
                with cursor:
                    cursor.execute(_sql(template, driver, schema), values)
                    rows += cursor if cursor.description else ()
    except Exception as error:
        # As the ORM does. Otherwise, if the caller hid the error, atomic() would roll back and yet run on_commit hooks.
        if is_instance(error, "django.db.utils", "Error") and getattr(connection, "in_atomic_block", False):
            connection.set_rollback(True)
        _explain(error)
        raise
    return rows


def _cursor(connection: Any) -> tuple[Any, str]:
    """A cursor whose rows are tuples, and the name of what makes it."""
    if is_instance(connection, "psycopg", "Connection"):
        return connection.cursor(row_factory=_tuples), "psycopg"
    if transactions.is_django(connection):
        return connection.cursor(), "django"
    return connection.cursor(cursor_factory=import_module("psycopg2.extensions").cursor), "psycopg2"


async def arun(target: Any, statements: Iterable[Statement], *, writes: bool = True) -> list[Any]:
    if (wrapper := transactions.async_wrapper_of(target)) is not None:
        return await wrapper.run_sync(run, statements, writes=writes)
    connection = transactions.checked_psycopg(target, writes=writes)
    schema = for_recording().schema
    rows: list[Any] = []
    try:
        for template, values in statements:
            cursor = await connection.cursor(row_factory=_tuples).execute(_sql(template, "psycopg", schema), values)
            rows += await cursor.fetchall() if cursor.description else ()
    except Exception as error:
        _explain(error)
        raise
    return rows


def _tuples(cursor: object) -> Any:
    """A psycopg row factory. The application may have given its connection another, such as `dict_row`."""
    return tuple


@cache
def _sql(template: str, driver: str, schema: str) -> str:
    """The statement with its schema's name, and with the placeholders that this driver takes."""
    if driver != "psycopg":
        numbers = count(1)
        template = re.sub("%[sb]", lambda _: f"${next(numbers)}" if driver == "asyncpg" else "%s", template)
    return Settings.model_construct(schema=schema).qualify(template)


def _explain(error: Exception) -> None:
    """Keep the payload out of a database error's text, and name the fix for a missing schema."""
    if isinstance(error, StatementError):
        error.hide_parameters = True
    if sqlstate(error) in _MISSING_OBJECT:
        problem = f'The outbox schema "{for_recording().schema}" is missing or outdated in this database.'
        fix = "Run `outbox migrate`."
        if is_instance(error, "django.db.utils", "Error"):
            fix = 'Add "outbox.django" to INSTALLED_APPS, and run `manage.py migrate`.'
        raise SchemaError(f"{problem} {fix}") from error
