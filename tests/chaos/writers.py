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
INSERT INTO truth SELECT id, topic, key, %s, place, behaviour
FROM unnest(%s::uuid[], %s::text[], %s::text[], %s::text[])
    WITH ORDINALITY AS given (id, topic, key, behaviour, place)"""


@dataclass
class Load:
    rate: int  # events a second
    accounts: int  # the contended rows. A transaction updates one, and records on that account's keys
    keys: int  # of each account
    per_transaction: int
    topics: dict[str, float]  # by share
    behaviours: dict[str, float]


@contextmanager
def writing(system, load, seed):
    system.sql("INSERT INTO accounts SELECT n, 0 FROM generate_series(1, %s) AS n", load.accounts)
    stop = threading.Event()
    with ThreadPoolExecutor(WRITERS) as pool:
        writers = [pool.submit(_write, system, load, random.Random(f"{seed}/{n}"), stop) for n in range(WRITERS)]
        try:
            yield
        finally:
            stop.set()
        for writer in writers:
            writer.result()


def write_once(system, load, rng):
    with psycopg.connect(system.settings.database_url) as connection:
        _transact(connection, load, rng, system.release)


def _write(system, load, rng, stop):
    interval = WRITERS * load.per_transaction / load.rate
    while not stop.wait(0.1):
        with suppress(psycopg.OperationalError), psycopg.connect(system.settings.database_url) as connection:
            while not stop.wait(-time.monotonic() % interval):  # all at the same instant, so that they contend
                _transact(connection, load, rng, system.release)
                connection.rollback() if rng.random() < ROLLED_BACK else connection.commit()


def _transact(connection, load, rng, release):
    account = rng.randint(1, load.accounts)
    messages = [
        outbox.Message(
            _pick(rng, load.topics),
            {"behaviour": _pick(rng, load.behaviours), "release": release},
            key=f"{account}/{rng.randrange(load.keys)}",
        )
        for _ in range(load.per_transaction)
    ]
    before = rng.randint(0, len(messages))
    ids = outbox.record_many(connection, messages[:before])
    (version,) = connection.execute(BUMP, [account]).fetchone()
    ids += outbox.record_many(connection, messages[before:])
    columns = zip(*((each.topic, each.key, each.data["behaviour"]) for each in messages), strict=True)
    connection.execute(TRUTH, [version, ids, *map(list, columns)])


def _pick(rng, shares):
    return rng.choices(list(shares), list(shares.values()))[0]
