"""What is pruned, what never is, and that pruning does not open the door to a second effect."""

import json
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from uuid import UUID

import psycopg
import pytest
from confluent_kafka import Consumer as KafkaConsumer
from confluent_kafka import TopicPartition
from sqlalchemy import create_engine, make_url
from sqlalchemy.orm import sessionmaker

import outbox
from outbox.consumers import PermanentError, dead_letters
from outbox.db.connection import DatabaseConnection
from outbox.incidents import IncidentKind
from outbox.maintenance import pruner, retention
from outbox.monitoring.collector import take_snapshot
from outbox.relay import Relay
from tests.consumers.rig import write
from tests.relay.ledger import changed
from tests.relay.reading.test_plans import rows
from tests.support import released
from tests.support.operating import age
from tests.support.running import outbox_command, running
from tests.support.waiting import wait_until

SECOND = timedelta(seconds=1)


def ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).isoformat()


def prune(settings, **changes):
    settings = changed(settings, **changes)
    with DatabaseConnection(settings) as connection:
        return list(pruner.prune(connection.rows, retention.everything(connection.rows, settings)))


def sent_long_ago(ledger, count):
    ledger.fill("history", count)
    ledger.edit_sent("""WITH gone AS (DELETE FROM outbox.pending RETURNING *)
           INSERT INTO sent SELECT event_id, stamp, now() - interval '8 days', stamp, 0 FROM gone""")


def writer(rig, kind="handler", **options):
    consumer = rig.consumer(**{name: options.pop(name) for name in ["session_factory"] if name in options})
    functions = {
        "handler": lambda event, session: write(session, event.data),
        "batch": lambda events, session: [write(session, event.data) for event in events] and None,
        "external": lambda event: rig.sql("INSERT INTO effects (name) VALUES (%s)", event.data),
    }
    getattr(consumer, kind)(rig.topic, **options)(functions[kind])
    return consumer


def rewind(rig):
    client = KafkaConsumer({"bootstrap.servers": rig.settings.bootstrap_servers, "group.id": rig.name})
    client.commit(offsets=[TopicPartition(rig.topic, 0, 0)], asynchronous=False)
    client.close()


def test_by_default_sent_events_last_seven_days_and_nothing_unsent_or_dead_is_touched(settings, ledger, topics, sql):
    topic = topics.create(config={"max.message.bytes": "2000"})
    old, young = ledger.record(topic, "a"), ledger.record(topic, "b")
    dead, behind = ledger.record(topic, "c", bytes(5000)), ledger.record(topic, "c")
    expired = ledger.record(topic, "d", deadline=datetime(2020, 1, 1, tzinfo=UTC))
    delayed, cancelled = (ledger.record(topic, "e", delay=timedelta(days=900)) for _ in range(2))
    with ledger.connect() as connection:
        assert outbox.cancel(connection, cancelled)
    with running(Relay(settings)):
        ledger.drained()
    pending = ledger.record(topic, "f")
    for table, column in (("events", "recorded_at"), ("held", "held_at"), ("cancellations", "requested_at")):
        age(sql, table, column, "400 days")
    age(sql, "sent", "sent_at", "7 days 1 minute", f"event_id = '{old}'")
    age(sql, "sent", "sent_at", "6 days 23 hours", f"event_id = '{young}'")

    ended = outbox_command(settings, "prune", "--json")

    assert +Counter(json.loads(ended.stdout)) == {"sent events": 1}
    kept = {young, dead, behind, delayed, pending}
    assert {row[0] for row in sql("SELECT id::text FROM outbox.events")} == kept | {expired, cancelled}
    with ledger.connect() as connection, pytest.raises(outbox.UnknownEventError, match="pruned"):
        outbox.status(connection, old)

    prune(settings, keep_abandoned=timedelta(days=30))
    assert {row[0] for row in sql("SELECT id::text FROM outbox.events")} == kept
    assert ledger.held() == {dead: "dead", behind: "waiting"}
    assert ledger.count("cancellations") == 0


@pytest.mark.parametrize("state", ["sent", "sent, by the last release", "cancelled", "expired"])
def test_a_pruned_event_is_never_taken_for_a_lost_one(settings, ledger, sql, state):
    event_id = ledger.record("history", "a")
    if state == "cancelled":
        with ledger.connect() as connection:
            assert outbox.cancel(connection, event_id)
    elif state == "expired":
        sql("""INSERT INTO outbox.held (event_id, stamp, size, topic, state, holds)
               SELECT event_id, stamp, size, topic, 'expired', false FROM outbox.pending""")
    else:
        sent_long_ago(ledger, 0)
    for table, column in (("events", "recorded_at"), ("held", "held_at"), ("cancellations", "requested_at")):
        age(sql, table, column, "9 days")
    [(recorded_at,)] = sql("SELECT recorded_at FROM outbox.events")
    sql("SELECT outbox.current_origin()")

    if state.endswith("release"):
        released.command(settings, "prune")
    else:
        prune(settings, keep_abandoned=SECOND)

    assert ledger.count("events") == 0
    lost = UUID(int=1)
    asked = [UUID(event_id), lost], [recorded_at, recorded_at + timedelta(days=2)]
    assert sql("SELECT outbox.lost_events(%s, %s, '{}')", *asked) == [(lost,)]


def test_only_incidents_that_need_no_action_are_pruned_and_after_seven_days(settings, sql):
    sql(
        """INSERT INTO outbox.incidents (
               consumer, topic, kafka_partition, kind, subject, first_offset, last_offset, overtaken_keys, happened_at
           ) SELECT 'c', 't', days, kind, '', keys, 9, keys, now() - days * interval '1 day'
           FROM unnest(%s::text[]) AS kind, unnest('{0,1}'::int[]) AS keys, unnest('{6,8}'::int[]) AS days""",
        [str(kind) for kind in IncidentKind],
    )
    incidents = "SELECT kind, overtaken_keys, kafka_partition AS days FROM outbox.incidents"
    before = set(sql(incidents))
    prune(settings)
    harmless = {
        (kind, keys, 8) for kind in (IncidentKind.GROUP_AHEAD, IncidentKind.GROUP_MOVED_BACK) for keys in (0, 1)
    }
    assert before - set(sql(incidents)) == {*harmless, (IncidentKind.TYPE_READ_BACK, 0, 8)}


def test_a_sent_event_stays_while_a_consumer_has_it_parked(rig, ledger):
    consumer = rig.consumer()

    @consumer.handler(rig.topic)
    def handle(event, session):
        raise PermanentError("no")

    ledger.record(rig.topic, "a", {})
    with running(Relay(rig.settings)), running(consumer):
        rig.wait_for_letters(1)
    age(rig.sql, "sent", "sent_at", "400 days")
    age(rig.sql, "parked", "changed_at", "400 days")
    age(rig.sql, "parked", "event_time", "400 days")

    prune(rig.settings, keep_abandoned=SECOND)
    assert (rig.count("events"), rig.count("parked")) == (1, 1)

    dead_letters.discard(all=True)
    prune(rig.settings)
    assert (rig.count("events"), rig.count("parked")) == (0, 1)


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_an_event_whose_row_was_pruned_is_parked_for_a_decision_after_a_rewind(rig, kind):
    rig.send("a1", "b1", "b2", time=ago(40))
    rig.send("a2", "c1", time=ago(20))
    with running(writer(rig, kind)):
        rig.wait_for_offset(5)
    age(rig.sql, "processed_events", "processed_at", "31 days")
    prune(rig.settings)
    assert rig.count("processed_events") == 2  # they were processed as long ago, but their own times are too recent

    rewind(rig)
    rig.send("a3", "c2")
    with running(consumer := writer(rig, kind)):
        rig.wait_for_offset(7)
        letters = rig.letters()
        assert sorted((each.data, each.error_class) for each in letters) == [
            (name, "PossibleDuplicate") for name in ("a1", "b1", "b2")
        ]
        assert consumer.counts.dead == 3
        wait_until(lambda: "c2" in rig.effects())
        assert sorted(rig.effects()) == ["a1", "a2", "b1", "b2", "c1", "c2"]

        dead_letters.replay(ids=[each.id for each in letters if each.data == "b1"])
        dead_letters.discard(error="PossibleDuplicate")
        rig.wait_for_effects(8)
    assert sorted(rig.effects()[6:]) == ["a3", "b1"]


def test_a_later_event_of_the_key_in_the_same_batch_waits_for_the_decision(rig):
    with running(writer(rig)):
        rig.send("z1", time=ago(40))
        rig.wait_for_offset(1)
    age(rig.sql, "processed_events", "processed_at", "31 days")
    prune(rig.settings)

    rig.send("a1", time=ago(50))
    rig.send("a2", "b1")
    with running(writer(rig, "batch")):
        rig.wait_for_offset(4)
        assert rig.effects() == ["z1", "b1"]
        dead_letters.replay(all=True)
        assert rig.wait_for_effects(4)[2:] == ["a1", "a2"]


def test_old_events_run_as_usual_in_a_consumer_that_has_not_pruned_so_far(rig, ledger):
    rig.sql(
        "INSERT INTO outbox.consumers VALUES ('other', '1 day', DEFAULT), (%s, '30 days', now() - interval '45 days')",
        rig.name,
    )
    prune(rig.settings)
    rig.send("a1", time=ago(40))
    ledger.record(rig.topic, "b", "long-delayed", delay=timedelta(0))
    age(rig.sql, "events", "recorded_at", "60 days")
    with running(Relay(rig.settings)), running(writer(rig)):
        assert sorted(rig.wait_for_effects(2)) == ["a1", "long-delayed"]
    assert rig.sql("SELECT pg_relation_size('outbox.parked')") == [(0,)]  # nothing was ever parked


def test_business_ids_are_never_pruned(rig):
    with running(writer(rig, dedup_by=lambda event: event.key)):
        rig.send("a1", time=ago(40))
        rig.wait_for_offset(1)
        age(rig.sql, "processed_events", "processed_at", "31 days")
        prune(rig.settings)
        assert (rig.count("processed_events"), rig.count("calls")) == (1, 0)
        rig.send("a2")
        rig.wait_for_offset(2)
    assert rig.effects() == ["a1"]


def test_a_discarded_event_does_not_run_after_its_row_is_pruned(rig):
    failing = rig.consumer()
    failing.handler(rig.topic)(lambda event, session: (_ for _ in ()).throw(PermanentError("no")))
    rig.send("a1", time=ago(40))
    with running(failing):
        rig.wait_for_offset(1)
    dead_letters.discard(all=True)
    for left in (1, 0):  # it lasts as long as a processed row would
        age(rig.sql, "parked", "changed_at", "16 days")
        prune(rig.settings, keep_abandoned=timedelta(days=1))
        assert rig.count("parked") == left

    rewind(rig)
    with running(writer(rig)):
        assert rig.wait_for_letters(1)[0].error_class == "PossibleDuplicate"
    assert rig.effects() == []


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
@pytest.mark.parametrize("first", ["prune", "claim"])
def test_a_copy_that_meets_the_pruning_of_its_row_has_no_effect(rig, isolation, first):
    """The pruning commits after the claim has looked at the horizon, and before its insert."""
    url = make_url(rig.settings.database_url).set(drivername="postgresql+psycopg")
    engine = create_engine(url, isolation_level=isolation)
    gate = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted AND objid = 7"
    task = retention.own(rig.name, rig.settings)[0]
    values = {"keep": task.keep, "consumer": rig.name, "after": datetime(2000, 1, 1, tzinfo=UTC), "limit": 10}

    with (
        running(writer(rig, session_factory=sessionmaker(engine))),
        psycopg.connect(rig.settings.database_url) as pruner,
    ):
        sent = rig.send("a1", time=ago(40))
        rig.wait_for_offset(1)
        age(rig.sql, "processed_events", "processed_at", "31 days")
        rig.sql("SELECT setval('outbox.pruning_up_to', 0)")
        rig.sql("""
            CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = 0
            AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(7); RETURN NULL; END';
            CREATE TRIGGER pause BEFORE INSERT ON outbox.processed_events EXECUTE FUNCTION pause()""")
        pruner.execute("SELECT pg_advisory_xact_lock(7)")
        steps = [
            lambda: pruner.execute(rig.settings.qualify(task.statement), values),
            lambda: (rig.send_raw(*sent), wait_until(lambda: rig.sql(gate)[0][0])),
        ]
        for step in steps if first == "prune" else reversed(steps):
            step()
        pruner.commit()
        rig.wait_for_offset(2)
    engine.dispose()
    assert rig.effects() == ["a1"]
    assert [each.error_class for each in rig.letters()] == ["PossibleDuplicate"]


def test_each_consumer_keeps_its_rows_as_long_as_its_own_setting_says(rig):
    rig.send("a1", time=ago(40))
    with running(writer(rig), settings=changed(rig.settings, keep_processed="forever")):
        rig.wait_for_offset(1)
    age(rig.sql, "processed_events", "processed_at", "400 days")
    prune(rig.settings, keep_processed=SECOND)
    assert rig.count("processed_events") == 1

    with running(writer(rig)):  # with no relay
        wait_until(lambda: rig.count("processed_events") == 0)


def test_a_schedule_is_not_overdue_for_having_been_pruned(rig):
    schedules = {"monthly": {"cron": "0 0 1 * *", "topic": rig.topic, "missed": "all"}}
    rig.sql("""INSERT INTO outbox.schedules (name, reached, cron, timezone, success)
               VALUES ('monthly', now() - interval '5 months', '0 0 1 * *', 'UTC', 'processed')""")
    consumer = rig.consumer()
    consumer.handler(rig.topic)(lambda event, session: None)
    with running(Relay(changed(rig.settings, schedules=schedules))), running(consumer):
        wait_until(lambda: rig.count("processed_events") == 5)
    for table, column in (("sent", "sent_at"), ("schedule_runs", "fired_at"), ("processed_events", "processed_at")):
        age(rig.sql, table, column, "40 days")
    age(rig.sql, "processed_events", "event_time", "40 days")

    prune(rig.settings)
    prune(rig.settings)  # a run goes once its event has

    counts = {rig.count(table) for table in ("events", "schedule_runs", "processed_events")}
    assert counts in ({1}, {2})  # two while the latest run is not yet past its time
    [standing] = take_snapshot(rig.settings).schedules
    assert (standing.outcome, standing.overdue) == ("processed", False)


def test_a_long_history_goes_in_bounded_batches_that_wait_for_no_writer(settings, ledger, sql):
    sent_long_ago(ledger, 30_000)
    for number in range(3):
        ledger.record("forms", "k", dedup_key=number)
    age(sql, "dedup_keys", "expires_at", "8 days")
    with ledger.connect() as writing:
        outbox.record(writing, "forms", {}, dedup_key=0)
        batches = prune(settings)
    assert max(batch.rows for batch in batches) <= pruner.MOST_ROWS
    assert (ledger.count("sent"), ledger.count("events"), ledger.count("dedup_keys")) == (0, 4, 1)


def test_batches_are_paced_by_a_time_that_includes_deleting_the_payloads(settings, ledger, sql):
    """The server's clock is replaced by one that only a deleted event moves, by 3 ms."""
    sent_long_ago(ledger, 100)
    sql(f"""
        CREATE SEQUENCE ticks;
        CREATE FUNCTION tick() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM nextval('ticks'); RETURN OLD; END $$;
        CREATE TRIGGER tick BEFORE DELETE ON outbox.events FOR EACH ROW EXECUTE FUNCTION tick();
        CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE plpgsql AS $$
        DECLARE
            passed interval := (nextval('ticks') - 1) * interval '3 ms';
        BEGIN
            PERFORM setval('ticks', 1, false);
            RETURN statement_timestamp() + passed;
        END $$;
        ALTER DATABASE {make_url(settings.database_url).database} SET search_path = public, pg_catalog""")
    batches = [(batch.rows, round(batch.seconds * 1000)) for batch in prune(settings) if batch.what == "sent events"]
    assert batches == [(10, 30), *[(16, 48)] * 5, (10, 30)]


@pytest.mark.parametrize("parked", [0, 25, 49], ids=["first", "middle", "last"])
def test_of_events_marked_together_only_the_parked_one_stays(settings, ledger, sql, parked):
    ids = [UUID(int=number << 32) for number in range(50)]
    sql("INSERT INTO outbox.events (id, topic, type, source) SELECT unnest(%s), 't', 't', 's'", ids)
    sent_long_ago(ledger, 0)
    assert ledger.count("sent_batches") == 1
    sql(
        """INSERT INTO outbox.parked (lane, kafka_offset, kafka_partition, event_id, consumer, source, topic, type)
           VALUES (0, 0, 0, %s, 'c', 's', 't', 't')""",
        str(ids[parked]),
    )
    prune(settings)
    assert sql("SELECT id FROM outbox.events") == sql("SELECT event_id FROM outbox.sent") == [(ids[parked],)]


@pytest.mark.long
def test_under_steady_load_the_tables_level_off_and_every_event_has_one_effect(rig, ledger):
    settings = changed(rig.settings, keep_sent=SECOND, keep_processed=10 * SECOND)
    consumer, stop, recorded = rig.consumer(), threading.Event(), []

    @consumer.batch(rig.topic)
    def handle(events, session):
        events[0].progress(1)
        for event in events:
            write(session, event.data)

    def load():
        with ledger.connect() as connection:
            while len(recorded) < 50_000 and not stop.wait(0.02):
                recorded.append(outbox.record(connection, rig.topic, len(recorded), key=len(recorded) % 7))
                connection.commit()

    writing = threading.Thread(target=load)
    with running(Relay(settings)), running(consumer, settings=settings):
        wait_until(lambda: rig.count("partition_owners"))
        writing.start()
        try:
            wait_until(lambda: rig.count("events") < len(recorded) / 3 > 50, what="pruning under traffic")
            wait_until(lambda: rig.count("consumers WHERE isfinite(pruned_up_to)"), what="processed events to go")
        finally:
            stop.set()
            writing.join()
        rig.wait_for_effects(len(recorded))
        for column in ("processed_at", "event_time"):
            age(rig.sql, "processed_events", column, "1 hour")
        tables = ("events", "sent_batches", "processed_events", "calls", "progress")
        wait_until(lambda: not any(map(rig.count, tables)), what="every table to empty")
    assert sorted(map(int, rig.effects())) == list(range(len(recorded)))


@pytest.mark.parametrize("given", [7, "7", "0d", "1M", "soon", timedelta(0), "-1d"])
def test_a_window_without_a_clear_unit_is_refused(given):
    with pytest.raises(outbox.ConfigurationError, match=r'keep_sent: write a time with its unit.*"30d"'):
        outbox.configure(keep_sent=given)


def test_windows_come_from_variables(monkeypatch):
    monkeypatch.setenv("OUTBOX_KEEP_SENT", " 36 H ")
    monkeypatch.setenv("OUTBOX_KEEP_PROCESSED", "Forever")
    settings = outbox.configure()
    assert (settings.keep_sent, settings.keep_processed) == (timedelta(hours=36), "forever")


@pytest.mark.parametrize("statistics", ["none", "fresh"])
def test_each_batch_reads_its_own_rows_and_not_the_history(settings, ledger, statistics):
    ledger.fill("history", 5000)
    ledger.sql(f"""
        ALTER DATABASE {make_url(settings.database_url).database} SET IntervalStyle = 'iso_8601';
        INSERT INTO outbox.consumers VALUES ('c', '30 days');
        CREATE TEMP TABLE old AS
        SELECT *, gen_random_uuid() AS id, now() - interval '99 days' - row_number() OVER () * interval '1 s' AS at
        FROM outbox.pending;
        INSERT INTO outbox.sent_batches
        SELECT at, event_id, event_id, ARRAY[event_id], ARRAY[stamp], ARRAY[0], ARRAY[0], ARRAY[false] FROM old;
        INSERT INTO outbox.schedule_runs SELECT 's', at, at, at, id, 0 FROM old;
        INSERT INTO outbox.dedup_keys SELECT id::text::bytea, id, at FROM old;
        INSERT INTO outbox.cancellations SELECT id, at, mod(stamp, 2) = 0, false FROM old;
        INSERT INTO outbox.held SELECT id, 0, at, NULL, 0, 't', NULL, 'expired', false FROM old;
        INSERT INTO outbox.activity SELECT at, 'p', 0, 0, 0 FROM old;
        INSERT INTO outbox.failed_attempts SELECT at, 0, 1, id, 'c', 's', 'E' FROM old;
        INSERT INTO outbox.processed_events SELECT at, at, id, 'c', 's' FROM old;
        INSERT INTO outbox.parked (
            lane, kafka_offset, kafka_partition, changed_at, event_time, holds, state,
            event_id, consumer, source, topic, type
        ) SELECT stamp, 0, 0, at, at, false, 'expired', event_id, 'c', 's', 't', 't' FROM old""")
    if statistics == "fresh":
        ledger.sql("ANALYZE")
    with DatabaseConnection(settings) as connection:
        for task in retention.everything(connection.rows, changed(settings, keep_abandoned=SECOND)):
            values = {"keep": task.keep, "consumer": "c", "after": datetime(2000, 1, 1, tzinfo=UTC), "limit": 10}
            plan = connection.rows(f"EXPLAIN (ANALYZE, FORMAT JSON) {task.statement}", **values)[0][0][0]["Plan"]
            is_empty = task.what in ("processes", "incidents") or "original_payloads" in task.statement
            assert (0 if is_empty else 30) <= rows(plan) < 500, task.what
