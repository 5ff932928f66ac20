"""The relay sleeps when idle, wakes at once, and does not make busy writers notify."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest

import outbox
from outbox.relay import Relay
from outbox.relay.reading import pending, reader
from outbox.relay.tuning import Tuning
from tests.relay.ledger import changed
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.waiting import wait_until

LISTENERS = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query ~ '^\\s*WITH armed'"
LONG_SLEEP = Tuning(longest_sleep=3600)  # only a notification can wake the relay before a test gives up


def test_an_idle_relay_reads_nothing_until_a_commit_wakes_it(settings, ledger, topics, monkeypatch):
    passes, read = [], reader.Reader._read
    monkeypatch.setattr(reader.Reader, "_read", lambda self: passes.append(1) or read(self))
    topic = topics.create()
    with running(Relay(settings, tuning=LONG_SLEEP)):
        wait_until(ledger.is_asleep)
        before, expiry = len(passes), ledger.sql("SELECT expires_at FROM outbox.lease")
        wait_until(lambda: ledger.sql("SELECT expires_at FROM outbox.lease") != expiry)
        assert len(passes) == before
        event_id = ledger.record(topic, "a")
        wait_until(lambda: ledger.is_sent(event_id))


def test_a_commit_that_races_the_relay_falling_asleep_is_not_missed(settings, ledger, topics):
    tuning = Tuning(longest_sleep=3600, awake_for=0, sample_every=0)
    topic, pauses = topics.create(), random.Random(1)
    with running(Relay(settings, tuning=tuning)) as relay, ledger.connect() as connection:
        wait_until(ledger.is_asleep)
        for turn in range(1, 61):
            for _ in range(2):
                outbox.record(connection, topic, b"")
                time.sleep(pauses.uniform(0, 0.008))  # spreads the second commit over the steps of falling asleep
                connection.commit()
            wait_until(lambda turn=turn: relay.progress.sent == 2 * turn, 20)


def test_when_traffic_stops_the_relay_sleeps_without_waiting_for_a_sample(settings, ledger, topics, monkeypatch):
    writing, committing = threading.Lock(), pending.committing

    def between_commits(connection):
        with writing:
            return committing(connection)

    monkeypatch.setattr(pending, "committing", between_commits)
    with running(Relay(settings, tuning=Tuning(sample_every=3600))):
        wait_until(ledger.is_asleep)
        with writing:
            ledger.record(topics.create(), "a")
        ledger.drained()
        wait_until(ledger.is_asleep, 20)


def test_32_busy_writers_never_take_the_notify_lock(settings, ledger, topics):
    topic, stopped_at = topics.create(), []
    tuning = Tuning(clock=lambda: stopped_at[0] if stopped_at else time.monotonic())

    def write(key):
        with ledger.connect() as connection:
            for _ in range(25):
                outbox.record(connection, topic, b"", key=key)
                connection.commit()

    with running(Relay(settings, tuning=tuning)), ledger.connect(autocommit=True) as listener:
        wait_until(ledger.is_asleep)
        stopped_at.append(time.monotonic())  # so that a pause of the machine does not look like the end of the traffic
        ledger.record(topic, "first")
        ledger.drained()
        listener.execute("LISTEN outbox")
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(write, range(32)))
        ledger.sql("NOTIFY outbox, 'the end'")
        assert [heard.payload for heard in listener.notifies(timeout=30, stop_after=1)] == ["the end"]
        ledger.drained()
    assert ledger.count("sent") == 801


def test_a_killed_relay_does_not_leave_writers_notifying(ledger, spawn):
    relay = spawn("relay")
    wait_until(ledger.is_asleep)
    relay.end()
    wait_until(lambda: not ledger.is_asleep(), 10)


def test_a_sleeping_relay_notices_a_lost_connection_and_listens_again(settings, ledger, topics):
    topic = topics.create()
    with running(Relay(settings, tuning=LONG_SLEEP)):
        wait_until(ledger.is_asleep)
        [(old,)] = wait_until(lambda: ledger.sql(LISTENERS))
        ledger.sql("SELECT pg_terminate_backend(%s)", [old])
        ledger.record(topic, "a")
        ledger.drained()
        wait_until(lambda: ledger.sql(LISTENERS) not in ([], [(old,)]) and ledger.is_asleep())
        ledger.record(topic, "a")
        ledger.drained()
    assert len(ledger.check(topics, topic)) == 2


@pytest.mark.parametrize("round_robin", [True, False])
def test_behind_a_pooler_no_shared_session_is_left_listening(settings, caplog, round_robin):
    caplog.set_level("INFO", "outbox")
    with pgbouncer(settings.database_url, round_robin=round_robin) as url, ExitStack() as stack:
        with running(Relay(changed(settings, database_url=url))):
            wait_until(lambda: "It polls instead" in caplog.text)
        # Each stays in its transaction, so together they get every session of the pool.
        clients = (stack.enter_context(psycopg.connect(url)) for _ in range(15))
        assert [row for each in clients for row in each.execute("SELECT pg_listening_channels()")] == []


def test_behind_a_pooler_in_session_mode_a_commit_still_wakes_the_relay(settings, ledger, topics):
    pooler = pgbouncer(settings.database_url, "session")
    with pooler as url, running(Relay(changed(settings, database_url=url), tuning=LONG_SLEEP)):
        wait_until(ledger.is_asleep)
        event_id = ledger.record(topics.create(), "a")
        wait_until(lambda: ledger.is_sent(event_id))


def test_no_event_waits_for_the_producer_to_stop_lingering(settings, ledger, topics):
    """A page of these is several batches, and each must wait until the one before it has been confirmed."""
    topic = topics.create(1)
    ledger.fill(topic, 3000, size=1000)
    with running(Relay(changed(settings, kafka={"linger.ms": 200_000}))):
        ledger.drained()
        ledger.record(topic, "k")
        ledger.drained()
    assert len(ledger.check(topics, topic)) == 3001
