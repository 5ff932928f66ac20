"""Run faults against a system under load, let it settle, and check the result."""

import random
import time
from collections import Counter
from dataclasses import replace

from confluent_kafka import KafkaException

from tests.chaos import checks, faults
from tests.chaos.system import CONSUMERS, GROUP, RELAYS, TOPICS
from tests.chaos.writers import Load, write_once, writing
from tests.support.waiting import wait_until

POISONED = {"good": 0.99, "flaky": 0.006, "postponed": 0.002, "bug": 0.001, "permanent": 0.001}
MIXED = Load(400, 8, 100, 10, {"single": 0.15, "bulk": 0.75, "calls": 0.1}, POISONED)
# The rare faults wait for the consumers to catch up, which must not take long even while other tests use the machine.
LIGHT = replace(MIXED, rate=120, keys=12, topics={"single": 0.3, "bulk": 0.4, "calls": 0.3})
SETTLING_SECONDS = 180

UNFINISHED = """
SELECT EXISTS (SELECT FROM outbox.pending) OR EXISTS (SELECT FROM outbox.parked_keys WHERE due_at IS NOT NULL)"""


def run(system, load, schedule, *, seed, events=0):
    """Write until the schedule has ended and `events` are committed. Returns figures and broken promises."""
    rng, done, started = random.Random(seed), Counter(), time.monotonic()
    for name in (*RELAYS, *CONSUMERS):
        system.start(name)
    with writing(system, load, seed):
        for fault in schedule:
            _wait_for_work(system)
            time.sleep(rng.uniform(0, 1))
            done += faults.fix_and_replay(system)
            print(f"{time.monotonic() - started:6.0f} s  {fault.__name__}", flush=True)
            fault(system, rng)
            done["faults"] += 1
        _wait_for_work(system)
        while (missing := events - system.sql("SELECT count(*) FROM truth")[0][0]) > 0:
            time.sleep(min(missing / load.rate + 1, 5))
            _wait_for_work(system)
            done += faults.fix_and_replay(system)
    if "bug" in load.behaviours:  # so that every run has events that use up their attempts
        # They are too few to open a breaker, which no healthy event would come to close.
        write_once(system, replace(load, behaviours={"bug": 1}, per_transaction=10), rng)
    _settle(system)
    # A dependency's outage can use up a healthy event's attempts. After this, only poison may be dead.
    done += faults.replay()
    _settle(system)
    figures, broken = checks.check(system)
    return figures + done + Counter(seconds=round(time.monotonic() - started)), broken


def shuffled(kinds, count, seed):
    """The whole list comes once before any of it comes again."""
    rng = random.Random(seed)
    return [fault for _ in range(0, count, len(kinds)) for fault in rng.sample(kinds, len(kinds))][:count]


def _wait_for_work(system):
    since = system.last_effect()
    wait_until(lambda: system.check_alive() or system.last_effect() > since, 90, what="the consumers to work")


def _settle(system):
    def idle():
        system.check_alive()
        time.sleep(0.3)
        return not system.sql(UNFINISHED)[0][0]

    def caught_up(topic):
        try:
            committed, ends = system.topics.committed(GROUP, topic), system.topics.ends(topic)
        except KafkaException:  # the coordinator is still loading
            return False
        return [offset or 0 for offset in committed] == ends

    wait_until(idle, SETTLING_SECONDS, what="the relay and the retries to finish")
    for topic in TOPICS:
        wait_until(lambda topic=topic: idle() and caught_up(topic), SETTLING_SECONDS, what=f"{topic} offsets")
    wait_until(idle, SETTLING_SECONDS, what="the retries to finish")
