"""How late delayed events reach a plain consumer, beside a million that are waiting and without them."""

import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import quantiles

import psycopg
from confluent_kafka import Consumer, TopicPartition

import outbox
from benchmarks import events
from benchmarks.stage import Case, Stage, require
from outbox.settings import Settings
from tests.support.running import Service

WAITING, SAMPLES = 1_000_000, 300


def lateness(stage: Stage) -> Iterator[tuple[float, float]]:
    with stage.database() as empty, stage.database() as crowded:
        events.record(crowded, "later", int(WAITING * stage.scale), 10_000, delay=timedelta(days=7))
        for run in range(stage.runs):
            yield _p99(stage, crowded, run), _p99(stage, empty, run)


def _p99(stage: Stage, settings: Settings, seed: int) -> float:
    """One event at a time, each due within 0.1 s, so that the relay is asleep for some and awake for others."""
    topic, chance, late = stage.topics.create(), random.Random(seed), []
    config = {"bootstrap.servers": settings.bootstrap_servers, "group.id": "unused"}
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Consumer(config)) as reader,
        psycopg.connect(str(settings.database_url)) as connection,
    ):
        relay = Service(settings, Path(folder, "relay.log"), "relay")
        try:
            reader.assign([TopicPartition(topic, 0, 0)])
            for _ in range(1 + SAMPLES):
                due = time.time() + chance.uniform(0, 0.1)
                outbox.record(connection, topic, b"", at=datetime.fromtimestamp(due, UTC))
                connection.commit()
                message = reader.poll(60)
                late.append(time.time() - due)
                require(message is not None and not message.error() and late[-1] > 0, "an event was early or missing")
        finally:
            relay.terminate()
            relay.wait()
    return quantiles(late[1:], n=100)[-1] * 1000  # the first waited for the relay to start


CASES = {"delay": Case(lateness, "under 100 ms", lambda ours, _: ours < 100, unit="ms")}
