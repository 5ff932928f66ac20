"""Run faults against a world under load, let it settle, and hold the inquest."""

import random
import time
from collections import Counter
from dataclasses import replace

from confluent_kafka import KafkaException

from tests.chaos import faults, inquest
from tests.chaos.world import CONSUMERS, GROUP, RELAYS, TOPICS
from tests.chaos.writers import Load, write_once, writing
from tests.support.waiting import wait_until

POISONED = {"good": 0.99, "flaky": 0.006, "early": 0.002, "bug": 0.001, "hopeless": 0.001}
MIXED = Load(400, 8, 100, 10, {"single": 0.15, "bulk": 0.75, "calls": 0.1}, POISONED)
SETTLING_SECONDS = 180

UNFINISHED = """
SELECT EXISTS (SELECT FROM outbox.pending) OR EXISTS (SELECT FROM outbox.parked_keys WHERE due_at IS NOT NULL)"""
LAST_OFFSETS = """
SELECT kafka_partition, max(kafka_offset) FROM outbox.sent JOIN outbox.events ON id = event_id
WHERE topic = %s GROUP BY 1"""


def run(world, load, schedule, *, seed, events=0):
    """Write until the schedule has ended and `events` are committed. Returns figures and broken promises."""
    chance, done, started = random.Random(seed), Counter(), time.monotonic()
    for name in (*RELAYS, *CONSUMERS):
        world.start(name)
    with writing(world, load, seed):
        for fault in schedule:
            _wait_for_work(world)
            time.sleep(chance.uniform(0, 1))
            done += faults.mend(world)
            print(f"{time.monotonic() - started:6.0f} s  {fault.__name__}", flush=True)
            fault(world, chance)
            done["faults"] += 1
        _wait_for_work(world)
        while (missing := events - world.sql("SELECT count(*) FROM truth")[0][0]) > 0:
            time.sleep(min(missing / load.rate + 1, 5))
            _wait_for_work(world)
            done += faults.mend(world)
    if "bug" in load.fates:  # so that every run has events that use up their attempts
        write_once(world, replace(load, fates={"bug": 1}), chance)
    _settle(world)
    # A dependency's outage can use up a healthy event's attempts. After this, only poison may be dead.
    done += faults.replay()
    _settle(world)
    figures, broken = inquest.hold(world)
    return figures + done + Counter(seconds=round(time.monotonic() - started)), broken


def shuffled(kinds, count, seed):
    """Every kind comes once before any comes again."""
    chance = random.Random(seed)
    return [fault for _ in range(0, count, len(kinds)) for fault in chance.sample(kinds, len(kinds))][:count]


def _wait_for_work(world):
    since = world.last_effect()
    wait_until(lambda: world.check_alive() or world.last_effect() > since, 90, what="the consumers to work")


def _settle(world):
    def idle():
        world.check_alive()
        time.sleep(0.3)
        return not world.sql(UNFINISHED)[0][0]

    def caught_up(topic, last_offsets):
        try:
            committed = world.topics.committed(GROUP, topic)
        except KafkaException:  # the coordinator is still loading
            return False
        return all((committed[number] or 0) > last for number, last in last_offsets)

    wait_until(idle, SETTLING_SECONDS, what="the relay and the retries to finish")
    for topic in TOPICS:
        last = world.sql(LAST_OFFSETS, topic)
        wait_until(lambda t=topic, last=last: idle() and caught_up(t, last), SETTLING_SECONDS, what=f"{topic} offsets")
    wait_until(idle, SETTLING_SECONDS, what="the retries to finish")
