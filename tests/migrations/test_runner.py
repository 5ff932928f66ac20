"""`outbox migrate`, and the check that services make instead of running DDL."""

import hashlib
import re
import secrets
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from sqlalchemy import make_url

import outbox
from outbox import SchemaError, migrations
from outbox.db import database
from outbox.migrations import catalog, steps
from tests.support import released
from tests.support.running import outbox_command
from tests.support.waiting import wait_until

SHIPPED, FUNCTIONS = catalog.migrations(), catalog.functions()
NAMES = [each.name for each in SHIPPED]
NEWEST = SHIPPED[-1].version
ADD_A_COLUMN = "ALTER TABLE {schema}.events ADD COLUMN added integer;"
WAITING = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
LATER_FUNCTION = """CREATE OR REPLACE FUNCTION {schema}.current_origin() RETURNS text
LANGUAGE sql AS $$ SELECT 'later' $$;"""
PRIVILEGES = "SELECT proname, proacl::text FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace ORDER BY 1"
RELEASED = {
    "0001_initial": "15b2672feb232d3e53b0968fc7ed01fdf8604bf4612f087a64c3751104019aea",
    "0002_record_function": "3020f843307639bd84d0b1f0e81d153e146ca5f5dc46306f0c80c9721850e9a8",
}
TAKE_THE_LOCK = """SELECT pg_advisory_xact_lock(hashtext('outbox migrate "outbox"'))"""


@pytest.fixture
def settings(empty_settings):
    return empty_settings


@pytest.fixture
def release(monkeypatch):
    """Stand in for a later release, which has these further migrations and these texts of functions."""

    def add(*bodies, **functions):
        more = [catalog.Migration(version, f"later_{version}", body) for version, body in enumerate(bodies, NEWEST + 1)]
        monkeypatch.setattr(catalog, "migrations", lambda: SHIPPED + more)
        monkeypatch.setattr(catalog, "functions", lambda: FUNCTIONS | functions)
        return [each.name for each in more]

    return add


@pytest.fixture
def psql(programs, settings):
    """Run a script as psql does by default, carrying on after errors. Returns the errors."""

    def run(script):
        command = [programs / "psql", "--no-psqlrc", settings.database_url]
        done = subprocess.run(command, input=script, capture_output=True, text=True, check=True)
        return re.findall(r"ERROR: +(.*)", done.stderr)

    return run


def installed(sql):
    return [name for (name,) in sql("SELECT name FROM outbox.migrations ORDER BY version")]


def test_the_files_are_numbered_from_one_without_a_gap():
    assert [each.version for each in SHIPPED] == list(range(1, NEWEST + 1))


def test_what_has_been_released_never_changes():
    found = {each.name: hashlib.sha256(each.body.encode()).hexdigest() for each in SHIPPED}
    assert found.items() >= RELEASED.items()


def test_a_change_to_a_function_comes_with_a_new_version():
    """Or no database that has the last release would ever get it."""
    theirs = {file.stem: file.read_text() for file in released.unpacked().glob("outbox/migrations/functions/*.sql")}
    assert theirs == FUNCTIONS or NEWEST > released.SCHEMA_VERSION


def test_every_function_has_one_file_and_is_declared_by_a_numbered_one(settings, sql):
    declared = re.findall(r"^CREATE FUNCTION \{schema\}\.(\w+)", "\n".join(each.body for each in SHIPPED), re.MULTILINE)
    assert set(declared) == FUNCTIONS.keys()
    migrations.migrate(settings)
    installed = sql("SELECT proname, prosrc FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace")
    assert sorted(each for each in installed if not each[0].endswith("_version")) == [
        (name, settings.qualify(text).split("$$")[1]) for name, text in sorted(FUNCTIONS.items())
    ]


def test_a_later_release_replaces_a_function_with_its_privileges_and_an_older_one_never_puts_it_back(
    settings, sql, release, psql
):
    migrations.migrate(settings)
    sql("GRANT EXECUTE ON FUNCTION outbox.current_origin TO pg_monitor")
    privileges = sql(PRIVILEGES)
    release("-- Only functions change.", current_origin=LATER_FUNCTION)
    migrations.migrate(settings)
    assert (sql("SELECT outbox.current_origin()"), sql(PRIVILEGES)) == ([("later",)], privileges)

    release()
    for emptied in (False, True):
        if emptied:
            sql("TRUNCATE outbox.migrations")
        assert migrations.migrate(settings) == []
        assert psql(migrations.script(settings, after=NEWEST))
        sql(settings.qualify(steps.statement(steps.up_to(NEWEST))))  # as install() does
        assert sql("SELECT outbox.current_origin()") == [("later",)]


def test_tables_without_their_functions_are_refused_until_they_are_migrated(settings, sql, release):
    """A later release has installed a pinned version, and then this one is deployed."""
    release(ADD_A_COLUMN, current_origin=LATER_FUNCTION.replace("'later'", "added::text FROM {schema}.events"))
    sql(settings.qualify(steps.statement(steps.up_to(NEWEST))))
    release()
    with pytest.raises(SchemaError, match=r"older functions\. Run `outbox migrate`"):
        migrations.check(lambda query: sql(query)[0][0], settings)
    assert migrations.migrate(settings) == []
    migrations.check(lambda query: sql(query)[0][0], settings)
    assert sql("SELECT outbox.current_origin() LIKE '%.' || outbox.instance()") == [(True,)]


def test_the_command_applies_each_file_once(settings, sql):
    first, second = outbox_command(settings, "migrate"), outbox_command(settings, "migrate")
    done = 'The schema "outbox" is up to date.\n'
    assert (first.returncode, first.stdout) == (0, "".join(f"Applied {name}.\n" for name in NAMES) + done)
    assert (second.returncode, second.stdout, second.stderr) == (0, done, "")
    assert installed(sql) == NAMES


def test_two_processes_at_once_apply_each_file_once(settings, sql, spawn):
    sql(f"ALTER DATABASE {make_url(settings.database_url).database} SET default_transaction_isolation = serializable")
    with psycopg.connect(settings.database_url) as gate:
        gate.execute(TAKE_THE_LOCK)
        hosts = [spawn("migrate"), spawn("migrate")]
        wait_until(lambda: sql(WAITING) == [(2,)])
    assert [host.wait(60) for host in hosts] == [0, 0]
    assert sorted(re.findall(r"Applied (\w+)", hosts[0].log + hosts[1].log)) == NAMES == installed(sql)


def test_a_pooled_connection_that_once_found_no_schema_sees_the_one_made_while_it_waited(settings, sql, monkeypatch):
    pooled = database.connect(settings, autocommit=True)
    with pytest.raises(SchemaError):
        migrations.check(lambda query: pooled.execute(query).fetchone()[0], settings)
    monkeypatch.setattr(database, "connect", lambda *_, **__: pooled)
    with ThreadPoolExecutor() as pool, psycopg.connect(settings.database_url) as other:
        other.execute(TAKE_THE_LOCK)
        applied = pool.submit(migrations.migrate, settings)
        wait_until(lambda: sql(WAITING) == [(1,)])
        other.execute(settings.qualify(steps.statement(steps.up_to(NEWEST))))
    assert applied.result() == []


def test_an_upgrade_keeps_events_and_a_failing_file_leaves_no_trace(settings, sql, release):
    migrations.migrate(settings)
    with psycopg.connect(settings.database_url) as connection:
        event_id = outbox.record(connection, "orders", 1)
    good, _ = release(ADD_A_COLUMN, "DELETE FROM {schema}.events; SELECT 1 / 0;")
    with pytest.raises(psycopg.errors.DivisionByZero):
        migrations.migrate(settings)
    assert installed(sql) == [*NAMES, good]
    assert sql("SELECT id, added FROM outbox.events") == [(event_id, None)]


def test_during_pg_dump_it_gives_up_its_lock_so_that_writers_go_on_and_then_retries(
    settings, sql, release, programs, caplog
):
    migrations.migrate(settings)
    with psycopg.connect(settings.database_url) as connection:
        outbox.record(connection, "orders", bytes(1_000_000))
    later = release(ADD_A_COLUMN)
    command = [programs / "pg_dump", settings.database_url]
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, stdout=subprocess.PIPE) as dump:
        dump.stdout.read(1)  # it has its locks, and keeps them until the rest is read
        with pytest.raises(SchemaError, match=r"pg_dump.*Run `outbox migrate` again"):
            migrations.migrate(settings, patience=0)

        applied = pool.submit(migrations.migrate, settings)
        wait_until(lambda: sql(WAITING) == [(1,)])
        with psycopg.connect(settings.database_url, options="-c lock_timeout=20s") as connection:
            outbox.record(connection, "orders", 1)
        assert installed(sql) == NAMES
        dump.stdout.read()
    assert (dump.returncode, applied.result()) == (0, later)
    assert "Trying again" in caplog.text


def test_the_printed_sql_needs_no_database_and_gives_the_same_schema(settings, services, programs, psql):
    def schema(url):
        dump = subprocess.check_output([programs / "pg_dump", "--schema-only", url], text=True)
        return re.sub(r"(?m)^\\(un)?restrict .*", "", dump)  # a random token

    printed = outbox_command(outbox.configure(), "migrate", "--sql", "--schema", "Out Box")
    assert psql(printed.stdout) == []
    direct = outbox.configure(database_url=services.create_database(), schema="Out Box")
    migrations.migrate(direct)
    assert 'CREATE TABLE "Out Box".events' in schema(direct.database_url)
    assert schema(settings.database_url) == schema(direct.database_url)
    assert migrations.migrate(outbox.configure(database_url=settings.database_url, schema="Out Box")) == []


def test_a_printed_step_runs_neither_twice_nor_out_of_turn(settings, sql, release, psql):
    migrations.migrate(settings)
    later = release("CREATE TABLE {schema}.runs (n integer);", "INSERT INTO {schema}.runs VALUES (1);")
    assert f"--after {NEWEST}`" in psql(migrations.script(settings, after=NEWEST + 1))[0]
    assert psql(migrations.script(settings, after=NEWEST)) == []
    assert f"is at version {NEWEST + 2}" in psql(migrations.script(settings))[0]
    assert (installed(sql), sql("SELECT n FROM outbox.runs")) == (NAMES + later, [(1,)])


def test_psql_does_not_apply_the_steps_after_one_that_failed(settings, sql, release, psql):
    release("SELECT 1 / 0;", ADD_A_COLUMN)
    assert "division by zero" in psql(migrations.script(settings))[0]
    assert installed(sql) == NAMES


def test_after_is_refused_without_sql(settings, sql):
    done = outbox_command(settings, "migrate", "--after", "1")
    assert (done.returncode, sql("SELECT to_regnamespace('outbox')")) == (2, [(None,)])


def test_the_owner_of_a_ready_made_schema_needs_no_other_right(settings, sql):
    role = f"owner_{secrets.token_hex(4)}"
    sql(f"CREATE ROLE {role} LOGIN PASSWORD '{role}'; CREATE SCHEMA outbox AUTHORIZATION {role}")
    url = make_url(settings.database_url).set(username=role, password=role)
    assert migrations.migrate(outbox.configure(database_url=url)) == NAMES


def test_the_check_runs_no_ddl_refuses_an_older_schema_and_accepts_a_newer_one(settings, release):
    def check():
        with psycopg.connect(settings.database_url, options="-c default_transaction_read_only=on") as connection:
            migrations.check(lambda query: connection.execute(query).fetchone()[0], settings)

    with pytest.raises(SchemaError, match=r"is not installed\. Run `outbox migrate`"):
        check()
    migrations.migrate(settings)
    check()
    release(ADD_A_COLUMN)
    with pytest.raises(SchemaError, match=rf"at version {NEWEST}, .* needs {NEWEST + 1}\. Run `outbox migrate`"):
        check()
    migrations.migrate(settings)
    release()
    check()
    assert migrations.migrate(settings) == []


@pytest.mark.parametrize(
    "command", [["relay"], ["consume", "tests.outbox.recording.app:billing"]], ids=["relay", "consume"]
)
def test_a_service_names_the_command_and_installs_nothing_itself(settings, sql, command):
    done = outbox_command(settings, *command)
    assert done.returncode == 1
    assert "Run `outbox migrate`" in done.stderr
    assert sql("SELECT to_regnamespace('outbox')") == [(None,)]
