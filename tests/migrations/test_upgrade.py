"""From the last release, as users have it installed, to the current code."""

import json
import re
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

import outbox
from outbox import migrations
from outbox.console.doctor.grants import NEEDS, Role, statements
from outbox.consumers import dead_letters
from outbox.migrations import catalog
from tests.console.doctor.support import new_role
from tests.migrations.installing import install
from tests.support import released
from tests.support.running import outbox_command
from tests.support.waiting import wait_until

APP = "tests.migrations.app"
IS_WAITING = """
SELECT pid FROM pg_locks WHERE NOT granted AND mode = 'ShareRowExclusiveLock'
  AND relation = 'outbox.pruning_up_to'::regclass"""
EVENTS = """
SELECT convert_from(payload, 'UTF8')::json #>> '{}', id FROM outbox.events
WHERE id NOT IN (SELECT event_id FROM outbox.schedule_runs WHERE event_id IS NOT NULL) ORDER BY id"""
RUNS = """
SELECT 'run' || extract(epoch FROM scheduled_for)::bigint FROM outbox.schedule_runs
WHERE event_id IS NOT NULL ORDER BY scheduled_for"""

# Each event's state at the relay, and then at the consumer.
STORED = {
    "processed1": ("sent", "processed"),
    "dead1": ("sent", "dead"),
    "dead2": ("sent", "waiting"),
    "dead3": ("sent", "expired"),
    "dead4": ("sent", "waiting"),  # and cancelled too late to be withdrawn
    "discarded1": ("sent", "discarded"),
    "retrying1": ("sent", "retrying"),
    "retrying2": ("sent", "waiting"),
    "scheduled1": ("scheduled",),
    "expired1": ("expired",),
    "large1": ("dead",),
    "large2": ("held",),
    "unwanted1": ("discarded",),
    "cancelled1": ("cancelled",),
}
NEVER_RUN = {"dead3", "dead4", "discarded1", "expired1", "unwanted1", "cancelled1"}


@pytest.fixture
def settings(empty_settings):
    released.command(empty_settings, "migrate")
    return empty_settings


@pytest.fixture
def roles(settings, sql):
    """Each role's name and settings. They have the release's grants, in a database where no function is public."""
    made = {role: new_role(settings, sql) for role in Role}
    sql(released.command(settings, "grants", *(f"--{role}={name}" for role, (name, _) in made.items())))
    sql("REVOKE ALL ON ALL FUNCTIONS IN SCHEMA outbox FROM PUBLIC")
    sql("ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM PUBLIC")
    return made


def dump(programs, url):
    text = subprocess.check_output([programs / "pg_dump", "--schema-only", url], text=True)
    return re.sub(r"(?m)^\\(un)?restrict .*", "", text)  # a random token


def by_key(names):
    lists = defaultdict(list)
    for name in names:
        lists[name.rstrip("0123456789")].append(name)
    return lists


def test_a_revision_pinned_to_the_releases_version_makes_what_the_release_made(settings, services, programs):
    pinned = outbox.configure(database_url=services.create_database())
    install(pinned, released.SCHEMA_VERSION)
    assert dump(programs, pinned.database_url) == dump(programs, settings.database_url)


def test_an_upgraded_schema_equals_a_fresh_one_and_the_releases_migrate_leaves_it_so(settings, services, programs):
    fresh = outbox.configure(database_url=services.create_database())
    migrations.migrate(fresh)
    assert migrations.migrate(settings) == [each.name for each in catalog.migrations()[released.SCHEMA_VERSION :]]
    assert "Applied" not in released.command(settings, "migrate")
    assert dump(programs, settings.database_url) == dump(programs, fresh.database_url)


def test_the_releases_roles_are_given_exactly_what_they_need_now(settings, roles, sql, programs):
    migrations.migrate(settings)
    upgraded = sorted(dump(programs, settings.database_url).splitlines())
    for role, (name, _) in roles.items():
        sql(f'DROP OWNED BY "{name}"')
        sql("".join(statements(NEEDS[role], settings.schema, name)))
    assert upgraded == sorted(dump(programs, settings.database_url).splitlines())


def test_what_the_release_stored_is_finished_once_and_in_order_after_a_live_upgrade(rig, roles, spawn, monkeypatch):
    settings, sql = rig.settings, rig.sql
    logins = {role: login for role, (_, login) in roles.items()}
    sql(released.command(settings, "grants", f"--app={roles['consumer'][0]}"))  # a handler records events
    sql("CREATE TABLE signals (name text); GRANT ALL ON signals, effects, effects_n_seq TO PUBLIC")
    small = rig.topics.create(config={"max.message.bytes": "2000"})
    for name, value in {"NAME": rig.name, "TOPIC": rig.topic, "SMALL_TOPIC": small}.items():
        monkeypatch.setenv(name, value)
    # Its runs are too large for their topic, so they stay with the relay.
    schedules = json.dumps({"tick": {"cron": "* * * * * *", "topic": small, "type": "once", "data": "x" * 5000}})

    def states():
        found = {name: sql("SELECT outbox.status(%s)", ids[name])[0][0] for name in STORED}
        return {name: (it["state"], *(c["outcome"] for c in it["consumers"].values())) for name, it in found.items()}

    def wait_for_more(table):
        goal = rig.count(table) + 20
        wait_until(lambda: rig.count(table) >= goal, what=f"more {table}")

    def stop(process):
        process.terminate()
        assert process.wait(60) == 0

    # The release stores an event in every state.
    relay = spawn("relay", settings=logins["relay"], OUTBOX_SCHEDULES=schedules, **released.variables())
    consumer = spawn("consume", f"{APP}:consumer", settings=logins["consumer"], **released.variables())
    released.python(logins["app"], "-m", APP, "record_every_kind")
    ids = dict(sql(EVENTS))
    wait_until(lambda: states().items() >= {"discarded1": ("sent", "dead"), "unwanted1": ("dead",)}.items())
    released.command(logins["operator"], "dead", "discard", str(ids["discarded1"]), str(ids["unwanted1"]))
    wait_until(lambda: states()["dead4"] == ("sent", "waiting"))
    assert sql("SELECT outbox.cancel(%s)", ids["dead4"]) == [(False,)]
    sql("""WITH due AS (UPDATE outbox.parked SET deadline = now() WHERE deadline IS NOT NULL RETURNING lane)
           UPDATE outbox.parked_keys SET due_at = now() WHERE lane IN (TABLE due)""")
    wait_until(lambda: states() == STORED and sql(RUNS))

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(released.python, logins["app"], "-m", APP, "record_until_stopped")
        try:
            # The migration waits for a running handler, and neither the application nor the relay waits for it.
            wait_for_more("processed_events")
            sql("SELECT outbox.record(%s, '\"slow1\"', key => 'slow', type => 'once')", rig.topic)
            wait_until(lambda: "The slow handler has begun." in consumer.log)
            migrating = pool.submit(migrations.migrate, settings, patience=60)
            wait_until(lambda: sql(IS_WAITING))
            wait_for_more("sent")
            assert (states(), migrating.done()) == (STORED, False)
            sql("INSERT INTO signals VALUES ('finish')")
            assert migrating.result()

            # The release works on the new schema, and leaves events unread in Kafka and pending in the database.
            wait_for_more("processed_events")
            stop(consumer)
            wait_for_more("sent")
            stop(relay)
            wait_for_more("pending")
            assert states() == STORED
            current = [
                spawn("relay", settings=logins["relay"]),
                spawn("consume", f"{APP}:consumer", settings=logins["consumer"], MENDED="1"),
            ]
            wait_for_more("processed_events")
        finally:
            sql("INSERT INTO signals VALUES ('finish'), ('stop')")
        writing.result()

    assert [letter.data for letter in dead_letters.find(consumer=rig.name)] == ["dead1"]
    rig.topics.alter(small, {"max.message.bytes": "2000000"})
    assert outbox_command(logins["operator"], "dead", "replay", "--all").returncode == 0
    sql("UPDATE outbox.events SET due_at = now() WHERE due_at IS NOT NULL; UPDATE outbox.scheduled SET due_at = now()")

    expected = [name for name, *_ in sql(EVENTS) + sql(RUNS) if name not in NEVER_RUN]
    rig.wait_for_effects(len(expected))
    wait_until(lambda: not rig.count("pending") and not rig.count("parked WHERE holds"))
    for process in current:
        stop(process)
    assert by_key(rig.effects()) == by_key(expected)
    assert [process.args for process in (relay, consumer, *current) if "denied" in process.log] == []
