"""Keys run in parallel, nothing starves, memory is bounded, and what is downstream is protected."""

import asyncio
import threading
import time
from collections import Counter

import pytest

from outbox.consumers import PermanentError, dead_letters
from outbox.consumers.scheduling.scheduler import Scheduler
from outbox.consumers.storage.parked import ParkedEvents
from outbox.consumers.tuning import Tuning
from tests.consumers.rig import ONCE, QUICK, distinct_keys, message, write
from tests.support.running import running
from tests.support.waiting import wait_until


def test_keys_of_one_partition_run_in_parallel_by_default(rig):
    consumer, everyone = rig.consumer(), threading.Barrier(8)
    consumer.handler(rig.topic, retry=ONCE)(lambda event, session: write(session, everyone.wait(30)))
    rig.send(*distinct_keys(8))
    with running(consumer):
        assert sorted(rig.wait_for_effects(8)) == list("01234567")


def test_async_calls_share_one_loop_and_concurrency_bounds_them(rig):
    consumer, active, peaks, loops = rig.consumer(), set(), [], set()
    three = asyncio.Barrier(3)

    @consumer.external(rig.topic, concurrency=3, retry=ONCE, timeout=30)
    async def call(event):
        active.add(event.key)
        peaks.append(len(active))
        loops.add(asyncio.get_running_loop())
        await three.wait()
        await asyncio.sleep(0.02)
        active.remove(event.key)

    rig.send(*distinct_keys(12))
    with running(consumer):
        wait_until(lambda: consumer.counts.processed == 12)
    assert (max(peaks), len(loops)) == (3, 1)


def test_a_slow_key_bounds_memory_holds_the_offset_and_starves_no_other_topic(rig, monkeypatch):
    buffered, add = [], Scheduler.add
    monkeypatch.setattr(
        Scheduler, "add", lambda self, it: (add(self, it), buffered.append(len(it.partition.unfinished)))
    )
    consumer, release, urgent, seen = rig.consumer(), threading.Event(), rig.topics.create(), []
    consumer.batch(rig.topic)(lambda events, _: release.wait(60) and seen.extend(event.data for event in events))
    consumer.handler(urgent)(lambda event, session: write(session, event.data))
    names = [f"slow{n}" for n in range(20_000)]
    rig.send(*names)
    with running(consumer, tuning=Tuning(buffer_bytes=1_000_000)):
        wait_until(lambda: len(buffered) > 600)
        rig.send("urgent1", topic=urgent)
        assert rig.wait_for_effects(1) == ["urgent1"]
        wait_until(lambda: rig.topics.committed(rig.name, urgent) == [1])
        assert rig.offsets() == [0]
        assert max(buffered) < 1500
        release.set()
        rig.wait_for_offset(20_000)
    assert seen == names


def test_priority_serves_the_urgent_handler_first(rig):
    consumer, order, release = rig.consumer(concurrency=1), [], threading.Event()
    for kind, priority in (("gate", 9), ("bulk", 0), ("urgent", 5)):
        register = consumer.external(rig.topic, type=kind, priority=priority)
        register(lambda event: release.wait(60) and order.append(event.type))
    for kind, count in (("gate", 1), ("bulk", 5), ("urgent", 5), ("marker", 1)):
        rig.send(*distinct_keys(count, kind), type=kind)
    with running(consumer):
        wait_until(lambda: consumer.counts.unmatched)
        release.set()
        wait_until(lambda: len(order) == 11)
    assert order[:2] == ["gate", "urgent"]


def test_a_rate_limit_spaces_calls(rig):
    consumer, times = rig.consumer(), []
    consumer.external(rig.topic, rate_limit=40)(lambda event: times.append(time.monotonic()))
    rig.send(*distinct_keys(41))
    started = time.monotonic()
    with running(consumer):
        wait_until(lambda: len(times) == 41)
    assert all(moment - started >= (number - 1) / 40 for number, moment in enumerate(sorted(times)))


def test_an_outage_downstream_opens_the_breaker_and_burns_no_ones_attempts(rig, caplog):
    consumer, calls, down = rig.consumer(), Counter(), True

    @consumer.external(rig.topic, concurrency=4, retry=QUICK, breaker=4)
    def call(event):
        calls[event.data] += 1
        if down:
            raise ConnectionError

    rig.send(*distinct_keys(200))
    with running(consumer):
        wait_until(lambda: caplog.text.count("is paused") >= 3)
        assert calls.total() < 25
        down = False
        wait_until(lambda: rig.count("processed_events") == 200)
    assert consumer.counts.dead == 0


def test_poison_events_neither_open_the_breaker_nor_keep_it_open(rig, caplog):
    consumer = rig.consumer()

    @consumer.handler(rig.topic, concurrency=1, retry=QUICK, breaker=10)
    def handle(event, session):
        assert event.data.startswith("good")
        write(session, event.data)

    with running(consumer):
        rig.send(*distinct_keys(9, "few"))
        rig.wait_for_letters(9)
        assert "is paused" not in caplog.text
        rig.send(*distinct_keys(5, "more"))
        wait_until(lambda: "is paused" in caplog.text)
        rig.send("good1")
        assert rig.wait_for_effects(1) == ["good1"]
        assert {letter.attempts for letter in rig.wait_for_letters(14)} == {3}


@pytest.mark.parametrize("parking_takes", [0, 0.7])  # long enough for a measurement to come in between
def test_past_the_cap_on_parked_bytes_the_consumer_pauses_and_says_so(rig, caplog, monkeypatch, parking_takes):
    park = ParkedEvents.park
    monkeypatch.setattr(ParkedEvents, "park", lambda *given, **more: time.sleep(parking_takes) or park(*given, **more))
    consumer, broken = rig.consumer(max_parked_bytes=100_000), True

    @consumer.batch(rig.topic, size=10)
    def handle(events, session):
        if broken:
            raise PermanentError
        for event in events:
            write(session, event.data[0])

    rig.send_raw(*(message([n, "x" * 2000], "one key") for n in range(500)))
    with running(consumer):
        wait_until(lambda: "max_parked_bytes is 100,000" in caplog.text)
        parked = rig.count("parked")
        rig.wait_for_offset(parked)
        assert rig.count("parked") == parked < 60
        broken = False
        dead_letters.replay(all=True)
        assert rig.wait_for_effects(500) == [str(n) for n in range(500)]


def test_poison_at_the_head_of_every_key_does_not_keep_the_breaker_open(rig, caplog):
    consumer = rig.consumer()

    @consumer.handler(rig.topic, retry=QUICK, on_dead="skip", breaker=3)
    def handle(event, session):
        assert event.data == "good"
        write(session, event.data)

    rig.send_raw(*(message(data, "one key") for data in ["bad"] * 5 + ["good"]))
    with running(consumer, tuning=Tuning(longest_probe_seconds=0.02)):
        rig.wait_for_effects(1)
    assert "is paused" in caplog.text
    assert [letter.attempts for letter in rig.letters()] == [3] * 5


def test_a_throttled_handlers_retries_do_not_keep_out_anothers(rig):
    broken, consumer = rig.consumer(), rig.consumer()

    @broken.external(rig.topic)
    def give_up(event):
        raise PermanentError

    rig.send(*distinct_keys(100), type="slow")
    rig.send("b1", type="quick")
    with running(broken):
        rig.wait_for_letters(101)
    dead_letters.replay(type="slow")
    consumer.external(rig.topic, type="slow", rate_limit=0.01)(lambda event: None)
    consumer.handler(rig.topic, type="quick")(lambda event, session: write(session, event.data))
    with running(consumer, tuning=Tuning(retry_bytes_per_handler=20_000)):
        wait_until(lambda: consumer.counts.processed)
        dead_letters.replay(type="quick")
        assert rig.wait_for_effects(1) == ["b1"]


def test_external_calls_that_share_a_business_id_do_not_run_side_by_side(rig):
    consumer, calls = rig.consumer(), []
    consumer.external(rig.topic, dedup_by=lambda event: event.data)(lambda event: (calls.append(1), time.sleep(0.4)))
    rig.send_raw(*(message("invoice-7") for _ in range(5)))
    with running(consumer):
        rig.wait_for_offset(5)
    assert (len(calls), consumer.counts.duplicates) == (1, 4)


def test_at_the_cap_only_the_partition_that_parks_waits_and_the_others_can_still_retry(rig, caplog):
    consumer, other = rig.consumer(max_parked_bytes=100_000), rig.topics.create()

    @consumer.handler(rig.topic)
    def give_up(event, session):
        raise PermanentError

    @consumer.handler(other, retry=QUICK)
    def shaky(event, session):
        assert (event.data, event.attempt) != ("b1", 1)
        write(session, event.data)

    rig.send_raw(*(message("x" * 2000, "one key") for _ in range(300)))
    with running(consumer):
        wait_until(lambda: "max_parked_bytes is 100,000" in caplog.text)
        rig.send("b1", "b2", topic=other)
        assert rig.wait_for_effects(2) == ["b1", "b2"]
        rig.send("c1", topic=other)
        rig.wait_for_effects(3)
        assert rig.count("parked") < 60
