"""An event that cannot be sent is kept with its reason, and holds only its key."""

import os
from datetime import timedelta

import pytest

import outbox
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.buffer.chunk import Chunk
from outbox.relay.buffer.planning import Request
from outbox.relay.lease import Lease, LeaseLost
from outbox.relay.publishing.producer import Producer, usual_route
from outbox.relay.reading import pending
from outbox.relay.results import holds
from outbox.relay.tuning import Tuning
from tests.relay.buffer.test_buffer import destination, row
from tests.relay.ledger import id_of, unreachable_kafka
from tests.support.running import running
from tests.support.waiting import wait_until

BIG = os.urandom(5000)


@pytest.fixture
def topic(topics):
    return topics.create(config={"max.message.bytes": "2048"})


def decide(ledger, event_id, state):
    ledger.sql("UPDATE outbox.held SET state = %s, release_at = now() WHERE event_id = %s", [state, event_id])


def test_only_the_oversized_event_among_small_ones_is_a_dead_letter(settings, ledger, topics, topic):
    ledger.fill(topic, 25, keys=25)
    ledger.forget(topic, "big", big := ledger.record(topic, "big", BIG))
    ledger.fill(topic, 25, keys=25)
    with running(Relay(settings)):
        ledger.drained()
    held = ledger.sql("SELECT event_id::text, state, error_class, error FROM outbox.held")
    assert held == [(big, "dead", "MSG_SIZE_TOO_LARGE", "Broker: Message size too large")]
    ledger.check(topics, topic)


def test_after_a_fatal_error_mid_batch_a_new_producer_resends_in_order(settings, ledger, topics, caplog):
    """The topic's limit is lowered behind the relay's back. So a batch is refused, which stops the producer."""
    topic = topics.create()
    with running(Relay(settings, tuning=Tuning(describe_every=3600))):
        ledger.fill(topic, 1)
        ledger.drained()
        topics.alter(topic, {"max.message.bytes": "20000"})
        ledger.fill(topic, 20_000, keys=3)
        ledger.drained()
    assert 1 <= caplog.text.count("Replacing the producer") <= 4  # each makes the batches a quarter as large
    assert ledger.held() == {}
    ledger.check(topics, topic)


def test_batches_fit_a_topics_small_limit_from_the_start(settings, ledger, topics, caplog):
    small, stock = topics.create(3, {"max.message.bytes": "10000"}), topics.create(3)
    for topic in (small, stock):
        ledger.fill(topic, 10_000, keys=50, size=400)
    with running(Relay(settings)):
        ledger.drained()
    assert "Replacing the producer" not in caplog.text
    assert [len(ledger.check(topics, topic)) for topic in (small, stock)] == [10_000, 10_000]


def test_a_refused_event_holds_its_key_across_a_restart_and_a_replay_keeps_order(settings, ledger, topics, topic):
    before, big, loaded = (ledger.record(topic, "k", data) for data in (b"", BIG, b""))
    other = ledger.record(topic, "j")
    with running(Relay(settings)):
        ledger.drained()
    later, another = ledger.record(topic, "k"), ledger.record(topic, "j")
    with running(Relay(settings)):
        ledger.drained()
        assert ledger.held() == {big: "dead", loaded: "waiting", later: "waiting"}
        assert set(map(id_of, topics.read(topic))) == {before, other, another}

        decide(ledger, big, "replaying")  # too soon: it is refused again
        wait_until(lambda: ledger.held() == {big: "dead", loaded: "waiting", later: "waiting"})

        ledger.sql("UPDATE outbox.events SET payload = '' WHERE id = %s", [big])
        decide(ledger, big, "replaying")
        ledger.record(topic, "k")
        wait_until(lambda: ledger.count("sent") == 7)
    assert ledger.held() == {}
    ledger.check(topics, topic)


def test_discarding_a_dead_letter_releases_its_key_in_order_under_traffic(settings, ledger, topics, topic):
    ledger.forget(topic, "k0", big := ledger.record(topic, "k0", BIG))
    ledger.fill(topic, 50, keys=1)
    with running(Relay(settings)):
        ledger.drained()
        decide(ledger, big, "discarded")
        wait_until(lambda: ledger.record(topic, "k0") and ledger.count("sent") > 50)
        ledger.drained()
    assert ledger.held() == {big: "discarded"}
    ledger.check(topics, topic)


def test_discarding_a_waiting_event_leaves_the_key_held(settings, ledger, topics, topic):
    big, unwanted, last = (ledger.record(topic, "k", data) for data in (BIG, b"", b""))
    with running(Relay(settings)):
        ledger.drained()
        decide(ledger, unwanted, "discarded")
        wait_until(lambda: not ledger.count("held", "release_at IS NOT NULL"))
        ledger.drained()
    assert ledger.held() == {big: "dead", unwanted: "discarded", last: "waiting"}
    assert topics.read(topic) == []


def test_a_dead_letter_stops_holding_its_key_at_its_deadline(settings, ledger, topics, topic):
    ledger.forget(topic, "k0", big := ledger.record(topic, "k0", BIG, deadline=timedelta(hours=1)))
    ledger.fill(topic, 5, keys=1)
    with running(Relay(settings)):
        ledger.drained()
        assert ledger.count("held", "release_at BETWEEN now() + '59 min' AND now() + '60 min'") == 1
        assert ledger.count("sent") == 0
        ledger.sql("UPDATE outbox.held SET release_at = now() WHERE release_at IS NOT NULL")
        wait_until(lambda: ledger.count("sent") == 5)
    assert ledger.held() == {big: "expired"}
    ledger.check(topics, topic)


def test_a_refused_keyless_event_holds_nothing(settings, ledger, topics):
    topic = topics.create(config={"cleanup.policy": "compact"})
    with ledger.connect() as connection:
        keyless = str(outbox.record(connection, topic, b"a compacted topic needs a key"))
    ledger.fill(topic, 20)
    with running(Relay(settings)):
        ledger.drained()
    assert ledger.held() == {keyless: "dead"}
    ledger.check(topics, topic)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("DELETE FROM outbox.events WHERE id = %s", "has been deleted"),
        ("UPDATE outbox.events SET headers = '[1]' WHERE id = %s", "malformed"),
    ],
)
def test_a_row_damaged_by_hand_is_a_dead_letter_and_stops_nothing_else(settings, ledger, topics, topic, damage, reason):
    ledger.forget(topic, "bad", bad := ledger.record(topic, "bad"))
    ledger.record(topic, "good")
    ledger.sql(damage, [bad])
    ledger.sql("UPDATE outbox.events SET deadline = 'infinity'")
    with running(Relay(settings)):
        ledger.drained()
    assert ledger.held() == {bad: "dead"}
    assert reason in ledger.sql("SELECT error FROM outbox.held")[0][0]
    ledger.check(topics, topic)


def test_an_event_past_its_deadline_is_kept_and_not_published(settings, ledger, topics, topic):
    ledger.record(topic, "k", deadline=timedelta(hours=1))
    ledger.forget(topic, "k", late := ledger.record(topic, "k", deadline=timedelta(milliseconds=1)))
    ledger.record(topic, "k")
    wait_until(lambda: ledger.count("events", "deadline < now()"))
    with running(Relay(settings)):
        ledger.drained()
    assert ledger.held() == {late: "expired"}
    ledger.check(topics, topic)


@pytest.mark.parametrize("ahead", [0, 1], ids=["in-the-producer", "behind-another-event"])
def test_an_event_that_expires_in_memory_during_an_outage_is_not_published(settings, ledger, topics, topic, ahead):
    with unreachable_kafka(settings) as (proxy, cut_off), running(Relay(cut_off)):
        wait_until(ledger.is_asleep)
        ledger.fill(topic, ahead, keys=1)
        ledger.forget(topic, "k0", late := ledger.record(topic, "k0", deadline=timedelta(seconds=1.5)))
        ledger.record(topic, "k0")
        wait_until(lambda: ledger.count("events", "deadline < now() - interval '0.2 s'") if ahead else ledger.held())
        proxy.mend()
        ledger.drained()
    assert ledger.held() == {late: "expired"}
    ledger.check(topics, topic)


def test_a_deposed_relay_can_neither_hold_nor_release(settings, ledger):
    first, second = ledger.record("t", "a"), ledger.record("t", "b")
    old, new = Lease("old", 60), Lease("new", 60)
    with DatabaseConnection(settings) as connection:
        assert old.acquire(connection)
        assert not new.acquire(connection)
        pending.discover(connection, 0)
        [rows] = pending.pages(connection, old, [Request("t", 0, 0, 10, 1000, [])])
        holds.hold(connection, old, rows[:1], [("REFUSED", "why")])
        decide(ledger, first, "replaying")
        ledger.sql("UPDATE outbox.lease SET expires_at = now()")
        assert new.acquire(connection)

        with pytest.raises(LeaseLost):
            pending.pages(connection, old, [Request("t", 0, 0, 10, 1000, [])])
        holds.hold(connection, old, rows[1:], [("REFUSED", "why")])
        assert holds.release(connection, old) == {}
        assert ledger.held() == {first: "replaying"}
        assert ledger.sql("SELECT event_id::text FROM outbox.pending") == [(second,)]
        assert holds.release(connection, new) == {"t": rows[0].stamp}


def test_a_producer_hears_of_a_refusal_before_it_takes_more(settings, topic):
    def chunk(payload):
        made = Chunk(topic, 0, [row(1, b"key")])
        made.rows[0].payload, made.destination = payload, destination(1)
        return made

    producer = Producer(settings, usual_route(settings))
    producer.send([refused := chunk(BIG)], b"")
    wait_until(lambda: producer.send([], b"") or producer.broken, 20)  # nobody asks for its reports
    producer.send([chunk(b"later")], b"")
    producer.hear_last_reports()
    assert ([failure.chunk for failure in producer.failures()], producer.delivered()) == ([refused], [])
    producer.discard()
