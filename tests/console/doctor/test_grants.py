"""What `outbox grants` prints is enough for each role to do all of its work, and no more than that."""

import json
import pkgutil
import re
from contextlib import suppress
from datetime import timedelta
from importlib import import_module

import psycopg
import pytest
from psycopg import errors

import outbox
from outbox.console.commands.grants import grants
from outbox.console.doctor.checks import examine
from outbox.console.doctor.grants import Role
from outbox.consumers import PermanentError, controls
from outbox.consumers.tuning import Tuning
from outbox.relay import Relay
from outbox.relay.tuning import Tuning as RelayTuning
from tests.console.doctor.support import changed, new_role
from tests.consumers.rig import QUICK, write
from tests.support.operating import Port, age
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

SECOND = timedelta(seconds=1)


@pytest.fixture
def roles(settings, sql):
    """Each role's settings."""
    made = {role: new_role(settings, sql) for role in Role}
    printed = outbox_command(settings, "grants", *(f"--{role}={name}" for role, (name, _) in made.items()))
    assert printed.returncode == 0, printed.stderr
    sql(printed.stdout)
    sql("REVOKE ALL ON ALL FUNCTIONS IN SCHEMA outbox FROM PUBLIC")
    return {role: login for role, (_, login) in made.items()}


@pytest.fixture
def operate(roles):
    def run(*arguments):
        result = outbox_command(roles["operator"], *arguments, OUTBOX_KEEP_ABANDONED="1s")
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_each_role_does_all_of_its_work_with_only_its_grants(rig, roles, operate, sql, caplog):
    sql("GRANT ALL ON effects, effects_n_seq TO PUBLIC")
    small, mended = rig.topics.create(config={"max.message.bytes": "2000"}), []
    consumer = rig.consumer()

    @consumer.handler(rig.topic, type="database", retry=QUICK)
    def handle(event, session):
        event.progress(1, 2)
        if event.data == "poison" and not mended:
            raise PermanentError("It cannot be read.")
        if event.cancel_requested() or (event.data == "flaky" and event.attempt == 1):
            raise ConnectionError
        write(session, event.data)

    consumer.external(rig.topic, type="external")(lambda event: None)

    with psycopg.connect(roles["app"].database_url) as app:

        def record(data, **options):
            return outbox.record(app, rig.topic, data, **{"key": data, "type": "database"} | options)

        ids = [record("flaky", dedup_key="once"), record("delayed", delay=SECOND), record("call", type="external")]
        record("poison"), record("behind", key="poison"), record("expired", deadline=timedelta(microseconds=1))
        assert outbox.cancel(app, record("cancelled at once"))
        outbox.record(app, small, "x" * 5000, key=1), outbox.record(app, small, "held", key=1)
        unwanted = record("cancelled later")
        app.commit()
        assert outbox.cancel(app, unwanted)
        assert record("flaky", dedup_key="once") == ids[0]

    schedules = {"tick": {"cron": "* * * * * *", "topic": rig.topic, "type": "external"}}
    often = {"keep_abandoned": SECOND}
    with Port.reserved() as relay_port, Port.reserved() as consumer_port:
        relay = Relay(
            changed(roles["relay"], metrics_port=relay_port, schedules=schedules, **often),
            tuning=RelayTuning(prune_every=1),
        )
        outbox.configure(**roles["consumer"].model_dump() | often | {"metrics_port": consumer_port})
        with running(consumer, tuning=Tuning(prune_every=1)):
            with running(relay):
                assert sorted(rig.wait_for_effects(2)) == ["delayed", "flaky"]
                wait_until(lambda: relay_port.metric("outbox_relay_dead_letters", topic=small) == 1)
                wait_until(lambda: consumer_port.metric("outbox_consumer_dead_letters") == 1)
                with psycopg.connect(roles["app"].database_url) as app:
                    wait_until(lambda: all(rig.name in outbox.status(app, each).consumers for each in ids))
                wait_until(lambda: sql("SELECT 1 FROM outbox.activity WHERE sent > 0"))
                wait_until(lambda: sql("SELECT 1 FROM outbox.schedule_runs"))
                wait_until(lambda: len(sql("SELECT 1 FROM outbox.processes")) == 2)
                processes = json.loads(operate("status", "--json"))["processes"]
                assert {process["state"] for process in processes} == {"leading", "running"}

                mended.append(True)
                rig.topics.alter(small, {"max.message.bytes": "2000000"})
                operate("dead", "replay", "--all")
                assert rig.wait_for_effects(4)[2:] == ["poison", "behind"]
                wait_until(lambda: len(rig.topics.read(small)) == 2)

                age(sql, "sent", "sent_at", "1 year", f"event_id = '{ids[0]}'")
                wait_until(lambda: not sql("SELECT 1 FROM outbox.events WHERE id = %s", ids[0]))
            for column in ("processed_at", "event_time"):  # with the relay gone, only the consumer can prune
                age(sql, "processed_events", column, "1 year", f"event_id = '{ids[0]}'")
            wait_until(lambda: not sql("SELECT 1 FROM outbox.processed_events WHERE event_id = %s", str(ids[0])))
    assert [line for line in caplog.messages if "denied" in line] == []

    assert {finding.status for finding in examine(roles["operator"], role=Role.OPERATOR)} == {"ok", "warning"}
    age(sql, "sent", "sent_at", "1 year", f"event_id = '{ids[1]}'")
    assert json.loads(operate("prune", "--json"))["sent events"] == 1
    sql("SELECT outbox.unmark(ARRAY(SELECT it FROM outbox.sent_as(%s) AS it))", ids[2])
    outbox_command(roles["operator"], "audit", "--repair")
    assert sql("SELECT 1 FROM outbox.pending WHERE event_id = %s", ids[2])
    assert "Erased from" in operate("erase", "--topic", rig.topic, "--key", "call", "--yes")
    operate("schedules", "tick", "--forget")
    age(sql, "processes", "seen_at", "1 minute")
    operate("consumer", "pause", rig.name)
    outbox.configure(**roles["operator"].model_dump())
    controls.seek(rig.name, topic=rig.topic, to="earliest", again=True)
    controls.rename(rig.name, "renamed")
    operate("status", "--forget", rig.name)
    controls.remove("renamed")


def modules_in(package):
    found = pkgutil.walk_packages(import_module(f"outbox.{package}").__path__, f"outbox.{package}.")
    return {package, *(each.name.removeprefix("outbox.") for each in found)}


def statements_of(modules):
    """Every statement that the modules keep in a constant, with nulls for its values."""
    texts = [it for name in modules for it in vars(import_module(f"outbox.{name}")).values() if isinstance(it, str)]
    for statement in {each for text in texts for each in re.split(";$", text, flags=re.MULTILINE)}:
        if re.match(r"\s*(SELECT|WITH|INSERT|UPDATE|DELETE)\b", statement) and "{schema}" in statement:
            yield re.sub(r"%\(\w+\)[sb]", "NULL", statement.replace("{schema}", "outbox"))


def test_statements_that_seldom_run_are_granted_too(roles):
    """EXPLAIN checks the privileges on tables, and runs nothing."""
    letters = modules_in("consumers.dead_letters") | modules_in("consumers.controls") | {"consumers.storage.actions"}
    for role, modules in {
        "relay": modules_in("relay") | {"monitoring.heartbeat", "maintenance.retention"},
        "consumer": modules_in("consumers") - letters,
        "operator": modules_in("console.audit") | modules_in("console.dashboard") | letters | {"maintenance.retention"},
    }.items():
        statements = list(statements_of(modules | {"monitoring.collector"}))
        assert statements
        with psycopg.connect(roles[role].database_url, autocommit=True) as connection:
            for statement in statements:
                # A few are only parts of others, or cannot be typed with nulls.
                with suppress(errors.UndefinedTable, errors.UndefinedFunction, errors.AmbiguousFunction):
                    connection.execute(f"EXPLAIN {statement}")


def test_the_app_and_a_consumer_can_neither_read_recorded_payloads_nor_drop_unsent_events(roles):
    for role in ("app", "consumer"):
        with psycopg.connect(roles[role].database_url, autocommit=True) as connection:
            for statement in ("SELECT payload FROM outbox.events", "DELETE FROM outbox.pending"):
                with pytest.raises(errors.InsufficientPrivilege):
                    connection.execute(statement)


@pytest.mark.parametrize(
    ("names", "advice"), [(None, "Name a role"), (["public"], "every role"), (["a\nb"], "printable")]
)
def test_grants_refuses_to_name_no_role_or_every_role(names, advice):
    with pytest.raises(outbox.OutboxError, match=advice):
        grants(app=names)
