import asyncio
import json
import signal
import threading

import pytest
from sqlalchemy import text

from outbox.consumers.service import HandlerStuck
from tests.consumers.rig import ONCE, QUICK, distinct_keys, write
from tests.support.running import running
from tests.support.waiting import wait_until


@pytest.fixture
def start(rig, spawn):
    return lambda **more: spawn("consume", "tests.consumers.app:consumer", NAME=rig.name, TOPIC=rig.topic, **more)


def test_a_timed_out_handler_cannot_commit_late_and_holds_its_key_until_it_returns(rig, caplog):
    consumer, release, calls = rig.consumer(), threading.Event(), []

    @consumer.handler(rig.topic, timeout=1, retry=QUICK)
    def handle(event, session):
        calls.append(event.data)
        write(session, f"{event.data} in attempt {event.attempt}")
        if (event.data, event.attempt) == ("a1", 1):
            release.wait(60)

    rig.send("a1", "a2")
    with running(consumer):
        wait_until(lambda: "past its timeout" in caplog.text)
        wait_until(lambda: not rig.sql("SELECT 1 FROM pg_locks WHERE relation = 'effects'::regclass"))
        rig.send("b1")
        rig.wait_for_effects(1)
        assert calls == ["a1", "b1"]
        release.set()
        assert rig.wait_for_effects(3) == ["b1 in attempt 1", "a1 in attempt 2", "a2 in attempt 1"]


def test_a_handler_that_hangs_in_sql_is_cut_off_and_its_traceback_shows_where(rig):
    consumer = rig.consumer()
    consumer.handler(rig.topic, timeout=0.5, retry=QUICK)(
        lambda _, session: session.execute(text("SELECT pg_sleep(600)"))
    )
    rig.send("a1")
    with running(consumer):
        (letter,) = rig.wait_for_letters(1)
    assert (letter.error_class, letter.attempts) == ("HandlerTimeout", 3)
    assert "pg_sleep(600)" in letter.traceback


def test_an_async_call_is_cancelled_at_its_timeout(rig):
    consumer, steps = rig.consumer(), []

    @consumer.external(rig.topic, timeout=0.5, retry=ONCE, on_dead="skip")
    async def call(event):
        try:
            await asyncio.sleep(600 if event.data == "a1" else 0)
        finally:
            await asyncio.sleep(0.1 if event.data == "a1" else 0)
            steps.append(event.data)

    rig.send("a1", "a2")
    with running(consumer):
        rig.wait_for_offset(2)
    assert steps == ["a1", "a2"]
    assert [letter.error_class for letter in rig.letters()] == ["HandlerTimeout"]


def test_an_event_that_always_breaks_its_connection_does_not_pass_for_an_outage(rig):
    consumer, end = rig.consumer(), text("SELECT pg_terminate_backend(pg_backend_pid())")
    consumer.handler(rig.topic, retry=ONCE)(lambda event, session: session.execute(end))
    rig.send("a1")
    with running(consumer):
        assert rig.wait_for_letters(1)[0].error_class == "OperationalError"


def supervise(rig, start, **environment):
    """Start the consumer again whenever it exits, until it has a dead letter. Return the exit codes."""
    codes = []
    for _ in range(8):
        process = start(
            OUTBOX_KAFKA=json.dumps({"session.timeout.ms": 2000, "heartbeat.interval.ms": 300}), **environment
        )
        wait_until(lambda process=process: process.poll() is not None or rig.letters())
        if rig.letters():
            return codes
        codes.append(process.returncode)
    raise AssertionError(f"No dead letter after exits with {codes}")


@pytest.mark.parametrize("kind", ["handler", "batch"])
def test_an_event_that_kills_the_process_becomes_a_dead_letter_and_its_neighbours_do_not(rig, start, kind):
    neighbours = distinct_keys(12, "neighbour")
    rig.send(*neighbours[:6], "segfault1", "segfault2", *neighbours[6:])
    codes = supervise(rig, start, KIND=kind)
    rig.wait_for_offset(14)
    assert codes == [-signal.SIGSEGV] * 4
    assert [(letter.data, letter.error_class) for letter in rig.letters()] == [("segfault1", "ProcessCrashed")]
    assert sorted(rig.effects()) == sorted(neighbours)
    assert rig.count("unfinished_calls") == 0


@pytest.mark.parametrize("kind", ["handler", pytest.param("batch", marks=pytest.mark.long)])
def test_a_stuck_thread_ends_the_process_and_uses_an_attempt_of_its_event_alone(rig, start, kind):
    rig.send("a1", "b1", "wait1", "c1")
    codes = supervise(rig, start, KIND=kind, TIMEOUT="1")
    assert set(codes) == {1}
    assert [(letter.data, letter.error_class, letter.attempts) for letter in rig.letters()] == [
        ("wait1", "HandlerTimeout", 2)
    ]
    start()
    assert sorted(rig.wait_for_effects(3)) == ["a1", "b1", "c1"]


def test_sigterm_finishes_running_handlers_and_starts_no_more(rig, start, tmp_path):
    rig.send("wait1", "wait2")
    process = start(GATE=str(tmp_path / "gate"))
    wait_until(lambda: "Handling wait1" in process.log)
    process.terminate()
    wait_until(lambda: "Stopping" in process.log)
    (tmp_path / "gate").touch()
    assert process.wait(30) == 0
    assert (rig.effects(), rig.offsets(), rig.count("partition_owners")) == (["wait1"], [1], 0)


@pytest.mark.long
def test_sigterm_ends_an_idle_consumer_even_with_no_broker(rig, start, kafka):
    processes = [start(), start()]
    rig.send("a1")
    rig.wait_for_effects(1)
    wait_until(lambda: all("has started" in process.log for process in processes))
    processes[0].terminate()
    assert processes[0].wait(15) == 0
    kafka.stop()
    try:
        processes[1].terminate()
        assert processes[1].wait(15) == 0
    finally:
        kafka.start()


def test_a_stuck_call_that_returns_while_stopping_still_ends_in_an_error(rig, caplog):
    caplog.set_level("INFO", "outbox")
    consumer = rig.consumer(stuck_after=0.3)
    consumer.external(rig.topic, type="late", timeout=0.3)(lambda event: wait_until(lambda: "Stopping" in caplog.text))
    consumer.external(rig.topic, type="slow")(lambda event: wait_until(lambda: consumer.counts.failures))
    rig.send("a1", type="slow")
    rig.send("b1", type="late")
    with pytest.raises(HandlerStuck):
        consumer.run()
