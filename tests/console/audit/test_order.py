"""The audit reports first arrivals out of order, and nothing that the guarantees allow."""

import time
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Producer

import outbox
from outbox.console.audit import order
from outbox.console.audit.context import AuditTuning
from outbox.console.audit.run import audit
from outbox.relay import Relay
from tests.console.audit.test_audit import arrive, assert_clean, backdate, delete_records, found, mark_sent, message_of
from tests.relay.ledger import id_of
from tests.support.running import running
from tests.support.waiting import wait_until


@pytest.fixture
def topic(topics):
    return topics.create(2)


def together(ledger, topic, count, key="k"):
    with ledger.connect() as connection:
        return [str(outbox.record(connection, topic, b"x", key=key)) for _ in range(count)]


def reasons(report):
    assert report.verdict == "clean"
    return {each.reason: each.count for each in report.unchecked}


def test_a_swap_is_found_when_the_commits_cannot_have_overlapped(settings, ledger, topics, topic):
    hour_ago, now = ledger.record(topic, "a"), ledger.record(topic, "a")
    first, second = together(ledger, topic, 2)
    arrive(ledger, topics, topic, [now, hour_ago, second, first, second])
    backdate(ledger, timedelta(hours=1), [hour_ago], sent=False)
    ledger.edit_sent("UPDATE sent SET overtaken = true")
    report = audit(settings)
    assert found(report, "out_of_order") == [hour_ago, first]
    assert report.findings[1].detail == f"after {second}"


def test_a_swap_of_two_commits_that_the_relay_read_in_order_is_found(settings, ledger, topics):
    topic = topics.create()
    first, second = ledger.record(topic, "k"), ledger.record(topic, "k")
    topics.send(topic, [message_of(ledger, second)])
    with running(Relay(settings)):
        ledger.drained()
    assert found(audit(settings), "out_of_order") == [first]


def test_an_event_that_is_being_repaired_can_no_longer_be_cancelled(settings, ledger, topics, topic):
    event_id = ledger.record(topic, "k")
    arrive(ledger, topics, topic, [event_id])
    delete_records(topics, topic, 1)
    audit(settings, repair=True)
    with ledger.connect() as connection:
        assert (outbox.status(connection, event_id).state, outbox.cancel(connection, event_id)) == ("pending", False)


def test_overlapping_commits_are_a_finding_only_under_strict_order(settings, ledger, topics, topic):
    with running(Relay(settings)), ledger.connect() as slow:
        late = str(outbox.record(slow, topic, b"x", key="k"))
        slow.execute("SET CONSTRAINTS outbox.stamp_at_commit IMMEDIATE")  # as if its COMMIT had begun
        early = ledger.record(topic, "k")
        wait_until(lambda: ledger.is_sent(early))
        slow.commit()
        ledger.drained()
    assert [id_of(message) for message in topics.read(topic)] == [early, late]
    assert reasons(audit(settings)) == {order.MAY_OVERLAP: 1}
    assert found(audit(settings, strict_order=True), "out_of_order") == [late]


def test_what_the_guarantees_allow_is_in_order(settings, ledger, topics, topic):
    copied = together(ledger, topic, 3)
    run, next_run, delayed, undelayed = (ledger.record(topic, key) for key in "rrdd")
    with ledger.connect() as connection:
        keyless = [str(outbox.record(connection, topic, b"x")) for _ in range(2)]
    ledger.sql("""
        INSERT INTO {schema}.schedule_runs (name, scheduled_for, fired_at, event_id, skipped)
        SELECT 'r', recorded_at, recorded_at, id, 0 FROM {schema}.events WHERE key = 'r'""")
    ledger.sql("UPDATE {schema}.events SET due_at = recorded_at WHERE id = %s", [delayed])
    arrive(ledger, topics, topic, [*copied[:2], *copied, copied[0], next_run, run, undelayed, delayed, *keyless[::-1]])
    ledger.edit_sent("UPDATE sent SET overtaken = true WHERE event_id = %s", [delayed])
    theirs = [{"ce_id": f"theirs-{n}", "ce_source": "outbox", "ce_sequence": f"{n:019}"} for n in (900, 0)]
    topics.send(topic, [{"key": b"k", "value": b"x", "headers": each, "partition": 0} for each in theirs])
    assert_clean(audit(settings, strict_order=True))


def test_a_key_that_has_moved_to_another_partition_is_said_to_be_unchecked(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    topics.send(topic, [message_of(ledger, first) | {"partition": 1}])
    arrive(ledger, topics, topic, [second, first])
    assert reasons(audit(settings)) == {order.SPREAD: 1}


def test_a_key_in_two_partitions_is_unchecked_even_if_its_stamps_rise(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    arrive(ledger, topics, topic, [first])
    topics.send(topic, [message_of(ledger, second) | {"partition": 1}])
    mark_sent(ledger, {second: 0})
    ledger.edit_sent("UPDATE sent SET kafka_partition = 1 WHERE event_id = %s", [second])
    assert reasons(audit(settings)) == {order.SPREAD: 1}


def arrive_in(ledger, topics, topic, *arrivals):
    """Play a relay that sends each event to a partition, with a ce_movedfrom header or None."""
    ends = topics.ends(topic)
    for event_id, partition, moved_from in arrivals:
        message = message_of(ledger, event_id) | {"partition": partition}
        message["headers"] |= {"ce_movedfrom": moved_from} if moved_from else {}
        topics.send(topic, [message])
        mark_sent(ledger, {event_id: 0})
        change = "UPDATE sent SET kafka_partition = %s, kafka_offset = %s WHERE event_id = %s"
        ledger.edit_sent(change, [partition, ends[partition], event_id])
        ends[partition] += 1


def test_a_key_is_followed_through_added_partitions_and_back(settings, ledger, topics, topic):
    a, b, c, d, e = together(ledger, topic, 5)
    there, back = "1:2:2", "0:3:3"
    arrive_in(
        ledger, topics, topic, (a, 1, None), (b, 1, None), (a, 0, there), (c, 0, there), (d, 0, None), (e, 1, back)
    )
    assert_clean(audit(settings))


def test_a_swap_across_a_keys_move_is_found(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    arrive_in(ledger, topics, topic, (second, 1, None), (first, 0, "1:1:2"))
    assert found(audit(settings), "out_of_order") == [first]


def test_an_arrival_in_the_old_partition_past_its_stated_end_is_unchecked(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    arrive_in(ledger, topics, topic, (second, 1, None), (first, 0, "1:0:2"))
    assert reasons(audit(settings)) == {order.SPREAD: 1}


def test_a_copy_whose_first_arrival_was_removed_from_the_old_partition_is_no_swap(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    arrive_in(ledger, topics, topic, (first, 1, None), (second, 1, None), (first, 0, "1:2:2"))
    delete_records(topics, topic, 1, partition=1)
    assert reasons(audit(settings)) == {order.MAY_BE_COPIES: 1}


def test_an_aborted_copy_is_no_arrival_and_an_event_that_has_no_other_is_missing(settings, ledger, topics):
    topic = topics.create()
    lost, first, second = together(ledger, topic, 3)
    producer = Producer({"bootstrap.servers": topics.bootstrap_servers, "transactional.id": topic})
    producer.init_transactions(30)
    for ids, commits in [([lost, second], False), ([first, second], True), ([first], False)]:
        producer.begin_transaction()
        for event_id in ids:
            producer.produce(topic, **message_of(ledger, event_id))
        producer.flush(30)
        producer.commit_transaction(30) if commits else producer.abort_transaction(30)
    mark_sent(ledger, {first: 3, second: 4})
    assert_clean(audit(settings))
    mark_sent(ledger, {lost: 0})
    report = audit(settings, repair=True)
    assert (found(report, "missing"), report.repair.queued) == ([lost], 1)


def test_a_copy_under_another_key_is_not_a_first_arrival(settings, ledger, topics, topic):
    first, second = ledger.record(topic, "a"), ledger.record(topic, "b")
    arrive(ledger, topics, topic, [first, second])
    topics.send(topic, [message_of(ledger, first) | {"key": b"b"}])
    assert_clean(audit(settings, strict_order=True))


def test_since_does_not_take_a_copy_for_a_first_arrival(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    only_early = ledger.record(topic, "other")
    minute_ago = {"timestamp": int(time.time() - 60) * 1000}
    topics.send(topic, [message_of(ledger, each) | minute_ago for each in (only_early, first)])
    topics.send(topic, [message_of(ledger, each) for each in (second, first)])
    mark_sent(ledger, {second: 2, first: 3})
    since = datetime.now(UTC) - timedelta(seconds=30)
    report = audit(settings, since=since)
    assert_clean(report)
    assert report.messages == 2
    mark_sent(ledger, {only_early: 9})
    assert_clean(audit(settings, since=since))


def test_a_copy_whose_first_arrival_was_removed_is_not_out_of_order(settings, ledger, topics, topic):
    first, second = together(ledger, topic, 2)
    arrive(ledger, topics, topic, [first, second, first, second])
    delete_records(topics, topic, 1)
    assert reasons(audit(settings)) == {order.MAY_BE_COPIES: 1}


def test_an_interrupted_repair_leaves_no_key_half_queued(settings, ledger, topics, topic):
    arrive(ledger, topics, topic, [ledger.record(topic, key) for key in "ababab"])
    delete_records(topics, topic, 6)

    def interrupting(step):
        return nullcontext(lambda *_: step == "Queueing again" and 1 / 0)

    with pytest.raises(ZeroDivisionError):
        audit(settings, repair=True, bar=interrupting, tuning=AuditTuning(scratch_rows=2))
    assert ledger.sql("SELECT key FROM outbox.pending JOIN outbox.events ON id = event_id") == [(b"a",)] * 3
