"""True means never published. False leaves a request for the consumers."""

import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psycopg
import pytest

import outbox
from outbox.consumers import Event, RetryLater, RetryPolicy
from outbox.relay import Relay
from outbox.relay.tuning import Tuning
from tests.consumers.processing.test_retries import register
from tests.consumers.rig import write
from tests.relay.ledger import id_of
from tests.support.running import running
from tests.support.timed import cancel, publish, status
from tests.support.waiting import wait_until

QUEUES = {"pending": {}, "scheduled": {"delay": timedelta(0)}}


@pytest.mark.parametrize("queue", QUEUES)
@pytest.mark.parametrize("how", ["plain", "recorded in a savepoint", "constraints immediate"])
def test_it_works_in_the_transaction_that_recorded_the_event(settings, ledger, topics, queue, how):
    topic = topics.create()
    with running(Relay(settings)), ledger.connect() as connection:
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE" if how == "constraints immediate" else "SELECT")
        connection.execute("SAVEPOINT inner_work" if how == "recorded in a savepoint" else "SELECT")
        first, gone, last = (outbox.record(connection, topic, n, key="k", **QUEUES[queue]) for n in range(3))
        other = ledger.record(topic, "other")
        wait_until(lambda: ledger.is_sent(other))
        assert outbox.cancel(connection, gone) is True
        assert outbox.status(connection, gone).state == "cancelled"
        connection.commit()
        wait_until(lambda: ledger.is_sent(last))
    assert list(map(id_of, topics.read(topic))) == [other, str(first), str(last)]


@pytest.mark.parametrize("queue", QUEUES)
def test_it_commits_and_rolls_back_with_its_transaction(settings, ledger, topics, queue):
    topic = topics.create()
    kept, gone = (ledger.record(topic, "k", **QUEUES[queue]) for _ in range(2))
    with ledger.connect() as connection:
        own = outbox.record(connection, topic, 1, key="k", **QUEUES[queue])
        with connection.transaction():
            assert [outbox.cancel(connection, each) for each in (kept, own)] == [True, True]
            raise psycopg.Rollback
        assert outbox.cancel(connection, gone) is True
    publish(settings)
    assert list(map(id_of, topics.read(topic))) == [kept, str(own)]
    assert (cancel(ledger, gone), status(ledger, gone).state) == (True, "cancelled")
    assert not status(ledger, kept).cancel_requested


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_open_cancellation_holds_only_its_key_and_in_order(settings, ledger, topics, ending):
    topic = topics.create()
    doubtful, behind, other = (ledger.record(topic, key) for key in ("k", "k", "other"))
    with ledger.connect() as connection:
        assert outbox.cancel(connection, doubtful) is True
        with running(Relay(settings)):
            wait_until(lambda: ledger.is_sent(other))
            last, later = ledger.record(topic, "k"), ledger.record(topic, "other")
            wait_until(lambda: ledger.is_sent(later))
            assert not ledger.is_sent(behind)
            getattr(connection, ending)()
            wait_until(lambda: ledger.is_sent(last))
    if ending == "commit":
        ledger.forget(topic, "k", doubtful)
    ledger.check(topics, topic)


def test_an_open_cancellation_does_not_delay_other_due_events(settings, ledger, topics):
    topic = topics.create()
    locked, free = (ledger.record(topic, key, delay=timedelta(0)) for key in "ab")
    with ledger.connect() as connection:
        assert outbox.cancel(connection, locked) is True
        with running(Relay(settings)):
            wait_until(lambda: ledger.is_sent(free))
            connection.rollback()
            wait_until(lambda: ledger.is_sent(locked))


def test_an_open_cancellation_with_a_long_backlog_behind_it_starves_no_other_key(settings, ledger, topics):
    topic = topics.create()
    ledger.fill(topic, 20_000, keys=1)
    other = ledger.record(topic, "other")
    with ledger.connect() as connection:
        assert outbox.cancel(connection, ledger.committed[topic][b"k0"][0]) is True
        with running(Relay(settings, tuning=Tuning(check_cancellations_every=0))):
            wait_until(lambda: ledger.is_sent(other))
            connection.rollback()
            ledger.drained()
    ledger.check(topics, topic)


def test_it_promises_nothing_for_a_held_event_which_an_earlier_relay_may_have_sent(settings, ledger, topics):
    topic = topics.create(config={"max.message.bytes": "2048"})
    dead, waiting = ledger.record(topic, "k", bytes(5000)), ledger.record(topic, "k")
    publish(settings)
    assert [cancel(ledger, each) for each in (dead, waiting)] == [False, False]
    assert [status(ledger, each).state for each in (dead, waiting)] == ["dead", "held"]
    assert "too large" in status(ledger, dead).error


def test_the_request_stands_for_an_event_that_the_snapshot_does_not_show(ledger):
    with ledger.connect() as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT")
        event_id = ledger.record("t", "k")
        assert outbox.cancel(connection, event_id) is False
    assert status(ledger, event_id).cancel_requested


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_it_is_too_late_once_published_whatever_the_snapshot_shows(settings, ledger, topics, isolation):
    event_id = ledger.record(topics.create(), "k")
    with ledger.connect() as connection:
        connection.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}; SELECT FROM outbox.pending")
        publish(settings)
        assert outbox.cancel(connection, event_id) is False
    found = status(ledger, event_id)
    assert (found.state, found.cancel_requested) == ("sent", True)


def test_it_is_too_late_for_an_event_that_a_killed_relay_sent_and_did_not_mark(ledger, topics, spawn):
    topic, relay = topics.create(), spawn("relay")
    wait_until(ledger.leader)
    with ledger.connect() as blocker:
        blocker.execute("LOCK outbox.sent_batches IN SHARE MODE")
        event_id = ledger.record(topic, "k")
        wait_until(lambda: topics.read(topic))
        relay.end()
        ledger.sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE NOT granted")
    assert (status(ledger, event_id).state, cancel(ledger, event_id)) == ("pending", False)


def test_an_unknown_event_is_not_cancelled(ledger):
    assert cancel(ledger, uuid.uuid4()) is False
    with pytest.raises(outbox.UnknownEventError, match="not an event's id"):
        cancel(ledger, None)


@pytest.mark.long
def test_it_never_lies_when_it_races_relays_that_are_killed(settings, ledger, topics, spawn):
    topic, brisk, stop = topics.create(3), settings.model_copy(update={"lease_seconds": 1}), threading.Event()

    def race(key):
        chance, answers = random.Random(key), []
        with ledger.connect() as connection:
            while not stop.is_set():
                event_id = str(outbox.record(connection, topic, 1, key=key))
                connection.commit()
                time.sleep(chance.choice([0, 0, 0.002]))
                withdrawn = outbox.cancel(connection, event_id)
                time.sleep(chance.choice([0, 0.005]))
                undone = chance.random() < 0.3
                connection.rollback() if undone else connection.commit()
                answers.append(withdrawn)
                if undone or not withdrawn:
                    ledger.committed[topic][key.encode()].append(event_id)
        return answers

    with ThreadPoolExecutor(4) as pool:
        racers = [pool.submit(race, key) for key in "abcd"]
        try:
            for _ in range(3):
                before, relay = ledger.count("cancellations", "NOT withdrawn"), spawn("relay", settings=brisk)
                wait_until(lambda before=before: ledger.count("cancellations", "NOT withdrawn") > before + 50)
                relay.end()
        finally:
            stop.set()
    assert {answer for racer in racers for answer in racer.result()} == {True, False}
    publish(brisk)
    ledger.check(topics, topic)


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_consumers_pass_over_a_published_event_before_its_next_attempt(settings, ledger, rig, kind):
    def check(event):
        if event.data == "retrying":
            assert cancel(ledger, event.id) is False
            raise ConnectionError

    consumer = rig.consumer()
    register(consumer, kind, rig, check, retry=RetryPolicy(initial=0.05))
    fresh, retrying, _ = (ledger.record(rig.topic, "k", name) for name in ("fresh", "retrying", "last"))
    publish(settings)
    assert cancel(ledger, fresh) is False
    with running(consumer):
        rig.wait_for_effects(1)
        rig.wait_for_offset(3)
    outcomes = [status(ledger, each).consumers[rig.name].outcome for each in (fresh, retrying)]
    assert (rig.effects(), outcomes, consumer.counts.cancelled) == (["last"], ["cancelled"] * 2, 2)
    assert not rig.count("parked")


def test_a_cancelled_event_does_not_use_up_its_business_id(settings, ledger, rig):
    consumer = rig.consumer()
    consumer.handler(rig.topic, dedup_by=lambda event: 7)(lambda event, session: write(session, event.data))
    first, _ = (ledger.record(rig.topic, "k", name) for name in ("first", "second"))
    publish(settings)
    cancel(ledger, first)
    with running(consumer):
        rig.wait_for_offset(2)
    assert rig.effects() == ["second"]


def test_a_running_handler_sees_the_request_and_can_roll_back(settings, ledger, rig):
    consumer, asked_before = rig.consumer(), []

    @consumer.handler(rig.topic)
    def long_work(event, session):
        write(session, "half done")
        asked_before.append(event.cancel_requested())
        wait_until(event.cancel_requested)
        raise RetryLater(0)

    event_id = ledger.record(rig.topic, "k")
    publish(settings)
    with running(consumer):
        wait_until(lambda: asked_before)
        cancel(ledger, event_id)
        wait_until(lambda: consumer.counts.cancelled)
    assert (asked_before, rig.effects()) == ([False], [])


def test_a_cancelled_event_need_not_decode(settings, ledger, rig):
    consumer = rig.consumer()

    @consumer.handler(rig.topic)
    def handle(event: Event[int], session):
        write(session, event.data)

    mistake, _ = (ledger.record(rig.topic, "k", data) for data in ("not a number", 2))
    publish(settings)
    cancel(ledger, mistake)
    with running(consumer):
        rig.wait_for_offset(2)
    assert (rig.effects(), rig.letters()) == (["2"], [])
