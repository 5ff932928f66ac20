"""A relay that has lost the lease cannot write to a fenced topic, however far it had got."""

import os
import threading
import time
from functools import partial

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

import outbox
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.buffer.chunk import Chunk, Route
from outbox.relay.lease import Lease, LeaseLost
from outbox.relay.publishing import fencing
from outbox.relay.publishing.transactional import TransactionalProducer
from outbox.relay.tuning import Tuning
from tests.relay.buffer.test_buffer import destination, row
from tests.relay.ledger import changed, database_proxy
from tests.support.running import running
from tests.support.waiting import wait_until

COMPACTED = {"cleanup.policy": "compact"}


def bounded(tries=60):
    left = iter(range(tries))
    return lambda: next(left, None) is not None


def send_old_value(producer, topic):
    chunk = Chunk(topic, 0, [row(1, b"k")])
    chunk.rows[0].payload, chunk.destination = b"old", destination(1)
    producer.send([chunk], b"")
    producer.deliver(bounded(500))


@pytest.fixture
def frozen(settings):
    """The producer and the lease of a relay that stands still, and whose lease has run out."""
    lease, producer = Lease("frozen", 0), TransactionalProducer(settings, Route(True, 100_000))
    producer.initialise(bounded())
    with DatabaseConnection(settings) as connection:
        assert lease.acquire(connection)
        fencing.store_id(connection, lease, producer.name)
    yield producer, lease
    producer.discard()


@pytest.mark.parametrize("had_sent", [False, True], ids=["before-sending", "before-committing"])
def test_a_deposed_relay_cannot_undo_a_tombstone(settings, ledger, topics, frozen, had_sent):
    (producer, _), topic = frozen, topics.create(1, COMPACTED)
    producer.begin()
    if had_sent:
        send_old_value(producer, topic)
    ledger.record(topic, "k", None)
    with running(Relay(settings)):
        ledger.drained()
        assert ledger.count("transactional_ids", f"id = '{producer.name}'") == 0
        send_old_value(producer, topic)
        with pytest.raises(KafkaException, match=r"(?i)fenced"):
            producer.commit(bounded())
    assert [message.value() for message in topics.read(topic)] == [None]
    assert ledger.count("transactional_ids") == 0


def test_a_deposed_relay_neither_gets_a_new_producer_nor_fences_its_successor(settings, ledger, topics, frozen):
    producer, lease = frozen
    ledger.record(topics.create(1, COMPACTED), "k")
    with running(Relay(settings)), DatabaseConnection(settings) as connection:
        ledger.drained()
        assert ledger.count("transactional_ids") == 1
        assert fencing.earlier_ids(connection, lease) == []
        with pytest.raises(LeaseLost):
            fencing.store_id(connection, lease, producer.name)


def test_a_deposed_relay_that_gets_no_transaction_does_not_fall_back_to_none(settings, ledger, topics, monkeypatch):
    topic, waiting, may_fail = topics.create(1, COMPACTED), threading.Event(), threading.Event()
    initialise = TransactionalProducer.initialise

    def time_out(*_):
        monkeypatch.setattr(TransactionalProducer, "initialise", initialise)  # the successor's works
        waiting.set()
        may_fail.wait(60)
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT))

    monkeypatch.setattr(TransactionalProducer, "initialise", time_out)
    with database_proxy(changed(settings, lease_seconds=1)) as (proxy, proxied), running(Relay(proxied)) as deposed:
        ledger.record(topic, "k", b"old")
        assert waiting.wait(30)
        wait_until(ledger.is_asleep)  # it has read the event again
        proxy.stall()
        ledger.record(topic, "k", None)
        with running(Relay(settings)):
            ledger.drained()
            may_fail.set()
            time.sleep(0.5)  # in which it would send the old value
            proxy.mend()
            wait_until(lambda: not deposed.progress.leading)
    assert [message.value() for message in topics.read(topic)] == [b"old", None]


def test_a_deposed_relay_that_kafka_has_not_shut_out_commits_nothing(settings, ledger, topics, monkeypatch):
    topic, waiting, may_send = topics.create(1, COMPACTED), threading.Event(), threading.Event()
    send, idle = TransactionalProducer.send, Tuning(fencing_patience=0)

    def send_late(*arguments):
        monkeypatch.setattr(TransactionalProducer, "send", send)  # the successor's is prompt
        waiting.set()
        may_send.wait(60)
        send(*arguments)

    monkeypatch.setattr(TransactionalProducer, "send", send_late)
    with database_proxy(changed(settings, lease_seconds=1)) as (proxy, proxied), running(Relay(proxied)) as deposed:
        ledger.record(topic, "k", b"old")
        assert waiting.wait(30)
        proxy.stall()
        ledger.record(topic, "k", None)
        with running(Relay(settings, tuning=idle)):
            ledger.drained()
            may_send.set()
            time.sleep(0.5)  # in which it would commit the old value
            proxy.mend()
            wait_until(lambda: not deposed.progress.leading)
    assert [message.value() for message in topics.read(topic)] == [b"old", None]


def test_a_fenced_topic_drains_when_every_transaction_takes_over_a_second(settings, ledger, topics, monkeypatch):
    topic, send = topics.create(1, COMPACTED), TransactionalProducer.send

    def send_slowly(producer, chunks, origin):
        send(producer, chunks, origin)
        heard_at, flush = time.monotonic() + 1.2, partial(TransactionalProducer.flush, producer)
        producer.flush = lambda seconds: flush(seconds) if time.monotonic() > heard_at else time.sleep(seconds)

    monkeypatch.setattr(TransactionalProducer, "send", send_slowly)
    ledger.fill(topic, 50)
    with running(Relay(settings)):
        ledger.drained()
    assert len(ledger.check(topics, topic)) == 50


def test_a_topic_stays_fenced_while_kafka_names_no_controller(settings, ledger, topics, monkeypatch):
    topic, list_topics, asked = topics.create(1, COMPACTED), AdminClient.list_topics, []

    def without_controller(admin, *arguments, **named):
        asked.append(found := list_topics(admin, *arguments, **named))
        found.controller_id = -1
        return found

    with running(Relay(settings, tuning=Tuning(describe_every=0.05))):
        ledger.record(topic, "k")
        ledger.drained()
        monkeypatch.setattr(AdminClient, "list_topics", without_controller)
        wait_until(lambda: ledger.record(topic, "k") and (ledger.drained() or len(asked) > 6))
        for _ in range(2):
            ledger.record(topic, "k")
            ledger.drained()
    offsets = [message.offset() for message in ledger.check(topics, topic)]
    assert offsets == list(range(0, 2 * len(offsets), 2))  # each transaction's marker takes an offset
    assert ledger.count("partitionings", "topic_id IS NOT NULL") == 1


def test_a_relay_that_is_fenced_by_a_copy_of_its_database_goes_on(settings, ledger, topics):
    topic = topics.create(3, COMPACTED)
    with running(Relay(settings)):
        ledger.fill(topic, 100)
        ledger.drained()
        [(name,)] = ledger.sql("SELECT id FROM outbox.transactional_ids")
        copy = TransactionalProducer(settings, Route(True, 100_000), name)
        copy.initialise(bounded())
        copy.discard()
        ledger.fill(topic, 100)
        ledger.drained()
    assert len(ledger.check(topics, topic)) == 200


def test_a_relay_frozen_in_a_backlog_leaves_every_key_on_its_last_value(settings, ledger, topics, spawn):
    topic = topics.create(4, COMPACTED)
    active = spawn("relay", OUTBOX_LEASE_SECONDS="1")
    ledger.fill(topic, 30_000, keys=30_000)
    wait_until(lambda: ledger.count("sent_batches") > 10)
    active.freeze()
    ledger.fill(topic, 30_000, keys=30_000)
    with running(Relay(settings)):
        ledger.drained()
        active.thaw()
        wait_until(lambda: "Standing by" in active.log)
    last = {message.key(): dict(message.headers())["ce_id"].decode() for message in ledger.check(topics, topic)}
    assert last == {key: ids[-1] for key, ids in ledger.committed[topic].items()}


@pytest.mark.parametrize(
    ("which", "fenced"), [("compacted", [False, True]), ("all", [True, True]), ("none", [False, False])]
)
def test_the_setting_says_which_topics_are_written_in_transactions(settings, ledger, topics, which, fenced):
    names = [topics.create(), topics.create(1, {"cleanup.policy": "compact,delete"})]
    with running(Relay(changed(settings, fenced_topics=which, kafka={"socket.timeout.ms": 30_000}))):
        for name in names * 2:
            ledger.record(name, "k")
            ledger.drained()
    # A transaction's marker takes an offset.
    assert [ledger.check(topics, name)[1].offset() == 2 for name in names] == fenced


def test_refused_events_of_a_fenced_topic_are_the_only_dead_letters(settings, ledger, topics):
    topic, other = topics.create(2, COMPACTED | {"max.message.bytes": "4096"}), topics.create(2, COMPACTED)
    refused = []
    for turn in range(3):
        for name in (topic, other):
            ledger.fill(name, 200, keys=20)
        with ledger.connect() as connection:
            refused.append(str(outbox.record(connection, topic, b"a compacted topic needs a key")))
            refused.append(str(outbox.record(connection, topic, os.urandom(5000), key=f"big{turn}")))
    with running(Relay(settings)):
        ledger.drained()
    assert ledger.held() == dict.fromkeys(refused, "dead")
    for name in (topic, other):  # what was aborted is neither read nor marked
        read = sorted((dict(it.headers())["ce_id"].decode(), it.offset()) for it in ledger.check(topics, name))
        where = "SELECT id::text, kafka_offset FROM outbox.sent JOIN outbox.events ON id = event_id WHERE topic = %s"
        assert read == sorted(ledger.sql(where, [name]))
