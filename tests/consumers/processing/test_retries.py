"""A failure holds its key, and only its key."""

import logging
import threading
import traceback
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import text
from sqlalchemy.orm import sessionmaker

from outbox import OutboxError
from outbox.consumers import PermanentError, RetryLater, dead_letters
from tests.consumers.rig import NEVER_SOON, ONCE, QUICK, distinct_keys, message, write
from tests.support.running import running
from tests.support.waiting import wait_until


def register(consumer, kind, rig, check, **options):
    """The same behaviour as each kind of handler: `check` may raise, and otherwise the event has an effect."""

    def batch(events, session):
        for event in events:
            check(event)
            write(session, event.data)

    def external(event):
        check(event)
        rig.sql("INSERT INTO effects (name) VALUES (%s)", event.data)

    async def coroutine(event):
        external(event)

    functions = {"handler": lambda event, session: batch([event], session), "batch": batch, "external": external}
    getattr(consumer, kind.replace("async", "external"))(rig.topic, **options)(functions.get(kind, coroutine))
    return consumer


def failing(names, error=ValueError):
    def check(event):
        if event.data in names:
            raise error("it failed")

    return check


def make_due(rig):
    rig.sql("UPDATE outbox.parked SET next_attempt_at = now(); UPDATE outbox.parked_keys SET due_at = now()")


def after(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


@pytest.mark.parametrize("kind", ["handler", "batch", "external", "async"])
def test_a_key_waits_for_its_retry_across_a_restart_while_other_keys_and_the_offset_move_on(rig, kind):
    rig.send("a1", "b1", "a2", "b2")
    with running(register(rig.consumer(), kind, rig, failing({"a1"}), retry=NEVER_SOON)):
        rig.wait_for_offset(4)
    assert rig.effects() == ["b1", "b2"]
    (stored,) = rig.letters("retrying")
    assert (stored.data, stored.attempts, stored.error_class, stored.error) == ("a1", 1, "ValueError", "it failed")
    assert 'raise error("it failed")' in stored.traceback
    assert timedelta(minutes=45) < stored.next_attempt_at - stored.changed_at <= timedelta(hours=1)

    rig.send("a3", "b3")
    with running(register(rig.consumer(), kind, rig, failing({}))):
        rig.wait_for_offset(6)
        assert rig.effects() == ["b1", "b2", "b3"]
        make_due(rig)
        rig.send("a4")
        rig.wait_for_effects(7)
        wait_until(lambda: rig.count("parked") == rig.count("parked_keys") == 0)
    assert rig.effects("a") == ["a1", "a2", "a3", "a4"]


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_order_holds_when_events_keep_failing_and_arriving(rig, kind):
    def check(event):
        assert event.attempt > 1 or int(event.data.split("-")[1]) % 17

    names = [f"{key}{n}" for n in range(150) for key in distinct_keys(4)]
    with running(register(rig.consumer(), kind, rig, check, retry=QUICK)):
        for start in range(0, len(names), 60):
            rig.send(*names[start : start + 60])
        effects = rig.wait_for_effects(len(names))
    assert sorted(effects, key=lambda name: name[:3]) == sorted(names, key=lambda name: name[:3])


def test_attempts_are_capped_and_the_idempotency_key_survives_retries_and_replay(rig):
    consumer, calls = rig.consumer(), []

    @consumer.external(rig.topic, retry=QUICK)
    def call(event):
        calls.append((event.attempt, event.id, event.idempotency_key))
        assert len(calls) > 3

    rig.send("a1")
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
        dead_letters.replay(ids=letter.id)
        wait_until(lambda: rig.count("processed_events"))
    assert [attempt for attempt, *_ in calls] == [1, 2, 3, 1]
    assert len({call[1:] for call in calls}) == 1
    assert (letter.attempts, letter.next_attempt_at, letter.holds_key) == (3, None, True)


def test_retry_later_costs_no_attempt_and_waits_as_asked(rig):
    calls = []

    def check(event):
        calls.append((event.attempt, rig.sql("SELECT clock_timestamp()")[0][0]))
        if len(calls) < 4:
            raise RetryLater(timedelta(seconds=0.2))

    rig.send("a1", "a2")
    with running(register(rig.consumer(), "handler", rig, check, retry=ONCE)):
        assert rig.wait_for_effects(2) == ["a1", "a2"]
    assert {attempt for attempt, _ in calls} == {1}
    assert calls[3][1] - calls[0][1] >= timedelta(seconds=0.6)


@pytest.mark.parametrize(("on_dead", "effects"), [("hold", ["b1"]), ("skip", ["a2", "b1"])])
def test_a_permanent_error_gives_up_at_once_and_holds_its_key_unless_told_to_skip(rig, on_dead, effects):
    rig.send("a1", "a2", "b1")
    with running(register(rig.consumer(), "handler", rig, failing({"a1"}, PermanentError), on_dead=on_dead)):
        rig.wait_for_offset(3)
    assert sorted(rig.effects()) == effects
    assert [(letter.data, letter.attempts) for letter in rig.letters()] == [("a1", 1)]


def test_keyless_events_do_not_wait_for_each_other(rig):
    rig.send_raw(message("bad"), message("good"))
    with running(register(rig.consumer(concurrency=1), "handler", rig, failing({"bad"}), retry=NEVER_SOON)):
        assert rig.wait_for_effects(1) == ["good"]


def test_a_key_keeps_its_order_across_handlers(rig):
    consumer = register(rig.consumer(), "external", rig, failing({"a1"}), type="placed", retry=NEVER_SOON)
    register(consumer, "batch", rig, failing({}), type="paid")
    rig.send("a1", "b1", type="placed")
    rig.send("a2", "b2", type="paid")
    with running(consumer):
        rig.wait_for_offset(4)
    assert rig.effects() == ["b1", "b2"]


@pytest.mark.parametrize("kind", ["handler", "batch", "external"])
def test_an_expired_event_is_kept_is_never_attempted_and_holds_nothing(rig, kind):
    rig.send("a1", deadline=after(-1))
    rig.send("a2", deadline=after(3600))
    with running(register(rig.consumer(), kind, rig, failing({}))):
        rig.wait_for_offset(2)
    assert rig.effects() == ["a2"]
    assert [(letter.offset, letter.attempts, letter.holds_key) for letter in rig.letters("expired")] == [(0, 0, False)]


def test_a_deadline_ends_a_wait_a_retry_and_a_dead_letter(rig):
    def check(event):
        failing({"retrying1", "waiting1"})(event)
        failing({"dead1"}, PermanentError)(event)

    with running(register(rig.consumer(), "handler", rig, check, retry=NEVER_SOON)):
        rig.send("waiting1")
        rig.wait_for_letters(1, "retrying")
        rig.send("retrying1", "dead1", "waiting2", deadline=after(3))
        rig.send("retrying2", "dead2")
        expired = rig.wait_for_letters(3, "expired")
        assert sorted(rig.wait_for_effects(2)) == ["dead2", "retrying2"]
    assert {(letter.key, letter.attempts) for letter in expired} == {("retrying", 1), ("dead", 1), ("waiting", 0)}


def test_a_batch_is_one_transaction_and_a_failure_is_narrowed_down_to_the_guilty(rig):
    consumer, sizes = rig.consumer(), []
    guilty = {"k7-0", "k150-1"}

    @consumer.batch(rig.topic, size=200, retry=ONCE)
    def handle(events, session):
        sizes.append(len(events))
        for event in events:
            write(session, event.data)
        assert not guilty & {event.data for event in events}

    names = [f"{key}{n}" for n in range(3) for key in distinct_keys(200)]
    sent = rig.send(*names)
    rig.send_raw(sent[0], sent[-1], {"value": b"not json", "key": "other"})
    with running(consumer):
        rig.wait_for_offset(603)
    assert sorted(rig.effects()) == sorted(set(names) - guilty - {"k7-1", "k7-2", "k150-2"})
    assert {(letter.data, letter.attempts) for letter in rig.letters()} == {
        (name, 1) for name in [*guilty, b"not json"]
    }
    assert 100 < max(sizes) <= 200
    assert len(sizes) < 80
    assert rig.sql("SELECT count(DISTINCT processed_at) FROM outbox.processed_events")[0][0] < len(sizes)


def test_an_external_call_has_no_transaction_open_and_is_marked_only_after_it_returns(rig):
    consumer, during = rig.consumer(), []
    sampled, release = threading.Event(), threading.Event()

    @consumer.external(rig.topic)
    def call(event):
        during.append(rig.sql("SELECT clock_timestamp()")[0][0])
        sampled.set()
        release.wait(60)

    rig.send("a1")
    with running(consumer):
        assert sampled.wait(60)
        # The search for retries has short transactions of its own, which begin at other times.
        open_since = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND xact_start < %s"
        wait_until(lambda: not rig.sql(open_since, during[0]), 20)
        assert rig.count("processed_events") == 0
        release.set()
    assert rig.count("processed_events") == 1


def test_a_parked_event_whose_handler_is_gone_becomes_a_dead_letter(rig):
    rig.send("a1", type="old")
    with running(register(rig.consumer(), "handler", rig, failing({"a1"}), type="old", retry=NEVER_SOON)):
        rig.wait_for_offset(1)
    make_due(rig)
    with running(register(rig.consumer(), "handler", rig, failing({}), type="new")):
        assert rig.wait_for_letters(1)[0].error_class == "NoHandler"


def test_logs_name_the_failure_and_quote_no_payload_or_parameter(rig, caplog):
    caplog.set_level(logging.DEBUG, "outbox")
    consumer = rig.consumer()

    @consumer.handler(rig.topic, retry=QUICK)
    def handle(event, session):
        session.execute(text("SELECT CAST(:card AS integer)"), {"card": event.data})

    rig.send_raw(message("s3cret", id="the-id"))
    with running(consumer):
        rig.wait_for_letters(1)
    assert "the-id" in caplog.text
    assert f"DataError at {__file__}" in caplog.text
    assert "s3cret" not in caplog.text


def test_an_error_that_raises_on_any_attribute_is_stored(rig):
    class ApiError(Exception):
        def __getattr__(self, name):
            return {}[name]

    def fail(event):
        raise ApiError

    consumer = rig.consumer()
    consumer.external(rig.topic, retry=ONCE)(fail)
    rig.send("a1")
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
    assert letter.error_class == "ApiError"
    assert "raise ApiError" in letter.traceback


def test_a_database_error_that_ends_the_run_quotes_no_payload(rig, engine):
    def fail(event, session):
        raise ValueError(event.data)

    rig.sql("ALTER TABLE outbox.parked ADD CHECK (false)")
    consumer = rig.consumer(session_factory=sessionmaker(engine))
    consumer.handler(rig.topic)(fail)
    rig.send("secret1")
    with pytest.raises(OutboxError, match="check constraint") as raised:
        consumer.run()
    assert "secret" not in "".join(traceback.format_exception(raised.value))
