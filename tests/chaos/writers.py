"""Eight writers on contended rows. The `truth` table commits with their events, and says what order those must keep."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg

import outbox

WRITERS = 8
ROLLED_BACK = 0.05

BUMP = "UPDATE accounts SET version = version + 1 WHERE account = %s RETURNING version"
TRUTH = """
INSERT INTO truth SELECT id, topic, key, %s, place, fate
FROM unnest(%s::uuid[], %s::text[], %s::text[], %s::text[]) WITH ORDINALITY AS given (id, topic, key, fate, place)"""


@dataclass
class Load:
    rate: int  # events a second
    accounts: int  # the contended rows. A transaction updates one, and records on that account's keys
    keys: int  # of each account
    per_transaction: int
    topics: dict[str, float]  # by share
    fates: dict[str, float]


@contextmanager
def writing(world, load, seed):
    world.sql("INSERT INTO accounts SELECT n, 0 FROM generate_series(1, %s) AS n", load.accounts)
    stop = threading.Event()
    with ThreadPoolExecutor(WRITERS) as pool:
        writers = [pool.submit(_write, world, load, random.Random(f"{seed}/{n}"), stop) for n in range(WRITERS)]
        try:
            yield
        finally:
            stop.set()
        for writer in writers:
            writer.result()


def write_once(world, load, chance):
    with psycopg.connect(world.settings.database_url) as connection:
        _transact(connection, load, chance, world.release)


def _write(world, load, chance, stop):
    interval = WRITERS * load.per_transaction / load.rate
    while not stop.wait(0.1):
        with suppress(psycopg.OperationalError), psycopg.connect(world.settings.database_url) as connection:
            while not stop.wait(-time.monotonic() % interval):  # all at the same instant, so that they contend
                _transact(connection, load, chance, world.release)
                connection.rollback() if chance.random() < ROLLED_BACK else connection.commit()


def _transact(connection, load, chance, release):
    account = chance.randint(1, load.accounts)
    messages = [
        outbox.Message(
            _pick(chance, load.topics),
            {"fate": _pick(chance, load.fates), "release": release},
            key=f"{account}/{chance.randrange(load.keys)}",
        )
        for _ in range(load.per_transaction)
    ]
    before = chance.randint(0, len(messages))
    ids = outbox.record_many(connection, messages[:before])
    (version,) = connection.execute(BUMP, [account]).fetchone()
    ids += outbox.record_many(connection, messages[before:])
    columns = zip(*((each.topic, each.key, each.data["fate"]) for each in messages), strict=True)
    connection.execute(TRUTH, [version, ids, *map(list, columns)])


def _pick(chance, shares):
    return chance.choices(list(shares), list(shares.values()))[0]
