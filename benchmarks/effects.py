"""The whole path: from just before the writer's COMMIT to just after the COMMIT of the handler's effect."""

import random
import time
from collections.abc import Iterator

from sqlalchemy import event
from sqlalchemy.orm import Session, sessionmaker

import outbox
from benchmarks import textbook
from benchmarks.case import Case, Figures
from benchmarks.stage import Stage, background, require, sql
from outbox.consumers import Consumer, Event
from tests.support.running import running
from tests.support.waiting import wait_until

RATE, WARM_UP = 50, 100


def latency(stage: Stage) -> Iterator[Figures]:
    for run in range(stage.runs):
        waits = sorted(_measure(stage, stage.scaled(500, least=20), random.Random(run)))
        yield {"ours": waits[int(0.99 * (len(waits) - 1))], "our_median": waits[len(waits) // 2]}


def _measure(stage: Stage, count: int, rng: random.Random) -> list[float]:
    topic, written, handled = stage.topics.create(1), {}, {}
    with stage.database() as settings, textbook.connected(settings) as engine, background(settings, "relay"):
        textbook.create_tables(settings)
        consumer = Consumer(topic, session_factory=sessionmaker(engine))

        @consumer.handler(topic)
        def handle(given: Event[int], session: Session) -> None:
            session.add(textbook.Effect(number=given.data))
            event.listen(session, "after_commit", lambda _: handled.setdefault(given.data, time.monotonic()))

        with running(consumer, settings=settings):
            for number in range(WARM_UP + count):
                with Session(engine) as session, session.begin():
                    outbox.record(session, topic, number, key=number)
                    written[number] = time.monotonic()
                if number == 0:
                    wait_until(lambda: handled)
                time.sleep(rng.expovariate(RATE))
            wait_until(lambda: len(handled) == len(written))
        require(sql(settings, "SELECT count(*) FROM effects") == len(written), "not every event had one effect")
    return [1000 * (handled[number] - written[number]) for number in range(WARM_UP, WARM_UP + count)]


CASES = {"latency_effect": Case(f"p99 from COMMIT to the handler's effect, at {RATE} events/s", "", "ms", latency)}
