"""Faults of a cluster: two brokers with an authorizer, which do not create topics on demand."""

import subprocess
from pathlib import Path

import pytest
from confluent_kafka import murmur2
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from outbox.console.sandbox import KafkaUnavailableError, LocalKafka
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.buffer.chunk import Route
from outbox.relay.lease import Lease
from outbox.relay.publishing import fencing
from outbox.relay.publishing.transactional import TransactionalProducer
from outbox.relay.tuning import Tuning
from tests.relay.ledger import changed, warnings
from tests.support.running import running
from tests.support.topics import Topics
from tests.support.waiting import wait_until

COMPACTED = {"cleanup.policy": "compact"}
PROPERTIES = {
    "auto.create.topics.enable": "false",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}


@pytest.fixture(scope="module")
def brokers():
    try:
        cluster = LocalKafka(PROPERTIES, brief=True)
    except KafkaUnavailableError:
        pytest.skip("needs real brokers, run from Kafka's jars")
    with cluster:
        yield cluster, cluster.add_broker()


@pytest.fixture
def second(brokers):
    """The broker that a test may stop. Whoever needs it next starts it."""
    brokers[1].start()
    return brokers[1]


@pytest.fixture
def topics(brokers):
    return Topics(brokers[0].bootstrap_servers)


@pytest.fixture
def relay(settings, brokers):
    return Relay(changed(settings, bootstrap_servers=brokers[0].bootstrap_servers))


@pytest.mark.long
def test_keys_land_where_kafkas_java_producer_puts_them(relay, ledger, brokers, topics):
    cluster, ours, theirs = brokers[0], topics.create(50), topics.create(50)
    keys = ["", *(f"{stem}{n}" for stem in ("order-", "ключ", "鍵🔑") for n in range(0, 330, 10))]
    for key in keys:
        ledger.record(ours, key)
    with running(relay):
        ledger.drained()
    arguments = [cluster.bootstrap_servers, theirs, *(key.encode().hex() for key in keys)]
    command = cluster.java_command(str(Path(__file__).with_name("Place.java")), *arguments, brief=True)
    subprocess.run(command, check=True, timeout=120)
    placed = [{message.key(): message.partition() for message in topics.read(topic)} for topic in (ours, theirs)]
    assert len(placed[0]) == 100
    assert placed[0] == placed[1]


def test_a_missing_topic_waits_and_then_drains_while_others_flow(relay, ledger, topics, caplog):
    healthy = topics.create()
    ledger.fill("missing", 2 * Tuning.buffer_rows, keys=100)
    with running(relay):

        def others_flow():
            event_id = ledger.record(healthy, "a")
            return wait_until(lambda: ledger.is_sent(event_id))

        wait_until(lambda: others_flow() and "UNKNOWN_TOPIC" in ledger.stuck().get("missing", ""))
        others_flow()
        assert (ledger.count("pending"), ledger.held()) == (2 * Tuning.buffer_rows, {})
        topics.create(3, name="missing")
        ledger.drained()
        wait_until(lambda: not ledger.stuck())
    assert len(warnings(caplog)) <= 6, warnings(caplog)
    ledger.check(topics, "missing")
    ledger.check(topics, healthy)


def test_a_topic_denied_mid_stream_waits_and_drains_in_order_once_allowed(relay, ledger, topics):
    healthy, denied = topics.create(), topics.create(3)
    rule = (ResourceType.TOPIC, denied, ResourcePatternType.LITERAL, "User:*", "*")
    rule += (AclOperation.WRITE, AclPermissionType.DENY)
    with running(relay):
        ledger.fill(denied, 100)
        ledger.drained()
        next(iter(topics.admin.create_acls([AclBinding(*rule)]).values())).result(30)
        wait_until(lambda: ledger.fill(denied, 50) or "AUTHORIZATION" in ledger.stuck().get(denied, ""))
        event_id = ledger.record(healthy, "a")
        wait_until(lambda: ledger.is_sent(event_id))
        assert ledger.count("pending") > 0
        next(iter(topics.admin.delete_acls([AclBindingFilter(*rule)]).values())).result(30)
        ledger.drained()
    assert ledger.held() == {}
    ledger.check(topics, denied)


def test_nothing_is_marked_sent_while_too_few_replicas_are_in_sync(relay, ledger, topics, second):
    topic = topics.create(1, {"min.insync.replicas": "2"}, replica_assignment=[[1, 2]])
    second.stop()
    ledger.fill(topic, 5, keys=2)
    with running(relay):
        wait_until(lambda: "partition 0" in ledger.stuck().get(topic, ""))
        assert (ledger.count("pending"), ledger.count("sent"), ledger.held()) == (5, 0, {})
        second.start()
        ledger.drained()
    ledger.check(topics, topic)


def test_an_unavailable_partition_holds_only_its_keys(relay, ledger, topics, second):
    topic = topics.create(2, replica_assignment=[[1], [2]])
    healthy = [key for key in (f"k{n}" for n in range(100)) if murmur2(key.encode(), 2) == 0]
    with running(relay):
        ledger.fill(topic, 100, keys=100)
        ledger.drained()
        second.stop()
        ledger.fill(topic, 50_000, keys=100)  # the stuck half alone would fill the buffer
        last = ledger.record(topic, healthy[0])
        wait_until(lambda: ledger.is_sent(last))
        wait_until(lambda: ledger.count("pending") == 500 * (100 - len(healthy)))
        wait_until(lambda: ledger.stuck() == {topic: "Kafka is not confirming writes to partition 1"})
        second.start()
        ledger.fill(topic, 1000, keys=100)
        ledger.drained()
        wait_until(lambda: not ledger.stuck())
    ledger.check(topics, topic)


@pytest.mark.long
def test_a_hot_key_keeps_its_order_through_broker_kills(relay, ledger, topics, second):
    """One topic's leader moves to the other broker, and the other topic has to wait for the restart."""
    names = [topics.create(1, replica_assignment=[replicas]) for replicas in ([2], [2, 1])]
    with running(relay):
        for order in (names, names[::-1]):
            for name in order:
                ledger.fill(name, 30_000, keys=1)
            wait_until(lambda last=order[-1]: ledger.count("pending", f"topic = '{last}'") < 30_000)
            second.stop(kill=True)
            for name in names:
                ledger.fill(name, 1000, keys=1)
            second.start()
            ledger.drained()
    for name in names:
        ledger.check(topics, name)


def test_a_denied_fenced_topic_holds_no_other(relay, ledger, topics):
    healthy, denied = topics.create(2, COMPACTED), topics.create(2, COMPACTED)
    rule = (ResourceType.TOPIC, denied, ResourcePatternType.LITERAL, "User:*", "*")
    rules = [(*rule, AclOperation.ALL, AclPermissionType.ALLOW), (*rule, AclOperation.WRITE, AclPermissionType.DENY)]
    for created in topics.admin.create_acls([AclBinding(*each) for each in rules]).values():
        created.result(30)
    for topic in (healthy, denied):
        ledger.fill(topic, 3000, keys=50)
    with running(relay):
        wait_until(lambda: not ledger.count("pending", f"topic = '{healthy}'"))
        wait_until(lambda: "TOPIC_AUTHORIZATION_FAILED" in ledger.stuck().get(denied, ""))
        assert (ledger.count("pending"), ledger.held()) == (3000, {})
        next(iter(topics.admin.delete_acls([AclBindingFilter(*rules[1])]).values())).result(30)
        ledger.drained()
    assert [len(ledger.check(topics, topic)) for topic in (healthy, denied)] == [3000, 3000]


@pytest.mark.long
def test_an_unavailable_partition_of_a_fenced_topic_holds_only_its_keys(relay, ledger, topics, second):
    second.stop()  # so that the first transaction puts Kafka's own log of transactions on the other broker
    other = topics.create(1, COMPACTED)
    with running(relay):
        ledger.fill(other, 1)
        ledger.drained()
        second.start()
        topic = topics.create(2, COMPACTED, replica_assignment=[[1], [2]])
        ledger.fill(topic, 100, keys=100)
        ledger.drained()
        second.stop()
        for name in (topic, other):
            ledger.fill(name, 30_000, keys=100)
        wait_until(lambda: ledger.count("pending") == 300 * sum(murmur2(b"k%d" % n, 2) for n in range(100)))
        wait_until(lambda: ledger.stuck() == {topic: "Kafka is not confirming writes to partition 1"})
        second.start()
        ledger.drained()
    assert [len(ledger.check(topics, name)) for name in (topic, other)] == [30_100, 30_001]


@pytest.mark.long
def test_a_killed_relays_transaction_on_an_unavailable_partition_holds_no_other(relay, ledger, topics, second):
    second.stop()  # so that the first transaction puts Kafka's own log of transactions on the other broker
    killed, lease = TransactionalProducer(relay.settings, Route(True, 100_000)), Lease("killed", 0)
    killed.client.init_transactions(60)
    with DatabaseConnection(relay.settings) as connection:
        assert lease.acquire(connection)
        fencing.store_id(connection, lease, killed.name)
    second.start()
    unavailable = topics.create(1, COMPACTED | {"min.insync.replicas": "2"}, replica_assignment=[[1, 2]])
    healthy = topics.create(1, COMPACTED, replica_assignment=[[1]])
    killed.begin()
    for topic in (unavailable, healthy):
        killed.client.produce(topic, b"never committed", b"k0")
    assert killed.client.flush(30) == 0
    second.stop()
    killed.discard()
    ledger.fill(healthy, 100)
    with running(relay):
        ledger.drained()
        assert ledger.count("transactional_ids", f"id = '{killed.name}'") == 1  # Kafka has not ended its transaction
        assert relay.progress.unfenced() == {}
    assert len(ledger.check(topics, healthy)) == 100
