"""A message whose key has moved waits for the key's old partition, and never for something that cannot come."""

import threading
from contextlib import contextmanager
from itertools import count

import pytest
from confluent_kafka import Producer
from hypothesis import given
from hypothesis import strategies as st

import outbox
from outbox import migrations, wire
from outbox.console.audit.run import audit
from outbox.consumers import dead_letters
from outbox.consumers.intake.group_progress import ProgressReader
from outbox.consumers.intake.loading import PositionLoader
from outbox.consumers.intake.moved_keys import gives_way
from outbox.consumers.storage.positions import Position
from outbox.consumers.tuning import Tuning
from outbox.monitoring.collector import take_snapshot
from outbox.monitoring.problems import problems
from outbox.relay import Relay
from outbox.wire import OldPlace
from tests.console.audit.test_audit import assert_clean
from tests.consumers.intake.test_broken_logs import lose_the_end
from tests.consumers.intake.test_new_types import INCIDENTS, release
from tests.consumers.intake.test_restores import backup  # noqa: F401
from tests.consumers.processing.test_retries import make_due
from tests.consumers.rig import NEVER_SOON, ONCE, by_key, distinct_keys, message, write, writer
from tests.relay.ledger import Ledger, changed
from tests.relay.topics.test_added_partitions import ATTENTIVE, stored
from tests.support import released
from tests.support.operating import add_unhandled_type, age, consumer_snapshot
from tests.support.running import running
from tests.support.topics import last_segment
from tests.support.waiting import wait_until

OWNED = "SELECT kafka_partition FROM outbox.partition_owners LEFT JOIN outbox.processes ON name = owner"


@pytest.fixture
def rig(rig):
    rig.topic = rig.topics.create(2)
    return rig


def at(partition, name, moved=None, **attributes):
    attributes |= {"movedfrom": moved} if moved else {}
    return message(name, name.rstrip("0123456789"), **attributes) | {"partition": partition}


def waits(rig):
    return dict(rig.sql("SELECT kafka_partition, awaited FROM outbox.positions WHERE awaited IS NOT NULL"))


def owners(rig):
    return dict(rig.sql("SELECT kafka_partition, owner FROM outbox.partition_owners"))


class Slow:
    """Keeps the handler of one event from returning, until the block ends."""

    def __init__(self, name):
        self._name, self._released = name, threading.Event()

    def __call__(self, event):
        assert event.data != self._name or self._released.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._released.set()


@contextmanager
def two_processes(rig, make):
    with running(make()), running(make()):
        wait_until(lambda: len(set(owners(rig).values())) == 2)
        yield


def held_until_a1_ends(rig, partition=1, awaited=(0, 1, 1)):
    slow = Slow("a1")
    with running(writer(rig, slow)):
        with slow:
            wait_until(lambda: waits(rig) == {partition: list(awaited)})
            assert "a2" not in rig.effects()
        wait_until(lambda: "a2" in rig.effects() and not waits(rig))
    assert rig.effects("a")[-2:] == ["a1", "a2"]


def transaction(rig):
    producer = Producer({"bootstrap.servers": rig.topics.bootstrap_servers, "transactional.id": rig.name})
    producer.init_transactions(30)
    return producer


def begin(rig, producer, *messages):
    producer.begin_transaction()
    for it in messages:
        producer.produce(rig.topic, **it)
    producer.flush(30)


def test_a_running_group_reads_a_new_partition_from_its_start_once_the_old_ones_are_finished(rig):
    slow, headers = Slow("a1"), []
    with two_processes(rig, lambda: writer(rig, lambda event: (slow(event), headers.append(event.headers)))):
        with slow:
            rig.topics.add_partitions(rig.topic, 3)
            rig.send_raw(at(0, "a1"), at(1, "b1"), at(2, "c1"), at(2, "b2", "1:1:2"), at(2, "a2", "0:1:2"), at(2, "c2"))
            wait_until(lambda: waits(rig) == {2: [0, 1, 2]})
            assert sorted(rig.effects()) == ["b1", "b2", "c1"]
        rig.wait_for_offset(6)
    assert [rig.effects(key) for key in "abc"] == [["a1", "a2"], ["b1", "b2"], ["c1", "c2"]]
    assert (headers, rig.incidents()) == ([{}] * 6, [])


def test_a_key_that_has_moved_twice_waits_for_both_of_its_old_partitions(rig):
    rig.topics.add_partitions(rig.topic, 4)
    rig.send_raw(at(0, "a0"), at(2, "a1", "0:1:2"), at(3, "a2", "0:1:2,2:1:3"))
    held_until_a1_ends(rig, 3, (2, 1, 3))


@pytest.mark.long
def test_a_finished_place_is_looked_up_once_however_many_messages_name_it(rig, monkeypatch):
    rig.send_raw(at(0, "a0"))
    with running(writer(rig)):
        rig.wait_for_offset(1)
        looks, read = [], ProgressReader.read
        monkeypatch.setattr(ProgressReader, "read", lambda *arguments: looks.append(1) or read(*arguments))
        for offset in (101, 201):
            rig.send_raw(*(at(1, f"a{n}", "0:1:1") for n in range(100)))
            rig.wait_for_offset(offset)
    assert len(looks) == 1


@pytest.mark.long
def test_a_wait_of_over_a_minute_is_a_problem_that_names_the_awaited_partition_until_its_process_is_gone(rig):
    def found():
        return [it.text for it in problems(take_snapshot(rig.settings)) if it.kind == "partition wait"]

    rig.send_raw(at(0, "a1"), at(1, "a2", "0:1:1"))
    slow = Slow("a1")
    with running(writer(rig, slow)):
        with slow:
            wait_until(lambda: waits(rig))
            assert not found()
            age(rig.sql, "positions", "waiting_since", "2 minutes")
            age(rig.sql, "positions", "waiting_seen_at", "2 minutes")
            [text] = wait_until(found)  # so the owner has renewed the one time, and kept the other
            assert f"for partition 0 of {rig.topic} to reach offset 1" in text
        wait_until(lambda: not found())
    rig.sql("UPDATE outbox.positions SET (awaited, waiting_since, waiting_seen_at) = ('{0,9,1}', 'epoch', 'epoch')")
    assert not found()


@pytest.mark.parametrize("retry", [ONCE, NEVER_SOON], ids=["dead", "retrying"])
def test_a_keys_parked_events_keep_their_order_across_partitions_and_processes(rig, retry):
    mended = threading.Event()

    def fail(event):
        if event.data == "a1" and not mended.is_set():
            raise ConnectionError

    with two_processes(rig, lambda: writer(rig, fail, retry=retry)):
        rig.send_raw(at(0, "a1"), at(0, "a2"), at(1, "a3", "0:2:1"), at(1, "a4", "0:2:1"), at(1, "b1"))
        rig.wait_for_offset(5)
        assert rig.effects() == ["b1"]
        mended.set()
        dead_letters.replay(all=True) if retry is ONCE else make_due(rig)
        rig.wait_for_effects(5)
    assert rig.effects("a") == ["a1", "a2", "a3", "a4"]


def test_markers_aborted_messages_and_retention_at_the_end_of_the_old_partition_are_not_waited_for(rig):
    rig.topics.add_partitions(rig.topic, 3)
    producer = transaction(rig)
    begin(rig, producer, at(0, "a1"))
    producer.commit_transaction(30)
    begin(rig, producer, at(0, "aborted"))
    producer.abort_transaction(30)
    rig.send_raw(at(1, "removed"), at(2, "a2", "0:4:2"), at(2, "b2", "1:1:2"))
    rig.topics.remove_below(rig.topic, 1, partition=1)
    with running(writer(rig)):
        assert sorted(rig.wait_for_effects(3)) == ["a1", "a2", "b2"]


def test_an_open_transaction_that_hides_the_old_events_is_not_taken_for_the_end_of_the_log(rig):
    producer = transaction(rig)
    begin(rig, producer, at(0, "aborted"))
    rig.send_raw(at(0, "a1"), at(1, "a2", "0:2:1"))
    with running(writer(rig)):
        wait_until(lambda: waits(rig))
        producer.abort_transaction(30)
        assert rig.wait_for_effects(2) == ["a1", "a2"]


def test_a_place_beyond_the_log_is_waited_for_as_far_as_the_log_goes(rig):
    rig.send_raw(at(0, "a1"), at(1, "a2", "0:5000:1"))
    held_until_a1_ends(rig, awaited=(0, 5000, 1))


def test_partitions_whose_offsets_were_reused_do_not_wait_for_each_other(rig):
    rig.topics.add_partitions(rig.topic, 3)
    with two_processes(rig, lambda: writer(rig)):
        rig.send_raw(at(0, "a1"), at(1, "b1"), at(2, "c1"))
        rig.send_raw(at(0, "b2", "1:2:2"), at(1, "a2", "0:2:2"), at(2, "a3", "0:2:2,1:2:3"))
        rig.wait_for_offset(6)
    assert [rig.effects(key) for key in "ab"] == [["a1", "a2", "a3"], ["b1", "b2"]]


def test_headers_that_name_nothing_real_are_ignored_and_never_reach_a_handler(rig):
    values = [
        "7:5:9",
        "1:99:2",
        "0:1",
        "0:1:1,",
        "-1:5:1",
        "0:1:0",
        f"0:{'9' * 30}:1",
        "0:1:1," * 9999 + "0:1:1",
        b"\xff",
    ]
    keyless = at(1, "keyless", "0:1:1") | {"key": None}
    rig.send_raw(at(0, "a1"), *(at(1, f"k{n}", value) for n, value in enumerate(values)), keyless)
    slow, headers = Slow("a1"), []
    with running(writer(rig, lambda event: (slow(event), headers.append(event.headers)))), slow:
        rig.wait_for_effects(len(values) + 1)
        assert not any(headers)


def test_after_a_restore_a_place_that_was_finished_is_waited_for_again(rig, backup):  # noqa: F811
    slow, is_restored = Slow("a1"), threading.Event()
    with running(writer(rig, lambda event: is_restored.is_set() and slow(event))):
        wait_until(lambda: rig.count("positions") == 2)
        restore = backup()
        rig.send_raw(at(0, "a1"), at(1, "a2", "0:1:1"))
        rig.wait_for_offset(2)
        is_restored.set()
        with slow:
            restore()
            wait_until(lambda: waits(rig))
        assert rig.wait_for_effects(2) == ["a1", "a2"]


@pytest.mark.parametrize("change", ["rewound", "recreated", "truncated"])
def test_a_position_that_its_next_owner_will_take_back_does_not_count(rig, kafka, change, monkeypatch):
    """Partition 0 is loaded only once partition 1 waits, so until then its row is as it was before the change."""
    rig.send_raw(at(0, "x1"), at(0, "x2"))
    with running(writer(rig)):
        rig.wait_for_offset(2)
    if change == "rewound":
        rig.move_offset(0)
    elif change == "recreated":
        rig.topics.recreate(rig.topic, 2)
    else:
        lose_the_end(kafka, last_segment(kafka, rig.topic, 0), 0)
    rig.send_raw(at(0, "a1"), at(1, "a2", "0:1:1"))

    def load(self, names, load=PositionLoader.load):
        names = [name for name in names if name[1] == 1 or waits(rig)]
        return load(self, names) if names else []

    monkeypatch.setattr(PositionLoader, "load", load)
    with running(writer(rig)):
        wait_until(lambda: len(rig.effects("a")) == 2)
    assert rig.effects("a") == ["a1", "a2"]


def test_a_type_that_is_read_back_keeps_its_order_across_partitions_and_its_keys_count_as_overtaken(rig):
    with running(release(rig, "placed")):
        wait_until(lambda: rig.count("positions") == 2)
        rig.topics.add_partitions(rig.topic, 3)
        rig.send_raw(at(0, "a1", type="new"), at(1, "b1", type="new"))
        rig.send_raw(at(1, "a2", "0:1:2", type="new"), at(0, "b2", "1:1:2", type="new"), at(2, "c1", type="placed"))
        rig.wait_for_offset(5)
    slow, consumer = Slow("a1"), release(rig, "placed")
    consumer.handler(rig.topic, type="new")(lambda event, session: (slow(event), write(session, event.data)))
    with running(consumer):
        with slow:
            wait_until(lambda: waits(rig) == {1: [0, 1, 2]} and rig.effects("b") == ["b1", "b2"])
        wait_until(lambda: not rig.count("unhandled_types"))
    assert rig.effects("a") == ["a1", "a2"]
    assert rig.sql(INCIDENTS) == [("type read back", "new", 2, 2)] * 2


def test_events_that_the_old_partitions_owner_never_reads_back_are_waited_for_only_as_long_as_a_deploy_takes(rig):
    skipped = [0]
    tuning = Tuning(clock=lambda: Tuning.clock() + skipped[0])
    with running(release(rig, "placed")), running(release(rig, "placed", "new"), tuning=tuning):
        wait_until(lambda: len(set(owners(rig).values())) == 2)
        [(new,)] = wait_until(lambda: rig.sql(f"{OWNED} WHERE jsonb_array_length(report -> 'routes') = 2"))
        old = 1 - new
        add_unhandled_type(rig.sql, "new", 1, partition=old, consumer=rig.name, topic=rig.topic)
        rig.send_raw(at(old, "a1", type="ignored"))  # since one of the new type would be parked for a while first
        rig.wait_for_offset(1)
        rig.send_raw(at(new, "a2", f"{old}:1:2", type="new"))
        wait_until(lambda: waits(rig))
        skipped[0] = tuning.awaiting_seconds
        assert rig.wait_for_effects(1) == ["a2"]


@pytest.mark.long
def test_the_commits_of_a_process_of_the_last_release_stand_for_its_position(rig, spawn, tmp_path):
    gate = tmp_path / "gate"
    with running(writer(rig)):
        wait_until(lambda: rig.count("positions") == 2 and rig.count("processes"))
        variables = {"NAME": rig.name, "TOPIC": rig.topic, "GATE": str(gate)} | released.variables()
        spawn("consume", "tests.consumers.app:consumer", **variables)
        [(old,)] = wait_until(lambda: rig.sql(f"{OWNED} WHERE name IS NULL"))
        producer = transaction(rig)
        begin(rig, producer, at(old, "wait1"))
        producer.commit_transaction(30)
        rig.send_raw(at(1 - old, "wait2", f"{old}:2:2"))
        wait_until(lambda: waits(rig))
        gate.touch()
        assert rig.wait_for_effects(2) == ["wait1", "wait2"]


@pytest.mark.parametrize("policy", ["delete", pytest.param("compact", marks=pytest.mark.long)])
def test_partitions_added_under_a_backlog_reorder_nothing_for_processes_on_another_database(rig, services, policy):
    def record(version):
        with ledger.connect() as connection:
            outbox.record_many(connection, [outbox.Message(rig.topic, f"{key}{version}", key=key) for key in keys])
        ledger.drained()

    rig.topics.alter(rig.topic, {"cleanup.policy": policy})
    ledger, keys = Ledger(changed(rig.settings, database_url=services.create_database())), distinct_keys(40)
    migrations.migrate(ledger.settings)
    versions, caught_up = count(), threading.Event()

    def stay_behind_in_partition_0(event):
        assert event.partition != 0 or caught_up.wait(60)

    with (
        running(Relay(ledger.settings, tuning=ATTENTIVE)),
        two_processes(rig, lambda: writer(rig, stay_behind_in_partition_0)),
    ):
        record(next(versions))
        for total in (3, 5):
            rig.topics.add_partitions(rig.topic, total)
            wait_until(lambda total=total: record(next(versions)) or stored(ledger)[0][0] == total)
            record(next(versions))
        wait_until(lambda: waits(rig) and len(owners(rig)) == 5)
        caught_up.set()
        expected = [f"{key}{version}" for version in range(next(versions)) for key in keys]
        assert by_key(rig.wait_for_effects(len(expected))) == by_key(expected)
        wait_until(lambda: consumer_snapshot(rig).lag == 0)
    for settings in (ledger.settings, rig.settings):
        assert_clean(audit(settings, strict_order=True))


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4)), min_size=6, max_size=6))
def test_of_partitions_that_all_wait_one_gives_way_and_only_to_a_partition_that_is_past_its_old_events(edges):
    awaited = [OldPlace(partition, 10, count) for partition, count in edges]
    positions = {number: Position(5, 0, awaited=place) for number, place in enumerate(awaited)}
    going = [place for number, place in enumerate(awaited) if gives_way(number, place, positions)]
    assert going
    assert all(awaited[place.partition].partitions >= place.partitions for place in going)


def test_nothing_gives_way_outside_a_circle():
    """With two databases' relays, partition 1 can wait at one's message ahead of the other's old events."""
    positions = {0: Position(5, 0, awaited=OldPlace(1, 9, 2)), 1: Position(5, 0, awaited=OldPlace(0, 5, 2))}
    assert not gives_way(0, OldPlace(1, 9, 2), positions)


@given(st.lists(st.builds(OldPlace, st.integers(0, 99), st.integers(0, 2**59), st.integers(100, 10**6)), max_size=50))
def test_the_header_is_read_as_it_was_written(places):
    assert wire.old_places(wire.moved_from(places)) == tuple(places)
