"""On a new server the sequences have started again, or gone back, and nobody has to repair them."""

import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import outbox
from outbox import migrations
from outbox.console.sandbox import LocalPostgres
from outbox.consumers import PermanentError, dead_letters
from outbox.relay import Relay
from tests.consumers.rig import writer
from tests.relay.ledger import Ledger, changed
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

SEQUENCES = "SELECT format('outbox.%I', sequencename) FROM pg_sequences WHERE schemaname = 'outbox'"
LAST_STAMP = "SELECT max(stamp) FROM outbox.pending"


def restart_sequences(sql):
    """As logical replication leaves them."""
    for (name,) in sql(SEQUENCES):
        sql(f"ALTER SEQUENCE {name} RESTART")


def assert_in_order(ledger, topics, topic):
    sequences = [dict(each.headers())["ce_sequence"] for each in ledger.check(topics, topic)]
    assert sequences == sorted(set(sequences))
    assert {len(each) for each in sequences} == {19}


def test_after_logical_replication_old_and_new_events_go_out_once_and_in_order(kafka, topics):
    topic = topics.create(partitions=1)
    with LocalPostgres({"wal_level": "logical"}) as server:
        old = outbox.configure(database_url=server.url, bootstrap_servers=kafka.bootstrap_servers)
        new = changed(old, database_url=f"{server.url.rpartition('/')[0]}/moved")
        migrations.migrate(old)
        ledger, subscriber = Ledger(old), Ledger(new)
        ledger.sql("CREATE DATABASE moved")
        schema = subprocess.check_output([server.bin_dir / "pg_dump", "--schema-only", old.database_url])
        restore = [server.bin_dir / "psql", "--set=ON_ERROR_STOP=1", new.database_url]
        subprocess.run(restore, input=schema, check=True, capture_output=True)
        ledger.sql("CREATE PUBLICATION everything FOR ALL TABLES")
        ledger.sql("SELECT pg_create_logical_replication_slot('move', 'pgoutput')")
        ledger.fill(topic, 5, keys=1)  # these are copied, and the next are streamed
        subscriber.sql(
            f"CREATE SUBSCRIPTION move CONNECTION '{server.url}' PUBLICATION everything WITH (create_slot = false)"
        )
        wait_until(lambda: subscriber.sql("SELECT every(srsubstate IN ('s', 'r')) FROM pg_subscription_rel")[0][0])
        with running(Relay(old)):
            ledger.drained()
        with ledger.connect() as connection:
            assert outbox.cancel(connection, outbox.record(connection, topic, 1, key="k0"))
        ledger.fill(topic, 5, keys=1)
        queue = "SELECT * FROM outbox.pending ORDER BY stamp"
        wait_until(lambda: subscriber.sql(queue) == ledger.sql(queue))
        subscriber.sql("DROP SUBSCRIPTION move")

        ledger.settings = new
        ledger.fill(topic, 5, keys=1)
        with running(Relay(new)):
            ledger.fill(topic, 5, keys=1)
            ledger.drained()
    assert_in_order(ledger, topics, topic)
    assert len(topics.read(topic)) == 20


@pytest.mark.parametrize("once", [False, True], ids=["relay", "relay --once"])
def test_a_relay_that_comes_before_any_writer_publishes_what_was_stored(settings, ledger, topics, sql, once):
    topic = topics.create(partitions=1)
    ledger.record(topic, "k")
    ledger.record(topic, "k", delay=timedelta(0))
    restart_sequences(sql)
    if once:
        assert outbox_command(settings, "relay", "--once").returncode == 0
    else:
        with running(Relay(settings)):
            wait_until(lambda: ledger.count("sent") == 2)
    assert_in_order(ledger, topics, topic)


def test_cancel_does_not_promise_to_stop_an_event_that_the_old_servers_relay_may_have_sent(ledger, sql):
    stored = ledger.record("orders", "k")
    restart_sequences(sql)
    assert sql("SELECT outbox.cancel(%s)", stored) == [(False,)]
    assert sql("SELECT outbox.cancel(%s)", ledger.record("orders", "k")) == [(True,)]


def test_a_consumer_goes_on_and_parks_new_events_behind_the_old(rig):
    broken = {"a1"}

    def fail(event):
        if event.data in broken:
            raise PermanentError

    rig.send("a1", "a2", "b1")
    with running(writer(rig, fail)):
        rig.wait_for_offset(3)
    restart_sequences(rig.sql)
    broken.clear()
    rig.send("a3", "b2")
    with running(writer(rig, fail)):
        rig.wait_for_offset(5)
        assert dead_letters.replay(consumer=rig.name).changed == 1
        assert rig.wait_for_effects(5) == ["b1", "b2", "a1", "a2", "a3"]
    assert rig.sql("SELECT count(*), max(attempts) FROM outbox.processed_events") == [(5, 1)]


def test_a_session_does_not_use_the_low_call_ids_that_it_had_drawn(ledger, sql):
    [(used,)] = sql("SELECT outbox.next_call_id()")
    restart_sequences(sql)
    with ledger.connect(autocommit=True) as connection:
        connection.execute("SELECT nextval('outbox.call_ids')")
        sql("SELECT outbox.advance_sequences()")
        assert connection.execute("SELECT outbox.next_call_id()").fetchone()[0] > used


def test_the_writer_that_advances_the_stamps_keeps_nobody_waiting(ledger, sql):
    with ledger.connect() as first:
        first.execute("SELECT outbox.advance_sequences()")
        assert sql("SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND pid = %s", first.info.backend_pid) == []


def test_writers_that_all_find_the_stamps_low_never_set_them_back(ledger, sql):
    together = threading.Barrier(4, timeout=30)

    def write(key):
        with ledger.connect(autocommit=True) as connection:
            together.wait()
            call = "SELECT outbox.record('orders', '1', key => %s)::text"
            return [connection.execute(call, [key]).fetchone()[0] for _ in range(5)]

    for _ in range(5):
        restart_sequences(sql)
        with ThreadPoolExecutor(4) as pool:
            written = list(pool.map(write, "abcd"))
        newest = [each for (each,) in sql("SELECT event_id::text FROM outbox.pending ORDER BY stamp")][-20:]
        assert [[each for each in newest if each in ids] for ids in written] == written
    assert sql("SELECT count(DISTINCT stamp) FROM outbox.pending") == [(100,)]


def test_a_promoted_replica_does_not_repeat_the_stamps_of_commits_that_it_lost():
    with LocalPostgres() as primary, LocalPostgres(replica_of=primary) as replica:
        old, new = (Ledger(outbox.configure(database_url=server.url)) for server in (primary, replica))
        migrations.migrate(old.settings)
        old.record("orders", "k")
        wait_until(lambda: new.sql("SELECT to_regclass('outbox.pending')")[0][0] and new.count("pending"))
        replica.promote()
        old.fill("orders", 100)
        new.record("orders", "k")
        assert old.sql(LAST_STAMP)[0][0] < new.sql(LAST_STAMP)[0][0] < 2**53
