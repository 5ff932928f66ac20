"""When the database goes back in time, or the group's offset moves without it, the consumer misses nothing."""

import subprocess
import threading
from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from sqlalchemy import text

import outbox
from outbox.console.sandbox import LocalPostgres
from outbox.consumers import dead_letters
from outbox.consumers.storage.store import Store
from outbox.relay import Relay
from tests.consumers.processing.test_retries import make_due
from tests.consumers.rig import NEVER_SOON, Rig, by_key, write, writer
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

DEADLOCK = text("DO $$ BEGIN RAISE deadlock_detected; END $$")  # which is tried again from memory, and moves no offset


@pytest.fixture
def backup(rig, programs, tmp_path):
    """Dump the database. That returns a function, which restores it under whatever is running."""

    def take():
        dump, url = tmp_path / "dump", rig.settings.database_url
        subprocess.run([programs / "pg_dump", "--format=custom", f"--file={dump}", url], check=True)
        command = [programs / "pg_restore", "--clean", "--single-transaction", f"--dbname={url}", dump]
        return lambda: wait_until(lambda: subprocess.run(command).returncode == 0)  # it can lose a deadlock

    return take


def ago(**span):
    return (datetime.now(UTC) - timedelta(**span)).isoformat()


def handle_up_to(rig, offset, consumer=None):
    with running(consumer or writer(rig)):
        rig.wait_for_offset(offset)


def test_after_a_restore_the_lost_effects_are_made_again_before_any_later_one(rig, backup):
    rig.send("a1", "b1")
    handle_up_to(rig, 2)
    restore = backup()
    rig.send("a2", "b2")
    handle_up_to(rig, 4)
    restore()
    rig.send("a3", "b3")
    handle_up_to(rig, 6)
    assert by_key(rig.effects()) == ["a1", "a2", "a3", "b1", "b2", "b3"]
    assert rig.incidents() == [("group ahead", 2, 3)]


@pytest.mark.parametrize("later", [["a3"], []], ids=["with traffic", "idle"])
def test_a_restore_under_a_running_consumer_is_noticed_although_the_server_never_restarted(rig, backup, later):
    with running(writer(rig)):
        rig.send("a1")
        rig.wait_for_offset(1)
        restore = backup()
        rig.send("a2")
        rig.wait_for_offset(2)
        restore()
        rig.send(*later)
        assert rig.wait_for_effects(2 + len(later)) == ["a1", "a2", *later]


def test_an_event_whose_claim_waits_for_a_restore_to_commit_overtakes_no_lost_one(rig, programs):
    def has_session(state, query):
        return rig.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = %s AND query ~ %s", state, query)

    url = rig.settings.database_url
    restoring = [programs / "psql", "--quiet", "--set=ON_ERROR_STOP=1", url]
    with running(writer(rig)):
        rig.send("a1")
        rig.wait_for_offset(1)
        dump = subprocess.check_output([programs / "pg_dump", "--clean", "--if-exists", url])
        rig.send("a2")
        rig.wait_for_offset(2)
        with subprocess.Popen(restoring, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as psql:
            psql.stdin.write(b"BEGIN; SET deadlock_timeout = '30s'; DROP TABLE outbox.processed_events CASCADE;\n")
            wait_until(lambda: has_session("Client", "^DROP TABLE"))
            rig.send("a3")
            wait_until(lambda: has_session("Lock", r"\.claim\("))
            psql.communicate(dump + b"COMMIT;")
        assert psql.returncode == 0
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]


def test_no_restore_can_commit_between_the_check_of_the_instance_and_the_writes_that_rely_on_it(rig, engine):
    [(instance,)] = rig.sql("SELECT outbox.instance()")
    with Store(engine, rig.settings).statements(instance), pytest.raises(psycopg.errors.LockNotAvailable):
        rig.sql("SET lock_timeout = '10ms'; DROP TABLE outbox.positions")


def test_a_backup_from_before_the_first_start_goes_back_only_to_where_the_consumer_began(rig, backup):
    restore = backup()
    rig.send("old1", "old2", "a1")
    rig.move_offset(2)  # the group of an earlier program
    handle_up_to(rig, 3)
    restore()
    rig.send("a2")
    handle_up_to(rig, 4)
    assert rig.effects() == ["a1", "a2"]
    assert sorted(rig.incidents()) == [("group ahead", 2, 2), ("not reread", 0, 1)]

    rig.move_offset(0)
    with running(writer(rig)):
        assert rig.wait_for_effects(4) == ["a1", "a2", "old1", "old2"]
    assert "not reread" not in [kind for kind, *_ in rig.incidents()]


def test_a_failover_to_a_lagging_replica_makes_the_lost_effects_first_and_acts_on_no_lost_event(topics):
    def sql(statement, *values):
        with psycopg.connect(settings.database_url, autocommit=True, target_session_attrs="read-write") as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else None

    def record(name):
        with psycopg.connect(settings.database_url, target_session_attrs="read-write") as connection:
            outbox.record(connection, rig.topic, name, key=name.rstrip("0123456789"))

    with LocalPostgres() as primary, LocalPostgres(replica_of=primary) as replica:
        both = primary.url.replace(f":{primary.port}/", f":{primary.port},127.0.0.1:{replica.port}/")
        settings = outbox.configure(database_url=both, bootstrap_servers=topics.bootstrap_servers)
        outbox.migrations.migrate(settings)
        rig = Rig(settings, topics, sql)
        with running(Relay(settings)), running(writer(rig)):
            record("own1")
            rig.send("foreign1")
            rig.wait_for_offset(2)
            wait_until(lambda: sql("SELECT replay_lsn = pg_current_wal_lsn() FROM pg_stat_replication") == [(True,)])
            replica.stop()
            record("own2")
            rig.send("foreign2")
            rig.wait_for_offset(4)
            primary.stop(kill=True)
            replica.start()
            replica.promote()
            record("own3")
            rig.send("foreign3")
            rig.wait_for_offset(6)
        assert by_key(rig.effects()) == ["foreign1", "foreign2", "foreign3", "own1", "own3"]
        assert [(it.data, it.error_class, it.holds_key) for it in rig.letters()] == [("own2", "LostTransaction", False)]


def test_a_missing_row_alone_does_not_make_an_event_lost(rig, services, backup):
    """One event was pruned, and the other comes from another database with the same source."""
    elsewhere = rig.settings.model_copy(update={"database_url": services.create_database()})
    outbox.migrations.migrate(elsewhere)
    for settings, name in ((rig.settings, "pruned1"), (elsewhere, "theirs1")):
        with psycopg.connect(settings.database_url) as connection:
            outbox.record(connection, rig.topic, name, key=name)
        with running(Relay(settings)):
            wait_until(lambda count=1 + (settings is elsewhere): len(rig.topics.read(rig.topic)) == count)
    wait_until(lambda: outbox_command(rig.settings, "prune", OUTBOX_KEEP_SENT="1s") and not rig.count("events"))
    backup()()
    handle_up_to(rig, 2)
    assert (sorted(rig.effects()), rig.letters()) == (["pruned1", "theirs1"], [])


def test_a_restore_repeats_no_external_call_that_is_too_old_for_its_idempotency_key(rig, backup):
    consumer, calls = rig.consumer(), []
    consumer.external(rig.topic)(lambda event: calls.append(event.data))
    with running(consumer):
        wait_until(lambda: rig.count("positions"))
    restore = backup()
    rig.send("a1", time=ago(hours=2))
    rig.send("a2", time=ago(minutes=30))
    handle_up_to(rig, 2, consumer)
    restore()
    rig.send("a3", time=ago(hours=2))  # as old, but no offset has ever passed it
    with running(consumer):
        rig.wait_for_offset(3)
        assert calls == ["a1", "a2", "a2", "a3"]
        assert [(it.data, it.error_class, it.holds_key) for it in rig.letters()] == [("a1", "PossibleDuplicate", False)]
        dead_letters.replay(all=True)
        wait_until(lambda: calls[-1] == "a1")


def test_an_offset_that_somebody_moves_forward_skips_nothing_and_one_moved_back_is_followed(rig):
    rig.send("a1")
    handle_up_to(rig, 1)
    rig.send("a2", "a3")
    rig.move_offset(3)
    with running(writer(rig)):
        assert rig.wait_for_effects(3) == ["a1", "a2", "a3"]
    rig.move_offset(1)
    handle_up_to(rig, 3, again := writer(rig))
    assert (again.counts.duplicates, rig.effects()) == (2, ["a1", "a2", "a3"])
    assert rig.incidents() == [("group ahead", 1, 2), ("group moved back", 1, 2)]


def test_events_are_skipped_on_purpose_by_moving_the_offset_and_deleting_the_position(rig):
    rig.send("a1")
    handle_up_to(rig, 1)
    rig.send("a2", "a3")
    rig.move_offset(2)
    rig.sql("DELETE FROM outbox.positions")
    handle_up_to(rig, 3)
    assert (rig.effects(), rig.incidents()) == (["a1", "a3"], [])


def test_a_group_whose_offsets_are_deleted_goes_on_from_its_position(rig):
    rig.send("a1")
    handle_up_to(rig, 1)
    rig.topics.admin.delete_consumer_groups([rig.name])[rig.name].result(30)
    rig.send("a2")
    handle_up_to(rig, 2, again := writer(rig))
    assert (again.counts.duplicates, rig.effects(), rig.incidents()) == (0, ["a1", "a2"], [])


def test_going_back_leaves_out_and_reports_what_the_consumer_has_pruned(rig):
    """As when a release that keeps no position has run for longer than keep_processed."""
    rig.send("a1", "a2", time=ago(days=40))
    rig.send("a3")
    handle_up_to(rig, 3)
    rig.sql("UPDATE outbox.processed_events SET processed_at = event_time")
    rig.sql("UPDATE outbox.positions SET next_offset = 0")
    outbox_command(rig.settings, "prune")
    assert rig.count("processed_events") == 1
    rig.send("a4")
    handle_up_to(rig, 4)
    assert (rig.effects(), rig.letters()) == (["a1", "a2", "a3", "a4"], [])
    assert rig.incidents() == [("group ahead", 0, 2), ("not reread", 0, 1)]


def test_the_position_never_passes_an_event_that_is_still_running(rig):
    consumer, release = rig.consumer(), threading.Event()
    consumer.handler(rig.topic)(lambda event, session: (event.key != "b" or release.wait(60)) and write(session, 1))
    rig.send("a1", "b1", "c1")
    with running(consumer):
        rig.wait_for_effects(2)
        rig.wait_for_offset(1)
        assert rig.sql("SELECT next_offset FROM outbox.positions") == [(1,)]
        release.set()
    assert rig.sql("SELECT next_offset FROM outbox.positions") == [(3,)]


def caller(rig, calls, **options):
    def call(event):
        calls.append(event.data)
        assert calls != ["shaky1"]

    consumer = rig.consumer()
    consumer.external(rig.topic, retry=NEVER_SOON, **options)(call)
    return consumer


def set_aside(rig, consumer, count):
    with running(consumer):
        return {(it.data, it.error_class, it.holds_key) for it in rig.wait_for_letters(count)}


def test_a_restore_that_brings_back_parked_external_calls_repeats_none_even_with_no_traffic_since(rig, backup):
    consumer = caller(rig, calls := [])
    rig.send("shaky1", "shaky2", time=ago(hours=2))
    handle_up_to(rig, 2, consumer)
    make_due(rig)
    restore = backup()
    with running(consumer):
        wait_until(lambda: rig.count("processed_events") == 2)
    restore()
    assert set_aside(rig, consumer, 2) == {(name, "PossibleDuplicate", False) for name in ("shaky1", "shaky2")}
    assert calls == ["shaky1", "shaky1", "shaky2"]


def test_a_restore_repeats_no_external_call_that_was_read_back(rig, backup):
    rig.send("a1", type="new", time=ago(hours=2))
    handle_up_to(rig, 1, caller(rig, calls := [], type="old"))
    rig.sql("UPDATE outbox.positions SET began_at = now() - interval '1 day'")
    restore = backup()
    with running(consumer := caller(rig, calls, type="new")):
        wait_until(lambda: rig.incidents())
    restore()
    assert (set_aside(rig, consumer, 1), calls) == ({("a1", "PossibleDuplicate", False)}, ["a1"])


def test_a_restore_to_before_the_topic_was_made_again_repeats_no_external_call(rig, backup):
    consumer = caller(rig, calls := [])
    rig.send("a1", "a2", "a3")
    handle_up_to(rig, 3, consumer)
    restore = backup()
    rig.topics.recreate(rig.topic)
    rig.send("b1", time=ago(hours=2))
    handle_up_to(rig, 1, consumer)
    restore()
    assert (set_aside(rig, consumer, 1), calls[3:]) == ({("b1", "PossibleDuplicate", False)}, ["b1"])


def test_a_second_restore_before_the_consumer_has_caught_up_repeats_no_external_call(rig, backup):
    consumer = caller(rig, calls := [], type="call")
    consumer.handler(rig.topic, type="write")(lambda event, session: None)
    with running(consumer):
        wait_until(lambda: rig.count("positions"))
    restore = backup()
    rig.send("a1", type="write")
    rig.send("b1", type="call", time=ago(hours=2))
    handle_up_to(rig, 2, consumer)
    restore()
    stuck = rig.consumer()
    stuck.handler(rig.topic, type="write")(lambda event, session: session.execute(DEADLOCK))
    handle_up_to(rig, 0, stuck)
    restore()
    assert (set_aside(rig, consumer, 1), calls) == ({("b1", "PossibleDuplicate", False)}, ["b1"])


def test_a_copy_that_runs_beside_this_database_is_noticed_and_its_events_are_then_never_taken_for_lost(rig):
    def lost(instance, at="now() - interval '1 minute'"):
        return len(rig.sql(f"SELECT outbox.lost_events(ARRAY[gen_random_uuid()], ARRAY[{at}], ARRAY[%s])", instance))

    def restart():
        before = rig.sql("SELECT split_part(outbox.current_origin(), '.', 2)")[0][0]
        rig.sql("VACUUM FULL outbox.positions")
        rig.sql("SELECT outbox.current_origin()")
        return before

    original = restart()  # this is the copy's first start
    assert (lost(original), lost("unknown"), lost(original, "now() + interval '1 hour'")) == (1, 1, 0)
    own = restart()
    assert (lost(original), lost("unknown"), lost(own)) == (0, 0, 1)
