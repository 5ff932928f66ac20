"""The audit against Kafka: what is missing, why, and its repair."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest
from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

import outbox
from outbox import migrations
from outbox.console.audit import kafka_reader
from outbox.console.audit.context import AuditTuning
from outbox.console.audit.run import audit
from outbox.relay import Relay
from tests.relay.ledger import Ledger, changed, id_of, unreachable_kafka
from tests.support.pgbouncer import pgbouncer
from tests.support.running import outbox_command, running


def publish(ledger):
    with running(Relay(ledger.settings)):
        ledger.drained()


def message_of(ledger, event_id):
    """What the relay would send."""
    [(key, stamp, time)] = ledger.sql(
        """SELECT key, stamp, recorded_at FROM {schema}.events
           JOIN (SELECT event_id, stamp FROM {schema}.pending UNION SELECT event_id, stamp FROM {schema}.sent) AS it
           ON event_id = id WHERE id = %s""",
        [event_id],
    )
    headers = {"ce_id": event_id, "ce_source": "outbox", "ce_sequence": f"{stamp:019}", "ce_time": time.isoformat()}
    return {"key": key, "value": b"x", "headers": headers, "partition": 0}


def mark_sent(ledger, offsets):
    for event_id, offset in offsets.items():
        ledger.edit_sent(
            """WITH moved AS (DELETE FROM {schema}.pending WHERE event_id = %s RETURNING event_id, stamp)
               INSERT INTO sent (event_id, stamp, kafka_partition, kafka_offset) SELECT *, 0, %s FROM moved""",
            [event_id, offset],
        )


def arrive(ledger, topics, topic, ids):
    """Play a relay that sends the events in this order to an empty topic, and marks each one's last copy."""
    topics.send(topic, [message_of(ledger, event_id) for event_id in ids])
    mark_sent(ledger, {event_id: offset for offset, event_id in enumerate(ids)})


def delete_records(topics, topic, before, partition=0):
    for answer in topics.admin.delete_records([TopicPartition(topic, partition, before)]).values():
        answer.result(30)


def backdate(ledger, age, ids, *, sent=True):
    ledger.sql("UPDATE {schema}.events SET recorded_at = recorded_at - %s WHERE id = ANY (%s::uuid[])", [age, ids])
    if sent:
        ledger.edit_sent("UPDATE sent SET sent_at = sent_at - %s WHERE event_id = ANY (%s::uuid[])", [age, ids])


def at_start(step, action):
    """A progress bar that acts when the audit begins that step."""

    def bar(label):
        if label == step:
            action()
        return nullcontext(lambda done, total: None)

    return bar


def found(report, kind):
    assert {name for name, count in report.counts.items() if count} <= {kind}
    return [finding.id for finding in report.findings]


def assert_clean(report):
    assert (report.verdict, report.findings, report.unchecked) == ("clean", [], [])


def pending(ledger):
    return [event_id for (event_id,) in ledger.sql("SELECT event_id::text FROM {schema}.pending ORDER BY stamp")]


def test_drill_deleted_records_are_found_and_clear_after_a_repair(settings, ledger, topics):
    topic, key = topics.create(), "[b]\x1b[2J"
    ids = [ledger.record(topic, each, b"secret") for each in ("a", key, "a", key)]
    publish(ledger)
    order = [id_of(message) for message in topics.read(topic)]
    lost = order[: max(order.index(ids[1]), order.index(ids[2])) + 1]
    delete_records(topics, topic, len(lost))

    result = outbox_command(settings, "audit", "--json", "--limit", "2", "--since", "1h")
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["counts"]["missing"]) == (1, "findings", len(lost))
    assert [finding["id"] for finding in report["findings"]] == lost[:2]
    assert report["repair"]["queued"] is None
    assert not pending(ledger)
    assert f"Reading {topic}" in result.stderr

    result = outbox_command(settings, "audit", "--repair")
    assert "deleted before retention was due" in result.stdout
    assert f"queued for the relay again: {len(lost)} of {len(lost)}" in result.stdout
    assert "[b]\\x1b[2J" in result.stdout
    assert "secret" not in result.stdout
    publish(ledger)
    again = [id_of(message) for message in topics.read(topic)]
    assert sorted(again) == sorted(ids)
    assert again.index(ids[0]) < again.index(ids[2])
    result = outbox_command(settings, "audit", "--strict-order")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "No findings.")


def test_a_deleted_or_recreated_topic_is_loss_unless_it_has_a_copy(settings, ledger, topics):
    topic, gone = topics.create(), "never-created"
    replaced, copied, beyond, elsewhere = (ledger.record(topic, key) for key in "abcd")
    deleted = ledger.record(gone, "a")
    topics.send(topic, [{"value": b"foreign", "headers": {"ce_sequence": "9" * 19}}] * 2 + [message_of(ledger, copied)])
    mark_sent(ledger, {replaced: 0, copied: 1, beyond: 3, elsewhere: 4, deleted: 0})
    ledger.edit_sent("UPDATE sent SET kafka_partition = 5 WHERE event_id = %s", [elsewhere])

    assert {finding.id: finding.detail.split(":")[0] for finding in audit(settings).findings} == {
        replaced: "another message has its offset",
        beyond: "the log ends before it",
        elsewhere: "no such partition",
        deleted: "the topic does not exist",
    }
    assert gone not in topics.admin.list_topics(timeout=30).topics


def test_retention_by_age_is_told_from_deletion(settings, ledger, topics):
    topic = topics.create(config={"retention.ms": "3600000"})
    old, backlogged, young, _ = ids = [ledger.record(topic, key) for key in "abcd"]
    arrive(ledger, topics, topic, ids)
    backdate(ledger, timedelta(hours=2), [old])
    backdate(ledger, timedelta(hours=2), [backlogged], sent=False)
    delete_records(topics, topic, 3)

    report = audit(settings)
    assert found(report, "missing") == [young]
    assert report.removed == {"retention": 1, "compaction": 0}
    assert [(each.count, each.failed) for each in report.unchecked] == [(1, False)]
    topics.alter(topic, {"retention.ms": "-1"})
    assert found(audit(settings), "missing") == ids[:3]


def test_retention_by_size_explains_only_a_partition_that_is_full(settings, ledger, topics):
    topic = topics.create(config={"retention.bytes": "100"})
    ids = [ledger.record(topic, key) for key in "abc"]
    arrive(ledger, topics, topic, ids)
    delete_records(topics, topic, 1)
    report = audit(settings)
    assert_clean(report)
    assert report.removed["retention"] == 1
    topics.alter(topic, {"retention.bytes": "100000"})
    assert found(audit(settings), "missing") == ids[:1]


def test_compaction_is_not_loss(settings, ledger, topics):
    """A transaction's marker leaves an offset with no message, as the cleaner would after its 15 s of sleep."""
    topic = topics.create(config={"cleanup.policy": "compact", "delete.retention.ms": "3600000"})
    followed, tombstoned, lost, superseded, newest = (ledger.record(topic, key) for key in "abcdd")
    producer = Producer({"bootstrap.servers": settings.bootstrap_servers, "transactional.id": topic, "log_level": 2})
    producer.init_transactions(30)
    producer.begin_transaction()
    for _ in range(3):
        producer.produce(topic, b"", b"aborted")
    producer.flush(30)
    mark_sent(ledger, {followed: 0})
    unreadable = audit(settings, timeout=1)
    assert unreadable.verdict == "incomplete"
    assert "transaction open" in unreadable.unchecked[0].reason
    producer.abort_transaction(30)
    topics.send(topic, [{"key": b"a", "value": None}, message_of(ledger, newest)])
    mark_sent(ledger, {tombstoned: 1, lost: 2, superseded: 99, newest: 5})
    backdate(ledger, timedelta(hours=2), [tombstoned])

    report = audit(settings)
    assert found(report, "missing") == [lost]
    assert report.removed == {"retention": 0, "compaction": 3}


def test_only_events_that_no_table_accounts_for_are_in_no_state(settings, ledger, topics):
    topic = topics.create()
    first, forgotten, third = (ledger.record(topic, "k") for _ in range(3))
    mark_sent(ledger, {first: 0, third: 1})
    delayed, undelayed = (ledger.record(topic, "d", delay=timedelta(days=1)) for _ in range(2))
    waiting, cancelled, discarded = (ledger.record(topic, key) for key in "kxy")
    with ledger.connect() as connection:
        assert outbox.cancel(connection, cancelled)
    ledger.sql("DELETE FROM {schema}.pending WHERE event_id IN (%s, %s)", [forgotten, discarded])
    ledger.sql("DELETE FROM {schema}.scheduled WHERE event_id = %s", [undelayed])
    ledger.sql(
        """INSERT INTO {schema}.held (event_id, stamp, size, topic, state, holds)
           VALUES (%s, 1, 1, %s, 'discarded', false)""",
        [discarded, topic],
    )

    report = audit(settings, repair=True, tuning=AuditTuning(table_rows=2, scratch_rows=2))
    assert {(each.kind, each.id) for each in report.findings} == {
        *(("no_state", each) for each in (forgotten, undelayed)),
        *(("missing", each) for each in (first, third)),
    }
    assert pending(ledger) == [waiting, first, forgotten, third]
    assert report.repair.keys == [{"topic": topic, "key": "k"}]
    assert {row[0] for row in ledger.sql("SELECT event_id::text FROM {schema}.scheduled")} == {delayed, undelayed}
    assert_clean(audit(settings))


@pytest.mark.parametrize("page", [1, 3, 100])
def test_since_finds_each_recent_event_in_no_state_once_whatever_its_id(settings, ledger, topics, page):
    tuning = AuditTuning(table_rows=page)
    topic, ids = topics.create(), [str(UUID(digit * 32)) for digit in "012345789abf"]
    lowest, old, sent, delayed, *rest = ids
    ledger.sql(
        "INSERT INTO {schema}.events (id, topic, type, source) SELECT unnest(%s::uuid[]), %s, 't', 'outbox'",
        [ids, topic],
    )
    arrive(ledger, topics, topic, [sent, *rest[::2]])
    ledger.sql("DELETE FROM {schema}.pending")
    backdate(ledger, timedelta(days=1), [old, delayed])
    ledger.sql("UPDATE {schema}.events SET due_at = now() WHERE id = %s", [delayed])

    recent = [lowest, delayed, *rest[1::2]]
    assert sorted(found(audit(settings, since=timedelta(hours=1), tuning=tuning), "no_state")) == recent
    assert sorted(found(audit(settings, tuning=tuning), "no_state")) == sorted([old, *recent])


def test_a_repair_names_the_keys_whose_later_events_are_ahead(settings, ledger, topics):
    topic = topics.create()
    lost = [ledger.record(topic, key) for key in ("sent", "pending", "held", "alone")]
    arrive(ledger, topics, topic, [*lost, ledger.record(topic, "sent")])
    delete_records(topics, topic, len(lost))
    ledger.record(topic, "held")
    ledger.sql(
        """WITH moved AS (DELETE FROM {schema}.pending RETURNING event_id, stamp, size, topic)
           INSERT INTO {schema}.held (event_id, stamp, size, topic, state, holds) SELECT *, 'dead', true FROM moved"""
    )
    ledger.record(topic, "pending")
    for report in (audit(settings), audit(settings, repair=True)):
        assert sorted(each["key"] for each in report.repair.keys) == ["held", "pending", "sent"]


def test_an_event_that_moves_during_the_audit_is_no_finding(settings, ledger, topics):
    topic = topics.create()
    pruned = ledger.record(topic, "a")
    mark_sent(ledger, {pruned: 0})
    ledger.record(topic, "b")
    ledger.sql("CREATE TABLE aside AS TABLE {schema}.pending; DELETE FROM {schema}.pending")

    def become_pending(*_):
        ledger.sql("WITH back AS (DELETE FROM aside RETURNING *) INSERT INTO {schema}.pending TABLE back")

    @contextmanager
    def moving(step):
        yield become_pending  # first called once the pending table has been copied
        if step == "Reading sent events":
            ledger.sql("DELETE FROM {schema}.sent_batches; DELETE FROM {schema}.events WHERE key = 'a'")

    report = audit(settings, bar=moving)
    assert_clean(report)
    assert report.sent_events == 1


def test_two_repairs_at_once_queue_each_event_once_and_in_order(settings, ledger, topics):
    topic = topics.create()
    ids = [ledger.record(topic, "k" * 100) for _ in range(12)]
    sizes = ledger.sql("SELECT DISTINCT size FROM {schema}.pending")
    mark_sent(ledger, {event_id: offset for offset, event_id in enumerate(ids[::2])})
    ledger.sql("DELETE FROM {schema}.pending")
    both_have_looked, tuning = (
        at_start("Queueing again", threading.Barrier(2, timeout=60).wait),
        AuditTuning(scratch_rows=2),
    )

    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda _: audit(settings, repair=True, bar=both_have_looked, tuning=tuning), range(2)))
    assert [report.repair.events for report in reports] == [12, 12]
    assert sum(report.repair.queued for report in reports) == 12
    assert pending(ledger) == ids
    assert ledger.sql("SELECT DISTINCT size FROM {schema}.pending") == sizes
    assert [report.repair.unordered_keys for report in reports] == [0, 0]


def test_the_work_of_a_mass_loss_grows_with_the_events_and_not_their_square(settings, ledger, topics, monkeypatch):
    topic, count, thousands_of_steps, connect = topics.create(), 4000, [], sqlite3.connect

    def counting(name):
        connection = connect(name)
        connection.set_progress_handler(lambda: thousands_of_steps.append(1), 1000)
        return connection

    ledger.fill(topic, count, keys=1000)
    publish(ledger)
    delete_records(topics, topic, count // 2)
    monkeypatch.setattr(sqlite3, "connect", counting)
    report = audit(settings, repair=True, limit=3, tuning=AuditTuning(table_rows=300))
    assert (report.sent_events, report.counts["missing"], report.repair.queued) == (count, count // 2, count // 2)
    assert len(report.findings) == 3
    assert len(thousands_of_steps) < count


def test_a_topic_is_read_in_pages_of_bounded_size_that_leave_nothing_out(settings, topics):
    tuning = AuditTuning(poll_messages=5, page_messages=50, page_bytes=10_000)
    topic = topics.create()
    topics.send(topic, [{"value": b"x"}] * 200 + [{"value": b"x" * 1000}] * 100)
    with closing(kafka_reader.KafkaReader(settings, 30, tuning)) as kafka:
        pages = list(kafka.read(topic, {0: range(300)}))
    assert [it.offset for page in pages for it in page] == list(range(300))
    assert max(map(len, pages)) <= 51
    assert max(sum(it.size for it in page) for page in pages) < 17_000


def test_an_unreachable_broker_is_never_a_clean_audit(settings):
    with unreachable_kafka(settings) as (_, cut_off):
        result = outbox_command(cut_off, "audit", "--timeout", "1")
    assert result.returncode == 2
    assert "No broker answers" in result.stdout
    assert "No findings" not in result.stdout


def test_nothing_is_repaired_where_retention_cannot_be_told_from_loss(settings, ledger, topics, monkeypatch):
    for topic in (topics.create(), topics.create()):
        arrive(ledger, topics, topic, [ledger.record(topic, key) for key in "abc"])
        delete_records(topics, topic, 3)

    def refuse(*_, **__):
        raise KafkaException(KafkaError(KafkaError.TOPIC_AUTHORIZATION_FAILED))

    monkeypatch.setattr("confluent_kafka.admin.AdminClient.describe_configs", refuse)
    report = audit(settings, repair=True, tuning=AuditTuning(scratch_rows=1))
    assert (report.verdict, report.repair.queued, pending(ledger)) == ("incomplete", 0, [])
    assert [each.failed for each in report.unchecked] == [True, True]


def test_a_time_that_would_check_nothing_is_refused(settings):
    with pytest.raises(outbox.OutboxError, match="not in the past"):
        audit(settings, since=datetime.now(UTC) + timedelta(hours=1))


def test_it_works_behind_pgbouncer_in_a_mixed_case_schema(empty_settings, topics):
    topic = topics.create()
    with pgbouncer(empty_settings.database_url) as pooled:
        settings = outbox.configure(**changed(empty_settings, database_url=pooled, schema="My Outbox").model_dump())
        migrations.migrate(settings)
        ledger = Ledger(settings)
        ids = [ledger.record(topic, "a") for _ in range(2)]
        arrive(ledger, topics, topic, ids)
        delete_records(topics, topic, 1)
        report = audit(settings, repair=True)
        assert found(report, "missing") == pending(ledger) == ids[:1]
        assert report.repair.keys == [{"topic": topic, "key": "a"}]
