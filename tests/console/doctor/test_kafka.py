"""Each fault is made on a real broker, and then mended with what the doctor prints."""

import json
import re
import secrets
import shlex
from contextlib import closing
from datetime import timedelta

import pytest
from confluent_kafka.admin import AdminClient

import outbox
from outbox.console.doctor.checks import examine
from outbox.console.sandbox.kafka import KafkaNode, LocalKafka
from outbox.console.sandbox.mock import MockKafka
from outbox.console.sandbox.ports import HOST, reserved_port
from outbox.relay import Relay
from tests.console.doctor.support import PASSWORD, changed, findings, run_kafka, statuses
from tests.support.running import outbox_command, running
from tests.support.topics import Topics
from tests.support.waiting import wait_until

JAAS = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_outbox="{PASSWORD}";'
LOGIN = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "PLAIN",
    "sasl.username": "outbox",
    "sasl.password": PASSWORD,
}


@pytest.fixture(scope="module")
def strict(services):
    """A broker that creates no topics, with a SASL listener, and another that advertises a closed port."""
    if not isinstance(services.kafka, LocalKafka):
        pytest.skip("needs Kafka's jars")
    properties = {
        "auto.create.topics.enable": "false",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL:SASL_PLAINTEXT,LOST:PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl.plain.sasl.jaas.config": JAAS,
    }
    with reserved_port() as sasl, reserved_port() as lost, reserved_port() as closed:
        cluster, identity = LocalKafka(properties, brief=True), KafkaNode._identity

        def with_more_listeners(node):
            found = identity(node)
            found["listeners"] += f",SASL://{HOST}:{sasl},LOST://{HOST}:{lost}"
            found["advertised.listeners"] += f",SASL://{HOST}:{sasl},LOST://{HOST}:{closed}"
            return found

        with closing(cluster):
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(KafkaNode, "_identity", with_more_listeners)
                cluster.start()
            cluster.sasl, cluster.lost = f"{HOST}:{sasl}", f"{HOST}:{lost}"
            yield cluster


def subscribe(sql, topic, consumer="billing", keep="30 days"):
    sql("INSERT INTO outbox.consumers VALUES (%s, %s) ON CONFLICT DO NOTHING", consumer, keep)
    sql("INSERT INTO outbox.subscriptions VALUES (%s, %s, '')", consumer, topic)


def about(settings, topic):
    return [it for it in findings(settings, "replication", topics=[topic]) if it.message.startswith(topic)]


def test_a_wrong_login_or_protocol_is_told_from_a_broker_that_is_down(settings, strict):
    def verdict(servers, timeout=30, **properties):
        (it,) = findings(changed(settings, bootstrap_servers=servers, kafka=properties), "kafka", timeout=timeout)
        return f"{it.status}: {it.fix}"

    assert verdict(strict.sasl, **LOGIN) == "ok: None"
    assert re.match("failure: Correct sasl", verdict(strict.sasl, **LOGIN | {"sasl.password": "wrong"}))
    assert re.match("failure: .*sasl.mechanism", verdict(strict.sasl, **LOGIN | {"sasl.mechanism": "SCRAM-SHA-256"}))
    assert re.match("failure: .*security.protocol", verdict(strict.sasl))
    assert re.match("failure: .*security.protocol", verdict(strict.bootstrap_servers, **LOGIN))
    assert re.match("failure: .*security.protocol", verdict(strict.sasl, **{"security.protocol": "SSL"}))
    assert re.match("failure: .*advertised.listeners", verdict(strict.lost))
    assert re.match("failure: .*acks is refused", verdict(strict.bootstrap_servers, acks=1))
    with reserved_port() as port:
        assert re.match("failure: Start Kafka", verdict(f"{HOST}:{port}", timeout=0.5))
        assert verdict(f"{HOST}:{port},{strict.bootstrap_servers}") == "ok: None"


def test_a_refused_password_is_not_printed(settings, strict):
    login = json.dumps(LOGIN | {"sasl.password": "not-the-password"})
    result = outbox_command(changed(settings, bootstrap_servers=strict.sasl), "doctor", OUTBOX_KAFKA=login)
    assert (result.returncode, result.stderr) == (1, "")
    assert "refuses the login" in result.stdout
    assert "not-the-password" not in result.stdout


def test_missing_topics_are_found_wherever_they_are_used(settings, engine, sql, strict):
    settings = changed(
        settings, bootstrap_servers=strict.bootstrap_servers, schedules={"tick": {"cron": "* * * * *", "topic": "cron"}}
    )
    settings = changed(settings, max_event_bytes=5_000_000)
    subscribe(sql, "read")
    with engine.begin() as connection:
        outbox.record(connection, "pending", {})
        outbox.record(connection, "delayed", {}, delay=timedelta(days=1))
    found = findings(settings, "topics", topics=["named"])
    names = ["cron", "delayed", "named", "pending", "read"]
    assert [(it.status, it.message.split()[0]) for it in found] == [("failure", name) for name in names]
    for finding in found:
        run_kafka(finding, Topics(strict.bootstrap_servers))
    assert [it.check for it in examine(settings, topics=["named"]) if it.status != "ok"] == ["replication"]


def test_it_creates_no_topic_even_where_the_broker_would(settings, engine, sql, topics):
    deleted, new = topics.create(), f"t-{secrets.token_hex(5)}"
    with engine.begin() as connection:
        outbox.record(connection, deleted, {})
    with running(Relay(settings)):
        wait_until(lambda: sql("SELECT 1 FROM outbox.sent"))
    topics.admin.delete_topics([deleted])[deleted].result(30)
    wait_until(lambda: deleted not in topics.admin.list_topics(timeout=30).topics)
    subscribe(sql, new)

    found = {it.message.split()[0]: it for it in examine(settings) if it.check == "topics"}
    assert (found[deleted].status, found[new].status) == ("failure", "warning")
    assert "outbox audit --repair" in found[deleted].fix
    topics.create()  # whatever the doctor had asked the controller for would have come before this
    assert not {deleted, new} & set(topics.admin.list_topics(timeout=30).topics)


def test_a_broker_that_describes_nothing_is_not_a_failure(settings, sql):
    subscribe(sql, "new")
    with MockKafka() as mock:
        Topics(mock.bootstrap_servers).send("old", [{"value": "x"}])
        mocked = changed(settings, bootstrap_servers=mock.bootstrap_servers)
        found = {it.check: it.status for it in examine(mocked, topics=["old"], timeout=2)}
    assert (found["topics"], found["sizes"], found["fencing"]) == ("warning", "could-not-check", "could-not-check")
    assert "failure" not in found.values()


def test_a_bad_schedule_is_a_failure(settings):
    (finding,) = findings(changed(settings, schedules={"tick": {"cron": "never", "topic": "t"}}), "schedules")
    assert (finding.status, finding.message[:15]) == ("failure", "Schedule 'tick'")


def test_a_topic_must_take_the_largest_event(settings, sql, topics):
    small, only_read = (topics.create(config={"max.message.bytes": "50000"}) for _ in range(2))
    subscribe(sql, only_read)
    (finding,) = findings(settings, "sizes", topics=[small])
    assert (finding.status, finding.message.split()[0]) == ("failure", small)

    assert statuses(changed(settings, max_event_bytes=50000), "sizes", topics=[small]) == ["ok"]
    run_kafka(finding, topics)
    assert statuses(settings, "sizes", topics=[small]) == ["ok"]


def test_a_compacted_topic_is_a_warning(settings, topics):
    topic = topics.create(config={"cleanup.policy": "compact,delete"})
    (finding,) = findings(settings, "compaction", topics=[topic])
    assert finding.status == "warning"
    run_kafka(finding, topics)
    assert statuses(settings, "compaction", topics=[topic]) == ["ok"]


@pytest.mark.parametrize(
    ("config", "enough"),
    [
        ({"retention.ms": str(40 * 86_400_000)}, "47d"),
        ({"retention.ms": "-1"}, "forever"),
        ({"cleanup.policy": "compact"}, "forever"),
    ],
)
def test_a_consumer_must_remember_events_for_as_long_as_its_topic_keeps_them(settings, sql, topics, config, enough):
    topic = topics.create(config=config)
    subscribe(sql, topic)
    subscribe(sql, topics.create())
    subscribe(sql, topic, "archive", keep=None)
    (finding,) = findings(settings, "deduplication")
    assert (finding.status, finding.message.split()[0]) == ("warning", "billing")
    assert f'keep_processed = "{enough}"' in finding.fix

    keep = outbox.configure(**settings.model_dump() | {"keep_processed": enough}).keep_processed
    sql("UPDATE outbox.consumers SET keep_processed = %s WHERE name = 'billing'", None if keep == "forever" else keep)
    assert statuses(settings, "deduplication") == ["ok"]


def test_unclean_elections_and_an_impossible_minimum_are_mended(settings, topics):
    topic = topics.create(config={"unclean.leader.election.enable": "true", "min.insync.replicas": "2"})
    found = about(settings, topic)
    assert [finding.status for finding in found] == ["warning", "failure"]
    for finding in found:
        run_kafka(finding, topics)
    assert about(settings, topic) == []


def test_too_few_copies_are_told_before_and_after_a_broker_is_lost(settings, strict):
    settings, topics = changed(settings, bootstrap_servers=strict.bootstrap_servers), Topics(strict.bootstrap_servers)
    single = topics.create(2)
    with closing(strict.add_broker()) as second:
        (finding,) = wait_until(lambda: about(settings, single))
        plan = json.loads(shlex.split(finding.commands[0])[1])["partitions"]
        assert plan == [{"topic": single, "partition": number, "replicas": [1, 2]} for number in range(2)]

        strong, weak = (topics.create(replica_assignment=[[1, 2]]) for _ in range(2))
        (finding,) = wait_until(lambda: about(settings, strong))
        assert "min.insync.replicas=1" in finding.message
        run_kafka(finding, topics)
        wait_until(lambda: about(settings, strong) == [])
        second.stop()
    wait_until(lambda: [finding.status for finding in about(settings, strong)] == ["failure"])
    wait_until(lambda: any("out of sync" in finding.message for finding in about(settings, weak)))


def test_a_setting_that_the_service_does_not_report_is_not_checked(settings, topics, engine, monkeypatch):
    describe = AdminClient.describe_configs

    def without_replicas(*arguments, **keywords):
        answers = describe(*arguments, **keywords)
        for answer in answers.values():
            answer.result().pop("min.insync.replicas", None)
        return answers

    monkeypatch.setattr(AdminClient, "describe_configs", without_replicas)
    with engine.begin() as connection:
        outbox.record(connection, topics.create(), {})
    unchecked = {each.message for each in examine(settings) if each.status == "could-not-check"}
    assert any(message.endswith("does not report the setting min.insync.replicas.") for message in unchecked)
