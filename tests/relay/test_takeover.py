"""One relay is active, and a standby takes over from it. These run the real command on default settings."""

import psycopg
import pytest

from outbox.db.connection import DatabaseConnection
from outbox.relay.reading import pending
from tests.relay.ledger import changed, unreachable_kafka
from tests.support.pgbouncer import pgbouncer
from tests.support.waiting import wait_until


@pytest.fixture
def pair(ledger, topics, spawn):
    """An active relay that is in the middle of a backlog, its standby, and the topic."""
    topic, active = topics.create(4), spawn("relay")
    wait_until(ledger.leader)
    standby = spawn("relay")
    wait_until(lambda: "Standing by" in standby.log)
    ledger.fill(topic, 60_000, keys=200)
    wait_until(lambda: ledger.count("sent"))
    return active, standby, topic


def leads(ledger, process):
    return f":{process.pid}:" in (ledger.leader() or "")


def test_a_standby_takes_over_within_ten_seconds_of_a_kill(ledger, topics, pair):
    active, standby, topic = pair
    active.end()
    wait_until(lambda: leads(ledger, standby), 10)
    ledger.drained()
    ledger.check(topics, topic)


def test_a_frozen_relay_is_replaced_within_ten_seconds_and_does_no_harm_on_resuming(ledger, topics, pair):
    active, standby, topic = pair
    active.freeze()
    wait_until(lambda: leads(ledger, standby), 10)
    ledger.fill(topic, 5000, keys=200)
    active.thaw()
    wait_until(lambda: "Standing by" in active.log)
    ledger.drained()
    assert leads(ledger, standby)
    assert ledger.count("sent") == 65_000
    ledger.check(topics, topic)


def test_sigterm_hands_over_before_the_lease_expires_and_duplicates_nothing(ledger, topics, pair):
    active, standby, topic = pair
    active.terminate()
    assert active.wait(30) == 0
    assert not leads(ledger, active)
    wait_until(lambda: leads(ledger, standby), 10)
    ledger.drained()
    assert len(ledger.check(topics, topic)) == 60_000


@pytest.mark.long
def test_sigterm_ends_a_relay_that_has_no_broker_and_marks_nothing(settings, ledger, spawn):
    ledger.fill("orders", 5)
    with unreachable_kafka(settings) as (_, cut_off):
        relay = spawn("relay", settings=cut_off)
        wait_until(lambda: ledger.stuck() == {"orders": "no broker answers"})
        relay.terminate()
        assert relay.wait(10) == 0
    assert (ledger.count("pending"), ledger.count("sent"), ledger.leader()) == (5, 0, None)


def test_behind_a_pooler_a_relay_that_freezes_between_two_messages_holds_no_lock(settings, ledger, monkeypatch):
    locks, execute = [], psycopg.Cursor.execute
    ledger.record("t", "k")
    with pgbouncer(settings.database_url) as url, DatabaseConnection(changed(settings, database_url=url)) as connection:

        def then_freeze(cursor, *arguments, **options):
            execute(cursor, *arguments, **options)
            if cursor.connection is connection.driver:
                locks.extend(ledger.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))
            return cursor

        monkeypatch.setattr(psycopg.Cursor, "execute", then_freeze)
        assert pending.discover(connection, 0)[:2] == (pending.last_stamp(connection), ["t"])
    assert locks == []
