"""Publish a backlog. The clock runs from the start of the relay's process to its exit."""

import time
from collections.abc import Iterator
from functools import partial

import psycopg
from confluent_kafka import OFFSET_END, TopicPartition

from benchmarks import events, textbook
from benchmarks.stage import Stage, python, race, require
from outbox.settings import Settings

PARTITIONS = 6

COPY_TO_TEXTBOOK = """
INSERT INTO textbook_outbox (event_id, topic, key, payload)
SELECT id, topic, key, payload FROM outbox.events ORDER BY id"""


def drain(count: int, keys: int, stage: Stage) -> Iterator[tuple[float, float]]:
    count, topic = int(count * stage.scale), stage.topics.create(PARTITIONS)
    with stage.database() as backlog:
        ids = _fill(backlog, topic, count, keys)

        def rate(*command: str) -> float:
            with stage.database(copy_of=backlog) as settings:
                started = time.monotonic()
                python(settings, *command)
                seconds = time.monotonic() - started
            arrived = {dict(message.headers())["ce_id"].decode() for message in stage.topics.read(topic)}
            require(arrived == ids, f"{command[0]} did not publish exactly the backlog")
            ends = [TopicPartition(topic, number, OFFSET_END) for number in range(PARTITIONS)]
            for emptied in stage.topics.admin.delete_records(ends).values():
                emptied.result(60)
            return count / seconds

        for _ in range(stage.runs):
            yield rate("outbox", "relay", "--once"), rate("benchmarks.textbook")


def _fill(settings: Settings, topic: str, count: int, keys: int) -> set[str]:
    events.record(settings, topic, count, keys)
    engine = textbook.engine(settings.database_url)
    textbook.Base.metadata.create_all(engine)
    engine.dispose()
    with psycopg.connect(str(settings.database_url), autocommit=True) as connection:
        connection.execute(COPY_TO_TEXTBOOK)
        connection.execute("VACUUM ANALYZE")
        return {event_id for (event_id,) in connection.execute("SELECT id::text FROM outbox.events")}


CASES = {"drain": race(partial(drain, 1_000_000, 10_000), target=4)}
