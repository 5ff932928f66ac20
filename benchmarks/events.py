"""The events that every contender is given."""

import random
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice

import psycopg

import outbox
from benchmarks.stage import PAYLOAD_BYTES
from outbox.settings import Settings

PER_TRANSACTION = 1000


def messages(topic: str, count: int, keys: int, delay: timedelta | None) -> Iterator[outbox.Message]:
    """JSON of exactly `PAYLOAD_BYTES`, most of it random hexadecimal digits, on keys drawn uniformly."""
    chance = random.Random(count)
    for number in range(count):
        room = PAYLOAD_BYTES - len(f'{{"number":{number},"note":""}}')
        note = chance.randbytes(room).hex()[:room]
        yield outbox.Message(topic, {"number": number, "note": note}, key=f"key-{chance.randrange(keys)}", delay=delay)


def record(settings: Settings, topic: str, count: int, keys: int, *, delay: timedelta | None = None) -> None:
    source = messages(topic, count, keys, delay)
    with psycopg.connect(str(settings.database_url)) as connection:
        while outbox.record_many(connection, islice(source, PER_TRANSACTION)):
            connection.commit()
