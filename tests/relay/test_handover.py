"""A relay that can publish nothing says why, and gives way to a standby that can, but to no other."""

from contextlib import ExitStack

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from outbox.console.doctor.checks import examine
from outbox.console.sandbox import LocalKafka
from outbox.monitoring.collector import take_snapshot
from outbox.monitoring.problems import problems
from outbox.relay import Relay
from outbox.relay.publishing import publisher
from outbox.relay.tuning import Tuning
from tests.relay.ledger import changed, unreachable_kafka
from tests.support import released
from tests.support.proxy import HOST, Proxy
from tests.support.running import running
from tests.support.topics import Topics
from tests.support.waiting import wait_until

HASTY = Tuning(hand_over_after=0)
AUTHORIZER = {
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
}


@pytest.fixture(scope="module")
def strict(services):
    """A broker with ACLs, and the proxy that its second listener advertises as its address."""
    if services.broker != "kafka":
        pytest.skip("needs a real broker, and this machine has only the mock")
    cluster = LocalKafka(AUTHORIZER, listeners={"PROXIED": "PLAINTEXT"}, brief=True)
    with Proxy(int(cluster.listeners["PROXIED"].rpartition(":")[2])) as proxy:
        advertised = f"PLAINTEXT://{cluster.bootstrap_servers},PROXIED://{HOST}:{proxy.port}"
        cluster.properties["advertised.listeners"] = advertised
        with cluster:
            yield cluster, proxy


def terms_over_renewals(ledger, renewals):
    seen = {}

    def look():
        seen.update(ledger.sql("SELECT expires_at, term FROM outbox.lease"))
        return len(seen) > renewals

    wait_until(look)
    return set(seen.values())


@pytest.mark.long
def test_a_relay_cut_off_from_kafka_hands_over_within_twenty_seconds_to_the_last_release(
    settings, ledger, topics, spawn
):
    topic = topics.create()
    with unreachable_kafka(settings) as (_, cut_off), running(Relay(cut_off)) as relay:
        wait_until(ledger.leader)
        standby = spawn("relay", **released.variables())
        wait_until(lambda: "Standing by" in standby.log)
        ledger.fill(topic, 100)
        wait_until(lambda: f":{standby.pid}:" in (ledger.leader() or ""), 20)
        ledger.drained()
        standby.terminate()
        wait_until(lambda: relay.progress.leading)  # with nobody better, it leads again
    ledger.check(topics, topic)


def test_the_lease_stays_put_while_kafka_is_down_for_all_and_then_goes_to_the_relay_that_reaches_it(
    settings, ledger, topics
):
    topic = topics.create()
    with ExitStack() as stack:
        (_, first), (way, second) = (stack.enter_context(unreachable_kafka(settings)) for _ in range(2))
        active = stack.enter_context(running(Relay(first, tuning=HASTY)))
        wait_until(ledger.leader)
        standby = stack.enter_context(running(Relay(second, tuning=HASTY)))
        ledger.fill(topic, 100)
        [(term,)] = ledger.sql("SELECT term FROM outbox.lease")
        wait_until(lambda: active.progress.fault() and standby.progress.fault())
        assert terms_over_renewals(ledger, 3) == {term}
        way.mend()
        ledger.drained()
        assert (active.progress.sent, standby.progress.leading) == (0, True)
    ledger.check(topics, topic)


def test_a_stuck_topic_is_no_reason_to_hand_over(settings, ledger, kafka):
    ledger.fill("not a legal name", 5)
    with running(Relay(settings, tuning=HASTY)):
        wait_until(ledger.stuck)
        with running(Relay(settings, tuning=HASTY)):
            wait_until(lambda: ledger.count("processes", "report ->> 'can_lead' = 'true'") == 2)
            assert len(terms_over_renewals(ledger, 3)) == 1


@pytest.mark.long
def test_a_relay_that_reaches_only_the_bootstrap_address_hands_over(settings, ledger, strict):
    cluster, advertised = strict
    topics = Topics(cluster.bootstrap_servers)
    advertised.cut()
    ledger.fill(topic := topics.create(), 100)
    with running(Relay(changed(settings, bootstrap_servers=cluster.listeners["PROXIED"]), tuning=HASTY)) as first:
        wait_until(ledger.leader)
        with running(Relay(changed(settings, bootstrap_servers=cluster.bootstrap_servers))):
            ledger.drained()
            assert (first.progress.sent, first.progress.fault()) == (0, "no Kafka broker answers")
    ledger.check(topics, topic)


@pytest.mark.long
def test_a_refused_producer_id_is_retried_ever_more_slowly_and_told_everywhere(
    settings, ledger, strict, port, monkeypatch
):
    cluster, _ = strict
    settings = changed(settings, bootstrap_servers=cluster.bootstrap_servers)
    topics, built, build = Topics(cluster.bootstrap_servers), [], publisher.Producer
    monkeypatch.setattr(publisher, "Producer", lambda *it, **named: built.append(it) or build(*it, **named))
    ledger.fill(topic := topics.create(), 100)

    def acl(kind, resource, name, operation, permission):
        return kind(resource, name, ResourcePatternType.LITERAL, "User:*", "*", operation, permission)

    everything = [(ResourceType.BROKER, "kafka-cluster"), (ResourceType.TOPIC, "*")]
    writes = [(*everything[0], AclOperation.IDEMPOTENT_WRITE), (*everything[1], AclOperation.WRITE)]
    rules = [acl(AclBinding, *each, AclOperation.ALL, AclPermissionType.ALLOW) for each in everything]
    for rule in rules + [acl(AclBinding, *each, AclPermissionType.DENY) for each in writes]:
        topics.admin.create_acls([rule])[rule].result(30)

    reason = "Kafka refuses the relay a producer id"
    with running(Relay(changed(settings, metrics_port=port))) as relay:
        wait_until(lambda: ledger.count("processes", f"report ->> 'fault' LIKE '{reason}%'") and ledger.stuck())
        assert (port.probe("/readyz"), reason in port.get("/readyz").text) == (503, True)
        told = {each.kind for each in problems(take_snapshot(settings)) if reason in each.text}
        assert told == {"relay fault", "unsent"}
        assert [(it.check, it.status) for it in examine(settings) if reason in it.message] == [("kafka", "failure")]
        terms_over_renewals(ledger, 2)
        assert len(built) <= 8  # without the waits, it builds three or four a second
        denials = [acl(AclBindingFilter, *each, AclPermissionType.DENY) for each in writes]
        for deleted in topics.admin.delete_acls(denials).values():
            deleted.result(30)
        ledger.drained()
        wait_until(lambda: port.probe("/readyz") == 200 and not relay.progress.fault())
    assert ledger.held() == {}
    ledger.check(topics, topic)
