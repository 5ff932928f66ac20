"""After an erasure no table has the key's content, and its events are never published or handled."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

import outbox
from outbox import OutboxError
from outbox.console.audit.run import audit
from outbox.consumers import PermanentError, RetryPolicy, controls, dead_letters
from outbox.relay import Relay
from tests.consumers.controls.support import run_up_to
from tests.consumers.rig import QUICK, message, write, writer
from tests.relay.ledger import id_of, unreachable_kafka
from tests.support import released
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

SECRET = "s3cret"
KEY = f"{SECRET}@example.com"


def tables_with(sql, text=SECRET):
    """A row's text has its bytea columns in hexadecimal."""
    tables = [name for (name,) in sql("SELECT tablename FROM pg_tables WHERE schemaname = 'outbox'")]
    search = " UNION ".join(
        f"SELECT '{name}' FROM outbox.{name} AS it WHERE it::text ~ (TABLE sought)" for name in tables
    )
    return {name for (name,) in sql(f"WITH sought AS (SELECT %s::text) {search}", f"{text}|{text.encode().hex()}")}


def is_waiting_for_a_lock(sql):
    return sql("SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'")


def test_no_table_keeps_anything_of_the_key_and_all_else_goes_on(rig, ledger, sql, settings):
    consumer = rig.consumer()

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        name, person = event.data["name"], event.data["person"]
        event.progress(1, 2, f"Greeting {person}")
        if name == "dead" or (name == "flaky" and event.attempt == 1):
            raise (PermanentError if name == "dead" else ConnectionError)(f"Cannot greet {person}")
        write(session, name)

    def record(name, key=KEY, person=SECRET, padding="", **options):
        data = {"name": name, "person": person, "padding": padding}
        return ledger.record(rig.topic, key, data, headers={"person": person}, **options)

    rig.topics.alter(rig.topic, {"max.message.bytes": "5000"})
    pruned, flaky = record("flaky"), record("flaky")
    rig.send_raw(message({"name": "flaky", "person": SECRET}, KEY))
    record("flaky", "other", "bystander"), record("dead", "other", "bystander")
    with running(consumer), running(Relay()):
        rig.wait_for_effects(4)
        sql("SELECT outbox.unmark(ARRAY(SELECT it FROM outbox.sent_as(%s) AS it))", pruned)
        sql("DELETE FROM outbox.events WHERE id = %s", pruned)
        dead, behind = record("dead"), record("behind")
        rig.wait_for_letters(1, "waiting")
        refused, held = record("large", padding="x" * 6000), record("held")
        delayed, cancelled = record("delayed", delay=timedelta(days=1)), record("cancelled", delay=timedelta(days=1))
        record("expired", deadline=timedelta(microseconds=1))
        with ledger.connect() as connection:
            assert outbox.cancel(connection, cancelled)
        sql(
            "INSERT INTO outbox.original_payloads VALUES (%s, '', '', %s, %s, %s)",
            *(refused, rig.topic, KEY.encode(), SECRET.encode()),
        )
        wait_until(lambda: len(ledger.held()) == 3)
        holders = {"events", "parked", "processed_events", "progress", "failed_attempts", "original_payloads"}
        assert tables_with(sql) == holders

        with pytest.raises(OutboxError, match="5 of the key's events"):
            controls.erase(rig.topic, KEY)
        assert not controls.erase(rig.topic, KEY, confirm=lambda found: False).is_done
        assert tables_with(sql) == holders

        def confirm(found):
            ledger.record(rig.topic, KEY, {"name": "meanwhile", "person": "new"})
            return wait_until(lambda: len(ledger.held()) == 4)

        erasure = controls.erase(rig.topic, KEY, confirm=confirm, who="ann")
        assert {(it.id, it.consumer, it.state) for it in erasure.unfinished} == {
            (dead, rig.name, "dead"),
            (behind, rig.name, "waiting"),
            (refused, None, "dead"),
            (held, None, "held"),
            (delayed, None, "scheduled"),
        }
        assert (erasure.events, erasure.published, erasure.parked, erasure.is_done) == (8, 3, 2, True)
        assert rig.wait_for_effects(5)[4:] == ["meanwhile"]
        assert tables_with(sql) == {"events"}
        assert controls.erase(rig.topic, KEY, discard=True).events == 1
        assert tables_with(sql) == set()
        assert tables_with(sql, "bystander") == holders - {"original_payloads"}
        assert dead_letters.replay(all=True, dry_run=True).selected == 1

    with ledger.connect() as connection:
        assert {outbox.status(connection, it).state for it in (flaky, dead, refused, delayed, cancelled)} == {"erased"}
    assert [message for message in rig.topics.read(rig.topic) if message.value() is None] == []
    assert audit(settings).verdict == "clean"
    first = controls.history()[-1]
    assert (first.action, first.who, first.topic, len(first.details["ids"])) == ("erase", "ann", rig.topic, 5)


@pytest.mark.parametrize("release", ["current", pytest.param("previous", marks=pytest.mark.long)])
def test_what_kafka_still_has_is_not_handled_by_a_new_consumer_nor_repaired(rig, ledger, sql, spawn, settings, release):
    ours = ledger.record(rig.topic, KEY, SECRET)
    with running(Relay()):
        ledger.drained()
    rig.send_raw(message(SECRET, KEY), {"key": KEY, "value": json.dumps(SECRET)}, message("other", "other"))
    with ledger.connect() as connection:  # it is recorded before the erasure, and commits after it
        outbox.record(connection, rig.topic, "late", key=KEY)
        controls.erase(rig.topic, KEY)
    variables = released.variables() if release == "previous" else {}
    consumer = spawn(
        "consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic, KIND="batch", **variables
    )
    with running(Relay()):
        ledger.drained()
    assert sorted(rig.wait_for_effects(2)) == ["late", "other"]
    assert SECRET not in consumer.log
    assert [(it.error_class, it.key, it.payload) for it in rig.letters("discarded")] == [("Erased", None, None)] * 3
    assert tables_with(sql) == {"events"}  # the key of the late one

    rig.topics.remove_below(rig.topic, 1)
    if release == "previous":
        outbox_command(settings, "audit", "--repair", **variables)
        with running(Relay()):
            ledger.drained()
    else:
        report = audit(settings, repair=True)
        assert (report.verdict, report.erased, ledger.count("pending")) == ("clean", 1, 0)
    assert ours not in [id_of(it) for it in rig.topics.read(rig.topic) if it.headers()]


def test_a_rebuild_leaves_out_another_producers_erased_events(rig):
    rig.send("erased1", "kept1")
    run_up_to(rig, 2, writer(rig))
    controls.erase(rig.topic, "erased")
    assert controls.seek(rig.name, topic=rig.topic, to="earliest", again=True).repeated == 1
    run_up_to(rig, 2, writer(rig))
    assert sorted(rig.effects()) == ["erased1", "kept1", "kept1"]


def test_a_relay_that_has_the_event_in_memory_does_not_publish_it(rig, ledger, settings):
    ledger.forget(rig.topic, KEY, ledger.record(rig.topic, KEY, SECRET))
    ledger.record(rig.topic, "other")
    with unreachable_kafka(settings) as (proxy, cut_off), running(Relay(cut_off)):
        wait_until(ledger.is_asleep)
        controls.erase(rig.topic, KEY, discard=True)
        proxy.mend()
        ledger.drained()
    ledger.check(rig.topics, rig.topic)


@pytest.mark.long
@pytest.mark.parametrize("release", ["current", "previous"])
def test_a_producer_that_has_the_event_in_its_queue_does_not_publish_it(rig, ledger, kafka, spawn, release):
    relay = spawn("relay", **(released.variables() if release == "previous" else {}))
    ledger.record(rig.topic, "other", b"first")
    ledger.drained()
    kafka.stop()
    try:
        ledger.forget(rig.topic, KEY, ledger.record(rig.topic, KEY, SECRET))
        ledger.record(rig.topic, "other", b"second")
        wait_until(lambda: ledger.count("pending", "stamp <= (SELECT last_value FROM outbox.read_up_to)") == 2)
        wait_until(ledger.is_asleep)
        controls.erase(rig.topic, KEY, discard=True)
    finally:
        kafka.start()
    ledger.drained()
    ledger.check(rig.topics, rig.topic)
    assert relay.poll() is None


@pytest.mark.parametrize(
    ("kind", "attempt", "ending"),
    [("handler", 1, "fails"), ("handler", 1, "returns"), ("handler", 2, "returns"), ("external", 2, "returns")],
)
def test_a_call_that_is_running_leaves_nothing_behind(rig, ledger, sql, kind, attempt, ending):
    consumer, began, gate, calls = rig.consumer(), threading.Event(), threading.Event(), []

    def handle(event, session=None):
        calls.append(event.attempt)
        if event.attempt == attempt:
            began.set()
            assert gate.wait(60)
            event.progress(1, 1, event.data)
        if event.attempt < attempt or ending == "fails":
            raise ConnectionError(event.data)

    register = getattr(consumer, kind)(rig.topic, retry=RetryPolicy(initial=0.01))
    register(handle if kind == "handler" else lambda event: handle(event))
    ledger.record(rig.topic, KEY, SECRET)
    with running(Relay()), running(consumer), ThreadPoolExecutor() as pool:
        try:
            assert began.wait(60)
            ledger.drained()
            if kind == "external":
                controls.erase(rig.topic, KEY, discard=True)
            else:
                with pytest.raises(OutboxError, match="began before" if attempt == 1 else "is not erased"):
                    controls.erase(rig.topic, KEY, discard=True, wait=0.2)
            erasing = pool.submit(controls.erase, rig.topic, KEY, discard=True)
        finally:
            gate.set()
        erasing.result()
        wait_until(lambda: rig.count("parked" if ending == "fails" else "processed_events") and rig.count("progress"))
    assert calls == list(range(1, attempt + 1))
    assert rig.count("parked_keys") == 0
    assert tables_with(sql) == set()


def test_a_command_that_is_killed_half_way_changes_nothing(rig, ledger, sql, spawn, settings):
    event_id = ledger.record(rig.topic, KEY, SECRET)
    arguments = ("erase", "--topic", rig.topic, "--key", KEY.encode().hex(), "--hex")
    with psycopg.connect(settings.database_url) as blocker:
        blocker.execute("SELECT FROM outbox.events FOR UPDATE")  # which an erasure changes after the queues
        command = spawn(*arguments, "--yes")
        wait_until(lambda: is_waiting_for_a_lock(sql))
        command.end()
    assert (ledger.count("pending"), ledger.count("erased_keys"), controls.history()) == (1, 0, [])

    ended = outbox_command(settings, *arguments, "--yes")
    assert event_id in ended.stdout
    assert "older than retention.ms" in ended.stdout or "for ever" in ended.stdout
    assert (ended.returncode, ledger.count("pending"), tables_with(sql)) == (0, 0, set())


@pytest.mark.parametrize(("topic", "key"), [("no topic", "k"), ("orders", None), ("orders", 1.5)])
def test_a_bad_topic_or_key_is_refused(topic, key):
    with pytest.raises(OutboxError, match=r"topic's name|must be text"):
        controls.erase(topic, key)
