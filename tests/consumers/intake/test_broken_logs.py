"""When Kafka loses messages, or gives their offsets to others, the consumer handles all that is there, and says so."""

import os
import shutil
import subprocess
import threading

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewPartitions

from outbox.consumers import dead_letters
from outbox.consumers.tuning import Tuning
from tests.consumers.intake.test_restores import ago
from tests.consumers.rig import ONCE, message, writer
from tests.support.running import outbox_command, running
from tests.support.topics import last_segment
from tests.support.waiting import wait_until


def numbered(first, end, key="a"):
    return [f"{key}{n}" for n in range(first, end)]


def kinds(rig):
    return [kind for kind, *_ in rig.incidents()]


def lose_the_end(kafka, segment, size):
    kafka.stop(kill=True)
    os.truncate(segment, size)
    kafka.start()


def transactional(rig):
    """A function that sends events in one Kafka transaction, which a marker then follows."""
    producer = Producer({"bootstrap.servers": rig.topics.bootstrap_servers, "transactional.id": rig.name})
    producer.init_transactions(30)

    def send(*names, abort=False):
        producer.begin_transaction()
        for name in names:
            producer.produce(rig.topic, **message(name, "a"))
        producer.flush(30)
        producer.abort_transaction(30) if abort else producer.commit_transaction(30)

    return send


class Frozen:
    """A clock that can keep its caller waiting. The consumer then stands still, as under SIGSTOP."""

    def __init__(self):
        self.going, self.waiting = threading.Event(), threading.Event()
        self.going.set()

    def __call__(self):
        if threading.current_thread().name == "outbox-poller" and not self.going.is_set():
            self.waiting.set()
            self.going.wait(120)
        return Tuning.clock()

    def __enter__(self):
        self.going.clear()
        assert self.waiting.wait(30)

    def __exit__(self, *_):
        self.going.set()


def test_after_a_lost_end_every_new_message_is_handled_in_order_whether_the_consumer_ran_or_not(rig, kafka):
    rig.send(*numbered(0, 4))
    segment, clock = last_segment(kafka, rig.topic, 0), Frozen()
    size = segment.stat().st_size
    rig.send(*numbered(4, 10))
    calls, other = [], rig.consumer(name=f"{rig.name}-stopped")
    other.external(rig.topic)(lambda event: calls.append(event.data))
    with running(writer(rig), tuning=Tuning(clock=clock)):
        with running(other):
            rig.wait_for_offset(10, other.name)
        rig.wait_for_offset(10)
        with clock:
            lose_the_end(kafka, segment, size)
            rig.send(*numbered(10, 19))
        rig.wait_for_offset(13)
    with running(other):
        rig.wait_for_offset(13, other.name)
    assert rig.effects() == calls == numbered(0, 19)
    assert kinds(rig) == ["log truncated"] * 2


@pytest.mark.parametrize("count", [2, 5, 9], ids=["shorter", "as long", "longer"])
def test_a_topic_that_is_made_again_under_a_running_consumer_is_read_from_its_start(rig, count):
    clock = Frozen()
    with running(writer(rig), tuning=Tuning(clock=clock, quiet_check_seconds=2)):
        rig.send(*numbered(0, 5))
        rig.wait_for_offset(5)
        with clock:
            rig.topics.recreate(rig.topic)
            rig.send(*numbered(5, 5 + count))
        assert rig.wait_for_effects(5 + count) == numbered(0, 5 + count)
        rig.wait_for_offset(count)
    assert rig.incidents() == [("topic recreated", 0, 4)]


@pytest.mark.long
def test_a_topic_is_read_after_it_is_made_again_although_the_old_one_had_changed_leaders(rig, kafka):
    """A restart of the broker raises the partition's leader epoch, which the new topic then falls below."""
    with running(writer(rig), tuning=Tuning(quiet_check_seconds=1)):
        rig.send("a1")
        rig.wait_for_offset(1)
        kafka.stop(kill=True)
        kafka.start()
        rig.send("a2")
        rig.wait_for_effects(2)
        rig.topics.recreate(rig.topic)
        rig.send("a3")
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
    assert kinds(rig) == ["topic recreated"]


@pytest.mark.long
def test_a_running_consumer_goes_on_when_kafka_is_restored_from_a_copy_of_its_disk(rig, kafka, tmp_path):
    """The topic keeps its id, and its leader epoch falls, since each restart after the copy has raised it."""
    with running(writer(rig), tuning=Tuning(quiet_check_seconds=1)):
        rig.send("a1")
        rig.wait_for_offset(1)
        disk = last_segment(kafka, rig.topic, 0).parent.parent
        kafka.stop(kill=True)
        subprocess.run(["cp", "-a", disk, tmp_path / "copy"], check=True)  # which keeps the index files sparse
        kafka.start()
        kafka.stop(kill=True)
        kafka.start()
        rig.send("a2")
        rig.wait_for_offset(2)
        epoch_before = rig.topics.read(rig.topic)[-1].leader_epoch()
        kafka.stop(kill=True)
        shutil.rmtree(disk)
        shutil.move(tmp_path / "copy", disk)
        kafka.start()
        rig.send("a3")
        assert rig.topics.read(rig.topic)[-1].leader_epoch() < epoch_before
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
    assert "log truncated" in kinds(rig)


def test_events_that_were_parked_in_a_partition_that_the_new_topic_lacks_still_run(rig):
    def fail(event):
        raise ValueError

    rig.topic = rig.topics.create(3)
    rig.send_raw(*(message(name, "a") | {"partition": 2} for name in ("a1", "a2")))
    with running(writer(rig, fail, retry=ONCE)):
        rig.wait_for_offset(2)
    rig.topics.recreate(rig.topic)
    rig.send("a3")
    with running(writer(rig)):
        rig.wait_for_offset(1)
        dead_letters.replay(all=True)
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]


@pytest.mark.parametrize("left", [2, 0])
def test_what_retention_removed_from_a_stopped_consumer_is_reported_and_the_rest_is_handled(rig, left):
    rig.send(*numbered(0, 2))
    with running(writer(rig)):
        rig.wait_for_offset(2)
    rig.send(*numbered(2, 7))
    rig.topics.remove_below(rig.topic, 7 - left)
    with running(writer(rig)):
        rig.wait_for_offset(7)
    assert rig.effects() == numbered(0, 2) + numbered(7 - left, 7)
    assert rig.incidents() == [("removed", 2, 6 - left)]


def test_what_retention_removes_while_a_partition_is_paused_is_reported_exactly(rig):
    release, started = threading.Event(), threading.Event()
    rig.send(*numbered(0, 900))
    consumer = rig.consumer()
    seen = []
    consumer.batch(rig.topic)(
        lambda events, _: (started.set(), release.wait(60), seen.extend(it.offset for it in events))
    )
    with running(consumer, tuning=Tuning(buffer_bytes=10_000)):
        assert started.wait(60)
        wait_until(lambda: rig.sql("SELECT cardinality(sample_offsets) FROM outbox.positions") != [(0,)])
        rig.topics.remove_below(rig.topic, 800)
        release.set()
        rig.wait_for_offset(900)
    [(kind, first, last)] = rig.incidents()
    assert (kind, last, seen) == ("removed", 799, [*range(first), *range(800, 900)])


def test_transaction_markers_and_aborted_messages_are_no_loss_even_once_retention_has_removed_them(rig):
    send = transactional(rig)
    with running(writer(rig), tuning=Tuning(verified_for=0)):
        send("a1")
        send("aborted", abort=True)
        send("a2")
        rig.wait_for_offset(6)
    rig.topics.remove_below(rig.topic, 6)
    with running(writer(rig)):
        send("a3")
        rig.wait_for_offset(8)
    assert (rig.effects(), rig.incidents()) == (["a1", "a2", "a3"], [])


def test_a_lost_end_is_read_again_even_if_a_transaction_marker_lands_on_the_last_offset_that_was_read(rig, kafka):
    with running(writer(rig)):
        rig.send("a0", "a1")
        rig.wait_for_offset(2)
        size = (segment := last_segment(kafka, rig.topic, 0)).stat().st_size
        rig.send("a2", "a3", "a4")
        rig.wait_for_offset(5)
    lose_the_end(kafka, segment, size)
    transactional(rig)("a5", "a6")
    rig.send("a7")
    with running(writer(rig)):
        assert rig.wait_for_effects(8) == numbered(0, 8)


@pytest.mark.long  # the broker's cleaner sleeps for 15 s at a time
def test_compaction_is_no_incident(rig):
    policy = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    rig.topic = rig.topics.create(config=policy)
    with running(writer(rig)):
        for count, name in enumerate(("kept1", "a1"), 1):
            rig.send(name)
            rig.wait_for_offset(count)
    rig.send("a2")
    sent = iter(range(10_000))

    def is_compacted():
        rig.send(f"filler{next(sent)}")  # the cleaner leaves the active segment alone
        return b'"a1"' not in [it.value() for it in rig.topics.read(rig.topic)]

    wait_until(is_compacted, 120)
    with running(writer(rig)):
        wait_until(lambda: "a2" in rig.effects())
    assert (rig.effects("a"), rig.effects("kept"), rig.incidents()) == (["a1", "a2"], ["kept1"], [])


def test_partition_0_lets_go_of_a_missing_partitions_events_once_the_topic_has_that_partition_again(rig, caplog):
    rig.topic = rig.topics.create(2)
    with running(writer(rig)):
        wait_until(lambda: rig.count("positions") == 2)
    rig.topics.recreate(rig.topic)
    with running(writer(rig), tuning=Tuning(quiet_check_seconds=3600)):
        wait_until(rig.incidents)
        rig.topics.admin.create_partitions([NewPartitions(rig.topic, 2)])[rig.topic].result(30)
        wait_until(lambda: f"Partition 0 of topic {rig.topic!r} has changed" in caplog.text)


def test_a_new_topic_with_the_old_ones_history_holds_no_key_for_what_was_pruned_and_hides_no_retention(rig):
    old = rig.send("b1", "a1", time=ago(days=40))
    with running(writer(rig)):
        rig.wait_for_offset(2)
    rig.sql("UPDATE outbox.processed_events SET processed_at = event_time")
    outbox_command(rig.settings, "prune")
    rig.topics.recreate(rig.topic)
    rig.send_raw(*old)
    rig.send("a2")
    rig.topics.remove_below(rig.topic, 1)
    with running(writer(rig)):
        rig.wait_for_offset(3)
    assert (rig.effects("a"), rig.letters()) == (["a1", "a2"], [])
    assert sorted(rig.incidents()) == [("not reread", 1, 1), ("removed", 0, 0), ("topic recreated", 0, 1)]


def test_a_users_tuning_of_fetches_does_not_slow_the_checks(rig):
    rig.send("a1")
    with running(writer(rig)):
        rig.wait_for_offset(1)
    rig.with_kafka({"fetch.min.bytes": 100_000, "fetch.wait.max.ms": 3500})
    rig.send_raw(message("a2" + " " * 200_000, "a"))
    with running(writer(rig)):
        rig.wait_for_effects(2)
