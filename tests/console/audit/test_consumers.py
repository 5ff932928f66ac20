"""The audit against real consumers, and a whole system under load."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

import outbox
from outbox.console.audit import consumer_check
from outbox.console.audit.report import Rewind
from outbox.console.audit.run import audit
from outbox.consumers import Consumer, PermanentError, dead_letters
from outbox.db.connection import DatabaseConnection
from outbox.maintenance import pruner, retention
from outbox.relay import Relay
from tests.console.audit.test_audit import assert_clean, backdate, delete_records, found, publish
from tests.consumers.rig import QUICK, message
from tests.support.operating import consumer_snapshot, move_group, set_position
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def consumer_of(rig, *types, name=None):
    consumer = Consumer(name or rig.name)
    for type in types:

        @consumer.handler(rig.topic, type=type)
        def handle(event, session):
            if event.data == "bad":
                raise PermanentError

    return consumer


def move_offset(rig, offset):
    """Both the group's and the stored one, so that the consumer does not go back by itself."""
    move_group(rig, offset)
    set_position(rig, offset)


def consume(rig, count, *types):
    """Run until that many events are processed. Stopping commits the offset."""
    with running(consumer_of(rig, *types)):
        wait_until(lambda: rig.count("processed_events") >= count)


def test_skipped_messages_are_found_and_clear_after_the_fix_that_is_named(settings, rig):
    rig.send("a1", type="wanted")
    consume(rig, 1, "wanted")
    ours = message("x", "b", type="wanted")
    rig.send_raw(message("x", type="unmatched"), ours, ours, {"value": b"1", "headers": {"ce_type": "wanted"}})
    move_offset(rig, 5)
    rig.send("c1", type="wanted")

    report = audit(settings)
    assert found(report, "passed") == [ours["headers"]["ce_id"], f"{rig.topic}/0/4"]
    assert report.rewinds == [Rewind(rig.name, rig.topic, 0, 2)]
    assert f"--topic {rig.topic} --partition 0 --to 2\n" in outbox_command(settings, "audit").stdout
    move_group(rig, 2)
    consume(rig, 4, "wanted")
    assert_clean(audit(settings))


def test_an_id_or_source_of_any_text_is_looked_up_as_it_is(settings, rig, sql):
    names = ["NULL", "null", 'a"b', "a\\n", "\\", "{a,b}", " a ", "'%s", "a\nb", "é"]
    rig.send_raw(*({"value": b"1", "headers": {"ce_id": it, "ce_source": it, "ce_type": "wanted"}} for it in names))
    consume(rig, len(names), "wanted")
    assert_clean(audit(settings))
    sql("DELETE FROM outbox.processed_events WHERE event_id <> 'NULL'")
    report = audit(settings)
    assert (report.counts["passed"], found(report, "passed")[:7]) == (len(names) - 1, names[1:8])


def test_what_a_consumer_may_pass_is_no_finding(settings, rig, sql):
    lapsed = (datetime.now(UTC) - timedelta(hours=1)).isoformat()
    rig.send("later1", type="added")
    rig.send("expired1", type="first", deadline=lapsed)
    discarded, _ = sent = [message("bad", key, type="first") for key in "xy"]
    rig.send_raw(*sent)
    rig.send("y1", "a1", "a2", type="first")
    with running(consumer_of(rig, "first")):
        rig.wait_for_letters(2)
        rig.wait_for_offset(7)
    dead_letters.discard(ids=[discarded["headers"]["ce_id"]])
    assert_clean(audit(settings))

    rig.send("later2", type="added")
    consume(rig, 3, "first", "added")
    report = audit(settings)
    assert report.verdict == "clean"
    assert [(each.reason, each.count) for each in report.unchecked] == [(consumer_check.OLDER_THAN_HANDLER, 1)]

    # It is older than its handler too, but that had processed an earlier message.
    [(lost,)] = sql(
        """DELETE FROM outbox.processed_events
           WHERE ctid = (SELECT ctid FROM outbox.processed_events ORDER BY processed_at OFFSET 1 LIMIT 1)
           RETURNING event_id"""
    )
    assert found(audit(settings), "passed") == [lost]
    sql("UPDATE outbox.consumers SET pruned_up_to = now()")
    report = audit(settings)
    assert report.verdict == "clean"
    assert [(each.reason, each.count) for each in report.unchecked] == [(consumer_check.PRUNED, 2)]


def test_retention_ahead_of_a_consumer_is_a_finding_that_a_repair_mends(settings, rig, ledger, topics):
    topics.alter(rig.topic, {"retention.ms": "3600000"})
    ids = [ledger.record(rig.topic, "k", 1, type="wanted")]
    publish(ledger)
    consume(rig, 1, "wanted")
    ids += [ledger.record(rig.topic, "k", 1, type=type) for type in ("wanted", "unmatched")]
    publish(ledger)
    rig.send("foreign1", "foreign2", type="wanted")
    backdate(ledger, timedelta(hours=2), ids)
    delete_records(topics, rig.topic, 5)

    report = audit(settings, repair=True)
    assert found(report, "removed_unhandled") == [ids[1], None]
    assert (report.counts["removed_unhandled"], report.removed["retention"], report.repair.queued) == (3, 3, 1)
    publish(ledger)
    consume(rig, 2, "wanted")
    assert found(audit(settings, repair=True), "removed_unhandled") == [None]  # the other producer's are still gone
    [incident] = consumer_snapshot(rig).incidents
    assert outbox_command(settings, "status", "--dismiss", incident.id).returncode == 0
    assert_clean(audit(settings))


@pytest.mark.long
def test_a_healthy_system_under_load_has_no_findings(settings, rig, ledger, topics):
    """Writers, delays, cancellations, retries, replays, takeovers, rebalances and pruning, all during the audits."""
    topic, stop, failed = topics.create(3), threading.Event(), set()

    def consumer():
        made = Consumer(rig.name)

        @made.handler(topic, type="wanted", retry=QUICK)
        def handle(event, session):
            if event.data % 20 < 2 and event.id not in failed:
                failed.add(event.id)
                raise (RuntimeError, PermanentError)[event.data % 20]

        return made

    def write(seed):
        chance = random.Random(seed)
        with ledger.connect() as connection:
            for number in itertools.takewhile(lambda _: not stop.wait(0.005), range(100_000)):
                timing = chance.choice(
                    [{}, {}, {"delay": timedelta(seconds=0.05)}, {"deadline": timedelta(seconds=0.1)}]
                )
                kind, key = chance.choice(["wanted", "wanted", "unmatched"]), chance.randrange(30)
                ids = [outbox.record(connection, topic, number, key=key, type=kind, **timing) for _ in range(2)]
                connection.commit()
                if number % 10 == 5:
                    outbox.cancel(connection, ids[0])
                    connection.commit()

    def tend():
        brief = timedelta(seconds=2)
        hasty = settings.model_copy(update=dict.fromkeys(("keep_sent", "keep_processed", "keep_abandoned"), brief))
        with DatabaseConnection(settings) as connection:
            while not stop.wait(0.2):
                dead_letters.replay(all=True)
                list(
                    pruner.prune(
                        connection.rows, retention.everything(connection.rows, hasty) + retention.own(rig.name, hasty)
                    )
                )

    def audit_until(condition):
        wait_until(lambda: reports.append(audit(settings)) or reports[-1].verdict != "clean" or condition())
        assert (reports[-1].verdict, reports[-1].findings) == ("clean", [])

    def committed():
        return sum(offset or 0 for offset in topics.committed(rig.name, topic))

    reports = []
    with ThreadPoolExecutor(4) as pool, running(consumer()):
        work = [pool.submit(tend), *(pool.submit(write, seed) for seed in range(3))]
        try:
            with running(Relay(settings)):
                audit_until(lambda: committed() > 300)
            with running(Relay(settings)), running(consumer()):
                before = committed()
                audit_until(lambda: committed() > before + 1000 and ledger.count("consumers", "isfinite(pruned_up_to)"))
        finally:
            stop.set()
        for each in work:
            each.result()
    assert failed
    assert max(report.sent_events for report in reports) > 100


def test_offsets_that_were_skipped_on_purpose_are_not_findings(settings, rig):
    rig.send("a1", type="wanted")
    consume(rig, 1, "wanted")
    *_, passed = rig.send("a2", "a3", "a4", type="wanted")
    move_offset(rig, 4)
    rig.sql("UPDATE outbox.positions SET skipped = '{[1,3)}'")
    assert found(audit(settings), "passed") == [passed["headers"]["ce_id"]]
