"""Apply the numbered SQL files, print them, or check that they have been applied."""

import logging
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import psycopg
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_random

from outbox.db import database
from outbox.errors import SchemaError
from outbox.settings import Settings, current

log = logging.getLogger("outbox.migrations")

# A migration that queues for a lock makes the app's statements queue behind it, so it gives up fast and tries again.
LOCK_TIMEOUT = "500ms"
LOCK = "pg_advisory_xact_lock(hashtext('outbox migrate {schema}'))"
_BEGIN = f"""\
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '{LOCK_TIMEOUT}';
SELECT {LOCK};
"""
# IF NOT EXISTS would still need the right to create schemas, which the owner of a ready-made one may lack.
VERSION_TABLE = """\
DO $$ BEGIN IF to_regnamespace('{schema}') IS NULL THEN CREATE SCHEMA {schema}; END IF; END $$;
CREATE TABLE IF NOT EXISTS {schema}.migrations (
    version integer PRIMARY KEY,
    name text NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
);
"""
# Opening a table refreshes the server's cache of names. Alone, to_regclass can miss what was made during a lock wait.
_HAS_VERSIONS = "SELECT EXISTS (SELECT FROM pg_catalog.pg_class WHERE oid = to_regclass('{schema}.migrations'))"
VERSION = "SELECT coalesce(max(version), 0) FROM {schema}.migrations"
# psql carries on after an error, so each step of a script must refuse to run twice or out of turn.
_MARK = """\
DO $$ DECLARE installed integer := ({query}); BEGIN
    IF installed <> {version} - 1 THEN
        RAISE 'The outbox schema is at version %. Use `outbox migrate --sql --after %`.', installed, installed;
    END IF;
END $$;
INSERT INTO {{schema}}.migrations (version, name) VALUES ({version}, '{name}');
"""

Scalar = Callable[[str], Any]


class Migration(NamedTuple):
    version: int
    name: str
    body: str

    @property
    def step(self) -> str:
        mark = _MARK.format(query=VERSION, version=self.version, name=self.name)
        return f"{mark}\n{self.body}"

    @property
    def sql(self) -> str:
        return VERSION_TABLE + self.step


@cache
def available() -> list[Migration]:
    found = [file for file in files(__package__).iterdir() if file.name.endswith(".sql")]
    return sorted(Migration(int(file.name[:4]), file.name[:-4], file.read_text(encoding="utf-8")) for file in found)


def migrate(settings: Settings | None = None, *, patience: float = 600) -> list[str]:
    """Bring the schema up to date, and return the names of the files applied. Each commits by itself.

    It is safe to run twice, or from two hosts at once. It tries for `patience` seconds to get its locks.
    """
    settings = settings or current()
    retrying = Retrying(
        retry=retry_if_exception_type(psycopg.errors.LockNotAvailable),
        wait=wait_random(0.5, 2),
        stop=stop_after_delay(patience),
        before_sleep=lambda _: log.warning("Another session holds a lock that the migration needs. Trying again."),
        reraise=True,
    )
    with database.connect(settings, autocommit=True) as connection:
        try:
            return [each.name for each in available() if retrying(_apply, connection, settings, each)]
        except psycopg.errors.LockNotAvailable:
            raise SchemaError(
                f"Another session, such as pg_dump, held a lock for over {patience:g} s. "
                "Run `outbox migrate` again when it has ended."
            ) from None


def script(settings: Settings | None = None, *, after: int = 0) -> str:
    """The SQL that takes the schema from version `after` to the newest."""
    steps = [f"-- {each.name}\n{_BEGIN}{each.sql}\nCOMMIT;\n" for each in available() if each.version > after]
    return (settings or current()).qualify("\n".join(steps))


def check(scalar: Scalar, settings: Settings) -> None:
    """Raise unless the schema is new enough. A newer one passes, so that services can be upgraded after it."""
    found, needed = _version(scalar, settings), available()[-1].version
    if found < needed:
        problem = f"is at version {found}, and this release needs {needed}" if found else "is not installed"
        raise SchemaError(f'The outbox schema "{settings.schema}" {problem}. Run `outbox migrate`.')


def _version(scalar: Scalar, settings: Settings) -> int:
    return int(scalar(settings.qualify(VERSION))) if scalar(settings.qualify(_HAS_VERSIONS)) else 0


def _apply(connection: psycopg.Connection[Any], settings: Settings, migration: Migration) -> bool:
    try:
        connection.execute(settings.qualify(_BEGIN))
        if _version(lambda query: connection.execute(query).fetchall()[0][0], settings) >= migration.version:
            return False
        connection.execute(settings.qualify(migration.sql))
        connection.commit()
        return True
    finally:
        if not connection.broken:
            connection.rollback()
