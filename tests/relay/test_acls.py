"""Fencing on a broker with an authorizer: what the relay does, and what it and the doctor say, when it cannot fence."""

import argparse
import shlex
from contextlib import suppress

import pytest
from confluent_kafka import KafkaException

from tests.console.doctor.support import findings, statuses
from tests.relay.ledger import changed
from tests.support.authorizing import authorizing_kafka

COMPACTED = {"cleanup.policy": "compact"}
STATE, COPIES_OF_STATE = "__transaction_state", "transaction.state.log.replication.factor"


@pytest.fixture(scope="module")
def broker():
    """It cannot make the topic that transactions need, until `allow_transactions` makes it by hand."""
    with authorizing_kafka({COPIES_OF_STATE: "3", "auto.create.topics.enable": "false"}) as broker:
        yield broker


def allow_transactions(broker):
    with suppress(KafkaException):  # it exists
        broker.topics.create(1, COMPACTED, name=STATE)


@pytest.fixture
def topics(broker):
    allow_transactions(broker)
    return broker.topics


def relay_login(broker, settings, topic, without=None):
    """With the ACLs that docs/deployment.md gives a relay for publishing."""
    principal, settings = broker.new_login(settings)
    acls = {
        "Write": ("Write", "Topic", topic),
        "DescribeConfigs": ("DescribeConfigs", "Topic", topic),
        "TransactionalId": ("Write", "TransactionalId", "outbox-relay-", "prefixed"),
    }
    for name in acls.keys() - {without}:
        broker.allow(principal, *acls[name])
    return settings


def run_acls_command(finding, broker):
    """Kafka's own scripts are not among the sandbox's jars, so this reads the arguments and asks the same."""
    parser = argparse.ArgumentParser()
    for flag in ("bootstrap-server", "command-config", "allow-principal", "operation", "topic", "transactional-id"):
        parser.add_argument(f"--{flag}")
    parser.add_argument("--resource-pattern-type", default="literal")
    parser.add_argument("--add", action="store_true", required=True)
    (command,) = finding.commands
    tool, *arguments = shlex.split(command)
    assert tool == "kafka-acls.sh"
    given = parser.parse_args(arguments)
    resource = ("Topic", given.topic) if given.topic else ("TransactionalId", given.transactional_id)
    broker.allow(given.allow_principal, given.operation, *resource, given.resource_pattern_type)


def test_the_doctor_finds_a_cluster_that_cannot_start_transactions(settings, broker):
    """This comes first, since the later tests make the topic that it must do without."""
    topic = broker.topics.create(config=COMPACTED)
    administrator = changed(settings, bootstrap_servers=broker.cluster.bootstrap_servers)
    (finding,) = findings(administrator, "fencing", topics=[topic], timeout=2)
    assert finding.status == "failure"
    assert f"{COPIES_OF_STATE} is 3, and the number of brokers is 1" in finding.message
    (finding,) = findings(relay_login(broker, settings, topic), "fencing", topics=[topic], timeout=2)
    assert finding.status == "warning"  # this login may not read the broker's settings
    assert COPIES_OF_STATE in finding.fix


def test_the_doctor_names_each_missing_acl_before_any_relay_runs(settings, broker, topics):
    topic = topics.create(config=COMPACTED)
    principal, login = broker.new_login(settings)
    broker.allow(principal, "Write", "Topic", topic)
    assert statuses(login, "fencing", topics=[topic]) == ["warning"]  # it may not be a relay's login
    assert statuses(login, "fencing", topics=[topic], role="consumer") == ["ok"]
    assert statuses(changed(login, fenced_topics="none"), "fencing", topics=[topic], role="relay") == ["ok"]
    for acl in (f"DescribeConfigs on the topic {topic}", "Write on the TransactionalId prefix outbox-relay-"):
        (finding,) = findings(login, "fencing", topics=[topic], role="relay", timeout=30)
        assert finding.status == "failure"
        assert acl in finding.message
        run_acls_command(finding, broker)
    assert statuses(login, "fencing", topics=[topic], role="relay", timeout=30) == ["ok"]


def test_the_doctor_asks_for_transactions_only_where_a_topic_is_fenced(settings, broker, topics):
    topic = topics.create()
    login = relay_login(broker, settings, topic, without="TransactionalId")
    assert statuses(login, "fencing", topics=[topic], role="relay") == ["ok"]
    assert statuses(changed(login, fenced_topics="all"), "fencing", topics=[topic], role="relay") == ["failure"]
