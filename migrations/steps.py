"""The statement that upgrades a schema. `migrate`, `script` and Alembic's `install` all run it, so they cannot differ.

It is one statement that decides on the server, because asyncpg takes only one at a time, and printed SQL cannot ask
what is installed.
"""

from typing import NamedTuple

from outbox.migrations import catalog
from outbox.migrations.catalog import Migration

PATIENCE = 600.0
PATIENCE_AFTER_WRITES = 10.0  # a transaction that has written keeps its locks while it waits, so others may wait too

# IF NOT EXISTS would still need the right to create, which the owner of a ready-made schema may lack.
# Opening a table refreshes the server's cache of names. Alone, to_regclass can miss what was made during a lock wait.
_VERSION_TABLE = """\
IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE oid = to_regnamespace('{schema}')) THEN
    CREATE SCHEMA {schema};
END IF;
IF to_regclass('{schema}.migrations') IS NULL THEN
    CREATE TABLE {schema}.migrations (
        version integer PRIMARY KEY,
        name text NOT NULL,
        applied_at timestamptz NOT NULL DEFAULT now()
    );
END IF;"""

# While a statement waits for a table's lock, all later users of the table queue behind it. So a try waits half a
# second, and then gives up every lock that it has taken. That is also before PostgreSQL looks for a deadlock and picks
# a victim. After a try that paused the consumers, they get at least as long to work.
_UPGRADE = """\
DO $outbox$
DECLARE
    their_timeout text := current_setting('lock_timeout');
    give_up_at timestamptz := clock_timestamp() + interval '1 second'
        * CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN {patience:f} ELSE {patience_after_writes:f} END;
    tried_at timestamptz;
    step text := 'schema';
BEGIN
    LOOP
        tried_at := clock_timestamp();
        BEGIN
            PERFORM set_config('lock_timeout', '500ms', true);
            PERFORM pg_advisory_xact_lock(hashtext('outbox migrate {{schema}}'));
{version_table}
{steps}
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() >= give_up_at THEN
                RAISE lock_not_available USING MESSAGE = 'Another session, such as pg_dump or a long handler, '
                    'holds a lock on the outbox. Upgrade again when it has ended.';
            END IF;
            RAISE INFO lock_not_available USING MESSAGE =
                'Another session holds a lock that the migration needs. Trying again.';
            PERFORM pg_sleep(random());
            PERFORM pg_sleep_until(least(clock_timestamp() + (clock_timestamp() - tried_at), give_up_at));
        WHEN OTHERS THEN
            RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('Cannot apply the outbox''s %s: %s', step, SQLERRM);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', their_timeout, true);
END
$outbox$"""

_TABLES = """\
step := '{name}';
IF ({installed}) < {version} THEN
{pause_consumers}
    EXECUTE $migration$
{body}
{note_version}
    $migration$;
    RAISE INFO 'Applied %.', step;
END IF;
IF NOT EXISTS (SELECT FROM {{schema}}.migrations WHERE version = {version}) THEN
    INSERT INTO {{schema}}.migrations (version, name) VALUES ({version}, step);
END IF;"""

# A handler keeps its locks on our tables for as long as it runs, so under a busy consumer half a second is never
# enough. Each handler's transaction begins by locking this sequence in claim(), and the application never uses it. So
# altering it (to what it is already) waits for the running handlers and keeps new ones out, while the application goes
# on. A claim that is kept out has no other lock yet. It times out and is made again, which costs the event no attempt.
_PAUSE_CONSUMERS = """\
    PERFORM set_config('lock_timeout', least(greatest(
        500, date_part('epoch', give_up_at - clock_timestamp()) * 1000
    ), 2e9)::integer::text, true);
    ALTER SEQUENCE {schema}.pruning_up_to OWNED BY NONE;
    PERFORM set_config('lock_timeout', '500ms', true);"""

# CREATE OR REPLACE keeps a function's owner and privileges, and does not wait for calls that are under way.
_FUNCTIONS = """\
step := 'functions';
IF ({installed}) < {version} THEN
    EXECUTE $migration$
{body}
{note_version}
    $migration$;
END IF;"""

_NOTE_VERSION = """\
CREATE OR REPLACE FUNCTION {{schema}}.{what}_version() RETURNS integer LANGUAGE sql AS 'SELECT {version}';"""


class Step(NamedTuple):
    """PL/pgSQL that does nothing to a schema which has had it, or a later release's."""

    name: str
    after: int  # the version of the tables that it starts from
    text: str


def up_to(version: int) -> list[Step]:
    """This release's functions may use any of its tables, so a version before its newest does not get them."""
    steps = [_tables(migration) for migration in catalog.migrations()[:version]]
    return [*steps, _functions(version)] if version == catalog.newest() else steps


def statement(steps: list[Step], patience: float | None = None) -> str:
    """Do all of the steps or none, trying for `patience` seconds to get their locks."""
    return _UPGRADE.format(
        patience=PATIENCE if patience is None else patience,
        patience_after_writes=PATIENCE_AFTER_WRITES if patience is None else patience,
        version_table=_VERSION_TABLE,
        steps="\n".join(step.text for step in steps),
    )


def _tables(migration: Migration) -> Step:
    is_later = migration.version > catalog.LAST_WITH_OWN_FUNCTIONS
    text = _TABLES.format(
        **migration._asdict(),
        installed=catalog.TABLES_VERSION,
        pause_consumers=_PAUSE_CONSUMERS if is_later else "",
        note_version=_NOTE_VERSION.format(what="tables", version=migration.version) if is_later else "",
    )
    return Step(migration.name, migration.version - 1, text)


def _functions(version: int) -> Step:
    text = _FUNCTIONS.format(
        version=version,
        installed=catalog.FUNCTIONS_VERSION,
        body="\n".join(catalog.functions().values()),
        note_version=_NOTE_VERSION.format(what="functions", version=version),
    )
    return Step("functions", version, text)
