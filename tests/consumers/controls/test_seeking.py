"""`start` and `seek`, with real consumers."""

import threading
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from outbox import OutboxError
from outbox.consumers import PermanentError, controls, dead_letters
from outbox.consumers.controls import SeekPlan
from outbox.consumers.storage import positions
from outbox.consumers.storage.store import Store
from tests.consumers.controls.support import PROMPT, heartbeat, register, run_up_to
from tests.consumers.intake.test_restores import ago, backup  # noqa: F401 - a fixture
from tests.consumers.rig import QUICK, by_key, message, write, writer
from tests.support import released
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until


def starting(rig, start):
    consumer = rig.consumer(start=start)
    consumer.handler(rig.topic)(lambda event, session: write(session, event.data))
    return consumer


def published(name, partition=0, **age):
    at = datetime.now(UTC) - timedelta(**age)
    return message(name, name.rstrip("0123456789")) | {"partition": partition, "timestamp": int(at.timestamp() * 1000)}


def test_now_is_the_first_start_and_a_later_partition_is_read_from_its_beginning(rig):
    rig.send_raw(published("old1", minutes=1))
    run_up_to(rig, 1, starting(rig, "now"))
    rig.topics.add_partitions(rig.topic, 2)
    rig.send_raw(published("a1"), published("b1", 1, days=1))
    run_up_to(rig, 3, starting(rig, "now"))
    assert (sorted(rig.effects()), rig.incidents()) == (["a1", "b1"], [])


def test_a_start_that_is_added_to_a_consumer_which_has_had_the_topic_skips_nothing(rig):
    register(rig)
    rig.send_raw(published("a1", minutes=1))
    run_up_to(rig, 1, starting(rig, "now"))
    assert rig.effects() == ["a1"]


def test_a_start_in_the_future_is_waited_for(rig):
    rig.send_raw(published("old1", hours=2))
    with running(starting(rig, datetime.now(UTC) + timedelta(days=1)), tuning=PROMPT):
        wait_until(lambda: rig.count("partition_owners"))
        rig.send_raw(published("old2", hours=2), published("a1"))
        assert rig.count("positions") == 0
        for options in ({"again": True}, {"partition": 0}):
            with pytest.raises(OutboxError, match="yet to begin"):
                controls.seek(rig.name, topic=rig.topic, to="now", **options)
        rig.sql("UPDATE outbox.starts SET start_at = now() - interval '1 hour'")
        rig.wait_for_offset(3)
    assert rig.effects() == ["a1"]


def test_a_skip_outlasts_a_restore_and_going_back_runs_only_what_was_skipped(rig, backup):  # noqa: F811
    rig.send("a1")
    run_up_to(rig, 1, writer(rig))
    restore = backup()
    rig.send_raw(published("a2", hours=3))
    run_up_to(rig, 2, writer(rig))
    rig.send_raw(published("skipped1", hours=2), published("skipped2", hours=2), published("a3"))
    assert controls.seek(rig.name, topic=rig.topic, to=4, partition=0) == SeekPlan({0: (2, 4)}, skipped=2)
    assert rig.offsets() == [4]
    restore()
    run_up_to(rig, 5, writer(rig))
    assert rig.effects() == ["a1", "a2", "a3"]
    assert controls.seek(rig.name, topic=rig.topic, to="earliest") == SeekPlan({0: (5, 0)}, first_runs=2)
    run_up_to(rig, 5, writer(rig))
    assert rig.effects() == ["a1", "a2", "a3", "skipped1", "skipped2"]


def test_again_runs_each_event_once_more_under_a_running_consumer_despite_copies_failures_and_a_restart(rig):
    calls, errors, began, gate = [], [], threading.Event(), threading.Event()
    consumer = rig.consumer()

    @consumer.handler(rig.topic, type="plain", retry=QUICK)
    def plain(event, session):
        if event.data == "a2" and errors:
            raise errors.pop()
        if event.data == "a3" and not began.is_set():
            began.set()
            assert gate.wait(60)
        write(session, event.data)

    @consumer.handler(rig.topic, type="once", dedup_by=lambda event: event.data.rstrip("0123456789"))
    def once(event, session):
        write(session, event.data)

    @consumer.external(rig.topic, type="mail")
    def mail(event):
        calls.append(event.idempotency_key)

    def release_the_call_once_it_is_waited_for():
        wait_until(lambda: rig.sql("SELECT 1 FROM outbox.pauses WHERE is_for_seek"))
        gate.set()

    rig.send("before1", type="once")
    rig.send("before2", "inside1", "inside2", type="once")
    rig.send("mail1", type="mail")
    copies = rig.send("a1", "a2", type="plain")
    rig.send_raw(*copies)
    rig.send("a3", type="plain")
    with running(consumer, tuning=PROMPT):
        assert began.wait(60)
        rig.wait_for_offset(9)
        errors.append(ConnectionError())
        threading.Thread(target=release_the_call_once_it_is_waited_for).start()
        plan = controls.seek(rig.name, topic=rig.topic, to=1, partition=0, again=True)
        assert (plan.repeated, list(plan.repeated_calls.values())) == (6, [1])
        rig.wait_for_effects(9)
        wait_until(lambda: len(calls) == 2)
    rig.sql("UPDATE outbox.positions SET next_offset = 1")  # as after a kill, before the position was stored
    rig.send("a4", type="plain")
    run_up_to(rig, 11, consumer)
    assert rig.effects("a") == ["a1", "a2", "a3", "a1", "a2", "a3", "a4"]
    assert (rig.effects("before"), rig.effects("inside"), errors) == (["before1"], ["inside1"] * 2, [])
    assert calls == [calls[0]] * 2


@pytest.mark.parametrize("again", [False, True], ids=["given up", "begun anew"])
def test_a_seek_during_a_rerun_still_knows_that_the_fetched_events_had_been_processed(rig, again):
    effects, consumer = ["a1", "a2", "a3"], rig.consumer()

    @consumer.handler(rig.topic, dedup_by=lambda event: event.data)
    def handle(event, session):
        if len(rig.effects()) == 3:  # it stops with the rest fetched, and so forgotten
            [(owner,)] = rig.sql("SELECT owner FROM outbox.positions")
            controls.pause(rig.name, wait=0)
            wait_until(lambda: rig.sql("SELECT 1 FROM outbox.positions WHERE owner <> %s", owner))
        write(session, event.data)

    rig.send(*effects)
    run_up_to(rig, 3, consumer)
    controls.seek(rig.name, topic=rig.topic, to="earliest", again=True)
    with running(consumer, tuning=PROMPT):
        rig.wait_for_effects(4)
    controls.resume(rig.name)
    if not again:
        controls.seek(rig.name, topic=rig.topic, to="now")
    controls.seek(rig.name, topic=rig.topic, to="earliest", again=again)
    run_up_to(rig, 3, consumer)
    assert rig.effects() == [*effects, "a1", *(effects if again else [])]


def test_pruned_history_runs_only_with_again_and_a_parked_event_may_not_overtake_a_rerun(rig):
    def refuse(event):
        if event.data == "a3":
            raise PermanentError

    rig.send("a1", time=ago(days=40))
    rig.send("a2", "a3")
    run_up_to(rig, 3, writer(rig, refuse))
    rig.sql("DELETE FROM outbox.processed_events WHERE event_time < now() - interval '1 day'")
    rig.sql("UPDATE outbox.consumers SET pruned_up_to = now() - interval '30 days'")
    with pytest.raises(OutboxError, match="Replay or discard them"):
        controls.seek(rig.name, topic=rig.topic, to="earliest", again=True)
    dead_letters.discard(all=True)
    assert controls.seek(rig.name, topic=rig.topic, to="earliest").too_old == 1
    run_up_to(rig, 3, writer(rig))
    assert (rig.effects(), rig.incidents()) == (["a1", "a2"], [("not reread", 0, 0)])

    arguments = ["consumer", "seek", rig.name, "--topic", rig.topic, "--to", "1h", "--again", "--yes"]
    assert "Events that will run again: 2." in outbox_command(rig.settings, *arguments).stdout
    run_up_to(rig, 3, writer(rig))
    assert (rig.effects(), rig.incidents(), rig.letters()) == (["a1", "a2", "a1", "a2"], [], [])


def test_a_seek_that_is_refused_unconfirmed_or_not_obeyed_changes_nothing(rig, engine):
    def seek(**options):
        return controls.seek(rig.name, **{"topic": rig.topic, "to": "now", "engine": engine} | options)

    register(rig)
    rig.send("a1")
    assert seek(dry_run=True).skipped == 1
    for advice, options in {
        "does not read": {"topic": "another"},
        "time zone": {"to": datetime.now(UTC).replace(tzinfo=None)},
        "yet to come": {"to": datetime.now(UTC) + timedelta(days=1)},
        "Give the partition": {"to": 1},
        "from 0 to 1": {"to": 2, "partition": 0},
        "no partition 1": {"partition": 1},
        "not confirmed": {"confirm": lambda plan: False},
    }.items():
        with pytest.raises(OutboxError, match=advice):
            seek(**options)
    heartbeat(rig, obeyed=[])
    with pytest.raises(OutboxError, match="nothing has moved"):
        seek(wait=0)
    heartbeat(rig)
    for control in (seek, lambda: controls.pause(rig.name), lambda: controls.rename(rig.name, "new")):
        with pytest.raises(OutboxError, match="older release"):
            control()
    assert [rig.count(table) for table in ("positions", "pauses", "consumer_names", "actions")] == [0] * 4

    rig.sql("DELETE FROM outbox.processes")
    killed = "INSERT INTO outbox.pauses (consumer, topic, is_for_seek, ends_at, who) VALUES (%s, %s, true, %s, 'x')"
    rig.sql(killed, rig.name, rig.topic, "9999-01-01")
    with pytest.raises(OutboxError, match="Another seek"):
        seek()
    rig.sql("UPDATE outbox.pauses SET ends_at = now()")
    seek(confirm=lambda plan: rig.send("a2"))
    with Store(engine, rig.settings).statements() as rows:  # a load that read the position before the seek
        assert positions.take(rows, rig.name, "late", {(rig.topic, 0): positions.Position(0, 0)}) == set()
    assert rig.sql("SELECT next_offset FROM outbox.positions") == [(1,)]


@pytest.mark.long
def test_a_rebuild_survives_rebalances_and_kills(rig, spawn):
    rig.topic = rig.topics.create(4)
    names = [f"neighbour-{key}-{number}" for number in range(25) for key in "abcdefgh"]
    rig.send(*names)
    processes = [spawn("consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic) for _ in range(2)]
    rig.wait_for_offset(len(names))
    controls.pause(rig.name)
    rig.sql("TRUNCATE effects")
    controls.seek(rig.name, topic=rig.topic, to="earliest", again=True)
    rig.wait_for_offset(0)  # the paused processes have committed it
    controls.resume(rig.name)
    for done in (20, 100):
        rig.wait_for_effects(done)
        processes.pop(0).end()
        processes.append(spawn("consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic))
    wait_until(lambda: sum(rig.offsets()) == len(names), 180)
    assert Counter(rig.effects()) == Counter(names)
    assert by_key(rig.effects()) == by_key(names)


@pytest.mark.long
def test_the_release_is_refused_while_it_runs_and_follows_a_seek_that_was_made_while_it_was_stopped(rig, spawn):
    def start():
        return spawn("consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic, **released.variables())

    rig.send("a1")
    old = start()
    rig.wait_for_offset(1)
    with pytest.raises(OutboxError, match="older release"):
        controls.seek(rig.name, topic=rig.topic, to="now")
    old.terminate()
    assert old.wait(60) == 0
    rig.send("skipped1")
    controls.seek(rig.name, topic=rig.topic, to="now")
    rig.send("a2")
    start()
    rig.wait_for_offset(3)
    assert rig.effects() == ["a1", "a2"]


@pytest.mark.long
def test_a_process_that_was_frozen_during_a_seek_runs_none_of_the_events_that_it_had_in_memory(rig, spawn, tmp_path):
    gate = tmp_path / "gate"
    rig.send("wait1", "wait2", "wait3")
    process = spawn("consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic, GATE=str(gate))
    wait_until(lambda: "Handling wait1" in process.log)
    process.freeze()
    gate.touch()
    controls.seek(rig.name, topic=rig.topic, to="now")
    rig.send("wait4")
    process.thaw()
    wait_until(lambda: "wait4" in rig.effects())
    assert rig.effects() == ["wait1", "wait4"]  # the first had begun
