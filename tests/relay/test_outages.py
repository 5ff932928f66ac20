"""The relay rides out outages of Kafka and PostgreSQL by itself."""

from collections import Counter

import pytest

import outbox
from outbox import migrations
from outbox.console.sandbox import LocalPostgres
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.lease import Lease
from outbox.relay.reading import pending
from outbox.relay.tuning import Tuning
from tests.relay.ledger import Ledger, changed, database_proxy, id_of, unreachable_kafka, warnings
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.waiting import wait_until


def test_a_long_broker_outage_makes_no_dead_letters_and_drains_in_order(settings, ledger, kafka, topics, caplog):
    tuning = Tuning(kafka_patience=2)  # the longest that the relay ever waits for anything
    topic = topics.create(3)
    with running(Relay(settings, tuning=tuning)):
        ledger.fill(topic, 100)
        ledger.drained()
        kafka.stop()
        try:
            ledger.fill(topic, 20_000)
            wait_until(lambda: "no broker answers" in caplog.text.partition("Kafka has not answered")[2])
            assert (ledger.count("pending"), ledger.held()) == (20_000, {})
            from_the_client = [each.getMessage() for each in caplog.records if each.name == "outbox.kafka"]
        finally:
            kafka.start()
        ledger.drained()
    assert len(from_the_client) <= 12, from_the_client
    ledger.check(topics, topic)


@pytest.mark.parametrize("kill", [False, True], ids=["restart", "crash"])
def test_the_relay_carries_on_after_postgresql_comes_back(services, settings, ledger, topics, caplog, kill):
    topic = topics.create(3)
    ledger.fill(topic, 40_000, keys=100)
    with running(Relay(settings)) as relay:
        wait_until(lambda: relay.progress.sent)
        services.postgres.stop(kill=kill)
        try:
            wait_until(lambda: caplog.text.count("Not publishing") >= 2)
        finally:
            services.postgres.start()
        ledger.fill(topic, 100, keys=100)
        ledger.drained()
    ledger.check(topics, topic)


def test_a_relay_started_before_its_database_says_so_and_waits(settings, ledger, topics, caplog):
    topic = topics.create()
    ledger.record(topic, "a")
    with database_proxy(settings) as (proxy, proxied):
        proxy.cut()
        with running(Relay(proxied)):
            wait_until(lambda: "Not publishing: connection failed" in caplog.text)
            proxy.mend()
            ledger.drained()
    ledger.check(topics, topic)


def test_a_database_that_stops_answering_is_given_up_on(settings, ledger, topics, caplog):
    tuning = Tuning(database_patience=1)
    topic = topics.create()
    with database_proxy(settings) as (proxy, proxied), running(Relay(proxied, tuning=tuning)):
        wait_until(ledger.is_asleep)
        proxy.stall()
        ledger.record(topic, "a")
        wait_until(lambda: "PostgreSQL has not answered" in caplog.text)
        proxy.mend()
        ledger.drained()
    ledger.check(topics, topic)


@pytest.fixture
def own_postgres(kafka):
    # With these, only a commit that waits puts the log on disk.
    with LocalPostgres({"wal_writer_delay": "10s", "bgwriter_lru_maxpages": "0", "autovacuum": "off"}) as postgres:
        settings = outbox.configure(database_url=postgres.url, bootstrap_servers=kafka.bootstrap_servers)
        migrations.migrate(settings)
        yield postgres, Ledger(settings)


def test_read_only_connections_are_replaced_and_nothing_is_resent_meanwhile(own_postgres, topics, caplog):
    _, ledger = own_postgres
    topic = topics.create()

    def set_read_only(value):
        ledger.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        ledger.sql("SELECT pg_reload_conf()")

    ledger.fill(topic, 60_000, keys=100)
    with running(Relay(ledger.settings)) as relay:
        wait_until(lambda: relay.progress.sent)
        set_read_only("on")
        wait_until(lambda: len(warnings(caplog)) >= 4)
        assert "in a read-only transaction" in caplog.text
        set_read_only("off")
        ledger.drained()
    assert max(Counter(map(id_of, ledger.check(topics, topic))).values()) <= 2


def test_a_crash_after_asynchronous_commits_invents_nothing(own_postgres, topics):
    postgres, ledger = own_postgres
    topic = topics.create()
    with running(Relay(ledger.settings)) as relay, ledger.connect(options="-c synchronous_commit=off") as connection:
        wait_until(ledger.is_asleep)
        for _ in range(10):
            outbox.record(connection, topic, b"", key="a")
            connection.commit()
        wait_until(lambda: relay.progress.sent == 10)
        postgres.stop(kill=True)
    postgres.start()
    assert set(map(id_of, topics.read(topic))) == {row[0] for row in ledger.sql("SELECT id::text FROM outbox.events")}


def test_after_a_crash_cancel_does_not_promise_to_stop_an_event_that_was_read(own_postgres, spawn):
    postgres, ledger = own_postgres
    with unreachable_kafka(ledger.settings) as (_, cut_off):
        relay = spawn("relay", settings=cut_off)
        wait_until(ledger.is_asleep)
        event_id = ledger.record("orders", "a")
        wait_until(ledger.stuck)
        relay.end()
    postgres.stop(kill=True)
    postgres.start()
    ledger.sql("SELECT setval('outbox.read_up_to', stamp - 1) FROM outbox.pending")  # which the crash may have done

    def cancel(event_id):
        with ledger.connect() as connection:
            is_withdrawn = outbox.cancel(connection, event_id)
            connection.rollback()
        return is_withdrawn

    assert not cancel(event_id)
    lease = Lease("next", 60)
    with DatabaseConnection(ledger.settings) as connection:
        assert lease.acquire(connection)  # which is all that a relay of the last release does at first
        assert not cancel(event_id)
        pending.take_over(connection, lease)
    assert not cancel(event_id)
    assert cancel(ledger.record("orders", "a"))


@pytest.mark.parametrize("action", ["record", "cancel"])
def test_the_relay_waits_for_the_disk_once_any_commit_has_been_asynchronous(settings, ledger, action):
    event_id = ledger.record("orders", "a")
    with DatabaseConnection(settings) as connection, ledger.connect(options="-c synchronous_commit=off") as hasty:
        if action == "record":
            assert pending.discover(connection, 0).is_durable
        assert outbox.cancel(hasty, event_id) if action == "cancel" else outbox.record(hasty, "orders", b"")
        hasty.commit()
        assert not pending.discover(connection, 0).is_durable


@pytest.mark.parametrize("change", ["clean restart", "restore"])
def test_behind_a_pooler_the_origin_follows_a_change_that_leaves_the_lease_in_place(own_postgres, topics, change):
    postgres, ledger = own_postgres
    topic, origins = topics.create(), []

    def publish_one():
        ledger.record(topic, "a")
        ledger.drained()
        origins.append(ledger.sql("SELECT database_id || '.' || outbox.instance() FROM outbox.origin")[0][0].encode())

    with pgbouncer(postgres.url) as url, running(Relay(changed(ledger.settings, database_url=url))):
        publish_one()
        before = ledger.sql("SELECT term FROM outbox.lease")
        if change == "restore":
            ledger.sql("TRUNCATE outbox.positions")  # gives the table a new file, as a restore does
        else:
            postgres.stop()
            postgres.start()
        wait_until(lambda: ledger.sql("SELECT term FROM outbox.lease") not in ([], before))
        publish_one()
    assert [dict(each.headers())["ce_origin"] for each in ledger.check(topics, topic)] == origins
    assert origins[0] != origins[1]


def test_a_crash_that_a_pooler_hides_still_resets_what_the_relay_believes(own_postgres, topics):
    """The marks are lost in the crash, so their rows are pending again, below everything that the relay has read."""
    postgres, ledger = own_postgres
    topic = topics.create()
    with pgbouncer(postgres.url) as url, running(Relay(changed(ledger.settings, database_url=url))):
        ledger.fill(topic, 10)
        ledger.drained()
        [(before,)] = ledger.sql("SELECT term FROM outbox.lease")
        postgres.stop(kill=True)
        postgres.start()
        ledger.fill(topic, 10)
        ledger.drained()
        assert ledger.sql("SELECT term FROM outbox.lease") not in ([], [(before,)])
    ledger.check(topics, topic)
