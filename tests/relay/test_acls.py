"""Fencing on a broker with an authorizer: what the relay does, and what it and the doctor say, when it cannot fence."""

import argparse
import shlex
from contextlib import suppress
from dataclasses import replace

import pytest
from confluent_kafka import KafkaException

from outbox.relay import Relay
from outbox.relay.tuning import Tuning
from tests.console.doctor.support import findings, statuses
from tests.relay.ledger import changed, warnings
from tests.support.authorizing import authorizing_kafka
from tests.support.running import running
from tests.support.traffic import Traffic
from tests.support.waiting import wait_until

COMPACTED = {"cleanup.policy": "compact"}
STATE, COPIES_OF_STATE = "__transaction_state", "transaction.state.log.replication.factor"
HASTY = Tuning(describe_every=0.2, retry_fencing_every=0.2)


@pytest.fixture(scope="module")
def broker():
    """It cannot make the topic that transactions need, until `allow_transactions` makes it by hand."""
    properties = {COPIES_OF_STATE: "3", "transaction.abort.timed.out.transaction.cleanup.interval.ms": "500"}
    with authorizing_kafka(properties) as broker:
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


def unfenced(ledger):
    """What the relay's heartbeat says, or None before it says that it has sent anything."""
    reports = ledger.sql("SELECT report FROM {schema}.processes WHERE consumer IS NULL")
    return next((report["unfenced"] for (report,) in reports if report.get("topics")), None)


def publishes_fenced(ledger, topic):
    """Publish two more events, one after the other. A transaction's marker would take an offset between them."""
    offsets = []
    for _ in range(2):
        event_id = ledger.record(topic, "k0")
        ledger.drained()
        offsets += ledger.sql("SELECT kafka_offset FROM {schema}.sent_as(%s)", [event_id])[0]
    return offsets[1] > offsets[0] + 1


def operators_findings(settings, broker):
    """The doctor's own login can fence, so whatever it finds has come from the relay."""
    return findings(changed(settings, bootstrap_servers=broker.cluster.bootstrap_servers), "fencing", role="operator")


@pytest.mark.long
def test_a_cluster_that_cannot_start_transactions_is_named_and_events_still_flow(settings, ledger, broker):
    """This comes first, since the later tests make the topic that it must do without."""
    topics, topic = broker.topics, broker.topics.create(config=COMPACTED)
    login = relay_login(broker, settings, topic)
    administrator = changed(settings, bootstrap_servers=broker.cluster.bootstrap_servers)
    (finding,) = findings(administrator, "fencing", topics=[topic], timeout=2)
    assert finding.status == "failure"
    assert f"{COPIES_OF_STATE} is 3, and the number of brokers is 1" in finding.message
    (finding,) = findings(login, "fencing", topics=[topic], timeout=2)
    assert finding.status == "warning"  # this login may not read the broker's settings
    assert COPIES_OF_STATE in finding.fix

    ledger.fill(topic, 5000)
    with running(Relay(login, tuning=replace(HASTY, transactions_patience=2))):
        assert not publishes_fenced(ledger, topic)
        assert COPIES_OF_STATE in wait_until(lambda: unfenced(ledger))[topic]
        (finding,) = operators_findings(settings, broker)
        assert COPIES_OF_STATE in finding.message

        allow_transactions(broker)
        wait_until(lambda: publishes_fenced(ledger, topic))
        wait_until(lambda: unfenced(ledger) == {})
    ledger.check(topics, topic)


@pytest.mark.parametrize("missing", ["DescribeConfigs", "TransactionalId"])
def test_a_missing_acl_is_named_and_events_still_flow_in_order(settings, ledger, broker, topics, missing):
    topic = topics.create(config=COMPACTED)
    login = relay_login(broker, settings, topic, without=missing)
    ledger.fill(topic, 5000)
    with running(Relay(login, tuning=HASTY)):
        assert not publishes_fenced(ledger, topic)
        assert missing in wait_until(lambda: unfenced(ledger))[topic]
        (reported,) = operators_findings(settings, broker)
        assert reported.status == "failure"
        assert topic in reported.message
        assert missing in reported.message

        (mendable,) = [it for it in findings(login, "fencing", role="relay", timeout=30) if it.commands]
        run_acls_command(mendable, broker)
        wait_until(lambda: publishes_fenced(ledger, topic))
        wait_until(lambda: unfenced(ledger) == {})
    assert len(ledger.check(topics, topic)) == ledger.count("events")
    assert ledger.held() == {}


@pytest.mark.long
def test_an_acl_that_is_revoked_from_a_running_relay_stops_only_the_fencing(settings, ledger, broker, topics):
    topic = topics.create(config=COMPACTED)
    login = relay_login(broker, settings, topic)
    with running(Relay(login, tuning=HASTY)):
        assert publishes_fenced(ledger, topic)
        ledger.fill(topic, 30_000)
        broker.revoke(f"User:{login.kafka['sasl.username']}", "TransactionalId")
        assert not publishes_fenced(ledger, topic)
        assert "TransactionalId" in wait_until(lambda: unfenced(ledger))[topic]
    # The relay may not end a transaction that was open, and that hides the later messages until Kafka times it out.
    [(last,)] = ledger.sql("SELECT max(kafka_offset) FROM {schema}.sent")
    wait_until(lambda: topics.ends(topic)[0] > last)
    ledger.check(topics, topic)
    assert ledger.held() == {}


def test_with_the_documented_acls_it_is_fenced_and_the_doctor_does_not_disturb_it(
    settings, ledger, broker, topics, caplog
):
    topic = topics.create(config=COMPACTED)
    login = relay_login(broker, settings, topic)
    with running(Relay(login, tuning=HASTY)):
        assert publishes_fenced(ledger, topic)
        wait_until(lambda: unfenced(ledger) is not None)
        assert unfenced(ledger) == {}
        (producer,) = ledger.sql("SELECT id FROM {schema}.transactional_ids")
        caplog.clear()

        (finding,) = findings(login, "fencing", role="relay", timeout=30)
        assert (finding.status, finding.message) == ("ok", f"This login can fence {topic}.")
        assert publishes_fenced(ledger, topic)
        assert ledger.sql("SELECT id FROM {schema}.transactional_ids") == [producer]
        assert warnings(caplog) == []
    ledger.check(topics, topic)


def test_a_consumer_needs_only_its_documented_acls(settings, broker, topics):
    traffic = Traffic(settings, topics)
    principal, login = broker.new_login(settings)
    broker.allow(principal, "Read", "Topic", traffic.topic)
    broker.allow(principal, "Read", "Group", traffic.consumer.name)
    relay = Relay(relay_login(broker, settings, traffic.topic, without="TransactionalId"))  # nothing is compacted
    with running(relay), running(traffic.consumer, settings=login):
        traffic.write(20)
        traffic.check()
        assert relay.progress.unfenced() == {}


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
