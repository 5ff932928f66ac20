"""What an application's own Alembic history needs: a step that installs our schema, and a filter for autogenerate."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from outbox import settings
from outbox.db import database
from outbox.errors import ConfigurationError, SchemaError
from outbox.migrations import catalog, steps

_HOME = """
SELECT nspname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
WHERE pg_class.oid = to_regclass('{table}')"""


def install(op: Any, *, version: int, patience: float | None = None) -> None:
    """In an Alembic revision, bring the outbox schema up to `version`. One that is there, or newer, is left alone.

    It runs in the revision's transaction, which Alembic commits. It tries for `patience` seconds to get its locks. The
    default is 600, or 10 if the transaction has written already, because it keeps its own locks meanwhile.
    """
    context = _context_of(op)
    if type(version) is not int or not 1 <= version <= catalog.newest():
        raise SchemaError(
            f"This release has the outbox schema's versions 1 to {catalog.newest()}, and not {version!r}. "
            "Give one of them, or upgrade the package."
        )
    # All steps are one statement, so that a step which must wait gives up the locks of those before it too.
    statement = settings.for_recording().qualify(steps.statement(steps.up_to(version), patience))
    # op.execute would take each colon for a parameter, and double each percent sign in a script.
    if context.as_sql:
        context.impl.static_output(f"-- outbox version {version}\n{statement};")
    else:
        _execute(op.get_bind(), statement)


def include_name(name: str | None, type_: str, parent_names: Mapping[str, str | None]) -> bool:
    """Alembic's `include_name` hook: False for our tables, so that autogenerate does not propose to drop them."""
    if type_ != "table" or name not in _tables():
        return True
    return (parent_names.get("schema_name") or _schema_on_path(str(name))) != settings.for_recording().schema


def _context_of(op: Any) -> Any:
    if not hasattr(op, "get_context"):
        raise ConfigurationError("install() takes Alembic's `op`. Outside a revision, use outbox.migrations.migrate().")
    context = op.get_context()
    if (name := context.dialect.name) != "postgresql":
        raise SchemaError(f"The outbox needs PostgreSQL, and this revision runs on {name}. Skip install() there.")
    return context


def _execute(connection: Any, statement: str) -> None:
    try:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    except Exception as error:
        if not database.is_database_error(error):
            raise
        # The error's own text would bury the reason between copies of the whole statement.
        raise SchemaError(database.describe(error)) from None


@cache
def _tables() -> set[str]:
    source = "\n".join(each.body for each in catalog.migrations())
    return {"migrations", *re.findall(r"^CREATE [A-Z ]*TABLE [A-Z ]*\{schema\}\.(\w+)", source, re.MULTILINE)}


def _schema_on_path(table: str) -> object:
    """Alembic gives no schema for a table that the search_path finds, and ours can be on it."""
    from alembic import context

    return context.get_bind().exec_driver_sql(_HOME.format(table=table)).scalar()
