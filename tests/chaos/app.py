"""The consumer under trial. Each event says how its handler is to behave, and each effect is a row in `effects`.

The last release runs this module too, so it imports only public names and nothing else of the trials.
"""

import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import create_engine, make_url, text

from outbox.consumers import Consumer, Event, PermanentError, RetryLater, RetryPolicy

FLAGS = Path(os.environ["CHAOS_FLAGS"])
OPTIONS = {"retry": RetryPolicy(initial=0.05, maximum=1), "timeout": 5}

# Only the external call has an idempotency key, so nothing here can hide a second database effect.
EFFECTS = text("""
INSERT INTO effects (event_id, topic, kafka_partition, kafka_offset, recorded_at, pid, idempotency_key)
SELECT id, :topic, part, place, recorded_at, :pid, :idempotency_key
FROM unnest(CAST(:ids AS uuid[]), CAST(:parts AS int[]), CAST(:places AS bigint[]), CAST(:times AS timestamptz[]))
    AS given (id, part, place, recorded_at)
ON CONFLICT (idempotency_key) WHERE idempotency_key IS NOT NULL DO UPDATE SET last_called_at = now()""")

consumer = Consumer(os.environ["CHAOS_GROUP"])
provider = create_engine(
    make_url(os.environ["CHAOS_PROVIDER_URL"]).set(drivername="postgresql+psycopg"), isolation_level="AUTOCOMMIT"
)


@dataclass
class Work:
    behaviour: str
    release: int


def single(event: Event[Work], session):
    write_effects(session, [event])
    fail_as_asked([event])


def bulk(events: list[Event[Work]], session):
    write_effects(session, events)
    fail_as_asked(events)


def call(event: Event[Work]):
    fail_as_asked([event])
    with provider.connect() as connection:
        write_effects(connection, [event], event.idempotency_key)


def write_effects(target, events, idempotency_key=None):
    values = {"topic": events[0].topic, "pid": os.getpid(), "idempotency_key": idempotency_key}
    values["ids"], values["parts"], values["places"], values["times"] = map(
        list, zip(*((event.id, event.partition, event.offset, event.time) for event in events), strict=True)
    )
    target.execute(EFFECTS, values)


def fail_as_asked(events):
    if (FLAGS / "outage").exists():
        raise ConnectionError("The dependency is down.")
    if any((FLAGS / f"slow-{number}").exists() for number in {event.partition for event in events}):
        time.sleep(1)
    for event in events:
        behaviour = event.data.behaviour
        if behaviour == "flaky" and event.attempt == 1:
            raise TimeoutError("The first attempt fails.")
        if behaviour == "postponed" and not (FLAGS / f"postponed-{event.id}").exists():
            (FLAGS / f"postponed-{event.id}").touch()
            raise RetryLater(0.3)
        if behaviour == "bug" and not (FLAGS / f"fixed-{event.data.release}").exists():
            raise ValueError("It fails until the next release.")
        if behaviour == "permanent":
            raise PermanentError("It always fails.")


for event_type in json.loads(os.environ["CHAOS_TYPES"]):
    consumer.handler("single", type=event_type, **OPTIONS)(single)
    consumer.batch("bulk", type=event_type, **OPTIONS)(bulk)
    consumer.external("calls", type=event_type, concurrency=8, **OPTIONS)(call)
