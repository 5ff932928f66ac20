"""A delayed event goes out when it is due, never before, and takes its place in its key's order then."""

from datetime import UTC, datetime, timedelta

import pytest

import outbox
from outbox.db.connection import DatabaseConnection
from outbox.relay import Relay
from outbox.relay.timers import delayed
from outbox.relay.tuning import Tuning
from tests.relay.ledger import id_of
from tests.relay.reading.test_plans import FEW_BUFFERS, ExplainingConnection, buffers
from tests.support.running import running
from tests.support.timed import publish, status
from tests.support.waiting import wait_until

SOON, WEEK = timedelta(seconds=1), timedelta(days=7)
ALWAYS_SAMPLING = Tuning(timers_sample_every=0)


def test_it_goes_out_when_due_and_holds_nothing_back_meanwhile(settings, ledger, topics):
    topic = topics.create()
    never, second = ledger.record(topic, "k", delay=WEEK), ledger.record(topic, "k", delay=timedelta(seconds=4))
    first = ledger.record(topic, "k")
    with running(Relay(settings)):
        wait_until(lambda: ledger.is_sent(second))
    messages = topics.read(topic)
    assert list(map(id_of, messages)) == [first, second]
    assert messages[1].timestamp()[1] >= int(status(ledger, second).due_at.timestamp() * 1000)
    assert status(ledger, never).state == "scheduled"


def test_a_sleeping_relay_learns_of_an_earlier_due_time_without_polling(settings, ledger, topics):
    topic = topics.create()
    ledger.record(topic, "k", delay=WEEK)
    with running(Relay(settings, tuning=Tuning(longest_sleep=3600, timers_rest=3600))):
        wait_until(ledger.is_asleep)
        event_id = ledger.record(topic, "k", delay=SOON)
        wait_until(lambda: ledger.is_sent(event_id))


def test_once_publishes_what_is_due_by_due_time_and_then_by_call_order(settings, ledger, topics):
    topic, then = topics.create(), datetime.now(UTC) + timedelta(minutes=30)
    with ledger.connect() as connection:
        late = outbox.record_many(connection, [outbox.Message(topic, n, key="k", at=then) for n in range(4500)])
        early = outbox.record(connection, topic, 0, key="k", at=then - SOON)
        outbox.record(connection, topic, 0, key="k", delay=WEEK)
    ledger.sql("UPDATE outbox.scheduled SET due_at = due_at - interval '1 hour'")
    publish(settings)
    assert list(map(id_of, topics.read(topic))) == list(map(str, [early, *late]))


def test_a_deadline_counts_from_the_due_time(ledger):
    at = datetime(2100, 1, 1, tzinfo=UTC)
    assert status(ledger, ledger.record("t", "k", at=at, deadline=SOON)).deadline == at + SOON
    found = status(ledger, ledger.record("t", "k", delay=WEEK, deadline=WEEK))
    assert found.due_at - found.recorded_at >= WEEK
    assert round((found.deadline - found.due_at) / WEEK, 3) == 1


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"at": datetime(2100, 1, 1)}, "time zone"),  # noqa: DTZ001
        ({"at": "tomorrow"}, "time zone"),
        ({"delay": 5}, "timedelta"),
        ({"delay": timedelta.max}, "years 1 to 9999"),
        ({"delay": SOON, "at": datetime.now(UTC)}, "one of them"),
        ({"at": datetime.max.replace(tzinfo=UTC), "deadline": SOON}, "years 1 to 9999"),
    ],
)
def test_a_bad_time_is_refused_before_any_sql(ledger, options, complaint):
    with ledger.connect() as connection:
        with pytest.raises(outbox.InvalidEventError, match=complaint):
            outbox.record(connection, "t", 1, **options)
        assert connection.info.transaction_status.name == "IDLE"


def test_killed_relays_lose_and_reorder_no_delayed_event(settings, ledger, topics, spawn):
    topic, brisk = topics.create(3), settings.model_copy(update={"lease_seconds": 1})
    with ledger.connect() as connection:
        messages = [outbox.Message(topic, n, key=f"k{n % 7}", delay=n * SOON / 1000) for n in range(8000)]
        for message, event_id in zip(messages, outbox.record_many(connection, messages), strict=True):
            ledger.committed[topic][message.key.encode()].append(str(event_id))
    for _ in range(2):
        before, relay = ledger.count("sent"), spawn("relay", settings=brisk)
        wait_until(lambda before=before: ledger.count("sent") > before or not ledger.count("scheduled"))
        relay.end()
    spawn("relay", settings=brisk)
    wait_until(lambda: not ledger.count("scheduled"))
    ledger.drained()
    ledger.check(topics, topic)


def test_100_000_waiting_events_cost_a_due_one_nothing(settings, ledger):
    ledger.sql("""
        INSERT INTO outbox.scheduled
        SELECT gen_random_uuid(), now() + interval '7 days', n, 1, 't' FROM generate_series(1, 100000) AS n""")
    ledger.record("t", "k", delay=-SOON)
    with ExplainingConnection(settings) as connection:
        connection.plans = []
        assert delayed.Promoter(connection, ALWAYS_SAMPLING).promote().moved == 1
    assert 0 < max(map(buffers, connection.plans)) < FEW_BUFFERS
    assert ledger.count("pending") == 1


def test_an_old_snapshot_does_not_make_the_timers_walk_dead_rows(settings, ledger):
    with ledger.connect(autocommit=True) as report, ExplainingConnection(settings) as connection:
        ledger.sql("""
            INSERT INTO outbox.scheduled
            SELECT gen_random_uuid(), now(), n, 1, 't' FROM generate_series(1, 30000) AS n""")
        report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        promoter = delayed.Promoter(connection, ALWAYS_SAMPLING)
        assert sum(promoter.promote().moved for _ in range(17)) == 30_000
        connection.plans = []
        promoter.promote()
        delayed.Promoter(connection, ALWAYS_SAMPLING).promote()
    with_a_watermark, without = map(buffers, connection.plans)
    assert with_a_watermark < FEW_BUFFERS < without


def test_an_event_whose_commit_is_slow_is_not_left_below_the_watermark(settings, ledger):
    with ledger.connect() as slow, DatabaseConnection(settings) as connection:
        outbox.record(slow, "t", 1, delay=-WEEK)
        slow.execute("SET CONSTRAINTS outbox.stamp_at_commit IMMEDIATE")
        promoter = delayed.Promoter(connection, ALWAYS_SAMPLING)
        assert [promoter.promote().moved for _ in range(4)] == [0] * 4
        slow.commit()
        assert promoter.promote().moved == 1
