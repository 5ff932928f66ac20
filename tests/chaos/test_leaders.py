"""Three brokers, three copies of each partition, and two of them needed for a write."""

from collections import Counter

import pytest

from outbox.console.sandbox import KafkaUnavailableError, LocalKafka
from tests.relay.ledger import changed
from tests.support.topics import Topics
from tests.support.traffic import Traffic
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def brokers():
    try:
        cluster = LocalKafka({"auto.leader.rebalance.enable": "false"}, brief=True)
    except KafkaUnavailableError:
        pytest.skip("needs real brokers, run from Kafka's jars")
    with cluster:
        yield cluster, cluster.add_broker(), cluster.add_broker()


def test_killing_one_leader_after_another_under_load_loses_reorders_and_repeats_nothing(settings, brokers):
    cluster, second, third = brokers  # the first is the only controller, so it is spared
    topics = Topics(cluster.bootstrap_servers)
    topic = topics.create(4, {"min.insync.replicas": "2"}, replica_assignment=[[2, 3, 1]] * 3 + [[3, 2, 1]])
    servers = ",".join(broker.bootstrap_servers for broker in brokers)
    traffic = Traffic(changed(settings, bootstrap_servers=servers), topics, topic)

    def partitions():
        return topics.admin.list_topics(topic, timeout=30).topics[topic].partitions.values()

    with traffic.served():
        with traffic.writing():
            for victim in (second, third):
                wait_until(lambda: all(len(each.isrs) == 3 for each in partitions()), what="three copies in sync")
                traffic.wait_for_flow(100)
                assert Counter(each.leader for each in partitions())[victim.node_id] >= 3
                victim.stop(kill=True)
                wait_until(lambda dead=victim.node_id: all(each.leader not in (dead, -1) for each in partitions()))
                traffic.wait_for_flow(100)
                if victim is second:
                    victim.start()
        traffic.check()
