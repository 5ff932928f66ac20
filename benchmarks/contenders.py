"""`python -m benchmarks.contenders NAME TOPIC COUNT` handles that many events, and prints the seconds that it took."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import confluent_kafka
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from benchmarks import textbook
from benchmarks.stopwatch import Payload, Stopwatch
from benchmarks.textbook import Effect, Processed
from outbox.consumers import Consumer, Event

CALL_SECONDS = 0.02
MANY_EFFECTS = text("INSERT INTO effects (number) SELECT unnest(CAST(:numbers AS int[]))")

name, topic, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
sessions = textbook.async_sessions(name.removeprefix("async_")) if name.startswith("async_") else None
# Each run has a new database, and so a new group.
consumer = Consumer(textbook.address().database, session_factory=sessions)
stopwatch = Stopwatch(count, consumer.stop)


def handler(event: Event[Payload], session: Session) -> None:
    stopwatch.saw(1)
    session.add(Effect(number=event.data.number))


async def async_handler(event: Event[Payload], session: AsyncSession) -> None:
    stopwatch.saw(1)
    session.add(Effect(number=event.data.number))


def batch(events: list[Event[Payload]], session: Session) -> None:
    stopwatch.saw(len(events))
    session.execute(MANY_EFFECTS, {"numbers": [event.data.number for event in events]})


def external_call(event: Event[Payload]) -> None:
    stopwatch.saw(1)
    time.sleep(CALL_SECONDS)


def textbook_consumer() -> None:
    """Look up, add, commit, commit the offset."""
    engine = textbook.engine()
    for client, message in _messages():
        event_id = dict(message.headers())["ce_id"].decode()
        with Session(engine) as session, session.begin():
            if session.get(Processed, event_id) is None:
                session.add_all([Processed(event_id=event_id), Effect(number=json.loads(message.value())["number"])])
        client.commit(message, asynchronous=False)


def serial_call() -> None:
    """It keeps no record of what it has done, and leaves its offsets to the client's timer."""
    for _ in _messages():
        time.sleep(CALL_SECONDS)


def _messages() -> Iterator[tuple[Any, Any]]:
    servers = os.environ["OUTBOX_BOOTSTRAP_SERVERS"]
    config = {"bootstrap.servers": servers, "group.id": consumer.name, "auto.offset.reset": "earliest"}
    with closing(confluent_kafka.Consumer(config)) as client:
        client.subscribe([topic])
        for _ in range(count):
            message = client.poll(60)
            if message is None or message.error():
                raise SystemExit("Kafka did not return the whole topic.")
            stopwatch.saw(1)
            yield client, message


match name:
    case "textbook":
        textbook_consumer()
    case "serial_call":
        serial_call()
    case "async_asyncpg" | "async_psycopg":
        consumer.handler(topic)(async_handler)
        asyncio.run(consumer.arun())
    case _:
        register = {"handler": consumer.handler, "batch": consumer.batch, "external_call": consumer.external}[name]
        register(topic)(globals()[name])
        consumer.run()
print(stopwatch.seconds)
