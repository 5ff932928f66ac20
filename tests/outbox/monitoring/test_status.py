"""`outbox status`, and the snapshot behind it."""

import json
import threading
import time
from datetime import timedelta

import psycopg
import pytest
from confluent_kafka import Producer

from outbox.consumers import PermanentError, RetryLater, controls
from outbox.db.connection import DatabaseConnection
from outbox.monitoring import collector, subscriptions
from outbox.monitoring.collector import SnapshotTuning
from outbox.monitoring.history import history
from outbox.monitoring.metrics import gauges
from outbox.monitoring.notices import notices
from outbox.monitoring.problems import problems
from outbox.monitoring.trace import TraceReader
from outbox.relay import Relay
from tests.console.dashboard.dashboard import Failures, add_process
from tests.consumers.rig import NEVER_SOON, ONCE, message
from tests.relay.ledger import changed, unreachable_kafka
from tests.relay.reading.test_plans import rows
from tests.support.operating import age, consumer_snapshot, move_group, status, subscribe
from tests.support.running import outbox_command, running
from tests.support.timed import publish
from tests.support.waiting import wait_until


def kinds(settings):
    return [(each.kind, each.subject) for each in problems(collector.take_snapshot(settings))]


def test_topics_that_live_relays_cannot_fence_are_one_problem_for_each_reason(settings, sql):
    no_acl, no_settings = "The login lacks Write on TransactionalId outbox-1.", "The login lacks DescribeConfigs"
    reports = {
        ("first", False): dict.fromkeys([f"t{n}" for n in range(8)], no_acl),
        ("second", False): {"t0": no_acl, "prices": no_settings},
        ("stopped", True): {"gone": "It is long past."},
    }
    for process, unfenced in reports.items():
        report = json.dumps({"unfenced": unfenced})
        sql("INSERT INTO outbox.processes (name, stopped, report) VALUES (%s, %s, %s)", *process, report)
    snapshot = collector.take_snapshot(settings)
    assert [it.text.partition(" write to ")[2] for it in problems(snapshot) if it.kind == "unfenced"] == [
        f"prices: {no_settings}.",
        f"t0, t1, t2, t3, t4 and 3 more: {no_acl}",
    ]
    assert [it.samples[0].value for it in gauges(snapshot) if it.name == "outbox_relay_unfenced_topics"] == [9]


def test_an_empty_outbox_needs_nothing(settings):
    ended = outbox_command(settings, "status", "--max-age", "0")
    verdict, notice = ended.stdout.splitlines()
    assert (ended.returncode, verdict, "Start `outbox relay`" in notice) == (0, "Nothing needs attention.", True)


def test_the_backlog_counts_what_is_due_and_not_what_is_delayed(settings, ledger, sql):
    ledger.fill("orders", 25)
    age(sql, "events", "recorded_at", "10 minutes")
    ledger.record("reminders", "k", delay=timedelta(days=1))
    ledger.record("reminders", "k", delay=timedelta(0))
    age(sql, "events", "recorded_at", "3 days", "topic = 'reminders'")

    orders, reminders = status(settings)["topics"]

    assert (orders["name"], orders["backlog"], orders["backlog_is_estimate"]) == ("orders", 25, False)
    assert 600 <= orders["oldest_unsent_seconds"] < 900
    assert (reminders["backlog"], reminders["oldest_unsent_seconds"] < 300) == (1, True)
    late = outbox_command(settings, "status", "--max-age", "599")
    assert (late.returncode, "has waited 10 min" in late.stderr, "No relay is active" in late.stdout) == (1, True, True)
    assert outbox_command(settings, "status", "--max-age", "15 min").returncode == 0


@pytest.mark.parametrize("statistics", ["none", "fresh"])
def test_the_snapshot_reads_neither_the_history_nor_all_of_a_long_backlog(settings, ledger, statistics):
    ledger.fill("history", 10_000)
    ledger.edit_sent("""WITH gone AS (DELETE FROM outbox.pending RETURNING *)
                  INSERT INTO sent SELECT event_id, stamp, now(), stamp, 0 FROM gone""")
    for _ in range(10):
        ledger.fill("a", 1000)
        ledger.fill("b", 1000)
    if statistics == "fresh":
        ledger.sql("ANALYZE")
    plans = []

    def explaining(statement, **values):
        plans.append(connection.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", **values)[0][0][0]["Plan"])
        return connection.rows(statement, **values)

    with collector.connect(settings) as connection:
        topics = collector.read(explaining, SnapshotTuning(counted=2000)).topics
    assert [(each.name, each.backlog_is_estimate) for each in topics] == [("a", True), ("b", True)]
    assert all(10_000 <= each.backlog < 20_000 for each in topics)
    assert sum(map(rows, plans)) < 7000


@pytest.mark.parametrize("before", [500, 1500], ids=["among the counted", "among the rest"])
def test_a_jump_in_the_stamps_is_not_taken_for_a_backlog(settings, ledger, before):
    ledger.fill("a", before)
    ledger.sql("SELECT setval('outbox.stamps', last_value + 86400000000) FROM outbox.stamps")
    ledger.fill("a", 3000 - before)
    with collector.connect(settings) as connection:
        [topic] = collector.read(connection.rows, SnapshotTuning(counted=1000)).topics
    assert (topic.backlog, topic.backlog_is_estimate) == (3000, True)


def test_a_consumer_that_is_down_has_a_lag_and_an_age(rig):
    subscribe(rig)
    rig.send_raw(message("a", "a") | {"timestamp": int(time.time() - 600) * 1000}, message("b", "b"))

    snapshot = consumer_snapshot(rig)

    assert (snapshot.lag, snapshot.processes, 600 <= snapshot.oldest_waiting_seconds < 900) == (2, 0, True)
    assert kinds(rig.settings) == [("no consumer", rig.name), ("lag", rig.name)]
    assert rig.offsets() == [None]
    assert "Forgot" in outbox_command(rig.settings, "status", "--forget", rig.name).stdout
    assert kinds(rig.settings) == []


def test_transaction_markers_are_no_lag_and_a_running_consumer_cannot_be_forgotten(rig):
    producer = Producer({"bootstrap.servers": rig.settings.bootstrap_servers, "transactional.id": rig.name})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(rig.topic, b"1")
    producer.commit_transaction(60)
    consumer = rig.consumer()
    consumer.handler(rig.topic)(lambda event, session: None)
    with running(consumer):
        rig.wait_for_offset(2)
        wait_until(lambda: consumer_snapshot(rig).processes)
        assert "Stop it first" in outbox_command(rig.settings, "status", "--forget", rig.name).stderr
    move_group(rig, 1)
    assert consumer_snapshot(rig).lag == 0


def test_a_lag_that_kafka_does_not_give_is_unknown_and_fails_a_probe(rig):
    subscribe(rig)
    with unreachable_kafka(rig.settings) as (_, cut_off):
        snapshot = collector.take_snapshot(cut_off, SnapshotTuning(kafka_seconds=0.3))
        ended = outbox_command(cut_off, "status", "--max-age", "60")
    assert (snapshot.consumers[0].lag, bool(snapshot.kafka_error)) == (None, True)
    assert (ended.returncode, "is unknown" in ended.stderr, "No broker answers" in ended.stdout) == (1, True, True)


def test_a_topic_that_cannot_be_read_is_a_problem_and_hides_no_other_lag(rig):
    with DatabaseConnection.for_tool(rig.settings) as connection:
        subscriptions.register(connection.rows, rig.name, [("not a topic", ""), (rig.topic, "")], rig.settings)
    rig.send("a1")
    assert (consumer_snapshot(rig).lag, ("lag unknown", rig.name) in kinds(rig.settings)) == (1, True)


def test_retries_held_keys_dead_letters_and_slow_handlers_show(rig):
    consumer, release = rig.consumer(), threading.Event()

    @consumer.handler(rig.topic, type="failing", retry=NEVER_SOON)
    def failing(event, session):
        raise {"dead": PermanentError("no"), "retry": ValueError(), "later": RetryLater(3600)}[event.key]

    @consumer.external(rig.topic, type="slow", timeout=3600)
    def slow(event):
        release.wait(60)

    rig.send("dead1", "dead2", "dead3", "retry1", "later1", type="failing")
    rig.send("slow1", type="slow")
    with running(consumer):
        wait_until(lambda: rig.count("parked") == 5 and len(rig.letters("retrying")) == 2)
        it = wait_until(lambda: (it := consumer_snapshot(rig)).handlers and it.handlers[1].running and it)
        release.set()
    assert (it.retrying, it.waiting, it.dead_letters, it.held_keys, it.processes) == (2, 2, 1, 3, 1)
    assert (it.handlers[1].longest_seconds > 0, it.handlers[1].is_slow) == (True, False)

    age(rig.sql, "parked", "parked_at", "1 hour", "key = 'later'")
    assert consumer_snapshot(rig).parked_seconds < 3000  # it was postponed on purpose
    age(rig.sql, "parked", "parked_at", "1 hour", "key = 'retry'")
    assert consumer_snapshot(rig).oldest_waiting_seconds > 3600


def test_long_retries_are_a_problem_and_neither_they_nor_a_lag_are_while_an_operator_has_paused_them(rig, engine):
    subscribe(rig)
    rig.send_raw(message("a", "a") | {"timestamp": int(time.time() - 600) * 1000})
    Failures(engine, rig.settings).add("k", consumer=rig.name, retry_in=3600)
    rig.sql("UPDATE outbox.parked SET topic = %s, parked_at = now() - interval '12 minutes'", rig.topic)
    assert [kind for kind, _ in kinds(rig.settings)] == ["no consumer", "lag", "long retries"]

    controls.pause(rig.name, topic=rig.topic, reason="A migration", who="Ada")
    rig.sql("INSERT INTO outbox.consumer_names (name, consumer) VALUES ('invoicing', %s)", rig.name)
    snapshot = collector.take_snapshot(rig.settings)
    assert [it.text[:38] for it in problems(snapshot)] == ["Consumer invoicing has no live process"]
    assert (snapshot.consumers[0].lag, snapshot.oldest_work_seconds) == (1, 0)
    assert "by Ada: A migration. Kafka has 1 message for it." in notices(snapshot)[0].text

    add_process(rig.sql, "of the last release", rig.name)
    assert kinds(rig.settings) == [("pause ignored", rig.name)]


def test_a_seek_shows_and_leaves_no_lag_and_a_removed_consumer_stops_alarming(rig, ledger):
    consumer = rig.consumer()
    consumer.external(rig.topic, retry=ONCE)(lambda event: 1 / 0)
    rig.send("a1")
    with running(consumer):
        rig.wait_for_offset(1)
    skipped = ledger.record(rig.topic, "k")
    publish(rig.settings)
    controls.seek(rig.name, topic=rig.topic, to="now")

    snapshot = collector.take_snapshot(rig.settings)
    assert (snapshot.consumers[0].lag, notices(snapshot)[0].kind) == (0, "seek")
    with DatabaseConnection.for_tool(rig.settings) as connection:
        assert TraceReader(connection.rows).trace(skipped).absent == {rig.name: "skipped"}
    assert {("no consumer", rig.name), ("dead letters", rig.name)} <= set(kinds(rig.settings))

    controls.remove(rig.name)
    snapshot = collector.take_snapshot(rig.settings)
    assert (snapshot.consumers, [it for it in problems(snapshot) if it.subject == rig.name]) == ([], [])
    assert [it for it in snapshot.processes if it.consumer] == []


def test_a_slow_handler_and_an_open_breaker_are_problems(rig):
    consumer = rig.consumer()

    @consumer.external(rig.topic, type="slow", timeout=0.5, retry=NEVER_SOON)
    def dawdle(event):
        time.sleep(0.3)

    consumer.external(rig.topic, type="down", breaker=2, retry=NEVER_SOON)(lambda event: 1 / 0)
    rig.send("a1", type="slow")
    rig.send("b1", "c1", type="down")
    with running(consumer):
        wait_until(lambda: {"slow handler", "breaker open"} <= dict(kinds(rig.settings)).keys())
        page = outbox_command(rig.settings, "status").stdout
    assert ("  slow  " in page, "  breaker open  " in page) == (True, True)


def test_it_says_which_relay_leads_and_when_each_was_last_alive(settings, kafka, spawn, sql):
    def states():
        return sorted(each.state for each in collector.take_snapshot(settings).processes)

    killed = spawn("relay", settings=changed(settings, lease_seconds=1))
    wait_until(lambda: states() == ["leading"])
    with running(Relay(settings)):
        wait_until(lambda: states() == ["leading", "standby"])
        assert f":{killed.pid}:" in collector.take_snapshot(settings).leader
        killed.end()
        age(sql, "processes", "seen_at", "1 minute", f"name LIKE '%:{killed.pid}:%'")
        wait_until(lambda: states() == ["leading", "replaced"])
    wait_until(lambda: states() == ["replaced", "stopped"])
    assert kinds(settings) == [("no relay", "relay")]


def test_an_old_transaction_is_named_without_its_query(settings):
    with psycopg.connect(settings.database_url, application_name="report\x1b[2J") as report:
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 'secret'")
        eager, pid = SnapshotTuning(listed_seconds=0), str(report.info.backend_pid)
        found = wait_until(lambda: (it := collector.take_snapshot(settings, eager).old_transaction).name == pid and it)
        page = wait_until(lambda: "vacuum" in (page := outbox_command(settings, "status").stdout) and page)
    assert (found.kind, found.application[:6]) == ("session", "report")
    assert ("secret" in page, "\x1b" in page) == (False, False)


def test_watching_prints_a_line_of_json_each_time(settings, ledger, spawn):
    watching = spawn("status", "--watch", "--json")
    wait_until(lambda: watching.log.endswith("\n"))
    ledger.record("orders", "k")
    wait_until(lambda: '"orders"' in watching.log and watching.log.endswith("\n"))
    first, *_, last = map(json.loads, watching.log.splitlines())
    assert (first["topics"], last["topics"][0]["backlog"]) == ([], 1)


def test_the_history_has_the_throughput_and_the_backlog_of_a_time_with_no_relay(settings, ledger, topics, sql):
    ledger.fill(topics.create(), 500)
    age(sql, "events", "recorded_at", "30 minutes")
    ages = [point.oldest_unsent_seconds for point in history(settings, timedelta(hours=1))]
    assert (ages[0], ages == sorted(ages), 1770 < ages[-1] < 2100) == (0, True, True)

    with running(Relay(settings)):
        wait_until(lambda: sql("SELECT sum(sent) FROM outbox.activity") == [(500,)])
    age(sql, "activity", "began_at", "2 minutes")
    points = history(settings, timedelta(hours=1))
    assert round(sum(point.sent for point in points) * 30) == 500
    assert points[-1].oldest_unsent_seconds == 0
