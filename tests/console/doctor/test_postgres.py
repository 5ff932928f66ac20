"""Each fault is made for real, and then mended with what the doctor prints."""

import shlex
import subprocess
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import make_url

import outbox
from outbox import migrations
from outbox.console.doctor import checks
from outbox.console.doctor.grants import Role
from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.console.sandbox.postgres import find_bin_dir
from tests.console.doctor.support import PASSWORD, changed, findings, new_role, printed, run_sql, statuses
from tests.support.pgbouncer import pgbouncer
from tests.support.proxy import Proxy
from tests.support.running import outbox_command
from tests.support.waiting import wait_until

TRIGGERS = "SELECT tgname, tgenabled, pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal ORDER BY 3"
FUNCTIONS_AND_VIEWS = """
SELECT 'function', proname, pg_get_functiondef(oid), proacl::text FROM pg_proc
WHERE pronamespace = '"My Box"'::regnamespace AND proname NOT IN ('tables_version', 'functions_version')
UNION ALL SELECT 'view', viewname, definition, NULL FROM pg_views WHERE schemaname = 'My Box' ORDER BY 1, 2"""


@pytest.fixture
def settings(empty_settings):
    """A schema whose name needs quotes in every fix."""
    settings = outbox.configure(**empty_settings.model_dump() | {"schema": "My Box"})
    migrations.migrate(settings)
    return settings


def record(engine):
    with engine.begin() as connection:
        return outbox.record(connection, "orders", {}, key=1)


def at(settings, **parts):
    return changed(settings, database_url=make_url(settings.database_url).set(**parts).render_as_string(False))


def test_a_healthy_sandbox_exits_0_and_warns_only_of_its_single_broker(settings):
    assert printed(settings) == (0, dict.fromkeys(checks.CHECKS, "ok") | {"replication": "warning"})


def test_a_missing_schema_is_a_failure_that_its_command_mends(empty_settings):
    settings = changed(empty_settings, schema="My Box")
    result = outbox_command(settings, "doctor")
    assert result.returncode == 1
    (command,) = [shlex.split(line) for line in result.stdout.splitlines() if line.strip().startswith("outbox ")]
    assert outbox_command(empty_settings, *command[1:]).returncode == 0
    assert statuses(settings, "schema") == ["ok"]


def test_what_was_dropped_from_the_schema_or_made_unlogged_is_put_back(settings, sql):
    sql(
        """SET search_path = "My Box"; DROP INDEX pending_by_topic; DROP VIEW watched_runs; DROP TABLE parked;
        DROP SEQUENCE call_ids; ALTER TABLE pending SET UNLOGGED; ALTER TABLE lease SET LOGGED"""
    )
    found = findings(settings, "schema")
    assert {finding.status for finding in found} == {"failure"}
    for finding in found:
        run_sql(finding, sql)
    assert statuses(settings, "schema") == ["ok"]
    assert sql('SELECT digest FROM "My Box".parked') == []  # a column that a later migration added


def test_a_function_that_was_changed_by_hand_is_put_back_unless_a_later_release_changed_it(settings, sql):
    healthy = sql(FUNCTIONS_AND_VIEWS)
    change = """CREATE OR REPLACE FUNCTION "My Box".{}() RETURNS {} LANGUAGE sql AS 'SELECT 1000'"""
    sql(change.format("instance", "text"))
    (finding,) = findings(settings, "schema")
    assert finding.status == "warning"
    run_sql(finding, sql)
    assert sql(FUNCTIONS_AND_VIEWS) == healthy

    sql(change.format("instance", "text"))
    sql(change.format("functions_version", "integer"))
    assert statuses(settings, "schema") == ["ok"]
    sql('DROP FUNCTION "My Box".instance')
    assert [(it.status, list(it.commands)) for it in findings(settings, "schema")] == [("failure", [])]


def test_every_function_and_view_is_missed_and_put_back_as_it_was(settings, sql):
    healthy = sql(FUNCTIONS_AND_VIEWS)
    assert {kind for kind, *_ in healthy} == {"function", "view"}
    for dropped in ([("view", "sent")], healthy):
        for kind, name, *_ in dropped:
            sql(f'DROP {kind} IF EXISTS "My Box".{name} CASCADE')
        missing = set(healthy) - set(sql(FUNCTIONS_AND_VIEWS))
        found = findings(settings, "schema")
        assert {(it.status, it.message) for it in found} == {
            ("failure", f"The {kind} {name} is missing.") for kind, name, *_ in missing
        }
        for finding in found:
            run_sql(finding, sql)
        assert sql(FUNCTIONS_AND_VIEWS) == healthy
    assert statuses(settings, "schema") == ["ok"]


def test_every_trigger_is_put_back_as_it_was_however_it_was_broken(settings, sql):
    healthy = sql(TRIGGERS)
    ours = sql("SELECT tgname, tgrelid::regclass::text, tgfoid::regproc::text, tgenabled FROM pg_trigger")
    for harm in (
        "ALTER TABLE {1} DISABLE TRIGGER {0}",
        "ALTER TABLE {1} ENABLE REPLICA TRIGGER {0}",
        "ALTER TABLE {1} ENABLE TRIGGER {0}",
        "DROP TRIGGER {0} ON {1}",
        "DROP TRIGGER {0} ON {1}; CREATE TRIGGER {0} AFTER INSERT ON {1} FOR EACH ROW EXECUTE FUNCTION {2}()",
    ):
        for trigger in ours:
            sql(harm.format(*trigger))
        broken = {row[0] for row in set(healthy) - set(sql(TRIGGERS))}
        found = findings(settings, "triggers")
        assert {(it.status, it.message.split()[0]) for it in found} == {("failure", name) for name in broken}
        for finding in found:
            run_sql(finding, sql)
        assert sql(TRIGGERS) == healthy
    assert statuses(settings, "triggers") == ["ok"]


def test_a_cached_or_wrapping_sequence_is_a_failure(settings, sql):
    sql('ALTER SEQUENCE "My Box".stamps CACHE 20; ALTER SEQUENCE "My Box".parked_place_seq CYCLE')
    found = findings(settings, "sequences")
    assert [finding.status for finding in found] == ["failure"] * 2
    for finding in found:
        run_sql(finding, sql)
    assert statuses(settings, "sequences") == ["ok"]


SEQUENCES = ["stamps", "read_up_to", "call_ids", "parked_place_seq"]


def restart_sequences_under_rows(engine, sql, clock_ahead_by):
    """As logical replication leaves them. `clock_ahead_by` is the old server's error, in microseconds."""
    sql('SELECT "My Box".advance_sequences()')
    for name in SEQUENCES:
        sql(f"""SELECT setval('"My Box".{name}', last_value + {clock_ahead_by}) FROM "My Box".{name}""")
    for _ in range(3):
        record(engine)
    sql(
        """SET search_path = "My Box";
        WITH first AS (DELETE FROM pending WHERE stamp = (SELECT min(stamp) FROM pending) RETURNING *)
        INSERT INTO sent_batches SELECT now(), event_id, event_id, ARRAY[event_id], ARRAY[stamp], '{0}', '{0}', '{f}'
        FROM first;
        INSERT INTO calls (id) VALUES (next_call_id());
        INSERT INTO parked (lane, kafka_offset, kafka_partition, event_id, consumer, source, topic, type)
        VALUES (1, 0, 0, 'id', 'billing', 'test', 'orders', 'orders')"""
    )
    for name in SEQUENCES:
        sql(f'ALTER SEQUENCE "My Box".{name} RESTART')


def test_sequences_that_will_jump_past_the_rows_need_nothing(settings, engine, sql):
    restart_sequences_under_rows(engine, sql, clock_ahead_by=0)
    assert statuses(settings, "sequences") == ["ok"]


def test_sequences_whose_jump_would_fall_short_are_moved_past_the_rows(settings, engine, sql):
    restart_sequences_under_rows(engine, sql, clock_ahead_by=10**12)
    found = findings(settings, "sequences")
    assert {finding.message.split()[0]: finding.status for finding in found} == dict.fromkeys(SEQUENCES, "failure")
    for finding in found:
        run_sql(finding, sql)
    assert statuses(settings, "sequences") == ["ok"]
    event_id = record(engine)
    assert sql('SELECT event_id FROM "My Box".pending ORDER BY stamp DESC LIMIT 1') == [(event_id,)]


@pytest.mark.parametrize("role", Role)
def test_a_role_is_told_the_grants_that_it_lacks(settings, sql, role):
    name, limited = new_role(settings, sql)
    (finding,) = findings(limited, "privileges", role=role)
    assert finding.status == "failure"
    run_sql(finding, sql)
    assert [it.message for it in findings(limited, "privileges")] == [f"{name} can serve as: {role}."]
    assert "failure" not in {finding.status for finding in checks.examine(limited, role=role)}

    sql(finding.commands[-1].replace("GRANT", "REVOKE").replace(" TO ", " FROM "))
    (again,) = findings(limited, "privileges", role=role)
    assert again.commands == finding.commands[-1:]
    assert again.status == ("warning" if role == "app" else "failure")  # record() works without status()


def test_what_a_role_may_not_read_is_not_called_ok(settings, sql):
    _, limited = new_role(settings, sql)
    status, found = printed(limited)
    assert (status, found["privileges"], found["triggers"]) == (1, "failure", "ok")
    assert {found[check] for check in ("schema", "sequences", "topics", "sizes")} == {"could-not-check"}


def test_a_pooler_is_told_by_its_mode_and_hides_no_other_check(settings):
    with pgbouncer(settings.database_url) as url:
        pooled = changed(settings, database_url=url)
        found = {it.check: it.status for it in checks.examine(pooled) if it.status != "ok"}
        assert found == {"pooler": "warning", "replication": "warning"}
        assert statuses(pooled, "pooler", role=Role.CONSUMER) == ["ok"]
    for mode, status in (("session", "ok"), ("statement", "failure")):
        with pgbouncer(settings.database_url, mode) as url:
            found = {it.check: it for it in checks.examine(changed(settings, database_url=url))}
        assert (found["pooler"].status, found["sequences"].status) == (status, "ok")
        assert "pooler" in found["pooler"].message


@contextmanager
def system_settings(sql):
    try:
        yield
    finally:
        sql("ALTER SYSTEM RESET ALL")
        sql("SELECT pg_reload_conf()")
        wait_until(lambda: not sql("SELECT 1 FROM pg_settings WHERE sourcefile LIKE '%auto.conf'"))


def test_settings_that_lose_commits_are_named_and_mended_where_they_were_set(settings, sql):
    with system_settings(sql):
        sql("ALTER SYSTEM SET fsync = off")
        sql("ALTER SYSTEM SET full_page_writes = off")
        sql(f"ALTER DATABASE {make_url(settings.database_url).database} SET synchronous_commit = off")
        sql("SELECT pg_reload_conf()")
        wait_until(lambda: statuses(settings, "durability") == ["failure", "warning", "warning"])
        as_on_neon = changed(settings, database_url=f"{settings.database_url}?options=-cneon.timeline_id%3D1f")
        assert statuses(as_on_neon, "durability") == ["warning"]
        for finding in findings(settings, "durability"):
            run_sql(finding, sql)
        wait_until(lambda: statuses(settings, "durability") == ["ok"])


def test_an_asynchronous_standby_is_a_warning_even_to_a_plain_role(settings, sql, tmp_path):
    if sql("SHOW listen_addresses") != [(HOST,)]:
        pytest.skip("needs a server that takes replication connections from this host")
    _, limited = new_role(settings, sql)
    command = [find_bin_dir() / "pg_receivewal", "--synchronous", "-D", tmp_path, "-d", settings.database_url]
    with subprocess.Popen(command) as standby:
        try:
            with system_settings(sql):
                wait_until(lambda: sql("SELECT sync_state FROM pg_stat_replication") == [("async",)])
                (finding,) = findings(limited, "durability")
                assert finding.status == "warning"
                run_sql(finding, sql)
                wait_until(lambda: sql("SELECT sync_state FROM pg_stat_replication") == [("quorum",)])
                wait_until(lambda: statuses(limited, "durability") == ["ok"])
        finally:
            standby.kill()


def test_a_refused_connection_names_its_own_fix_and_no_password(settings, sql):
    result = outbox_command(at(settings, password=PASSWORD), "doctor")
    assert result.returncode == 1
    assert "Correct the user and password" in result.stdout
    assert PASSWORD not in result.stdout + result.stderr

    with reserved_port() as port:
        assert "Start PostgreSQL" in findings(at(settings, port=port), "postgres")[0].fix
    assert "Correct the name" in findings(at(settings, database="absent"), "postgres")[0].fix
    assert "OUTBOX_DATABASE_URL" in findings(changed(settings, database_url=None), "postgres")[0].fix
    sql(f"ALTER DATABASE {make_url(settings.database_url).database} SET default_transaction_read_only = on")
    assert "at the primary" in findings(settings, "postgres")[0].fix


def test_it_answers_when_both_servers_are_silent(settings):
    with Proxy(make_url(settings.database_url).port) as proxy:
        proxy.stall()
        silent = changed(at(settings, port=proxy.port), bootstrap_servers=f"{HOST}:{proxy.port}")
        status, found = printed(silent, "--timeout", "0.5")
    expected = {"postgres": "failure", "kafka": "failure", "schedules": "ok"}
    assert (status, found) == (1, dict.fromkeys(checks.CHECKS, "could-not-check") | expected)


def test_a_server_that_falls_silent_midway_hides_no_check_of_kafka(settings):
    with Proxy(make_url(settings.database_url).port) as proxy:
        coming = checks.examine(at(settings, port=proxy.port), timeout=2)
        assert next(coming).status == "ok"
        proxy.stall()
        found = {finding.check: finding.status for finding in coming}
    assert (found["schema"], found["durability"], found["kafka"]) == ("could-not-check", "could-not-check", "ok")


def test_a_locked_table_stops_only_the_checks_that_read_it(settings):
    with psycopg.connect(settings.database_url) as holder:
        holder.execute('LOCK "My Box".calls')
        found = {it.check: it for it in checks.examine(settings, timeout=2) if it.status == "could-not-check"}
    assert list(found) == ["sequences"]
    assert found["sequences"].message.startswith("call_ids")


def test_names_from_the_database_reach_the_terminal_as_text(settings, sql):
    _, limited = new_role(settings, sql, 'red\x1b[31m"; --')
    result = outbox_command(limited, "doctor", "--role", "app")
    assert "red\\x1b[31m" in result.stdout
    run_sql(findings(limited, "privileges", role=Role.APP)[0], sql)
    assert statuses(limited, "privileges", role=Role.APP) == ["ok"]
