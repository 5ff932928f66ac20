"""A backlog as an application makes it: `record()` calls from concurrent writers, in small transactions."""

import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import psycopg

import outbox
from benchmarks import events
from benchmarks.events import Load
from outbox.settings import Settings

LOAD = Load(200_000, topics=50)
WRITERS, MOST_PER_TRANSACTION, ROLLED_BACK = 8, 5, 0.05


def fill(settings: Settings, load: Load, topics: list[str]) -> None:
    with ProcessPoolExecutor(WRITERS, get_context("spawn")) as pool:
        list(pool.map(partial(_write, str(settings.database_url), load, topics), range(WRITERS)))


def _write(url: str, load: Load, topics: list[str], writer: int) -> None:
    """Each writer has keys of its own, so a key's commit order is that of its events' numbers.

    The numbers of a transaction that rolls back are used again, so publishing it would show as a duplicate.
    """
    chance, numbers = random.Random(writer), range(writer, load.count, WRITERS)
    with psycopg.connect(url, options="-c synchronous_commit=off") as connection:
        while numbers:
            size = chance.randint(1, MOST_PER_TRANSACTION)
            for number in numbers[:size]:
                key = chance.randrange(writer, load.keys, WRITERS)
                topic, payload = topics[key % len(topics)], events.payload(number, load.size)
                trace = f"00-{chance.randbytes(16).hex()}-{chance.randbytes(8).hex()}-01"
                outbox.record(connection, topic, payload, key=f"key-{key}", headers={"traceparent": trace})
            if chance.random() < ROLLED_BACK:
                connection.rollback()
            else:
                connection.commit()
                numbers = numbers[size:]
