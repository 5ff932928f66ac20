"""What an application's own Alembic history needs: a step that installs our schema, and a filter for autogenerate."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from outbox import settings
from outbox.db import database
from outbox.errors import ConfigurationError, SchemaError
from outbox.migrations import runner

# One statement that decides on the server: asyncpg takes no more at once, and `--sql` cannot ask what is installed.
# A try that times out gives up its locks, so that the application's statements do not queue behind it.
_STEP = """\
DO $outbox$
DECLARE
    their_timeout text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + make_interval(secs => {patience:f});
BEGIN
    PERFORM set_config('lock_timeout', '{timeout}', true);
    LOOP
        BEGIN
            PERFORM {lock};
            EXECUTE $versions${versions}$versions$;
            IF ({installed}) < {version} THEN
                EXECUTE $migration${step}$migration$;
            END IF;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF clock_timestamp() >= give_up_at THEN
                RAISE lock_not_available USING MESSAGE =
                    'Another session, such as pg_dump, holds a lock on the outbox. Upgrade again when it has ended.';
            END IF;
            PERFORM pg_sleep(0.5 + random());
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', their_timeout, true);
END
$outbox$"""
_HOME = """
SELECT nspname FROM pg_catalog.pg_class JOIN pg_catalog.pg_namespace ON pg_namespace.oid = relnamespace
WHERE pg_class.oid = to_regclass('{table}')"""


def install(op: Any, *, version: int, patience: float = 10) -> None:
    """In an Alembic revision, bring the outbox schema up to `version`. One that is there, or newer, is left alone.

    It runs in the revision's transaction, which Alembic commits. It tries for `patience` seconds to get its locks,
    and that transaction keeps its own meanwhile.
    """
    context = _context_of(op)
    for migration in _up_to(version):
        statement = settings.current().qualify(_statement(migration, patience))
        # op.execute would take each colon for a parameter, and double each percent sign in a script.
        if context.as_sql:
            context.impl.static_output(f"-- outbox {migration.name}\n{statement};")
        else:
            _execute(op.get_bind(), statement, migration)


def include_name(name: str | None, type_: str, parent_names: Mapping[str, str | None]) -> bool:
    """Alembic's `include_name` hook: False for our tables, so that autogenerate does not propose to drop them."""
    if type_ != "table" or name not in _tables():
        return True
    return (parent_names.get("schema_name") or _schema_on_path(str(name))) != settings.current().schema


def _context_of(op: Any) -> Any:
    if not hasattr(op, "get_context"):
        raise ConfigurationError("install() takes Alembic's `op`. Outside a revision, use outbox.migrations.migrate().")
    context = op.get_context()
    if (name := context.dialect.name) != "postgresql":
        raise SchemaError(f"The outbox needs PostgreSQL, and this revision runs on {name}. Skip install() there.")
    return context


def _up_to(version: object) -> list[runner.Migration]:
    known = runner.available()
    if type(version) is not int or not 1 <= version <= known[-1].version:
        raise SchemaError(
            f"This release has the outbox schema's versions 1 to {known[-1].version}, and not {version!r}. "
            "Give one of them, or upgrade the package."
        )
    return known[:version]


def _statement(migration: runner.Migration, patience: float) -> str:
    return _STEP.format(
        patience=patience,
        timeout=runner.LOCK_TIMEOUT,
        lock=runner.LOCK,
        versions=runner.VERSION_TABLE,
        installed=runner.VERSION,
        version=migration.version,
        step=migration.step,
    )


def _execute(connection: Any, statement: str, migration: runner.Migration) -> None:
    try:
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
    except Exception as error:
        if not database.is_database_error(error):
            raise
        # The error's own text would bury the reason between copies of the whole file.
        raise SchemaError(f"Cannot apply the outbox's {migration.name}: {database.describe(error)}") from None


@cache
def _tables() -> set[str]:
    source = "\n".join(each.sql for each in runner.available())
    return set(re.findall(r"^CREATE [A-Z ]*TABLE [A-Z ]*\{schema\}\.(\w+)", source, re.MULTILINE))


def _schema_on_path(table: str) -> object:
    """Alembic gives no schema for a table that the search_path finds, and ours can be on it."""
    from alembic import context

    return context.get_bind().exec_driver_sql(_HOME.format(table=table)).scalar()
