"""Eight writers on contended rows. The `truth` table commits with their events, and says what order those must keep."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psycopg

import outbox
from tests.chaos.system import FIRST_TYPE

CATCHING_UP_RATE = 200  # events a second
WRITERS = 8
ROLLED_BACK = 0.05
# The second kind comes from a replica that is not yet promoted, and from tables that a restore has just replaced.
OUTAGES = (psycopg.OperationalError, psycopg.InternalError)
OF_NEW_TYPE = 0.2  # the share of events, during a deploy that adds a type

BUMP = "UPDATE accounts SET version = version + 1 WHERE account = %s RETURNING version"
TRUTH = """
INSERT INTO truth SELECT id, topic, key, %s, place, behaviour, type
FROM unnest(%s::uuid[], %s::text[], %s::text[], %s::text[], %s::text[])
    WITH ORDINALITY AS given (id, topic, key, behaviour, type, place)"""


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
        _transact(connection, system, load, rng)


def _write(system, load, rng, stop):
    interval = WRITERS * load.per_transaction / load.rate
    while not stop.wait(0.1):
        with suppress(*OUTAGES), psycopg.connect(system.settings.database_url) as connection:
            while not stop.wait(-time.monotonic() % interval):  # all at the same instant, so that they contend
                if system.is_catching_up and rng.random() > CATCHING_UP_RATE / load.rate:
                    continue
                ids = _transact(connection, system, load, rng)
                if rng.random() < ROLLED_BACK:
                    connection.rollback()
                else:
                    with system.losses.committing(ids):
                        connection.commit()


def _transact(connection, system, load, rng):
    account = rng.randint(1, load.accounts)
    messages = [_message(system, load, rng, account) for _ in range(load.per_transaction)]
    before = rng.randint(0, len(messages))
    ids = outbox.record_many(connection, messages[:before])
    (version,) = connection.execute(BUMP, [account]).fetchone()
    ids += outbox.record_many(connection, messages[before:])
    columns = zip(*((each.topic, each.key, each.data["behaviour"], each.type) for each in messages), strict=True)
    connection.execute(TRUTH, [version, ids, *map(list, columns)])
    return ids


def _message(system, load, rng, account):
    """An event of a new type never fails, because one that is read back late cannot hold up those after it."""
    if (new_type := system.new_type) and rng.random() < OF_NEW_TYPE:
        event_type, behaviour = new_type, "good"
    else:
        event_type, behaviour = FIRST_TYPE, _pick(rng, load.behaviours)
    data, key = {"behaviour": behaviour, "release": system.release}, f"{account}/{rng.randrange(load.keys)}"
    return outbox.Message(_pick(rng, load.topics), data, key=key, type=event_type)


def _pick(rng, shares):
    return rng.choices(list(shares), list(shares.values()))[0]
