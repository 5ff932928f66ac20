"""An application and its consumer, written so that both the last release and the current code can run them.

An event's data is its name, which says what its handler does. The part before the last digits is its key.
"""

import os
import sys
import time
from datetime import UTC, datetime, timedelta

import psycopg
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import sessionmaker

import outbox
from outbox.consumers import Consumer, PermanentError, RetryPolicy

TOPIC, SMALL_TOPIC = os.environ["TOPIC"], os.environ["SMALL_TOPIC"]
IS_MENDED = "MENDED" in os.environ
MOST_TRAFFIC = 20_000

# An application's own engine prepares statements, and a new column makes those fail that return all of a table's.
engine = create_engine(make_url(os.environ["OUTBOX_DATABASE_URL"]).set(drivername="postgresql+psycopg"))
consumer = Consumer(os.environ["NAME"], session_factory=sessionmaker(engine))


def record(bind, name, topic=TOPIC, **options):
    return outbox.record(bind, topic, name, key=name.rstrip("0123456789"), **{"type": "once"} | options)


def handle(event, session):
    name = event.data if event.scheduled_for is None else f"run{event.scheduled_for.timestamp():.0f}"
    session.execute(text("INSERT INTO effects (name) VALUES (:name)"), {"name": name})
    if name in ("dead1", "discarded1") and not IS_MENDED:
        raise PermanentError("It cannot be read.")
    if name == "retrying1" and not IS_MENDED:
        raise ConnectionError
    if name == "slow1":
        record(session, "reply1")
        print("The slow handler has begun.", flush=True)
        for _ in range(1000):
            if session.execute(text("SELECT count(*) FROM signals WHERE name = 'finish'")).scalar():
                break
            time.sleep(0.05)
        record(session, "reply2")


# With one attempt, a migration that cost an event an attempt would leave a dead letter.
for each in (TOPIC, SMALL_TOPIC):
    consumer.handler(each, type="once", retry=RetryPolicy(attempts=1))(handle)
consumer.handler(TOPIC, type="retried", retry=RetryPolicy(attempts=10_000, initial=0.2, maximum=0.2))(handle)


def record_every_kind(connection):
    tomorrow, too_large = timedelta(days=1), {"headers": {"padding": "x" * 5000}}
    for name in ("processed1", "dead1", "dead2", "discarded1"):
        record(connection, name)
    record(connection, "dead3", deadline=tomorrow)
    record(connection, "dead4")
    record(connection, "retrying1", type="retried")
    record(connection, "retrying2")
    record(connection, "scheduled1", delay=tomorrow)
    record(connection, "expired1", deadline=datetime(2020, 1, 1, tzinfo=UTC))
    record(connection, "large1", SMALL_TOPIC, **too_large)
    record(connection, "large2", SMALL_TOPIC)
    record(connection, "unwanted1", SMALL_TOPIC, **too_large)
    assert outbox.cancel(connection, record(connection, "cancelled1"))


def record_until_stopped(connection):
    for number in range(MOST_TRAFFIC):
        if connection.execute("SELECT FROM signals WHERE name = 'stop'").rowcount:
            break
        record(connection, f"traffic-{'abcde'[number % 5]}{number}")
        connection.commit()
        time.sleep(0.01)


if __name__ == "__main__":
    with psycopg.connect(os.environ["OUTBOX_DATABASE_URL"]) as connection:
        globals()[sys.argv[1]](connection)
