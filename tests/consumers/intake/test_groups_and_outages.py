"""Rebalances, evictions and outages cost no event, no order and no attempt."""

import json
import threading

import pytest
from confluent_kafka.admin import NewPartitions
from sqlalchemy import create_engine

from outbox.consumers import RetryPolicy
from outbox.consumers.tuning import Tuning
from tests.consumers.rig import NEVER_SOON, ONCE, distinct_keys, message, write, writer
from tests.relay.ledger import database_proxy
from tests.support.running import running
from tests.support.waiting import wait_until

PROTOCOLS = {
    "classic": {"max.poll.interval.ms": 2000, "session.timeout.ms": 2000, "heartbeat.interval.ms": 200},
    "consumer": {"group.protocol": "consumer", "max.poll.interval.ms": 2000},
}


def owners(rig):
    return rig.sql("SELECT count(DISTINCT owner), count(*) FROM outbox.partition_owners")[0]


def test_a_new_group_a_new_partition_and_a_new_topic_all_start_at_the_beginning(rig):
    rig.with_kafka({"topic.metadata.refresh.interval.ms": 300})
    rig.send("before1")
    consumer, later = writer(rig), f"{rig.topic}-later"
    consumer.handler(later)(lambda event, session: write(session, event.data))
    with running(consumer):
        rig.wait_for_effects(1)
        rig.topics.admin.create_partitions([NewPartitions(rig.topic, 2)])[rig.topic].result(30)
        wait_until(lambda: len(rig.offsets()) == 2)
        rig.send_raw(message("new partition") | {"partition": 1})
        rig.send("new topic", topic=rig.topics.create(name=later))
        assert sorted(rig.wait_for_effects(3)) == ["before1", "new partition", "new topic"]


def test_the_offset_does_not_pass_a_failure_that_is_not_yet_stored(rig, engine):
    def fail(event):
        assert event.data != "a1"

    rig.send("a1", "b1")
    with running(writer(rig, fail, retry=NEVER_SOON)) as consumer:
        with engine.begin() as connection:
            connection.exec_driver_sql("LOCK outbox.parked_keys IN SHARE MODE")
            rig.send("c1")
            rig.wait_for_effects(2)
            wait_until(lambda: rig.offsets() != [None])
            assert (rig.offsets(), rig.count("parked")) == ([0], 0)
        rig.wait_for_offset(3)
    assert consumer.counts.failures == 1


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.long)])
def test_a_paused_partition_and_a_long_backoff_survive_rebalances(rig, caplog, protocol):
    small = Tuning(buffer_bytes=50_000)
    rig.with_kafka(PROTOCOLS[protocol])
    rig.topic, open_again = rig.topics.create(2), threading.Event()

    def check(event):
        assert open_again.is_set() and (event.data, event.attempt) != ("k0-30", 1)  # noqa: PT018

    options = {"retry": RetryPolicy(initial=3.5, maximum=3.5), "breaker": 2}
    names = [f"{key}{n}" for n in range(60) for key in distinct_keys(20)]
    rig.send(*names)
    with running(writer(rig, check, **options), tuning=small):
        wait_until(lambda: "is paused" in caplog.text and owners(rig) == (1, 2))
        with running(writer(rig, check, **options), tuning=small):
            wait_until(lambda: owners(rig) == (2, 2))
        wait_until(lambda: owners(rig) == (1, 2))
        open_again.set()
        effects = rig.wait_for_effects(len(names))
    assert sorted(effects, key=lambda name: name.split("-")[0]) == sorted(names, key=lambda name: name.split("-")[0])
    assert "maximum poll interval" not in caplog.text


def send_to_both_partitions(rig, *names):
    rig.send_raw(*(message(f"{name}-{n}", f"{name[0]}-{n}") | {"partition": n} for name in names for n in (0, 1)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_second_member_takes_over_from_a_slow_handler_with_one_effect_and_in_order(rig, protocol):
    rig.with_kafka(PROTOCOLS[protocol])
    rig.topic, release, started = rig.topics.create(2), threading.Event(), []
    slow = writer(rig, lambda event: event.data.startswith("a1") and (started.append(event), release.wait(60)))
    send_to_both_partitions(rig, "a1", "a2")
    with running(slow):
        wait_until(lambda: len(started) == 2)
        with running(writer(rig)) as second:
            wait_until(lambda: owners(rig) == (2, 2))
            send_to_both_partitions(rig, "b1")
            assert sorted(rig.wait_for_effects(2)) == ["b1-0", "b1-1"]
            release.set()
            rig.wait_for_offset(6)
    assert sorted(rig.effects("a"), key=lambda name: name[-1]) == ["a1-0", "a2-0", "a1-1", "a2-1"]
    assert (second.counts.processed, second.counts.duplicates) == (2, 1)


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.long)])
def test_a_partition_is_not_handed_over_while_its_external_call_is_running(rig, caplog, protocol):
    caplog.set_level("INFO", "outbox")
    rig.with_kafka(PROTOCOLS[protocol] | {"max.poll.interval.ms": 60_000})
    rig.topic, release, calls = rig.topics.create(2), threading.Event(), []
    first, second = rig.consumer(), rig.consumer()
    for consumer in (first, second):
        consumer.external(rig.topic)(lambda event: (calls.append(event.data), release.wait(60)))
    send_to_both_partitions(rig, "a1")
    with running(first):
        wait_until(lambda: len(calls) == 2)
        with running(second):
            wait_until(lambda: "waits for a call" in caplog.text)
            release.set()
            wait_until(lambda: owners(rig) == (2, 2))
            rig.wait_for_offset(2)
    assert len(calls) == 2


@pytest.mark.parametrize("protocol", ["classic", pytest.param("consumer", marks=pytest.mark.long)])
def test_a_member_that_is_frozen_in_mid_handler_and_evicted_has_one_effect_and_rejoins(rig, spawn, tmp_path, protocol):
    rig.with_kafka(PROTOCOLS[protocol])
    rig.topic, gate = rig.topics.create(2), tmp_path / "gate"
    send_to_both_partitions(rig, "wait1", "wait2")
    environment = {
        "NAME": rig.name,
        "TOPIC": rig.topic,
        "GATE": str(gate),
        "OUTBOX_KAFKA": json.dumps(PROTOCOLS[protocol]),
    }
    frozen = spawn("consume", "tests.consumers.app:consumer", **environment)
    wait_until(lambda: frozen.log.count("Handling wait1") == 2)
    frozen.freeze()
    with running(writer(rig)):
        send_to_both_partitions(rig, "b1")
        assert sorted(rig.wait_for_effects(2)) == ["b1-0", "b1-1"]
        gate.touch()
        frozen.thaw()
        rig.wait_for_offset(6)
        wait_until(lambda: owners(rig) == (2, 2))
    assert sorted(rig.effects("w"), key=lambda name: name[-1]) == ["wait1-0", "wait2-0", "wait1-1", "wait2-1"]


@pytest.mark.parametrize("outage", ["crash", "read-only"])
def test_an_outage_of_postgresql_uses_no_attempts_and_repeats_no_external_call(rig, services, engine, caplog, outage):
    entered, proceed, calls = threading.Barrier(4), threading.Event(), []

    def wait(event):
        calls.append(event.data)
        if not proceed.is_set():
            entered.wait(60)
            proceed.wait(60)

    def needs_the_database(event):
        wait(event)
        rig.sql("INSERT INTO effects (name) VALUES (%s)", event.data)

    def set_read_only(value):
        rig.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        rig.sql("SELECT pg_reload_conf()")
        wait_until(lambda: rig.sql("SHOW transaction_read_only") == [(value,)])

    consumer = writer(rig, wait, type="db", retry=ONCE)
    consumer.external(rig.topic, type="mail", retry=ONCE)(wait)
    consumer.external(rig.topic, type="both", retry=ONCE)(needs_the_database)
    for kind in ("db", "mail", "both"):
        rig.send(f"{kind}1", f"{kind}2", type=kind)
    with running(consumer):
        entered.wait(60)
        services.postgres.stop(kill=True) if outage == "crash" else set_read_only("on")
        try:
            proceed.set()
            wait_until(lambda: "Cannot mark" in caplog.text and calls.count("both1") and "waiting for" in caplog.text)
        finally:
            services.postgres.start() if outage == "crash" else set_read_only("off")
        rig.wait_for_offset(6)
    assert (rig.effects("db"), rig.effects("both")) == (["db1", "db2"], ["both1", "both2"])
    assert (calls.count("mail1"), consumer.counts.failures) == (1, 0)


def test_a_consumer_rides_out_a_restart_of_the_broker(rig, kafka):
    rig.send("a1")
    with running(writer(rig, retry=ONCE)):
        rig.wait_for_effects(1)
        kafka.stop()
        kafka.start()
        rig.send("a2")
        rig.wait_for_offset(2)
    assert rig.effects() == ["a1", "a2"]


def test_a_timeout_while_postgresql_is_silent_uses_no_attempt(rig, caplog):
    first = threading.Event()
    with database_proxy(rig.settings) as (proxy, settings):
        consumer = writer(rig, lambda event: first.is_set() or (proxy.stall(), first.set()), retry=ONCE, timeout=2)
        rig.send("a1")
        with running(consumer, settings=settings):
            wait_until(lambda: "past its timeout" in caplog.text)
            threading.Timer(3, proxy.mend).start()
            rig.wait_for_offset(1)
    assert (rig.effects(), consumer.counts.failures) == (["a1"], 0)


def test_a_handlers_own_connection_that_a_restart_has_broken_uses_no_attempt(rig, engine, services):
    consumer, own = rig.consumer(), create_engine(engine.url)

    @consumer.external(rig.topic, retry=ONCE)
    def call(event):
        with own.begin() as connection:
            write(connection, event.data)

    rig.send("a1")
    with running(consumer):
        rig.wait_for_offset(1)
        services.postgres.stop(kill=True)
        services.postgres.start()
        rig.send("a2")
        rig.wait_for_offset(2)
    own.dispose()
    assert rig.effects() == ["a1", "a2"]
