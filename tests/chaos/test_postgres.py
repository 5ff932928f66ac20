"""From record() to a handler's effect, while the database is replaced underneath."""

import subprocess
from contextlib import ExitStack

import pytest
from sqlalchemy import make_url

from outbox import migrations
from outbox.console.sandbox import LocalPostgres
from outbox.console.sandbox.ports import HOST
from outbox.console.sandbox.postgres import BIN_VARIABLE, find_bin_dir
from outbox.errors import OutboxError
from outbox.relay import Relay
from tests.relay.ledger import Ledger, changed
from tests.support.pgbouncer import pgbouncer
from tests.support.running import running
from tests.support.traffic import Traffic
from tests.support.waiting import wait_until

RELAY_WAITS = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query ~ 'asleep_until'"


def several_hosts(*servers):
    url, hosts = make_url(servers[0].url), ",".join(f"{HOST}:{server.port}" for server in servers)
    return f"postgresql://{url.username}:{url.password}@{hosts}/{url.database}"


def replicate_synchronously(settings, primary):
    ledger = Ledger(changed(settings, database_url=primary.url))
    ledger.sql("ALTER SYSTEM SET synchronous_standby_names = '*'")
    ledger.sql("SELECT pg_reload_conf()")
    wait_until(lambda: ledger.sql("SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"))


@pytest.fixture
def pair(settings):
    """A primary, its synchronous replica, and settings that list the replica first."""
    with LocalPostgres() as primary, LocalPostgres(replica_of=primary) as replica:
        replicate_synchronously(settings, primary)
        both = changed(settings, database_url=several_hosts(replica, primary), lease_seconds=2)
        migrations.migrate(both)
        yield primary, replica, both


def traffic_on(both, topics):
    """The application has to ask for the primary. The relay and the consumer do so by themselves."""
    traffic = Traffic(changed(both, database_url=f"{both.database_url}?target_session_attrs=read-write"), topics)
    traffic.settings = both
    return traffic


def test_promoting_a_synchronous_replica_under_load_loses_reorders_and_repeats_nothing(pair, topics):
    primary, replica, both = pair
    traffic = traffic_on(both, topics)
    with traffic.served(), running(Relay(both)):
        with traffic.writing():
            traffic.wait_for_flow(200)
            primary.stop(kill=True)
            replica.promote()
            traffic.wait_for_flow(200)
        traffic.check()


def test_a_commit_that_the_replica_never_received_is_never_published(pair, topics):
    """A writer that does not wait for the replica is visible at once, and the promotion then undoes its commit."""
    primary, replica, both = pair
    traffic = traffic_on(both, topics)
    hasty = Ledger(changed(both, database_url=f"{primary.url}?options=-csynchronous_commit%3Dlocal"))
    with traffic.served():
        traffic.write(20)
        traffic.check()
        replica.stop(kill=True)
        doomed = hasty.record(traffic.topic, "1")
        wait_until(lambda: hasty.sql(RELAY_WAITS) or hasty.is_sent(doomed))
        assert hasty.count("pending", f"event_id = '{doomed}'") == 1
        primary.stop(kill=True)
        replica.start()
        replica.promote()
        traffic.write(20)
        traffic.check()


def test_a_dump_restored_elsewhere_finishes_the_backlog_and_repeats_no_effect(settings, topics):
    traffic = Traffic(settings, topics)
    with traffic.served():
        traffic.write(30)
        traffic.check()
    traffic.write(30)
    with LocalPostgres() as fresh:
        dump = subprocess.check_output([fresh.bin_dir / "pg_dump", "--format=custom", settings.database_url])
        subprocess.run([fresh.bin_dir / "pg_restore", "--exit-on-error", "--dbname", fresh.url], input=dump, check=True)
        with running(Relay(settings)):  # the old side goes on after the dump, so Kafka gets the backlog twice
            traffic.ledger.drained()
        traffic.settings = traffic.ledger.settings = changed(settings, database_url=fresh.url)
        traffic.write(30)
        with traffic.served():
            traffic.check()
    assert len(topics.read(traffic.topic)) >= 120


def test_writers_the_relay_and_a_consumer_share_one_transaction_pooler(settings, topics):
    with ExitStack() as stack:
        traffic = Traffic(changed(settings, database_url=stack.enter_context(pgbouncer(settings.database_url))), topics)
        stack.enter_context(traffic.served())
        with traffic.writing():
            traffic.wait_for_flow(150)
        traffic.check()


def test_the_sandbox_runs_the_postgresql_that_it_is_given_or_none(monkeypatch, tmp_path):
    found = find_bin_dir()
    monkeypatch.setenv(BIN_VARIABLE, str(tmp_path))
    with pytest.raises(OutboxError, match=f"{tmp_path} does not hold .* in {BIN_VARIABLE}"):
        LocalPostgres()
    assert find_bin_dir(found) == found.resolve()
    for program in ("initdb", "postgres"):
        (tmp_path / program).touch()
    assert find_bin_dir() == tmp_path.resolve()
