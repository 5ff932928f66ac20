"""When partitions are added, each message of a key that has moved says where the key's earlier ones end."""

import pytest

from outbox.relay import Relay
from outbox.relay.tuning import Tuning
from tests.relay.ledger import id_of
from tests.support.running import running
from tests.support.waiting import wait_until

ATTENTIVE = Tuning(describe_every=0.05)


def old_places(message):
    header = dict(message.headers()).get("ce_movedfrom")
    return [tuple(map(int, place.split(b":"))) for place in header.split(b",")] if header else []


def check_order(ledger, topics, topic):
    """Each event is behind every earlier one of its key: in one partition, or by its header. Returns the messages."""
    messages = {id_of(message): message for message in reversed(topics.read(topic))}
    for ids in ledger.committed[topic].values():
        latest = {}  # by partition, the offset of the key's last event so far
        for message in map(messages.get, ids):
            bounds = [(message.partition(), message.offset()), *(place[:2] for place in old_places(message))]
            assert all(any(number == at and offset < end for at, end in bounds) for number, offset in latest.items())
            latest[message.partition()] = message.offset()
    return list(messages.values())


def stored(ledger):
    return ledger.sql("SELECT partitions, jsonb_array_length(old_ends) FROM outbox.partitionings")


@pytest.mark.parametrize("policy", ["delete", "compact"])
def test_partitions_added_twice_under_a_backlog(settings, ledger, topics, policy, caplog):
    topic = topics.create(2, {"cleanup.policy": policy})
    with running(Relay(settings, tuning=ATTENTIVE)):
        for total in (3, 7):
            ledger.fill(topic, 20_000, keys=200)
            wait_until(lambda: ledger.count("pending") < 19_000)
            topics.add_partitions(topic, total)
            wait_until(lambda total=total: ledger.fill(topic, 200, keys=200) or stored(ledger)[0][0] == total)
        ledger.fill(topic, 200, keys=200)
        ledger.drained()
    messages = check_order(ledger, topics, topic)
    assert {message.partition() for message in messages} == set(range(7))
    assert {len(old_places(message)) for message in messages} == {0, 1, 2}
    assert "Replacing the producer" not in caplog.text


def test_partitions_added_between_two_relays(settings, ledger, topics):
    topic = topics.create(2)
    for total in (3, 4, None):
        ledger.fill(topic, 100, keys=50)
        with running(Relay(settings)):
            ledger.drained()
        if total:
            topics.add_partitions(topic, total)
    assert stored(ledger) == [(4, 2)]
    assert any(map(old_places, check_order(ledger, topics, topic)))


@pytest.mark.parametrize("how", ["retention", "made again"])
def test_the_header_ends_when_the_earlier_messages_are_gone(settings, ledger, topics, how):
    topic = topics.create(1)
    for _ in range(2):
        ledger.fill(topic, 20)
        with running(Relay(settings)):
            ledger.drained()
        if stored(ledger) == [(1, 0)]:
            topics.add_partitions(topic, 3)
    assert stored(ledger) == [(3, 1)]
    if how == "retention":
        topics.remove_below(topic, 20)
    else:
        topics.recreate(topic, 2)
    last = [ledger.record(topic, f"k{number}") for number in range(10)]
    with running(Relay(settings)):
        ledger.drained()
    assert [old_places(message) for message in topics.read(topic) if id_of(message) in last] == [[]] * 10


def test_a_topic_made_again_with_fewer_partitions_under_a_running_relay(settings, ledger, topics):
    topic = topics.create(6)
    with running(Relay(settings, tuning=Tuning(describe_every=1))):
        ledger.fill(topic, 100, keys=50)
        ledger.drained()
        topics.recreate(topic, 2)
        ledger.committed.clear()
        ledger.fill(topic, 5000, keys=50)
        ledger.drained()
    assert stored(ledger)[0][0] == 2
    check_order(ledger, topics, topic)
