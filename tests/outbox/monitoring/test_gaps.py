"""A real consumer meets a gap. Status shows it before and after, and the fix that it names clears it."""

import shlex

from outbox.console.audit import consumer_check
from outbox.console.audit.run import audit
from outbox.monitoring.collector import take_snapshot
from outbox.monitoring.problems import problems
from outbox.relay import Relay
from tests.console.audit.test_audit import assert_clean, delete_records, publish
from tests.consumers.rig import write
from tests.outbox.monitoring.test_incidents import losses
from tests.relay.ledger import changed
from tests.support.operating import age, consumer_snapshot
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def consuming(rig, type=None, **arguments):
    consumer = rig.consumer()
    consumer.handler(rig.topic, type=type)(lambda event, session: write(session, event.data))
    return running(consumer, **arguments)


def consume(rig, offset, type=None, **arguments):
    with consuming(rig, type, **arguments):
        rig.wait_for_offset(offset)


def record(rig, ledger, numbers):
    for number in numbers:
        ledger.record(rig.topic, "k", number)
    publish(ledger)


def recorded_incident(rig):
    return wait_until(lambda: next((it for it in problems(take_snapshot(rig.settings)) if it.incident), None))


def test_a_retention_gap_fails_status_from_before_the_consumer_meets_it_until_it_is_repaired(rig, ledger):
    record(rig, ledger, range(2))
    consume(rig, 2)
    record(rig, ledger, range(2, 6))
    delete_records(rig.topics, rig.topic, 6)
    assert losses(rig) == (0, [("removed", 2, 5, None)])

    with consuming(rig), running(Relay(rig.settings)):
        assert "offsets 2 to 5" in recorded_incident(rig).text
        assert outbox_command(rig.settings, "status").returncode == 1
        assert audit(rig.settings, repair=True).repair.incidents_closed == 1
        assert rig.wait_for_effects(6) == list("012345")
        assert outbox_command(rig.settings, "status").returncode == 0
    assert_clean(audit(rig.settings))


def test_a_topic_that_is_made_again_never_looks_caught_up_and_a_repair_closes_it(rig, ledger):
    record(rig, ledger, range(2))
    consume(rig, 2)
    record(rig, ledger, [2])
    rig.topics.admin.delete_topics([rig.topic])[rig.topic].result(30)
    wait_until(lambda: losses(rig) == (0, [("log truncated", 0, 1, None)]))
    rig.topics.create(name=rig.topic)
    record(rig, ledger, [3, 4])  # so the new log ends exactly at the position
    wait_until(lambda: losses(rig) == (2, [("topic recreated", 0, 1, None)]))

    with consuming(rig), running(Relay(rig.settings)):
        assert recorded_incident(rig).kind == "topic recreated"
        assert audit(rig.settings, repair=True).repair.incidents_closed == 1
        rig.wait_for_offset(5)
    assert (sorted(rig.effects()), losses(rig)) == (list("01234"), (0, []))


def test_a_database_that_has_lost_its_position_shows_a_lag_and_then_only_a_note(rig):
    rig.send("a1", "a2", "a3")
    consume(rig, 3)
    rig.sql("TRUNCATE outbox.positions, outbox.processed_events, effects")  # as a restore of an earlier backup would
    assert losses(rig) == (3, [])
    assert_clean(audit(rig.settings))

    with consuming(rig):
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
    it = consumer_snapshot(rig)
    assert (it.lag, it.open_incidents, [each.kind for each in it.incidents]) == (0, 0, ["group ahead"])


def test_a_type_is_listed_while_it_is_passed_over_and_the_printed_command_fetches_what_was_missed(rig):
    rig.send("a1", type="order.placed")
    rig.send("b1", "b2", type="order.paid")
    consume(rig, 3, "order.placed")
    assert [(it.type, it.events) for it in consumer_snapshot(rig).unhandled_types] == [("order.paid", 2)]
    age(rig.sql, "unhandled_types", "first_event_at", "2 days")

    with consuming(rig, "order.*"):
        problem = recorded_incident(rig)
    assert (problem.kind, consumer_snapshot(rig).unhandled_types) == ("type missed", [])
    command = shlex.split(problem.fix.split("`")[1])
    assert outbox_command(rig.settings, *command[1:], "--yes").returncode == 0
    with consuming(rig, "order.*"):
        assert rig.wait_for_effects(3) == ["a1", "b1", "b2"]
    assert consumer_snapshot(rig).open_incidents == 0


def test_the_audit_finds_nothing_passed_whether_or_not_the_id_header_was_ignored(rig):
    ignoring = changed(rig.settings, ignore_id_header=[rig.topic])
    rig.send_raw({"value": b"1", "headers": {"id": "first"}})
    consume(rig, 1)
    rig.send_raw(*({"value": value, "headers": {"id": "customer"}} for value in (b"2", b"3")))
    consume(rig, 3, settings=ignoring)
    assert_clean(audit(rig.settings))
    report = audit(ignoring)
    assert (report.findings, [(it.reason, it.count) for it in report.unchecked]) == ([], [(consumer_check.BY_ID, 1)])

    rig.sql("DELETE FROM outbox.processed_events WHERE event_id LIKE '%/0/2'")
    assert [it.offset for it in audit(ignoring).findings] == [2]
