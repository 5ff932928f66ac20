"""Upgrade the schema, print the SQL that does so, or check that it has been done."""

import logging
from collections.abc import Callable
from typing import Any

import psycopg

from outbox.db import database
from outbox.errors import SchemaError
from outbox.migrations import catalog, steps
from outbox.settings import Settings, current

log = logging.getLogger("outbox.migrations")

# A step reads the installed version after it has waited for another host's, which only READ COMMITTED lets it see.
# It is sent together with its COMMIT, so a client that stalls cannot leave the tables locked.
_TRANSACTION = """\
-- {name}
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = 0;
{precondition}{statement};
COMMIT;
"""
# psql carries on after an error, so each step of a script must refuse to run twice or out of turn.
_IN_TURN = """\
DO $$
DECLARE
    installed integer := 0;
BEGIN
    IF to_regclass('{{schema}}.migrations') IS NOT NULL THEN
        installed := ({installed});
    END IF;
    IF installed <> {after} THEN
        RAISE 'The outbox schema is at version %. Use `outbox migrate --sql --after %`.', installed, installed;
    END IF;
END
$$;
"""
_IS_INSTALLED = "SELECT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = to_regclass('{schema}.migrations'))"

Scalar = Callable[[str], Any]


def migrate(settings: Settings | None = None, *, patience: float = steps.PATIENCE) -> list[str]:
    """Bring the schema up to date, and return the names of the numbered files applied. Each commits by itself.

    It is safe to run twice, or from two hosts at once. It tries for `patience` seconds to get each file's locks.
    """
    settings = settings or current()
    applied: list[str] = []

    def hear(notice: psycopg.errors.Diagnostic) -> None:
        if notice.sqlstate == psycopg.errors.LockNotAvailable.sqlstate:
            log.warning("%s", notice.message_primary)
        elif notice.message_primary == f"Applied {step.name}.":
            applied.append(step.name)

    with database.connect(settings, autocommit=True) as connection:
        connection.add_notice_handler(hear)
        for step in steps.up_to(catalog.newest()):
            try:
                connection.execute(settings.qualify(_transaction(step, patience)))
            except psycopg.errors.LockNotAvailable:
                raise SchemaError(
                    f"Another session, such as pg_dump or a long handler, held a lock for over {patience:g} s. "
                    "Run `outbox migrate` again when it has ended."
                ) from None
    return applied


def script(settings: Settings | None = None, *, after: int = 0) -> str:
    """The SQL that takes the schema from version `after` to the newest."""
    transactions = [
        _transaction(step, steps.PATIENCE, _IN_TURN.format(installed=catalog.TABLES_VERSION, after=step.after))
        for step in steps.up_to(catalog.newest())
        if step.after >= after
    ]
    return (settings or current()).qualify("\n".join(transactions))


def check(scalar: Scalar, settings: Settings) -> None:
    """Raise unless the schema is new enough. A newer one passes, so that services can be upgraded after it."""
    needed = catalog.newest()
    if not scalar(settings.qualify(_IS_INSTALLED)) or not (found := scalar(settings.qualify(catalog.TABLES_VERSION))):
        problem = "is not installed"
    elif found < needed:
        problem = f"is at version {found}, and this release needs {needed}"
    elif scalar(settings.qualify(catalog.FUNCTIONS_VERSION)) < needed:
        problem = f"has the tables of version {found}, but older functions"
    else:
        return
    raise SchemaError(f'The outbox schema "{settings.schema}" {problem}. Run `outbox migrate`.')


def _transaction(step: steps.Step, patience: float, precondition: str = "") -> str:
    return _TRANSACTION.format(name=step.name, precondition=precondition, statement=steps.statement([step], patience))
