"""A process that has lost its partition may still be in a handler, or frozen with a claim."""

import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import psycopg

from outbox.consumers.tuning import Tuning
from tests.consumers.intake.test_groups_and_outages import owners, send_to_both_partitions
from tests.consumers.rig import ONCE, distinct_keys, message, write, writer
from tests.support.running import running
from tests.support.waiting import wait_until

BLOCKED_CLAIMS = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'transactionid' AND datname = current_database()"


@contextmanager
def frozen_owner(rig, event_id):
    rig.sql("INSERT INTO outbox.partition_owners VALUES (%s, %s, 0, 'frozen')", rig.name, rig.topic)
    with psycopg.connect(rig.settings.database_url) as connection:
        connection.execute(
            "INSERT INTO outbox.processed_events VALUES (now(), now(), %s, %s, 'test')", (event_id, rig.name)
        )
        yield
        connection.rollback()


def test_its_failure_does_not_make_a_dead_letter_of_what_the_new_owner_handles(rig):
    rig.topic, fail, started = rig.topics.create(2), threading.Event(), []

    def slow_failure(event):
        started.append(event)
        fail.wait(60)
        raise ConnectionError

    former = writer(rig, slow_failure, retry=ONCE)
    send_to_both_partitions(rig, "a1", "a2")
    with running(former):
        wait_until(lambda: len(started) == 2)
        with running(writer(rig)):
            wait_until(lambda: rig.sql(BLOCKED_CLAIMS))
            fail.set()
            rig.wait_for_offset(4)
    assert [name[:2] for name in rig.effects()] == ["a1", "a2"]
    assert former.counts.dead == len(rig.letters()) == 1  # on the partition that it kept


def test_a_process_that_has_not_yet_heard_of_its_eviction_stores_no_failure(rig):
    calls = []

    def evicted_then_fails(event):
        calls.append(event.attempt)
        if len(calls) == 1:
            rig.sql("UPDATE outbox.partition_owners SET owner = 'another'")
            raise ConnectionError

    rig.send("a1")
    with running(writer(rig, evicted_then_fails, retry=ONCE)):
        rig.wait_for_offset(1)
    assert (calls, rig.letters()) == ([1, 1], [])


def test_a_key_does_not_pass_its_call_even_once_that_events_deadline_has(rig):
    rig.topic, finish, started = rig.topics.create(2), threading.Event(), []
    with running(writer(rig, lambda event: (started.append(event), finish.wait(60)))):
        wait_until(lambda: owners(rig) == (1, 2))
        deadline = datetime.now(UTC) + timedelta(seconds=4)
        rig.send_raw(*(message(f"a1-{n}", f"a-{n}", deadline=deadline.isoformat()) | {"partition": n} for n in (0, 1)))
        send_to_both_partitions(rig, "a2")
        wait_until(lambda: len(started) == 2 and datetime.now(UTC) > deadline)
        with running(writer(rig)):
            wait_until(lambda: rig.sql(BLOCKED_CLAIMS) or rig.effects())
            finish.set()
            rig.wait_for_offset(4)
    assert sorted(rig.effects(), key=lambda name: name[-1]) == ["a1-0", "a2-0", "a1-1", "a2-1"]
    assert not rig.letters("expired")


def test_its_claim_holds_one_key_and_is_not_taken_for_a_crash(rig):
    rig.send_raw(message("a1", "a", id="claimed"))
    with frozen_owner(rig, "claimed"):
        for number, name in enumerate(distinct_keys(4), 1):
            rig.send(name)
            with running(writer(rig)):
                rig.wait_for_effects(number)
        assert not rig.letters()
        assert not rig.count("unfinished_calls")


def test_its_claim_does_not_hold_the_rest_of_a_batch(rig):
    consumer = rig.consumer()
    consumer.batch(rig.topic)(lambda events, session: [write(session, event.data) for event in events])
    rig.send_raw(message("a1", "a", id="claimed"))
    rig.send(*distinct_keys(50))
    with frozen_owner(rig, "claimed"), running(consumer):
        assert sorted(rig.wait_for_effects(50)) == sorted(distinct_keys(50))


def test_a_process_whose_positions_another_keeps_taking_joins_its_group_again(rig):
    def members():
        group = rig.topics.admin.describe_consumer_groups([rig.name])[rig.name].result(30)
        return {member.member_id for member in group.members}

    def contest():
        rig.sql("UPDATE outbox.positions SET owner = 'another'")
        rig.send("b1")  # so that there is a position to write

    with running(writer(rig), tuning=Tuning(save_seconds=0.05)):
        rig.send("a1")
        rig.wait_for_offset(1)
        before = members()
        wait_until(lambda: contest() or not members() & before)
        rig.send("a2")
        wait_until(lambda: rig.effects("a") == ["a1", "a2"])
